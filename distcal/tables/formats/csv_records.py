"""Where a CSV file's records lie in its bytes, found without making any cells."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, compiled

_QUOTE, _SPACE, _TAB, _CR, _LF = b'" \t\r\n'
_FIELD_START, _BARE, _QUOTED, _AFTER_QUOTE = range(4)


class Records(NamedTuple):
    """The records that a line ending completes. An empty line is a blank record."""

    starts: Integers
    fields: Integers
    extents: Integers
    """A record's extent counts its fields up to the last filled one, so a blank has 0."""
    rest: int
    """The unfinished last record begins at this byte."""


def find_records(data: bytes, separator: str) -> Records:
    found, rest = _records(np.frombuffer(data, np.uint8), ord(separator))
    return Records(found[:, 0], found[:, 1], found[:, 2], rest)


def without_blanks(data: bytes, separator: str) -> bytes:
    data += b"\n"
    records = find_records(data, separator)
    kept = np.repeat(records.extents > 0, np.diff(records.starts, append=len(data)))
    return np.frombuffer(data, np.uint8)[records.starts[0] :][kept].tobytes()


@compiled
def _records(data: NDArray[np.uint8], separator: int) -> tuple[Integers, int]:
    found = np.empty((len(data), 3), np.int64)
    count = start = extent = 0
    fields, state = 1, _FIELD_START
    for k, byte in enumerate(data):
        if byte > _QUOTE and byte != separator:
            extent = fields
            state = _QUOTED if state == _QUOTED else _BARE
        elif state == _QUOTED:
            state = _AFTER_QUOTE if byte == _QUOTE else _QUOTED
            extent = extent if byte in (_QUOTE, _SPACE) else fields
        elif byte == _CR and (k + 1 == len(data) or data[k + 1] == _LF):
            continue  # The ending may go on, perhaps in the next block.
        elif byte in (_LF, _CR):
            found[count, 0], found[count, 1], found[count, 2] = start, fields, extent
            count += 1
            start, fields, extent, state = k + 1, 1, 0, _FIELD_START
        elif byte == separator:
            fields, state = fields + 1, _FIELD_START
        elif byte == _QUOTE and state != _BARE:
            extent = fields if state == _AFTER_QUOTE else extent
            state = _QUOTED
        else:
            extent = extent if byte in (_SPACE, _TAB) else fields
            state = _BARE
    return found[:count], start
