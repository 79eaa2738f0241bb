"""From what was measured on the weights to their status and their summary."""

from typing import Any

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.notes import coded
from distcal.weighting.census import Census
from distcal.weighting.measuring import Weighed, histogram_edges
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
    options: dict[str, Any],
) -> WeightsSummary:
    columns, table, strata = census.columns, census.table, population.spans[0]
    before, rows = census.before, census.by_total(census.sums[0]).astype(int)
    errors, after = np.abs(population.limits.errors(found.totals)), found.totals[0]
    worst, off_before = errors.max(axis=0), np.abs(population.limits.errors(before))
    status, cause = _status(census, population, solved, found, errors, options["tol"])
    sums = np.vstack([found.kish[:2], before[strata], found.kish[2:], after[strata]])
    (was, effective_before), (effect, effective) = (_kish(*own) for own in np.split(sums.sum(1), 2))

    levels = _level_records(population, rows, before, after, found.largest)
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
        rows_at_bounds=options["bounds"]
        and dict(zip(("low", "high"), found.at_bounds.tolist(), strict=True)),
        negative_weights=int(found.negative.sum()),
        replicates=columns.replicates,
        totals_before=dict(zip(columns.results, census.cells.start.sum(1).tolist(), strict=True)),
        totals_after=dict(
            zip(columns.results, found.totals[:, strata].sum(1).tolist(), strict=True)
        ),
        margins=[
            {
                "source": margin.name,
                "by": list(margin.by),
                "numeric": margin.numeric,
                "levels": int(np.count_nonzero(rows[own])),
                "error_before": float(off_before[own].max()),
                "max_error": float(worst[own].max()),
                "moved": moved,
            }
            for margin, own, moved in [
                *zip(population.margins, population.spans, population.moved, strict=True)
            ][1:]
        ],
        drivers=[levels[t] for t in _drivers(population, before, after, found.largest)],
        levels=list(levels.values()),
        strata=_stratum_records(population, rows, sums, worst),
        warnings=[*census.notes, *population.notes, *coded("not_converged", cause)],
        options=options,
        input_fingerprint=f"{census.fingerprint:016x}",
        targets_source=[margin.name for margin in population.margins[1:]],
    )


def _kish(rows: Any, squares: Any, total: Any) -> tuple[Any, Any]:
    """The design effect of unequal weights, and the effective sample size. Both are 0 for none."""
    effective = total**2 / np.where(squares > 0, squares, 1.0)
    return rows / np.where(effective > 0, effective, np.inf), effective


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
        wider = ", or widen --bounds" * (link.high < np.inf)
        column, total = divmod(int(errors.argmax()), errors.shape[1])
        return "iteration_limit", [
            f"In {names[column]}, {population.named(total)} is missed by {errors.max():.1e} of "
            f"itself, and --tol allows {tol:.1e}. Raise --tol{wider}."
        ]
    least, most = found.least_factor.min(), found.most_factor.max()
    if least < link.low * (1 - _ROUNDING) or most > link.high * (1 + _ROUNDING):
        return "iteration_limit", [f"The factors run from {least:g} to {most:g}, past --bounds."]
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
    low, high = (np.where(np.isinf(own), np.array(None), own) for own in population.limits[:2])
    arrays = rows, low, high, before, after, largest
    names = "rows", "low", "high", "before", "after", "largest_weight"
    figures = list(zip(*(array.tolist() for array in arrays), strict=True))
    return {
        t: {"margin": m, "level": dict(zip(margin.by, key, strict=True))}
        | dict(zip(names, figures[t], strict=True))
        for m, (margin, own) in enumerate(
            zip(population.margins[1:], population.spans[1:], strict=True)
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
        population.are_counts & (growth > _RAISED * growth[population.limits.stratum])
    )
    return list(raised[np.lexsort((-growth[raised], -largest[raised]))][:_MOST_DRIVERS].tolist())


def _stratum_records(
    population: PopulationTotals, rows: Any, sums: Matrix, errors: Vector
) -> list[dict[str, Any]]:
    strata, worst = population.margins[0], np.zeros(sums.shape[1])
    np.maximum.at(worst, population.limits.stratum, errors)
    arrays = rows[: len(worst)], sums[2], sums[5], *_kish(*sums[3:]), worst
    names = "rows", "before", "after", "design_effect", "effective_rows", "max_error"
    return [
        {"stratum": dict(zip(strata.by, key, strict=True))} | dict(zip(names, own, strict=True))
        for key, *own in zip(strata.keys, *(array.tolist() for array in arrays), strict=True)
        if strata.by and own[0]
    ]
