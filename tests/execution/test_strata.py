from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from distcal.execution import strata
from distcal.execution.grouping import ShuffledGrouping
from distcal.execution.sizing import Limits
from tests import oracles, samples
from tests.samples import CLASSES, TIES, chunked, joined

RUN = "run in.parquet --targets by.csv --by state --output out"


def targets_for(strata):
    return {s: dict(zip(CLASSES, samples.shares(4, k), strict=True)) for k, s in enumerate(strata)}


def as_table(totals):
    lines = [(s, c, total) for s, shares in totals.items() for c, total in shares.items()]
    return pd.DataFrame(lines, columns=["state", "class", "total"])


@pytest.mark.parametrize("seed", range(10))
def test_grouping_orders_rows_by_stratum_and_sends_them_back(seed):
    rng = np.random.default_rng(seed)
    strata = rng.choice(30, 900, p=rng.dirichlet(np.full(30, 0.2))).astype(np.uint32)
    edges, rows = (
        np.sort(rng.choice(np.arange(1, 900), 5, replace=False)),
        np.arange(900.0)[:, None],
    )
    grouping = ShuffledGrouping(chunked(strata, edges), np.bincount(strata), Limits(40, 60, 0))
    binned = grouping.gather(chunked(rows, edges))
    assert_array_equal(joined(binned)[:, 0], np.argsort(strata, kind="stable"))
    assert binned.collect(np.size) == [sum(b.sizes) for b in grouping.bins]
    assert max(binned.collect(np.size)) <= 60
    assert_array_equal(joined(grouping.scatter(binned)), rows)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("partition_rows", [None, 70])
def test_each_stratum_is_solved_as_if_alone(ties, partition_rows):
    p, w = samples.votes(150, trees=64), samples.weights(150)
    state = np.random.default_rng(0).permutation(["x"] * 60 + ["y"] * 50 + ["z"] * 39 + ["one"])
    totals = targets_for(["x", "y", "z", "one"])
    table = samples.frame(p).assign(state=state)
    options = {"ties": ties, "min_spread": 0}
    result = distcal.calibrate(
        table, totals, w, by="state", partition_rows=partition_rows, order="strict", **options
    )
    assert (result.status, result.gap_goal) == ("converged", 1e-8)
    assert [entry["rows"] for entry in result.strata] == [1, 60, 50, 39]
    before = after = 0
    for name, shares in totals.items():
        rows, shares = state == name, list(shares.values())
        q = result.q.to_numpy()[rows]
        oracles.assert_guarantees(p[rows], q, shares, w[rows], ties)
        assert_allclose(q, oracles.optimum(p[rows], shares, w[rows], ties)[0], atol=1e-5)
        before += w[rows] @ ((p[rows] - np.average(p[rows], 0, w[rows])) ** 2).sum(axis=1)
        after += w[rows] @ ((q - shares) ** 2).sum(axis=1)
    assert result.spread_kept == pytest.approx((after / before) ** 0.5)


def test_a_huge_stratum_goes_across_partitions_beside_small_ones():
    p, state = samples.softmax(400), np.where(np.arange(400) % 10, "big", "small")
    table, totals = samples.frame(p).assign(state=state), targets_for(["big", "small"])
    result = distcal.calibrate(
        table, totals, by="state", partition_rows=150, gap=1e-2, order="strict"
    )
    assert result.converged
    assert [entry["partitions"] for entry in result.strata] == [3, 1]
    for name, shares in totals.items():
        oracles.assert_guarantees(
            p[state == name], result.q.to_numpy()[state == name], [*shares.values()]
        )


def test_two_columns_make_cells_and_typed_values_match_their_text():
    p = samples.softmax(80)
    table = samples.frame(p).assign(year=np.tile([2020.0, 2024.0], 40), urban=np.arange(80) < 30)
    totals = targets_for(
        [(year, urban) for year in ("2020", "2024.0") for urban in (True, "false")]
    )
    result = distcal.calibrate(table, totals, by=["year", "urban"], order="strict")
    assert len(result.strata) == 4
    rows = (table.year == 2024) & ~table.urban
    oracles.assert_guarantees(
        p[rows], result.q[rows].to_numpy(), [*totals["2024.0", "false"].values()]
    )


def test_a_stratum_with_no_rows_or_no_weight_and_no_totals():
    p, state = samples.softmax(40), ["x"] * 30 + ["weightless"] * 10
    nothing = dict.fromkeys(CLASSES, 0)
    totals = targets_for(["x"]) | {"empty": nothing, "weightless": nothing}
    table = samples.frame(p).assign(state=pd.Categorical(state))
    result = distcal.calibrate(table, totals, np.arange(40) < 30, by="state")
    assert result.converged
    assert_allclose(result.q[30:], p[30:], atol=1e-12)
    assert sum(result.totals_after.values()) == pytest.approx(30)


@pytest.fixture
def states(table):
    table = table.assign(state=["Iowa", "Ohio", "Utah"] * 20)
    table.to_parquet("in.parquet")
    as_table(targets_for(["Iowa", "Ohio", "Utah"])).to_csv("by.csv", index=False)
    return table


def test_from_file_to_file_on_a_cluster(cli, states, scheduler):
    cluster = f"--partition-rows 25 --scheduler {scheduler}"
    outcome = cli(f"{RUN} --weight w {cluster}")
    assert (outcome.status, "3 strata" in outcome.out) == (0, True)
    assert_array_equal(pd.read_parquet("out")["id"], states["id"])
    verify = "verify out --targets by.csv --by state --weight w"
    assert cli(f"{verify} {cluster}").status == 0
    as_table(targets_for(["Iowa", "Utah", "Ohio"])).to_csv("by.csv", index=False)
    outcome = cli(verify)
    assert outcome.status == 1
    assert "state='Ohio'" in outcome.out
    assert "state='Iowa'" not in outcome.out


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda t: t[t.state != "Ohio"], ["20 rows in strata with no totals", "state='Ohio'"]),
        (lambda t: t.replace("Ohio", "OH"), ["state='Ohio'", "no rows", "state='OH'"]),
        (lambda t: t.drop(index=5), ["no total for class 'b' in stratum state='Ohio'"]),
        (
            lambda t: t.assign(total=t.total * np.where(t.state == "Utah", 50, 1)),
            ["'Utah'", "20 rows"],
        ),
        (lambda t: t.assign(total=t.total * (t.state != "Utah")), ["totals of 0", "'Utah'"]),
        (lambda t: t.drop(columns="state"), ["state,class,total"]),
    ],
)
def test_targets_that_do_not_fit_are_named_before_solving(cli, states, change, expected):
    change(pd.read_csv("by.csv")).to_csv("by.csv", index=False)
    outcome = cli(RUN)
    assert outcome.status == 2
    assert all(words in outcome.err for words in expected)
    assert "solving" not in outcome.err


def test_a_missing_stratum_value_and_a_forgotten_flag(cli, states):
    assert "--by" in cli(RUN.replace("--by state", "")).err
    states.assign(state=states["state"].where(states.index != 7)).to_parquet("in.parquet")
    assert "1 rows in strata with no totals in by.csv: state=''" in cli(RUN).err


def test_a_flattened_stratum_is_named(cli, table):
    state = ["Iowa"] * 1500 + ["Ohio"] * 600
    samples.frame(samples.softmax(2100, 3)).assign(state=state).to_parquet("in.parquet")
    totals = {"Iowa": {"a": 0.3, "b": 0.3, "c": 0.4}, "Ohio": {"a": 0.5, "b": 0, "c": 0.5}}
    as_table(totals).to_csv("by.csv", index=False)
    assert cli(f"{RUN} --order strict").status == 0
    summary = distcal.Summary.read("out/_summary.json")
    assert [entry["status"] for entry in summary.strata] == ["converged", "flattened"]
    assert "state='Ohio'" in summary.warnings[0]
    assert "class 'b'" in summary.warnings[0]


def test_one_unconverged_stratum_stops_the_job(cli, states):
    totals = targets_for(["Iowa", "Ohio", "Utah"])
    for name in "Iowa", "Utah":
        totals[name] = dict(
            zip(CLASSES, states[states.state == name].filter(like="p_").mean(), strict=True)
        )
    as_table(totals).to_csv("by.csv", index=False)
    assert cli(f"{RUN} --solver admm --max-iter 1 --gap 1e-6").status == 3
    assert not Path("out").exists()
    (warning,) = distcal.Summary.read("out.summary.json").warnings
    assert "state='Ohio'" in warning
    assert "Iowa" not in warning


def test_typed_strata_still_match_once_written_as_csv(cli, table):
    table.assign(state=[True, False] * 30).to_parquet("in.parquet")
    as_table(targets_for([True, False])).to_csv("by.csv", index=False)
    assert cli(f"{RUN}.csv").status == 0
    assert cli("verify out.csv --targets by.csv --by state").status == 0


def test_missing_values_are_a_stratum_in_totals_too():
    table = samples.frame(samples.softmax(20)).assign(state=["x", None] * 10)
    assert distcal.calibrate(table, as_table(targets_for(["x", None])), by="state").converged


@pytest.mark.parametrize(
    ("state", "message"), [(["x", "y"], "'y' they sum to 3, for weights"), ([b"x", b"y"], "binary")]
)
def test_counts_for_no_weight_and_strata_that_are_not_text_are_refused(state, message):
    table = samples.frame(samples.softmax(20)).assign(state=state * 10)
    totals = targets_for(["x"]) | {"y": dict(zip(CLASSES, [1, 1, 1, 0], strict=True))}
    with pytest.raises(distcal.InputError, match=message):
        distcal.calibrate(table, totals, [1, 0] * 10, by="state")


def test_progress_counts_strata_and_rows_with_the_time_left(monkeypatch):
    monkeypatch.setattr(strata, "_SECONDS_BETWEEN_REPORTS", 0)
    table, seen = samples.frame(samples.softmax(200)).assign(state=np.arange(200) % 10), []
    distcal.calibrate(
        table, targets_for(range(10)), by="state", partition_rows=20, progress=seen.append
    )
    steps = [step for step in seen if step.stage == "solving strata"]
    assert sorted({step.done for step in steps}) == [(k, 10) for k in range(11)]
    assert all(step.rows_done == (20 * step.done[0], 200) for step in steps)
    assert all(step.seconds_left > 0 for step in steps if 0 < step.done[0] < 10)
    assert steps[-1].seconds_left == 0
