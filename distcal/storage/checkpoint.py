"""A checkpoint folder, and the proof that it belongs to this job."""

import json
from contextlib import suppress
from typing import Any

from distcal.errors import InputError
from distcal.storage.folders import publish_bytes, require_writable
from distcal.storage.journals import damaged
from distcal.storage.paths import Location

FORMAT_VERSION = 3
_FREE_TO_CHANGE = ("--max-iter", "--min-spread", "--assign")  # None alters the steps of a solver.
_IDENTITY = "checkpoint.json"


def require_usable(folder: Location) -> None:
    """Before any work: a checkpoint may not take over a folder that holds other things."""
    require_writable(folder)
    if not folder.exists() or (folder / _IDENTITY).is_file():
        return
    if not folder.is_dir() or any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} is not a checkpoint. Give --checkpoint a new or empty folder.")


def require_same_job(folder: Location, identity: dict[str, Any]) -> None:
    path = folder / _IDENTITY
    if not path.exists():
        return
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version, earlier = stored["format_version"], stored["job"]
        earlier = {"--distance": "euclidean"} | earlier  # Format 1 knew no other.
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    if version > FORMAT_VERSION:
        raise InputError(f"The checkpoint {folder} is from a later release. Upgrade distcal.")
    now = json.loads(json.dumps(identity))
    changed = [name for name in earlier if now.get(name) != earlier[name]]
    if changed := [name for name in changed if name not in _FREE_TO_CHANGE]:
        # The default distance depends on the release, so the same command may not be enough.
        distance = f" with --distance {earlier['--distance']}" * ("--distance" in changed)
        raise InputError(
            f"The checkpoint {folder} was made by another job, which differs in: "
            f"{', '.join(changed)}. Repeat that job's command{distance}, or give --checkpoint a "
            "new folder."
        )


def format_of(folder: Location) -> int:
    """A checkpoint keeps the format that it began in. `require_same_job` reports any damage."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return int(json.loads((folder / _IDENTITY).read_bytes())["format_version"])
    return FORMAT_VERSION


def open_checkpoint(folder: Location, identity: dict[str, Any]) -> Location:
    """Claim the folder for this job, and return where its state goes."""
    require_same_job(folder, identity)
    record = json.dumps({"format_version": format_of(folder), "job": identity}, indent=2)
    publish_bytes(folder / _IDENTITY, record.encode())
    return folder / "state"
