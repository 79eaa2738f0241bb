"""The log of a Spark stream's output. The folder also holds what failed attempts left behind.

Each batch has a file, named by its number. One that ends in `.compact` repeats all before it.
"""

import json
import re
from collections.abc import Collection
from itertools import chain
from urllib.parse import unquote

from distcal.errors import InputError
from distcal.storage.paths import Location, entries, for_each

SPARK_LOG = "_spark_metadata"


def committed(folder: Location, names: Collection[str], is_whole: bool) -> set[str]:
    """Return those of a folder's files that its log lists. `is_whole` says that `names` are all."""
    found = set()
    for path in _logged(folder / SPARK_LOG):
        # The log has the path at which a file was written, and the folder may have moved since.
        parts = path.split("/")
        tails = ("/".join(parts[k:]) for k in range(len(parts)))
        if name := next((tail for tail in tails if tail in names), None):
            found.add(name)
        elif is_whole:
            raise InputError(
                f"{folder / SPARK_LOG} lists {parts[-1]}, which is not in {folder}. Restore the "
                "file. If the stream has only just written it, run again."
            )
    return found


def _logged(log: Location) -> set[str]:
    files = (file for file in entries(log) if re.fullmatch(r"[0-9]+(\.compact)?", file.name))
    batches = {int(file.name.removesuffix(".compact")): file for file in files}
    first = max((k for k, file in batches.items() if file.name.endswith(".compact")), default=0)
    wanted = range(first, max(batches, default=-1) + 1)
    if (lost := next((k for k in wanted if k not in batches), None)) is not None:
        raise _unreadable(log, f"batch {lost} is missing")
    actions = dict(chain.from_iterable(for_each(_actions, [batches[k] for k in wanted], at=log)))
    return {path for path, action in actions.items() if action == "add"}


def _actions(batch: Location) -> list[tuple[str, str]]:
    try:
        version, *lines = batch.read_bytes().splitlines()
        actions = [(unquote(entry["path"]), entry["action"]) for entry in map(json.loads, lines)]
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(batch.parent, f"batch {batch.name} is damaged") from error
    if version != b"v1":
        raise _unreadable(batch.parent, f"batch {batch.name} is not of version 1")
    return actions


def _unreadable(log: Location, reason: str) -> InputError:
    return InputError(
        f"{log} says which of the stream's files were committed, but {reason}. Restore the log, or "
        "copy the files that you want to another folder."
    )
