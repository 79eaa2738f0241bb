"""Where results go. An output appears whole or not at all, and replaces nothing unasked.

A disk gives that with a rename. At a URL, the summary marks an output as complete: the old one
goes before anything else is touched, and the new one is written last.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from distcal.errors import InputError, ResourceError
from distcal.storage import Location, entries, for_each, move, write_bytes
from distcal.tables.formats.listing import list_files
from distcal.tables.formats.parquet_file import SUMMARY_NAME, is_output_part
from distcal.tables.output import reach
from distcal.tables.output.folders import require_writable, temporary_folder, within

_LITTER = ("_SUCCESS", ".*.crc", ".DS_Store")  # that other programs leave in a folder
# Any of these would be a folder of Parquet, under a name that promises something else.
_UNWRITTEN = (".xlsx", ".xls", ".dta", ".sav", ".zsav", ".tsv", ".txt", ".json", ".gz", ".zip")

Kind = Literal["parquet", "csv", "folder"]


@dataclass(frozen=True)
class Destination:
    output: Location
    summary: Location | None
    overwrite: bool

    @property
    def kind(self) -> Kind:
        suffix = self.output.suffix.lower()
        return "parquet" if suffix == ".parquet" else "csv" if suffix == ".csv" else "folder"

    def require_free(self, inputs: Sequence[Location]) -> None:
        """Refuse, before any work, what could not or should not be written afterwards."""
        if self.output.suffix.lower() in _UNWRITTEN:
            raise InputError(
                f"{self.output} is named as a kind of file that distcal does not write. Give "
                "--output a name that ends in .csv or .parquet, or a plain name for a folder."
            )
        _require_apart(self.output, inputs)
        self._require_output_replaceable()
        self._require_summary_free(inputs)

    @contextmanager
    def staging(self, job: Location | None = None) -> Iterator[Location]:
        """A hidden folder beside the output, which every worker is shown to reach."""
        with (
            temporary_folder(self.output.parent, f".{self.output.name[:100]}", job) as folder,
            reach.needing(reach.OUTPUT, folder, shown=self.output),
        ):
            yield folder

    def publish(self, staged: Location, summary: str) -> None:
        """Put a finished output in place."""
        self._require_output_replaceable()  # Another job may have written it meanwhile.
        outer = self._outer_summary
        if isinstance(self.output, Path) and isinstance(outer, Path):
            # All writing comes first, so only renames can fail.
            with _on_success(outer, summary) if self._has_outer_summary else nullcontext():
                self._place(staged, summary)
        else:
            if self.kind != "folder":
                write_bytes(self._unfinished_mark, b"")
            if self._has_outer_summary:
                outer.unlink(missing_ok=True)
            self._place(staged, summary)
            if self._has_outer_summary:
                self.write_summary(summary)
            if self.kind != "folder":
                self._unfinished_mark.unlink()
        if self.kind == "folder" and _records_no_output(outer):
            outer.unlink()  # an earlier attempt's, and now untrue

    def write_summary(self, summary: str) -> None:
        self._outer_summary.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(self._outer_summary, summary.encode())

    def renew_outer_summary(self, summary: str, inputs: Sequence[Location]) -> None:
        """An output is being reused, so no other run's record may stand for it."""
        outer = self._outer_summary
        if self.summary is None:
            if _records_no_output(outer):
                outer.unlink()
        elif _read(outer) != json.loads(summary):
            self._require_summary_free(inputs)
            self.write_summary(summary)

    def stored_summary(self) -> dict[str, Any] | None:
        """The record that an earlier run left with the output."""
        return _read(self.output / SUMMARY_NAME if self.kind == "folder" else self._outer_summary)

    def _place(self, staged: Location, summary: str) -> None:
        if self.kind != "folder":
            move(staged, self.output)
        elif isinstance(staged, Path) and isinstance(self.output, Path):
            (staged / SUMMARY_NAME).write_text(summary, encoding="utf-8")
            _swap_folder(staged, self.output)
        else:
            _refill_folder(staged, self.output, summary)

    @property
    def _has_outer_summary(self) -> bool:
        return self.kind != "folder" or self.summary is not None

    @property
    def _outer_summary(self) -> Location:
        return self.summary or self.output.with_name(f"{self.output.name}.summary.json")

    @property
    def _unfinished_mark(self) -> Location:
        """Shows that a file with no summary is ours. A folder's parts show that themselves."""
        return self.output.with_name(f".{self.output.name[:200]}.unfinished")

    def _is_unfinished(self) -> bool:
        output = self.output
        if self.kind != "folder":
            marked = self._unfinished_mark.exists()
            return marked and output.is_file() and not self._outer_summary.exists()
        if isinstance(output, Path) or not output.is_dir() or (output / SUMMARY_NAME).exists():
            return False
        parts = [entry for entry in entries(output) if not _is_named(entry, _LITTER)]
        return all(for_each(is_output_part, parts, at=output))

    def _require_summary_free(self, inputs: Sequence[Location]) -> None:
        outer = self._outer_summary
        _require_apart(outer, inputs)
        if within(outer, self.output):
            raise InputError(
                f"--summary {outer} lies in the output. Choose a path outside it; an output "
                f"folder has its own {SUMMARY_NAME} in any case."
            )
        if outer.is_dir() or within(self.output, outer):
            raise InputError(f"{outer} is a folder. Give --summary the path of a file.")
        if outer.exists() and not self.overwrite and not _records_no_output(outer):
            raise InputError(f"{outer} exists. Add --overwrite, or choose another --summary.")

    def _require_output_replaceable(self) -> None:
        output, as_folder = self.output, self.kind == "folder"
        if not output.exists() or (as_folder and output.is_dir() and not entries(output)):
            return
        if self._is_unfinished():
            return
        if not self.overwrite:
            raise InputError(f"{output} exists. Add --overwrite, or choose another --output.")
        if output.is_dir() != as_folder or (as_folder and not _is_output_folder(output)):
            raise InputError(
                f"{output} holds something other than an earlier output of this kind, so "
                "--overwrite will not delete it. Remove it yourself, or choose another --output."
            )


def _require_apart(written: Location, inputs: Sequence[Location]) -> None:
    require_writable(written)
    for read in inputs:
        if within(read, written) or within(written, read):
            raise InputError(
                f"Writing {written} would change the input {read}. Choose another path."
            )


@contextmanager
def _on_success(path: Path, summary: str) -> Iterator[None]:
    with temporary_folder(path.parent, ".summary") as folder:
        (folder / SUMMARY_NAME).write_text(summary, encoding="utf-8")
        yield
        (folder / SUMMARY_NAME).replace(path)


def _swap_folder(staged: Path, output: Path) -> None:
    replaced = staged.with_name("replaced")
    try:
        if output.exists():
            output.rename(replaced)
        staged.rename(output)
    finally:
        if replaced.exists() and not output.exists():
            replaced.rename(output)


def _refill_folder(staged: Location, output: Location, summary: str) -> None:
    parts = list_files(staged)
    for mark in "_SUCCESS", SUMMARY_NAME:
        (output / mark).unlink(missing_ok=True)
    for_each(lambda old: old.unlink(), entries(output), at=output)
    output.mkdir(parents=True, exist_ok=True)
    for_each(lambda part: move(part.path, output / part.name), parts, at=output)
    if [(f.name, f.size) for f in list_files(output)] != [(f.name, f.size) for f in parts]:
        raise ResourceError(f"Another job is writing {output} too. Run one at a time.")
    write_bytes(output / SUMMARY_NAME, summary.encode(), drafts=staged)


def _is_named(path: Location, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _is_output_folder(folder: Location) -> bool:
    ours = (SUMMARY_NAME, "part-*.parquet", *_LITTER)
    known = for_each(lambda e: _is_named(e, ours) and e.is_file(), entries(folder), at=folder)
    return all(known) and (folder / SUMMARY_NAME).is_file()


def _records_no_output(path: Location) -> bool:
    """Whether this is the summary of a run that wrote nothing, which a new attempt may replace."""
    return (_read(path) or {}).get("output", "") is None


def _read(summary: Location) -> dict[str, Any] | None:
    try:
        stored = json.loads(summary.read_bytes())
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and "format_version" in stored else None
