"""One map for a whole table, made of its strata's maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Matrix, Positions, Vector
from distcal.problem.formula import Form
from distcal.problem.solved_map import (
    SolvedMap,
)

MapPart = tuple[Integers, SolvedMap]
"""Some strata's numbers, and their map."""


@dataclass(frozen=True)
class StrataMaps:
    """The maps of strata that may follow different rules. Each stratum is in at most one."""

    maps: list[SolvedMap]

    @classmethod
    def of(cls, parts: Sequence[MapPart], strata: int) -> "StrataMaps":
        """A stratum that several parts have takes the last one's map."""
        owners, maps = np.full(strata, -1), []
        for k, (numbers, _) in enumerate(parts):
            owners[numbers] = k
        for rules in dict.fromkeys(parts[k][1].rules for k in np.unique(owners[owners >= 0])):
            alike = [(k, *part) for k, part in enumerate(parts) if part[1].rules == rules]
            blank = SolvedMap.blank(rules, 1, alike[0][2].numbers.shape[1])
            places, offset = np.zeros(strata, np.int64), 1
            for k, numbers, _ in alike:
                own = np.flatnonzero(owners[numbers] == k)
                places[numbers[own]], offset = offset + own, offset + len(numbers)
            maps.append(SolvedMap.joined([blank, *(part for *_, part in alike)]).select(places))
        return cls(maps)

    @property
    def forms(self) -> NDArray[np.uint8]:
        forms: NDArray[np.uint8] = np.max([own.forms for own in self.maps], axis=0)
        return forms

    def parts(self, chosen: Flags | bool = True) -> list[MapPart]:
        strata = [np.flatnonzero((own.forms != Form.UNSEEN) & chosen) for own in self.maps]
        return [(at, own.select(at)) for at, own in zip(strata, self.maps, strict=True) if len(at)]

    def with_unmoved(self, chosen: Flags) -> "StrataMaps":
        forms = (
            np.where(chosen & (own.forms > 0), np.uint8(Form.UNMOVED), own.forms)
            for own in self.maps
        )
        return StrataMaps(
            [replace(own, forms=new) for own, new in zip(self.maps, forms, strict=True)]
        )

    def with_raked(self, logs: Matrix) -> "StrataMaps":
        """With more strata after its own, which are raked by these factors."""
        count, more = len(self.forms), SolvedMap.blank(self.maps[0].rules, *logs.shape)
        forms = np.where(logs.any(axis=1), Form.RAKED, Form.UNMOVED).astype(np.uint8)
        added = count + np.arange(len(logs)), replace(more, forms=forms, numbers=logs)
        return StrataMaps.of([*self.parts(), added], count + len(logs)) if len(logs) else self

    def results(self, p: Matrix, keys: Matrix, strata: Positions) -> Matrix:
        """As `SolvedMap.results`."""
        q = self.maps[0].results(p, keys, strata)
        for own in self.maps[1:]:
            at = np.flatnonzero(own.forms[strata])
            q[:, at] = own.results(p.take(at, axis=1), keys.take(at, axis=1), strata[at])
        return q

    def apply(self, p: Matrix, keys: Matrix, strata: Integers) -> tuple[Matrix, Vector]:
        """As `SolvedMap.apply`."""
        q, overtaking = self.maps[0].apply(p, keys, strata)
        for own in self.maps[1:]:
            at = np.flatnonzero(own.forms[strata])
            q[:, at], overtaking[at] = own.apply(p[:, at], keys[:, at], strata[at])
        return q, overtaking
