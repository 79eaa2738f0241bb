"""Start-up, as ratios to `import pandas`. Run as: python -m benchmarks.startup

A first run has an empty Numba cache, as after an install. Times are the processor's, which other
work on the machine disturbs less than the clock's.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from importlib import resources

REPEATS = 5


def seconds(arguments: list[str], cache: str) -> float:
    def used() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return children.ru_utime + children.ru_stime

    before, environment = used(), {**os.environ, "NUMBA_CACHE_DIR": cache}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return used() - before


def median_seconds(arguments: list[str], cache: str) -> float:
    return statistics.median(seconds(arguments, cache) for _ in range(REPEATS))


def main() -> None:
    demo = resources.files("distcal") / "demo"
    with tempfile.TemporaryDirectory() as folder:
        pandas = median_seconds(["-c", "import pandas"], folder)

        def show(title: str, taken: float) -> None:
            print(f"{title:<44}{taken:6.2f} s {taken / pandas:6.2f} ×", flush=True)

        show("import pandas", pandas)
        for words in "--help", "run --help":
            show(f"distcal {words}", median_seconds(["-m", "distcal", *words.split()], folder))
        run = ["-m", "distcal", "run", str(demo / "anes96.csv"), "--overwrite"]
        run += ["--targets", str(demo / "anes96.targets.csv"), "--output", f"{folder}/out.csv"]
        for k, flags in enumerate(["--order strict", "--distance kl --bands 10"]):
            job, cache = [*run, *flags.split()], f"{folder}/cache-{k}"
            show(f"500 rows, first run {flags}", seconds(job, cache))
            show(f"500 rows, later runs {flags}", median_seconds(job, cache))


if __name__ == "__main__":
    main()
