"""Compiled code is used again until source that it can reach changes, and never after that."""

import ast
import importlib
import inspect
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import pytest
from numba.core.dispatcher import Dispatcher

from distcal import build
from distcal.kernels.factors import raked
from distcal.machine_code import SourceCache
from tests.tools import CHECKOUT, activated, program, succeeds

REAL = ["__init__.py", "__init__.pyi", "build.py", "machine_code.py", "kernels/arrays.py"]
COMPILED = "from distcal.kernels.arrays import compiled\n"
TINY = {
    "constants.py": "FACTOR = 2\n",
    "cli.py": "from distcal.kernels.caller import caller\n",
    "kernels/__init__.py": "",
    "kernels/callee.py": f"{COMPILED}from distcal.constants import FACTOR\n"
    "@compiled\ndef callee(x):\n    return FACTOR * x + 1\n",
    "kernels/caller.py": f"{COMPILED}from distcal.kernels import (\n    callee,\n)\n"
    "@compiled\ndef caller(x):\n    return callee.callee(x)\n",
}


def unprivileged(command):
    """Root gives up its leave to write anywhere."""
    is_root = os.geteuid() == 0
    return [program("setpriv"), "--bounding-set=-dac_override", *command] if is_root else command


def make_read_only(folder):
    for path in folder, *folder.rglob("*"):
        path.chmod(path.stat().st_mode & ~0o222)


@dataclass
class Install:
    """A package of two kernels, with distcal's own means of compiling them."""

    folder: Path
    cache: str

    def call(self, first="pass", **variables):
        """In a new process: caller(10), and whether its code came from the cache."""
        script = f"import distcal; {first}; from distcal.cli import caller; "
        script += "print(caller(10), len(caller.stats.cache_hits))"
        variables |= {"NUMBA_CACHE_DIR": self.cache, "XDG_CACHE_HOME": self.folder.parent / "home"}
        command = unprivileged([sys.executable, "-B", "-c", script])
        value, hits = succeeds(command, cwd=self.folder, env=activated(**variables)).split()
        return int(value), "cached" if int(hits) else "compiled"

    def edit(self, name, old, new):
        """The file keeps its times, as it does in some installs and images."""
        before = (path := self.folder / "distcal" / name).stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def cached(self):
        return list(Path(self.cache or self.folder).rglob("*.nb[ic]"))


@pytest.fixture
def install(tmp_path):
    (package := tmp_path / "site" / "distcal").joinpath("kernels").mkdir(parents=True)
    for name in REAL:
        shutil.copy(CHECKOUT / "distcal" / name, package / name)
    for name, text in TINY.items():
        (package / name).write_text(text)
    return Install(package.parent, "")


@pytest.mark.parametrize("has_cache_dir", [False, True])
def test_only_a_change_within_reach_compiles_again(install, has_cache_dir, tmp_path):
    install.cache = str(tmp_path / "cache") if has_cache_dir else ""
    assert install.call() == (21, "compiled")
    install.edit("cli.py", "\n", "\n# An edit.\n")
    assert install.call() == (21, "cached")
    for name in "removed.kernel-3.py311.nbi", "caller.caller-5.py311.1.nbc":
        install.cached()[0].with_name(name).write_text("from an earlier release")
    install.edit("kernels/callee.py", "+ 1", "+ 2")
    assert install.call() == (22, "compiled")
    install.edit("constants.py", "2", "3")
    assert install.call() == (32, "compiled")
    assert len(install.cached()) == 4  # An index and the code, for each kernel.


@pytest.mark.parametrize("has_cache_dir", [False, True])
def test_a_read_only_cache_is_used(install, has_cache_dir, tmp_path):
    install.cache = str(tmp_path / "cache") if has_cache_dir else ""
    assert install.call() == (21, "compiled")
    make_read_only(tmp_path)
    assert install.call() == (21, "cached")


def test_what_a_read_only_cache_lacks_is_kept_in_the_user_s_if_that_can_be(install, tmp_path):
    install.cache, other_processor = str(tmp_path / "cache"), {"NUMBA_CPU_NAME": "generic"}
    install.call()
    make_read_only(tmp_path)
    assert install.call(**other_processor) == (21, "compiled")
    tmp_path.chmod(0o700)
    assert install.call(**other_processor) == (21, "compiled")
    assert install.call(**other_processor) == install.call() == (21, "cached")
    assert len(install.cached()) == len(list((tmp_path / "home").rglob("*.nb[ic]"))) == 4


def test_a_process_that_outlives_an_upgrade_stores_nothing(install):
    assert install.call("open('distcal/constants.py', 'w').write('FACTOR = 3')")[0] == 31
    install.edit("constants.py", "3", "2\n")
    assert install.call() == (21, "compiled")


def kernels():
    for path in sorted((CHECKOUT / "distcal").rglob("*.py")):
        if "compiled" in path.read_text("utf-8") and "airflow" not in path.parts:
            name = ".".join(path.relative_to(CHECKOUT).with_suffix("").parts)
            found = vars(importlib.import_module(name)).values()
            yield from (k for k in found if isinstance(k, Dispatcher) and k.__module__ == name)


def names_in(code):
    inner = (names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


def modules_used(function, seen):
    """By following the objects that the bytecode names, as Numba does."""
    names, spaces = names_in(function.__code__), [function.__globals__]
    for space in spaces:
        yield space["__name__"]
        for value in (space[name] for name in names & space.keys()):
            value = value.py_func if isinstance(value, Dispatcher) else value
            if inspect.ismodule(value):
                is_new = value.__name__.startswith("distcal") and vars(value) not in spaces
                spaces.extend([vars(value)] * is_new)
            elif (home := getattr(value, "__module__", None) or "").startswith("distcal"):
                yield home
                if inspect.isfunction(value) and value not in seen:
                    seen.add(value)
                    yield from modules_used(value, seen)


def test_every_kernel_s_key_covers_what_it_uses():
    found = list(kernels())
    assert len(found) > 50
    for kernel in found:
        assert isinstance(kernel._cache, SourceCache)
        assert set(modules_used(kernel.py_func, set())) <= build.reach(kernel.__module__)


def test_kernels_reach_no_outer_layer_and_import_only_in_the_form_that_is_followed():
    reached = set().union(*(build.reach(kernel.__module__) for kernel in kernels()))
    outer = {"api", "cli", "execution", "job", "report", "storage", "version"}
    assert "distcal" not in reached  # Its names are imported lazily, where no reading finds them.
    assert not {name.split(".")[1] for name in reached} & outer
    for name in reached:
        for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(name)))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("distcal") for alias in node.names), name
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, name
                for alias in node.names if node.module.startswith("distcal") else ():
                    assert {node.module, f"{node.module}.{alias.name}"} & build.reach(name)


def test_a_worker_is_sent_a_kernel_s_name_and_so_uses_its_own_cache():
    assert b"distcal.kernels.factors" in (sent := cloudpickle.dumps(raked))
    assert len(sent) < 100
    assert cloudpickle.loads(sent) is raked
