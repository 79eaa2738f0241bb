"""Group calibration has no oracle, so these are its defining properties."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from distcal import CalibrationWarning, InputError
from distcal.calibrators import METHODS, FitError, GroupTemperature
from distcal.calibrators.group import gate_loss
from distcal.calibrators.rows import CalibratorInput, Labelled
from tests.labelled import fitted, nll, overconfident, predicted

TRAIN, TEST = overconfident(2000), overconfident(2000, seed=1)
HOLDOUT = np.arange(2000) % 2 == 0
with_bases = pytest.mark.parametrize(
    ("method", "base"), [("gc-ts", "temperature"), ("gc-ets", "ets")]
)


def split_fit(method, features=TRAIN.features, holdout=HOLDOUT, **parameters):
    calibrator = METHODS[method](**{"partitions": 3} | parameters)
    return calibrator.fit(TRAIN.p, TRAIN.y, features=features, holdout=holdout)


@with_bases
def test_one_group_is_the_base_method(method, base):
    expected = predicted(fitted(base, TRAIN.take(HOLDOUT)), TEST)
    assert_allclose(predicted(split_fit(method, groups=1), TEST), expected, atol=1e-14)


@with_bases
def test_it_averages_the_base_method_over_each_partitions_groups(method, base):
    ours, expected = split_fit(method, gate_penalty=0), np.zeros(TEST.p.shape)
    for gate in ours.gates_:
        before, later = ((s.features @ gate.T).argmax(axis=1) for s in (TRAIN, TEST))
        for group in 0, 1:
            own = fitted(base, TRAIN.take(HOLDOUT & (before == group)))
            expected[later == group] += own.predict_proba(TEST.p[later == group]) / 3
    assert_allclose(predicted(ours, TEST), expected, atol=1e-13)


@with_bases
def test_it_finds_the_overconfident_rows_and_keeps_every_argmax(method, base):
    ours = fitted(method, TRAIN)
    q = predicted(ours, TEST)
    assert np.array_equal(q.argmax(axis=1), TEST.p.argmax(axis=1))
    assert nll(q, TEST.y) < nll(predicted(fitted(base, TRAIN), TEST), TEST.y) - 0.02
    assert_allclose(np.sort(ours.temperatures_), [[1, 3]] * 2, rtol=0.25)


def test_the_gates_loss_and_its_gradient():
    random, few = np.random.default_rng(0), TRAIN.take(slice(50))
    weight, variables = random.lognormal(size=50), random.standard_normal(9)
    rows = Labelled.label(CalibratorInput.of(few.z, "logits", few.features), few.y, weight, None)

    def stated(variables):
        table = variables.reshape(3, 3)
        gate = softmax(few.features @ table[:, :2].T, axis=1)
        q = sum(gate[:, [k]] * softmax(few.z / np.exp(table[k, 2]), axis=1) for k in range(3))
        losses = -np.log(q[np.arange(50), few.y])
        return np.average(losses, weights=weight) + 0.1 * np.mean(table[:, :2] ** 2)

    loss, gradient = gate_loss(variables, rows, 0.1)
    differences = [(stated(variables + h) - stated(variables - h)) / 2e-6 for h in 1e-6 * np.eye(9)]
    assert loss == pytest.approx(stated(variables), abs=1e-12)
    assert_allclose(gradient, differences, atol=1e-8)


def test_gates_see_only_the_validation_labels():
    other = TRAIN.y.copy()
    other[:200:2] = 0
    changed = GroupTemperature(partitions=3)
    changed.fit(TRAIN.p, other, features=TRAIN.features, holdout=HOLDOUT)
    assert np.array_equal(changed.gates_, split_fit("gc-ts").gates_)


@with_bases
def test_an_empty_group_takes_the_pooled_fit_and_says_so(method, base):
    with pytest.warns(CalibrationWarning, match="3 of 6 groups"):
        ours = split_fit(method, features=np.ones((2000, 1)))
    q = ours.predict_proba(TEST.p, features=TEST.features[:, :1])
    assert_allclose(q, predicted(fitted(base, TRAIN.take(HOLDOUT)), TEST), atol=1e-14)


def test_the_seed_decides_the_split_and_the_starts():
    few = TRAIN.take(slice(400))
    first, again, other = (fitted("gc-ts", few, random_state=s).gates_ for s in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


def test_what_is_missing_is_named():
    with pytest.raises(InputError, match="needs features"):
        split_fit("gc-ts", features=None)
    with pytest.raises(InputError, match="True or False"):
        split_fit("gc-ts", holdout=np.arange(2000))
    with pytest.raises(FitError, match="has 0 and 2,000"):
        split_fit("gc-ts", holdout=np.ones(2000, bool))
    with pytest.raises(InputError, match="the 2 columns"):
        split_fit("gc-ts").predict_proba(TEST.p)
