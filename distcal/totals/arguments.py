"""From the arguments `targets`, `margin` and `margins` to the margins that they give."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.notes import Note
from distcal.options import Options
from distcal.tables.formats.level_text import split_levels
from distcal.tables.formats.names import (
    Names,
    find_column,
    folded,
    is_plain_total,
    listed,
    without_prefix,
)
from distcal.tables.levels import Key
from distcal.tables.validation.columns import score_classes
from distcal.totals.layouts import Expected, is_blank, named_classes
from distcal.totals.margin import Margin
from distcal.totals.objects import read_margin

STACKED = ("variable", "level")


@dataclass(frozen=True)
class ClassTotals:
    """The margins of a table of probabilities. All have the same classes, in one order."""

    margins: list[Margin]
    by: tuple[str, ...]
    """The columns of them all."""
    classes: list[str]
    """With --score, the second is the rest, which the margins do not have."""
    need_raking: bool
    """False for one complete margin, whose levels are the strata and have their totals."""

    @property
    def name(self) -> str:
        return self.margins[0].name


class _Argument(NamedTuple):
    by: tuple[str, ...] | None
    """None if it stacks several margins."""
    totals: Any
    name: str = "`totals`"
    """What messages call it, unless it is a file."""


@dataclass(frozen=True)
class TotalsArguments:
    targets: Any = None
    margin: Any = None
    margins: Any = None
    household_margin: Any = None

    def __bool__(self) -> bool:
        return self.targets is not None or bool(self._further)

    @property
    def files(self) -> list[str | os.PathLike[str]]:
        every = [self.targets, *(own.totals for own in self._further + self._of_households)]
        return [totals for totals in every if isinstance(totals, str | os.PathLike)]

    def for_classes(
        self,
        table: str,
        columns: Sequence[str],
        options: Options,
        classes: Sequence[str] | None = None,
    ) -> ClassTotals:
        """`columns` are the table's. `classes` name the items of a plain sequence."""
        if not self:
            raise InputError("There are no totals. Give --targets, --margin or --margins.")
        if options.by and self.targets is None:
            raise InputError(
                "--by names the strata of --targets. Add those, or give the columns to a margin, "
                f"as --margin {','.join(options.by)}=FILE."
            )
        found: list[Margin] = []
        first = [_Argument(tuple(options.by or ()), self.targets)] * (self.targets is not None)
        for k, (by, totals, name) in enumerate(first + self._further):
            for column in by or () if k >= len(first) else ():
                find_column(table, columns, column, "a margin")  # before the file is blamed
            expected = Expected(STACKED if by is None else by, columns, options)
            own = _checked(read_margin(name, totals, expected, classes), expected)
            found += _unstacked(own, columns) if by is None else [own.sorted()]
        if options.score is not None and options.rescale_targets and not found[1:]:
            raise InputError(
                "--score has one total for each stratum, so --rescale-targets does not apply "
                "without a second margin. Leave it out."
            )
        flags = ["--by"] * len(first) + ["a margin"] * len(found)
        crossed = [
            find_column(table, columns, name, flag)
            for margin, flag in zip(found, flags, strict=False)
            for name in margin.by
        ]
        alone = not found[1:] and found[0].is_complete.all() and options.missing_strata == "refuse"
        return ClassTotals(
            [_with_classes_of(found[0], margin, options.input_prefix) for margin in found],
            found[0].by if alone else tuple(dict.fromkeys(crossed)),
            found[0].classes if options.score is None else score_classes(options),
            not alone,
        )

    def for_weights(
        self, table: str, columns: Sequence[str], options: Options, counted: Sequence[Margin] = ()
    ) -> list[Margin]:
        """The strata, with no totals, and then each margin, with those of numeric columns last.

        Then the same for households, if any margin counts them. `counted` are further margins.
        """
        strata = tuple(find_column(table, columns, name, "--by") for name in options.by or ())

        def read(arguments: list[_Argument]) -> Iterator[Margin]:
            for by, totals, name in arguments:
                own = [c for c in by or STACKED if folded(c) not in map(folded, strata)]
                found = read_margin(name, totals, Expected((*strata, *own), columns, options, True))
                for margin in [found.sorted()] if by else _unstacked(found, columns):
                    if by or not _is_row_of_sums(margin, columns):
                        yield _numeric_if_blank(matched(margin), len(strata))

        def matched(margin: Margin) -> Margin:
            names = tuple(find_column(table, columns, name, margin.name) for name in margin.by)
            numeric = margin.numeric and find_column(table, columns, margin.numeric, margin.name)
            return replace(margin, by=names, numeric=numeric)

        people = [*read(self._further), *map(matched, counted)]
        people.sort(key=lambda margin: margin.numeric is not None)
        households = [replace(margin, households=True) for margin in read(self._of_households)]
        if not (people or households):
            raise InputError(
                "There are no totals. Give --margin COLS=FILE, --margins FILE or --population FILE."
            )
        for margin in households:
            if margin.numeric is not None:
                raise InputError(
                    f"{margin.name} has no levels, and --household-margin counts households by "
                    f"level. For a total, divide {margin.numeric!r} among each household's members "
                    "and give it to --margin."
                )
        first = [*people, *households][0]
        keys = sorted({key[: len(strata)] for key in first.keys})
        sizes = Margin.blank(replace(first, by=strata, keys=keys), [""])
        return [sizes, *people, *[replace(sizes, households=True)] * bool(households), *households]

    @property
    def _of_households(self) -> list[_Argument]:
        return _each_with_columns(self.household_margin, "--household-margin", "household_margin")

    @property
    def _further(self) -> list[_Argument]:
        """The margins besides the targets, in order."""
        given = _each_with_columns(self.margin, "--margin", "margins")
        if isinstance(self.margins, Mapping):
            return given + _by_columns(self.margins)
        return given + [_Argument(None, self.margins, "`margins`")] * (self.margins is not None)


def _checked(margin: Margin, expected: Expected) -> Margin:
    """Less the classes that --columns leaves out, and with a note of any blanks."""
    options, notes = expected.options, list(margin.notes)
    if options.columns is not None:
        omitted = named_classes(margin.classes, expected.columns, options.input_prefix)
        omitted -= named_classes(margin.classes, options.columns, options.input_prefix)
        kept = [j for j, label in enumerate(margin.classes) if label not in omitted]
        if omitted and len(kept) > 1:
            words = f"In {margin.name}, {listed(sorted(omitted))} went unused, as --columns asks."
            margin, notes = margin.select(classes=kept), [*notes, Note("targets_unused", words)]
    _require_some(margin)
    # One may be blank by mistake, as when a workbook's formula was never computed.
    for s, j in np.argwhere(blank := margin.is_blank)[:1]:
        where = f" for {margin.describe(s)}" if margin.by else ""
        words = (
            f"{margin.name} leaves {blank.sum():,} of {blank.size:,} totals blank, and so free, "
            f"starting with class {margin.classes[j]!r}{where}."
        )
        notes.append(Note("totals_blank", words))
    return replace(margin, notes=notes)


def _require_some(margin: Margin) -> None:
    if margin.is_blank.all():
        raise InputError(f"Every total in {margin.name} is blank. Fill in those that are known.")


def _with_classes_of(first: Margin, margin: Margin, prefix: str) -> Margin:
    """Its classes in the same order and spelling."""

    def plain(label: str) -> str:
        return folded(without_prefix(label, prefix) or label)

    if margin.classes == first.classes:
        return margin
    exact = set(margin.classes) == set(first.classes)
    places = {c if exact else plain(c): j for j, c in enumerate(margin.classes)}
    wanted = first.classes if exact else list(map(plain, first.classes))
    if sorted(places) != sorted(wanted) or len(places) < len(margin.classes):
        raise InputError(
            f"{first.name} has the classes {listed(first.classes)}, but {margin.name} has "
            f"{listed(margin.classes)}. Give every margin the same classes, with a blank total "
            "where one is not known."
        )
    return replace(margin.select(classes=[places[c] for c in wanted]), classes=first.classes)


def _is_row_of_sums(margin: Margin, columns: Sequence[str]) -> bool:
    """A spreadsheet's last line, which has Total for its variable."""
    variable = "".join(margin.by[-1:])
    return is_plain_total(variable) and folded(variable) not in map(folded, columns)


def _numeric_if_blank(margin: Margin, strata: int) -> Margin:
    """A blank level alone asks for a numeric total. Beside others, it stands for missing values."""
    if len(margin.by) == strata + 1 and all(is_blank(key[-1]) for key in margin.keys):
        keys = [key[:-1] for key in margin.keys]
        margin = replace(margin, by=margin.by[:-1], keys=keys, numeric=margin.by[-1])
    _require_some(margin)
    negative = np.flatnonzero(np.where(np.isinf(margin.low), margin.high, margin.low) < 0)
    if margin.numeric is None and len(negative):
        raise InputError(
            f"{margin.name} has a negative total for {margin.describe(negative[0])}. Correct it."
        )
    return margin


def _unstacked(stacked: Margin, columns: Sequence[str]) -> list[Margin]:
    """A margin for each variable, in the source's order. `state,age` has levels like `OH,18-29`.

    Any columns before the variable and the level name strata, which every margin keeps.
    """
    groups: dict[str, list[int]] = {}
    for s, key in enumerate(stacked.keys):
        groups.setdefault(folded(key[-2]), []).append(s)
    margins: list[Margin] = []
    for own in map(stacked.select, groups.values()):
        variable = own.keys[0][-2]
        is_column = Names("The table", columns).find(variable) is not None
        by = (variable,) if is_column else _columns(variable) if variable else ()
        name = f"{stacked.name} ({variable or 'overall'})"
        keys, notes = list(_keys(name, by, own.keys)), [] if margins else stacked.notes
        by = (*stacked.by[:-2], *by)
        margins.append(replace(own, name=name, by=by, keys=keys, notes=notes).sorted())
    return margins


def _keys(name: str, by: Sequence[str], lines: list[Key]) -> Iterator[Key]:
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


def _each_with_columns(given: Any, flag: str, keyword: str) -> list[_Argument]:
    """From COLS=FILE, a list of those, or a mapping from columns to totals."""
    given = [given] if isinstance(given, str) else given or ()
    if isinstance(given, Mapping):
        return _by_columns(given, keyword)
    return [_parsed(text, flag) for text in given]


def _parsed(text: Any, flag: str) -> _Argument:
    names, _, file = str(text).partition("=")
    if not (isinstance(text, str) and file and all(by := _columns(names))):
        raise InputError(
            f"{flag} must be COLS=FILE, such as age=age.csv, not {text!r}. A file that stacks "
            "several margins goes to --margins, and one of overall totals to --targets."
        )
    return _Argument(by, os.path.expanduser(file))  # noqa: PTH111


def _by_columns(margins: Mapping[Any, Any], keyword: str = "margins") -> list[_Argument]:
    if any(key in ((), "") for key in margins):
        raise InputError("A margin needs a column. Give overall totals as the targets.")
    return [
        _Argument(
            tuple(map(str, key)) if type(key) is tuple else (str(key),),
            own,
            f"`{keyword}[{key!r}]`",
        )
        for key, own in margins.items()
    ]


def _columns(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))
