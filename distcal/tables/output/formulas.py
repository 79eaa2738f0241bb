"""Keeping text as text in a CSV file, where a spreadsheet would run some of it as formulas."""

import pyarrow as pa
import pyarrow.compute as pc

from distcal.tables.formats.tags import tag
from distcal.tables.formats.text import is_text, safe_cell


def typed_columns(schema: pa.Schema, from_text: bool) -> list[str]:
    """Name the columns that did not come from a CSV file. Those that did stay as they were."""
    from_csv = from_text and not tag(schema, "worksheet")
    return [field.name for field in schema if not from_csv or tag(field, "kept_in") == "folders"]


def guarded(table: pa.Table, names: list[str]) -> pa.Table:
    """Apply `safe_cell` to these columns' names, and to their cells if they hold text."""
    wanted = set(names)
    pairs = list(zip(table.column_names, table.columns, strict=True))
    return pa.table(
        [_guarded_cells(column) if name in wanted else column for name, column in pairs],
        names=[safe_cell(name) if name in wanted else name for name, _ in pairs],
    )


def _guarded_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if not is_text(getattr(kind, "storage_type", kind)):
        return column
    cells = column.cast(pa.large_string())
    suspects = cells.filter(pc.match_substring_regex(cells, "^[^0-9A-Za-z]")).unique()
    if not len(suspects):
        return cells
    safe = pa.array(map(safe_cell, suspects.to_pylist()), pa.large_string())
    return pc.coalesce(pc.take(safe, pc.index_in(cells, suspects)), cells)
