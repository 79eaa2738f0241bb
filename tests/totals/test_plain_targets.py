"""Long files of targets are read as whole columns, with the result that reading each line gives."""

import numpy as np
import pytest

import distcal
from distcal.totals import files
from distcal.totals.layouts import Expected

LINES = [
    "9,u,b,1.50",
    "10,u,a,2",
    "9,u,a,0.25",
    "10,u,b,3.0",
    "007,New York,a,1e-05",
    "007,New York,b,0.30000000000000004",
    "9,r,a,0",
    "9,r,b,12.125",
]


def read(tmp_path, monkeypatch, lines, many):
    """The targets or the complaint, and whether they were read as columns."""
    (path := tmp_path / "targets.csv").write_text("\n".join(["id,area,class,total", *lines, ""]))
    careful, calls = files.from_records, []
    with monkeypatch.context() as patch:
        patch.setattr(files, "_MANY_LINES", many)
        patch.setattr(files, "from_records", lambda *a: calls.append(1) or careful(*a))
        try:
            found = files.read_file(path, Expected(("id", "area"), (), distcal.Options()))
        except distcal.InputError as error:
            return str(error), not calls
    shown = found.decimals.tolist()
    return (found.keys, found.classes, found.totals.tobytes(), [*found.notes], shown), not calls


@pytest.mark.parametrize("seed", range(5))
def test_a_plain_file_in_any_order(tmp_path, monkeypatch, seed):
    lines = np.random.default_rng(seed).permutation(LINES).tolist()
    expected, _ = read(tmp_path, monkeypatch, lines, 100)
    assert len(expected[0]) == 4
    assert read(tmp_path, monkeypatch, lines, 0) == (expected, True)


@pytest.mark.parametrize(
    "last",
    [
        "9,r,a,1",
        "9,r,b,",
        "9,r,b,-1",
        "9,r,b,5%",
        '9,r,b,"1,5"',
        "9, r,b,1",
        "9,r,Total,0",
        "9,r,b",
    ],
)
def test_anything_else_is_read_line_by_line(tmp_path, monkeypatch, last):
    lines = [*LINES[:-1], last]
    assert read(tmp_path, monkeypatch, lines, 0) == read(tmp_path, monkeypatch, lines, 100)
