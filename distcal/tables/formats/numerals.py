"""Numbers as people write them: 1,234.5 or 1.234,5 or 1 234,5 or 12.5%.

Each is rewritten as a plain numeral and parsed once, so every spelling gives the same bits.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

Mark = Literal[".", ",", "unknown"]
"""The decimal mark. If `unknown`, 1.234 and 1,234 are not read. With None, only 1,234 is not."""

_SPACES = " \u00a0\u202f\u2009"
_GAPS = f"{_SPACES}'\u2019"  # between thousands, with either mark


def _numeral(mark: str, other: str) -> str:
    gap = f"[{other}{_GAPS}]"
    grouped = f"[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+|[1-9][0-9]?({gap}[0-9]{{2}})+{gap}[0-9]{{3}}"
    plain = f"[0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+"
    ending = f"e[+-]?[0-9]+|[{_SPACES}]?%"
    return f"(?i)^[+-]?(({plain})({ending})?|({grouped})([{mark}][0-9]*)?|inf|infinity)$"


_NUMERAL = {".": _numeral(".", ","), ",": _numeral(",", ".")}
_DOUBTFUL = "^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"


def is_numeral(cell: str) -> bool:
    return any(re.match(pattern, cell.strip()) for pattern in _NUMERAL.values())


def is_doubtful(cell: str) -> bool:
    """Say whether a cell is one number with a decimal point, and another with a decimal comma."""
    return re.match(_DOUBTFUL, cell.strip()) is not None


def first_mark(cells: Iterable[str]) -> Mark | None:
    """Return the decimal mark of the first cell that is a number with just one of the two."""
    for cell in cells:
        if "." in cell or "," in cell:
            point, comma = (re.match(_NUMERAL[mark], cell.strip()) is not None for mark in ".,")
            if point != comma:
                return "." if point else ","
    return None


def decimals_shown(cell: str, mark: Mark) -> int:
    """0.40 and 40% both show two. 40.0 shows none, since that is how a float prints 40."""
    digits = cell.partition(mark)[2].rstrip(f"%{_SPACES}")
    return (len(digits) if digits.isdecimal() and digits != "0" else 0) + 2 * ("%" in cell)


def parse_numbers(column: pa.ChunkedArray, mark: Mark | None = None) -> pa.ChunkedArray:
    """Parse a column as float64, with null for whatever is not a number."""
    with suppress(pa.ArrowException):
        if mark in (None, "."):
            return column.cast(pa.float64(), safe=False)
        if mark == "," and not pc.any(pc.match_substring(column, ".")).as_py():
            return pc.replace_substring(column, ",", ".").cast(pa.float64())
    text = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.large_string())), "−", "-")
    point, other = (",", ".") if mark == "," else (".", ",")
    valid = pc.match_substring_regex(text, _NUMERAL[point])
    if mark in (None, "unknown"):
        doubtful = _DOUBTFUL if mark else _DOUBTFUL.replace("[.,]", ",")
        valid = pc.and_not(valid, pc.match_substring_regex(text, doubtful))
    plain = pc.replace_substring_regex(pc.if_else(valid, text, None), f"[{other}{_GAPS}]", "")
    return pc.replace_substring(pc.replace_substring(plain, ",", "."), "%", "e-2").cast("float64")
