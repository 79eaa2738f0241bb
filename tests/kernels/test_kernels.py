import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import isotonic_regression

from distcal.kernels import hashing, normalise
from distcal.kernels.chains import chain_of
from distcal.kernels.disorder import measure
from distcal.kernels.isotonic import Blocks, fit_chain
from distcal.kernels.normalise import project_rows
from distcal.kernels.sketches import find_cuts, sketch
from tests import oracles, samples
from tests.samples import TIES

SEEDS = range(8)


def fit(values, keys, mass, ties):
    values, keys, mass = (np.array(x, dtype=float) for x in (values, keys, mass))
    chain, out = chain_of(keys, ties), np.empty(len(values))
    fit_chain(values, chain, mass[chain.order], out)
    return out


@pytest.mark.parametrize(
    ("ties", "expected"),
    [
        ("free", [0, 3, 1, 3]),
        ("equal", [0, 7 / 3, 7 / 3, 7 / 3]),
        ("stable", [0, 7 / 3, 7 / 3, 7 / 3]),
    ],
)
def test_tie_rules_on_four_numbers(ties, expected):
    assert_allclose(fit([0, 4, 1, 2], [0, 1, 1, 2], np.ones(4), ties), expected)


def test_stable_ties_allow_a_rise_that_equal_ties_do_not():
    assert fit([1, 3], [5, 5], [1, 1], "stable").tolist() == [1, 3]
    assert fit([1, 3], [5, 5], [1, 1], "equal").tolist() == [2, 2]


@pytest.mark.parametrize("size", [0, 1])
def test_fit_of_next_to_nothing(size):
    assert fit([0.5] * size, [0] * size, [2] * size, "free").tolist() == [0.5] * size


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_matches_scipy_without_ties(seed):
    rng = np.random.default_rng(seed)
    keys, mass = rng.random(5000), rng.lognormal(0, 3, 5000)
    values = keys + rng.normal(0, 10.0 ** -(seed % 4), 5000)
    order = keys.argsort()
    expected = isotonic_regression(values[order], weights=mass[order]).x
    found = fit(values, keys, mass, "free")[order]
    assert_allclose(found, expected, atol=1e-12, rtol=0)
    assert (np.diff(found) >= 0).all()


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_fit_matches_a_qp_with_ties(seed, ties):
    rng = np.random.default_rng(seed)
    keys, mass = rng.integers(0, 2 + 3 * seed, 90).astype(float), rng.lognormal(0, 1, 90)
    values = keys / keys.max() + rng.normal(0, 0.4, 90)
    found = fit(values, keys, mass, ties)
    assert_allclose(found, oracles.isotonic(values, keys, mass, ties), atol=1e-6)
    assert oracles.violations(keys[:, None], found[:, None], ties) == 0


def test_order_is_exact_among_values_a_few_bits_apart():
    rng = np.random.default_rng(0)
    values = 0.1 + rng.integers(0, 3, 20_000) * 2e-17 + np.arange(20_000) * 1e-18
    found = fit(values, np.arange(20_000), rng.lognormal(0, 4, 20_000), "free")
    assert (np.diff(found) >= 0).all()


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_violations_match_a_count_over_all_pairs(seed, ties):
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, 20, 70).astype(float)
    values = keys + rng.integers(-2, 3, 70)
    expected = oracles.violations(keys[:, None], values[:, None], ties)
    assert measure(values, chain_of(keys, ties), 0.0).violations == expected > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_simplex_matches_the_sorting_method(seed):
    rng = np.random.default_rng(seed)
    values, sums = rng.normal(0, 1, (2 + 3 * seed, 50)).round(1), rng.uniform(0.5, 2, 50)
    expected = [oracles.simplex_by_sorting(*row) for row in zip(values.T, sums, strict=True)]
    assert_allclose(project_rows(values, sums).T, expected, atol=1e-14)


def test_a_sketch_is_small_and_keeps_mass_and_total():
    blocks = Blocks(np.linspace(0, 1, 1_000_000), samples.weights(1_000_000))
    cells = sketch(blocks, np.array([0.3]))
    assert len(cells) < 500
    assert_allclose(cells[:, 0].sum(), blocks.mass.sum())
    assert_allclose(cells[:, 0] @ cells[:, 1], blocks.mass @ blocks.mean)


def test_cuts_inside_a_lumped_cell_are_not_called_exact():
    blocks = Blocks(np.linspace(0, 1, 10_001), np.ones(10_001))
    levels, pooled = np.array([0, 1]), np.array([False, False])
    assert not find_cuts([sketch(blocks, np.empty(0))] * 2, levels, pooled).exact
    sharp = find_cuts([sketch(blocks, np.array([0.5]))] * 2, levels, pooled)
    assert sharp.exact
    assert_allclose([sharp.low, sharp.high], [[0, 0.5], [0.5, 1]], atol=1e-12)


def test_identical_rows_are_grouped():
    values = samples.votes(500, trees=4).T.copy()
    members, group = hashing.group_identical(values)
    assert len(members) == len(np.unique(values, axis=1).T) < 100
    assert_array_equal(values[:, members[group]], values)


def test_a_hash_collision_merges_no_rows_that_differ(monkeypatch):
    monkeypatch.setattr(hashing, "hash_rows", lambda v: np.zeros(v.shape[1], np.uint64))
    values = samples.votes(200, trees=4).T.copy()
    members, group = hashing.group_identical(values)
    assert_array_equal(values[:, members[group]], values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("places", [1, 2, 3, 5])
def test_decimals_are_detected(places, dtype):
    values = samples.softmax(200).round(places)
    assert normalise.decimals(values.astype(dtype).astype(float), 1.0) == places
    percent = (100 * values).round(max(0, places - 2)).astype(dtype).astype(float)
    assert normalise.decimals(percent, 100.0) == places


def test_unrounded_values_have_no_decimals():
    assert normalise.decimals(samples.softmax(50), 1.0) > normalise.MOST_DECIMALS


def test_extreme_scores_normalise():
    assert normalise.proportions(np.array([[1e308], [1e308]])).tolist() == [[0.5], [0.5]]
    assert normalise.softmax(np.array([[5e3], [-np.inf]])).tolist() == [[1], [0]]


def test_a_row_normalises_to_the_same_bits_alone():
    logits = np.random.default_rng(0).normal(size=(10, 200))
    alone = [normalise.softmax(logits[:, [i]]) for i in range(200)]
    assert_array_equal(np.hstack(alone), normalise.softmax(logits))
