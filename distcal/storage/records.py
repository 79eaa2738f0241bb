"""A job's record on a disk or at a URL: JSON, with a Parquet table beside it for each long list.

A table's name has a digest of its bytes. So the tables can be written first, and replacing the JSON
then replaces the whole record at once.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.garbage import collection_paused
from distcal.storage.folders import publish_bytes, temporary_folder
from distcal.storage.paths import (
    Location,
    PathName,
    clipped,
    inherit_access,
    locate,
    shown,
    write_bytes,
)

T = TypeVar("T")
Fields = dict[str, Any]

LONG_LISTS = ("strata", "levels")
MOST_LISTED = 1_000
# It does not end in .parquet, or a pattern for the output's parts would match it too.
TABLE_SUFFIX = ".table"
_TABLE_NAME = re.compile(r"[^/\\]+-[0-9a-f]{12}\.table")
_IN_EVERY_SUMMARY = {"format_version", "input_fingerprint", "totals_after"}


class Listed(list[Fields]):
    """Rows that may remember the columns they were made from, which are far quicker to store."""

    columns: Fields | None = None

    @classmethod
    def of(cls, columns: Fields) -> "Listed":
        """A column that is itself a dictionary of columns gives each row an object."""
        each = (cls.of(own) if isinstance(own, dict) else own for own in columns.values())
        rows = cls(map(dict, map(zip, repeat(list(columns)), zip(*each, strict=True))))
        rows.columns = columns
        return rows


def as_json(record: Fields) -> str:
    """A stratum or a level takes one line."""
    lists = {n: record[n] for n in LONG_LISTS if record.get(n) and isinstance(record[n], list)}
    text = json.dumps(record | dict.fromkeys(lists, ()), indent=2, allow_nan=False)
    for name, items in lists.items():
        lines = ",\n    ".join(map(json.JSONEncoder(allow_nan=False).encode, items))
        text = text.replace(f'\n  "{name}": []', f'\n  "{name}": [\n    {lines}\n  ]')
    return text + "\n"


def as_files(record: Fields, name: str) -> dict[str, bytes]:
    """The files of a record that has this name, in the order to write them."""
    files, record = {}, dict(record)
    for field in LONG_LISTS:
        if len(rows := record.get(field, ())) > MOST_LISTED:
            data = _as_parquet(rows)
            stem, digest = (
                clipped(name.removesuffix(".json"), 200),
                hashlib.sha256(data).hexdigest()[:12],
            )
            files[table := f"{stem}.{field}-{digest}{TABLE_SUFFIX}"] = data
            record[field] = {"table": table, "rows": len(rows)}
    return files | {name: as_json(record).encode()}


def summary_at(path: Location, whole: bool = False) -> Fields | None:
    """None if no summary is there. Only a `whole` one has its tables opened."""
    try:
        stored = json.loads(path.read_bytes())
        if not (isinstance(stored, dict) and stored.keys() >= _IN_EVERY_SUMMARY):
            return None
        return _with_tables(stored, path) if whole else stored
    except (OSError, ValueError, RecursionError, InputError):
        return None


def read_record(path: PathName, kind: str, latest: int, build: Callable[..., T]) -> T:
    """Read a record of format `latest` or earlier, and give `build` its fields as keywords."""
    try:
        stored: Fields = json.loads(locate(path).read_text(encoding="utf-8"))
        version = stored["format_version"]
        if version <= latest:
            return build(**_with_tables(stored, locate(path)))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{shown(path)} is not a distcal {kind} ({error}).") from error
    raise InputError(f"{shown(path)} has format {version}, from a later release. Upgrade distcal.")


@contextmanager
def written_on_success(path: Location, record: Fields) -> Iterator[None]:
    """On a disk all writing comes first, so that only renames can fail afterwards."""
    files, old = as_files(record, path.name), _tables_of(summary_at(path) or {})
    if isinstance(path, Path):
        with temporary_folder(path.parent, ".summary") as drafts:
            for name, data in files.items():
                write_bytes(drafts / name, data)
                inherit_access(drafts / name, path)
            yield
            for name in files:
                (drafts / name).replace(path.with_name(name))
    else:
        yield
        for name, data in files.items():
            publish_bytes(path.with_name(name), data)
    for name in set(old.values()) - files.keys():
        path.with_name(name).unlink(missing_ok=True)


def write_summary(path: Location, record: Fields) -> None:
    with written_on_success(path, record):
        pass


def remove_summary(path: Location) -> None:
    for name in path.name, *_tables_of(summary_at(path) or {}).values():
        path.with_name(name).unlink(missing_ok=True)


def _tables_of(stored: Fields) -> dict[str, str]:
    named = {f: stored[f].get("table") for f in LONG_LISTS if isinstance(stored.get(f), dict)}
    return {field: name for field, name in named.items() if _TABLE_NAME.fullmatch(str(name))}


def _with_tables(stored: Fields, path: Location) -> Fields:
    lists = {}
    for field, name in _tables_of(stored).items():
        if not (table := path.with_name(name)).is_file():
            raise InputError(f"{path} keeps its {field} in {name}. Put that file beside it.")
        lists[field] = _as_rows(pq.read_table(pa.BufferReader(table.read_bytes())))
    return stored | lists


@collection_paused()
def _as_parquet(rows: list[Fields]) -> bytes:
    if isinstance(rows, Listed) and rows.columns is not None:
        columns = rows.columns
    else:
        columns = {name: list(map(itemgetter(name), rows)) for name in rows[0]}
    table = pa.table({name: _column(values) for name, values in columns.items()})
    pq.write_table(table, file := pa.BufferOutputStream(), use_dictionary=False)
    return bytes(file.getvalue())


def _column(values: Sequence[Any] | Fields) -> pa.Array:
    """Objects become a struct if they all have the same keys, and a map otherwise."""
    if isinstance(values, dict):
        return pa.StructArray.from_arrays(list(map(_column, values.values())), list(values))
    column = pa.array(values)
    if not pa.types.is_struct(column.type) or 0 < column.type.num_fields == min(map(len, values)):
        return column
    items = pa.array([item for own in values for item in own.values()])
    return pa.array(values, pa.map_(pa.string(), items.type))


@collection_paused()
def _as_rows(table: pa.Table) -> list[Fields]:
    columns = [
        map(dict, column.to_pylist()) if pa.types.is_map(column.type) else column.to_pylist()
        for column in table.columns
    ]
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
