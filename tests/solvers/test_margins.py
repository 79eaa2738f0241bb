"""Raking to several margins, against outside oracles."""

import numpy as np
import pandas as pd
import pytest

import distcal
from tests.margins import CLASSES, P, Q, least_divergence, loosened, sums, voters
from tests.tools import oracle


def divergence(table, q):
    p = table[P].to_numpy()
    return table.w @ (q * np.log(np.maximum(q, 1e-300) / p)).sum(axis=1)


@pytest.mark.parametrize("seed", range(12))
def test_totals_blanks_and_ranges_against_cvxpy(seed):
    rng, table = np.random.default_rng(seed), voters(60, seed)
    table["w"] *= 10
    names = rng.permutation(["county", "precinct", "age", "sex"])[: 2 + seed % 3]
    margins = {name: sums(table, name, weight="w") for name in names.tolist()}
    if seed % 2:
        margins = {name: loosened(lines, rng) for name, lines in margins.items()}
    result = distcal.calibrate(table, margins=margins, weights="w", method="rake")
    best = least_divergence(table, margins, "w")
    assert result.converged
    np.testing.assert_allclose(result.q, best, atol=1e-4)
    assert divergence(table, result.q.to_numpy()) == pytest.approx(divergence(table, best), 1e-6)


def test_cells_against_ipfn():
    ipfn = oracle("ipfn.ipfn").ipfn
    rng = np.random.default_rng(0)
    seed, truth = rng.uniform(1, 9, (2, 5, 4, 3))
    truth *= seed.sum(axis=2, keepdims=True) / truth.sum(axis=2, keepdims=True)
    wanted = [truth.sum(axis=1), truth.sum(axis=0), truth.sum(axis=2)]
    settings = {"convergence_rate": 1e-13, "rate_tolerance": 0, "max_iteration": 5000}
    expected = ipfn(seed.copy(), wanted, [[0, 2], [1, 2], [0, 1]], **settings).iteration()

    weight, (x, y) = seed.sum(axis=2).ravel(), np.indices((5, 4)).reshape(2, -1)
    table = pd.DataFrame(seed.reshape(-1, 3) / weight[:, None], columns=P).assign(x=x, y=y)
    margins = {
        name: {level: dict(zip(CLASSES, row, strict=True)) for level, row in enumerate(totals)}
        for name, totals in zip("xy", wanted, strict=False)
    }
    found = distcal.calibrate(table, None, weight, margins=margins, method="rake").q
    np.testing.assert_allclose(found.to_numpy() * weight[:, None], expected.reshape(-1, 3), 1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_counts_of_labels_which_force_some_cells_to_zero(seed):
    table, rng = voters(15, seed), np.random.default_rng(seed)
    table[[f"true_{c}" for c in CLASSES]] = np.eye(3)[rng.integers(0, 3, 15)]
    margins = {name: sums(table, name) for name in ("precinct", "age", "sex")}
    result = distcal.calibrate(table, margins=margins, method="rake")
    assert result.converged
    np.testing.assert_allclose(result.q, least_divergence(table, margins), atol=1e-4)
    empty = margins["precinct"].query("total == 0").iloc[0]
    assert not result.table.loc[table.precinct == empty["precinct"], "q_" + empty["class"]].any()


def test_a_range_that_does_not_bind_changes_nothing():
    table = voters()
    county, age = sums(table, "county"), sums(table, "age")
    alone = distcal.calibrate(table, county, by="county", method="rake").table
    met = sums(alone, "age", "q_")["total"]
    wide = age.assign(total=0, low=met - 1, high=met + 1)
    both = distcal.calibrate(table, county, by="county", margins={"age": wide}, method="rake")
    np.testing.assert_allclose(both.q, alone[Q], atol=1e-8)
