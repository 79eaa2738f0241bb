"""Each layer imports only those before it, and the mathematics imports no machinery."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import distcal

MATHEMATICS = ["kernels", "problem", "projections", "solvers", "metrics", "calibrators"]
LAYERS = [
    *MATHEMATICS,
    "storage",
    "execution",
    "tables",
    "totals",
    "report",
    "pipeline",
    "api",
    "cli",
    "airflow",
]
MACHINERY = {"click", "dask", "distributed", "os", "pandas", "pathlib", "pyarrow", "rich", "upath"}

NAMED_FROM_BELOW = "distcal.api.totals_calibrator.TotalsCalibrator"
"""Users find it in `distcal.calibrators`, which imports it only when it is asked for."""


def imports(layer):
    for path in (Path(distcal.__file__).parent / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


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


def test_no_two_classes_share_a_name():
    trees = (ast.parse(p.read_bytes()) for p in Path(distcal.__file__).parent.rglob("*.py"))
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert len(counts) > 100
    assert [name for name, count in counts.items() if count > 1] == []
