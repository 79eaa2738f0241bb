"""`weights` from file to file and on frames, with the plumbing that it shares with `run`."""

import doctest
import json
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from distcal.execution.cluster import Cluster
from distcal.execution.runner import InlineRunner
from distcal.job.record import FORMAT_VERSION
from distcal.tables.formats.parquet_source import ParquetPiece
from distcal.weighting.solving import Calibration
from tests import surveys
from tests.tools import TESTS

SAMPLE = surveys.survey(replicates=2)
MARGINS = surveys.margins_of(SAMPLE, numeric=["income"])
JOB = "weights in.csv --margins margins.csv --weight w"
RESULT = "calibrated_weight"


@pytest.fixture
def expected(cli):
    SAMPLE.to_csv("in.csv", index=False)
    surveys.stacked(MARGINS).to_csv("margins.csv", index=False)
    return distcal.weights(SAMPLE, MARGINS, weight="w")[RESULT]


def test_the_command_adds_weights_and_says_what_they_cost(cli, expected):
    ran = cli(f"{JOB} --replicates rw_* --bounds 0.3,2.7 --method raking --output out.csv")
    assert ran.status == 0, ran.err
    out, summary = pd.read_csv("out.csv"), distcal.WeightsSummary.read("out.csv.summary.json")
    assert list(out) == [*SAMPLE, RESULT, "calibrated_rw_1", "calibrated_rw_2"]
    pd.testing.assert_frame_equal(out[list(SAMPLE)], SAMPLE)
    for column in list(out)[-3:]:
        surveys.assert_met(out, MARGINS, column)

    w, factors = out[RESULT], out[RESULT] / out["w"]
    assert summary.design_effect == pytest.approx(1 + w.var(ddof=0) / w.mean() ** 2)
    assert summary.effective_rows == pytest.approx(w.sum() ** 2 / (w**2).sum())
    assert summary.factor_range == pytest.approx([factors.min(), factors.max()])
    assert summary.weight_range == pytest.approx([w.min(), w.max()])
    edges, rows = summary.factor_histogram.values()
    assert rows == np.histogram(factors.clip(edges[0], edges[-1]), edges)[0].tolist()
    at_bounds = {"low": (factors <= 0.307).sum(), "high": (factors >= 2.683).sum()}
    assert summary.rows_at_bounds == at_bounds
    assert sum(at_bounds.values()) > 0
    first, men = summary.drivers[0], out[out["sex"] == "m"]
    assert first["level"].items() <= out.loc[w.idxmax()].to_dict().items()
    (level,) = (own for own in summary.levels if own["level"] == {"sex": "m"})
    found = [level[name] for name in ("rows", "before", "after", "largest_weight")]
    assert found == pytest.approx([len(men), men["w"].sum(), men[RESULT].sum(), men[RESULT].max()])
    for words in (
        "sex=m",
        "total of income",
        f"{summary.design_effect:.3f}",
        "at a bound",
        "driven by",
    ):
        assert words in ran.out


SAVERS = {
    "in.parquet": lambda path: SAMPLE.to_parquet(path),
    "in.xlsx": lambda path: SAMPLE.to_excel(path, index=False),
    "in.dta": lambda path: SAMPLE.astype({"age": "category"}).to_stata(path, write_index=False),
    "in.sav": lambda path: pyreadstat.write_sav(SAMPLE, path),
    "in.txt": lambda path: SAMPLE.to_csv(path, sep=";", decimal=",", index=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_weights(expected, name):
    SAVERS[name](name)
    assert distcal.weights(name, "margins.csv", "out.parquet", weight="w").converged
    assert_allclose(pd.read_parquet("out.parquet")[RESULT], expected, 1e-9)


def test_a_cluster_gives_the_bits_of_one_process(expected, client, monkeypatch):
    job = {"weight": "w", "replicates": "rw_*", "partition_rows": 60}
    there = distcal.weights("in.csv", MARGINS, "there", client=client, **job)
    monkeypatch.setattr(Cluster, "runner", lambda *_: nullcontext(InlineRunner()))
    here = distcal.weights("in.csv", MARGINS, "here", **job)
    assert (here.engine, there.engine, there.partitions) == ("local", "dask", 4)
    pd.testing.assert_frame_equal(*map(pd.read_parquet, ["here", "there"]), check_exact=True)
    assert_allclose(pd.read_parquet("there")[RESULT], expected, 1e-9)
    whole = distcal.weights(SAMPLE, MARGINS, weight="w", replicates="rw_*")
    assert whole.attrs["distcal"]["input_fingerprint"] == there.input_fingerprint
    lazy = distcal.weights(dd.from_pandas(SAMPLE, 3), MARGINS, weight="w", client=client)
    assert_allclose(lazy.compute(scheduler=client)[RESULT], expected, 1e-9)


@pytest.mark.parametrize("kind", [pa.table, pl.from_pandas])
def test_a_table_comes_back_as_its_own_kind(expected, kind):
    found = distcal.weights(
        kind(SAMPLE), kind(surveys.stacked(MARGINS).astype({"level": str})), weight="w"
    )
    assert type(found) is type(kind(SAMPLE))
    assert_array_equal(found[RESULT], expected)


def test_a_frame_keeps_its_index_and_may_have_a_summary_and_a_report(expected):
    given = SAMPLE.set_axis(SAMPLE.index[::-1])
    found = distcal.weights(given, MARGINS, weight="w", summary="s.json", report="r.html")
    assert found.index.equals(given.index)
    assert RESULT not in given
    assert not given.attrs
    assert_array_equal(found[RESULT], expected)
    assert (
        distcal.WeightsSummary.read("s.json").design_effect
        == found.attrs["distcal"]["design_effect"]
    )
    assert "The weights meet every margin" in Path("r.html").read_text("utf-8")
    found.to_parquet("kept.parquet")  # which stores the attributes as JSON


def test_the_docstring_s_example():
    assert doctest.testmod(import_module("distcal.api.weights")) == (0, 2)


def test_categories_take_two_passes_however_many_replicates(expected, in_process, monkeypatch):
    SAMPLE.to_parquet("in.parquet")
    reads, read = [], ParquetPiece.read
    monkeypatch.setattr(
        ParquetPiece, "read", lambda own, names: reads.extend(names) or read(own, names)
    )
    job = {"weight": "w", "replicates": "rw_*", "partition_rows": 100}
    distcal.weights("in.parquet", surveys.margins_of(SAMPLE), "out", **job)
    assert max(map(reads.count, SAMPLE)) == 2 * 2
    reads.clear()
    passes = distcal.weights("in.parquet", MARGINS, "more", **job).numeric_passes
    assert reads.count("rw_2") == 2 * (2 + passes) < 20


def test_an_output_is_reused_only_by_the_same_job(cli, expected):
    job = f"{JOB} --output out --reuse"
    assert cli(job).status == 0
    assert "Reused out" in cli(f"{job} --report r.html").out
    assert "The weights meet" in Path("r.html").read_text("utf-8")
    assert "Reused out" in cli(f"{job} --report r.html").out
    for change in "--method linear", "--bounds 0.1,9", "--replicates rw_1", "--partition-by sex":
        assert "Add --overwrite" in cli(f"{job} {change}").err
    surveys.stacked(MARGINS | {"income": MARGINS["income"] + 1}).to_csv("margins.csv", index=False)
    assert "Add --overwrite" in cli(job).err
    ran = cli(f"{job} --overwrite --partition-by sex --summary -")
    assert json.loads(ran.out)["output_parts"][0].startswith("sex=f/")


def test_negative_weights_are_written_only_if_asked_for(cli, expected):
    surveys.stacked(MARGINS | {"income": 1.6 * MARGINS["income"]}).to_csv(
        "margins.csv", index=False
    )
    job = f"{JOB} --output out.csv --overwrite"
    assert cli(job).status == 0
    earlier = Path("out.csv").read_bytes()
    ran = cli(f"{job} --method linear")
    assert ran.status == 4
    assert "gives negative weights" in ran.out
    assert Path("out.csv").read_bytes() == earlier
    assert cli(f"{job} --method linear --keep-unconverged").status == 4
    summary = distcal.WeightsSummary.read("out.csv.summary.json")
    assert summary.negative_weights == (pd.read_csv("out.csv")[RESULT] < 0).sum() > 0
    with pytest.warns(distcal.CalibrationWarning, match="negative_weights") as caught:
        distcal.weights(SAMPLE, "margins.csv", weight="w", method="linear")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("column", [0, 2])
def test_the_status_is_measured_on_what_is_written(cli, expected, monkeypatch, column):
    def spoilt(solved, rows):
        (found := exact(solved, rows))[column, 2] *= 1.00001
        return found

    exact = Calibration.weights
    monkeypatch.setattr(Calibration, "weights", spoilt)
    ran = cli(f"{JOB} --replicates rw_* --output out.csv")
    assert ran.status == 3
    assert f"In {'calibrated_rw_2' if column else RESULT}," in ran.out
    assert not Path("out.csv").exists()


def test_a_job_file_keeps_run_s_settings_from_weights(cli, expected):
    Path("job.toml").write_text(
        'input = "in.csv"\nweight = "w"\noutput = "q"\nmethod = "rake"\noutput_prefix = "q_"\n'
        'margins = "classes.csv"\nmargin = ["sex=classes.csv"]\n'
        '[weights]\nmargins = "margins.csv"\nbounds = [0.2, 5]\nreplicates = "rw_*"\n'
    )
    assert "under [weights]" in cli("weights --config job.toml").err
    assert cli("weights --config job.toml --output out.csv").status == 0
    again = distcal.weights(**distcal.read_job("job.toml", "weights", output="again.csv"))
    assert (again.method, again.replicates) == ("logit", ["rw_1", "rw_2"])
    assert Path("again.csv").read_bytes() == Path("out.csv").read_bytes()
    assert RESULT in pd.read_csv("out.csv")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output in.csv --overwrite", "would change the input"),
        ("--output margins.csv --overwrite", "would change the input"),
        ("--output out --report out/r.html", "lies in the output"),
        ("--output out --scratch out/s", "lies in the input or the output"),
        ("--output out --method logit", "needs --bounds"),
        *(
            (f"--output out --bounds {bounds}", "LOW < HIGH")
            for bounds in ("2,1", "1", "-1,2", "0,inf")
        ),
        ("--output out --replicates rep*", "matches no column"),
        ("--output out --by state", "no column 'state' for --by"),
        ("--output out --by region", "header region,variable,level,total"),
    ],
)
def test_a_wrong_request_changes_nothing(cli, expected, tmp_path, flags, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ran = cli(f"{JOB} {flags}")
    assert (ran.status, cause in ran.err) == (2, True), ran.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_weighting_twice_needs_another_prefix(expected):
    once = SAMPLE.assign(**{RESULT: expected})
    with pytest.raises(distcal.InputError, match="--output-prefix"):
        distcal.weights(once, MARGINS, weight=RESULT)
    twice = distcal.weights(once, MARGINS, weight=RESULT, output_prefix="again_")
    assert_allclose(twice["again_weight"], expected, 1e-9)


@pytest.mark.parametrize("path", sorted((TESTS / "formats").glob("*/weights_summary.json")))
def test_a_stored_summary_opens_whole(path):
    stored = json.loads(path.read_text("utf-8"))
    assert stored.items() <= distcal.WeightsSummary.read(path).to_dict().items()


def test_the_current_format_has_a_sample():
    samples = (TESTS / "formats").glob("*/weights_summary.json")
    assert FORMAT_VERSION in [distcal.WeightsSummary.read(path).format_version for path in samples]


@pytest.mark.parametrize(
    ("columns", "targets", "status"),
    [
        ([], "class,total\nf,120\nm,80\n", 2),
        ([], "sex,total\nf,120\nm,80\n", 2),
        ([], "variable,level,total\nsex,f,120\nsex,m,80\n", 2),
        (["sex"], "class,total\nf,120\nm,80\n", 0),
        (["sex", "region"], "class,total\nf,60\nm,40\nnorth,30\nsouth,30\nwest,40\n", 2),
    ],
)
def test_run_points_to_weights(cli, columns, targets, status):
    pd.get_dummies(SAMPLE, "p", columns=columns, dtype=int).to_csv("in.csv", index=False)
    Path("targets.csv").write_text(targets)
    ran = cli("run in.csv --targets targets.csv --output out.csv")
    assert ran.status == status
    assert "`distcal weights`" in " ".join((ran.out + ran.err).split())


def test_run_says_nothing_of_weights_for_probabilities(cli, table):
    assert "distcal weights" not in cli("run in.csv --targets targets.csv --output out.csv").out


def test_levels_in_parquet_keep_their_types_wherever_they_are_stored(expected):
    types = {"age": pa.large_string(), "sex": pa.string(), "region": pa.string()}
    table = pa.table({name: pa.array(own, types.get(name)) for name, own in SAMPLE.items()})
    pq.write_to_dataset(table, "in", ["region"], row_group_size=30)
    distcal.weights("in", MARGINS, "out.parquet", weight="w")
    out = pq.read_table("out.parquet")
    assert {name: out.schema.field(name).type for name in types} == types
    assert_allclose(out[RESULT], expected[SAMPLE.sort_values("region", kind="stable").index], 1e-9)
