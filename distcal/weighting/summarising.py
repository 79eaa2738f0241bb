"""From what was measured on the weights to their status and their summary."""

from typing import Any

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.notes import coded
from distcal.weighting.cautions import Cautions, missing_answers
from distcal.weighting.census import Census
from distcal.weighting.estimating import Estimates
from distcal.weighting.measuring import Weighed, histogram_edges, kish
from distcal.weighting.population_totals import PopulationTotals
from distcal.weighting.solving import Calibration
from distcal.weighting.summary import WeightsStatus, WeightsSummary

_MOST_DRIVERS, _RAISED = 5, 1.001
_ROUNDING = 1e-12  # of a weight divided by its starting weight


def summarise_weights(
    census: Census,
    population: PopulationTotals,
    solved: Calibration,
    found: Weighed,
    typical: Vector,
    estimates: Estimates | None,
    options: dict[str, Any],
) -> WeightsSummary:
    columns, table, strata = census.columns, census.table, population.spans[0]
    before, rows = census.before, census.counts.astype(int)
    unwritten = (estimates or found).totals[len(found.totals) :]
    errors = np.abs(population.limits.errors(np.vstack([found.totals, unwritten])))
    after = found.totals[0]
    worst, off_before = errors.max(axis=0), np.abs(population.limits.errors(before))
    status, cause = _status(census, population, solved, found, errors, options["tol"])
    sums = np.vstack([found.kish[:2], before[strata], found.kish[2:], after[strata]])
    (was, effective_before), (effect, effective) = (kish(*own) for own in np.split(sums.sum(1), 2))

    levels = _level_records(population, rows, before, after, found.largest)
    drivers = _drivers(population, before, after, found.largest)
    notes = [*census.notes, *population.notes, *missing_answers(census, population, after)]
    if status == "converged":
        notes += Cautions(census, population, solved.link, found, typical).notes(sums)
    at_bounds = [
        dict(zip(("low", "high"), own, strict=True))
        for own in found.at_bounds.reshape(2, 2).tolist()
    ]
    return WeightsSummary(
        status=status,
        method=solved.link.method,
        engine=table.pieces.runner.name,
        partitions=len(table.sizes),
        rows=int(rows[strata].sum()),
        skipped_rows=sum(table.sizes) - int(rows[strata].sum()),
        cells=census.levels.shape[1],
        iterations=solved.steps,
        numeric_passes=solved.passes,
        max_error=float(worst.max()),
        allowed_error=options["tol"],
        design_effect=float(effect),
        effective_rows=float(effective),
        design_effect_before=float(was),
        effective_rows_before=float(effective_before),
        weight_range=[found.least, float(found.largest.max())],
        factor_range=[float(found.least_factor[0]), float(found.most_factor[0])],
        factor_histogram={
            "edges": histogram_edges(solved.span).tolist(),
            "rows": found.histogram.tolist(),
        },
        rows_at_bounds=options["bounds"] and at_bounds[0],
        rows_at_weight_bounds=options["weight_bounds"] and at_bounds[1],
        missing_answers=census.missing,
        households=census.households,
        replication=_replication(census, options["replicate_scale"]),
        estimates=estimates.records if estimates else [],
        negative_weights=int(found.negative.sum()),
        replicates=columns.replicates[: len(columns.results) - 1],
        totals_before=dict(zip(columns.results, census.cells.start.sum(1).tolist(), strict=False)),
        totals_after=dict(
            zip(columns.results, found.totals[:, strata].sum(1).tolist(), strict=True)
        ),
        margins=[
            {
                "source": margin.name,
                "by": list(margin.by),
                "numeric": margin.numeric,
                "households": margin.households,
                "levels": int(np.count_nonzero(rows[own] * ~census.gaps[own])),
                "error_before": float(off_before[own].max()),
                "max_error": float(worst[own].max()),
                "moved": moved,
            }
            for margin, own, moved in zip(
                population.margins, population.spans, population.moved, strict=True
            )
            if not margin.is_blank.all()
        ],
        drivers=[levels[t] for t in drivers],
        levels=list(levels.values()),
        strata=_stratum_records(population, rows, sums, worst),
        warnings=[*notes, *(estimates.notes if estimates else []), *coded("not_converged", cause)],
        options=options,
        input_fingerprint=f"{census.fingerprint:016x}",
        targets_source=[population.margins[m].name for m in population.stated],
    )


def _replication(census: Census, scale: float | None) -> dict[str, Any] | None:
    if census.design is not None:
        return census.design.record
    count = len(census.columns.given)
    return None if scale is None else {"scheme": "given", "count": count, "scales": [scale] * count}


def _status(
    census: Census,
    population: PopulationTotals,
    solved: Calibration,
    found: Weighed,
    errors: Matrix,
    tol: float,
) -> tuple[WeightsStatus, list[str]]:
    names, link = census.columns.results, solved.link
    if not errors.max() <= tol:
        wider = ", or widen the bounds" * (link.high < np.inf or link.bounds_weights)
        column, total = divmod(int(errors.argmax()), errors.shape[1])
        name = names[column] if column < len(names) else census.replicate(column)
        return "iteration_limit", [
            f"In {name}, {population.named(total)} is missed by {errors.max():.1e} of "
            f"itself, and --tol allows {tol:.1e}. Raise --tol{wider}."
        ]
    least, most = found.least_factor.min(), found.most_factor.max()
    if least < link.low * (1 - _ROUNDING) or most > link.high * (1 + _ROUNDING):
        return "iteration_limit", [f"The factors run from {least:g} to {most:g}, past --bounds."]
    if found.least < link.lightest or found.largest.max() > link.heaviest:
        span = f"{found.least:g} to {found.largest.max():g}"
        return "iteration_limit", [f"The weights run from {span}, past --weight-bounds."]
    if found.negative.any():
        main, others = found.negative[0], found.negative[1:]
        counts = [f"{main:,} in {names[0]}"] * bool(main)
        counts += [f"{others.sum():,} in {np.count_nonzero(others):,} replicates"] * bool(
            others.any()
        )
        return "negative_weights", [
            f"The linear method gives negative weights: {' and '.join(counts)}, with factors down "
            f"to {least:.3g}. Use --method raking, or add --bounds, or merge small levels."
        ]
    return "converged", []


def _level_records(
    population: PopulationTotals, rows: Any, before: Vector, after: Vector, largest: Vector
) -> dict[int, dict[str, Any]]:
    """For each total that has rows, by its number. None stands for no limit."""
    parts, spans = population.limits.parts_at(after), population.spans
    low, high = (
        np.where(np.isinf(own), np.array(None), own * parts) for own in population.limits[:2]
    )
    arrays = rows, low, high, before, after, largest
    names = "rows", "low", "high", "before", "after", "largest_weight"
    figures = list(zip(*(array.tolist() for array in arrays), strict=True))
    return {
        t: {"margin": m, "level": dict(zip(margin.by, key, strict=True))}
        | dict(zip(names, figures[t], strict=True))
        | ({"missing": True} if population.gaps[t] else {})
        for m, (margin, own) in enumerate(
            (population.margins[m], spans[m]) for m in population.stated
        )
        for t, key in enumerate(margin.keys, own.start)
        if figures[t][0]
    }


def _drivers(
    population: PopulationTotals, before: Vector, after: Vector, largest: Vector
) -> list[int]:
    """Of the levels that rose more than their stratum did, those that hold the largest weights."""
    growth = after / np.where(before > 0, before, np.inf)
    raised = np.flatnonzero(
        population.are_stated_levels & (growth > _RAISED * growth[population.limits.stratum])
    )
    return list(raised[np.lexsort((-growth[raised], -largest[raised]))][:_MOST_DRIVERS].tolist())


def _stratum_records(
    population: PopulationTotals, rows: Any, sums: Matrix, errors: Vector
) -> list[dict[str, Any]]:
    strata, worst = population.margins[0], np.zeros(sums.shape[1])
    np.maximum.at(worst, population.limits.stratum, errors)
    arrays = rows[: len(worst)], sums[2], sums[5], *kish(*sums[3:]), worst
    names = "rows", "before", "after", "design_effect", "effective_rows", "max_error"
    return [
        {"stratum": dict(zip(strata.by, key, strict=True))} | dict(zip(names, own, strict=True))
        for key, *own in zip(strata.keys, *(array.tolist() for array in arrays), strict=True)
        if strata.by and own[0]
    ]
