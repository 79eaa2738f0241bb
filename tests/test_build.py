"""A build's digest follows its source, and nothing else."""

import shutil
import sys

import pytest

from distcal.build import BUILD
from tests.tools import CHECKOUT, succeeds


@pytest.fixture
def copy(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(CHECKOUT / "distcal", tmp_path / "distcal", ignore=ignored)


def build_of(package, first="pass"):
    script = f"import distcal; {first}; import distcal.build; print(distcal.build.BUILD)"
    return succeeds([sys.executable, "-c", script], cwd=package.parent).strip()


def test_place_line_endings_and_an_editor_s_files_do_not_matter(copy):
    for path in [*copy.rglob("*.py"), *copy.rglob("*.html")]:
        path.write_text(path.read_text("utf-8"), "utf-8", newline="\r\n")
    for name in "options.py~", "._options.py", "options.py.orig":
        (copy / name).write_text("stray")
    assert build_of(copy) == BUILD


@pytest.mark.parametrize("name", ["kernels/sums.py", "report/templates/run.html", "new.py"])
def test_any_change_of_source_is_another_build(copy, name):
    with (copy / name).open("a") as file:
        file.write("\n")
    assert build_of(copy) != BUILD


def test_a_process_that_outlives_an_upgrade_keeps_its_build(copy):
    assert build_of(copy, "open('distcal/options.py', 'w').close()") == BUILD != build_of(copy)
