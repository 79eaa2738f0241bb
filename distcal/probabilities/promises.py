"""The order that each stratum promises, and the record of it that travels with an output."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distcal.kernels.arrays import Integers
from distcal.options import AUTO_BANDS, Options
from distcal.probabilities.matched import MatchedTable

Record = dict[str, Any]
"""The usual `promise`, the strata that are `exceptions` by promise, and the `bands` and `slack`."""


@dataclass(frozen=True)
class Promises:
    rungs: list[Options]
    of_strata: Integers
    """The rung on which each stratum was solved."""

    @classmethod
    def as_asked(cls, matched: MatchedTable) -> "Promises":
        """The job's strongest order, in every stratum."""
        return cls(matched.rungs, np.zeros(len(matched.cells.keys), np.int64))

    @classmethod
    def recorded(cls, matched: MatchedTable, record: Record) -> "Promises":
        """A stratum that the record does not name has the usual promise."""
        names = [record["promise"], *record["exceptions"]]
        places = {
            tuple(key): k for k, keys in enumerate(record["exceptions"].values(), 1) for key in keys
        }
        own = {rung.promise: rung for rung in matched.rungs}
        asked: dict[str, dict[str, Any]] = {
            "strict": {},
            "bands": {"bands": record["bands"]},
            "slack": {"slack": record["slack"]},
            "none": {"method": "rake"},
        }
        # Under `auto`, an output that another job made is held to that job's promise.
        if matched.options.order == "auto":
            plain = replace(matched.options, order=None, gap=None)
            others = {n: replace(plain, **asked[n]) for n in names}
            own |= {n: o for n, o in others.items() if n not in own or o.bands != own[n].bands}
        rungs = [own.get(name, matched.rungs[0]) for name in names]
        return cls(rungs, np.array([places.get(key, 0) for key in matched.cells.keys]))

    def record(self, matched: MatchedTable) -> Record:
        solved = np.flatnonzero(matched.scan.stratum_rows)
        names = np.array([rung.promise for rung in self.rungs])[self.of_strata[solved]]
        keys = (matched.cells.keys[s] for s in solved.tolist())
        return _record(dict(zip(keys, names.tolist(), strict=True)), vars(matched.options))


def record_in(summary: Mapping[str, Any]) -> Record:
    strata = summary["strata"] or [{**summary, "stratum": {}}]
    return _record(
        {tuple(s["stratum"].values()): s.get("order_promise", "strict") for s in strata},
        summary["options"],
    )


def _record(promises: dict[tuple[str, ...], str], options: Mapping[str, Any]) -> Record:
    strata: dict[str, list[tuple[str, ...]]] = {}
    for key, promise in promises.items():
        strata.setdefault(promise, []).append(key)
    usual = max(strata, key=lambda promise: len(strata[promise]))
    bands = options.get("bands") or (AUTO_BANDS if "bands" in strata else None)
    del strata[usual]
    return {"promise": usual, "exceptions": strata, "bands": bands, "slack": options.get("slack")}
