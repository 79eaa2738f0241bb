"""Each layer imports only those before it, and the mathematics imports no machinery."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import distcal

MATHEMATICS = ["kernels", "problem", "orders", "solvers", "metrics", "calibrators"]
LAYERS = [
    *MATHEMATICS,
    "storage",
    "execution",
    "tables",
    "totals",
    "report",
    "job",
    "probabilities",
    "weighting",
    "applying",
    "api",
    "cli",
    "airflow",
]
MACHINERY = {"click", "dask", "distributed", "os", "pandas", "pathlib", "pyarrow", "rich", "upath"}

NAMED_FROM_BELOW = "distcal.api.totals_calibrator.TotalsCalibrator"
"""Users find it in `distcal.calibrators`, which imports it only when it is asked for."""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(layer):
    for path in (Path(distcal.__file__).parent / layer).rglob("*.py"):
        yield from imports_of(path)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_no_layer_imports_a_later_one(layer):
    names = set(imports(layer)) - ({NAMED_FROM_BELOW} if layer == "calibrators" else set())
    used = {name.split(".")[1] for name in names if name.startswith("distcal.")}
    assert used
    assert not used & set(LAYERS[LAYERS.index(layer) + 1 :])


@pytest.mark.parametrize("layer", MATHEMATICS)
def test_mathematics_knows_nothing_of_dask_files_or_the_command_line(layer):
    assert not {name.split(".")[0] for name in imports(layer)} & MACHINERY


def test_the_calibrators_load_no_later_layer():
    code = "import sys, distcal.calibrators; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    layers = {name.split(".")[1] for name in loaded if name.startswith("distcal.")}
    assert layers & set(LAYERS) == layers & set(MATHEMATICS) != set()


def test_no_module_imports_itself_by_way_of_others():
    root = Path(distcal.__file__).parent
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
    }
    needs = {
        module: {own for name in imports_of(path) for own in (name, name.rpartition(".")[0])}
        & paths.keys()
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) > 200
