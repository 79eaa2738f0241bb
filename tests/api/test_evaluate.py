"""`evaluate`, from files: it gives what the whole arrays give, however they are cut up."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from distcal import InputError
from distcal.api.evaluate import Evaluation, evaluate
from distcal.metrics import groups, measure
from tests import samples
from tests.metrics.test_measures import flat, labelled
from tests.tools import TESTS

FORMATS = TESTS / "formats" / "1"
ROWS = 1_500


def columns(prefix, values):
    return {prefix + name: column for name, column in zip(samples.CLASSES, values.T, strict=True)}


@pytest.fixture
def frame(cli, tmp_path):
    """Saved as t.parquet, beside targets.csv."""
    p, q, y, w = labelled(ROWS)
    index = np.arange(ROWS)
    frame = pd.DataFrame(columns("p_", p) | columns("q_", q)).assign(
        y=np.where(index % 10, np.array(samples.CLASSES)[y], None),
        w=w,
        region=np.array(["north", "south", None])[index // 500],
        age=index % 7,
    )
    frame.to_parquet("t.parquet", row_group_size=400)
    samples.write_targets(tmp_path / "targets.csv")
    return frame


def arrays(frame):
    p, q = (frame.filter(regex=f"^{prefix}").to_numpy() for prefix in ("p_", "q_"))
    return p, q, pd.Categorical(frame.y, samples.CLASSES).codes, frame.w.to_numpy()


FULL = {"label": "y", "weight": "w", "targets": "targets.csv", "group": ["age", ["region", "age"]]}


@pytest.mark.parametrize("partition_rows", [None, 333, 97])
def test_any_partitioning_of_a_file_gives_the_whole_arrays_measures(frame, client, partition_rows):
    where = {"client": client, "partition_rows": partition_rows} if partition_rows else {}
    found = evaluate(Path("t.parquet").resolve(), **FULL, **where)
    p, q, y, w = arrays(frame)
    given = {"totals": samples.SHARES, "groups": [frame.age, frame.age + frame.index // 500 * 7]}
    assert flat(found.sets["p_"]) == pytest.approx(flat(measure(p, y, w, **given)))
    assert flat(found.sets["q_"]) == pytest.approx(flat(measure(q, y, w, reference=p, **given)))
    assert (found.rows, found.labelled_rows, found.sample_rows) == (ROWS, 1_350, None)
    assert "150 of 1,500 rows have no label" in found.warnings[0]


def test_a_sample_is_declared_has_margins_and_ignores_the_partitioning(frame, client, cli):
    whole = evaluate("t.parquet", **FULL, sample_rows=1_000)
    cut = evaluate("t.parquet", **FULL, sample_rows=1_000, client=client, partition_rows=211)
    assert 500 < whole.sample_rows == cut.sample_rows < 1_100
    assert flat(cut.sets["q_"]) == pytest.approx(flat(whole.sets["q_"]))
    other = evaluate("t.parquet", **FULL, sample_rows=1_000, seed=1).sets["q_"]
    assert other.auc != whole.sets["q_"].auc
    assert other.brier == whole.sets["q_"].brier
    shown = cli("evaluate t.parquet --label y --sample-rows 1000").out
    assert "estimated from a sample" in shown
    assert [line.split()[0] for line in shown.splitlines()[:-2] if " ± " in line][:4] == [
        *("AUC", "pairs", "pairs", "top")
    ]


def test_tables_cut_differently_are_compared_row_for_row(frame, client):
    p, q, y, _ = arrays(frame)
    raked = pd.DataFrame(columns("p_", p) | columns("q_", q[::-1]) | columns("r_", q**2))
    raked.to_parquet("rake.parquet", row_group_size=170)
    raked.filter(like="q_").to_csv("bare.csv", index=False, sep=";", decimal=",")
    found = evaluate(
        "t.parquet",
        ["rake.parquet", "bare.csv"],
        compare=["q_", "r_"],
        label="y",
        client=client,
        partition_rows=250,
    )
    expected = {"t.parquet:q_": q, "rake.parquet:q_": q[::-1], "rake.parquet:r_": q**2}
    expected["bare.csv:q_"] = q[::-1]
    assert list(found.sets) == ["p_", *expected]
    for name, values in expected.items():
        assert flat(found.sets[name]) == pytest.approx(flat(measure(values, y, reference=p)))


def test_another_models_scores_can_be_compared(frame):
    frame.filter(like="p_")[::-1].to_parquet("other.parquet")
    found = evaluate("t.parquet", "other.parquet", compare="p_")
    assert list(found.sets) == ["p_", "other.parquet:p_"]
    assert found.sets["other.parquet:p_"].pairs_kept == pytest.approx(0.5, abs=0.05)


def test_a_stratified_runs_summary_is_measured_again(frame, cli):
    frame.head(240).drop(columns=list(columns("q_", np.eye(4)))).to_parquet("in.parquet")
    lines = [
        f"{age},{name},{share}"
        for age in range(7)
        for name, share in zip(samples.CLASSES, np.roll(samples.SHARES, age), strict=True)
    ]
    Path("by.csv").write_text("\n".join(["age,class,total", *lines]))
    shared = "--targets by.csv --by age --weight w"
    assert cli(f"run in.parquet {shared} --output out --gap 0.1").status == 0
    assert cli(f"evaluate out {shared} --output e.json").status == 0
    summary, found = json.loads(Path("out/_summary.json").read_text()), Evaluation.read("e.json")
    q = found.sets["q_"]
    assert q.spread_kept == pytest.approx(summary["spread_kept"])
    assert q.totals == pytest.approx(list(summary["totals_after"].values()))
    assert q.totals == pytest.approx(found.targets)
    assert q.distance**2 * 240 / 2 == pytest.approx(summary["cost"])
    assert q.max_share_error < 1e-9 < found.sets["p_"].max_share_error
    assert q.pairs_kept == 1 > evaluate("out").sets["q_"].pairs_kept  # only within strata


def test_what_cannot_be_measured_is_left_out(frame, cli):
    shown = cli("evaluate t.parquet --no-ranks").out
    assert "spread kept" in shown
    assert not any(word in shown for word in ("Brier", "pairs", "AUC", "total error"))
    alone = evaluate("t.parquet", output_prefix="z_", label="y")
    assert list(alone.sets) == ["p_"]
    assert alone.sets["p_"].auc > 0.7
    frame.assign(y="").to_parquet("blank.parquet")
    assert evaluate("blank.parquet", label="y", group="age").sets["q_"].brier is None


def test_bad_rows_can_be_skipped(frame):
    frame.loc[[3, 700], ["p_a", "q_a"]] = np.nan
    frame.to_parquet("gaps.parquet")
    found = evaluate("gaps.parquet", label="y", on_bad_row="skip")
    p, q, y, _ = arrays(frame.drop([3, 700]))
    assert (found.rows, found.skipped_rows) == (ROWS - 2, 2)
    assert flat(found.sets["q_"]) == pytest.approx(flat(measure(q, y, reference=p)))
    frame.loc[900, "y"] = "e"
    frame.to_parquet("gaps.parquet")
    with pytest.raises(InputError, match="row 901: y is 'e'"):
        evaluate("gaps.parquet", label="y", on_bad_row="skip")


@pytest.mark.parametrize(
    ("change", "line", "message"),
    [
        (lambda f: f.head(9), "t.parquet x.parquet", "x.parquet has 9 rows"),
        (lambda f: f[::-1], "t.parquet x.parquet", "row 1: x.parquet:p_a is"),
        (lambda f: f[["y", "w"]], "t.parquet x.parquet", "no columns to compare"),
        (lambda f: f, "t.parquet x.parquet x.parquet", "given twice"),
        (lambda f: f.drop(columns="q_b"), "x.parquet", "but not 'q_b'"),
        (lambda f: f.assign(q_c=f.q_c.mask(f.index == 7)), "x.parquet", "row 8: q_c is empty"),
        (lambda f: f.assign(q_c=f.q_c * 100), "x.parquet", "not a probability"),
        (lambda f: f, "x.parquet --label region", "row 1: region is 'north'"),
        (lambda f: f, "x.parquet --compare r_", "no table has columns such as 'r_a'"),
        (lambda f: f, "x.parquet --group age", "add --label"),
        (lambda f: f, "x.parquet --label y --group sex", "no column 'sex' for --group"),
        (lambda f: f, "x.parquet --label y --group w", "not identifiers"),
        (lambda f: f, "x.parquet --by age", "use --group"),
        (lambda f: f, "x.parquet --top 100", "--top must be a share"),
        (lambda f: f, "x.parquet --report page.txt", "ends in .html"),
        (lambda f: f, "x.parquet --output x.parquet --overwrite", "ends in .json"),
    ],
)
def test_bad_input_is_refused(frame, cli, monkeypatch, change, line, message):
    monkeypatch.setattr(groups, "MOST_GROUPS", 1_000)
    change(frame).to_parquet("x.parquet", index=False)
    outcome = cli(f"evaluate {line}")
    assert outcome.status == 2
    assert message in outcome.err


def test_files_are_replaced_only_when_asked(frame, cli):
    for flag, name in ("--output", "new/e.json"), ("--report", "new/e.html"):
        assert cli(f"evaluate t.parquet {flag} {name}").status == 0
        Path(name).write_text("mine")
        assert "Add --overwrite" in cli(f"evaluate t.parquet {flag} {name}").err
        assert Path(name).read_text() == "mine"
        assert cli(f"evaluate t.parquet {flag} {name} --overwrite").status == 0
        assert Path(name).read_text(encoding="utf-8") != "mine"


def test_the_first_format_still_opens_and_a_later_one_is_refused(tmp_path):
    stored = Evaluation.read(FORMATS / "evaluation.json")
    fresh = evaluate(FORMATS / "output.csv", targets=FORMATS / "targets.csv")
    assert flat(stored.sets["q_"]) == pytest.approx(flat(fresh.sets["q_"]))
    (tmp_path / "e.json").write_text(replace(stored, format_version=2).to_json())
    with pytest.raises(InputError, match="later release"):
        Evaluation.read(tmp_path / "e.json")
    with pytest.raises(InputError, match="not a distcal evaluation"):
        Evaluation.read(FORMATS / "output" / "_summary.json")


def test_a_second_table_keeps_the_first_one_s_notes(cli, table):
    table.assign(town="Besançon").to_csv("old.csv", index=False, encoding="cp1252")
    assert cli("run in.csv --targets targets.csv --output out.csv").status == 0
    assert "Windows-1252" in cli("evaluate old.csv out.csv").out
