"""Rows that do not sum to 1: storage noise is left, rounding is repaired, the rest is refused."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

import numpy as np

from distcal.execution.order_check import OrderProof, measure_order
from distcal.execution.partitions import Partitions
from distcal.kernels import normalise
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.factors import rising_exp
from distcal.options import InputKind, Options
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Scores
from distcal.tables.validation.faults import Cause, Faults, RowNumbers
from distcal.tables.validation.scan import Raw, Scan

_STORAGE_NOISE = 1e-5
_MOST_ROUNDING = 0.5  # With many classes and few decimals, a row of two 1s would pass otherwise.
_FLOAT16_DECIMALS = 3  # Any number up to 1 with so few decimals looks like a printed float16.

OrderSource = Literal["input", "repaired", "normalised"]


@dataclass(frozen=True)
class Probabilities:
    scores: Partitions[Scores]
    order_source: OrderSource
    notes: list[str] = field(default_factory=list)


def to_probabilities(
    table: str, raw: Partitions[Raw], numbers: Partitions[RowNumbers], found: Scan, options: Options
) -> Probabilities:
    if options.score is not None:
        return Probabilities(raw.view(_with_rest, options.input_kind), "input")
    if options.input_kind in ("logits", "scores"):
        # Such numbers do not compare between rows, so the order can only be the probabilities'.
        return Probabilities(raw.view(_normalised, options.input_kind == "logits"), "normalised")

    whole = 100.0 if options.input_kind == "percent" else 1.0
    worst = max(found.highest_sum - whole, whole - found.lowest_sum) / whole
    if worst <= _STORAGE_NOISE * (1 - 1e-6):  # 0.99999 itself is rounding, to five decimals
        return Probabilities(raw.view(_as_given, whole), "input")

    values = raw.view(attrgetter("values"))
    places = max(values.collect(normalise.decimals, whole))
    precision = min(values.collect(_short_float_error))
    raw.sum(_unexplained, numbers, whole, places, precision).get().refuse(table)
    note = f"Rows miss their sum by up to {worst * whole:.2g}, as rounding explains. Each was "
    # A float's error is in proportion to its value, so a small score must not move by much.
    decimals = None if precision and places > _FLOAT16_DECIMALS else places
    note += "moved to the nearest row that sums to 1" if decimals else "divided by its sum"
    if options.tie_rule == "free":
        scores = raw.view(_repaired, whole, decimals, True)
        p = scores.view(attrgetter("p"))
        proof = scores.sum(OrderProof.of, p, None, len(scores)).get()
        if measure_order(scores, p, Strict("free"), options.seed, proof).violations == 0:
            return Probabilities(scores, "input", notes=[f"{note}; the order kept is the input's."])
        reason = "that reverses some of the input's pairs"
    else:
        flag = f"--ties {options.ties}" if options.penalty is None else "--penalty"
        reason = f"the input's order with {flag} could flatten every class"
    note += f". The order kept is that of the repaired rows, because {reason}."
    return Probabilities(raw.view(_repaired, whole, decimals, False), "repaired", notes=[note])


def _normalised(raw: Raw, logits: bool) -> Scores:
    p = normalise.softmax(raw.values) if logits else normalise.proportions(raw.values)
    return Scores(p, p, raw.weight)


def _with_rest(raw: Raw, kind: InputKind) -> Scores:
    own = raw.values[:1]
    if kind == "logits":
        odds = rising_exp(-np.abs(own))
        own = np.where(own < 0, 1 / (1 + 1 / odds) * (own > -700), 1 / (1 + odds))
    own = np.minimum(own / 100 if kind == "percent" else own, 1.0)
    p = np.vstack([own, 1 - own])
    return Scores(p, p, raw.weight)


def _as_given(raw: Raw, whole: float) -> Scores:
    exact = whole == 1 and raw.values.max() <= 1
    p = raw.values if exact else np.minimum(raw.values / whole, 1.0)
    return Scores(p, raw.values, raw.weight)


def _repaired(raw: Raw, whole: float, places: int | None, raw_order: bool) -> Scores:
    if places is None:
        p = normalise.proportions(raw.values)
    else:
        p = normalise.repair_rounding(raw.values, whole, places)
    return Scores(p, raw.values if raw_order else p, raw.weight)


def _short_float_error(values: Matrix) -> float:
    """How far a row's sum may be off, if the values are float16 or bfloat16, and otherwise 0.

    The values themselves show this, so that it is known in CSV too. A softmax in such a type rounds
    each term, their sum and each quotient, and printing in the fewest digits rounds once more.
    """
    distinct = np.unique(values[:, :100])  # The first few rows nearly always settle it.
    if error := _error_of(distinct):
        return min(error, _error_of(np.unique(values)))
    return 0.0


def _error_of(distinct: Vector) -> float:
    if not (np.ldexp(np.frexp(distinct)[0], 8) % 1).any():
        return 4 * 2.0**-8
    with np.errstate(over="ignore"):
        half = distinct.astype(np.float16)
    fits = (half == distinct).all() or (half.astype(str).astype(np.float64) == distinct).all()
    return 4 * 2.0**-11 if fits else 0.0


def _unexplained(
    raw: Raw, numbers: RowNumbers, whole: float, places: int, precision: float
) -> Faults:
    rounding = min(len(raw.values) * 0.5 * 10.0**-places, _MOST_ROUNDING) * (1 + 1e-4)
    cause = Cause(
        f"scores that do not sum to {whole:g}, by more than rounding explains",
        "Check that every class has its column. If the values are not probabilities, say what "
        "they are with --input-kind percent, logits or scores (which divides each row by its sum).",
    )
    sums = raw.values.sum(axis=0)
    bad = np.abs(sums / whole - 1) > max(rounding, precision, _STORAGE_NOISE)
    return Faults.where(bad, cause, numbers, lambda row: f"the sum is {sums[row]:.8g}")
