"""The column step between bands, on any number of chunks. Only sums pass between them."""

from typing import cast

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.engines.shelf import Shelf
from distcal.errors import CertificateError
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.band_cuts import Search, first_cuts
from distcal.kernels.bands import Bands, Crossings, Cuts, add_crossings, band_sums, clip_to_bands
from distcal.kernels.threads import spread
from distcal.solvers.engine import Chunked

_MOST_STEPS = 2_000


class BandProjection:
    def __init__(
        self, bands: Partitions[Bands], count: int, mass: Chunked[Vector], shelf: Shelf, exact: bool
    ) -> None:
        self._bands, self._count, self._exact = bands, count, exact
        self._mass = shelf.keep(cast(Partitions[Vector], mass), self)
        self._cuts: Cuts | None = None
        """The last call's, where the next begins."""

    def __call__(self, given: Chunked[Matrix]) -> Chunked[Matrix]:
        values, own = cast(Partitions[Matrix], given).kept(), (self._bands, self._mass)
        exact, cuts = self._exact or self._cuts is None, self._cuts
        if cuts is None:
            cuts = first_cuts(values.sum(band_sums, *own, self._count).get())
        search = Search(cuts, cuts)
        while not (search.settled if exact else search.nearly_settled):
            if search.steps > _MOST_STEPS:
                raise CertificateError(
                    "The cuts between bands did not settle. This is a bug in distcal; please "
                    "report it."
                )
            search = search.advanced(values.sum(_crossings, *own, search.trial).get())
        self._cuts = search.trial
        return values.map(_clipped, self._bands, self._cuts)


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
