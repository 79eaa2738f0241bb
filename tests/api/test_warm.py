"""After `warm`, no job compiles. A new process shows that, as it has loaded no kernel yet."""

import inspect
import json
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numba.core.dispatcher import Dispatcher

import distcal
from distcal.api import warm
from tests import samples
from tests.test_machine_code import kernels, make_read_only, names_in, unprivileged
from tests.tools import CHECKOUT, activated, succeeds


def called_by(function, seen):
    """The code of a kernel that is loaded from the cache has its callees in it."""
    names = names_in(function.__code__)
    modules = [function.__globals__.get(name) for name in names]
    spaces = [function.__globals__, *(vars(own) for own in modules if inspect.ismodule(own))]
    for value in (space[name] for space in spaces for name in names & space.keys()):
        value = value.py_func if isinstance(value, Dispatcher) else value
        is_ours = inspect.isfunction(value) and value.__module__.startswith("distcal")
        if is_ours and value not in seen:
            seen.add(value)
            called_by(value, seen)
    return seen


def loaded():
    return {f"{k.__module__}.{k.__name__}{types}" for k in kernels() for types in k.signatures}


def other_jobs(folder):
    """They differ from those of `warm` in types, shapes and formats."""
    frame = samples.frame(samples.softmax(900).astype(np.float32))
    frame = frame.assign(g=np.arange(900) % 3, h=np.arange(900) // 450, w=np.arange(900) % 7 + 1)
    frame.to_parquet(table := folder / "in.parquet")
    shares = dict(zip("abcd", samples.SHARES, strict=True))
    margins = {"g": dict.fromkeys(range(3), shares), "h": dict.fromkeys(range(2), shares)}
    distcal.run(table, shares, folder / "whole", weight="w", report=folder / "page.html")
    distcal.run(table, None, folder / "crossed", margins=margins, bands=4)
    distcal.calibrate(np.asfortranarray(samples.softmax(50)), samples.SHARES)
    distcal.calibrate(frame, margins["g"], by="g", partition_rows=200, gap=0.1)
    distcal.weights(pd.DataFrame({"g": [0, 1, 1]}), {"g": {0: 4, 1: 6}}, bounds=(0.5, 2))


def survey():
    distcal.warm()
    warmed, reached = loaded(), {kernel.py_func for kernel in kernels() if kernel.signatures}
    reached |= {callee for function in reached for callee in called_by(function, set())}
    with tempfile.TemporaryDirectory() as folder:
        other_jobs(Path(folder))
    missed = [f"{k.__module__}.{k.__name__}" for k in kernels() if k.py_func not in reached]
    return {"missed": missed, "warmed": sorted(warmed), "new": sorted(loaded() - warmed)}


@pytest.fixture(scope="module")
def found():
    return json.loads(succeeds([sys.executable, "-m", __name__], cwd=CHECKOUT))


def test_every_kernel_is_reached(found):
    """If this fails, add a job to distcal/api/warm.py that calls the kernel."""
    assert len(found["warmed"]) > 40
    assert found["missed"] == []


def test_other_jobs_call_no_kernel_with_new_types(found):
    assert found["new"] == []


def test_a_full_cache_needs_nothing(found, cli, monkeypatch):
    jobs = warm._jobs
    monkeypatch.setattr(warm, "_jobs", lambda folder: islice(jobs(folder), 3))
    done = cli("warm")
    assert done.status == 0
    assert "nothing to compile" in done.out


def test_it_is_an_error_to_compile_with_nowhere_to_keep_the_code(tmp_path):
    site, compiled = tmp_path / "site", shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "distcal", site / "distcal", ignore=compiled)
    make_read_only(site)
    environment = activated(NUMBA_CACHE_DIR=site / "cache", XDG_CACHE_HOME=site / "home")
    command = unprivileged([sys.executable, "-m", "distcal", "warm"])
    done = subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Set NUMBA_CACHE_DIR to a folder" in done.stderr


if __name__ == "__main__":
    print(json.dumps(survey()))
