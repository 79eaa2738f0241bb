"""A rough time for a job, from what `benchmarks/copies.py` measured."""

from distcal.solvers.methods import Profile, solvers_for

# Seconds of one core: two for each value, and one for each stratum.
_FILES, _SHUFFLE, _SUMMARY = 0.2e-6, 0.3e-6, 50e-6
_BANDS_FACTOR = 0.4
_USUAL_GAP = 0.01


def file_seconds(values: int, strata: int) -> float:
    """To read, group, measure and write."""
    return values * (_FILES + _SHUFFLE * (strata > 1)) + strata * _SUMMARY


def solving_seconds(profile: Profile, batched: bool) -> float:
    """If the first solver succeeds. Sweeps grow about as the root of 1 / gap."""
    options, solvers = profile.options, solvers_for(profile)
    first = next(solver for solver in solvers if not (batched and solver.name == "newton"))
    per_value, fixed = first.seconds
    if first.name in ("admm", "dykstra"):
        harder = (_USUAL_GAP / profile.gap) ** 0.5 * profile.distance.sweep_seconds
        per_value *= harder * (_BANDS_FACTOR if options.bands else 1)
        fixed *= harder
    return profile.rows * profile.classes * per_value + (0.0 if batched else fixed)
