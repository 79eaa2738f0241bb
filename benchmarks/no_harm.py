"""Whether the default ever does harm. Run as: python -m benchmarks.no_harm --data FOLDER

FOLDER holds NAME.parquet, with labels. Each table is calibrated to its true totals: whole, by
stratum, and with each class in turn thinned to 20%. Results print as Markdown. It exits 1 if a job
does not converge, or if a loss is over 2% above the input's, or raking's where that is higher.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from scipy.special import softmax

import distcal
from benchmarks.paper_common import print_table
from distcal.metrics import measure

ALLOWED, KEPT = 0.02, 0.2
_HEADING = "Table", "Job", "Strict", "Bands", "Raked", "Brier", "Log loss", "Status", "Seconds"


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--only", default="*", help="A pattern for the tables' names.")
def main(data: Path, only: str) -> None:
    failures = 0
    for path in sorted(data.glob(f"{only}.parquet")):
        lines = []
        for job, table, by in jobs(read(path)):
            found, excess = outcome(table, by)
            failures += not found.converged or max(excess) > ALLOWED
            shares = [f"{share:.0%}" for share in (found.order_shares or {}).values()]
            figures = [*shares, *(f"{own:+.1%}" for own in excess)]
            lines.append([path.stem, job, *figures, found.status, f"{found.seconds:.1f}"])
        print_table(_HEADING, lines)
    print(f"{failures} jobs failed.")
    sys.exit(bool(failures))


def read(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path)
    if len((logits := table.filter(regex="^logit_")).columns):
        names = logits.columns.str.replace("logit_", "p_")
        table[names] = softmax(logits.to_numpy(float), axis=1)
    return table.assign(weight=table.get("weight", 1.0), label=table["label"].astype(str))


def jobs(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, list[str]]]:
    yield "whole", table, []
    if "stratum" in table:
        yield "by stratum", table, ["stratum"]
    kept = np.random.default_rng(0).random(len(table)) < KEPT
    for label in sorted(set(table["label"])):
        yield f"{label} thinned", table[kept | (table["label"] != label)], []


def outcome(table: pd.DataFrame, by: list[str]) -> tuple[distcal.Result, list[float]]:
    """The default's result, and by what part each of its losses passes what is allowed for it."""
    scores = [name for name in table if name.startswith("p_")]
    labels = pd.Index(scores).get_indexer("p_" + table["label"])
    counts = pd.DataFrame(np.eye(len(scores))[labels], table.index, [c[2:] for c in scores])
    counts = counts.mul(table["weight"], axis=0)
    totals = counts.groupby(table[by[0]]).sum() if by else counts.sum().to_dict()

    def solved(**options: Any) -> distcal.Result:
        return distcal.calibrate(
            table[[*scores, *by, "weight"]], totals, "weight", by=by, **options
        )

    def losses(q: pd.DataFrame) -> np.ndarray:
        found = measure(q.to_numpy(float), labels, weights=table["weight"].to_numpy(), ranks=False)
        return np.array([found.brier, found.nll])

    results = [name.replace("p_", "q_", 1) for name in scores]
    default, raked = solved(), solved(bands=1)  # One band is raking that may lift zeros.
    limit = np.maximum(losses(table[scores]), losses(raked.q[results]))
    return default, (losses(default.q[results]) / limit - 1).tolist()


if __name__ == "__main__":
    main()
