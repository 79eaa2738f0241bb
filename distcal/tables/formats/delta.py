"""Tables whose log says which files are live. Delta's are read; Iceberg's and Hudi's are refused.

Such a folder also holds files that were replaced or never committed.
"""

import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from distcal.errors import InputError
from distcal.storage.paths import Location, entries, for_each
from distcal.tables.formats.listing import DELTA_LOG, Listed, log_places

_LOGS = {
    "a Delta": re.compile(f"(^|/){DELTA_LOG}/"),
    "an Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json"),
    "a Hudi": re.compile(r"(^|/)\.hoodie"),
}
# These leave a file's rows and columns as they are. Column mapping does so only while it is off.
_READER_FEATURES = {"columnMapping", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_EXPORT = "Export its rows to a new folder as plain Parquet, and give that."


def is_delta(files: Iterable[Listed]) -> bool:
    return any(file.name.startswith(f"{DELTA_LOG}/") for file in files)


def require_no_log(
    folder: Location, name: str, files: Iterable[Listed], is_whole: bool = True
) -> None:
    """Refuse a folder with a log below it, or above it if it is a partition or Iceberg's `data`.

    Unless `files` are the whole folder, a log may also lie unlisted beside any of them.
    """
    names = [file.name for file in files]
    for other, _, _ in log_places(folder, [] if is_whole else names):
        with suppress(InputError, PermissionError):  # Access may end at the folder that was given.
            for log in DELTA_LOG, "metadata", ".hoodie":
                names += [f"{log}/{entry.name}" for entry in entries(other / log)]
    for kind, pattern in _LOGS.items():
        if any(map(pattern.search, names)):
            remedy = f"Give the folder that has {DELTA_LOG}." if kind == "a Delta" else _EXPORT
            raise InputError(
                f"{name} holds files of {kind} table, and only that table's log says which of "
                f"them are live. {remedy}"
            )


def live_files(
    folder: Location, name: str, files: list[Listed]
) -> tuple[pa.Schema, dict[Listed, dict[str, Any]]]:
    """Return the latest version's schema, and its files with their partition values."""
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError as error:
        raise InputError(
            f"{name} is a Delta table, which needs distcal's extra `delta`. Run pip install "
            "deltalake."
        ) from error
    try:
        with tempfile.TemporaryDirectory() as copy:
            _copy_log(folder, files, Path(copy))
            table = DeltaTable(copy)
            features = set(table.protocol().reader_features or ()) - _READER_FEATURES
            if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                features.add("columnMapping")
            if features:
                raise InputError(
                    f"{name} is a Delta table with {' and '.join(sorted(features))}, which "
                    f"distcal does not read. {_EXPORT}"
                )
            schema = pa.schema(table.schema().to_arrow())
            added = pa.table(table.get_add_actions())
    except InputError:
        raise
    except (DeltaError, ValueError, KeyError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"The Delta log of {name} cannot be read ({reason}). {_EXPORT}") from error
    actions = added.select({"path", "partition"} & set(added.column_names)).to_pylist()
    live = {unquote(action["path"]): action.get("partition") or {} for action in actions}
    if absent := live.keys() - {file.name for file in files}:
        raise InputError(
            f"The Delta log of {name} lists {min(absent)}, which is not in that folder. Restore "
            f"the file, unless the table is a shallow clone. {_EXPORT}"
        )
    return schema, {file: live[file.name] for file in files if file.name in live}


def _copy_log(folder: Location, files: list[Listed], copy: Path) -> None:
    """Copy the log to disk. deltalake knows fewer stores, and would use its own credentials."""
    last = folder / DELTA_LOG / "_last_checkpoint"
    version = json.loads(last.read_bytes())["version"] if last.exists() else 0
    first = f"{DELTA_LOG}/{version:020}"

    def fetch(file: Listed) -> None:
        (copy / file.name).parent.mkdir(parents=True, exist_ok=True)
        (copy / file.name).write_bytes(file.path.read_bytes())

    for_each(fetch, [file for file in files if is_delta([file]) and file.name >= first], at=folder)
