"""A command imports only what it uses. benchmarks/startup.py measures what that saves."""

import sys

import pytest

import distcal
from distcal.cli.main import commands
from tests.tools import succeeds

NUMERICAL = {"dask", "numba", "numpy", "pandas", "pyarrow", "scipy"}
OPTIONAL = {"distributed", "fsspec", "openpyxl", "polars", "pyreadstat", "rich", "sklearn", "upath"}
QP = {"clarabel", "scipy.sparse"}


def imported_by(*lines):
    """The modules in a fresh process, once it has run these commands."""
    script = (
        "import sys\n"
        "from distcal.cli.main import commands\n"
        "for line in sys.argv[1:]:\n"
        "    try:\n"
        "        commands(line.split())\n"
        "    except SystemExit as end:\n"
        "        assert not end.code\n"
        "print(*sys.modules)"
    )
    return set(succeeds([sys.executable, "-c", script, *lines]).splitlines()[-1].split())


def test_help_imports_no_numerical_library():
    modules = imported_by("--help", "--version", *(f"{name} --help" for name in commands.commands))
    assert "click" in modules
    assert modules & (NUMERICAL | OPTIONAL | QP | {"jinja2"}) == set()


def test_a_small_csv_imports_no_cluster_and_no_other_solver_or_format(table):
    job = "--targets targets.csv --distance kl --bands 3"
    modules = imported_by(f"run in.csv --output out.csv {job}", f"verify out.csv {job}")
    assert "numba" in modules
    assert modules & (OPTIONAL | QP | {"dask.dataframe", "scipy.optimize", "tornado"}) == set()


def test_every_public_name_is_there_when_asked_for():
    assert {"run", "InputError", "__version__"} <= set(distcal.__all__) <= set(dir(distcal))
    assert all(hasattr(distcal, name) for name in distcal.__all__)
    with pytest.raises(AttributeError, match="nothing"):
        distcal.nothing  # noqa: B018
