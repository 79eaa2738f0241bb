"""What a file says besides its cells. It travels in the Arrow schema, to wherever they are read."""

import json
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import pyarrow as pa

Tagged = TypeVar("Tagged", pa.Field, pa.Schema)
Tag = Literal[
    "decimal",  # of a text column: its decimal mark
    "missing",  # of a column: the [lowest, highest] of each range of codes for "no value"
    "value_labels",  # of a column: [code, label] pairs
    "notes",  # of a table: what was assumed in reading it
]
_OF_THE_READING: Sequence[Tag] = ("decimal", "notes")


def tagged(item: Tagged, **values: Any) -> Tagged:
    """Empty values are left out."""
    added = {_key(name): json.dumps(value) for name, value in values.items() if value}
    return item.with_metadata({**(item.metadata or {}), **added}) if added else item


def tag(item: pa.Field | pa.Schema, name: Tag, default: Any = None) -> Any:
    stored = (item.metadata or {}).get(_key(name))
    return default if stored is None else json.loads(stored)


def for_output(schema: pa.Schema) -> pa.Schema:
    """Without the tags that are true only of the input file."""

    def kept(item: Tagged) -> Tagged:
        if not item.metadata:
            return item
        passing = set(map(_key, _OF_THE_READING))
        rest = {key: value for key, value in item.metadata.items() if key not in passing}
        return item.with_metadata(rest) if rest else item.remove_metadata()

    return kept(pa.schema(map(kept, schema), schema.metadata))


def _key(name: str) -> bytes:
    return f"distcal.{name}".encode()
