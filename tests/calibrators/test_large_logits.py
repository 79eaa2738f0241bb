"""Scores whose softmax rounds to 0 and 1 keep their ranking."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_auc_score

import distcal
from distcal.calibrators import METHODS
from tests.labelled import GROUPED, PRIORS, fitted, nll, overconfident, predicted

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")

TRAIN, TEST = overconfident(1500), overconfident(1000, seed=1)
ON_RANKS = ["beta", "irm", "isotonic", "na-isotonic", "bbq"]


def odds(z):
    return np.column_stack([z[:, j] - logsumexp(np.delete(z, j, 1), 1) for j in range(z.shape[1])])


def auc(values):
    return np.mean([roc_auc_score(TEST.y == j, values[:, j]) for j in range(3)])


def calibrated(method, change, kind="logits"):
    calibrator = fitted(method, TRAIN._replace(p=change(TRAIN.z)), input_kind=kind)
    return predicted(calibrator, TEST._replace(p=change(TEST.z)))


@pytest.mark.parametrize("scale", [1, 100, 1e4])
def test_evaluate_ranks_by_log_odds(scale, tmp_path):
    z = scale * TEST.z
    table = TEST._replace(p=z).frame()
    table[["q_a", "q_b", "q_c"]] = softmax(z, axis=1)
    table.to_parquet(path := tmp_path / "t.parquet")
    sets = distcal.evaluate(path, label="label", input_kind="logits").sets
    assert sets["p_"].auc == pytest.approx(auc(odds(z)), abs=1e-12)
    assert (sets["q_"].pairs_tied > 0.01) == (scale > 1)


def test_evaluate_keeps_ties_and_takes_infinite_logits(tmp_path):
    z = [[0, -np.inf, -np.inf], [900, 0, 1], [900, 1, 0], [800, 0, 0], [-np.inf, 1e308, 0]]
    table = pd.DataFrame(z, columns=["p_a", "p_b", "p_c"]).assign(label=[*"aabbb"])
    table.to_parquet(path := tmp_path / "t.parquet")
    found = distcal.evaluate(path, label="label", input_kind="logits").sets["p_"]
    assert found.auc_by_class[0] == pytest.approx(5.5 / 6)


@pytest.mark.parametrize("method", [m for m in METHODS if m not in ("histogram", *PRIORS)])
def test_the_scale_of_the_logits_costs_a_calibrator_little(method):
    plain = calibrated(method, lambda z: z)
    for scale in (100, 1e4)[: 1 if method in GROUPED else 2]:
        q = calibrated(method, lambda z, scale=scale: scale * z)
        assert auc(q) > auc(plain) - 0.008
        assert nll(q, TEST.y) < nll(plain, TEST.y) + 0.03


@pytest.mark.parametrize("method", ON_RANKS)
def test_saturated_probabilities_give_what_their_logits_give(method):
    expected = calibrated(method, lambda z: 20 * z)
    found = calibrated(method, lambda z: softmax(20 * z, axis=1), "probabilities")
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("method", ON_RANKS)
@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(float).min])
def test_masked_classes_among_large_logits(method, mask):
    def masked(sample):
        hidden = (sample.z < -4) & (np.arange(3) != sample.y[:, None])
        return sample._replace(p=np.where(hidden, mask, 100 * sample.z))

    q = predicted(fitted(method, masked(TRAIN), input_kind="logits"), masked(TEST))
    assert auc(q) > auc(TEST.p) - 0.008
