"""`synth`: a seeded table and its targets, for sizing a cluster."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.execution.cluster import Cluster
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.normalise import softmax
from distcal.storage.folders import require_writable, temporary_folder
from distcal.storage.paths import (
    Location,
    PathName,
    for_each,
    locate,
    move,
    shown,
    storage_errors,
    write_bytes,
    written_whole,
)
from distcal.tables.output.reach import SharedFolder, require_shared


@storage_errors()
def synth(
    folder: PathName,
    rows: int,
    *,
    classes: int = 4,
    distinct: int | None = None,
    strata: int | None = None,
    weights: bool = False,
    seed: int = 0,
    **cluster: Any,
) -> tuple[Any, Any]:
    """Make the new `folder`, and return its `table`, of Parquet parts, and its `targets.csv`.

    Scores are the softmax of normal logits, drawn from `distinct` rows if that is given. `strata`
    adds a `stratum` column, and `weights` a `weight` column. `cluster` is as for `run`.
    The results are `Path`s, or strings if `folder` is a URL.
    """
    spec = Synthetic(rows, classes, distinct, strata, weights, seed)
    final = locate(folder)
    if final.exists():
        raise InputError(f"{shown(folder)} exists. Choose a new folder.")
    require_writable(final)
    first_rows = range(0, rows, spec.part_rows)
    with (
        temporary_folder(final.parent, f".{final.name}") as staging,
        (where := Cluster(**cluster)).runner(
            len(first_rows) > 1, staging if isinstance(staging, Path) else None
        ) as runner,
    ):
        if where.is_joined:
            require_shared(runner, SharedFolder(staging, f"the output {final}"))
        (table := staging / "new" / "table").mkdir(parents=True)
        paths = [table / f"part-{k:05}.parquet" for k in range(len(first_rows))]
        Partitions(runner, first_rows).collect(spec.write_part, Partitions(runner, paths))
        if isinstance(final, Path):
            write_bytes(table.parent / "targets.csv", spec.targets_text().encode())
            move(table.parent, final)
            return Path(folder) / "table", Path(folder) / "targets.csv"
        (final / "table").mkdir(parents=True)
        for_each(lambda path: move(path, final / "table" / path.name), paths, at=final)
        write_bytes(final / "targets.csv", spec.targets_text().encode())  # last: no job runs before
    url = os.fspath(folder).removesuffix("/")
    return f"{url}/table", f"{url}/targets.csv"


_PART_VALUES = 4_000_000
_SPREAD_OF_LOGITS = 1.5


@dataclass(frozen=True)
class Synthetic:
    """A table of any size. Each part depends only on the seed and its own position."""

    rows: int
    classes: int
    distinct: int | None
    strata: int | None
    weights: bool
    seed: int

    def __post_init__(self) -> None:
        for name, least in {"rows": 1, "classes": 2, "distinct": 1, "strata": 1, "seed": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"--{name} must be at least {least}, not {value}.")
        if self.distinct is not None and self.distinct * self.classes > _PART_VALUES:
            most = _PART_VALUES // self.classes
            raise InputError(f"--distinct may be at most {most:,}. Without it, all rows differ.")
        if (self.strata or 1) > self.rows:
            raise InputError("--strata may not exceed --rows.")

    @property
    def part_rows(self) -> int:
        return max(1, _PART_VALUES // self.classes)

    def write_part(self, first_row: int, path: Location) -> None:
        rng = np.random.default_rng([self.seed, 0, first_row])
        ids = np.arange(first_row, min(first_row + self.part_rows, self.rows))
        if self.distinct is None:
            p = self._scores(rng, len(ids))
        else:
            pool = self._scores(np.random.default_rng([self.seed, 1]), self.distinct)
            p = pool.take(rng.integers(0, self.distinct, len(ids)), axis=1)
        columns = {"id": ids, **{f"p_c{j}": column for j, column in enumerate(p)}}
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
            return "class,total\n" + _target_lines("", base)
        noise = np.random.default_rng([self.seed, 2]).normal(0, 0.1, (self.strata, self.classes))
        lines = (_target_lines(f"{s},", base * np.exp(noise[s])) for s in range(self.strata))
        return "stratum,class,total\n" + "".join(lines)

    def _scores(self, rng: np.random.Generator, rows: int) -> Matrix:
        return softmax(_SPREAD_OF_LOGITS * rng.standard_normal((self.classes, rows)))


def _target_lines(prefix: str, sizes: Vector) -> str:
    shares = (sizes / sizes.sum()).tolist()
    return "".join(f"{prefix}c{j},{share}\n" for j, share in enumerate(shares))
