"""Seeded tables of any size. Each part depends only on the seed and its own position."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.normalise import softmax
from distcal.storage import Location, written_whole

_PART_CELLS = 4_000_000
_SPREAD_OF_LOGITS = 1.5


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    rows: int
    classes: int = 4
    distinct: int | None = None
    strata: int | None = None
    weights: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"rows": 1, "classes": 2, "distinct": 1, "strata": 1, "seed": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"--{name} must be at least {least}, not {value}.")
        if self.distinct is not None and self.distinct * self.classes > _PART_CELLS:
            most = _PART_CELLS // self.classes
            raise InputError(f"--distinct may be at most {most:,}. Without it, all rows differ.")
        if (self.strata or 1) > self.rows:
            raise InputError("--strata may not exceed --rows.")

    @property
    def part_rows(self) -> int:
        return max(1, _PART_CELLS // self.classes)

    @property
    def labels(self) -> list[str]:
        return [f"c{j}" for j in range(self.classes)]

    def write_part(self, first_row: int, path: Location) -> None:
        rng = np.random.default_rng([self.seed, 0, first_row])
        ids = np.arange(first_row, min(first_row + self.part_rows, self.rows))
        if self.distinct is None:
            p = self._scores(rng, len(ids))
        else:
            pool = self._scores(np.random.default_rng([self.seed, 1]), self.distinct)
            p = pool.take(rng.integers(0, self.distinct, len(ids)), axis=1)
        columns = {"id": ids, **{f"p_{name}": p[j] for j, name in enumerate(self.labels)}}
        if self.strata is not None:
            columns["stratum"] = rng.permutation(ids % self.strata)
        if self.weights:
            columns["weight"] = rng.lognormal(0.0, 1.0, len(ids))
        with written_whole(path) as file:
            pq.write_table(pa.table(columns), file)

    def targets_text(self) -> str:
        """Shares that rise evenly from 0.7 to 1.3 times the scores' own, varied by stratum."""
        base = np.linspace(0.7, 1.3, self.classes)
        if self.strata is None:
            return "\n".join(["class,total", *self._lines("", base), ""])
        noise = np.random.default_rng([self.seed, 2]).normal(0, 0.1, (self.strata, self.classes))
        lines = (self._lines(f"{s},", base * np.exp(noise[s])) for s in range(self.strata))
        return "\n".join(["stratum,class,total", *(line for part in lines for line in part), ""])

    def _scores(self, rng: np.random.Generator, rows: int) -> Matrix:
        return softmax(_SPREAD_OF_LOGITS * rng.standard_normal((self.classes, rows)))

    def _lines(self, prefix: str, sizes: Vector) -> list[str]:
        shares = (sizes / sizes.sum()).tolist()
        return [f"{prefix}{name},{share}" for name, share in zip(self.labels, shares, strict=True)]
