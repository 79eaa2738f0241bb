"""Each distance and order on every real table. Run as: python -m benchmarks.relaxed --data FOLDER

FOLDER holds NAME.parquet, with labels, and NAME.targets.csv. Results print as Markdown.
"""

import warnings
from pathlib import Path
from typing import Any

import click
import pandas as pd

import distcal
from benchmarks.paper_common import print_table, scores_and_labels
from distcal.kernels.arrays import Matrix
from distcal.metrics import measure

WAYS: dict[str, dict[str, Any]] = {
    "Raking": {"method": "rake"},
    "Default": {},
    "Squared, strict": {"order": "strict"},
    "Squared, 100 bands": {"distance": "euclidean", "bands": 100},
    "Squared, 10 bands": {"distance": "euclidean", "bands": 10},
    "Squared, slack 0.0001": {"slack": 1e-4},
    "Squared, penalty 1": {"penalty": 1},
    "KL, strict": {"distance": "kl"},
    "KL, 100 bands": {"distance": "kl", "bands": 100},
    "KL, 10 bands": {"distance": "kl", "bands": 10},
}
_HEADING = "Way", "Brier", "Log loss", "Spread kept", "Status", "Solver", "Sweeps", "Gap", "Seconds"


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--max-iter", default=5000, type=click.IntRange(min=1), help="For each solve.")
def main(data: Path, max_iter: int) -> None:
    warnings.simplefilter("ignore", distcal.CalibrationWarning)  # Each line gives its status.
    for targets in sorted(data.glob("*.targets.csv")):
        name = targets.name.removesuffix(".targets.csv")
        print(name, flush=True)
        print_table(_HEADING, _lines(pd.read_parquet(data / f"{name}.parquet"), targets, max_iter))


def _lines(table: pd.DataFrame, targets: Path, max_iter: int) -> list[list[str]]:
    p, labels = scores_and_labels(table, "p_")
    weights = table["weight"].to_numpy() if "weight" in table else None
    results = ["q_" + name.removeprefix("p_") for name in table if name.startswith("p_")]

    def losses(q: Matrix) -> list[str]:
        found = measure(q, labels, weights=weights, ranks=False)
        return [f"{found.brier:.4f}", f"{found.nll:.3f}"]

    lines = [["Input", *losses(p), *[""] * (len(_HEADING) - 3)]]
    for way, options in WAYS.items():
        found = distcal.calibrate(table, targets, weights, max_iter=max_iter, **options)
        lines.append(
            [
                way,
                *losses(found.q[results].to_numpy()),
                f"{found.spread_kept:.1%}",
                found.status,
                found.solver,
                f"{found.iterations} + {found.feasibility_sweeps}",
                "" if found.gap is None else f"{found.gap:.1e}",
                f"{found.seconds:.1f}",
            ]
        )
    return lines


if __name__ == "__main__":
    main()
