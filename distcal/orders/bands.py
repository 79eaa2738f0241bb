"""Order between weighted quantile bands. Its column step needs no sort, only sums."""

from dataclasses import dataclass, replace

import numpy as np

from distcal.errors import CertificateError
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.bands import (
    Banding,
    Bands,
    Crossings,
    Cuts,
    CutSearch,
    add_crossings,
    band_sums,
    clip_to_bands,
    first_cuts,
)
from distcal.kernels.disorder import KeyRanges
from distcal.kernels.threads import spread
from distcal.orders.banding import find_bands
from distcal.problem.chunks import Chunked, Scores
from distcal.problem.engine import Engine, Order, OrderMeasure, Projection, SortedDisorder, Use
from distcal.progress import Observer, Progress, ignore

_MOST_STEPS = 2_000


@dataclass(frozen=True)
class Banded(Order):
    banding: Banding | None = None
    """The bands' edges, once the order has been fitted to a stratum."""

    promise = "bands"

    def column_step(self, engine: Engine, mass: Chunked[Vector], use: Use) -> Projection:
        between = BandProjection(engine, mass, use)
        if self.ties == "free":
            return between
        # No band parts a tie, and the whole fit is a tie's own fit clipped to its band's cuts.
        within = engine.within_ties(mass)
        return lambda values: between(within(values))

    def fitted_to(self, scores: Chunked[Scores], observe: Observer = ignore) -> "Banded":
        observe(Progress("finding the bands"))
        return replace(self, banding=find_bands(scores, self.bands))

    def find_banding(self, scores: Chunked[Scores]) -> Banding | None:
        return self.banding

    def compared(self, scores: Scores) -> Scores:
        assert self.banding is not None
        return scores._replace(keys=self.banding.of(scores.keys).astype(np.float64))

    def measure(
        self, scores: Chunked[Scores], levels: KeyRanges, sort: SortedDisorder
    ) -> OrderMeasure:
        """The largest reversal is left out, because it would always take a sort."""
        proved = levels.prove_order("free")
        broken = 0 if proved else sort(scores.view(self.compared), "free", 0.0).violations
        if self.ties != "free":
            proved, broken = False, broken + sort(scores, self.ties, 0.0).broken_ties
        return OrderMeasure("levels" if proved else "sort", broken)


class BandProjection:
    """Clips each value to the two cuts around its band."""

    def __init__(self, engine: Engine, mass: Chunked[Vector], use: Use) -> None:
        assert engine.banding is not None
        self._bands, self._count = engine.bands, engine.banding.count
        self._mass, self._exact = engine.keep(mass, self), use is not Use.SWEEP
        self._engine, self._is_for_bound = engine, use is Use.BOUND
        self._cuts: Cuts | None = None
        """Each call begins at the last one's cuts."""

    def __call__(self, given: Chunked[Matrix]) -> Chunked[Matrix]:
        # A bound is taken once and may be of any size, so it holds nothing in memory.
        values = self._engine.keep(given, self) if self._is_for_bound else given.kept()
        own = self._bands, self._mass
        exact, cuts = self._exact or self._cuts is None, self._cuts
        if cuts is None:
            cuts = first_cuts(values.sum(band_sums, *own, self._count).get())
        search = CutSearch(cuts, cuts)
        while not (search.settled if exact else search.nearly_settled):
            if search.steps > _MOST_STEPS:
                raise CertificateError(
                    "The cuts between bands did not settle. This is a bug in distcal; please "
                    "report it."
                )
            search = search.advanced(values.sum(_crossings, *own, search.trial).get())
        self._cuts = search.trial
        clipped = values.view(_clipped, self._bands, self._cuts)
        return clipped if self._is_for_bound and len(clipped) > 1 else clipped.kept()


def _crossings(values: Matrix, bands: Bands, mass: Vector, cuts: Cuts) -> Crossings:
    sums = np.zeros((*cuts.shape, 2))

    def add(j: slice) -> None:
        add_crossings(values[j], bands[j], mass, cuts[j], sums[j])

    spread(add, len(values), values.size)
    return sums


def _clipped(values: Matrix, bands: Bands, cuts: Cuts) -> Matrix:
    out = np.empty_like(values)
    spread(lambda j: clip_to_bands(values[j], bands[j], cuts[j], out[j]), len(out), out.size)
    return out
