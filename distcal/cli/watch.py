"""Progress on standard error: a live line on a terminal, and plain log lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from distcal.progress import Observer, Progress

_SECONDS_BETWEEN_LINES = 10, 3  # for sweeps, and for strata


@contextmanager
def watching() -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield _LogLines()
        return
    import rich.console  # Only a terminal pays for the import.
    import rich.progress

    with rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=rich.console.Console(stderr=True),
        transient=True,
    ) as display:
        task = display.add_task("", total=None)
        yield lambda progress: display.update(task, description=_describe(progress))


class _LogLines:
    """A line when a stage first begins, and now and then after that."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._due = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.stage not in self._seen or time.monotonic() >= self._due:
            self._seen.add(progress.stage)
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES[progress.rows_done is not None]
            stamp = datetime.now().astimezone().isoformat(timespec="seconds")
            print(stamp, _describe(progress), file=sys.stderr, flush=True)


def _describe(progress: Progress) -> str:
    figures = {
        "sweep {:,}": progress.sweeps,
        "gap {:.1e}": progress.gap,
        "row error {:.1e}": progress.row_error,
    }
    shown = [form.format(value) for form, value in figures.items() if value is not None]
    if progress.done is not None:
        shown.append(f"{progress.done[0]:,} of {progress.done[1]:,} done")
    if progress.rows_done is not None:
        shown.append("{:,} of {:,} rows".format(*progress.rows_done))
    if progress.seconds_left is not None:
        from distcal.report.wording import duration  # It imports Numba, which --help must not.

        shown.append(f"about {duration(progress.seconds_left)} left")
    return ", ".join([progress.stage, *shown])
