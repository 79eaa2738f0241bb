"""Where a job's totals come from: its targets, and any further margins."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.formats.level_text import split_levels
from distcal.tables.formats.names import Names, find_column, folded, listed
from distcal.tables.targets.cells import Cells
from distcal.tables.targets.given import as_targets
from distcal.tables.targets.targets import Key, Targets

STACKED = ("variable", "level")


class Given(NamedTuple):
    """Totals that have not been read yet."""

    by: tuple[str, ...] | None
    """None if they stack several margins."""
    totals: Any
    name: str = "`totals`"
    """What messages call them, unless they are a file."""


@dataclass(frozen=True)
class Sources:
    """The arguments `targets`, `margin` and `margins`, as the caller gave them."""

    targets: Any = None
    margin: Any = None
    margins: Any = None

    def __bool__(self) -> bool:
        return self.targets is not None or bool(self.further)

    @property
    def further(self) -> list[Given]:
        """The margins besides the targets, in order."""
        margin = [self.margin] if isinstance(self.margin, str) else self.margin or ()
        given = _by_columns(margin) if isinstance(margin, Mapping) else list(map(_parsed, margin))
        if isinstance(self.margins, Mapping):
            return given + _by_columns(self.margins)
        return given + [Given(None, self.margins, "`margins`")] * (self.margins is not None)

    @property
    def files(self) -> list[str | os.PathLike[str]]:
        every = [self.targets, *(given.totals for given in self.further)]
        return [totals for totals in every if isinstance(totals, str | os.PathLike)]

    def read(
        self,
        table: str,
        columns: Sequence[str],
        options: Options,
        classes: Sequence[str] | None = None,
    ) -> Targets:
        """They are `Cells`, unless they are one complete set. `classes` name a sequence's items."""
        if not self:
            raise InputError("There are no totals. Give --targets, --margin or --margins.")
        if options.by and self.targets is None:
            raise InputError(
                "--by names the strata of --targets. Add those, or give the columns to a margin, "
                f"as --margin {','.join(options.by)}=FILE."
            )
        found = []
        if self.targets is not None:
            found.append(as_targets(self.targets, options, classes, columns))
        for by, totals, name in self.further:
            for column in by or ():  # Or a slip in the flag would be blamed on the file.
                find_column(table, columns, column, "a margin")
            own = as_targets(totals, replace(options, by=by or STACKED), None, columns, name)
            found += [own] if by else unstacked(own, columns)
        first, *others = found
        if options.score is not None and options.rescale_targets and not others:
            raise InputError(
                "--score has one total for each stratum, so --rescale-targets does not apply "
                "without a second margin. Leave it out."
            )
        flags = ["--by"] * (self.targets is not None) + ["a margin"] * len(found)
        crossed = [
            find_column(table, columns, name, flag)
            for margin, flag in zip(found, flags, strict=False)
            for name in margin.by
        ]
        if not others and first.partial is None and options.missing_strata == "refuse":
            return first
        return Cells.crossing(found, list(dict.fromkeys(crossed)), options)


def unstacked(stacked: Targets, columns: Sequence[str]) -> list[Targets]:
    """A margin for each variable, in the source's order. `state,age` has levels like `OH,18-29`.

    Any columns before the variable and the level name strata, which every margin keeps.
    """
    groups: dict[str, list[int]] = {}
    for s in np.argsort(stacked.first_lines).tolist():
        groups.setdefault(folded(stacked.strata[s][-2]), []).append(s)
    margins: list[Targets] = []
    for own in groups.values():
        variable = stacked.strata[own[0]][-2]
        is_column = Names("The table", columns).find(variable) is not None
        by = (variable,) if is_column else _columns(variable) if variable else ()
        name = f"{stacked.name} ({variable or 'overall'})"
        levels = sorted(zip(_levels(name, by, [stacked.strata[s] for s in own]), own, strict=True))
        margin = stacked.subset([s for _, s in levels], [key for key, _ in levels])
        by = (*stacked.by[:-2], *by)
        margins.append(replace(margin, name=name, by=by, notes=[] if margins else stacked.notes))
    return margins


def _levels(name: str, by: Sequence[str], lines: list[Key]) -> Iterator[Key]:
    seen = set()
    for *stratum, _, level in lines:
        key = split_levels(level) if by[1:] else (level,)[: len(by)]
        if len(key) != len(by):
            raise InputError(
                f"{name} has the level {level!r}. Give a value for each of {listed(by)}, with "
                "commas between, or give this margin a file of its own with --margin."
            )
        if (key := (*stratum, *key)) in seen:
            if not by:
                raise InputError(f"{name} has lines with no variable. Name it on every line.")
            raise InputError(f"{name} gives the level {level!r} twice. Keep one.")
        seen.add(key)
        yield key


def _parsed(text: Any) -> Given:
    names, _, file = str(text).partition("=")
    if not (isinstance(text, str) and file and all(by := _columns(names))):
        raise InputError(
            f"--margin must be COLS=FILE, such as age=age.csv, not {text!r}. A file that stacks "
            "several margins goes to --margins, and one of overall totals to --targets."
        )
    return Given(by, os.path.expanduser(file))  # noqa: PTH111


def _by_columns(margins: Mapping[Any, Any]) -> list[Given]:
    if any(key in ((), "") for key in margins):
        raise InputError("A margin needs a column. Give overall totals as the targets.")
    return [
        Given(
            tuple(map(str, key)) if type(key) is tuple else (str(key),), own, f"`margins[{key!r}]`"
        )
        for key, own in margins.items()
    ]


def _columns(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))
