import numpy as np
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import oracles, samples
from tests.samples import SHARES, TIES

SEEDS = range(3)
SOLVERS = ["auto", "admm", "dykstra", "qp"]


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_storage_noise_flattens_nothing(seed, ties):
    exact = samples.softmax(300, seed=seed, scale=8)
    p = exact.astype(np.float32)
    result = distcal.calibrate(p, SHARES, ties=ties, order="strict")
    assert (result.status, result.order_source) == ("converged", "input")
    assert 1e-9 < result.allowed_error < 1e-6
    oracles.assert_guarantees(p, result.q, SHARES, ties=ties, tol=result.allowed_error)
    assert result.spread_kept > distcal.calibrate(exact, SHARES, order="strict").spread_kept - 0.01


def test_noise_takes_no_value_above_one():
    p = np.array([[1.000004, 0], [0.999996, 0], [0, 1], [0.5, 0.5]])
    result = distcal.calibrate(p, p.sum(axis=0), order="strict")
    assert result.converged
    oracles.assert_guarantees(p, result.q, p.sum(axis=0), tol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("places", [1, 2, 3])
@pytest.mark.parametrize("seed", SEEDS)
def test_rounded_rows_keep_their_raw_order_and_their_spread(seed, places, dtype):
    exact = samples.softmax(250, seed=seed)
    p = exact.round(places).astype(dtype)
    result = distcal.calibrate(p, SHARES, order="strict")
    assert (result.status, result.order_source) == ("converged", "input")
    assert "rounding" in result.warnings[0]
    oracles.assert_guarantees(p, result.q, SHARES)
    assert result.spread_kept > distcal.calibrate(exact, SHARES, order="strict").spread_kept - 0.02


def test_rounded_rows_match_piqp():
    raw = samples.softmax(100).round(2)
    repaired = np.array([oracles.simplex_by_sorting(row) for row in raw])
    best, _ = oracles.optimum(repaired, SHARES, keys=raw)
    assert_allclose(distcal.calibrate(raw, SHARES, order="strict").q, best, atol=1e-5)


@pytest.mark.parametrize("ties", ["equal", "stable"])
def test_rounded_rows_under_other_ties_take_the_repaired_order(ties):
    result = distcal.calibrate(samples.softmax(400).round(2), SHARES, ties=ties, order="strict")
    assert (result.status, result.order_source) == ("converged", "repaired")
    assert f"--ties {ties}" in result.warnings[0]
    assert result.spread_kept > 0.6


def test_a_repair_that_reverses_a_pair_says_so():
    p = np.array([[0.51, 0.51, 0, 0], [0.50, 0.48, 0, 0], [0.1, 0.2, 0.3, 0.4]])
    result = distcal.calibrate(p, SHARES, order="strict")
    assert (result.status, result.order_source) == ("converged", "repaired")
    assert "reverses" in result.warnings[0]


def test_a_repair_that_only_ties_a_pair_keeps_the_raw_order():
    p = np.array([[0.29, 0.29, 0.29, 0.15], [0.28, 0.28, 0.28, 0.14], [0.1, 0.2, 0.3, 0.4]])
    result = distcal.calibrate(p, SHARES, order="strict")
    assert (result.status, result.order_source) == ("converged", "input")
    oracles.assert_guarantees(p, result.q, SHARES)


@pytest.mark.parametrize(
    ("kind", "disguise"),
    [
        ("percent", lambda p: 100 * p),
        ("logits", lambda p: np.log(p) + np.arange(len(p))[:, None]),
        ("scores", lambda p: p * np.arange(1, len(p) + 1)[:, None]),
    ],
)
def test_other_kinds_of_input_must_be_declared(kind, disguise):
    p = samples.softmax(50)
    with pytest.raises(distcal.InputError, match=r"(?s)row \d+:.*--input-kind"):
        distcal.calibrate(disguise(p), SHARES, order="strict")
    result = distcal.calibrate(disguise(p), SHARES, input_kind=kind, order="strict")
    assert_allclose(result.q, distcal.calibrate(p, SHARES, order="strict").q, atol=1e-6)


def test_whole_percentages_are_rounding():
    percent = (100 * samples.softmax(200)).round()
    result = distcal.calibrate(percent, SHARES, input_kind="percent", order="strict")
    oracles.assert_guarantees(percent, result.q, SHARES)
    assert_allclose(result.q, distcal.calibrate(percent / 100, SHARES, order="strict").q, atol=1e-6)


def test_an_all_zero_row_is_bad_unless_it_is_logits():
    p = np.vstack([samples.softmax(5), np.zeros(4)])
    for kind in "probabilities", "percent", "scores":
        with pytest.raises(distcal.InputError, match="row 6: every score is 0"):
            distcal.calibrate(p, SHARES, input_kind=kind, order="strict")
    assert distcal.calibrate(
        p, [0.24, 0.25, 0.25, 0.26], input_kind="logits", order="strict"
    ).converged


@pytest.mark.parametrize("solver", ["auto", "admm"])
@pytest.mark.parametrize("seed", SEEDS)
def test_rows_of_weight_zero_count_for_nothing_but_keep_their_place(seed, solver):
    p, w = samples.softmax(120, seed=seed), samples.weights(120, seed)
    w[::5] = w[p.argmin(axis=0)] = w[p.argmax(axis=0)] = 0
    result = distcal.calibrate(p, SHARES, w, solver=solver)
    assert result.converged
    oracles.assert_guarantees(p, result.q, SHARES, w)
    assert result.lower_bound <= oracles.optimum(p, SHARES, w)[1] * (1 + 1e-9)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("miss", [1e-9, 1e-6])
@pytest.mark.parametrize("seed", SEEDS)
def test_rows_of_weight_zero_when_the_targets_are_all_but_met(seed, miss, ties):
    rng = np.random.default_rng(seed)
    p, w = samples.votes(100, 10, seed, trees=4), rng.integers(0, 3, 100)
    totals = (w @ p) * (1 + miss * rng.normal(size=10))
    result = distcal.calibrate(p, totals, w, ties=ties, order="strict")
    assert result.converged
    oracles.assert_guarantees(p, result.q, totals, w, ties)


@pytest.mark.parametrize("target", [0, 1e-9, 1e-4])
@pytest.mark.parametrize("rows", [600, 3000])
def test_a_target_near_zero_is_flattened_and_named(rows, target):
    p, totals = samples.softmax(rows, 3), [0.6 - target, target, 0.4]
    with pytest.warns(distcal.CalibrationWarning, match="flattened.*class 'b' must shrink"):
        result = distcal.calibrate(
            samples.frame(p), dict(zip("abc", totals, strict=True)), order="strict"
        )
    assert result.status == "flattened"
    oracles.assert_guarantees(p, result.q.to_numpy(), totals)


@pytest.mark.parametrize("target", [0, 1e-7])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_target_near_zero_is_still_solved_exactly(seed, target):
    p, totals = samples.softmax(60, seed=seed), [0.3 - target, target, 0.3, 0.4]
    result = distcal.calibrate(p, totals, min_spread=0, order="strict")
    assert result.converged
    oracles.assert_guarantees(p, result.q, totals)
    assert_allclose(result.q, oracles.optimum(p, totals)[0], atol=1e-5)


def test_an_empty_class_with_a_target_of_zero_flattens_nothing():
    p = samples.softmax(100, 3)
    result = distcal.calibrate(
        np.column_stack([p, np.zeros(100)]), [0.2, 0.3, 0.5, 0], order="strict"
    )
    assert result.converged
    assert_allclose(
        result.q[:, :3], distcal.calibrate(p, [0.2, 0.3, 0.5], order="strict").q, atol=1e-5
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize(
    ("p", "totals"),
    [
        (np.array([[0.7, 0.1, 0.1, 0.1]]), SHARES),
        (np.full((9, 4), 0.25), SHARES),
        (samples.softmax(50, 2), [0.3, 0.7]),
        (np.column_stack([0.7 * samples.softmax(50, 3), np.full(50, 0.3)]), SHARES),
        (np.eye(4).repeat(3, axis=0), SHARES),
    ],
    ids=["one row", "constant table", "two classes", "constant column", "one-hot"],
)
def test_shapes_that_need_no_special_treatment(p, totals, ties, solver):
    result = distcal.calibrate(p, totals, ties=ties, solver=solver)
    assert result.converged
    oracles.assert_guarantees(p, result.q, totals, ties=ties)
    assert result.cost == pytest.approx(oracles.optimum(p, totals, ties=ties)[1], rel=1.1e-3)


def test_a_row_of_two_ones_is_not_rounding_however_many_the_classes():
    p = np.eye(20)
    p[3, 0] = 1
    with pytest.raises(distcal.InputError, match="row 4: the sum is 2"):
        distcal.calibrate(p, np.ones(20), order="strict")
