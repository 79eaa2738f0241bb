"""The default: each stratum keeps the strongest order that does no harm."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from benchmarks import no_harm
from distcal import InputError, Options
from distcal.execution import ladder, placement
from distcal.tables.output import write
from tests import margins, oracles, samples

JOB = "--targets by.csv --by g"
RESULTS = ["q_a", "q_b", "q_c"]
LITERALLY = {"strict": {"order": "strict"}, "bands": {"bands": 10}, "none": {"method": "rake"}}
PROMISES = {"x": "strict", "y": "bands", "z": "none"}


def mixed_table():
    """In x little moves. In y a class has no total, and in z one row is sure of such a class."""
    odd = samples.softmax(200, 3, 1, scale=2) * [1e-3, 1, 30]
    odd[0] = [0.6, 0.2, 0.2]
    p = np.vstack([samples.softmax(600, 3, scale=1), odd / odd.sum(axis=1, keepdims=True)])
    table = samples.frame(p).assign(g=np.repeat([*"xyz"], [400, 200, 200]))
    totals = {"x": [0.34, 0.33, 0.33], "y": [0.57, 0, 0.43], "z": [0, 0.185, 0.815]}
    return table.sample(frac=1, random_state=0, ignore_index=True), pd.DataFrame(
        totals, [*"abc"]
    ).T.rename_axis("g")


@pytest.fixture
def mixed(cli):
    table, totals = mixed_table()
    table.to_parquet("in.parquet")
    totals.to_csv("by.csv")
    return table


@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
def test_each_stratum_gets_what_its_order_gives_when_asked_by_name():
    table, totals = mixed_table()
    found = distcal.calibrate(table, totals, by="g", gap=1e-3)
    assert {s["stratum"]["g"]: s["order_promise"] for s in found.strata} == PROMISES
    assert found.order_shares == {"strict": 0.5, "bands": 0.25, "none": 0.25}
    assert (found.status, found.order_promise, found.distance) == ("converged", "none", "mixed")
    assert found.order_reasons == {
        "strict": {"spread": 0.25, "accuracy": 0.25},
        "bands": {"accuracy": 0.25},
    }
    for name, promise in PROMISES.items():
        own, gap = table.g == name, {} if promise == "none" else {"gap": 1e-3}
        named = distcal.calibrate(table, totals, by="g", **LITERALLY[promise], **gap)
        assert_allclose(found.q[own], named.q[own], atol=1e-8)


def test_the_closing_lines_and_the_report_give_each_promise_and_its_reason(cli, mixed):
    ran = cli(f"run in.parquet {JOB} --output out.parquet --report out.html")
    closing, page = " ".join(ran.out.split()), Path("out.html").read_text()
    assert "strict for 50.0% of the rows: 0 values out of order" in closing
    assert "bands for 25.0% of the rows: 0 values out of order between bands" in closing
    assert "not promised for 25.0% of the rows" in closing
    for text in closing, page:
        assert "between bands was expected to be less accurate than the scores for 25.0%" in text
    assert "50.0% of the rows kept strict order" in page
    assert "25.0% of the rows kept the order between 10 bands" in page
    assert "25.0% of the rows kept no promised order" in page


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out", "out --partition-by g"])
def test_verify_needs_no_flag(cli, mixed, output):
    assert cli(f"run in.parquet {JOB} --output {output}").status == 0
    if "csv" not in output:
        next(Path().rglob("*summary.json")).unlink()
    verify = f"verify {output.split()[0]} {JOB}"
    assert (cli(verify).status, cli(f"{verify} --order strict").status) == (0, 1)


@pytest.mark.parametrize(("stratum", "status"), [("x", 1), ("y", 1), ("z", 0)])
def test_verify_holds_each_stratum_to_its_own_promise(cli, mixed, stratum, status):
    cli(f"run in.parquet {JOB} --output out.csv")
    written = pd.read_csv("out.csv", dtype=str)
    scores = mixed.p_c[mixed.g == stratum]
    ends = [scores.idxmin(), scores.idxmax()]
    written.loc[ends, RESULTS] = written.loc[ends[::-1], RESULTS].to_numpy()
    written.to_csv("out.csv", index=False)
    outcome = cli(f"verify out.csv {JOB}")
    assert (outcome.status, f"g='{stratum}'" in outcome.out) == (status, bool(status))


def test_with_no_record_verify_asks_for_strict_order(cli, mixed):
    cli(f"run in.parquet {JOB} --output out.csv --summary s.json")
    outcome = cli(f"verify out.csv {JOB}")
    assert (outcome.status, "--summary" in outcome.out) == (1, True)
    assert cli(f"verify out.csv {JOB} --summary s.json").status == 0


def test_a_long_record_stands_once_in_a_folder(cli, mixed, monkeypatch):
    monkeypatch.setattr(write, "_MOST_REPEATED_BYTES", 10)
    cli(f"run in.parquet {JOB} --output out")
    metadata = pq.read_schema("out/part-00000.parquet").metadata
    assert json.loads(metadata[b"distcal.order"]) == {"see": "summary"}
    assert cli(f"verify out {JOB}").status == 0
    Path("out/_summary.json").rename("s.json")
    assert "Put it back" in cli(f"verify out {JOB}").err


def test_workers_checkpoints_and_reuse_change_nothing(cli, mixed, scheduler):
    expected = distcal.calibrate(mixed, "by.csv", by="g").q
    job = f"run in.parquet {JOB} --checkpoint saved --scheduler {scheduler}"
    for output in "first.parquet", "resumed.parquet":
        assert cli(f"{job} --output {output}").status == 0
        assert_array_equal(pd.read_parquet(output)[RESULTS], expected)
    assert "resumed" in distcal.Summary.read("resumed.parquet.summary.json").warning_codes
    assert "Reused" in cli(f"{job} --output first.parquet --reuse --save-model late.json").out
    assert_allclose(distcal.predict(mixed, "late.json").q, expected, atol=1e-3)


def test_a_saved_map_has_each_stratum_s_own_form(tmp_path):
    table, totals = mixed_table()
    found = distcal.calibrate(table, totals, by="g", keep_model=True)
    assert found.saved_map["strata"].keys() >= {"bands", "raking"}
    found.model.write(path := tmp_path / "model.json")
    errors = (distcal.predict(table, path).q - found.q).abs().max(axis=1)
    assert errors[table.g != "x"].max() < 1e-9
    assert errors.max() < 1e-3


def test_with_margins_each_cell_keeps_its_own_promise(cli):
    table = margins.voters()
    job = margins.saved(Path(), table, "county", "age")
    assert cli(f"run in.parquet {job} --output out.parquet").status == 0
    summary, written = (
        distcal.Summary.read("out.parquet.summary.json"),
        pd.read_parquet("out.parquet"),
    )
    assert 0 < summary.order_shares["strict"] < 1
    for name in "county", "age":
        found, wanted = margins.sums(written, name, "q_"), margins.sums(table, name)
        assert_allclose(found.total, wanted.total, atol=1e-6)
    for cell in summary.strata:
        rows = written.merge(pd.DataFrame([cell["stratum"]]))
        falls = oracles.violations(rows[margins.P].to_numpy(), rows[RESULTS].to_numpy(), "free")
        assert (falls == 0) == (cell["order_promise"] == "strict")
    verify = f"verify out.parquet {job}"
    assert (cli(verify).status, cli(f"{verify} --order strict").status) == (0, 1)


def test_a_dry_run_lists_the_orders_that_it_would_fall_back_on(cli, mixed):
    job = f"run in.parquet {JOB} --output out --dry-run"
    default, strict = cli(job), cli(f"{job} --order strict")
    assert (default.status, strict.status, Path("out").exists()) == (0, 0, False)
    for step in "rake, to judge", "does harm, keep 10 bands under KL", "does harm, rake":
        assert (step in default.out, step in strict.out) == (True, False)


def test_a_stubborn_stratum_is_raked_and_withholds_nothing():
    table, totals = mixed_table()
    found = distcal.calibrate(table, totals * 0 + [0.2, 0.3, 0.5], by="g", max_iter=2, gap=1e-3)
    assert (found.status, found.order_shares["none"]) == ("converged", 1)
    assert found.order_reasons == {"strict": {"convergence": 1}, "bands": {"convergence": 1}}


def test_a_rare_event_keeps_its_odds():
    found = distcal.calibrate(p := samples.softmax(5000, 2), [0.15, 0.85])
    assert (found.solver, found.order_promise) == ("logit_shift", "strict")
    assert np.ptp(np.log(found.q[:, 0] / found.q[:, 1] / (p[:, 0] / p[:, 1]))) < 1e-9


def test_a_class_total_of_0_flattens_no_stratum():
    table = samples.frame(samples.softmax(1000, 3)).assign(g=np.arange(1000) % 10)
    totals = {g: {"a": 0.5, "b": 0.2 * (g > 7), "c": 0.5 - 0.2 * (g > 7)} for g in range(10)}
    found = distcal.calibrate(table, totals, by="g")
    assert found.converged
    raked = distcal.calibrate(table, totals, by="g", method="rake")
    own, widest = (result.q.groupby(table.g).var().sum(axis=1) for result in (found, raked))
    assert np.sqrt(own / widest).min() >= 0.1


def test_a_sample_spares_a_large_table_the_solve_that_would_harm_it(monkeypatch):
    p, solve, solved = samples.softmax(20_000, 3, scale=3), placement.solve, []

    def noted(scores, extent, shares, setting, *more):
        solved.append((setting.options.promise, extent.rows == len(p)))
        return solve(scores, extent, shares, setting, *more)

    monkeypatch.setattr(placement, "solve", noted)
    found = distcal.calibrate(p, [0.2, 0.35, 0.45])
    assert ("strict", False) in solved
    assert ("strict", True) not in solved
    monkeypatch.setattr(ladder, "_SCREENED_VALUES", p.size)
    assert_array_equal(distcal.calibrate(p, [0.2, 0.35, 0.45]).q, found.q)


@pytest.mark.parametrize(
    ("given", "order", "distance"),
    [
        ({}, "auto", None),
        ({"score": "x", "gap": 0.1, "ties": "equal"}, "auto", None),
        ({"order": "strict"}, "strict", "euclidean"),
        ({"order": "strict", "score": "x"}, "strict", "kl"),
        ({"bands": 5}, None, "kl"),
        ({"bands": 5, "solver": "qp"}, None, "euclidean"),
        ({"solver": "admm"}, None, "euclidean"),
        ({"on_flatten": "keep"}, None, "euclidean"),
        ({"slack": 0.1}, None, "euclidean"),
    ],
)
def test_a_flag_that_says_how_to_solve_is_taken_literally(given, order, distance):
    options = Options(**given)
    assert (options.order, options.distance) == (order, distance)
    assert Options(**vars(options)) == options


@pytest.mark.parametrize(
    "given",
    [{"order": "auto", "distance": "kl"}, {"order": "strict", "bands": 5}],
)
def test_orders_that_conflict_are_refused(given):
    with pytest.raises(InputError, match="ask for different things"):
        Options(**given)


def test_a_flag_displaces_the_job_file_s_order(cli, mixed):
    for setting, flags, shares in [
        ("bands = 10", "--order auto", [0.5, 0.25, 0.25]),
        ('order = "auto"', "--method rake", [0, 0, 1]),
    ]:
        Path("job.toml").write_text(setting)
        cli(f"run in.parquet {JOB} --config job.toml --output out --overwrite {flags}")
        assert [*distcal.Summary.read("out/_summary.json").order_shares.values()] == shares


@pytest.mark.parametrize(
    ("name", "job", "is_strict"),
    [
        ("bisg_tracts", "by stratum", False),
        ("cifar10_vgg16", "cat thinned", False),
        ("gss_party", "dem thinned", False),
        ("gss_party", "whole", True),
        ("crash_injury", "whole", True),
    ],
)
def test_real_tables_come_to_no_harm(shared, name, job, is_strict):
    jobs = no_harm.jobs(no_harm.read(shared / "data" / f"{name}.parquet"))
    found, excess = no_harm.outcome(*next(own[1:] for own in jobs if own[0] == job))
    assert (found.status, found.order_promise == "strict") == ("converged", is_strict)
    assert max(excess) <= no_harm.ALLOWED
