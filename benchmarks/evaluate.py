"""`evaluate` on a large table with two workers, measured in copies of that table.

python -m benchmarks.evaluate [--rows 10000000] [--classes 10]
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distcal
from benchmarks.cluster import peak_memory, time_copy, workers, workspace
from benchmarks.common import timed
from distcal.api.evaluate import evaluate


def with_results_and_labels(table: Path, folder: Path) -> Path:
    """The same parts, with a second set of probabilities and a text label drawn from that."""
    folder.mkdir()
    for seed, part in enumerate(sorted(table.glob("*.parquet"))):
        rows = pq.read_table(part)
        classes = [name[2:] for name in rows.column_names if name.startswith("p_")]
        q = np.array([rows[f"p_{label}"].to_numpy() for label in classes]) ** 0.8
        q /= q.sum(axis=0)
        for label, column in zip(classes, q, strict=True):
            rows = rows.append_column(f"q_{label}", pa.array(column))
        drawn = (q.cumsum(axis=0)[:-1] < np.random.default_rng(seed).random(len(rows))).sum(axis=0)
        pq.write_table(
            rows.append_column("label", pa.array(classes).take(drawn)), folder / part.name
        )
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--classes", type=int, default=10)
    asked = parser.parse_args()
    with workspace() as folder, workers() as client:
        table, targets = distcal.synth(folder / "input", asked.rows, classes=asked.classes)
        both = with_results_and_labels(table, folder / "both")
        measure = partial(evaluate, label="label", targets=targets, client=client)
        small, _ = distcal.synth(folder / "small", 16_000, classes=asked.classes)
        measure(with_results_and_labels(small, folder / "warm"), partition_rows=2_000)

        copy = time_copy(table, folder, client)  # of the scores alone, as for `run`
        print(f"{asked.rows:,} × {asked.classes}: a copy takes {copy:.1f} s")
        for title, ranks in ("without", False), ("with", True):
            seconds, _ = timed(partial(measure, both, ranks=ranks))
            print(
                f"  evaluate {title} rank measures: {seconds:.1f} s, {seconds / copy:.2f} copies, "
                f"{peak_memory(client)}"
            )


if __name__ == "__main__":
    main()
