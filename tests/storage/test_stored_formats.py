"""What any release stored must still open. A sample in `formats` is never rewritten."""

import json
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.job import record
from distcal.storage import checkpoint
from distcal.tables.output import write
from tests.tools import TESTS

FORMATS = TESTS / "formats"
SAMPLES = sorted(output.parent for output in FORMATS.glob("*/output"))
MIXED = FORMATS / "4"
CHECKPOINTS = sorted(saved.parent for saved in FORMATS.glob("*/checkpoint"))


def test_the_current_formats_have_a_sample():
    stored = SAMPLES[-1] / "output"
    assert distcal.Summary.read(MIXED / "many.json").format_version == record.FORMAT_VERSION
    metadata = pq.read_schema(stored / "part-00000.parquet").metadata
    assert int(metadata[write.FORMAT_KEY]) == write.FORMAT_VERSION


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("outputs", [("output", "output.csv"), ("raked",)])
def test_stored_results_open_whole(folder, outputs):
    path = folder / outputs[0] / "_summary.json"
    stored, opened = json.loads(path.read_text()), distcal.Summary.read(path)
    assert stored.items() <= opened.to_dict().items()
    for output in outputs:
        assert distcal.verify(folder / output, folder / "targets.csv", **opened.options).holds


@pytest.mark.parametrize("kept", ["mixed.parquet", "mixed.csv*"])
def test_a_stored_record_of_the_order_is_read_from_the_table_or_its_summary(kept, tmp_path):
    for path in MIXED.glob(kept):
        shutil.copy(path, tmp_path)
    job = tmp_path / kept.rstrip("*"), MIXED / "targets.csv"
    found, path = distcal.verify(*job, by="g"), MIXED / "mixed.csv.summary.json"
    stored = distcal.Summary.read(path)
    assert json.loads(path.read_text()).items() <= stored.to_dict().items()
    assert (found.holds, found.order_shares) == (True, stored.order_shares)
    assert min(found.order_shares[promise] for promise in ("strict", "bands", "none")) > 0
    assert not distcal.verify(*job, by="g", order="strict").holds


def test_a_stored_summary_opens_with_its_tables():
    stored = distcal.Summary.read(MIXED / "many.json")
    assert sorted(int(own["stratum"]["g"]) for own in stored.strata) == list(range(1_001))
    assert sum(own["rows"] for own in stored.strata) == stored.rows


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "s.json").write_text('{"format_version": 999}')
    with pytest.raises(distcal.InputError, match="Upgrade"):
        distcal.Summary.read(tmp_path / "s.json")
    table = pq.read_table(SAMPLES[0] / "output").replace_schema_metadata({write.FORMAT_KEY: "999"})
    pq.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(distcal.InputError, match="Upgrade"):
        distcal.verify(tmp_path / "t.parquet", SAMPLES[0] / "targets.csv")


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_stored_checkpoints_resume(folder, tmp_path):
    """Two were stopped part-way through `admm`, and one holds a finished batch of strata."""
    shares = {"a": 0.05, "b": 0.45, "c": 0.5}
    jobs = {
        "checkpoint": (shares, {"solver": "admm", "gap": 1e-8}),
        "checkpoint_with_bands": (
            shares,
            {"solver": "admm", "gap": 1e-8, "bands": 4, "distance": "euclidean"},
        ),
        "checkpoint_by_stratum": (SAMPLES[0] / "stratum_targets.csv", {"by": "g"}),
    }
    for name, (targets, options) in jobs.items():
        saved = shutil.copytree(folder / name, tmp_path / name)
        table, output = SAMPLES[0] / "checkpoint_input.csv", tmp_path / f"{name}.csv"
        resumed = distcal.run(table, targets, output, checkpoint=saved, **options)
        assert resumed.converged
        assert "Resumed" in resumed.warnings[0]


@pytest.mark.parametrize("order", [None, "strict"])
@pytest.mark.parametrize("folder", CHECKPOINTS[:2], ids=lambda folder: folder.name)
def test_a_checkpoint_of_the_earlier_default_resumes_under_either_order(folder, order, tmp_path):
    saved = shutil.copytree(folder / "checkpoint_by_stratum", tmp_path / "saved")
    job = SAMPLES[0] / "checkpoint_input.csv", SAMPLES[0] / "stratum_targets.csv"
    fresh = distcal.run(*job, tmp_path / "fresh", by="g", order=order)
    resumed = distcal.run(*job, tmp_path / "out", by="g", order=order, checkpoint=saved)
    assert (resumed.status, resumed.order_shares) == ("converged", fresh.order_shares)
    assert "resumed" in resumed.warning_codes
    results = (pd.read_parquet(tmp_path / name).filter(like="q_") for name in ("out", "fresh"))
    assert_allclose(*results, atol=1e-6)


def test_a_checkpoint_of_squared_bands_names_the_flag_that_resumes_it(tmp_path):
    saved = shutil.copytree(CHECKPOINTS[0] / "checkpoint_with_bands", tmp_path / "saved")
    job = SAMPLES[0] / "checkpoint_input.csv", {"a": 0.05, "b": 0.45, "c": 0.5}, tmp_path / "out"
    with pytest.raises(distcal.InputError, match="command with --distance euclidean"):
        distcal.run(*job, checkpoint=saved, solver="admm", gap=1e-8, bands=4)


def test_the_current_checkpoint_format_has_a_sample():
    stored = json.loads((CHECKPOINTS[-1] / "checkpoint/checkpoint.json").read_text())
    assert stored["format_version"] == checkpoint.FORMAT_VERSION


@pytest.mark.parametrize("harm", ["bound", "z", "u", "c", "u_smooth"])
def test_a_checkpoint_without_checksums_is_only_a_warm_start(tmp_path, harm):
    saved = shutil.copytree(SAMPLES[0] / "checkpoint", tmp_path / "saved")
    if harm == "bound":
        record = json.loads((saved / "state/state.json").read_text())
        record["facts"]["bound"][0] = record["facts"]["cost"]
        (saved / "state/state.json").write_text(json.dumps(record))
    else:  # The top bit of the last number's exponent.
        content = bytearray((file := next(saved.rglob(f"{harm}-0.npy"))).read_bytes())
        content[-1] ^= 0x40
        file.write_bytes(content)
    job = SAMPLES[0] / "checkpoint_input.csv", {"a": 0.05, "b": 0.45, "c": 0.5}
    best = distcal.run(*job, tmp_path / "best", order="strict")
    resumed = distcal.run(*job, tmp_path / "out", checkpoint=saved, solver="admm", gap=1e-8)
    assert (resumed.status, "Resumed" in resumed.warnings[0]) == ("converged", True)
    assert resumed.cost == pytest.approx(best.cost, rel=2e-8)
