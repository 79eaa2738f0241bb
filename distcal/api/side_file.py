"""The files that a command writes only if asked, such as a report."""

import os
from collections.abc import Iterable
from typing import Any

from distcal.errors import InputError
from distcal.storage import PathName, locate, shown
from distcal.tables.output.single_file import SingleFile


def side_file(
    path: PathName | None, flag: str, suffix: str, overwrite: bool, others: Iterable[Any]
) -> SingleFile | None:
    """Checked before the work. `others` are what else is read or written, where that is a path."""
    if path is None:
        return None
    file = SingleFile(locate(path), flag, overwrite)
    if file.path.suffix.lower() != suffix:
        raise InputError(f"{flag} must name a file that ends in {suffix}, not {shown(path)}.")
    file.require_free([other for other in others if isinstance(other, str | os.PathLike)])
    return file
