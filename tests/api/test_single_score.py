"""`--score`: one column of probabilities, solved by the logit shift."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit, logit, softmax

import distcal
from distcal.execution import partitioned, whole
from tests import samples

P = np.append(samples.softmax(198, 2)[:, 0], [0.0, 1.0])
W = samples.weights(200)
RUN = "run in.csv --score turnout --targets t.csv --output out.csv"


def shifted(p, share, w=None):
    shift = brentq(
        lambda s: np.average(expit(logit(p) + s), weights=w) - share, -50, 50, xtol=1e-14
    )
    return expit(logit(p) + shift)


@pytest.fixture
def voters(cli):
    table = pd.DataFrame({"county": ["x", "y"] * 100, "p_turnout": P, "w": W})
    table.to_csv("in.csv", index=False)
    return table


def written(name="out.csv"):
    return pd.read_csv(name, float_precision="round_trip")


@pytest.mark.parametrize("total", [0.01, 0.6, 120])
@pytest.mark.parametrize("ties", samples.TIES)
def test_an_array_is_shifted_exactly(total, ties):
    result = distcal.calibrate(P, total, ties=ties)
    assert (result.status, result.solver, result.distance) == ("converged", "logit_shift", "kl")
    assert (result.order_check, result.order_promise, result.gap < 1e-8) == ("map", "strict", True)
    assert_allclose(result.q, shifted(P, total if total < 1 else total / 200), atol=1e-8)
    assert result.q[-2:].tolist() == [0, 1]


def test_a_series_comes_back_as_one():
    series = pd.Series(P, index=np.arange(200)[::-1], name="turnout")
    q = distcal.calibrate(series, 0.3, W).q
    assert (q.name, q.index.equals(series.index)) == ("q_turnout", True)
    assert_allclose(q, shifted(P, 0.3, W), atol=1e-8)


def test_two_columns_under_kl_are_shifted_too():
    result = distcal.calibrate(np.column_stack([P, 1 - P]), [0.3, 0.7], distance="kl", bands=5)
    assert result.path == ["affine", "logit_shift"]
    assert_allclose(result.q[:, 0], shifted(P, 0.3), atol=1e-8)


@pytest.mark.parametrize("ties", samples.TIES)
@pytest.mark.parametrize("share", [0.02, 0.2])
def test_two_float32_columns_are_shifted_although_their_sums_are_noisy(ties, share):
    p = softmax(3 * np.random.default_rng(0).normal(size=(20_000, 2)).astype(np.float32), axis=1)
    result = distcal.calibrate(p, [share, 1 - share], distance="kl", ties=ties, max_iter=20)
    assert (result.status, result.solver, result.order_violations) == (
        "converged",
        "logit_shift",
        0,
    )
    exact = p[:, 0] / p.sum(axis=1, dtype=float)
    assert_allclose(result.q[:, 0], shifted(exact, share), atol=1e-6 if ties == "free" else 1e-3)


@pytest.mark.parametrize(
    "targets",
    [
        "county,total\nx,30\ny,75\n",
        "county,share\nx,0.3\ny,0.75\n",
        "County;Share\r\nx;0,3\r\ny;0,75\r\n",
        "county,total\nx,30%\ny,75%\n",
        "Turnout by county\n\ncounty,total\nx,30\ny,75\nTotal,105\n",
    ],
)
def test_each_stratum_takes_a_count_or_a_share(cli, voters, targets):
    Path("t.csv").write_text(targets)
    assert cli(f"{RUN} --by county").status == 0
    assert list(written()) == [*voters, "q_turnout"]
    for first, share in enumerate([0.3, 0.75]):
        assert_allclose(written().q_turnout[first::2], shifted(P[first::2], share), atol=1e-8)
    assert cli("verify out.csv --score p_turnout --targets t.csv --by county").status == 0


@pytest.mark.parametrize("kind", ["percent", "logits"])
def test_percentages_and_logits(kind):
    values = 100 * P[:-1] if kind == "percent" else logit(P[:-1])
    assert_allclose(
        distcal.calibrate(values, 0.4, input_kind=kind).q, shifted(P[:-1], 0.4), atol=1e-8
    )


@pytest.mark.parametrize("flags", ["", "--distance euclidean --bands 7", "--method rake"])
def test_verify_finds_a_swap_and_a_missed_total(cli, voters, flags):
    Path("t.csv").write_text("share\n0.4\n")
    verify = f"verify out.csv --score turnout --targets t.csv --weight w {flags}"
    assert (cli(f"{RUN} --weight w {flags}").status, cli(verify).status) == (0, 0)
    written().assign(q_turnout=lambda t: t.q_turnout[::-1].to_numpy()).to_csv(
        "out.csv", index=False
    )
    assert cli(verify).status == 1


def test_partitions_are_solved_and_verified_with_no_sort(cli, voters, monkeypatch, in_process):
    monkeypatch.setattr(partitioned, "SortedColumns", None)
    monkeypatch.setattr(whole, "chain_of", None)
    options = {"score": "turnout", "partition_rows": 50}
    summary = distcal.run("in.csv", 0.4, "out", **options)
    assert (summary.status, summary.partitions, summary.order_check) == ("converged", 4, "map")
    found = distcal.verify("out", 0.4, **options)
    assert (found.holds, found.order_check) == (True, "map")


def test_totals_of_none_and_all(voters):
    table = voters[:-2]
    q = distcal.calibrate(table, {"x": 0, "y": 99}, score="turnout", by="county").q.q_turnout
    assert_allclose(q, [0, 1] * 99, atol=1e-7)
    assert not q[::2].any()


def test_a_bad_row_is_named_or_skipped(cli, voters):
    voters.assign(p_turnout=[1.2, *P[1:]]).to_csv("in.csv", index=False)
    Path("t.csv").write_text("total\n90\n")
    assert "above 1:\n  row 1: p_turnout is '1.2'" in cli(RUN).err
    assert cli(f"{RUN} --on-bad-row skip").status == 0
    assert written().q_turnout.isna().tolist() == [True] + [False] * 199
    assert written().q_turnout.sum() == pytest.approx(90 * 199 / 200)


@pytest.mark.parametrize(
    ("targets", "flags", "complaint"),
    [
        ("total\n0.4\n", "", "name their column share"),
        ("share\n40\n", "", "Write it as 40%"),
        ("total\n250\n", "", "250, for a weight of 200"),
        ("class,total\nyes,50\nno,150\n", "", "header total for counts, or share"),
        ("total,share\n80,0.4\n", "", "header total for counts, or share"),
        ("county,total\nx,30\ny,75\n", "", "give it to --by"),
        ("total\n80\n", "--columns a,b", "do not apply"),
        ("total\n80\n", "--score vote", "no column 'vote' for --score"),
    ],
)
def test_unclear_targets_are_refused(cli, voters, targets, flags, complaint):
    Path("t.csv").write_text(targets)
    outcome = cli(f"{RUN} {flags}")
    assert outcome.status == 2
    assert complaint in outcome.err
