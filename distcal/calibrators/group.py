"""Group calibration, by Yang, Zhan and Gan: learn to split the rows, then calibrate each part.

Validation rows teach each partition a linear gate on the features. Holdout rows then fit the base
method within each of its groups, and the partitions' probabilities are averaged.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize

from distcal.calibrators.base import Calibrator
from distcal.calibrators.names import fitted_order
from distcal.calibrators.optimise import FitError
from distcal.calibrators.rows import CalibratorInput, Labelled, Mask
from distcal.calibrators.temperature import best_ensemble, likeliest_temperature, mixed, tempered
from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.hashing import hash_rows

_GATE_ITERATIONS = 100  # The paper stops here, converged or not: any gate is a valid partition.
_FIRST_TEMPERATURE = 1.5
_LOG_TEMPERATURES = -18.0, 18.0


@dataclass(frozen=True)
class _WithHoldout(Labelled):
    holdout: Mask


@dataclass(kw_only=True, eq=False, repr=False)
class GroupCalibration(Calibrator):
    """`gates_` is partitions × groups × features. Each group has a temperature and a mixture.

    `gate_features_` has the features' names, or is None if they came as an array.
    """

    groups: int = 2
    partitions: int = 20
    gate_penalty: float = 0.1
    random_state: int = 0

    _state = ("gates", "temperatures", "mixtures")
    _needs_every_class = False

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        classes: ArrayLike | None = None,
        features: ArrayLike | None = None,
        holdout: ArrayLike | None = None,
    ) -> Self:
        """`features` is rows × features, and is required.

        `holdout` is true for the holdout rows and false for the validation rows. By default it is
        a random half, with identical rows kept together.
        """
        self._require("groups", int, 1, 1_000)
        self._require("partitions", int, 1, 10_000)
        self._require("gate_penalty", float, 0)
        self._require("random_state", int, 0, np.inf)
        scores = CalibratorInput.of(X, self.input_kind, features)
        rows = Labelled.label(scores, y, sample_weight, classes)
        if not len(rows.features):
            raise InputError("Group calibration needs features, an array of rows × features.")
        chosen = self._random_half(rows) if holdout is None else np.asarray(holdout)
        if chosen.shape != (len(rows),) or chosen.dtype != np.bool_:
            raise InputError(f"holdout must be True or False for each of X's {len(rows):,} rows.")
        return self._fit(_WithHoldout(**vars(rows), holdout=chosen))

    def predict_proba(
        self, X: ArrayLike, *, features: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        rows = self._rows(X, features)
        if len(rows.features) != (fitted := self.gates_.shape[-1]):
            raise InputError(f"features must have the {fitted} columns that were fitted.")
        order = fitted_order("features", rows.feature_names, self.gate_features_)
        return self._predict(replace(rows, features=rows.features[order]), self.order_)

    @abstractmethod
    def _base(self, rows: Labelled) -> tuple[float, Vector]:
        """Fit the base method, and return it as a temperature and a mixture, as ETS has them."""

    def _learn(self, rows: Labelled) -> None:
        assert isinstance(rows, _WithHoldout)
        validation, holdout = rows.take(~rows.holdout), rows.take(rows.holdout)
        if not len(validation) or not len(holdout):
            raise FitError(
                f"Group calibration needs both validation and holdout rows of positive weight, "
                f"but has {len(validation):,} and {len(holdout):,}. Add rows, or change the split."
            )
        pooled, self.gate_features_ = self._base(holdout), rows.feature_names
        random = np.random.default_rng(self.random_state)
        shape = self.partitions, self.groups, len(rows.features)
        starts = random.uniform(-1, 1, shape) / np.sqrt(shape[-1])
        self.gates_ = np.array([_learn_gate(s, validation, self.gate_penalty) for s in starts])

        self.temperatures_, self.mixtures_ = np.empty(shape[:2]), np.empty((*shape[:2], 3))
        unfitted = 0
        for partition, gate in enumerate(self.gates_):
            group_of = _assign(gate, holdout)
            for group in range(self.groups):
                own = self._own_fit(holdout.take(group_of == group))
                place = partition, group
                self.temperatures_[place], self.mixtures_[place] = own or pooled
                unfitted += own is None
        if unfitted:
            self.notes_.append(
                f"{unfitted} of {self.temperatures_.size} groups had too few holdout rows, or too "
                "few errors, for a fit of their own. They use the fit to all the holdout rows."
            )

    def _own_fit(self, rows: Labelled) -> tuple[float, Vector] | None:
        try:
            return self._base(rows) if len(rows) else None
        except FitError:
            return None

    def _map(self, rows: CalibratorInput) -> Matrix:
        plain, total = tempered(rows.shifted, 1.0), np.zeros(rows.values.shape)
        for partition, gate in enumerate(self.gates_):
            place = partition, _assign(gate, rows)
            scaled = tempered(rows.shifted, self.temperatures_[place])
            total += mixed(scaled, plain, self.mixtures_[place].T)
        total /= total.sum(axis=0)
        return total

    def _random_half(self, rows: Labelled) -> Mask:
        """Pick half the rows by their content, so neither row order nor repetition matters."""
        hashes = hash_rows(np.ascontiguousarray(np.vstack([rows.values, rows.features, rows.y])))
        distinct = np.unique(hashes[rows.weight > 0])
        shuffled = np.random.default_rng([self.random_state, 1]).permutation(distinct)
        return np.isin(hashes, shuffled[::2])


class GroupTemperature(GroupCalibration):
    """GC+TS: temperature scaling within each group."""

    def _base(self, rows: Labelled) -> tuple[float, Vector]:
        return likeliest_temperature(rows), np.array([1.0, 0.0, 0.0])


class GroupEnsembleTemperature(GroupCalibration):
    """GC+ETS: ensemble temperature scaling within each group."""

    def _base(self, rows: Labelled) -> tuple[float, Vector]:
        return best_ensemble(rows)


def gate_loss(variables: Vector, rows: Labelled, penalty: float) -> tuple[float, Vector]:
    """The mean NLL of Σₖ softmax(A·x)ₖ·softmax(z / τₖ), plus penalty·mean(A²), and its gradient.

    `variables` has a line for each group: its row of A, and then log τ.
    """
    table = variables.reshape(-1, len(rows.features) + 1)
    gate, inverse_tau = table[:, :-1], np.exp(-table[:, -1:])
    z, observed = rows.shifted, rows.at_label(rows.shifted)
    sums, expected = np.empty((2, len(gate), len(rows)))
    powers = np.empty(z.shape)
    for k in range(len(gate)):
        np.exp(np.multiply(z, inverse_tau[k], out=powers), out=powers)
        sums[k], expected[k] = powers.sum(axis=0), np.einsum("ji,ji->i", powers, z)

    votes = gate @ rows.features
    log_all, prior = _log_sum_and_shares(votes)
    log_right, posterior = _log_sum_and_shares(votes + inverse_tau * observed - np.log(sums))
    loss = rows.share @ (log_all - log_right) + penalty * np.mean(gate**2)
    by_gate = ((prior - posterior) * rows.share) @ rows.features.T + 2 * penalty * gate / gate.size
    by_temperature = (posterior * inverse_tau * (observed - expected / sums)) @ rows.share
    return float(loss), np.column_stack([by_gate, by_temperature]).ravel()


def _log_sum_and_shares(logs: Matrix) -> tuple[Vector, Matrix]:
    largest = logs.max(axis=0)
    terms = np.exp(logs - largest)
    sums = terms.sum(axis=0)
    return largest + np.log(sums), terms / sums


def _learn_gate(start: Matrix, rows: Labelled, penalty: float) -> Matrix:
    groups, width = start.shape
    with np.errstate(over="ignore", invalid="ignore"):  # reported below
        found = optimize.minimize(
            gate_loss,
            np.column_stack([start, np.full(groups, np.log(_FIRST_TEMPERATURE))]).ravel(),
            (rows, penalty),
            jac=True,
            method="L-BFGS-B",
            bounds=([(None, None)] * width + [_LOG_TEMPERATURES]) * groups,
            options={"maxiter": _GATE_ITERATIONS},
        )
    if not np.isfinite(found.fun) or (found.nit == 0 and not found.success):
        raise FitError("No gate could be learned. Scale the features to about unit size.")
    gate: Matrix = found.x.reshape(groups, -1)[:, :-1]
    return gate


def _assign(gate: Matrix, rows: CalibratorInput) -> Integers:
    # Not `@`: the rounding of BLAS depends on its number of threads.
    result: Integers = np.einsum("kd,di->ki", gate, rows.features).argmax(axis=0)
    return result
