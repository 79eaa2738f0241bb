"""Where results go. An output appears whole or not at all, and replaces nothing unasked.

A disk gives that with a lock and a rename. At a URL, the summary marks an output as complete: the
old one goes before anything else is touched, and the new one is written last.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal

from distcal.defaults import STDOUT
from distcal.errors import InputError, ResourceError
from distcal.storage.folders import (
    locked,
    require_writable,
    temporary_folder,
    within,
)
from distcal.storage.leftovers import swap_folder, undo_broken_swap
from distcal.storage.paths import (
    Location,
    PathName,
    clipped,
    discard,
    entries,
    for_each,
    inherit_access,
    locate,
    locate_if_given,
    move,
    write_bytes,
)
from distcal.storage.patterns import overlap
from distcal.storage.records import (
    TABLE_SUFFIX,
    Fields,
    as_files,
    remove_summary,
    summary_at,
    write_summary,
    written_on_success,
)
from distcal.tables.formats.listing import list_files
from distcal.tables.formats.parquet_file import SUMMARY_NAME, is_output_part
from distcal.tables.output.reach import SharedFolder

# What other programs leave in a folder, and the tables of its summary.
_BESIDE_PARTS = ("_SUCCESS", ".*.crc", ".DS_Store", f"_summary.*{TABLE_SUFFIX}")
# Any of these would be a folder of Parquet, under a name that promises something else.
_UNWRITTEN = (".xlsx", ".xls", ".dta", ".sav", ".zsav", ".tsv", ".txt", ".json", ".gz", ".zip")

Kind = Literal["parquet", "csv", "folder"]


@dataclass(frozen=True)
class Destination:
    output: Location
    summary: Location | None
    overwrite: bool
    partition_by: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        output: PathName,
        summary: PathName | None = None,
        overwrite: bool = False,
        partition_by: str | Sequence[str] | None = None,
    ) -> "Destination":
        """Take a command's arguments. A summary that is printed also goes to its usual place."""
        if output == "":
            raise InputError("There is nowhere to write the table. Give --output.")
        keys = [partition_by] if isinstance(partition_by, str) else map(str, partition_by or ())
        outer = None if summary == STDOUT else locate_if_given(summary)
        return cls(locate(output), outer, overwrite, tuple(keys))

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
        if self.partition_by and self.kind != "folder":
            raise InputError(
                f"--partition-by writes a folder of Parquet, but {self.output} is named as one "
                f"file. Leave {self.output.suffix} out of --output."
            )
        _require_apart(self.output, inputs)
        with locked(self.output):
            self._require_output_replaceable()
            self._require_summary_free(inputs)

    @contextmanager
    def staging(self, job: Location | None = None) -> Iterator[SharedFolder]:
        """Make a private folder beside the output to write in. `job` is the checkpoint."""
        with temporary_folder(
            self.output.parent, f".{clipped(self.output.name, 100)}", job
        ) as folder:
            yield SharedFolder(folder, f"the output {self.output}")

    def part_names(self, staged: Location) -> list[str] | None:
        """List the parts for the summary, which tells a later --overwrite what it may delete."""
        return [part.name for part in list_files(staged)] if self.kind == "folder" else None

    def publish(self, staged: Location, summary: Fields) -> None:
        """Put a finished output in place, with its summary."""
        outer = self.outer_summary
        with locked(self.output):
            self._require_output_replaceable()  # Another job may have written it meanwhile.
            if self._has_outer_summary:
                self._require_summary_replaceable(outer)
            if isinstance(self.output, Path) and isinstance(outer, Path):
                own = written_on_success(outer, summary) if self._has_outer_summary else None
                with own or nullcontext():
                    self._place(staged, summary)
            else:
                if self.kind != "folder":
                    write_bytes(self._unfinished_mark, b"")
                if self._has_outer_summary:
                    remove_summary(outer)
                self._place(staged, summary)
                if self._has_outer_summary:
                    write_summary(outer, summary)
                if self.kind != "folder":
                    self._unfinished_mark.unlink()
            self._forget_attempts()
            default = self._default_summary
            if self.overwrite and outer != default and summary_at(default):
                remove_summary(default)  # It describes the output that was just replaced.

    def record_attempt(self, summary_for: Callable[[Location], Fields]) -> None:
        """Store the summary of a run that wrote nothing, where it displaces no output's own.

        `summary_for` is told that place.
        """
        with locked(self.output):
            path = self._failed_summary if self._has_output_with_summary() else self.outer_summary
            self._require_summary_replaceable(path)
            write_summary(path, summary_for(path))

    def renew_outer_summary(self, summary: Fields, inputs: Sequence[Location]) -> None:
        """Write a reused output's summary to --summary, and delete those of failed attempts."""
        if self.summary is not None and summary_at(self.summary, whole=True) != summary:
            self._require_summary_free(inputs)
            write_summary(self.summary, summary)
        self._forget_attempts()

    def stored_summary(self) -> Fields | None:
        """Read the summary that an earlier run left with the output."""
        path = self.output / SUMMARY_NAME if self.kind == "folder" else self.outer_summary
        return summary_at(path, whole=True)

    def _place(self, staged: Location, summary: Fields) -> None:
        if self.kind != "folder":
            move(staged, self.output)
        elif isinstance(staged, Path) and isinstance(self.output, Path):
            for name, data in as_files(summary, SUMMARY_NAME).items():
                (staged / name).write_bytes(data)
            _swap_folder(staged, self.output)
        else:
            _refill_folder(staged, self.output, summary)

    @property
    def _has_outer_summary(self) -> bool:
        return self.kind != "folder" or self.summary is not None

    @property
    def outer_summary(self) -> Location:
        return self.summary or self._default_summary

    @property
    def _default_summary(self) -> Location:
        return self.output.with_name(f"{self.output.name}.summary.json")

    @property
    def _failed_summary(self) -> Location:
        outer = self.outer_summary
        return outer.with_name(f"{outer.name.removesuffix('.json')}.failed.json")

    @property
    def _unfinished_mark(self) -> Location:
        """This mark shows that a file with no summary is ours. A folder's parts carry a tag."""
        return self.output.with_name(f".{clipped(self.output.name, 200)}.unfinished")

    def _has_output_with_summary(self) -> bool:
        return self.output.exists() and bool((summary_at(self.outer_summary) or {}).get("output"))

    def _forget_attempts(self) -> None:
        for path in self._default_summary, self._failed_summary:
            if _records_no_output(path):
                remove_summary(path)

    def _is_unfinished(self) -> bool:
        output = self.output
        if self.kind != "folder":
            marked = self._unfinished_mark.exists()
            return marked and output.is_file() and not self.outer_summary.exists()
        if isinstance(output, Path) or not output.is_dir() or (output / SUMMARY_NAME).exists():
            return False
        parts = [
            entry for entry in _contents(output).values() if not _is_named(entry, _BESIDE_PARTS)
        ]
        return all(for_each(is_output_part, parts, at=output))

    def _require_summary_free(self, inputs: Sequence[Location]) -> None:
        outer = self.outer_summary
        _require_apart(outer, inputs)
        if within(outer, self.output):
            raise InputError(
                f"--summary {outer} lies in the output. Choose a path outside it; an output "
                f"folder has its own {SUMMARY_NAME} in any case."
            )
        if outer.is_dir() or within(self.output, outer):
            raise InputError(f"{outer} is a folder. Give --summary the path of a file.")
        self._require_summary_replaceable(outer)
        if self._has_output_with_summary():
            self._require_summary_replaceable(self._failed_summary)

    def _require_summary_replaceable(self, path: Location) -> None:
        if not path.exists() or _records_no_output(path):
            return
        if summary_at(path) is None and (path.is_dir() or path.stat().st_size):
            raise InputError(
                f"{path} exists and is not a distcal summary, so even --overwrite will not "
                "replace it. Move it away, or choose another --summary."
            )
        if not self.overwrite:
            raise InputError(f"{path} exists. Add --overwrite, or choose another --summary.")

    def _require_output_replaceable(self) -> None:
        output, as_folder = self.output, self.kind == "folder"
        if isinstance(output, Path):
            undo_broken_swap(output)
        if not output.exists() or (as_folder and output.is_dir() and not entries(output)):
            return
        if self._is_unfinished():
            return
        if not self.overwrite:
            raise InputError(f"{output} exists. Add --overwrite, or choose another --output.")
        if output.is_dir() != as_folder:
            raise InputError(
                f"{output} holds something other than an earlier output of this kind, so "
                "--overwrite will not delete it. Remove it yourself, or choose another --output."
            )
        if as_folder and (foreign := _foreign_names(output)):
            more = f" (and {len(foreign) - 1:,} more)" * (len(foreign) > 1)
            raise InputError(
                f"{output} holds {foreign[0]}{more}, which no distcal summary there accounts for, "
                "so --overwrite will not delete it. Move it away, or choose another --output."
            )


def _require_apart(written: Location, inputs: Sequence[Location]) -> None:
    require_writable(written)
    for read in inputs:
        if overlap(written, read):
            raise InputError(
                f"Writing {written} would change the input {read}. Choose another path."
            )


def _swap_folder(staged: Path, output: Path) -> None:
    first_part = min(output.rglob("part-*.parquet"), default=None)
    for new in list(staged.rglob("*")):
        old, like = output / new.relative_to(staged), output if new.is_dir() else first_part
        inherit_access(new, old if old.exists() else like or old)
    inherit_access(staged, output)
    swap_folder(staged, output)


def _refill_folder(staged: Location, output: Location, summary: Fields) -> None:
    parts = list_files(staged)
    for mark in "_SUCCESS", SUMMARY_NAME:
        (output / mark).unlink(missing_ok=True)
    for_each(lambda old: old.unlink(), _contents(output).values(), at=output)
    for emptied in entries(output):
        discard(emptied)
    for folder in {(output / part.name).parent for part in parts}:
        folder.mkdir(parents=True, exist_ok=True)
    for_each(lambda part: move(part.path, output / part.name), parts, at=output)
    if [(f.name, f.size) for f in list_files(output)] != [(f.name, f.size) for f in parts]:
        raise ResourceError(f"Another job is writing {output} too. Run one at a time.")
    for name, data in as_files(summary, SUMMARY_NAME).items():
        write_bytes(output / name, data, drafts=staged)


def _is_named(path: Location, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _contents(folder: Location) -> dict[str, Location]:
    """Find every file below a folder, hidden or not, by its path there. Links are not followed."""
    if isinstance(folder, Path):
        paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
        return {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: folder / name for name, *_ in folder.files()} if folder.is_dir() else {}


def _foreign_names(folder: Location) -> list[str]:
    """Name the entries that the summary does not list. If it has no list, a part's tag decides."""
    summary, top = summary_at(folder / SUMMARY_NAME), entries(folder)
    if summary is None:
        return sorted(entry.name for entry in top)
    listed = set(summary.get("output_parts") or ())
    folders = {str(up) for name in listed for up in PurePosixPath(name).parents}
    found = {entry.name: entry for entry in top if entry.name not in folders}
    found |= {
        name: entry
        for name, entry in _contents(folder).items()
        if name.partition("/")[0] in folders
    }

    def is_ours(name: str) -> bool:
        entry = found[name]
        if name in listed or name == SUMMARY_NAME or _is_named(entry, _BESIDE_PARTS):
            return ("/" in name and not isinstance(entry, Path)) or entry.is_file()
        return not listed and is_output_part(entry)

    ours = for_each(is_ours, found, at=folder)
    return sorted(name for name, known in zip(found, ours, strict=True) if not known)


def _records_no_output(path: Location) -> bool:
    """Say whether this summary is of a run that wrote nothing. A new attempt may replace it."""
    return (summary_at(path) or {}).get("output", "") is None
