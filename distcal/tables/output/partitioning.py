"""`--partition-by`: which of Hive's folders each row is written to."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.kernels.arrays import Mergeable
from distcal.options import Options
from distcal.tables.formats import hive
from distcal.tables.formats.names import find_column
from distcal.tables.formats.source import Piece, Source, Table
from distcal.tables.formats.tags import for_output, tag
from distcal.tables.formats.text import is_printable, is_text
from distcal.tables.validation.columns import Columns

MOST_FOLDERS, MOST_FILES = 10_000, 100_000
_LONGEST_NAME = 255  # bytes, on most disks
_FIT_TO_NAME = re.compile(r"\w[\w .-]*")  # Readers disagree on escapes in a key's own name.
_NUMERAL = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)

_Level = tuple[str | None, ...]
"""A value for each key, as text."""


def _capped_union(mine: frozenset[_Level], theirs: frozenset[_Level]) -> frozenset[_Level]:
    return mine if len(mine) > MOST_FOLDERS else mine | theirs


@dataclass(frozen=True)
class _Survey(Mergeable):
    levels: Annotated[frozenset[_Level], _capped_union]
    files: int


class Folders(NamedTuple):
    names: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Keys:
    """The columns that name an output's folders, from the outermost."""

    fields: tuple[pa.Field, ...]
    from_text: bool

    @classmethod
    def of(cls, wanted: Sequence[str], source: Source, columns: Columns) -> "Keys | None":
        if not wanted:
            return None
        schema = source.schema
        names = [find_column(source.name, schema.names, key, "--partition-by") for key in wanted]
        for name in names:
            if name in columns.numbers or names.count(name) > 1:
                raise InputError(
                    f"--partition-by cannot take {name!r} here. Give different columns, none of "
                    "them a score or the weight."
                )
            if not is_printable(kind := schema.field(name).type):
                raise InputError(
                    f"Column {name!r} of {source.name} is of type {kind}. Give --partition-by "
                    "text, numbers or dates."
                )
            if not _FIT_TO_NAME.fullmatch(name):
                raise InputError(
                    f"The column {name!r} cannot name a folder that every reader understands. For "
                    "--partition-by, rename it with letters, digits and underscores."
                )
        return cls(tuple(map(schema.field, names)), source.from_text)

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    def folders(self, table: Table) -> Folders:
        """Read the keys of every row, and refuse what cannot be written."""
        found = table.pieces.sum(self._survey).get()
        flag = f"--partition-by {','.join(self.names)}"
        if len(found.levels) > MOST_FOLDERS:
            raise InputError(
                f"{flag} would make over {MOST_FOLDERS:,} folders, which is the limit. Choose "
                "fewer keys, or ones with fewer values."
            )
        if found.files > MOST_FILES:
            raise InputError(
                f"{flag} would make {found.files:,} files, and the limit is {MOST_FILES:,}. Each "
                "partition writes one to each of its rows' folders, so sort the input by those "
                "keys, or raise --partition-rows."
            )
        folders = sorted({self._folder(level) for level in found.levels})
        for name in (name for folder in folders for name in folder.split("/")):
            if len(name.encode()) > _LONGEST_NAME:
                raise InputError(
                    f"{flag} would make the folder {name[:60]}…, whose name is over "
                    f"{_LONGEST_NAME} bytes. Choose a key with shorter values."
                )
        values = zip(self.fields, zip(*found.levels, strict=True), strict=True)
        notes = [note for field, own in values for note in self._notes(field, set(own))]
        return Folders(folders, notes)

    def split(self, table: pa.Table, given: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Yield each folder with its rows, in their order. `given` are the keys as they came."""
        stored = for_output(pa.schema(map(_plain, self.fields)))
        moved = [field.name for field in self.fields if tag(field, "kept_in") != "both"]
        table = table.drop_columns(moved)
        schema = hive.with_keys(for_output(table.schema), stored)
        table = pa.table(table.columns, schema=schema)
        rows: dict[str, list[pa.Array]] = {}
        for level, own in self._grouped(given):
            rows.setdefault(self._folder(level), []).append(own)
        for folder, runs in rows.items():
            yield folder, table.take(np.sort(np.concatenate(runs)))

    def _survey(self, piece: Piece) -> _Survey:
        levels = frozenset(level for level, _ in self._grouped(piece.read(self.names)))
        return _Survey(levels, len(levels))

    def _grouped(self, table: pa.Table) -> Iterator[tuple[_Level, pa.Array]]:
        """Yield each level with its rows' numbers, but stop once there are too many."""
        keys = {str(k): hive.as_text(table[name]) for k, name in enumerate(self.names)}
        numbered = pa.table(keys | {"row": np.arange(len(table))})
        groups = numbered.group_by(list(keys), use_threads=False).aggregate([("row", "list")])
        groups = groups.slice(0, MOST_FOLDERS + 1)
        levels = zip(*(groups[key].to_pylist() for key in keys), strict=True)
        return zip(levels, (rows.values for rows in groups["row_list"]), strict=True)

    def _folder(self, level: _Level) -> str:
        # Spark cannot read `key=`, so that is written only if the input had it.
        return "/".join(
            hive.folder_name(field.name, text if text or tag(field, "kept_in") else None)
            for field, text in zip(self.fields, level, strict=True)
        )

    def _notes(self, field: pa.Field, values: set[str | None]) -> Iterator[str]:
        """Say where a reader will not see the column as it was."""
        if tag(field, "kept_in"):
            return
        if "" in values and not self.from_text:
            yield (
                f"Empty text in {field.name} was written to the folder for nulls, as Spark writes "
                "it, so it will be read back as null."
            )
        if is_text(_plain(field).type) and (harm := _harm_as_numbers(field.name, values)):
            yield (
                f"Readers such as Spark and Polars take the folders of {field.name} for numbers, "
                f"and {harm}. Tell them that {field.name} is text."
            )
        if field.name.startswith("_"):
            yield (
                f"pandas and Arrow pass over folders whose names begin with _, as those of "
                f"{field.name} do. Give them ignore_prefixes=['.', '_summary']."
            )


def require_order_free(options: Options) -> None:
    if options.tie_rule == "stable":
        flag = "--ties stable" if options.penalty is None else "--penalty"
        raise InputError(
            f"{flag} orders tied rows by their position, and --partition-by keeps that only within "
            "each folder, so the output could not be verified. Leave one of them out."
        )


def _harm_as_numbers(key: str, values: set[str | None]) -> str | None:
    """What is lost by a reader that takes a key for numbers when all its values look like them."""
    texts = sorted(filter(None, values))
    if not all(map(_NUMERAL.fullmatch, texts)):
        return None
    numbers = {text: int(text) if text.lstrip("-").isdecimal() else float(text) for text in texts}
    spellings: dict[float, str] = {}
    for text, number in numbers.items():
        if (first := spellings.setdefault(number, text)) != text:
            return f"merge {key}={first} with {key}={text}"
    changed = (f"read {key}={text} as {n}" for text, n in numbers.items() if text != str(n))
    return next(changed, None)


def _plain(field: pa.Field) -> pa.Field:
    is_coded = pa.types.is_dictionary(field.type)
    return field.with_type(field.type.value_type) if is_coded else field
