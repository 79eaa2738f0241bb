"""`synth`: a seeded table and its targets, for sizing a cluster."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from distcal.engines.cluster import Cluster
from distcal.engines.partitions import Partitions
from distcal.errors import InputError
from distcal.storage import PathName, for_each, locate, move, shown, storage_errors, write_bytes
from distcal.tables.output import reach
from distcal.tables.output.folders import require_writable, temporary_folder
from distcal.tables.synth import Synthetic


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
    spec = Synthetic(
        rows=rows, classes=classes, distinct=distinct, strata=strata, weights=weights, seed=seed
    )
    final = locate(folder)
    if final.exists():
        raise InputError(f"{shown(folder)} exists. Choose a new folder.")
    require_writable(final)
    first_rows = range(0, rows, spec.part_rows)
    with (
        storage_errors(),
        temporary_folder(final.parent, f".{final.name}") as staging,
        reach.needing(reach.OUTPUT, staging, shown=final),
        (where := Cluster(**cluster)).runner(
            len(first_rows) > 1, staging if isinstance(staging, Path) else None
        ) as runner,
        reach.checking(runner) if where.is_joined else nullcontext(),
    ):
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
