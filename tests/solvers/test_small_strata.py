"""Strata solved in one batch, against the oracles and against each solved alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import distcal
from distcal.execution import placement, strata
from distcal.solvers import admm
from tests import oracles, relaxed_oracles, samples
from tests.problem.test_kl import optimum as kl_optimum
from tests.problem.test_kl import tied
from tests.samples import CLASSES, TIES

SIZES = [1, 2, 7, 20, 30, 40]
STATE = np.random.default_rng(0).permutation(np.repeat(np.arange(len(SIZES)), SIZES))
WEIGHTS = samples.weights(len(STATE))
LOOSE = {"by": "state", "gap": 0.01, "min_spread": 0}
STRICT = LOOSE | {"order": "strict"}

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")


@pytest.fixture
def alone(monkeypatch):
    """The rows of each stratum that is solved alone."""
    solve, rows = placement.solve, []
    monkeypatch.setattr(placement, "solve", lambda *a: rows.append(a[1].rows) or solve(*a))
    return rows


def job(p, state=STATE):
    classes = p.shape[1]
    totals = {
        s: dict(zip(CLASSES, samples.shares(classes, s), strict=False))
        for s in range(state.max() + 1)
    }
    return samples.frame(p).assign(state=state), totals


@pytest.mark.parametrize(
    "order", [*({"ties": ties} for ties in TIES), {"bands": 4}, {"bands": 1}], ids=str
)
@pytest.mark.parametrize("make", [samples.softmax, tied])
@pytest.mark.parametrize("distance", ["euclidean", "kl"])
def test_every_stratum_keeps_the_guarantees_and_a_true_bound(alone, distance, make, order):
    p = make(len(STATE))
    table, totals = job(p)
    result = distcal.calibrate(table, totals, WEIGHTS, distance=distance, **order, **LOOSE)
    assert result.converged
    assert len(alone) <= 1
    optimum, least = kl_optimum if distance == "kl" else relaxed_oracles.optimum, 0.0
    for s, shares in totals.items():
        rows, shares = s == STATE, np.array([*shares.values()])
        q, w = result.q.to_numpy()[rows], WEIGHTS[rows]
        assert 0 <= q.min() <= q.max() <= 1
        assert_allclose(q.sum(axis=1), 1, atol=1e-9, rtol=0)
        assert_allclose(w @ q / w.sum(), shares, atol=1e-9, rtol=0)
        assert len(q) == 1 or relaxed_oracles.worst_excess(p[rows], q, w, **order) <= 0
        least += optimum(p[rows], shares, w, **order)[1] * w.mean() / WEIGHTS.mean()
    assert result.lower_bound <= least * (1 + 1e-6)
    assert result.cost <= least / (1 - 0.01)


def test_repeated_rows_and_zeros():
    p = samples.votes(len(STATE), trees=4)
    table, totals = job(p)
    result = distcal.calibrate(table, totals, **STRICT)
    assert result.converged
    assert result.distinct_rows == len(table.drop_duplicates())
    for s, shares in totals.items():
        oracles.assert_guarantees(
            p[s == STATE], result.q.to_numpy()[s == STATE], [*shares.values()]
        )


@pytest.mark.parametrize(
    ("classes", "options"), [(4, {"method": "rake"}), (2, {"distance": "kl", "gap": 0.01})], ids=str
)
def test_what_has_one_answer_gets_the_chunked_solver_s(monkeypatch, classes, options):
    table, totals = job(samples.softmax(len(STATE), classes))
    together = distcal.calibrate(table, totals, WEIGHTS, by="state", min_spread=0, **options)
    monkeypatch.setattr(strata, "most_batched_rows", lambda *_: 0)
    apart = distcal.calibrate(table, totals, WEIGHTS, by="state", min_spread=0, **options)
    assert together.path == ["compiled", *apart.path]
    assert_allclose(together.q, apart.q, atol=1e-8)


def test_only_the_stratum_that_it_flattens_is_raked():
    table, totals = job(samples.softmax(len(STATE)))
    totals[5] = {"a": 0.997, "b": 0.001, "c": 0.001, "d": 0.001}
    result = distcal.calibrate(table, totals, by="state", gap=0.01, on_flatten="rake")
    promises = {entry["rows"]: entry["order_promise"] for entry in result.strata}
    assert (result.status, promises[40], promises[30]) == ("converged", "none", "strict")


def test_the_limit_on_sweeps_ends_on_feasible_tables():
    p = samples.softmax(len(STATE))
    table, totals = job(p)
    result = distcal.calibrate(table, totals, max_iter=3, **STRICT)
    assert result.status == "iteration_limit"
    for s, shares in totals.items():
        oracles.assert_guarantees(
            p[s == STATE], result.q.to_numpy()[s == STATE], [*shares.values()]
        )


def test_a_checkpoint_is_certified_afresh_with_no_more_sweeps(cli, monkeypatch):
    table, totals = job(samples.softmax(len(STATE)))
    table.to_parquet("in.parquet")
    saving = STRICT | {"checkpoint": "saved", "checkpoint_every": 0}
    first = distcal.run("in.parquet", totals, "first", **saving)
    monkeypatch.setattr(admm, "admm_iteration", lambda *_: pytest.fail("It swept again."))
    second = distcal.run("in.parquet", totals, "second", **saving)
    assert first.iterations == second.iterations > 0
    assert_frame_equal(pd.read_parquet("second"), pd.read_parquet("first"), check_exact=True)


def test_workers_give_the_bytes_of_one_process(client):
    table, totals = job(samples.softmax(3_000), np.arange(3_000) % 100)
    options = STRICT | {"partition_rows": 700}
    here = distcal.calibrate(table, totals, **options)
    there = distcal.calibrate(table, totals, client=client, **options)
    assert (here.engine, there.engine, there.path[0]) == ("local", "dask", "compiled")
    assert_frame_equal(there.q, here.q, check_exact=True)


def test_the_last_phase_ends_once_nothing_is_pooled():
    """With relaxed sweeps alone, each of these takes 50 or more."""
    results = [
        distcal.calibrate(samples.softmax(50, seed=seed), samples.SHARES, solver="admm", gap=0.01)
        for seed in range(20)
    ]
    assert all(result.converged for result in results)
    assert max(result.feasibility_sweeps for result in results) <= 20
