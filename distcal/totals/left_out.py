"""Counts that were left out of a margin, and taking them out of a coarser one that includes them.

A county's votes include its absentee ballots. Once those are dropped from the precincts, they would
otherwise pass for the votes of the precincts that have not reported.
"""

from typing import NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.solvers.margins import sums_by_level
from distcal.tables.formats.names import folded
from distcal.tables.levels import loosely
from distcal.totals.coverage import Coverage
from distcal.totals.units import COUNT_SLACK, LIKE_RATES


class LeftOut(NamedTuple):
    place: dict[str, str]
    """Its level in each column that is known, however those are spelled."""
    counts: Vector

    @classmethod
    def of(cls, own: Coverage, counts: Matrix) -> "list[LeftOut]":
        """One for each level that has some."""
        names = list(map(folded, own.margin.by))
        return [
            cls(dict(zip(names, map(loosely, own.keys[s]), strict=True)), counts[s])
            for s in np.flatnonzero(counts.any(axis=1)).tolist()
        ]


def includes(coarse: Coverage, fine: Coverage, left_out: list[LeftOut]) -> bool:
    """Whether one margin nests in another that counts the same thing. A poll counts another."""
    if not (coarse.are_counts and fine.are_counts) or _parents(coarse, fine) is None:
        return False
    (counted, weight), (finer, finer_weight) = map(_counts_and_weight, (coarse, fine))
    expected, spare = finer * weight / (finer_weight or 1.0), sum(o.counts.sum() for o in left_out)
    return bool(expected / LIKE_RATES < counted < (expected + spare) * LIKE_RATES)


def taken_out(
    coarse: Coverage, fine: Coverage, left_out: list[LeftOut]
) -> tuple[Matrix, list[LeftOut]]:
    """What each coarse level loses, and the counts that lie in levels for which it has no totals.

    No level loses more than it has beyond its finer levels' counts.
    """
    parents, known = _parents(coarse, fine), fine.is_complete & (fine.rows > 0)
    assert parents is not None
    inner = sums_by_level(parents[known], coarse.count, fine.totals[known])
    has_totals = coarse.is_complete & (coarse.rows > 0)
    room = np.where(has_totals[:, None], coarse.totals - inner, 0.0).clip(0)
    is_covered = np.bincount(parents[known], fine.rows[known], coarse.count) == coarse.rows

    names, first = list(map(folded, coarse.margin.by)), coarse.repeated
    levels = {tuple(map(loosely, key)): s for s, key in enumerate(coarse.keys)}
    # The levels of one value of --each form a job of their own.
    jobs = {key: k for k, key in enumerate(dict.fromkeys(key[:first] for key in levels))}
    job_of = np.array([jobs[tuple(map(loosely, key[:first]))] for key in coarse.keys])
    placed, unplaced, beyond = np.zeros_like(room), np.zeros((len(jobs), room.shape[1])), []
    for own in left_out:
        if not own.place.keys() >= set(names):
            unplaced[jobs[tuple(own.place[name] for name in names[:first])]] += own.counts
        elif (s := levels.get(tuple(own.place[name] for name in names))) is None:
            beyond.append(own)
        elif coarse.is_complete[s]:
            placed[s] += own.counts
        else:
            beyond.append(own)
    taken = np.minimum(placed, room)

    def by_job(where: Flags, counts: Matrix) -> Matrix:
        return sums_by_level(job_of[where], len(jobs), counts[where])

    # A level shows its part of the unplaced counts if it has no remainder, or is the only one.
    is_sure = is_covered | (np.bincount(job_of, coarse.rows > 0) == 1)[job_of]
    unplaced = (unplaced - by_job(coarse.is_unmet, coarse.least)).clip(0)
    shown = by_job(is_sure, room - taken)
    part = np.divide(unplaced, shown, out=np.zeros(shown.shape), where=shown > 0).clip(max=1)
    taken += (room - taken) * part[job_of] * is_sure[:, None]
    doubtful = (unplaced - shown).clip(0).sum(axis=1) * by_job(~is_sure, room).any(axis=1)
    if doubtful.max() > 0.5 + COUNT_SLACK * unplaced.max():
        raise _unplaced(coarse, fine, float(doubtful.max()))
    return taken, beyond


def _parents(coarse: Coverage, fine: Coverage) -> Integers | None:
    """Each fine level's coarse one, or None if the margins cross."""
    parents, used = np.zeros(fine.count, np.int64), fine.checked.scan.stratum_rows > 0
    parents[fine.levels[used]] = coarse.levels[used]
    return parents if (parents[fine.levels] == coarse.levels)[used].all() else None


def _counts_and_weight(own: Coverage) -> tuple[float, float]:
    known = own.is_complete & (own.rows > 0)
    return float(own.totals[known].sum()), float(own.weights[known].sum())


def _unplaced(coarse: Coverage, fine: Coverage, amount: float) -> InputError:
    outer, inner = (own.margin.by[own.repeated :] for own in (coarse, fine))
    columns = ",".join(dict.fromkeys([*outer, *inner]))
    return InputError(
        f"{fine.margin.name} does not say in which {','.join(outer)} lie {amount:,.10g} of the "
        f"counts that are left out, so they cannot be kept out of the remainders of "
        f"{coarse.margin.name}. Add that column to it, and give it as --margin {columns}=FILE. Or, "
        f"if {coarse.margin.name} does not include them, delete their lines."
    )
