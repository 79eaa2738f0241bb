"""`warm`: compile every kernel now, by running small jobs of every kind.

Numba compiles a kernel for the types that it is called with, and only a job shows which those are.
If tests/api/test_warm.py finds a kernel that no job here reaches, add a job that does.
"""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numba.core.dispatcher import Dispatcher

from distcal.api.apply import apply
from distcal.api.calibrate import calibrate
from distcal.api.evaluate import evaluate
from distcal.api.fit import fit
from distcal.api.run import run
from distcal.api.synth import synth
from distcal.api.verify import verify
from distcal.api.weights import weights
from distcal.errors import CalibrationWarning, InputError
from distcal.execution import compiling
from distcal.kernels.knots import trading_slopes
from distcal.progress import Observer, Progress, ignore

_ROWS, _STRATA = 2_400, 20
_SHARES = {"c0": 0.15, "c1": 0.35, "c2": 0.5}
_BY = {"by": "stratum", "weight": "weight"}
_APART = {"partition_rows": _ROWS // 2}

_SAVED: list[dict[str, Any]] = [
    {},
    _BY,
    {"method": "rake", "assign": "drawn", **_BY},
    {"order": "strict", **_BY},
    {"bands": 10, "distance": "euclidean"},
    {"score": "p_c0"},
]
"""Options for `run`. Each output is also verified, and its map is saved and applied."""
_SOLVED: list[dict[str, Any]] = [
    {"distance": "kl", "ties": "equal"},
    {"bands": 3, "ties": "stable"},
    {"bands": 100},
    {"bands": 10, **_BY},
    {"slack": 0.01},
    {"penalty": 1.0},
    {"solver": "dykstra"},
    {"order": "strict", **_APART},
    {"solver": "admm", **_APART},
    {"bands": 10, **_APART},
    {"bands": 100, **_APART},
    {"method": "rake", **_APART},
]
"""Options for `calibrate`. It is cut short, since a job need not converge to call its kernels."""
_WEIGHTED: list[dict[str, Any]] = [
    {"household": "label"},
    {"make_replicates": "jackknife", "psu": "stratum", "estimate": "p_c0"},
]
"""Options for `weights`."""


@dataclass(frozen=True, kw_only=True)
class Warmed:
    compiled: int
    """How many kernels had to be compiled. It is 0 if the cache was full already."""
    processor: str
    """The kind that the code is for."""
    folder: Path | None
    """Where new code is kept, if anywhere can be written to."""
    read_only: list[Path]
    """Folders that are searched first, and can only be read."""


def warm(*, progress: Observer = ignore) -> Warmed:
    """Compile every kernel and store it, as `distcal warm` does, so that no job waits for that."""
    before = _compilations()
    with (
        tempfile.TemporaryDirectory(prefix="distcal-warm-") as folder,
        warnings.catch_warnings(),
        compiling.reported_to(_require_somewhere_to_keep_it),
    ):
        warnings.simplefilter("ignore", CalibrationWarning)
        jobs = list(_jobs(Path(folder)))
        for done, job in enumerate(jobs):
            progress(Progress("warming", done=(done, len(jobs))))
            job()
    kernels = _kernels()
    written = [kernel._cache.writable for kernel in kernels]
    read = zip(*(kernel._cache.read_only for kernel in kernels), strict=False)
    return Warmed(
        compiled=_compilations() - before,
        processor=kernels[0].targetctx.codegen().magic_tuple()[1],
        folder=_common(written) if all(written) else None,
        read_only=list(map(_common, read)),
    )


def _jobs(folder: Path) -> Iterator[Callable[[], object]]:
    """Each starts no cluster, and may read what an earlier one wrote."""
    parts, _ = synth(folder / "synthetic", _ROWS, classes=3, strata=_STRATA, weights=True)
    frame = pd.read_parquet(parts).assign(label=np.resize(list(_SHARES), _ROWS))
    # Tied scores have kernels of their own.
    tied = np.floor(100 * frame["p_c0"]) / 100
    frame = frame.assign(p_c0=tied, p_c1=frame["p_c1"] + frame["p_c0"] - tied)
    frame.to_csv(table := folder / "table.csv", index=False)

    def totals_for(options: dict[str, Any]) -> Any:
        totals = 0.4 if "score" in options else _SHARES
        return dict.fromkeys(range(_STRATA), totals) if "by" in options else totals

    for number, options in enumerate(_SAVED):
        output, model, page = (folder / f"{number}.{end}" for end in ("parquet", "json", "html"))
        job = partial(run, table, totals_for(options), output, save_model=model, **options)
        yield partial(job, report=page, label=None if options else "label")
        yield partial(verify, output, totals_for(options), **options)
        yield partial(apply, table, model, folder / f"{number}.csv")
    for options in _SOLVED:
        yield partial(calibrate, frame, totals_for(options), max_iter=40, **options)
    for options in _WEIGHTED:
        yield partial(weights, frame, {"label": _SHARES}, weight="weight", **options)
    yield partial(evaluate, folder / "0.parquet", label="label", targets=_SHARES, group="stratum")
    yield partial(fit, table, "label", "isotonic", folder / "fitted.json")
    yield partial(apply, table, folder / "fitted.json", folder / "fitted")
    # Only a rare table needs this one.
    yield partial(trading_slopes, np.ones((2, 1)), np.ones(1), np.zeros(1, np.int64), 1)


def _require_somewhere_to_keep_it(_: Progress) -> None:
    """It is called when compiling begins. A cache that lacks nothing need not be writable."""
    if not all(kernel._cache.writable for kernel in _kernels()):
        raise InputError(
            "There is nowhere to keep compiled code. Set NUMBA_CACHE_DIR to a folder that this "
            "user can write to."
        )


def _kernels() -> list[Dispatcher]:
    """Those of the modules that have been imported."""
    return [
        value
        for name, module in list(sys.modules.items())
        if name.startswith("distcal.")
        for value in vars(module).values()
        if isinstance(value, Dispatcher) and value.__module__ == name
    ]


def _compilations() -> int:
    return sum(kernel.stats.cache_misses.total() for kernel in _kernels())


def _common(folders: Iterable[Path]) -> Path:
    """Numba gives each of the package's folders a cache of its own."""
    return Path(os.path.commonpath(list(folders)))
