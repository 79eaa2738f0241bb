"""Start-up, and a first run's compiling. Run as: python -m benchmarks.startup [--runs N]

A first run has an empty Numba cache, as after an install. Times are the processor's, summed over a
job's processes, which other work on the machine disturbs less than the clock's. Memory is the peak
of its largest process.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import distcal

REPEATS = 3
_STRATA = "run table/table --targets table/targets.csv --by stratum --output out --overwrite"
_EXTRAS = "--weight weight --assign drawn --save-model model.json --report page.html"
JOBS = {
    "demo": "demo",
    "2,000 small strata": f"{_STRATA} --workers 1",
    "the same, with every extra": f"{_STRATA} --workers 1 {_EXTRAS}",
    "warm": "warm",
}


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def usage(arguments: list[str], folder: Path, cache: str) -> Usage:
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / cache)}
    command, quiet = [sys.executable, *arguments], subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=quiet, stderr=quiet)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return Usage(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)


def median(arguments: list[str], folder: Path, caches: list[str]) -> Usage:
    runs = [usage(arguments, folder, cache) for cache in caches]
    return Usage(*map(statistics.median, zip(*runs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=REPEATS)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        distcal.synth((folder := Path(name)) / "table", 20_000, strata=2_000, weights=True)
        for words in ["-c", "import pandas"], ["-m", "distcal", "--help"]:
            print(f"{' '.join(words):<28}{median(words, folder, [''] * 5).seconds:6.2f} s")
        for title, line in JOBS.items():
            job, caches = ["-m", "distcal", *line.split()], [f"{title}{k}" for k in range(runs)]
            first, later = median(job, folder, caches), median(job, folder, caches)
            print(
                f"{title:<28}first {first.seconds:5.1f} s, {first.megabytes:4.0f} MB;  later "
                f"{later.seconds:5.1f} s, {later.megabytes:4.0f} MB;  compiling "
                f"{first.seconds - later.seconds:5.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
