"""Where results go. An output appears whole or not at all, and replaces nothing unasked."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from distcal.errors import InputError
from distcal.tables.folders import require_writable, temporary_folder, within

SUMMARY_NAME = "_summary.json"

Kind = Literal["parquet", "csv", "folder"]


@dataclass(frozen=True)
class Destination:
    output: Path
    summary: Path | None
    overwrite: bool

    @property
    def kind(self) -> Kind:
        suffix = self.output.suffix.lower()
        return "parquet" if suffix == ".parquet" else "csv" if suffix == ".csv" else "folder"

    def require_free(self, inputs: Sequence[Path]) -> None:
        """Refuse, before any work, what could not or should not be written afterwards."""
        outer = self._outer_summary
        for written in (self.output, outer):
            require_writable(written)
            for read in inputs:
                if within(read, written) or within(written, read):
                    raise InputError(
                        f"Writing {written} would change the input {read}. Choose another path."
                    )
        if within(outer, self.output):
            raise InputError(
                f"--summary {outer} lies in the output. Choose a path outside it; an output "
                f"folder has its own {SUMMARY_NAME} in any case."
            )
        self._require_output_replaceable()
        if outer.is_dir():
            raise InputError(f"{outer} is a folder. Give --summary the path of a file.")
        if outer.exists() and not self.overwrite and not _records_no_output(outer):
            raise InputError(f"{outer} exists. Add --overwrite, or choose another --summary.")

    def staging(self, job: Path | None = None) -> AbstractContextManager[Path]:
        """A hidden folder beside the output: workers can reach it, and a rename is atomic."""
        return temporary_folder(self.output.parent, f".{self.output.name[:100]}", job)

    def publish(self, staged: Path, summary: str) -> None:
        """Put a finished output in place. All writing comes first, so only renames can fail."""
        self._require_output_replaceable()  # Another job may have written it meanwhile.
        if self.kind != "folder":
            with self._summary_on_success(summary):
                staged.replace(self.output)
            return
        (staged / SUMMARY_NAME).write_text(summary, encoding="utf-8")
        with self._summary_on_success(summary) if self.summary else nullcontext():
            self._swap_folder(staged)
        if _records_no_output(self._outer_summary):
            self._outer_summary.unlink()  # an earlier attempt's, and now untrue

    def write_summary(self, summary: str) -> None:
        with self._summary_on_success(summary):
            pass

    @contextmanager
    def _summary_on_success(self, summary: str) -> Iterator[None]:
        with temporary_folder(self._outer_summary.parent, ".summary") as folder:
            (folder / SUMMARY_NAME).write_text(summary, encoding="utf-8")
            yield
            (folder / SUMMARY_NAME).replace(self._outer_summary)

    def _swap_folder(self, staged: Path) -> None:
        replaced = staged.with_name("replaced")
        try:
            if self.output.exists():
                self.output.rename(replaced)
            staged.rename(self.output)
        finally:
            if replaced.exists() and not self.output.exists():
                replaced.rename(self.output)

    @property
    def _outer_summary(self) -> Path:
        return self.summary or self.output.with_name(f"{self.output.name}.summary.json")

    def _require_output_replaceable(self) -> None:
        output, as_folder = self.output, self.kind == "folder"
        if not output.exists() or (as_folder and output.is_dir() and not any(output.iterdir())):
            return
        if not self.overwrite:
            raise InputError(f"{output} exists. Add --overwrite, or choose another --output.")
        if output.is_dir() != as_folder or (as_folder and not _is_output_folder(output)):
            raise InputError(
                f"{output} holds something other than an earlier output of this kind, so "
                "--overwrite will not delete it. Remove it yourself, or choose another --output."
            )


def _is_output_folder(folder: Path) -> bool:
    ours = (SUMMARY_NAME, "part-*.parquet", "_SUCCESS", ".*.crc", ".DS_Store")  # or others' litter
    known = all(entry.is_file() and any(map(entry.match, ours)) for entry in folder.iterdir())
    return known and (folder / SUMMARY_NAME).is_file()


def _records_no_output(path: Path) -> bool:
    """Whether this is the summary of a run that wrote nothing, which a new attempt may replace."""
    try:
        summary = json.loads(path.read_text(encoding="utf-8"))
        return "format_version" in summary and summary["output"] is None
    except (OSError, ValueError, KeyError, TypeError):
        return False
