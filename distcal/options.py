"""Every setting that shapes a result, with its default and its legal range."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, Self, TypeVar, get_args

from distcal.errors import InputError

DistanceName = Literal["euclidean", "kl"]
InputKind = Literal["probabilities", "percent", "logits", "scores"]
Method = Literal["project", "rake"]
MissingStrata = Literal["refuse", "free"]
OnBadRow = Literal["refuse", "skip"]
OnFlatten = Literal["keep", "rake"]
OrderName = Literal["auto", "strict"]
Promise = Literal["strict", "bands", "slack", "none"]
SolverName = Literal["auto", "admm", "dykstra", "qp"]
Ties = Literal["free", "equal", "stable"]
UnmatchedTargets = Literal["refuse", "drop"]

_CHOICES = {
    "distance": DistanceName,
    "input_kind": InputKind,
    "method": Method,
    "missing_strata": MissingStrata,
    "on_bad_row": OnBadRow,
    "on_flatten": OnFlatten,
    "order": OrderName,
    "solver": SolverName,
    "ties": Ties,
    "unmatched_targets": UnmatchedTargets,
}
_RELAXATIONS = {"bands": (int, 1, 10_000), "slack": (float, 0, 1), "penalty": (float, 0, 1e15)}
LITERAL = (*_RELAXATIONS, "solver", "distance", "on_flatten")
"""A job that has any of these, or the method `rake`, is solved as it asks and not by `auto`."""
SQUARED = (None, "euclidean")
"""The values of `distance` that go with slack, a penalty, `dykstra` and `qp`."""
AUTO_BANDS = 10
_AUTO_SWEEPS = 5_000  # The last phase keeps 2,000 of them.


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings shared by the command line and the Python API: `max_iter` is `--max-iter`."""

    columns: Sequence[str] | None = None
    """The score columns. By default, those that the targets name."""
    score: str | None = None
    """One column of probabilities, in place of a column for each class."""
    weight: str | None = None
    """The column of row weights. By default every row weighs 1."""
    by: Sequence[str] | None = None
    """The columns whose combinations are the strata, each with its own totals and order."""
    each: Sequence[str] | None = None
    """The job is repeated for each combination of these columns, with the same totals."""
    input_kind: InputKind = "probabilities"
    input_prefix: str = "p_"
    output_prefix: str = "q_"
    assign: str | None = None
    """A column to add, with one class for each row, drawn so that the totals are still met."""
    on_bad_row: OnBadRow = "refuse"
    """With `skip`, a bad row stays in the output with empty results."""
    separator: str | None = None
    """Between the fields of a text table. By default, it is found from the file."""
    decimal: str | None = None
    """The decimal mark of text files, for those that do not show which it is."""
    encoding: str | None = None
    """Of text files that are neither UTF-8 nor marked."""
    sheet: str | None = None
    """The worksheet that holds the table, in a workbook of several."""
    rescale_targets: bool = False
    """Use the totals as proportions, whatever they sum to, and fit later margins to the first."""
    missing_strata: MissingStrata = "refuse"
    """With `free`, a stratum or a margin's level that has no totals is left to the others."""
    unmatched_targets: UnmatchedTargets = "refuse"
    """With `drop`, totals that have no rows to meet them are left out, with a note."""
    order: OrderName | None = None
    """With `auto`, each stratum keeps the strongest order that does no harm.

    That is the default, unless another option says how to solve.
    """
    distance: DistanceName | None = None
    """What is minimised. It is `kl` with `bands` or `score`, and `euclidean` in strict order."""
    ties: Ties = "free"
    """Rows with equal scores: in any order, kept equal, or ordered by position."""
    bands: int | None = None
    """Keep order only between this many weighted quantile bands of each class."""
    slack: float | None = None
    """Let a value fall by this much from one distinct score to the next."""
    penalty: float | None = None
    """Keep no order, but charge this for each unit that a value falls from row to row."""
    method: Method = "project"
    """`rake` scales each class by one factor instead, and keeps no order."""
    solver: SolverName | None = None
    momentum: bool = True
    """Accelerate `dykstra`. Without it, the solver is the paper's Algorithm 1."""
    gap: float | None = None
    """The largest certified (cost − optimum) / cost. By default it follows the table's size."""
    tol: float = 1e-9
    """The largest error in a row's sum or a class's share."""
    max_iter: int = 20_000
    min_spread: float = 0.1
    """A result that keeps less of the input's spread than this is `flattened`."""
    on_flatten: OnFlatten | None = None
    """With `rake`, a stratum that would be flattened is raked instead, and keeps no order."""
    partition_rows: int | None = None
    """The rows that one task holds. By default, up to four million values' worth."""
    seed: int = 0
    """Seeds every sample, and the classes that `assign` draws."""

    def __post_init__(self) -> None:
        for name, kind in _CHOICES.items():
            if getattr(self, name) not in (*get_args(kind), getattr(Options, name)):
                raise self._illegal(name, "one of " + ", ".join(get_args(kind)))
        self._settle_order()
        if self.decimal not in (None, ".", ","):
            raise self._illegal("decimal", "'.' or ','")
        self._require_number("tol", float, 1e-13, 1e-2)
        self._require_number("min_spread", float, 0, 1)
        self._require_number("max_iter", int, 1, math.inf)
        self._require_number("seed", int, 0, math.inf)
        if self.gap is not None:
            self._require_number("gap", float, 1e-12, 1)
        if self.partition_rows is not None:
            self._require_number("partition_rows", int, 1, math.inf)
        relaxed = [name for name in _RELAXATIONS if getattr(self, name) is not None]
        for name in relaxed:
            self._require_number(name, *_RELAXATIONS[name])
        if len(relaxed) > 1:
            raise InputError(f"--{relaxed[0]} and --{relaxed[1]} both relax the order. Choose one.")
        idle = relaxed + ["solver"] * (self.solver != "auto") + ["gap"] * bool(self.gap)
        if self.method == "rake" and idle:
            raise InputError(f"--{idle[0]} does not apply to --method rake. Leave one of them out.")
        squared = [f"--{name}" for name in relaxed if name != "bands"]
        squared += [f"--solver {self.solver}"] * (self.solver in ("dykstra", "qp"))
        if squared and self.distance not in SQUARED:
            raise InputError(
                f"{squared[0]} does not work with --distance kl, which is also the default with "
                f"--score. Leave it out, or add --distance euclidean."
            )
        if self.score is not None and (self.columns or self.input_kind == "scores"):
            raise InputError(
                "--score is one column of probabilities with one total, so --columns and "
                "--input-kind scores do not apply. Leave them out."
            )
        for name in "columns", "by", "each":
            if (names := getattr(self, name)) is not None:
                names = [names] if isinstance(names, str) else [str(item) for item in names]
                if len(set(names)) < len(names):
                    raise self._illegal(name, "a list of different column names")
                object.__setattr__(self, name, names)
        if {"class", "total"} & {name.lower() for name in self.by or ()}:
            raise self._illegal("by", "columns with other names than the targets' class and total")
        if self.assign is not None and not (isinstance(self.assign, str) and self.assign.strip()):
            raise self._illegal("assign", "the name of a new column")
        if not self.momentum and self.solver != "dykstra":
            raise InputError("--no-momentum applies only to dykstra; add --solver dykstra.")

    def _settle_order(self) -> None:
        """Fill in the options whose defaults depend on which others were given."""
        given = {name: value for name in LITERAL if (value := getattr(self, name)) is not None}
        given |= {"method": "rake"} if self.method == "rake" else {}
        settled = {"solver": "auto", "on_flatten": "keep"}
        rivals = [name for name, value in given.items() if value != settled.get(name)]
        if self.order == "strict":
            rivals = [name for name in rivals if name in (*_RELAXATIONS, "method")]
        if self.order and rivals:
            raise InputError(
                f"--order {self.order} and {_flag(rivals[0])} {given[rivals[0]]} ask for different "
                "things. Leave one of them out."
            )
        if self.order == "auto" or not (self.order or given):
            settled["order"] = "auto"
        else:
            has_kl = self.solver not in ("dykstra", "qp")
            by_factors = has_kl and (self.bands is not None or self.score is not None)
            settled["distance"] = "kl" if by_factors else "euclidean"
        for name, value in settled.items():
            object.__setattr__(self, name, getattr(self, name) or value)

    def rungs(self, classes: int) -> "list[Options]":
        """The ways to solve a stratum, strongest first. The first that does no harm is kept.

        With two classes, KL in strict order is the logit shift, so bands would add nothing.
        """
        if self.order != "auto" and (self.on_flatten == "keep" or self.method == "rake"):
            return [self]
        no_order: dict[str, Any] = dict.fromkeys(("order", "gap", "solver", *_RELAXATIONS))
        raking = replace(
            self,
            **no_order,
            method="rake",
            momentum=True,
            distance=self.distance or "kl",
            max_iter=Options.max_iter,
        )
        if self.order != "auto":
            return [self, raking]
        sweeps = max(min(_AUTO_SWEEPS, self.max_iter // 2), self.max_iter // 10, 1)
        factors = replace(self, order=None, distance="kl", max_iter=sweeps)
        if classes == 2:
            return [factors, raking]
        return [replace(factors, distance="euclidean"), replace(factors, bands=AUTO_BANDS), raking]

    @property
    def tie_rule(self) -> Ties:
        """A penalty is paid between neighbours, so it needs tied rows in some order."""
        return self.ties if self.penalty is None else "stable"

    @property
    def promise(self) -> Promise:
        """That of the first rung."""
        if self.method == "rake" or self.penalty is not None:
            return "none"
        return "bands" if self.bands else "slack" if self.slack else "strict"

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Build options, suggesting the nearest name for an unknown one."""
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of {known}."
                raise InputError(f"There is no option {name!r}. {advice}")
        return cls(**keywords)

    def _require_number(self, name: str, kind: Any, low: float, high: float) -> None:
        value = require_number(_flag(name), getattr(self, name), kind, low, high)
        object.__setattr__(self, name, value)

    def _illegal(self, name: str, legal: str) -> InputError:
        return InputError(f"{_flag(name)} must be {legal}, not {getattr(self, name)!r}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


Number = TypeVar("Number", int, float)


def require_number(
    name: str, value: Any, kind: type[Number], low: float, high: float = math.inf
) -> Number:
    """Returns it as a plain `kind`, since NumPy scalars do not serialise as JSON."""
    is_number = isinstance(value, Integral if kind is int else Real)
    if is_number and low <= value <= high:
        return kind(value)
    noun = "a whole number" if kind is int else "a number"
    span = f"of at least {low:,g}" if high == math.inf else f"from {low:,g} to {high:,g}"
    raise InputError(f"{name} must be {noun} {span}, not {value!r}.")
