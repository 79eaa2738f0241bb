"""What a file says besides its cells. It travels in the Arrow schema, to wherever they are read."""

import json
from collections.abc import Collection
from typing import Any, Literal, TypeVar

import pyarrow as pa

Tagged = TypeVar("Tagged", pa.Field, pa.Schema)
Tag = Literal[
    "decimal",  # of a text column: its decimal mark
    "missing",  # of a column: the [lowest, highest] of each range of codes for "no value"
    "value_labels",  # of a column: [code, label] pairs
    "notes",  # of a table: what was assumed in reading it
    "kept_in",  # of a key of Hive's folders: "folders", or "both" if the files hold it too
    "keys",  # of a table that distcal split into such folders: their columns
    "worksheet",  # of a table: true if its cells came from a worksheet, and not from CSV
]
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_TYPES = {pa.float64(): "double", pa.string(): "string"}  # of results, and of partitions


def tagged(item: Tagged, **values: Any) -> Tagged:
    """Add tags to a field or a schema. Empty values are left out."""
    added = {_key(name): json.dumps(value) for name, value in values.items() if value}
    return item.with_metadata({**(item.metadata or {}), **added}) if added else item


def tag(item: pa.Field | pa.Schema, name: Tag, default: Any = None) -> Any:
    stored = (item.metadata or {}).get(_key(name))
    return default if stored is None else json.loads(stored)


def untagged(item: Tagged, name: Tag) -> Tagged:
    return without(item, [_key(name)])


def without(item: Tagged, keys: Collection[bytes]) -> Tagged:
    rest = {key: value for key, value in (item.metadata or {}).items() if key not in keys}
    return item.with_metadata(rest) if rest else item.remove_metadata()


def for_output(schema: pa.Schema) -> pa.Schema:
    """Remove from a schema the tags that are true only of the input file."""
    input_only = set(map(_key, ["decimal", "notes", "kept_in", "keys", "worksheet"]))
    fields = [without(field, input_only) for field in schema]
    return _for_spark(without(pa.schema(fields, schema.metadata), input_only))


def _for_spark(schema: pa.Schema) -> pa.Schema:
    """Update Spark's own schema. It sees only those columns, and needs it for vectors and times."""
    try:
        known = {f["name"]: f for f in json.loads((schema.metadata or {})[SPARK_SCHEMA])["fields"]}
        fields = [
            known.get(f.name) or {"name": f.name, "type": _SPARK_TYPES[f.type], "nullable": True}
            for f in schema
        ]
    except (KeyError, ValueError):  # Without one, Spark reads Parquet's own types.
        return without(schema, [SPARK_SCHEMA])
    struct = {"type": "struct", "fields": [{"metadata": {}} | field for field in fields]}
    return schema.with_metadata(schema.metadata | {SPARK_SCHEMA: json.dumps(struct)})


def _key(name: str) -> bytes:
    return f"distcal.{name}".encode()
