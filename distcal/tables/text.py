"""Between text and typed columns."""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from distcal.errors import InputError

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
# Numbers as programs print them. A leading or trailing zero, or too many digits, marks a code.
_INTEGER = r"^(|0|-?[1-9]\d{0,17})$"
_FLOAT = r"^(|-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?|-?[1-9](\.\d*[1-9])?[eE][+-]\d{1,2})$"
_OVER_17_DIGITS = r"[1-9](\.?\d){17}"
# Apostrophes count too, so that adding one can always be undone. A signed number is no formula.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def safe_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. It still needs CSV's quoting."""
    return f"'{text}" if _FORMULA.match(text) else text


def plain_cell(text: str) -> str:
    """The inverse of `safe_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def parse_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """As float64, with null for whatever is not a number."""
    try:
        return column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        trimmed = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        numeric = pc.match_substring_regex(trimmed, _NUMBER)
        return pc.if_else(numeric, trimmed, None).cast(pa.float64())


def lossless_types(table: pa.Table) -> dict[str, set[pa.DataType]]:
    """For each text column, the numeric types that could hold all of it."""
    return {name: _lossless_types(table[name]) for name in table.column_names}


def _lossless_types(column: pa.ChunkedArray) -> set[pa.DataType]:
    whole, decimal, long = (
        pc.match_substring_regex(column, pattern) for pattern in (_INTEGER, _FLOAT, _OVER_17_DIGITS)
    )
    fits = {pa.int64(): whole, pa.float64(): pc.and_not(decimal, long)}
    return {kind for kind, cells in fits.items() if pc.all(cells).as_py()}


def with_types(table: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    for name, kind in types.items():
        text = table[name]
        if kind == pa.float64():
            typed = parse_numbers(text)
        else:
            typed = pc.if_else(pc.equal(text, ""), None, text).cast(kind)
        table = table.set_column(table.schema.get_field_index(name), name, typed)
    return table


def is_printable(kind: pa.DataType) -> bool:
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


def csv_header(names: Collection[str]) -> bytes:
    return csv_lines(pa.table([[name] for name in names], names=list(names)))


def csv_lines(table: pa.Table) -> bytes:
    """Floats keep every bit. Arrow's own writer would quote all text, numbers read as text too."""
    quote, comma, newline, nothing = (pa.scalar(s, pa.large_string()) for s in ('"', ",", "\n", ""))
    fields = []
    for column in table.columns:
        text = column.cast(pa.large_string()).fill_null("")
        if not pa.types.is_primitive(column.type):
            escaped = pc.replace_substring(text, '"', '""')
            quoted = pc.binary_join_element_wise(quote, escaped, quote, nothing)
            text = pc.if_else(pc.match_substring_regex(text, '[",\r\n]'), quoted, text)
        fields.append(text)
    lines = pc.binary_join_element_wise(*fields, comma).combine_chunks()
    joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), newline)
    return bytes(joined[0].as_buffer()) + b"\n"
