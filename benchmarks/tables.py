"""The tables that `benchmarks.copies` times, each with its totals.

Rows are shuffled, and scores are softmax(1.5 × normal). Each level of a column moves each class by
a factor. With one column, its totals are its own sums times those factors. With several, they are
the sums of a hidden table, in which each row is moved by the factors of all its levels.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

from benchmarks.common import softmax_table
from distcal.kernels.arrays import Matrix

_PART_VALUES = 4_000_000


@dataclass(frozen=True)
class Column:
    levels: int
    size_sigma: float = 1.0
    """Its levels' sizes are lognormal, as are their factors."""
    move_sigma: float = 0.2


@dataclass(frozen=True)
class Table:
    rows: int
    columns: dict[str, Column] = field(default_factory=dict)
    classes: int = 4
    is_compact: bool = False
    """Whether scores are float32, and there is no column of ids."""
    factors: tuple[float, ...] | None = None
    """In place of random ones."""

    def write(self, folder: Path, client: Client) -> None:
        """Make `table` and `totals.csv` in the folder."""
        (folder / "table").mkdir(parents=True)
        starts = range(0, self.rows, _PART_VALUES // self.classes)
        parts = client.gather(client.map(self._write_part, starts, folder=folder))
        names, lines = [f"c{j}" for j in range(self.classes)], {}
        for name, (_, factors) in self._levels().items():
            sums = np.sum([part[name] for part in parts], axis=0)
            moved = sums * factors if len(self.columns) < 2 else sums
            kept = np.flatnonzero(sums.any(axis=1))
            totals = moved[kept] * (sums[kept].sum(axis=1) / moved[kept].sum(axis=1))[:, None]
            lines[name] = pd.DataFrame(totals, kept, names).rename_axis(name)
        if len(lines) > 1:
            pd.concat(lines).rename_axis(["variable", "level"]).to_csv(folder / "totals.csv")
        else:
            long = lines.popitem()[1].rename_axis(columns="class").stack().rename("total")
            (long if self.columns else long.droplevel(0)).to_csv(folder / "totals.csv")

    def _levels(self) -> dict[str, tuple[Matrix, Matrix]]:
        rng, found = np.random.default_rng(0), {}
        for name, column in (self.columns or {"": Column(1)}).items():
            sizes = rng.lognormal(0, column.size_sigma, column.levels)
            factors = rng.lognormal(0, column.move_sigma, (column.levels, self.classes))
            found[name] = sizes / sizes.sum(), np.array([self.factors]) if self.factors else factors
        return found

    def _write_part(self, start: int, folder: Path) -> dict[str, Matrix]:
        rows, levels = min(_PART_VALUES // self.classes, self.rows - start), self._levels()
        p, rng = softmax_table(rows, self.classes, start), np.random.default_rng([1, start])
        drawn = {name: rng.choice(len(own[0]), rows, p=own[0]) for name, own in levels.items()}
        stored = p.T.astype(np.float32 if self.is_compact else np.float64)
        columns = {f"p_c{j}": values for j, values in enumerate(stored)}
        columns |= {} if self.is_compact else {"id": np.arange(start, start + rows)}
        table = pa.table(columns | {name: drawn[name] for name in self.columns})
        pq.write_table(table, folder / "table" / f"part-{start:010}.parquet")
        if len(levels) > 1:
            p = p * np.prod([levels[name][1][own] for name, own in drawn.items()], axis=0)
            p /= p.sum(axis=1, keepdims=True)
        return {
            name: np.column_stack([np.bincount(own, x, len(levels[name][0])) for x in p.T])
            for name, own in drawn.items()
        }


TABLES = {
    "whole": Table(10_000_000),
    "shifted": Table(10_000_000, factors=(0.7, 0.9, 1.1, 1.3)),
    "counties": Table(10_000_000, {"stratum": Column(300)}),
    "precincts": Table(4_000_000, {"stratum": Column(80_000)}),
    "margins": Table(
        10_000_000, {"county": Column(300), "age": Column(6, 0, 0.1), "sex": Column(2, 0, 0.1)}
    ),
    "nation": Table(100_000_000, {"stratum": Column(3_000)}),
    "largest": Table(500_000_000, {"stratum": Column(3_000)}, 3, is_compact=True),
    "ten-classes": Table(1_000_000, classes=10),
    "hundred-classes": Table(100_000, classes=100),
}
