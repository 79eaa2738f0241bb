"""A rough time for a job, from what `benchmarks/strata.py` and `benchmarks/scale.py` measured."""

from distcal.solvers.methods import Profile, solvers_for

# Seconds of one core: for each cell, and for each stratum however small.
_FILES, _SHUFFLE, _SUMMARY = 0.2e-6, 0.3e-6, 50e-6
_SOLVING = {
    "rake": (0.2e-6, 2e-3),
    "logit_shift": (0.1e-6, 2e-3),
    "sample": (0.05e-6, 8.0),
    "cuts": (0.8e-6, 3.0),
    "qp": (100e-6, 0.02),
}
_SWEEPING, _SWEEPING_BANDS, _SWEEPING_STRATUM = 5e-6, 1.5e-6, 0.03
_KL_FACTOR, _USUAL_GAP = 2.0, 0.01


def file_seconds(cells: int, strata: int) -> float:
    """To read, group, measure and write."""
    return cells * (_FILES + _SHUFFLE * (strata > 1)) + strata * _SUMMARY


def solving_seconds(table: Profile, compiled: bool) -> float:
    """If the first solver succeeds. Sweeps grow about as the root of 1 / gap."""
    options, first = table.options, solvers_for(table)[0].name
    if first in _SOLVING:
        per_cell, fixed = _SOLVING[first]
    else:
        harder = (_USUAL_GAP / table.gap) ** 0.5 * (_KL_FACTOR if options.distance == "kl" else 1)
        per_cell = harder * (_SWEEPING_BANDS if options.bands else _SWEEPING)
        fixed = harder * _SWEEPING_STRATUM
    return table.rows * table.classes * per_cell + (0.0 if compiled else fixed)
