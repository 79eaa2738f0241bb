"""Dependent rounding keeps each row's odds and each stratum's totals."""

import numpy as np
import pytest

from distcal.kernels.rounding import Undecided, fly_table, land
from tests import samples


def rounded(q, weight, strata, seed, chunks=3):
    """In chunks, whose undecided rows are then rounded together."""
    random, count, classes = np.random.default_rng(seed), strata.max() + 1, q.shape[1]
    flights = [
        fly_table(q[at].T, weight[at], strata[at].astype(np.uint32), count, random)
        for at in np.array_split(np.arange(len(q)), chunks)
    ]
    assert all(np.bincount(own.left.strata).max(initial=0) < classes for own in flights)
    pooled = Undecided.joined([own.left for own in flights])
    labels = land(pooled, classes, np.full(count + 1, 1e-9), random)
    shares = np.split(labels, np.cumsum([len(own.places) for own in flights])[:-1])
    return np.concatenate([own.completed(mine) for own, mine in zip(flights, shares, strict=True)])


def table(rows, classes, seed=0):
    q = samples.softmax(rows, classes, seed)
    q[(np.random.default_rng(seed).random(q.shape) < 0.25) & (q < q.max(axis=1)[:, None])] = 0
    return q / q.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("weights", [[1], [0, 0.1, 1, 7, 40]])
def test_each_row_gets_each_class_with_its_probability(weights):
    q, copies, seeds = table(18, 4), 400, 50
    weight, seen = np.resize(np.array(weights, float), 18), np.zeros((18, 4))
    # Strata are independent, so each copy of the table is one more trial.
    rows, strata = np.arange(18).repeat(copies), np.tile(np.arange(copies), 18)
    for seed in range(seeds):
        np.add.at(seen, (rows, rounded(q[rows], weight[rows], strata, seed)), 1)
    trials = copies * seeds
    assert not seen[q == 0].any()
    assert (np.abs(seen - trials * q) <= 4.5 * np.sqrt(trials * q * (1 - q)) + 1e-6).all()


@pytest.mark.parametrize("classes", [2, 3, 7, 40])
@pytest.mark.parametrize("spread", [0, 2])
def test_totals_move_by_less_than_the_heaviest_row(classes, spread):
    random, q = np.random.default_rng(1), table(900, classes)
    weight, strata = random.lognormal(0, spread, 900), random.zipf(1.5, 900) % 60
    moves = (np.eye(classes)[rounded(q, weight, strata, 0)] - q) * weight[:, None]
    for s in np.unique(strata):
        assert np.abs(moves[strata == s].sum(axis=0)).max() < weight[strata == s].max()


def test_equal_rows_and_certain_ones_meet_whole_totals():
    q = np.repeat([[0.1, 0.2, 0.7], [0, 1, 0], [0.5, 0.5, 0]], 30, axis=0)
    for seed in range(50):
        labels = rounded(q, np.ones(90), np.zeros(90, int), seed, chunks=7)
        assert np.bincount(labels).tolist() == [18, 51, 21]


def test_noise_in_a_whole_total_is_not_left_to_chance():
    q, strata = np.tile([[0.5, 0.5], [0.51, 0.49]], (2000, 1)), np.arange(2000).repeat(2)
    rows = Undecided.of(q.T, np.ones(4000), strata.astype(np.uint32), 2000)
    misses = [
        np.count_nonzero(np.bincount(strata, land(rows, 2, slack, np.random.default_rng(0))) != 1)
        for slack in (np.zeros(2000), np.full(2000, 0.02))
    ]
    assert misses[0] > 5
    assert misses[1] == 0
