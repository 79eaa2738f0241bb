"""Which of a survey's columns play which part, matched by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.formats.names import Names, find_column, listed
from distcal.tables.validation.columns import Columns, require_distinct, require_results_absent
from distcal.totals.margin import Margin
from distcal.weighting.method import WeightingOptions


@dataclass(frozen=True)
class SurveyColumns:
    weight: str | None
    given: list[str]
    """The replicates that the table has."""
    replicates: list[str]
    """Those, or the ones that are made."""
    results: list[str]
    numeric: list[str]
    """One for each numeric margin."""
    categories: list[str]
    each: tuple[str, ...]
    household: str | None
    psu: str | None
    design_strata: str | None
    estimated: list[tuple[str, bool]]
    """Each column, and whether its numbers were said to be levels."""
    groups: list[str]

    @classmethod
    def match(
        cls,
        table: str,
        names: Sequence[str],
        margins: Sequence[Margin],
        each: tuple[str, ...],
        method: WeightingOptions,
        options: Options,
    ) -> "SurveyColumns":
        def find(name: str | None, flag: str) -> str | None:
            return None if name is None else find_column(table, names, str(name), flag)

        require_distinct(table, names)
        weight, prefix = find(options.weight, "--weight"), options.output_prefix
        numeric = [margin.numeric for margin in margins if margin.numeric is not None]
        categories = list(dict.fromkeys([*each, *(name for own in margins for name in own.by)]))
        offered = [name for name in names if name not in (weight, *numeric, *categories)]
        given = _replicates(table, names, offered, method.replicates)
        if given and weight is None and method.replicate_kind != "multipliers":
            raise InputError(
                "--replicates needs --weight, since standard errors come from how far each "
                "replicate lies from the full sample's weight. Give that column to --weight. It "
                f"is one of those of {table}: {listed(names)}. If all rows weigh the same, add a "
                "column that holds that weight."
            )
        if "weight" in given:
            raise InputError(
                f"The replicate 'weight' and the main weight would both be {prefix}weight. Rename "
                "that column, or give it to --weight."
            )
        found = cls(
            weight=weight,
            given=given,
            replicates=given,
            results=[prefix + name for name in ("weight", *given)],
            numeric=numeric,
            categories=categories,
            each=each,
            household=find(method.household, "--household"),
            psu=find(method.psu, "--psu"),
            design_strata=find(method.design_strata, "--design-strata"),
            estimated=[
                marked(table, names, name, ":shares", "--estimate") for name in method.estimate
            ],
            groups=[find_column(table, names, own, "--estimate-by") for own in method.estimate_by],
        )
        require_results_absent(table, names, found.plain)
        return found

    def with_made(self, count: int) -> "SurveyColumns":
        """They are written unless there are estimates."""
        made, prefix = (
            [f"rep_{k + 1}" for k in range(count)],
            self.results[0].removesuffix("weight"),
        )
        written = [] if self.estimated else [prefix + name for name in made]
        return replace(self, replicates=made, results=[*self.results, *written])

    @property
    def weights(self) -> list[str]:
        return self.given if self.weight is None else [self.weight, *self.given]

    @property
    def identifiers(self) -> list[str]:
        """A row that lacks one of these is bad."""
        names = self.household, self.psu, self.design_strata
        return list(dict.fromkeys(name for name in names if name is not None))

    @property
    def plain(self) -> Columns:
        """As containers and writers take them, with each column of weights for a class."""
        numbers = list(dict.fromkeys([*self.weights, *self.numeric]))
        asked = [*(name for name, _ in self.estimated), *self.groups]
        others = tuple(dict.fromkeys([*self.categories, *self.identifiers, *asked]))
        return Columns(self.results, numbers, self.results, None, others)


def marked(table: str, names: Sequence[str], text: str, mark: str, flag: str) -> tuple[str, bool]:
    """A column, and whether the mark follows its name."""
    has_mark = text.endswith(mark) and Names(table, names).find(text) is None
    return find_column(table, names, text.removesuffix(mark * has_mark), flag), has_mark


def _replicates(
    table: str, names: Sequence[str], offered: Sequence[str], patterns: Sequence[str]
) -> list[str]:
    matched = set()
    for pattern in patterns:
        if not (own := {n for n in offered if n == pattern or fnmatchcase(n, pattern)}):
            raise InputError(
                f"--replicates {pattern!r} matches no column of {table} but the weight's and "
                f"the margins'. It has {listed(names)}. In a shell, quote a pattern: 'rw_*'."
            )
        matched |= own
    return [name for name in offered if name in matched]
