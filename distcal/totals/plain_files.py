"""A long file of targets that a program wrote, read as whole columns.

Reading line by line takes seconds for 100,000 strata. So a file in which no cell needs any of that
care is read here, with the same result.
"""

import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distcal.tables.formats import caps
from distcal.tables.formats.numerals import parse_numbers
from distcal.tables.formats.text_file import UTF8, TextFile
from distcal.totals.margin import Margin

_NAME = r"^[A-Za-z0-9]([A-Za-z0-9_./-]| [A-Za-z0-9])*$"
_SUM = r"(?i)total|sum"
_NUMBER = r"^[0-9]{1,15}(\.[0-9]+)?(e-[0-9]+)?$"


def read_plain(file: TextFile, by: Sequence[str]) -> Margin | None:
    """None unless it is exactly the `by` columns, class and total, with a line for every cell."""
    names = [*by, "class", "total"]
    if not by or file.encoding != UTF8 or file.head[0].rstrip("\r\n") != ",".join(names):
        return None
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        with file.unzipped() as stream:
            table = csv.read_csv(io.BytesIO(stream.read()), convert_options=as_text)
    except pa.ArrowInvalid:
        return None
    *columns, written = (column.combine_chunks() for column in table.columns)
    coded = [column.dictionary_encode() for column in columns]
    labels = pa.concat_arrays([column.dictionary for column in coded])
    if not (_all_match(labels, _NAME) and _all_match(written, _NUMBER)) or _any_match(labels, _SUM):
        return None

    *values, classes = (column.dictionary.to_pylist() for column in coded)
    *codes, of_class = (column.indices.to_numpy() for column in coded)
    ranks = [np.argsort(np.argsort(own))[code] for own, code in zip(values, codes, strict=True)]
    order = np.lexsort([of_class, *reversed(ranks)])
    if len(classes) < 2 or len(order) % len(classes):
        return None
    lines = order.reshape(-1, len(classes))  # one stratum to a row, if every cell is there once
    keys = np.array([rank[lines] for rank in ranks])
    totals = parse_numbers(pa.chunked_array([written]), ".").to_numpy()[lines]
    is_grid = (of_class[lines] == np.arange(len(classes))).all() and (keys == keys[..., :1]).all()
    if not is_grid or not totals.any():
        return None
    in_order = np.argsort(lines.min(axis=1))
    lines, totals = lines[in_order], totals[in_order]
    caps.require_few_strata(file.name, len(lines))
    caps.require_few_classes(file.name, len(classes))
    strata = list(
        zip(*(column.take(lines[:, 0]).to_pylist() for column in columns[:-1]), strict=True)
    )
    fractions = pc.replace_substring_regex(written, r"^[0-9]+\.?(0$)?|^.*e.*$", "")
    places = pc.utf8_length(fractions).to_numpy()[lines].max(axis=1).astype(np.int64)
    return Margin(file.name, tuple(by), strata, classes, totals, totals, 0 * places, places)


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())


def _any_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
