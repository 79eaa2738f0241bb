"""What a job will do and need, worked out from the checking pass and before any solving."""

from dataclasses import dataclass
from pathlib import Path

from distcal.api.pipeline import Job
from distcal.engines import sizing
from distcal.engines.grouping import plan_bins
from distcal.engines.placement import Setting, merging_pays, place
from distcal.engines.sizing import in_units
from distcal.engines.store import Store
from distcal.errors import InputError
from distcal.options import Options
from distcal.solvers.strategy import require_qp_fits
from distcal.tables.output.destination import Destination
from distcal.tables.output.folders import free_bytes
from distcal.tables.output.write import MOST_DICTIONARY_ROWS
from distcal.tables.source import Source

_SNAPSHOTS_PER_CELL = 50  # the last one, and the one being written
_TEXT_PER_NUMBER = 20


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Sizes are estimates, in bytes."""

    rows: int
    classes: int
    strata: int
    distinct_rows: int
    partitions: int
    partition_rows: int
    engine: str
    workers: int
    steps: list[str]
    worker_bytes: int
    """What a worker needs for its tasks. State beyond its limit spills to disk."""
    worker_limit: int | None
    scratch_bytes: int
    output_bytes: int
    warnings: list[str]


def make_plan(job: Job, source: Source, destination: Destination, scratch: Path | None) -> Plan:
    """Refuses a plan that does not fit. `scratch` is None if workers spill to their own disks."""
    prepared, classes = job.prepared, len(job.columns.classes)
    table, extent = prepared.table, prepared.extent
    resources, cells = table.pieces.runner.resources, extent.rows * classes
    steps, certain, possible = _steps(job)
    room = sizing.cluster_room(resources)
    spilled, may_spill = (int(max(per_cell * cells - room, 0)) for per_cell in (certain, possible))
    repeats = extent.distinct_rows < MOST_DICTIONARY_ROWS
    per_result = _TEXT_PER_NUMBER if destination.kind == "csv" else 2 if repeats else 8
    output_bytes = source.stored_bytes + per_result * cells
    if destination.kind != "folder" and len(table.sizes) > 1:
        output_bytes *= 2  # the parts, and the file that joins them

    warnings = list(prepared.notes)
    if isinstance(destination.output, Path):
        _require_room("The output", output_bytes, destination.output, "Choose another --output")
    if scratch is not None:
        _require_room("Spilled state", spilled, scratch, "Choose another --scratch, or add memory")
        if may_spill > free_bytes(scratch):
            warnings.append(
                f"If it comes to distributed sweeps, they need about {in_units(may_spill)} of "
                f"scratch space, and {in_units(free_bytes(scratch))} is free."
            )
    return Plan(
        rows=extent.rows,
        classes=classes,
        strata=int((prepared.scan.stratum_rows > 0).sum()),
        distinct_rows=min(extent.distinct_rows, extent.rows),
        partitions=len(table.sizes),
        partition_rows=max(table.sizes),
        engine=table.pieces.runner.name,
        workers=resources.workers,
        steps=steps,
        worker_bytes=sizing.require_tasks_fit(table.limits, max(table.sizes), resources),
        worker_limit=resources.memory,
        scratch_bytes=spilled,
        output_bytes=output_bytes,
        warnings=warnings,
    )


def _steps(job: Job) -> tuple[list[str], int, int]:
    """In words, with the bytes of state a cell that they certainly need, and that they may."""
    prepared, solver = job.prepared, job.options.solver
    table, extent = prepared.table, prepared.extent
    classes, resources = len(job.columns.classes), table.pieces.runner.resources
    setting = Setting(job.options, table.limits, Store())
    sweeps = sizing.SWEEP_STATE_PER_CELL + _SNAPSHOTS_PER_CELL
    if prepared.strata is not None:
        bins = plan_bins(prepared.scan.stratum_rows, table.limits)
        batches = [b for b in bins if not b.is_slice]
        large = {b.strata[0] for b in bins if b.is_slice}
        steps = [
            "group rows by stratum",
            f"solve {sum(len(b.strata) for b in batches):,} strata in {len(batches):,} tasks",
            *([f"solve {len(large):,} large strata across partitions, in turn"] if large else []),
        ]
        whole = sorted((max(b.sizes) for b in batches), reverse=True)
        # A worker with several threads solves as many batches at once.
        sizing.require_solve_fits(sum(whole[: resources.slots]), classes, resources)
        return steps, sizing.SHUFFLE_STATE_PER_CELL, sizing.SHUFFLE_STATE_PER_CELL

    merging = merging_pays(extent, classes, setting)
    rows = min(extent.distinct_rows, extent.rows) if merging else extent.rows
    steps, sweeps = ["merge identical rows"] * merging, sweeps * rows // extent.rows
    if solver == "qp":  # The count is an estimate, so a near miss is left for the solver to judge.
        require_qp_fits(int(0.95 * rows), classes, table.limits.one_task_rows)
    if place(rows, len(table.sizes), setting) == "one task":
        sizing.require_solve_fits(rows, classes, resources)
        method = "rake" if job.options.method == "rake" else solver
        return [*steps, f"solve as one task, with {method}"], 0, 0
    return _steps_across_partitions(job.options, steps, sweeps)


def _steps_across_partitions(
    options: Options, steps: list[str], sweeps: int
) -> tuple[list[str], int, int]:
    if options.method == "rake":
        shuffle = sizing.SHUFFLE_STATE_PER_CELL
        return (
            ["rake, in a few passes", "sort, to count the order that it breaks"],
            shuffle,
            shuffle,
        )
    if options.bands:
        steps = ["find the bands", *steps]
    auto, sorts = options.solver == "auto", not (options.bands and options.ties == "free")
    sweep = f"sweep across partitions with {'admm' if auto else options.solver}"
    if auto and not sorts:
        cuts = "solve each row under the cuts of a sample"
        return [*steps, cuts, f"failing that, {sweep}"], sweeps // 2, sweeps
    if auto and options.promise == "strict":
        certify = "certify the affine table, from a sample if need be"
        return [*steps, certify, f"failing that, sort and {sweep}"], 0, sweeps
    return [*steps, f"sort, and {sweep}" if sorts else sweep], sweeps, sweeps


def _require_room(what: str, needed: int, place: Path, remedy: str) -> None:
    if needed > (free := free_bytes(place)):
        raise InputError(
            f"{what} needs about {in_units(needed)}, but the disk of {place} has "
            f"{in_units(free)} free. {remedy}, or make room."
        )
