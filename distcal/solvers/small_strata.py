"""Thousands of small strata, each solved in a compiled loop.

On a few hundred rows, the chunked solver spends nearly all its time in Python. This loop calls the
same kernels and follows the same `schedule`, on whole arrays. It covers strict order, bands with
free ties, and raking. A stratum that it does not certify is left for the chunked solver.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels import boxes, factors
from distcal.kernels.arrays import (
    Integers,
    Matrix,
    PerStratum,
    Positions,
    Vector,
    compiled,
    copy_into,
    shared,
)
from distcal.kernels.bins import as_units, sorted_bands
from distcal.kernels.chains import tie_groups_of
from distcal.kernels.factors import FLOOR
from distcal.kernels.isotonic import average_groups, pav, sort_groups, take_into
from distcal.kernels.newton import MOST_PASSES, first_search, next_search
from distcal.kernels.sums import (
    clipped_sums,
    dot,
    half_squares,
    mass_and_total_above,
    scatters,
    weighted_sums,
)
from distcal.problem import euclidean, kl
from distcal.problem.chunks import Iterate, Rows, Scores
from distcal.problem.maps import apply_affine, shift_logits, steepest_slope
from distcal.problem.problem import LEAST_WEIGHT, row_shortfall
from distcal.solvers import rake, schedule
from distcal.solvers.admm import blend, row_penalties, start_at
from distcal.solvers.certificate import lagrangian, relative_gap
from distcal.solvers.feasibility import STILL_ZERO, lifted
from distcal.solvers.fixed_cuts import LARGEST_STEPS, TOTAL_PASSES
from distcal.solvers.schedule import EpochEnd, Pace

_MOST_SWEEPS = 2_000


class Asked(NamedTuple):
    """What is the same for every stratum."""

    by_factors: bool
    raking: bool
    bands: int
    free_ties: bool
    equal_ties: bool
    gap: float
    tol: float
    max_iter: int
    pace: Pace


class _Stratum(NamedTuple):
    rows: Rows
    shares: Vector
    totals: Vector
    asked: Asked
    order: Positions  # (classes, rows). Sweeps rearrange it within free ties.
    tie_groups: Integers  # (classes, groups, 2), padded with empty groups
    work: Matrix
    starts: Positions


class _Best(NamedTuple):
    table: Matrix
    cost: float
    u: Vector
    bound: tuple[float, float, float]


@compiled
def stratum_bands(keys: Matrix, weight: Vector, ends: Integers, count: int) -> Matrix:
    """Every value's band within its stratum, as `find_bands` would give it."""
    bands = np.empty_like(keys)
    for s in range(len(ends)):
        own = slice(ends[s - 1] if s else 0, ends[s])
        units = as_units(weight[own], weight[own].max(), len(weight[own]))
        for j in range(len(keys)):
            order = np.argsort(keys[j, own], kind="mergesort")
            ranked = sorted_bands(keys[j, own][order], units[order], count)
            for k in range(len(order)):
                bands[j, own.start + order[k]] = ranked[k]
    return bands


@compiled
def solve_strata(
    scores: Scores,
    ends: Integers,
    shares: Matrix,
    asked: Asked,
    saved: Matrix | None,
    out: Matrix,
    found: PerStratum,
) -> NDArray[np.bool_]:
    """Fill in each stratum's evidence, and say which are done. With bands, they are the keys.

    `out` gets the tables, and below them the rows' multipliers. `saved` is empty, or an earlier
    attempt's `out`, which is certified afresh. It is None if no sweeps are wanted, which spares
    compiling them.
    """
    done = np.zeros(len(ends), np.bool_)
    for s in range(len(ends)):
        own, evidence = slice(ends[s - 1] if s else 0, ends[s]), found[s]
        p, unit = scores.p[:, own].copy(), scores.weight[own].mean()
        w = np.maximum(scores.weight[own] / unit, LEAST_WEIGHT)
        means, depth = weighted_sums(p, w) / w.sum(), np.empty(len(p))
        for j in range(len(p)):
            means[j] = min(max(means[j], p[j].min()), p[j].max())
            depth[j] = means[j] - p[j].min()
        slope, evidence["limiting_class"] = steepest_slope(depth, shares[s])
        affine = np.empty_like(p)
        apply_affine(p, slope, means, shares[s], affine)
        t = _stratum(Rows(p, w, affine.sum(axis=0)), scores.keys[:, own], shares[s], asked)
        best = _Best(affine, _cost(t, affine), np.zeros(len(w)), (0.0, 0.0, 0.0))
        state = start_at(_link(t, affine))
        if asked.raking:
            state, evidence["sweeps"], done[s] = _raked(t, means, 0.0)
            copy_into(out[:-1, own], state.z)
            continue
        if asked.by_factors:
            state = _raked(t, means, FLOOR)[0]
            evidence["raked_scatter"] = unit * scatters(state.z, shares[s], w).sum()
            state = Iterate(_link(t, state.z), state.u, state.c, state.u_sum)
        best = _with_bound(t, best, state.u)[0]
        if saved is None:
            shifted = shift_logits(p, math.exp(state.c[0] - state.c[1]), 0.0)
            best = _Best(shifted, _cost(t, shifted), best.u, best.bound)
            done[s] = _error(t, shifted) <= asked.tol and _certified(t, best)
        else:
            if saved.size:
                best = _with_table(
                    t, _with_bound(t, best, saved[-1, own].copy())[0], saved[:-1, own].copy()
                )
            if not _certified(t, best):
                best, evidence["sweeps"], evidence["feasibility_sweeps"] = _admm(
                    t, best, state, affine, means, slope
                )
            done[s] = _certified(t, best)
        q = kl.with_zeros(p, best.table, shares[s], asked.tol) if asked.by_factors else best.table
        copy_into(out[:-1, own], np.minimum(q, 1.0))
        copy_into(out[-1, own], best.u)
        evidence["bound"], evidence["lent_weight"] = (
            unit * best.bound[0],
            unit * w[w == LEAST_WEIGHT].sum(),
        )
        evidence["row_sensitivity"] = unit * best.bound[1]
        evidence["share_sensitivity"] = unit * best.bound[2]
    return done


@shared
def _stratum(rows: Rows, keys: Matrix, shares: Vector, asked: Asked) -> _Stratum:
    classes, count = keys.shape
    order, groups = (
        np.empty((classes, count), np.uint32),
        np.zeros((classes, count // 2, 2), np.int64),
    )
    most = 0
    for j in range(0 if asked.raking else classes):
        copy_into(order[j], np.argsort(keys[j], kind="mergesort"))
        own = tie_groups_of(keys[j][order[j]])
        copy_into(groups[j], own)
        most = max(most, len(own))
    work, starts = np.empty((4, count)), np.empty(count + 1, np.uint32)
    totals = shares * rows.w.sum()
    return _Stratum(rows, shares, totals, asked, order, groups[:, :most].copy(), work, starts)


@shared
def _admm(
    t: _Stratum, best: _Best, state: Iterate, affine: Matrix, means: Vector, slope: float
) -> tuple[_Best, int, int]:
    """As `AdmmSolver.solve`. It also returns the sweeps, and those of the last phase."""
    p, u, weight, gap = _link(t, t.rows.p), state.u, t.rows.w.sum(), t.asked.gap
    pace, aim = t.asked.pace, schedule.first_aim(gap, t.asked.pace)
    rho = 1.0 if t.asked.by_factors else schedule.first_rho(len(u), slope, pace)
    sweeps, feasibility_sweeps, failures, last = 0, 0, 0, np.inf
    while sweeps < min(t.asked.max_iter, _MOST_SWEEPS) and not _certified(t, best):
        count = schedule.epoch_end(sweeps, t.asked.max_iter, t.asked.pace) - sweeps
        m = row_penalties(t.rows, u, np.abs(u).mean(), rho)
        state, x = _sweeps(t, p, Iterate(state.z, state.u, state.c, 0 * u), m, count)
        u, sweeps = schedule.smoothed(u, state, count), sweeps + count
        offered = state.u_sum / count if pace.near_affine else u
        if pace.near_affine:
            factor = schedule.damping(schedule.slope_forces(t.rows, x, state.z, m, means), sweeps)
            state = Iterate(state.z, factor * state.u, state.c, state.u_sum)
        best, bound = _with_bound(t, best, offered)
        correction, infeasibility = schedule.residual_costs(t.rows, x, offered, state)
        epoch = EpochEnd(_cost(t, x), 0.0, bound, correction, infeasibility)
        has_cuts = False
        if (
            t.asked.bands
            and relative_gap(schedule.likely_cost(epoch), best.bound[0], weight) <= gap
        ):
            within, has_cuts = _within_cuts(t, x, state.c, 0.0, TOTAL_PASSES)
            best = _with_table(t, best, within) if has_cuts else best
        if _certified(t, best):
            break
        if schedule.is_within(aim / (9 if has_cuts else 1), epoch, best.bound[0], weight):
            z = factors.rising_exp(state.z) if t.asked.by_factors else state.z
            budget = schedule.budget_inside(gap, epoch, best.bound[0], pace)
            feasible, count = _feasible(t, z, affine, budget, failures)
            if t.asked.bands:  # as `_under_own_cuts`
                within, has_cuts = _within_cuts(t, feasible, state.c, t.asked.tol, MOST_PASSES)
                feasible = within if has_cuts else feasible
            best, feasibility_sweeps = _with_table(t, best, feasible), feasibility_sweeps + count
            failures, aim = failures + 1, aim / 3
        else:
            rho, last = schedule.rebalanced(rho, epoch, last, sweeps, pace), infeasibility
    return best, sweeps, feasibility_sweeps


@shared
def _sweeps(
    t: _Stratum, near: Matrix, state: Iterate, m: Vector, count: int
) -> tuple[Iterate, Matrix]:
    """As `admm.run_sweeps`."""
    rows = t.rows
    mass, mobility, totals = rows.w + m, euclidean.mobility_of(rows, m), kl.reachable(t.totals)
    y, x = np.empty_like(near), np.empty_like(near)
    for _ in range(count):
        blend(near, state.z, state.u, state.c, rows.w, m, y)
        _column_step(t, y, mass, x)
        if t.asked.by_factors:
            response = kl.row_response(rows, state.z, x, m)
            state = kl.normalising_step(rows, state, x, m, response, totals)
            continue
        shift = euclidean.class_step(t.totals - clipped_sums(x, rows.w, 0.0), mobility)
        z, u = np.empty_like(x), np.empty_like(m)
        euclidean.relax_and_project(
            x, state.z, state.u, shift, rows.sums, rows.w, m, 0, len(m), z, u
        )
        state = Iterate(z, u, state.c + shift, state.u_sum + u)
    return state, _inverse_link(t, x)


@shared
def _column_step(t: _Stratum, y: Matrix, mass: Vector, out: Matrix) -> None:
    ranked, masses = t.work[0], t.work[1]
    for j in range(len(y)):
        take_into(y[j], t.order[j], ranked)
        take_into(mass, t.order[j], masses)
        if t.asked.equal_ties:
            average_groups(ranked, masses, t.tie_groups[j])
        elif t.asked.free_ties:
            sort_groups(ranked, masses, t.order[j], t.tie_groups[j])
        pav(ranked, t.order[j], masses, out[j], t.work[2], t.work[3], t.starts)


@shared
def _feasible(
    t: _Stratum, z: Matrix, affine: Matrix, budget: float, failures: int
) -> tuple[Matrix, int]:
    """As `make_feasible`, with its sweeps. A table that it gives up on is not feasible."""
    interior, sweeps = lifted(affine, t.shares, t.rows.sums, t.asked.pace), 0
    if t.asked.by_factors:
        interior = np.where((t.rows.p == 0) & (z < STILL_ZERO), z, interior)
    slope = dot(((_link(t, z) - _link(t, t.rows.p)) * (interior - z)).sum(axis=0), t.rows.w)
    step = schedule.first_step_inside(slope, _cost(t, interior) - _cost(t, z), budget)
    while True:
        state, errors = start_at(_link(t, (1 - step) * z + step * interior)), [np.inf]
        while not schedule.stalled(errors[1:], failures, t.asked.pace):
            count = t.asked.pace.sweeps
            m = row_penalties(t.rows, state.u, np.abs(state.u).mean(), schedule.FEASIBILITY_PENALTY)
            state, x = _sweeps(t, state.z, state, m, count)
            sweeps += count
            errors.append(_error(t, x))
            if errors[-1] <= t.asked.tol:
                return x, sweeps
        if step == 1.0 or sweeps > _MOST_SWEEPS:
            return x, sweeps
        z, step = factors.rising_exp(state.z) if t.asked.by_factors else state.z, min(1.0, 2 * step)


@shared
def _within_cuts(
    t: _Stratum, x: Matrix, c: Vector, miss: float, passes: int
) -> tuple[Matrix, bool]:
    """As `offer_within_cuts`, if rows may `miss` their sums by so much.

    Band 0 is for zeros that have not risen.
    """
    (p, w, sums), by_factors, bands = t.rows, t.asked.by_factors, np.empty(x.shape, np.uint16)
    for j in range(len(x)):
        groups, band, g = t.tie_groups[j], 0, 0
        for k in range(len(w)):
            g += g + 1 < len(groups) and groups[g, 1] <= k
            band += not (len(groups) > 0 and groups[g, 0] < k < groups[g, 1])
            i = t.order[j, k]
            bands[j, i] = (
                0 if by_factors and band == 1 and p[j, i] == 0 and x[j, i] < STILL_ZERO else band
            )
    cuts = boxes.cuts_between(*boxes.band_ranges(x, bands, t.asked.bands + 1))
    cuts[:, 1] = 0.0
    if boxes.margins(bands, cuts, sums).min() < -miss:
        cuts = boxes.widened(cuts, bands, sums, by_factors)
    search, tolerance = first_search(c), t.asked.tol / 2 * w.sum()
    for _ in range(passes if boxes.margins(bands, cuts, sums).min() >= -miss else 0):
        x = boxes.solve_rows(p, bands, cuts, search.trial, sums, by_factors)[0]
        slopes, largest = (
            boxes.slopes_of_totals(x, bands, cuts, w, by_factors),
            LARGEST_STEPS[int(by_factors)],
        )
        search = next_search(search, t.totals, weighted_sums(x, w), slopes, tolerance, largest)
        if search.done:
            break
    return x, bool(np.abs(search.missing).max() <= tolerance)


@shared
def _raked(t: _Stratum, means: Vector, floor: float) -> tuple[Iterate, int, bool]:
    """As `Raking`: its table and multipliers, its passes, and whether it met the totals."""
    (p, w, _), search = t.rows, first_search(rake.first_logs(t.shares, means))
    tolerance, passes = t.asked.tol * w.sum() / (2 if floor else 1), 0
    while not search.done and passes <= (
        MOST_PASSES if floor else min(t.asked.max_iter, MOST_PASSES)
    ):
        q = factors.raked(p, rake.factors_of(search.trial, t.shares, floor), floor)[0]
        slopes, passes = factors.softmax_slopes(q, w), passes + 1
        search = next_search(
            search, t.totals, weighted_sums(q, w), slopes, tolerance, rake.LARGEST_STEP
        )
    scaling = rake.factors_of(search.best, t.shares, floor)
    u = rake.raking_multipliers(t.rows, scaling, floor, search.best.max())
    state = Iterate(factors.raked(p, scaling, floor)[0], u, search.best, 0 * w)
    return state, passes, bool(np.abs(search.missing).max() <= tolerance)


@shared
def _with_bound(t: _Stratum, best: _Best, u: Vector) -> tuple[_Best, float]:
    """As `Incumbent.offer_multipliers`."""
    rows, fit = t.rows, np.empty_like(t.rows.p)
    _column_step(t, _link(t, rows.p) + u / rows.w, rows.w, fit)
    c = np.full(len(fit), 0.0 if t.asked.by_factors else np.inf)
    for _ in range(euclidean.SHIFT_STEPS):
        if t.asked.by_factors:
            c, settled = kl.next_log_shifts(
                c, kl.free_and_capped(rows, fit, c), kl.reachable(t.totals)
            )
        else:
            c, settled = euclidean.next_shifts(c, mass_and_total_above(fit, rows.w, -c), t.totals)
        if settled:
            break
    x = _inverse_link(t, fit + c.reshape(-1, 1))
    bound = lagrangian(rows, x, u, c, t.shares, _cost(t, x))
    return _Best(best.table, best.cost, u, bound) if bound[0] > best.bound[0] else best, bound[0]


@shared
def _with_table(t: _Stratum, best: _Best, table: Matrix) -> _Best:
    """As `Incumbent.offer_table`."""
    cost = _cost(t, table)
    if _error(t, table) <= t.asked.tol and cost < best.cost:
        return _Best(table, cost, best.u, best.bound)
    return best


@shared
def _certified(t: _Stratum, best: _Best) -> bool:
    return relative_gap(best.cost, best.bound[0], t.rows.w.sum()) <= t.asked.gap


@shared
def _error(t: _Stratum, q: Matrix) -> float:
    share_error = np.abs(weighted_sums(q, t.rows.w) - t.totals).max() / t.rows.w.sum()
    return float(max(np.abs(row_shortfall(t.rows, q)).max(), share_error))


@shared
def _cost(t: _Stratum, q: Matrix) -> float:
    p, w, _ = t.rows
    return factors.divergence(p, q, w) if t.asked.by_factors else half_squares(p, q, w)


@shared
def _link(t: _Stratum, q: Matrix) -> Matrix:
    return np.log(np.maximum(q, FLOOR)) if t.asked.by_factors else q


@shared
def _inverse_link(t: _Stratum, y: Matrix) -> Matrix:
    return factors.rising_exp(y) if t.asked.by_factors else np.maximum(y, 0.0)
