"""Slack, the penalty and bands, from the table to the verified result."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import distcal
from distcal.execution import partitioned, placement
from distcal.execution.whole import WholeEngine
from distcal.orders import order_for
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.solvers import cuts, methods, sampling
from distcal.solvers.certificate import lower_bound
from tests import relaxed_oracles as oracles
from tests import samples
from tests.samples import SHARES, TIES

EACH = [{"slack": 2e-3}, {"bands": 5}, {"penalty": 0.3}]
WITH_TIES = [{**options, "ties": ties} for options in EACH[:2] for ties in TIES] + EACH[2:]
RUN = "run in.parquet --targets targets.csv --weight w"
VERIFY = "verify out.parquet --targets targets.csv --weight w"


def hard_shares(classes):
    shares = samples.shares(classes, 0) * np.linspace(0.2, 1.5, classes)
    return shares / shares.sum()


def assert_promise(p, result, shares, w, options):
    q = result.q
    assert result.converged
    assert 0 <= q.min() <= q.max() <= 1
    assert_allclose(q.sum(axis=1), 1, atol=1e-9, rtol=0)
    assert_allclose(w @ q / w.sum(), shares, atol=1e-9, rtol=0)
    if "penalty" not in options:
        assert oracles.worst_excess(p, q, w, **options) <= 0


@pytest.mark.parametrize(
    ("make", "rows", "classes", "options"),
    [(samples.votes, 80, 4, options) for options in WITH_TIES]
    + [(samples.softmax, 40, 2, options) for options in EACH]
    + [(samples.softmax, 300, 10, options) for options in (*EACH[::2], {"bands": 50})],
)
def test_auto_matches_a_convex_solver(make, rows, classes, options):
    p, w, shares = make(rows, classes), samples.weights(rows), hard_shares(classes)
    result = distcal.calibrate(p, shares, w, min_spread=0, distance="euclidean", **options)
    assert_promise(p, result, shares, w, options)
    expected, cost = oracles.optimum(p, shares, w, **options)
    assert_allclose(result.q, expected, atol=1e-5)
    assert result.cost == pytest.approx(cost, rel=1e-7)


@pytest.mark.parametrize("options", WITH_TIES, ids=str)
def test_admm_across_partitions_is_within_its_gap_of_a_convex_solver(options):
    p, w = np.vstack([samples.votes(40), samples.softmax(30)]), samples.weights(70)
    w[::9] = 0
    result = distcal.calibrate(
        p, SHARES, w, solver="admm", partition_rows=24, distance="euclidean", **options
    )
    assert_promise(p, result, SHARES, w, options)
    assert result.partitions >= 3
    _, cost = oracles.optimum(p, SHARES, w, **options)
    assert result.lower_bound - 1e-9 <= cost <= result.cost + 1e-7
    assert result.cost - cost <= result.gap * result.cost + 1e-9


@pytest.mark.parametrize("options", EACH, ids=str)
def test_real_workers_give_the_in_process_answer(client, options):
    p, w = samples.softmax(60), samples.weights(60)
    settings = {"solver": "admm", "partition_rows": 40, "gap": 0.1, "tol": 1e-2, **options}
    here, there = (
        distcal.calibrate(p, SHARES, w, client=c, distance="euclidean", **settings)
        for c in (None, client)
    )
    assert (there.status, there.engine, there.partitions) == ("converged", "dask", 2)
    assert_allclose(there.q, here.q, atol=1e-12, rtol=0)


@pytest.mark.parametrize("options", EACH, ids=str)
def test_dykstra_reaches_the_same_optimum(options):
    p, w = samples.softmax(40), samples.weights(40)
    result = distcal.calibrate(p, SHARES, w, solver="dykstra", **options)
    assert result.converged
    assert_allclose(result.q, oracles.optimum(p, SHARES, w, **options)[0], atol=1e-5)


@pytest.mark.parametrize("options", WITH_TIES, ids=str)
def test_any_multipliers_give_a_true_bound(options):
    p, w, shares = samples.votes(50), samples.weights(50), hard_shares(4)
    chunks = samples.scores(p, w)
    problem = Problem(
        WholeEngine(chunks, order_for(distcal.Options(**options)).fitted_to(chunks)),
        Euclidean(),
        shares,
    )
    _, cost = oracles.optimum(p, shares, w, **options)
    for scale in 0, 0.01, 0.1, 10:
        u = samples.chunked(scale * np.random.default_rng(0).normal(size=50))
        assert lower_bound(problem, u).value <= cost + 1e-9


@pytest.mark.parametrize("make", [samples.softmax, samples.votes])
def test_the_limits_of_each_relaxation(make):
    p, w, shares = make(150), samples.weights(150), hard_shares(4)

    def q(**options):
        result = distcal.calibrate(p, shares, w, min_spread=0, distance="euclidean", **options)
        assert result.converged
        return result.q

    assert (q(slack=0) == q()).all()
    for penalty in 1e4, 1e12:
        assert_allclose(q(penalty=penalty), q(ties="stable"), atol=1e-7)
    unordered, _ = oracles.optimum(p, shares, w, penalty=0)
    for options in {"bands": 1}, {"penalty": 0}, {"slack": 1}:
        assert_allclose(q(**options), unordered, atol=1e-6)


def test_the_penalty_is_in_units_of_the_mean_weight():
    p, w = samples.softmax(50), samples.weights(50)
    light, heavy = (distcal.calibrate(p, SHARES, unit * w, penalty=0.01) for unit in (1, 5000))
    assert_allclose(light.q, heavy.q, atol=1e-7)
    assert light.order_violations > 0
    assert light.largest_reversal == oracles.largest_reversal(p, light.q, "stable")


def test_slack_reports_the_largest_reversal_and_warns_when_falls_can_add_up_to_anything():
    p = samples.softmax(200)
    small, large = (distcal.calibrate(p, SHARES, slack=slack) for slack in (1e-3, 1e-2))
    assert small.largest_reversal == oracles.largest_reversal(p, small.q) > 1e-3
    assert (small.order_violations, small.warnings) == (0, [])
    assert "meaningless" in large.warnings[0]


def test_strict_order_names_the_class_that_costs_the_spread():
    table, totals = samples.frame(samples.softmax(500)), {"a": 0.3, "b": 0.08, "c": 0.3, "d": 0.32}
    (warning,) = distcal.calibrate(table, totals, gap=0.01, order="strict").warnings
    assert "class 'b'" in warning
    assert "--order auto" in warning
    assert not distcal.calibrate(table, totals, gap=0.01, bands=10, distance="euclidean").warnings
    assert not distcal.calibrate(
        table, dict(zip("abcd", SHARES, strict=True)), gap=0.01, order="strict"
    ).warnings


@pytest.mark.parametrize("options", EACH, ids=str)
def test_each_stratum_is_solved_as_it_would_be_alone(options):
    table = samples.frame(samples.softmax(120)).assign(g=["x", "y", "y"] * 40)
    table["w"] = samples.weights(120) * np.where(table.g == "x", 30, 1)
    totals = {
        "x": dict(zip("abcd", SHARES, strict=True)),
        "y": dict(zip("dcba", SHARES, strict=True)),
    }
    together = distcal.calibrate(table, totals, "w", by="g", distance="euclidean", **options)
    assert together.converged
    for name, part in table.groupby("g"):
        alone = distcal.calibrate(part, totals[name], "w", distance="euclidean", **options)
        assert_allclose(together.q.loc[part.index], alone.q, atol=1e-7)


@pytest.mark.parametrize("options", EACH, ids=str)
def test_a_resumed_job_gives_the_undisturbed_result(cli, table, options):
    def stop(progress):
        if progress.stage == "making feasible":
            raise KeyboardInterrupt

    job = {"input": "in.parquet", "targets": "targets.csv", "solver": "admm", **options}
    job["distance"] = "euclidean"
    saving = {"output": "out.parquet", "checkpoint": "saved", "checkpoint_every": 0}
    distcal.run(**job, output="plain.parquet")
    with pytest.raises(KeyboardInterrupt):
        distcal.run(**job, **saving, progress=stop)
    with pytest.raises(distcal.InputError, match=f"differs in: --{next(iter(options))}"):
        distcal.run(**job | dict.fromkeys(options), **saving)
    assert "Resumed" in distcal.run(**job, **saving).warnings[0]
    assert_frame_equal(*map(pd.read_parquet, ["out.parquet", "plain.parquet"]), check_exact=True)


@pytest.mark.parametrize("parts", ["", "--partition-rows 25"])
@pytest.mark.parametrize(
    ("made", "tighter"), [("--slack 0.01", "--slack 0.005"), ("--bands 3", "--bands 6")]
)
def test_verify_checks_the_promise_that_it_is_given(cli, table, scheduler, made, tighter, parts):
    where = f"{parts} --scheduler {scheduler}" if parts else ""
    assert cli(f"{RUN} --output out.parquet {made}").status == 0
    assert cli(f"{VERIFY} {made} {where}").status == 0
    for order in tighter, "--order strict":
        outcome = cli(f"{VERIFY} {order} {where}")
        assert (outcome.status, "out of order" in outcome.out) == (1, True)


def test_under_a_penalty_verify_reports_reversals_and_checks_the_rest(cli, table):
    assert cli(f"{RUN} --output out.parquet --penalty 0.01").status == 0
    outcome = cli(f"{VERIFY} --penalty 0.01")
    assert (outcome.status, "not promised" in outcome.out) == (0, True)
    assert distcal.verify("out.parquet", "targets.csv", weight="w", penalty=0.01).order_violations
    written = pd.read_parquet("out.parquet")
    written.assign(q_a=written.q_a * 0.999).to_parquet("out.parquet")
    assert cli(f"{VERIFY} --penalty 0.01").status == 1


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("--bands 10 --slack 0.1", "Choose one"),
        ("--bands 0", "--bands must be a whole number from 1"),
        ("--slack -1", "--slack must be a number from 0 to 1"),
        ("--penalty nan", "--penalty must be a number"),
        ("--method rake --bands 10", "--bands does not apply to --method rake"),
    ],
)
def test_bad_settings_are_refused(cli, table, given, complaint):
    outcome = cli(f"{RUN} --output out {given}")
    assert (outcome.status, complaint in outcome.err) == (2, True)


@pytest.mark.parametrize("options", EACH, ids=str)
def test_rounded_rows_are_repaired_first(options):
    result = distcal.calibrate(
        samples.softmax(150).round(2), SHARES, distance="euclidean", **options
    )
    assert result.converged
    assert result.order_source == ("repaired" if "penalty" in options else "input")


@pytest.fixture
def as_if_huge(monkeypatch):
    """Small tables take the path of huge ones, and a distributed sort is an error."""
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    monkeypatch.setattr(partitioned, "SortedColumns", None)
    monkeypatch.setattr(cuts, "_FIRST_ROWS", 3000)
    monkeypatch.setattr(methods, "_NEWTON_CUTS", 0)
    monkeypatch.setattr(sampling, "_EXTREMES", 20)


@pytest.mark.usefixtures("as_if_huge")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_huge_table_takes_the_cuts_of_a_sample_with_no_sort(dtype):
    p, w = samples.softmax(40_000).astype(dtype), samples.weights(40_000)
    result = distcal.calibrate(
        p, SHARES, w, bands=20, partition_rows=20_000, gap=0.02, distance="euclidean"
    )
    assert (result.status, result.path) == ("converged", ["affine", "cuts"])
    assert result.order_check == "levels"
    for keys, q in zip(p.T, result.q.T, strict=True):
        by_band = pd.Series(q).groupby(oracles.bands(keys, w, 20))
        assert (by_band.max().to_numpy()[:-1] <= by_band.min().to_numpy()[1:]).all()
    exact = distcal.calibrate(p, SHARES, w, bands=20, gap=3e-3, distance="euclidean")
    assert result.lower_bound <= exact.cost
    assert exact.lower_bound <= result.cost


@pytest.mark.usefixtures("as_if_huge")
def test_sweeps_go_on_from_the_cuts_when_they_fall_short():
    p, warm, cold = samples.softmax(6000), [], []
    result = distcal.calibrate(
        p, SHARES, bands=20, partition_rows=3000, progress=warm.append, distance="euclidean"
    )
    assert (result.status, result.path) == ("converged", ["affine", "cuts", "admm"])
    distcal.calibrate(p, SHARES, bands=20, progress=cold.append, distance="euclidean")
    sweeps = [
        max(e.sweeps for e in seen if e.stage == "solving with admm") for seen in (warm, cold)
    ]
    assert sweeps[0] < sweeps[1]


def test_cuts_too_narrow_for_the_totals_move_toward_the_affine_table_s():
    shares = np.linspace(0.7, 1.3, 4) / 4
    result = distcal.calibrate(
        samples.softmax(1_000_000).round(2), shares, bands=100, distance="euclidean"
    )
    assert (result.status, result.solver) == ("converged", "cuts")


def test_a_large_table_in_one_task_takes_the_cuts_too_and_resumes_after_them(cli, monkeypatch):
    monkeypatch.setattr(methods, "_CUTS_PAY_ROWS", 5000)
    monkeypatch.setattr(methods, "_NEWTON_CUTS", 0)
    samples.frame(samples.softmax(6000)).to_parquet("in.parquet")
    totals = dict(zip("abcd", SHARES, strict=True))
    job = {"input": "in.parquet", "targets": totals, "bands": 20, "gap": 5e-4}
    job["distance"] = "euclidean"
    saving = {"output": "out.parquet", "checkpoint": "saved", "checkpoint_every": 0}

    def stop(progress):
        if progress.stage == "solving with admm":
            raise KeyboardInterrupt

    assert distcal.run(**job, output="plain.parquet").path[-2:] == ["cuts", "admm"]
    with pytest.raises(KeyboardInterrupt):
        distcal.run(**job, **saving, progress=stop)
    assert distcal.run(**job, **saving).converged
    assert_frame_equal(*map(pd.read_parquet, ["out.parquet", "plain.parquet"]), check_exact=True)


@pytest.mark.parametrize("seed", [0, 22, 76, 92, 98])
def test_slack_is_certified_with_a_target_near_zero_and_uneven_weights(seed):
    rng = np.random.default_rng(seed)
    rows, classes = rng.integers(5, 40), rng.integers(2, 5)
    p = rng.dirichlet(np.full(classes, 0.5), rows).round(1)
    p, w = p / p.sum(axis=1, keepdims=True), 10 ** rng.uniform(-2.5, 2.5, rows)
    shares = np.append(1e-12, rng.dirichlet(np.ones(classes))[1:])
    shares /= shares.sum()
    result = distcal.calibrate(p, shares, w, slack=0.01, min_spread=0, max_iter=100)
    assert_promise(p, result, shares, w, {"slack": 0.01})
    assert result.lower_bound <= result.cost * (1 + 1e-8)
