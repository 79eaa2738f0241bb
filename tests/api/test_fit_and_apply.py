"""`fit`, `apply` and `estimate-targets`, from file to file."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from distcal import InputError
from distcal.api import fit as fitting
from distcal.api.apply import apply
from distcal.api.estimate_targets import estimate_targets
from distcal.api.fit import fit
from distcal.calibrators import METHODS
from distcal.cli import closing
from distcal.storage.model_file import Model
from tests.labelled import CLASSES, GROUPED, fitted, overconfident, predicted

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")

TRAIN, TEST = overconfident(300), overconfident(200, seed=1)
WEIGHT, LATER = 1.0 + np.arange(300) % 3, 1.0 + np.arange(200) % 4
Q = [f"q_{name}" for name in CLASSES]
FIT = "fit train.parquet --label label --model m.json --method"
APPLY = "apply test.parquet --model m.json --output out.parquet"
ESTIMATE = "estimate-targets test.parquet --output t.csv"


@pytest.fixture(autouse=True)
def tables(cli):
    TRAIN.frame().assign(w=WEIGHT).to_parquet("train.parquet")
    TEST.frame().assign(w=LATER).drop(columns="label").to_parquet("test.parquet")


def refused(outcome, message):
    assert outcome.status == 2
    assert message in outcome.err


def test_the_command_offers_every_method():
    assert get_args(fitting.CalibratorName) == tuple(METHODS)


def test_starting_the_command_does_not_import_scikit_learn():
    code = "import sys, distcal.cli.main; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("method", METHODS)
def test_the_commands_give_what_the_calibrator_gives(cli, method):
    more = " --features-prefix f_ --parameter partitions=2" * (method in GROUPED)
    assert cli(f"{FIT} {method} --weight w{more}").status == 0
    shuffled = pd.read_parquet("test.parquet").iloc[:, ::-1]  # Columns are matched by name.
    shuffled.to_parquet("test.parquet")
    assert cli(f"{APPLY} --weight w").status == 0
    out = pd.read_parquet("out.parquet")
    expected = predicted(fitted(method, TRAIN, WEIGHT), TEST, LATER)
    assert_allclose(out[Q], expected, atol=1e-7)
    pd.testing.assert_frame_equal(out.drop(columns=Q), shuffled)
    summary = json.loads(Path("out.parquet.summary.json").read_text())
    assert_allclose([summary["totals_after"][c] for c in CLASSES], LATER @ expected, rtol=1e-7)


@pytest.mark.parametrize("method", ["temperature", "gc-ets", "em", "bbse"])
def test_pieces_on_workers_give_what_the_whole_gives(client, method):
    more = {"features_prefix": "f_", "parameters": {"partitions": 2}} if method in GROUPED else {}
    spread = {"client": client, "partition_rows": 70, "weight": "w"}
    whole = fit("train.parquet", "label", method, weight="w", **more)
    assert fit("train.parquet", "label", method, **spread, **more).checksum == whole.checksum
    assert apply("test.parquet", whole, "parts", **spread).engine == "dask"
    assert len(list(Path("parts").glob("*.parquet"))) == 3
    expected = predicted(whole.calibrator, TEST, LATER)
    assert_allclose(pd.read_parquet("parts")[Q], expected, atol=1e-12)


def test_calibrate_to_labels_and_then_to_estimated_totals(cli):
    assert cli(f"{FIT} temperature").status == 0
    assert cli("apply train.parquet --model m.json --output source.csv").status == 0
    assert cli(APPLY).status == 0
    later = "--input-prefix q_ --weight w"
    line = (
        f"estimate-targets out.parquet --labelled source.csv --label label --output t.csv {later}"
    )
    assert cli(line).status == 0
    line = f"run out.parquet --targets t.csv --output final.csv --output-prefix r_ {later}"
    assert cli(line).status == 0

    temperature = fitted("temperature", TRAIN)
    source, population = (s._replace(p=predicted(temperature, s)) for s in (TRAIN, TEST))
    shares = fitted("em", source, WEIGHT).adapt(population.p, LATER).shares_
    final = pd.read_csv("final.csv")[["r_a", "r_b", "r_c"]]
    assert_allclose(LATER @ final, shares * LATER.sum(), rtol=1e-7)


def test_logits_are_used_as_given(cli):
    for name, sample in ("train", TRAIN), ("logits", TEST):
        sample._replace(p=sample.z).frame().to_parquet(f"{name}.parquet")
    assert cli(f"{FIT} vector --input-kind logits").status == 0
    refused(cli(APPLY), "--input-kind logits")
    assert cli(APPLY.replace("test", "logits"), "--input-kind", "logits").status == 0
    direct = METHODS["vector"](input_kind="logits").fit(TRAIN.z, TRAIN.y).predict_proba(TEST.z)
    assert_allclose(pd.read_parquet("out.parquet")[Q], direct, atol=1e-7)

    assert cli(f"{FIT} temperature --input-kind logits --overwrite").status == 0
    assert cli(f"{APPLY} --overwrite").status == 0
    assert_allclose(
        pd.read_parquet("out.parquet")[Q], predicted(fitted("temperature", TRAIN), TEST)
    )


def test_named_holdout_rows_and_rows_without_labels(cli):
    table = TRAIN.frame().assign(split=np.where(np.arange(300) % 2, "val", "test"))
    table.loc[:19, ["label", "f_0"]] = None
    table.to_csv("in.csv", index=False)
    line = "fit in.csv --label label --model m.json --method gc-ts --features-prefix f_ --seed 7"
    refused(cli(f"{line} --holdout split=tset"), "No labelled row has 'tset'")
    assert "not the 20 with no label" in cli(f"{line} --holdout split=test").out
    rest = TRAIN.take(slice(20, None))
    direct = METHODS["gc-ts"](random_state=7)
    direct.fit(rest.p, rest.y, features=rest.features, holdout=np.arange(280) % 2 == 0)
    assert_allclose(Model.read("m.json").calibrator.temperatures_, direct.temperatures_)

    refused(cli("apply in.csv --model m.json --output o.csv"), "20 rows with a feature that is")
    table.drop(columns="f_1").to_csv("in.csv", index=False)
    refused(cli("apply in.csv --model m.json --output o.csv"), "needs the feature 'f_1'")
    assert not list(Path().glob("*o.csv*"))


def test_a_holdout_value_matches_however_it_is_spelled():
    even = np.arange(300) % 2 == 0
    TRAIN.frame().assign(flag=even, number=1.0 * even).to_parquet("train.parquet")
    grouped = {"features_prefix": "f_", "parameters": {"partitions": 1}}
    models = [
        fit("train.parquet", "label", "gc-ts", holdout=holdout, **grouped).checksum
        for holdout in ("flag=True", "flag=1", "number=1.0", "number=0")
    ]
    assert models[0] == models[1] == models[2] != models[3]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("gc-ts", "Give --features-prefix"),
        ("gc-ts --features-prefix f_ --holdout w", "COL=VALUE"),
        ("ets --features-prefix f_", "are for gc-ts and gc-ets"),
        ("histogram --parameter bin=3", "It has 'bins'"),
        ("histogram --parameter bins=many", "bins must be a whole number"),
        ("histogram --parameter bins", "bins must be a whole number"),
        ("ets --label w", "not one of the classes"),
        ("ets --label truth", "no column 'truth'"),
        ("ets --model train.parquet --overwrite", "would change the input"),
        ("ets --model .", "is a folder"),
    ],
)
def test_a_bad_fit_request_writes_nothing(cli, more, message):
    refused(cli(f"{FIT} {more}"), message)
    assert sorted(path.name for path in Path().iterdir()) == ["test.parquet", "train.parquet"]


def test_a_failed_fit_keeps_the_earlier_model(cli):
    cli(f"{FIT} beta")
    earlier = Path("m.json").read_bytes()
    refused(cli(f"{FIT} ets"), "Add --overwrite")
    TRAIN.frame().query("label != 'c'").to_parquet("train.parquet")
    refused(cli(f"{FIT} beta --overwrite"), "labelled with class 'c'")
    TRAIN.frame().assign(label="").to_parquet("train.parquet")
    refused(cli(f"{FIT} beta --overwrite"), "no row of positive weight with a label")
    assert Path("m.json").read_bytes() == earlier


def test_only_the_labelled_rows_must_fit_the_machine(cli, monkeypatch):
    monkeypatch.setattr(fitting, "MEMORY_LIMIT", 100_000)
    refused(cli(f"{FIT} ets"), "Fit on a random sample of at most 175")
    table = TRAIN.frame()
    table.loc[175:, "label"] = None
    table.to_parquet("train.parquet")
    assert cli(f"{FIT} ets").status == 0


def test_apply_refuses_other_classes_and_taken_names(cli):
    cli(f"{FIT} ets")
    table = pd.read_parquet("test.parquet")
    for changed, message in [
        (table.rename(columns={"p_c": "p_d"}), "no score column 'p_c'"),
        (table.assign(p_d=0.0), "scores the class 'd'"),
        (table.assign(q_a=0.0), "--output-prefix"),
    ]:
        changed.to_parquet("test.parquet")
        refused(cli(APPLY), message)
    table.to_parquet("test.parquet")
    refused(cli(f"{APPLY} --summary m.json --overwrite"), "would change the input")
    assert cli(APPLY).status == 0
    refused(cli(APPLY), "Add --overwrite")


def test_estimates_from_a_model_or_from_labels_agree(cli):
    cli(f"{FIT} bbse")
    assert cli(f"{ESTIMATE} --model m.json --weight w").status == 0
    shares = fitted("bbse", TRAIN).adapt(TEST.p, LATER).shares_
    assert_allclose(pd.read_csv("t.csv").total, shares * LATER.sum())
    found = estimate_targets("test.parquet", labelled="train.parquet", label="label", method="bbse")
    assert found.totals == estimate_targets("test.parquet", model="m.json").totals
    assert_allclose(list(found.totals_before.values()), TEST.p.sum(axis=0))

    refused(cli(f"{ESTIMATE} --model m.json"), "Add --overwrite")
    refused(cli(f"{ESTIMATE} --model m.json --output t.parquet"), "ends in .csv")
    refused(cli(f"{ESTIMATE} --overwrite"), "either --model, or --labelled")
    refused(cli(f"{ESTIMATE} --overwrite --model m.json --method em"), "method is bbse")
    with pytest.raises(InputError, match="em or bbse"):
        estimate_targets("test.parquet", model=fit("train.parquet", "label", "ets"))


def test_control_characters_in_a_class_name_are_spelt_out_on_screen():
    totals = {"a\nb": 1.0, "c": 2.0}
    lines = closing.class_totals({"before": totals, "after": totals})
    assert lines[1].split() == ["a\\nb", "1.0000", "1.0000"]


def test_class_names_are_no_formulas_and_still_reach_run(cli):
    names = {"a": "=1+1", "b": '-b, "é"', "c": "'@c"}
    table = TRAIN.frame().rename(columns={f"p_{old}": f"p_{new}" for old, new in names.items()})
    table.assign(label=table.label.map(names)).to_parquet("test.parquet")
    assert cli(f"{ESTIMATE} --labelled test.parquet --label label").status == 0
    with Path("t.csv").open(encoding="utf-8", newline="") as file:
        assert [line[0] for line in csv.reader(file)][1:] == [f"'{n}" for n in names.values()]
    assert cli("run test.parquet --targets t.csv --output out.parquet").status == 0
    totals = pd.read_parquet("out.parquet")[[f"q_{name}" for name in names.values()]].sum()
    assert_allclose(totals, pd.read_csv("t.csv").total)


@pytest.mark.parametrize("method", ["gc-ts", "em"])
def test_skipped_rows_teach_nothing_and_get_empty_results(cli, method):
    for name in "train.parquet", "test.parquet":
        table = pd.read_parquet(name)
        table.loc[[0, 50], "p_b"] = np.nan
        table.to_parquet(name)
    more = " --features-prefix f_ --parameter partitions=2" * (method in GROUPED)
    refused(cli(APPLY), "no model file")
    refused(cli(f"{FIT} {method}{more}"), "2 rows with a score that is missing")
    assert "Skipped 2 of 300" in cli(f"{FIT} {method}{more} --on-bad-row skip").out
    assert apply("test.parquet", "m.json", "out.parquet", on_bad_row="skip").skipped_rows == 2
    train, test = (s.take(np.delete(np.arange(len(s.y)), [0, 50])) for s in (TRAIN, TEST))
    out = pd.read_parquet("out.parquet")[Q]
    assert out.loc[[0, 50]].isna().all(axis=None)
    assert_allclose(out.drop([0, 50]), predicted(fitted(method, train), test), atol=1e-9)


def test_models_and_targets_may_be_at_urls(tmp_path):
    folder = f"memory://{tmp_path.name}"
    fitted_here = fit("train.parquet", "label", "em", f"{folder}/m.json")
    assert Model.read(f"{folder}/m.json").checksum == fitted_here.checksum
    found = estimate_targets("test.parquet", f"{folder}/t.csv", model=f"{folder}/m.json")
    assert_allclose(pd.read_csv(f"{folder}/t.csv").total, list(found.totals.values()))
    with pytest.raises(InputError, match="--overwrite"):
        fitted_here.write(f"{folder}/m.json")
