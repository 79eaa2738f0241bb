"""Between text and typed columns."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from distcal.errors import InputError

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
# What a number can hold without loss. A leading zero or a long run of digits marks a code.
_PLAIN = {
    pa.int64(): r"^(|0|-?[1-9]\d{0,17})$",
    pa.float64(): r"^(|-?(0|[1-9]\d{0,14})(\.\d{1,24})?|-?\d(\.\d+)?[eE][+-]\d{1,2})$",
}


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
    return {
        name: {
            kind
            for kind, pattern in _PLAIN.items()
            if pc.all(pc.match_substring_regex(table[name], pattern)).as_py()
        }
        for name in table.column_names
    }


def with_types(table: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    for name, kind in types.items():
        text = table[name]
        if kind == pa.float64():
            typed = parse_numbers(text)
        else:
            typed = pc.if_else(pc.equal(text, ""), None, text).cast(kind)
        table = table.set_column(table.schema.get_field_index(name), name, typed)
    return table


def require_csv_can_hold(schema: pa.Schema) -> None:
    for field in schema:
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        try:
            pa.nulls(1, kind).cast(pa.large_string())
            fits = "binary" not in str(kind)
        except pa.ArrowException:
            fits = False
        if not fits:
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
