"""What a running job tells whoever is watching."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """One step of a job. A figure is None in a stage that does not measure it."""

    stage: str
    sweeps: int | None = None
    gap: float | None = None  # of the best feasible table so far
    row_error: float | None = None  # of the current iterate
    done: tuple[int, int] | None = None  # of how many strata
    rows_done: tuple[int, int] | None = None  # likewise
    seconds_left: float | None = None  # in this stage, at the pace so far


Observer = Callable[[Progress], None]


def ignore(progress: Progress) -> None:
    """The observer of a job that nobody watches."""
