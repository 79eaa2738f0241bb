"""Each solver against an independent one, and the honesty of their statuses."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.execution.whole import WholeEngine
from distcal.orders.sorted import Strict
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.solvers import incumbent, methods, schedule
from distcal.solvers.certificate import lower_bound, relative_gap
from tests import oracles, samples
from tests.samples import SHARES, TIES

TABLES = {
    "softmax 300x10": lambda: samples.softmax(300, 10, 1),
    "softmax 300x3": lambda: samples.softmax(300, 3, 2),
    "confident 120x6": lambda: samples.softmax(120, 6, 3, scale=4),
    "votes 300x10": lambda: samples.votes(300, 10, 4, trees=512),
    "votes 150x4": lambda: samples.votes(150, 4, 5),
    "votes 40x2": lambda: samples.votes(40, 2, 6),
}


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_auto_matches_piqp(name, weighted, ties):
    p = TABLES[name]()
    totals, w = samples.shares(p.shape[1], len(p)), samples.weights(len(p)) if weighted else None
    result = distcal.calibrate(p, totals, w, ties=ties, min_spread=0, order="strict")
    best, least_cost = oracles.optimum(p, totals, w, ties)
    assert result.converged
    assert result.gap <= result.gap_goal == 1e-8
    oracles.assert_guarantees(p, result.q, totals, w, ties)
    assert abs(result.q - best).max() <= 1e-5
    assert result.lower_bound <= least_cost * (1 + 1e-9)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("solver", ["admm", "dykstra"])
@pytest.mark.parametrize("seed", range(3))
def test_sweeping_solvers_are_within_their_gap(seed, solver, ties):
    p, w = samples.votes(80, seed=seed, trees=32), samples.weights(80, seed)
    result = distcal.calibrate(p, SHARES, w, solver=solver, ties=ties)
    best, least_cost = oracles.optimum(p, SHARES, w, ties)
    assert (result.status, result.solver, result.gap_goal) == ("converged", solver, 1e-3)
    oracles.assert_guarantees(p, result.q, SHARES, w, ties)
    assert result.lower_bound <= least_cost * (1 + 1e-9)
    assert result.cost - least_cost <= (result.gap + 1e-7) * result.cost
    distance = 0.5 * (w / w.mean()) @ ((result.q - best) ** 2).sum(axis=1)
    assert distance <= (result.gap + 1e-7) * result.cost


@pytest.mark.parametrize("size", [0, 1e-3, 0.1, 10, 1e6])
@pytest.mark.parametrize("ties", TIES)
def test_any_multipliers_give_a_true_bound(ties, size):
    p, w = samples.votes(60), samples.weights(60)
    problem = Problem(WholeEngine(samples.scores(p, w), Strict(ties)), Euclidean(), SHARES)
    u = size * np.random.default_rng(0).normal(size=60)
    bound = lower_bound(problem, samples.chunked(u))
    assert bound.value <= oracles.optimum(p, SHARES, w, ties)[1] * (1 + 1e-9)


@pytest.mark.parametrize("offset", [1e10, 1e14, -1e15, 1e17])
def test_huge_multipliers_that_cancel_give_a_true_bound(offset):
    p, w = samples.softmax(60), samples.weights(60)
    problem = Problem(
        WholeEngine(samples.scores(p, w), Strict("free")), Euclidean(), w @ p / w.sum()
    )
    assert lower_bound(problem, samples.chunked(offset * w / w.mean())).value <= 0


@pytest.mark.parametrize("make", [samples.softmax, samples.votes])
@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
def test_plain_dykstra_is_algorithm_1_sweep_for_sweep(make):
    p = make(150)
    options = {"solver": "dykstra", "momentum": False, "ties": "stable"}
    for sweeps, expected in zip(range(1, 46), oracles.algorithm_1(p, SHARES * 150), strict=False):
        result = distcal.calibrate(p, SHARES, max_iter=sweeps, **options)
        assert result.iterations == sweeps
        assert_allclose(result.q, expected.clip(0, 1), atol=1e-12, rtol=0)


def test_momentum_converges_where_plain_dykstra_says_it_has_not():
    p = samples.softmax(400)
    with pytest.warns(distcal.CalibrationWarning, match="iteration_limit.*--solver admm"):
        plain = distcal.calibrate(p, SHARES, solver="dykstra", momentum=False, max_iter=5000)
    assert (plain.status, plain.iterations) == ("iteration_limit", 5000)
    assert plain.max_row_error > 1e-9
    assert distcal.calibrate(p, SHARES, solver="dykstra", max_iter=5000).converged
    assert distcal.calibrate(p, SHARES, solver="admm", max_iter=5000).converged


def test_admm_at_its_limit_returns_a_feasible_table_better_than_the_formula():
    p = samples.softmax(1500)
    formula = distcal.calibrate(p, SHARES, gap=1.0, order="strict")
    with pytest.warns(distcal.CalibrationWarning, match="the gap is"):
        result = distcal.calibrate(p, SHARES, solver="admm", gap=1e-9, max_iter=300)
    assert (formula.solver, result.status, result.iterations) == ("affine", "iteration_limit", 150)
    assert result.feasibility_sweeps <= 150
    oracles.assert_guarantees(p, result.q, SHARES)
    assert result.cost < 0.95 * formula.cost


@pytest.mark.parametrize(
    ("p", "options", "path"),
    [
        (0.5 * samples.softmax(5000) + 0.125, {}, ["merge", "affine"]),
        (samples.softmax(200), {}, ["merge", "affine", "qp"]),
        (np.tile(samples.softmax(200), (50, 1)), {}, ["merge", "affine", "qp"]),
        (samples.softmax(200), {"ties": "stable"}, ["affine", "qp"]),
        (samples.softmax(200), {"gap": 1e-3}, ["merge", "affine", "admm"]),
        (samples.softmax(3000), {}, ["merge", "affine", "admm"]),
    ],
)
def test_auto_takes_the_first_method_that_meets_the_gap(p, options, path):
    result = distcal.calibrate(p, SHARES, order="strict", **options)
    assert (result.status, result.path, result.solver) == ("converged", path, path[-1])


def test_auto_goes_on_with_admm_when_qp_fails(monkeypatch):
    monkeypatch.setattr("distcal.solvers.qp.solve", lambda best, observe: None)
    result = distcal.calibrate(samples.softmax(50), SHARES, gap=5e-4, order="strict")
    assert (result.status, result.path[-2:]) == ("converged", ["qp", "admm"])


@pytest.mark.parametrize(
    ("cells", "solver", "gap"),
    [(5000, "auto", 1e-8), (5000, "admm", 1e-3), (5001, "qp", 1e-3), (500_001, "auto", 1e-2)],
)
def test_default_gap(cells, solver, gap):
    assert methods.default_gap(cells, distcal.Options(solver=solver)) == gap


def test_met_targets_leave_the_table_alone():
    p = samples.softmax(500)
    result = distcal.calibrate(p, p.sum(axis=0), order="strict")
    assert (result.status, result.gap) == ("converged", 0)
    assert_allclose(result.q, p, atol=1e-15, rtol=0)


def test_gap_is_zero_only_within_rounding():
    assert relative_gap(1e-12, 0.0, total_weight=1000) == 0
    assert relative_gap(1e-10, 0.0, total_weight=1000) == 1


def test_a_bound_above_the_cost_raises(monkeypatch):
    honest = incumbent.bound_from_means
    monkeypatch.setattr(incumbent, "bound_from_means", lambda p: replace(honest(p), value=1e3))
    with pytest.raises(distcal.CertificateError):
        distcal.calibrate(samples.softmax(50), SHARES, order="strict")


def test_a_solver_that_breaks_the_order_is_not_believed(monkeypatch):
    def cheat(best, observe):
        table = best.problem.rows.map(lambda rows: (rows.p * SHARES[:, None]) / (SHARES @ rows.p))
        best.impose_table(table)

    monkeypatch.setattr("distcal.solvers.qp.solve", cheat)
    with pytest.warns(distcal.CalibrationWarning, match="out of order"):
        result = distcal.calibrate(samples.softmax(50), SHARES, solver="qp", gap=1.0)
    assert not result.converged


@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
@pytest.mark.parametrize(("classes", "gap"), [(3, 0.01), (4, 0.01), (4, 0.001), (20, 0.01)])
def test_stretched_sweeps_keep_a_true_bound_and_are_fewer(monkeypatch, classes, gap):
    p, shares = samples.softmax(1_500, classes), samples.shares(classes, 0)
    options = {"order": "strict", "gap": gap, "min_spread": 0}
    stretched = distcal.calibrate(p, shares, **options)
    monkeypatch.setattr(schedule, "STRETCHED", schedule.STEADY)
    steady = distcal.calibrate(p, shares, **options)
    assert stretched.converged
    assert max(stretched.lower_bound, steady.lower_bound) <= min(stretched.cost, steady.cost)
    sweeps = [found.iterations + found.feasibility_sweeps for found in (stretched, steady)]
    assert sweeps[0] < sweeps[1]
