"""Hive's folders, named `key=value`, each of which gives the rows below it a column."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from distcal.tables.formats.level_text import is_period_or_interval, with_levels_as_text
from distcal.tables.formats.tags import tag, tagged

NULL = "__HIVE_DEFAULT_PARTITION__"
# Spark decodes escapes a byte at a time, so letters outside ASCII must stay as they are.
_ESCAPED = re.compile(r"[^A-Za-z0-9_.~\-\x80-\U0010ffff]")


def keys_in(name: str) -> dict[str, str | None]:
    """Read the keys and their values from a file's path below its table."""
    pairs = (folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if text == NULL else unquote(text) for key, text in pairs}


def folder_name(key: str, text: str | None) -> str:
    if text is None:
        return f"{key}={NULL}"
    escaped = _ESCAPED.sub(lambda found: quote(found[0], safe=""), text)
    return f"{key}={escaped.replace('_', '%5F', 1) if text == NULL else escaped}"


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Print a key's values in the form from which readers infer their type."""
    text = with_levels_as_text(column).cast(pa.large_string())
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring_regex(text, r"\.0+($|[Z+-])", r"\1")
    return text


def with_keys(schema: pa.Schema, keys: Sequence[pa.Field]) -> pa.Schema:
    """Record the keys of an output's folders, whose names keep no type and no value labels."""
    return tagged(schema, keys=base64.b64encode(pa.schema(keys).serialize()).decode())


def output_keys(schema: pa.Schema) -> pa.Schema:
    """Return the keys by which distcal split a table. There are none if it did not."""
    stored = tag(schema, "keys")
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else pa.schema([])


def with_columns(
    schema: pa.Schema, texts: dict[str, str | None]
) -> tuple[pa.Schema, dict[str, pa.Scalar]]:
    """Return a file's schema with its folders' keys, and the values of those that it lacks."""
    known, values = output_keys(schema), {}
    for key, text in texts.items():
        if key in schema.names:
            field = tagged(schema.field(key), kept_in="both")
            schema = schema.set(schema.get_field_index(key), field)
            continue
        field, values[key] = pa.field(key, pa.string()), pa.scalar(text, pa.string())
        if key in known.names and not is_period_or_interval(known.field(key).type):
            with suppress(pa.ArrowException):  # A folder that was renamed is text, as any other.
                values[key], field = values[key].cast(known.field(key).type), known.field(key)
        schema = schema.append(tagged(field, kept_in="folders"))
    return schema, values
