"""`synth`: a seeded table and its targets, for sizing a cluster."""

from pathlib import Path
from typing import Any

from distcal.engines.cluster import Cluster
from distcal.engines.partitions import Partitions
from distcal.errors import InputError
from distcal.storage import PathName, locate, on_disk, storage_errors
from distcal.tables.folders import require_writable, temporary_folder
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
) -> tuple[Path, Path]:
    """Make the new `folder`, and return its `table`, of Parquet parts, and its `targets.csv`.

    Scores are the softmax of normal logits, drawn from `distinct` rows if that is given. `strata`
    adds a `stratum` column, and `weights` a `weight` column. `cluster` is as for `run`.
    """
    spec = Synthetic(
        rows=rows, classes=classes, distinct=distinct, strata=strata, weights=weights, seed=seed
    )
    final = on_disk(locate(folder))
    if final.exists():
        raise InputError(f"{folder} exists. Choose a new folder.")
    require_writable(final)
    first_rows = range(0, rows, spec.part_rows)
    with (
        storage_errors(),
        temporary_folder(final.parent, f".{final.name}") as staging,
        Cluster(**cluster).runner(len(first_rows) > 1, staging) as runner,
    ):
        (table := staging / "new" / "table").mkdir(parents=True)
        paths = (table / f"part-{k:05}.parquet" for k in range(len(first_rows)))
        Partitions(runner, first_rows).collect(spec.write_part, Partitions(runner, paths))
        (table.parent / "targets.csv").write_text(spec.targets_text(), encoding="utf-8")
        table.parent.rename(final)
    return Path(folder) / "table", Path(folder) / "targets.csv"
