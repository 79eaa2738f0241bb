"""Where a solver leaves its state, so that neither a lost worker nor a restart replays it all."""

from operator import attrgetter
from typing import Any, NamedTuple

from distcal.problem.chunks import Chunked

Parts = dict[str, Chunked[Any]]
"""Named arrays, chunked as the table is."""


class Snapshot(NamedTuple):
    facts: dict[str, Any]  # plain numbers and text
    parts: Parts
    verified: bool = True
    """False if it was stored without checksums."""


def as_parts(kind: Any, state: Chunked[Any]) -> Parts:
    """Each field of a named tuple of this `kind`."""
    return {name: state.view(attrgetter(name)) for name in kind._fields}


def from_parts(kind: Any, parts: Parts) -> Chunked[Any]:
    first, *others = (parts[name] for name in kind._fields)
    return first.view(kind, *others)


class Journal:
    """The base journal keeps nothing.

    Those that do return parts that come from storage and owe nothing to earlier tasks. A solver
    must go on from those, and drop all others, because a call discards what the last one stored.
    """

    outlasts_job = True
    """False if it serves only to spare a lost worker the replay."""

    def load(self) -> Snapshot | None:
        return None

    def save(self, snapshot: Snapshot, skippable: bool) -> Parts:
        """Store a point from which to resume, unless it is skippable and the last is recent."""
        return snapshot.parts

    def anchor(self, parts: Parts) -> Parts:
        """Store a detour's state, leaving the last saved point in place."""
        return parts
