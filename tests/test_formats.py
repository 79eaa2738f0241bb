"""What any release stored must still open. A sample in `formats` is never rewritten."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import distcal
from distcal.api import summary
from distcal.tables.output import write

SAMPLES = sorted((Path(__file__).parent / "formats").iterdir())


def test_the_current_formats_have_a_sample():
    stored = SAMPLES[-1] / "output"
    assert distcal.Summary.read(stored / "_summary.json").format_version == summary.FORMAT_VERSION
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


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "s.json").write_text('{"format_version": 999}')
    with pytest.raises(distcal.InputError, match="Upgrade"):
        distcal.Summary.read(tmp_path / "s.json")
    table = pq.read_table(SAMPLES[0] / "output").replace_schema_metadata({write.FORMAT_KEY: "999"})
    pq.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(distcal.InputError, match="Upgrade"):
        distcal.verify(tmp_path / "t.parquet", SAMPLES[0] / "targets.csv")


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_stored_checkpoints_resume(folder, tmp_path):
    """Two were stopped part-way through `admm`, and one holds a finished batch of strata."""
    shares = {"a": 0.05, "b": 0.45, "c": 0.5}
    jobs = {
        "checkpoint": (shares, {"solver": "admm", "gap": 1e-8}),
        "checkpoint_with_bands": (shares, {"solver": "admm", "gap": 1e-8, "bands": 4}),
        "checkpoint_by_stratum": (folder / "stratum_targets.csv", {"by": "g"}),
    }
    for name, (targets, options) in jobs.items():
        saved = shutil.copytree(folder / name, tmp_path / name)
        table, output = folder / "checkpoint_input.csv", tmp_path / f"{name}.csv"
        resumed = distcal.run(table, targets, output, checkpoint=saved, **options)
        assert resumed.converged
        assert "Resumed" in resumed.warnings[0]
