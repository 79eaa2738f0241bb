"""Each measure against an independent one, and chunked against whole."""

import functools
import operator
from dataclasses import asdict

import numpy as np
import pytest
from sklearn import metrics as sk

from distcal import InputError
from distcal.metrics import measure
from distcal.metrics.groups import Partition
from distcal.metrics.rows import Observations
from distcal.metrics.tally import MeasureSettings, Tally
from tests import samples


def labelled(rows, make=samples.softmax, seed=0):
    """Scores, a disturbed and rounded copy, labels drawn from the scores, and weights."""
    rng = np.random.default_rng([seed, 3])
    p = make(rows, seed=seed)
    q = (0.7 * p + 0.3 * samples.softmax(rows, seed=seed + 1)).round(2)
    y = (p.cumsum(axis=1)[:, :-1] < rng.random((rows, 1))).sum(axis=1)
    return p, q, y, samples.weights(rows, seed)


def as_rows(p, q, y, w, strata=None):
    sets = tuple(np.ascontiguousarray(values.T) for values in (p, q))
    return Observations(
        sets, sets[0], w, y, np.zeros(len(w), np.uint32) if strata is None else strata
    )


def flat(measures):
    figures = asdict(measures)
    figures |= {f"± {name}": value for name, value in figures.pop("margins").items()}
    return {
        (name, j): item
        for name, value in figures.items()
        for j, item in enumerate(value if isinstance(value, list) else [value])
        if item is not None
    }


@pytest.mark.parametrize("make", [samples.softmax, samples.votes])
def test_scores_match_scikit_learn(make):
    p, _, y, w = labelled(500, make)
    y[:20] = p[:20].argmin(axis=1)  # some with a probability of 0
    found, weighted = measure(p, y, w), {"sample_weight": w}
    assert found.brier == pytest.approx(sk.mean_squared_error(np.eye(4)[y], p, **weighted) * 4)
    assert found.nll == pytest.approx(sk.log_loss(y, p, **weighted))
    assert found.accuracy == pytest.approx(sk.accuracy_score(y, p.argmax(axis=1), **weighted))
    each = [sk.roc_auc_score(y == j, p[:, j], **weighted) for j in range(4)]
    assert [*found.auc_by_class, found.auc] == pytest.approx([*each, np.mean(each)])


@pytest.mark.parametrize(("make", "bins"), [(samples.softmax, 15), (samples.votes, 8)])
def test_ece_matches_uncertainty_calibration_even_on_the_edges_of_bins(make, bins):
    import calibration

    p, _, y, _ = labelled(500, make)
    found = measure(p, y, bins=bins)
    assert found.ece == pytest.approx(calibration.get_ece(p, y, num_bins=bins))
    marginal = calibration.get_ece(p, y, num_bins=bins, mode="marginal")
    assert found.classwise_ece == pytest.approx(marginal)


def test_a_worked_example():
    q = [[0.9, 0.1], [0.8, 0.2], [0.4, 0.6], [0.3, 0.6]]
    found = measure(
        q, [0, 1, 1, 1], [3, 1, 2, 2], totals=[1, 1], groups=[list("abab"), [7] * 4], bins=4
    )
    # Over 0.75, 3.5 right were predicted and 3 observed. Under it, 2.4 and 4. Each weighs 4.
    assert (found.ece, found.mce) == pytest.approx((2.1 / 8, 1.6 / 4))
    # Group a misses by −0.3 − 0.8 and b by 0.8 − 0.8; the single group by their sum.
    assert found.pce == pytest.approx(1.1 / 8)
    assert found.classwise_pce == pytest.approx((0.5 + 1.4 + 0.5 + 1.6 + 1.9 + 2.1) / 4 / 8)
    assert found.totals == pytest.approx([4.9, 2.9])
    assert (found.max_total_error, found.max_share_error) == pytest.approx((1.1, 1.1 / 8))
    assert found.max_row_error == pytest.approx(0.1)


def test_groups_that_are_the_bins_give_the_ece_and_finer_groups_never_give_less():
    p, _, y, w = labelled(400)
    bins = np.ceil(p.max(axis=1) * 15)
    found = measure(p, y, w, groups=[bins])
    assert found.pce == pytest.approx(found.ece)
    assert measure(p, y, w, groups=[bins * 2 + np.arange(400) % 2]).pce > found.pce


@pytest.mark.parametrize("count", [1, 3])
def test_pairs_distance_and_spread_match_their_definitions(count):
    p, q, y, w = labelled(150, samples.votes)
    strata = (np.arange(150) % count).astype(np.uint32)
    wanted = MeasureSettings(strata=count)
    rows = as_rows(p, q, y, w, strata if count > 1 else None)
    found = Tally.of(rows, 0, wanted).measures(wanted)[1]

    weight = (np.outer(w, w) * (strata[:, None] == strata))[..., None]
    ordered = weight * (p[:, None] < p)
    kept = (ordered * (q[:, None] <= q)).sum(axis=(0, 1))
    assert found.pairs_kept_by_class == pytest.approx(kept / ordered.sum(axis=(0, 1)))
    assert found.pairs_kept == pytest.approx(kept.sum() / ordered.sum())
    assert found.pairs_tied == pytest.approx((ordered * (q[:, None] == q)).sum() / ordered.sum())
    assert found.distance**2 == pytest.approx(np.average(((q - p) ** 2).sum(axis=1), weights=w))
    before, after = (
        sum(
            np.cov(values[strata == s].T, aweights=w[strata == s], bias=True).trace()
            * w[strata == s].sum()
            for s in range(count)
        )
        for values in (p, q)
    )
    assert found.spread_kept**2 == pytest.approx(after / before)
    assert found.auc == pytest.approx(measure(q, y, w).auc)


def test_top_overlap_is_the_jaccard_of_the_top_k_rows():
    p, q = samples.softmax(200), samples.softmax(200) * samples.softmax(200, seed=1)
    tops = [[set(np.argsort(-column)[:30]) for column in values.T] for values in (p, q)]
    expected = [len(a & b) / len(a | b) for a, b in zip(*tops, strict=True)]
    assert measure(q, reference=p, top=0.15).top_overlap_by_class == pytest.approx(expected)


def test_a_flat_table_reverses_nothing_but_ties_everything_and_loses_the_top():
    p = samples.softmax(100)
    found = measure(np.full_like(p, 0.25), reference=p)
    assert found.pairs_kept == 1
    assert (found.pairs_tied, found.top_overlap) == pytest.approx((1, 0.01 / 0.19))
    assert measure(p, reference=np.full_like(p, 0.25)).pairs_kept is None


def test_a_weight_is_a_number_of_copies():
    p, q, y, _ = labelled(120, samples.votes)
    copies, group = np.arange(120) % 4, np.arange(120) % 7
    weighted = measure(q, y, copies, reference=p, totals=samples.SHARES, groups=[group])
    p, q, y, group = (np.repeat(values, copies, axis=0) for values in (p, q, y, group))
    repeated = measure(q, y, reference=p, totals=samples.SHARES, groups=[group])
    assert flat(weighted) == pytest.approx(flat(repeated))


def test_unlabelled_rows_count_only_where_no_label_is_needed():
    p, q, y, w = labelled(200)
    y[y == 3] = -1
    found, known = measure(q, y, w, reference=p), y >= 0
    alone = measure(q[known], y[known], w[known])
    for name in "brier", "nll", "accuracy", "ece", "mce", "classwise_ece", "auc":
        assert getattr(found, name) == pytest.approx(getattr(alone, name))
    assert found.auc_by_class[3] is None
    assert found.pairs_kept == measure(q, None, w, reference=p).pairs_kept


@pytest.mark.parametrize("rate", [np.inf, 0.3])
@pytest.mark.parametrize("seed", range(4))
def test_any_partitioning_gives_the_whole_tables_measures(seed, rate):
    rng = np.random.default_rng(seed)
    p, q, y, w = labelled(300, samples.votes, seed)
    y[::9], w[:40], group = -1, 0, rng.integers(0, 12, 300)
    strata = np.sort(rng.integers(0, 3, 300)).astype(np.uint32) if seed % 2 else None
    wanted = MeasureSettings(strata=3 if seed % 2 else 1, rate=rate, changes=True)
    rows = as_rows(p, q, y, w, strata)

    def tally(edges):
        parts = []
        for start, stop in zip([0, *edges], [*edges, 300], strict=True):
            partition = Partition(*np.unique(group[start:stop], return_inverse=True))
            parts.append(Tally.of(rows.select(np.arange(start, stop)), start, wanted, [partition]))
        return functools.reduce(operator.add, parts)

    whole, chunked = tally([]), tally(sorted([1, 20, 20, *rng.integers(0, 300, 6)]))
    shares = np.tile(samples.SHARES, (wanted.strata, 1))
    for left, right in zip(*(t.measures(wanted, shares) for t in (whole, chunked)), strict=True):
        assert flat(left) == pytest.approx(flat(right), rel=1e-11)
        assert bool(left.margins) == (rate < np.inf)
    assert np.allclose(whole.sets[1].changes.curve(2), chunked.sets[1].changes.curve(2))


def test_a_samples_intervals_cover_the_truth_about_95_times_in_100():
    rows = as_rows(*labelled(12_000))
    truth = Tally.of(rows, 0, MeasureSettings()).measures(MeasureSettings())[1]
    misses = dict.fromkeys(["pairs_kept", "pairs_tied", "top_overlap", "auc"], ())
    for seed in range(120):
        wanted = MeasureSettings(rate=1_500 / rows.weight.sum(), seed=seed)
        found = Tally.of(rows, 0, wanted).measures(wanted)[1]
        for name in misses:
            error = abs(getattr(found, name) - getattr(truth, name))
            misses[name] += (error / found.margins[name],)
    for name, ratios in misses.items():
        assert np.mean(np.array(ratios) <= 1) >= 0.9, name
        assert np.median(ratios) > 0.2, f"{name}'s interval is too wide"  # 0.33 is exact


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"Q": [0.5, 0.5]}, "shape"),
        ({"Q": [[np.nan, 1]]}, "finite"),
        ({"labels": [2]}, "column numbers"),
        ({"labels": ["yes"]}, "finite numbers"),
        ({"weights": [-1]}, "negative"),
        ({"weights": [1, 1]}, "Give 1 values"),
        ({"reference": [[1, 0, 0]]}, "shape"),
        ({"groups": [[1]]}, "give `labels`"),
        ({"bins": 0}, "--bins"),
        ({"top": 10}, "--top"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        measure(**{"Q": [[0.5, 0.5]]} | arguments)
