"""The suite mirrors the package, its quick subset misses no layer, and it says what it left out."""

import shutil
import sys

import pytest

from tests.selection import LONG, QUICK
from tests.tools import CHECKOUT, TESTS, oracle, succeeds

TWO_TESTS = """
def test_real(shared):
    assert shared.is_dir()

def test_other(tmp_path):
    assert tmp_path.is_dir()
"""


def packages(root):
    return {path.parent.relative_to(root) for path in root.rglob("__init__.py")}


def test_each_package_has_a_folder_of_tests():
    assert packages(TESTS) == packages(CHECKOUT / "distcal")


def test_each_package_has_quick_tests():
    covered = {folder for name in QUICK for folder in (TESTS / name).parents}
    assert {TESTS / folder for folder in packages(CHECKOUT / "distcal")} - covered == set()


def test_the_selected_files_exist():
    assert [name for name in QUICK + LONG if not (TESTS / name).is_file()] == []


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
@pytest.mark.parametrize("wanted", [("no_such_oracle",), ("numpy", "999")])
def test_a_missing_or_old_oracle_fails_only_in_ci(monkeypatch, wanted, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=wanted[0]) as raised:
        oracle(*wanted)
    assert raised.type is outcome.Exception


@pytest.mark.parametrize(
    ("folder", "counts"), [("shared/data", "1 run, 0 skipped"), ("other", "0 run, 1 skipped")]
)
def test_a_run_in_ci_counts_its_tests_on_real_tables(tmp_path, monkeypatch, folder, counts):
    (tmp_path / folder).mkdir(parents=True)
    (copy := tmp_path / "checkout" / "tests").mkdir(parents=True)
    for helper in TESTS.glob("*.py"):
        if not helper.match("test_*"):
            shutil.copy(helper, copy)
    (copy / "test_two.py").write_text(TWO_TESTS)
    monkeypatch.setenv("CI", "true")
    printed = succeeds([sys.executable, "-m", "pytest", "-n1", "tests"], cwd=copy.parent)
    assert f"Tests on real tables: {counts}." in printed
