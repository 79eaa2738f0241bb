"""An order as linear constraints, which are few whatever the ties."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from distcal.kernels.arrays import Flags, Integers, Vector
from distcal.problem.chunks import Rows, Scores
from distcal.problem.engine import Order


class OrderConstraints:
    """The unknowns are the table's values, then cuts between groups, or penalised falls."""

    def __init__(self, scores: Scores, order: Order, live: Flags) -> None:
        """Only the `live` classes have values."""
        self.origins: list[float] = []
        """A value near each unknown that is not a value."""
        p, keys, compared = scores.p[live], scores.keys[live], order.compared(scores).keys[live]
        classes = [np.arange(len(p)).repeat(p.shape[1])]
        self._p, self._order = p.ravel(), order
        self._rising: list[Integers] = []  # each (2, pairs): first ≤ second + its slack
        self._slacks: list[Vector] = []
        self._equal: list[Integers] = []
        lowest = []  # if these are ≥ 0, all are
        for j, column in enumerate(keys):
            first = j * len(column)
            groups = self._bind_ties(_groups(column, first))
            if order.bands:
                groups = [(band, band) for band in _groups(compared[j], first)]
            lowest.append(groups[0][0])
            earlier = len(self.origins)
            for (_, below), (above, _) in pairwise(groups):
                self._separate(below, above, order.slack)
            classes.append(np.full(len(self.origins) - earlier, j))
        self.classes = np.concatenate(classes)
        """The class of each value and cut."""
        if order.is_soft:
            self.origins = [0.0] * (p.size - len(p))
        self._identity = sparse.eye_array(p.size + len(self.origins), format="csr")
        self._lowest = np.concatenate(lowest)
        if order.slack or order.is_soft:
            self._lowest = np.arange(p.size if order.slack else self._identity.shape[0])

    def equalities(self, rows: Rows, shares: Vector) -> tuple[sparse.csr_array, Vector]:
        """Rows, and what each must come to: the row sums, the shares, and then equal ties."""
        classes, count = len(shares), len(rows.w)
        row_sums = sparse.hstack([sparse.eye_array(count)] * classes)
        # The last class's total follows from the rest, and would make the system singular.
        means = sparse.kron(sparse.eye_array(classes - 1, classes), rows.w[None, :] / count, "csr")
        sums = sparse.vstack([row_sums, means], format="csr")
        sums.resize((sums.shape[0], self._identity.shape[0]))
        ties = self._differences(self._equal)
        wanted = [rows.sums, shares[:-1] * rows.w.mean(), np.zeros(ties.shape[0])]
        return sparse.csr_array(sparse.vstack([sums, ties])), np.concatenate(wanted)

    def inequalities(self, every_floor: bool = False) -> tuple[sparse.csr_array, Vector]:
        """Rows, and what each may come to at most. The last keep values from going negative."""
        lowest = np.arange(len(self._p)) if every_floor else self._lowest
        falls = self._differences(self._rising)
        if self._order.is_soft:
            falls = falls - self._identity[len(self._p) :]
        limits = np.concatenate([*self._slacks, np.zeros(len(lowest))])
        return sparse.vstack([falls, -self._identity[lowest]], format="csr"), limits

    def _bind_ties(self, ties: list[Integers]) -> list[tuple[Integers, Integers]]:
        """For each tie, the members that may be its lowest, and those that may be its highest."""
        if self._order.ties == "free":
            return [(tie, tie) for tie in ties]
        pairs = np.hstack([np.stack([tie[:-1], tie[1:]]) for tie in ties])
        if self._order.ties == "equal":
            self._equal.append(pairs)
        else:
            self._rise(pairs, 0.0)
        return [(tie[:1], tie[-1:]) for tie in ties]

    def _separate(self, below: Integers, above: Integers, slack: float) -> None:
        if len(below) == 1 or len(above) == 1:
            self._rise(np.stack(np.broadcast_arrays(below, above)), slack)
            return
        cut = np.array([len(self._p) + len(self.origins)])
        self.origins.append((self._p[below].max() + self._p[above].min()) / 2)
        self._separate(below, cut, 0.0)
        self._separate(cut, above, slack)

    def _rise(self, pairs: Integers, slack: float) -> None:
        self._rising.append(pairs)
        self._slacks.append(np.full(pairs.shape[1], slack))

    def _differences(self, pairs: list[Integers]) -> sparse.csr_array:
        """A row for each pair: its first unknown less its second."""
        first, second = np.concatenate([np.empty((2, 0), np.int64), *pairs], axis=1)
        return self._identity[first] - self._identity[second]


def _groups(keys: Vector, first: int) -> list[Integers]:
    order = np.argsort(keys, kind="stable")
    return np.split(order + first, np.flatnonzero(np.diff(keys[order]) > 0) + 1)
