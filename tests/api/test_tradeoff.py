"""`tradeoff`: each row is what `run` would give, and a sample stands for its table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distcal
from distcal.api.tradeoff import tradeoff
from distcal.metrics import measure
from distcal.probabilities.request import TotalsRequest
from distcal.probabilities.subsample import Subsample
from distcal.progress import ignore
from distcal.totals.arguments import TotalsArguments
from tests import samples
from tests.metrics.test_measures import labelled

HARD = np.array([0.08, 0.22, 0.3, 0.4])
RELEASED = (
    "order setting status spread_kept distance pairs_kept pairs_tied top_overlap largest_reversal "
    "brier gap transfers sample_rows"
)
KL = ["kl_strict", "kl_bands"]
NO_LOCAL = {"try_slack": [], "try_penalty": []}


def write(folder, rows, strata=1, make=samples.softmax):
    p, _, y, w = labelled(rows, make)
    frame = samples.frame(p).assign(y=np.array(samples.CLASSES)[y], w=w, s=np.arange(rows) % strata)
    frame.to_parquet(folder / "t.parquet")
    samples.write_targets(folder / "targets.csv", HARD)
    by_stratum = {
        s: dict(zip(samples.CLASSES, np.roll(HARD, s), strict=True)) for s in range(strata)
    }
    return frame, y, by_stratum


def test_each_row_is_the_result_of_its_setting(cli, tmp_path):
    frame, y, _ = write(tmp_path, 80, make=samples.votes)
    outcome = cli(
        "tradeoff t.parquet --targets targets.csv --weight w --label y --ties equal --gap 1e-7 "
        "--tol 1e-9 --try-bands 4 --try-slack 0.02 --try-penalty 0.3 --output rows.csv"
    )
    rows = pd.read_csv("rows.csv")
    assert rows.order.tolist() == ["strict", "bands", "slack", "penalty", "rake", *KL]
    assert list(rows) == [*RELEASED.split(), "nll", "zeroed", "recommendation"]
    solved = {"distance": "euclidean", "ties": "equal", "gap": 1e-7}
    settings = [solved | more for more in ({}, {"bands": 4}, {"slack": 0.02}, {"penalty": 0.3})]
    p = frame.filter(like="p_").to_numpy()
    for row, setting in zip(rows[:5].itertuples(), [*settings, {"method": "rake"}], strict=True):
        result = distcal.calibrate(p, HARD, frame.w.to_numpy(), **setting)
        expected = measure(result.q, y, frame.w, reference=p)
        assert row.status == result.status == "converged"
        assert row.spread_kept == pytest.approx(result.spread_kept)
        for name in "distance", "pairs_kept", "top_overlap", "brier":
            assert getattr(row, name) == pytest.approx(getattr(expected, name), abs=1e-3), name
        falls = (result.q[:, None] - result.q)[p[:, None] < p]
        assert row.largest_reversal == pytest.approx(max(falls.max(), 0), abs=1e-3)
        assert f"{row.spread_kept:.1%}" in outcome.out
    assert rows.pairs_kept[0] == 1 > rows.pairs_kept[4]
    assert rows.transfers.all()
    assert rows.sample_rows.isna().all()


def test_the_usual_settings_differ_from_each_other_and_from_strict_order(tmp_path):
    write(tmp_path, 600)
    strict, *relaxed, _ = tradeoff(tmp_path / "t.parquet", tmp_path / "targets.csv").choices
    assert strict.brier is None
    for order in "bands", "slack", "penalty":
        spreads = [strict.spread_kept, *(c.spread_kept for c in relaxed if c.order == order)]
        assert len(spreads) == 4
        assert np.diff(spreads).min() > 0.001, order
        assert spreads[-1] > strict.spread_kept + 0.2, order


def test_strata_keep_their_own_totals_and_order(tmp_path):
    frame, _, totals = write(tmp_path, 150, strata=3)
    found = tradeoff(tmp_path / "t.parquet", totals, by="s", weight="w", try_bands=[], **NO_LOCAL)
    result = distcal.calibrate(frame, totals, "w", by="s", order="strict", gap=0.01, tol=1e-4)
    assert found.choices[0].spread_kept == pytest.approx(result.spread_kept)
    assert (found.choices[0].pairs_kept, found.choices[0].largest_reversal) == (1, 0)
    raked = distcal.calibrate(frame, totals, "w", by="s", method="rake", tol=1e-4).q.to_numpy()
    p, s = frame.filter(like="p_").to_numpy(), frame[["s"]].to_numpy()
    falls = (raked[:, None] - raked)[(p[:, None] < p) & (s[:, None] == s)]
    assert found.choices[1].largest_reversal == pytest.approx(falls.max())


def test_a_sample_says_so_and_comes_near_the_whole_table(tmp_path):
    write(tmp_path, 6_000)
    given = (tmp_path / "t.parquet", tmp_path / "targets.csv")
    tried = {"weight": "w", "try_bands": [5], "try_penalty": [], "gap": 0.05}
    whole = tradeoff(*given, **tried, try_slack=[])
    sampled = tradeoff(*given, **tried, try_slack=[0.1], sample_rows=1_500)
    assert whole.sample_rows is None
    assert 1_200 < sampled.sample_rows < 1_700
    assert f"a sample of {sampled.sample_rows:,} rows" in sampled.warnings[0]
    assert [c.order for c in sampled.choices if not c.transfers] == ["slack"]
    for a, b in zip(whole.choices, [c for c in sampled.choices if c.transfers], strict=True):
        assert (b.spread_kept, b.pairs_kept) == pytest.approx(
            (a.spread_kept, a.pairs_kept), abs=0.04
        )


def miniature(path, totals, **options):
    request = TotalsRequest.with_targets(
        path, TotalsArguments(totals), {"by": "s", "weight": "w"} | options
    )
    with request.matched(ignore) as job:
        return Subsample.of(job, None, 1_000, 0)


def test_small_strata_are_sampled_whole_whatever_the_partitioning(tmp_path, client):
    frame, _, totals = write(tmp_path, 6_000, strata=60)
    small = miniature(tmp_path / "t.parquet", totals)
    assert np.bincount(small.rows.strata).tolist() == [100] * 10
    assert small.rows.weight.sum() == pytest.approx(frame.w.sum(), rel=0.5)
    assert np.sort(small.shares) == pytest.approx(np.tile(HARD, (10, 1)))
    cut = miniature(tmp_path / "t.parquet", totals, client=client, partition_rows=700)
    assert np.array_equal(cut.given, small.given)


def test_totals_that_the_table_meets_are_moved_to_those_that_its_sample_meets(tmp_path):
    frame, _, _ = write(tmp_path, 6_000)
    own = np.average(frame.filter(like="p_"), axis=0, weights=frame.w)
    small = miniature(tmp_path / "t.parquet", {0: dict(zip(samples.CLASSES, own, strict=True))})
    assert small.shift < 1e-12 < np.abs(small.shares - own).max()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--try-bands 0", "--bands must be"),
        ("--try-bands 2.5", "not a valid integer"),
        ("--try-slack -1", "--slack must be"),
        ("--label z", "no column 'z' for --label"),
        ("--output targets.csv --overwrite", "would change"),
        ("--output rows.xlsx", "ends in .csv"),
    ],
)
def test_bad_settings_are_refused_before_any_solve(table, cli, flags, message):
    outcome = cli(f"tradeoff in.csv --targets targets.csv {flags}")
    assert outcome.status == 2
    assert message in outcome.err
    assert "trying" not in outcome.err


def test_one_very_heavy_row_does_not_empty_the_sample(tmp_path):
    samples.frame(samples.votes(400)).assign(w=[1e7] + [1] * 399).to_parquet(tmp_path / "t.parquet")
    totals = dict(zip("abcd", samples.SHARES, strict=True))
    tried = {"try_bands": [], "try_slack": [], "try_penalty": [1], "max_iter": 40}
    found = tradeoff(tmp_path / "t.parquet", totals, weight="w", sample_rows=100, **tried)
    assert 50 <= found.sample_rows <= 200
    assert any("file order" in note for note in found.warnings)


def shifted_labels(rows, shares):
    """Scores that were right before the classes' shares moved, and the labels since."""
    p = samples.softmax(rows, len(shares), scale=2)
    truth = distcal.calibrate(p, shares, method="rake").q
    y = (np.random.default_rng(1).random((rows, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    return p, y


@pytest.mark.parametrize("label", ["--label y", ""])
@pytest.mark.parametrize(
    ("shares", "expected"),
    [([0.18, 0.22, 0.27, 0.33], "--distance kl --bands"), (HARD, "--method rake")],
)
def test_the_recommended_flags_give_what_their_line_showed(cli, label, shares, expected):
    p, y = shifted_labels(600, shares)
    samples.frame(p).assign(y=np.array(samples.CLASSES)[y]).to_parquet("t.parquet")
    samples.write_targets(Path("targets.csv"), np.array(shares))
    job, few = "t.parquet --targets targets.csv", "--try-slack none --try-penalty none"
    out = cli(f"tradeoff {job} {label} {few} --output rows.csv --report page.html").out
    flags = out.split("\n\nUse ")[1].split(".\n")[0]
    assert flags.startswith(expected)
    (line,) = pd.read_csv("rows.csv").dropna(subset="recommendation").itertuples()
    assert line.recommendation.startswith(f"Use {flags}. ")
    assert f"Use {flags}." in Path("page.html").read_text("utf-8")
    assert cli(f"run {job} --output out.parquet {flags}").status == 0
    assert cli(f"verify out.parquet --targets targets.csv {flags}").status == 0
    found = measure(pd.read_parquet("out.parquet").filter(like="q_"), y, reference=p)
    assert found.spread_kept == pytest.approx(line.spread_kept, abs=0.01)
    assert not label or found.nll == pytest.approx(line.nll, abs=0.005)
    assert found.nll < 1.02 * measure(distcal.calibrate(p, shares, method="rake").q, y).nll


@pytest.mark.parametrize("label", ["y", None])
@pytest.mark.parametrize("score", ["a", None])
def test_two_classes_are_led_to_the_logit_shift(tmp_path, score, label):
    p, y = shifted_labels(500, [0.1, 0.9])
    labels = np.array(["yes", "no"] if score else ["a", "b"])[y]
    pd.DataFrame({"p_a": p[:, 0], "p_b": p[:, 1], "y": labels}).to_parquet(tmp_path / "t.parquet")
    job = tmp_path / "t.parquet", 0.1 if score else {"a": 0.1, "b": 0.9}
    found = tradeoff(*job, score=score, label=label, try_bands=[5], **NO_LOCAL)
    strict, _, raked, kl = found.choices
    assert strict.flags == "--distance euclidean " * bool(score) + "--order strict"
    assert strict.spread_kept < kl.spread_kept == pytest.approx(raked.spread_kept, abs=1e-3)
    assert "logit shift" in found.recommendation.reason
    summary = distcal.run(*job, tmp_path / "out", score=score, **found.recommendation.options)
    assert summary.solver == "logit_shift"


def test_strict_order_is_recommended_where_it_loses_nothing(tmp_path):
    samples.frame(p := samples.softmax(200, scale=0.3)).to_parquet(tmp_path / "t.parquet")
    totals = dict(zip("abcd", p.mean(axis=0) + np.array([0.002, -0.002, 0, 0]), strict=True))
    best = tradeoff(tmp_path / "t.parquet", totals, try_bands=[], **NO_LOCAL).recommendation
    assert (best.flags, best.options) == ("--order strict", {"order": "strict"})


def test_kl_stops_early_says_so_and_is_then_not_recommended(tmp_path, monkeypatch):
    write(tmp_path, 300)
    monkeypatch.setattr("distcal.api.tradeoff._KL_SWEEPS", (2, 2))
    found = tradeoff(tmp_path / "t.parquet", tmp_path / "targets.csv", try_bands=[], **NO_LOCAL)
    assert [c.status for c in found.choices] == ["converged", "converged", "iteration_limit"]
    assert "KL was stopped at 2 sweeps" in found.warnings[-1]
    assert found.recommendation.flags == "--method rake"
