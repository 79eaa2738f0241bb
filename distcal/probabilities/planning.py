"""What a job will do and need, worked out from the checking pass and before any solving."""

from dataclasses import dataclass
from pathlib import Path

from distcal.errors import InputError
from distcal.execution import sizing
from distcal.execution.placement import Extent, Setting, merging_pays, profile_of
from distcal.execution.sizing import in_units
from distcal.execution.timing import file_seconds, solving_seconds
from distcal.job.files import Files
from distcal.probabilities.matched import MatchedTable
from distcal.solvers.methods import SOLVERS, Profile, solvers_for
from distcal.storage.folders import free_bytes
from distcal.tables.output.write import MOST_DICTIONARY_ROWS

_SNAPSHOTS_PER_VALUE = 50  # the last one, and the one being written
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
    seconds: float = 0.0
    """Once the workers are up. Tables that need many sweeps take several times as long."""
    warnings: list[str]


def make_plan(matched: MatchedTable, files: Files) -> Plan:
    """Refuses a plan that does not fit."""
    request, destination = files.request, files.destination
    table, classes, rows = matched.table, len(matched.columns.classes), matched.scan.rows
    distinct = min(matched.scan.distinct.estimate, rows)
    resources, values = table.pieces.runner.resources, rows * classes
    setting = matched.ladder.rungs[0]
    profiles, merging = _profiles(matched, setting)
    steps, certain, possible = _steps(matched, setting, profiles, merging)
    memory = sizing.cluster_memory(resources)
    grouping = matched.strata.grouping
    stored_rows = sum(sum(grouping.bins[i].sizes) for i in grouping.stored)
    by_row = classes > 2 and setting.options.promise in ("strict", "slack")
    shuffled = sizing.shuffle_bytes(rows, stored_rows, classes, by_row) * bool(matched.columns.by)
    on_disk, held = (shuffled, 0) if grouping.cache.is_on_disk else (0, shuffled)
    spilled, may_spill = (
        int(on_disk + max(held + per_value * values - memory, 0))
        for per_value in (certain, possible)
    )
    repeats = distinct < MOST_DICTIONARY_ROWS
    per_result = _TEXT_PER_NUMBER if destination.kind == "csv" else 2 if repeats else 8
    output_bytes = request.source.stored_bytes + per_result * values
    if destination.kind != "folder" and len(table.sizes) > 1:
        output_bytes *= 2  # the parts, and the file that joins them

    warnings = list(matched.notes)
    if isinstance(destination.output, Path):
        _require_space("The output", output_bytes, destination.output, "Choose another --output")
    if not request.cluster.is_joined:  # Joined workers spill to disks of their own.
        scratch = request.local_scratch
        _require_space("Spilled state", spilled, scratch, "Choose another --scratch")
        if may_spill > free_bytes(scratch):
            warnings.append(
                f"If it comes to distributed sweeps, they need about {in_units(may_spill)} of "
                f"scratch space, and {in_units(free_bytes(scratch))} is free."
            )
    return Plan(
        rows=rows,
        classes=classes,
        strata=int((matched.scan.stratum_rows > 0).sum()),
        distinct_rows=distinct,
        partitions=len(table.sizes),
        partition_rows=max(table.sizes),
        engine=table.pieces.runner.name,
        workers=resources.workers,
        steps=steps,
        worker_bytes=sizing.require_tasks_fit(table.limits, max(table.sizes), resources),
        worker_limit=resources.memory,
        scratch_bytes=spilled,
        output_bytes=output_bytes,
        seconds=_seconds(matched, setting, profiles),
        warnings=warnings,
    )


def _steps(
    matched: MatchedTable, setting: Setting, profiles: dict[int, Profile], merging: bool
) -> tuple[list[str], float, float]:
    """The steps in words, and the bytes of state a value that they need, and may need."""
    classes, resources = len(matched.columns.classes), matched.scores.runner.resources
    grouping, steps = matched.strata.grouping, []
    batches = [grouping.bins[i] for i in grouping.batches()]
    if matched.columns.by:
        small = sum(len(b.strata) for b in batches)
        steps = ["group rows by stratum", f"batch {small:,} small strata in {len(batches):,} tasks"]
    if matched.margins:
        raking = f"rake to {len(matched.margins.margins)} margins, which gives each cell its totals"
        steps.insert(1, raking)
    if matched.options.order == "auto" and classes > 2:
        steps.append("rake, to judge whether an order does harm")
    steps += ["find the bands"] * (matched.options.promise == "bands")
    if setting.batched_rows:
        steps.append(f"solve strata of up to {setting.batched_rows:,} rows together")
    steps += ["merge identical rows"] * merging
    tries_affine = matched.options.solver == "auto" and matched.options.method == "project"
    steps += ["take the affine table, if its gap is small enough"] * tries_affine
    certain = possible = 0.0
    for whole, place in (True, "as one task"), (False, "across partitions"):
        if not (alike := [profile for profile in profiles.values() if profile.whole == whole]):
            continue
        names = {solver.name for profile in alike for solver in solvers_for(profile)}
        solvers = [solver for solver in SOLVERS if solver.name in names]
        steps.append(f"{place}, " + "; failing that, ".join(solver.words for solver in solvers))
        rows = max(profile.rows for profile in alike)
        if whole:  # A worker with several threads solves as many batches at once.
            largest = sorted((max(b.sizes) for b in batches), reverse=True)[: resources.slots]
            sizing.require_solve_fits(max(rows, sum(largest)), classes, resources)
        else:
            state = (sizing.SWEEP_STATE_PER_VALUE + _SNAPSHOTS_PER_VALUE) * rows / matched.scan.rows
            certain, possible = state * solvers[0].memory, state * solvers[-1].memory
    for rung in matched.rungs[1:]:
        how = f"keep {rung.bands} bands under KL" if rung.bands else "rake"
        steps.append(f"where that does harm, {how}")
    return steps, certain, possible


def _seconds(matched: MatchedTable, setting: Setting, profiles: dict[int, Profile]) -> float:
    sizes, resources = (
        [n for n in matched.scan.stratum_rows.tolist() if n],
        matched.scores.runner.resources,
    )
    slots = max(1, resources.slots * resources.workers)
    each = {n: solving_seconds(table, n <= setting.batched_rows) for n, table in profiles.items()}
    longest = max((each[n] for n, table in profiles.items() if table.whole), default=0.0)
    files = file_seconds(matched.scan.rows * len(matched.columns.classes), len(sizes))
    return files / min(slots, len(matched.scores)) + max(
        sum(each[n] for n in sizes) / slots, longest
    )


def _profiles(matched: MatchedTable, setting: Setting) -> tuple[dict[int, Profile], bool]:
    """One for each size of stratum, as `run` will find it, and whether any rows are merged."""
    classes, distinct = len(matched.columns.classes), matched.scan.distinct.estimate
    large = {int(matched.scan.stratum_rows[s]) for s in matched.strata.grouping.sliced()}
    profiles, merging = {}, False
    for rows in set(matched.scan.stratum_rows.tolist()) - {0}:
        extent = Extent(rows, 0.0, min(distinct, rows))
        if merging_pays(extent, classes, setting):
            # The count is an estimate, so a near miss of qp's limit is left for `run` to judge.
            rows = int(extent.distinct_rows * (0.95 if matched.options.solver == "qp" else 1))
            merging = True
        own = matched.scores if extent.rows in large else matched.scores.subset([0])
        profiles[extent.rows] = profile_of(rows, classes, own, setting)
    return profiles, merging


def _require_space(what: str, needed: int, place: Path, remedy: str) -> None:
    if needed > (free := free_bytes(place)):
        raise InputError(
            f"{what} needs about {in_units(needed)}, but the disk of {place} has "
            f"{in_units(free)} free. {remedy}, or make room."
        )
