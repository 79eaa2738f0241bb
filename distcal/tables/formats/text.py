"""Conversions between text and typed columns."""

import re
from collections.abc import Collection
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distcal.errors import InputError
from distcal.tables.formats.level_text import is_period_or_interval, with_levels_as_text
from distcal.tables.formats.numerals import parse_numbers
from distcal.tables.formats.tags import tag

# Numbers as programs print them. A leading or trailing zero, or too many digits, marks a code.
_INTEGER = r"^(|0|-?[1-9]\d{0,17})$"
_FLOAT = r"^(|-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?|-?[1-9](\.\d*[1-9])?[eE][+-]\d{1,2})$"
_OVER_17_DIGITS = r"[1-9](\.?\d){17}"
# Apostrophes count too, so that adding one can always be undone. A signed number is no formula.
_SIGNED = r" *[+-](?i:[.,]?\d[\d.,]*(e[+-]?\d+)?%?|inf|infinity) *\Z"
_FORMULA = re.compile(rf"(?!{_SIGNED})'*([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def safe_cell(text: str) -> str:
    """Escape text so that a spreadsheet will not run it as a formula. CSV must still quote it."""
    return f"'{text}" if _FORMULA.match(text) else text


def plain_cell(text: str) -> str:
    """Undo `safe_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def numbers_in(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Read a column as float64, as its file means it, with null for whatever is not a number."""
    field = table.schema.field(name)
    numbers = parse_numbers(table[name], tag(field, "decimal"))
    if tag(field, "missing"):
        return pc.if_else(are_missing_codes(field, table[name]), None, numbers)
    return numbers


def are_missing_codes(field: pa.Field, values: pa.Array | pa.ChunkedArray) -> pa.BooleanArray:
    """Find the values that SPSS declared to mean "missing", in a column that has such codes."""
    within = (
        pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high))
        for low, high in tag(field, "missing")
    )
    return reduce(pc.or_, within)


def lossless_types(table: pa.Table, decimal: str) -> dict[str, set[pa.DataType]]:
    """Find, for each text column, the numeric types that could hold all of it."""
    return {name: _lossless_types(table[name], decimal) for name in table.column_names}


def _lossless_types(column: pa.ChunkedArray, decimal: str) -> set[pa.DataType]:
    whole, fractional, long = (
        pc.match_substring_regex(column, pattern.replace(r"\.", f"[{decimal}]"))
        for pattern in (_INTEGER, _FLOAT, _OVER_17_DIGITS)
    )
    fits = {pa.int64(): whole, pa.float64(): pc.and_not(fractional, long)}
    return {kind for kind, cells in fits.items() if pc.all(cells).as_py()}


def with_types(table: pa.Table, types: dict[str, pa.DataType], decimal: str) -> pa.Table:
    """Cast text columns to `types`, which come from `lossless_types`."""
    for name, kind in types.items():
        text = pc.if_else(pc.equal(table[name], ""), None, table[name])
        text = text if decimal == "." else pc.replace_substring(text, decimal, ".")
        table = table.set_column(table.schema.get_field_index(name), name, text.cast(kind))
    return table


def is_printable(kind: pa.DataType) -> bool:
    if is_period_or_interval(kind):
        return True
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    kind = getattr(kind, "storage_type", kind)
    try:
        pa.nulls(1, kind).cast(pa.large_string())
    except pa.ArrowException:
        return False
    return "binary" not in str(kind)


def require_csv_can_hold(schema: pa.Schema) -> None:
    for field in schema:
        if not is_printable(field.type):
            raise InputError(
                f"CSV cannot hold the column {field.name!r}, of type {field.type}. Write Parquet."
            )


class Style(NamedTuple):
    separator: str = ","
    decimal: str = "."


_PLAIN = Style()


def csv_header(names: Collection[str], style: Style = _PLAIN) -> bytes:
    return csv_lines(pa.table([[name] for name in names], names=list(names)), style)


def csv_lines(table: pa.Table, style: Style = _PLAIN) -> bytes:
    """Write CSV rows that keep floats exact. Arrow's writer would quote numbers read as text."""
    quote, separator, newline, nothing = (
        pa.scalar(s, pa.large_string()) for s in ('"', style.separator, "\n", "")
    )
    special = f'["\\r\\n\\x{ord(style.separator):02x}]'
    fields = []
    for column in table.columns:
        text = _printed(column, style.decimal).fill_null("")
        if not pa.types.is_primitive(column.type) or style != _PLAIN:
            escaped = pc.replace_substring(text, '"', '""')
            quoted = pc.binary_join_element_wise(quote, escaped, quote, nothing)
            text = pc.if_else(pc.match_substring_regex(text, special), quoted, text)
        fields.append(text)
    lines = pc.binary_join_element_wise(*fields, separator).combine_chunks()
    joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), newline)
    return bytes(joined[0].as_buffer()) + b"\n"


def _printed(column: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray:
    if column.type == pa.float16():  # Its fewest digits would be read back as another number.
        column = column.cast(pa.float64())
    text = with_levels_as_text(column).cast(pa.large_string())
    if column.type != pa.float64():
        return text
    size = pc.abs(column)
    if (pc.max(size).as_py() or 0) >= 1e10:  # SPSS has no integers, and an id is not 1.2e+10.
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less_equal(size, 2.0**53))
        digits = pc.if_else(whole, column, None).cast(pa.int64()).cast(pa.large_string())
        text = pc.coalesce(digits, text)
    return text if decimal == "." else pc.replace_substring(text, ".", decimal)
