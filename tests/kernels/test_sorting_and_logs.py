"""The kernels that stand in for NumPy's own, checked against those."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from distcal.kernels.bands import Banding
from distcal.kernels.chains import chain_of_strata, sorted_in_strata
from distcal.kernels.factors import log_in_place

KEYS = {
    "spread": lambda rng, n: rng.random(n),
    "signed": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-300, 300, n),
    "tied": lambda rng, n: rng.choice([-np.inf, -1.0, -0.0, 0.0, 5e-324, 0.3, np.inf], n),
    "a few differ in their last bits": lambda rng, n: (
        rng.integers(1, n + 2, n) / n * (1 + 2.0**-52 * rng.integers(0, 4, n))
    ),
    "all differ in their last bits": lambda rng, n: 1 - 2.0**-53 * rng.integers(0, 500, n),
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(("rows", "strata"), [(0, 1), (1, 1), (4_096, 1), (5_000, 2), (5_000, 700)])
def test_rows_are_sorted_by_stratum_key_and_position(kind, rows, strata):
    rng = np.random.default_rng(0)
    keys, numbers = KEYS[kind](rng, rows), np.sort(np.arange(rows) % strata)
    order, ranked = sorted_in_strata(keys, np.bincount(numbers, minlength=1).cumsum())
    assert_array_equal(order, np.lexsort((keys, numbers)))
    assert_array_equal(ranked, keys[order])


def test_no_group_of_ties_spans_two_strata():
    chain = chain_of_strata(np.array([1.0, 0, 1, 1, 1, 1]), "free", np.array([3, 4, 6]))
    assert chain.tie_groups.tolist() == [[1, 3], [4, 6]]


def test_logarithms_are_right_to_rounding():
    rng = np.random.default_rng(0)
    values = np.exp([*rng.uniform(-700, 700, 10_000), *rng.normal(0, 1e-3, 10_000), 0.0])
    found = np.append(values, 7.0)
    log_in_place(found, len(values))
    assert_allclose(found, [*np.log(values), 7.0], rtol=1e-15)


@pytest.mark.parametrize("count", [1, 9, 32, 33, 200])
def test_a_key_at_an_edge_is_in_the_band_below(count):
    keys = np.random.default_rng(0).random(2_000)
    edges = np.sort(keys[:count])
    assert_array_equal(Banding.at([edges]).of(keys[None])[0], np.searchsorted(edges, keys))
