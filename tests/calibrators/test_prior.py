"""EM and BBSE: against the `abstention` package, and on a shift whose truth is known."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.exceptions import NotFittedError

from distcal import CalibrationWarning
from distcal.calibrators import BBSECorrection, EMCorrection, FitError
from distcal.calibrators.prior import adapt_by
from tests.tools import oracle

SHARES = [0.6, 0.3, 0.1]


def drawn(shares, rows, seed, signal=2.0):
    """Labels with these shares, and scores that are calibrated where the shares are equal."""
    random = np.random.default_rng(seed)
    y = random.choice(3, rows, p=shares)
    return softmax(signal * (signal * np.eye(3)[y] + random.standard_normal((rows, 3))), axis=1), y


SOURCE, (P, TRUTH) = drawn([1 / 3] * 3, 4000, 0), drawn(SHARES, 4000, 1)


@pytest.mark.parametrize("source", ["scores", "labels"])
def test_em_is_abstentions(source):
    shift = oracle("abstention.label_shift")
    adapter = shift.EMImbalanceAdapter(source == "labels", tolerance=1e-13, max_iterations=1000)
    theirs = adapter(P, SOURCE[0], np.eye(3)[SOURCE[1]])(P)
    ours = EMCorrection(source=source).fit(*SOURCE).adapt(P).predict_proba(P)
    assert_allclose(ours, theirs, atol=1e-8)


def test_bbse_is_abstentions():
    shift = oracle("abstention.label_shift")
    theirs = shift.BBSEImbalanceAdapter()(np.eye(3)[SOURCE[1]], P, SOURCE[0])(P)
    assert_allclose(BBSECorrection().fit(*SOURCE).adapt(P).predict_proba(P), theirs, atol=1e-10)


@pytest.mark.parametrize("kind", [EMCorrection, BBSECorrection])
def test_a_known_shift_is_found(kind):
    correction = kind().fit(*SOURCE)
    with pytest.raises(NotFittedError, match="adapt"):
        correction.predict_proba(P)
    assert_allclose(correction.adapt(P).shares_, np.bincount(TRUTH) / 4000, atol=0.015)
    assert np.abs(P.mean(axis=0) - SHARES).max() > 0.04


@pytest.mark.filterwarnings("ignore:These scores tell")
def test_em_reaches_its_fixed_point_in_few_passes_where_iterating_crawls():
    p, passes = drawn(SHARES, 4000, 3, signal=0.15)[0], []
    ours = EMCorrection().fit(*drawn([1 / 3] * 3, 4000, 2, signal=0.15))

    def mean(function, *args):
        passes.append(function)
        return sum(function(part.T, np.ones(len(part)), *args) for part in np.split(p, 4)) / 4000

    def em_step(shares):
        q = p * shares / ours.source_shares_
        return (q / q.sum(axis=1, keepdims=True)).mean(axis=0)

    adapt_by(ours, mean)
    assert len(passes) <= 12
    assert_allclose(em_step(ours.shares_), ours.shares_, atol=1e-10)
    shares = ours.source_shares_
    for _ in range(100):
        shares = em_step(shares)
    assert np.abs(shares - ours.shares_).max() > 1e-3


@pytest.mark.parametrize("kind", [EMCorrection, BBSECorrection])
def test_a_share_of_zero_is_named_and_rows_stay_probabilities(kind):
    with pytest.warns(CalibrationWarning, match="share of class 2 is 0"):
        ours = kind().fit(*SOURCE).adapt(P[P[:, 2] < 0.01])
    assert ours.shares_[2] == 0
    assert_allclose(ours.predict_proba([[0, 0, 1]]), [ours.shares_])


def test_em_with_certain_rows_counts_them():
    certain, weight = np.eye(3), [1e6, 1, 0]
    with pytest.warns(CalibrationWarning):
        ours = EMCorrection().fit(*SOURCE).adapt(certain, weight)
    assert_allclose(ours.shares_, np.divide(weight, 1e6 + 1), rtol=1e-8)


@pytest.mark.filterwarnings("ignore:The estimated share")
@pytest.mark.parametrize(("source", "signal"), [("scores", 0.15), ("labels", 0.5)])
def test_em_warns_of_weak_scores_with_a_margin_that_repeated_samples_bear_out(source, signal):
    population, shares = drawn([1 / 3] * 3, 3000, 99, signal)[0], []
    for seed in range(60):
        with pytest.warns(CalibrationWarning, match="too weakly"):
            ours = EMCorrection(source=source).fit(*drawn([1 / 3] * 3, 2000, seed, signal))
        shares.append(ours.adapt(population).shares_)
    stated = int(re.search(r"off by (\d+)%", ours.notes_[0])[1]) / 100
    assert stated == pytest.approx(1.96 * np.std(shares, axis=0).max(), rel=0.25)
    assert EMCorrection(source=source).fit(*SOURCE).notes_ == []


def test_em_refuses_scores_that_do_not_vary():
    with pytest.raises(FitError, match="vary too little"):
        EMCorrection().fit(*SOURCE).adapt([[0.5, 0.3, 0.2]] * 9)


def test_bbse_refuses_a_singular_confusion_and_warns_of_a_weak_one():
    p, y = SOURCE
    kept = p.argmax(axis=1) != 2
    with pytest.raises(FitError, match=r"nearly singular.*top score in class 2"):
        BBSECorrection().fit(p[kept], y[kept])
    with pytest.raises(FitError, match="nearly singular"):
        BBSECorrection().fit([[0.6, 0.4], [0.4, 0.6]] * 2, [0, 0, 1, 1], [501, 499, 499, 501])
    with pytest.warns(CalibrationWarning, match="magnifies sampling error"):
        BBSECorrection().fit(*drawn([1 / 3] * 3, 300, 2, signal=0.5))
