"""Running the solvers that apply, on one stratum or on a batch, to get maps and evidence."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, PerStratum, Vector
from distcal.kernels.strata import by_row, numbers_of
from distcal.kernels.sums import Moments
from distcal.problem.chunks import Chunked, Rows, Scores
from distcal.problem.formula import Form, Formula
from distcal.problem.maps import limiting_classes
from distcal.problem.problem import Problem
from distcal.problem.solved_map import Rules, SolvedMap
from distcal.progress import Observer
from distcal.solvers import logit_shift
from distcal.solvers.certificate import bound_without_order, zero_per_row
from distcal.solvers.evidence import EVIDENCE, Evidence, as_bits
from distcal.solvers.fixed_cuts import band_ranges
from distcal.solvers.incumbent import Incumbent, StoppingRule
from distcal.solvers.journal import Journal
from distcal.solvers.methods import (
    Profile,
    fits_interior,
    shifts_logits,
    solve_admm,
    solve_interior,
    solve_raking,
    solvers_for,
)


class Solution(NamedTuple):
    map: SolvedMap
    table: Chunked[Matrix] | None
    """The results of the strata that have no formula, if there are any."""
    evidence: PerStratum

    def results(self, scores: Chunked[Scores], ends: Chunked[Integers]) -> Chunked[Matrix]:
        if self.table is not None and (self.map.forms == Form.BY_ROW).all():
            return self.table
        return scores.view(_results, ends, self.map, self.table)


class Attained(NamedTuple):
    """What a checkpoint keeps of a batch."""

    table: Matrix
    """With the rows' multipliers below it."""
    formula: Formula | None
    sweeps: Integers
    """Those toward the optimum, and those of the last phase."""

    def select(self, strata: Integers, rows: Integers) -> "Attained":
        formula = self.formula and self.formula.select(strata)
        return Attained(self.table.take(rows, axis=1), formula, self.sweeps[:, strata])


def solve(problem: Problem, profile: Profile, journal: Journal, observe: Observer) -> Solution:
    """One stratum."""
    best = _start(problem, profile)
    _try_in_turn(best, profile, journal, observe)
    return _solution(best, profile, as_bits(best.path))


def solve_together(
    problem: Problem, profile: Profile, earlier: Attained | None, observe: Observer
) -> tuple[Solution, Attained]:
    """A batch of small strata. What an earlier attempt attained is certified afresh."""
    best = _start(problem, profile)
    problem.keep_rows()
    paths, rows = np.full(problem.strata, as_bits(best.path)), problem.rows
    if profile.options.method == "rake":
        solve_raking(best, profile, observe)
    else:
        if shifts_logits(profile.options, profile.classes):
            logit_shift.solve(best, observe)
            paths |= as_bits(["logit_shift"])
        if earlier is not None:
            best.offer_multipliers(rows.map(lambda _: earlier.table[-1]))
            best.offer_table(rows.map(lambda _: earlier.table[:-1]), earlier.formula)
        if not best.certified.all():
            best.offer_bound(bound_without_order(problem))
            paths |= ~best.certified * as_bits(["admm"])
            solve_admm(best, profile, observe)
        left = ~best.certified & fits_interior(profile, problem.row_count) & (not profile.is_brief)
        for stratum in np.flatnonzero(left & (best.steps_left > 0)):
            with best.within(np.arange(len(left)) == stratum) as (alone,):
                solve_interior(alone, profile, observe)
            paths[stratum] |= as_bits(["interior"])
    found = _solution(best, profile, paths)
    sweeps = np.array([found.evidence["iterations"], found.evidence["feasibility_sweeps"]])
    if earlier is not None:
        found.evidence["resumed_at"], sweeps = earlier.sweeps[0], np.maximum(sweeps, earlier.sweeps)
        found.evidence["iterations"], found.evidence["feasibility_sweeps"] = sweeps
        found.evidence["path"] |= (
            (sweeps[0] > 0) * (profile.options.method != "rake") * as_bits(["admm"])
        )
    stacked = best.table.sum(_stacked, best.u or rows.view(zero_per_row)).get()
    return found, Attained(stacked, best.formula, sweeps)


def _solution(best: Incumbent, profile: Profile, paths: Integers | int) -> Solution:
    problem, options, unit = best.problem, profile.options, best.problem.weight_unit
    evidence, distance = np.array([Evidence(0)] * problem.strata, EVIDENCE), problem.distance
    figures: dict[str, Any] = {"path": as_bits(["rake"])}  # Raking has no gap, and so no bound.
    if options.method != "rake":
        figures = {
            "path": paths,
            "gap_goal": profile.gap,
            "bound": best.bound.value * unit,
            "row_sensitivity": best.bound.row_sensitivity * unit,
            "share_sensitivity": best.bound.share_sensitivity * unit,
            "lent_weight": problem.lent_weight * unit,
            "feasibility_sweeps": best.feasibility_sweeps,
            "sample_rows": best.sample_rows,
            "resumed_at": best.resumed_at,
            "limiting_class": limiting_classes(problem.moments, problem.shares),
            "certified": best.certified,
            "cut_short": ~best.certified
            & fits_interior(profile, problem.row_count)
            & profile.is_brief,
        }
        if distance.by_factors and profile.judges_spread:
            raked = problem.rows.sum(_moments, best.raking.table).get()
            figures["raked_scatter"] = raked.scatter.sum(axis=1) * unit
    solved = _map(
        best, Rules(distance.by_factors, bool(options.bands), options.ties == "equal", options.tol)
    )
    knots = np.diff(solved.knots.starts[:: profile.classes])
    for name, values in (
        figures | {"iterations": best.iterations, "form": solved.forms, "knots": knots}
    ).items():
        evidence[name] = values
    if not (solved.forms == Form.BY_ROW).any():
        return Solution(solved, None, evidence)
    q = problem.rows.view(distance.settled, best.table, problem.shares, solved.negligible)
    return Solution(solved, q.view(np.minimum, 1.0), evidence)


def _map(best: Incumbent, rules: Rules) -> SolvedMap:
    problem, formula, moments = best.problem, best.formula, best.problem.moments
    # Any form fits rows that are all alike, and under KL new rows should then move by factors.
    alike = (moments.minimum == moments.maximum).all(axis=1) & (formula.forms == Form.AFFINE)
    if rules.by_factors and alike.any():
        logs = problem.distance.link(problem.shares) - problem.distance.link(problem.affine.means)
        formula = formula.placed(alike, Formula.of(Form.FLOORED, logs[alike]))
    keys = problem.engine.scores.view(attrgetter("keys"))
    ranges = band_ranges(problem, keys) if (formula.forms == Form.KNOTS).any() else None
    return SolvedMap.of(rules, formula, problem.affine, ranges)


def _results(scores: Scores, ends: Integers, solved: SolvedMap, table: Matrix | None) -> Matrix:
    q = solved.results(scores.p, scores.keys, numbers_of(ends))
    return q if table is None else np.where(by_row(solved.forms == Form.BY_ROW, ends), table, q)


def _start(problem: Problem, profile: Profile) -> Incumbent:
    options = profile.options
    return Incumbent(problem, StoppingRule(profile.gap, options.tol, options.max_iter))


def _stacked(table: Matrix, u: Vector) -> Matrix:
    return np.vstack([table, u])


def _moments(rows: Rows, table: Matrix) -> Moments:
    return Moments.of(table, rows.w, rows.ends)


def _try_in_turn(best: Incumbent, profile: Profile, journal: Journal, observe: Observer) -> None:
    def done() -> bool:
        return (
            profile.options.method != "rake"
            and profile.options.solver == "auto"
            and bool(best.certified)
        )

    for solver in solvers_for(profile):
        # A solver that keeps no state saves none, so it runs afresh before any is resumed.
        if solver.keeps_state and best.journal is not journal and not done():
            best.resume(journal)
        if solver.sweeps and not done():
            best.problem.keep_rows()
            best.offer_bound(bound_without_order(best.problem))
        finished = best.path[:-1] if best.interrupted else best.path
        if solver.name in finished or (done() and solver.name != "logit_shift"):
            continue
        if best.interrupted and solver.name != best.path[-1]:  # The saved job had no such step.
            continue
        if not best.steps_left or (profile.is_brief and solver.name == "interior"):
            break
        best.path = [*finished, solver.name]
        solver.run(best, profile, observe)
        if done() and best.formula.forms != Form.BY_ROW and not journal.outlasts_job:
            continue  # A lost worker needs no table saved, as the map gives it again.
        if best.warm_start is None and best.sweeps_left:  # At the limit, its own state must stay.
            best.save()
