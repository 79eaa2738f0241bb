"""What must not change the answer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from tests import oracles, samples
from tests.samples import SHARES, TIES

SOLVERS = ["auto", "admm", "dykstra"]


@pytest.mark.parametrize("ties", ["free", "equal"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", range(3))
def test_row_order(seed, solver, ties):
    p = samples.votes(120, seed=seed)
    shuffle = np.random.default_rng(seed).permutation(120)
    first, second = (
        distcal.calibrate(x, SHARES, solver=solver, ties=ties) for x in (p, p[shuffle])
    )
    assert_array_equal(first.q[shuffle], second.q)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_doubled_rows_equal_doubled_weights(solver, ties):
    p, w = samples.votes(60, trees=32), samples.weights(60)
    copies = np.random.default_rng(0).integers(1, 3, 60)
    options = {"solver": solver, "ties": ties, "gap": 1e-8}
    weighted = distcal.calibrate(p, SHARES, w * copies, **options)
    doubled = distcal.calibrate(p.repeat(copies, axis=0), SHARES, w.repeat(copies), **options)
    # Under stable ties the copies stay apart, and the two runs agree only as their gaps ensure.
    limit = 1e-4 if ties == "stable" else 1e-9
    assert_allclose(doubled.q, weighted.q.repeat(copies, axis=0), atol=limit, rtol=0)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("partition_rows", [23, 64])
def test_partitioning(partition_rows, ties):
    p, w = samples.votes(100, trees=32), samples.weights(100)
    whole = distcal.calibrate(p, SHARES, w, solver="admm", ties=ties)
    apart = distcal.calibrate(p, SHARES, w, solver="admm", ties=ties, partition_rows=partition_rows)
    assert (whole.partitions, apart.status) == (1, "converged")
    assert apart.partitions >= 100 / partition_rows
    assert apart.input_fingerprint == whole.input_fingerprint
    oracles.assert_guarantees(p, apart.q, SHARES, w, ties)
    assert_allclose(apart.q, whole.q, atol=1e-8, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_identical_rows_get_identical_results_whatever_their_weights(solver):
    p, w = np.tile(samples.softmax(30), (3, 1)), samples.weights(90)
    q = distcal.calibrate(p, SHARES, w, solver=solver, partition_rows=45).q
    assert_array_equal(q, np.tile(q[:30], (3, 1)))


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_the_unit_of_weight(unit):
    p, w = samples.softmax(80), samples.weights(80)
    scaled = distcal.calibrate(p, SHARES * (unit * w).sum(), unit * w, order="strict")
    assert scaled.converged
    assert_allclose(scaled.q, distcal.calibrate(p, SHARES, w, order="strict").q, atol=1e-7)


def test_counts_shares_and_percentages():
    p = samples.softmax(80)
    counts, shares, percent = (
        distcal.calibrate(p, SHARES * whole, order="strict") for whole in (80, 1, 100)
    )
    assert counts.warnings == shares.warnings == percent.warnings == []
    assert_allclose(counts.q, shares.q, atol=1e-7)
    assert_allclose(percent.q, shares.q, atol=1e-7)


def test_the_fingerprint_sees_scores_weights_and_row_order():
    p = samples.softmax(20)
    variants = [(p, None), (p[::-1], None), (p[:, ::-1], None), (p, np.full(20, 2.0))]
    assert len({distcal.calibrate(x, SHARES, w).input_fingerprint for x, w in variants}) == 4
