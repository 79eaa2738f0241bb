"""The report of a run: it listens while the job solves, and then takes one pass of its own."""

from distcal.api.pipeline import Job
from distcal.api.summary import Summary
from distcal.api.tallying import ranking_rate, rows_of
from distcal.engines.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix
from distcal.metrics.tally import Tally, Wanted
from distcal.progress import Observer, Progress
from distcal.report.comparison import Comparison
from distcal.report.pages import run_page
from distcal.tables.labels import read_labels

_MOST_STEPS = 200
_RANKED_CELLS = 1_000_000  # a few seconds of sorting


class Reporter:
    """Give it to a job as its observer."""

    def __init__(self, observe: Observer, label: str | None = None) -> None:
        self._observe, self._label = observe, label
        self._labels: Partitions[Integers] | None = None
        self._trace: list[Progress] = []
        self._spacing = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.sweeps is not None:
            self._record(progress)
        self._observe(progress)

    def check(self, job: Job) -> None:
        """Refuse bad labels before the solve, and not after it."""
        if self._label is not None and self._labels is None:
            self._labels = read_labels(job.prepared, self._label, job.columns.classes)

    def page(self, job: Job, q: Partitions[Matrix], summary: Summary) -> str:
        self._observe(Progress("making the report"))
        self.check(job)
        prepared, classes = job.prepared, job.columns.classes
        wanted = Wanted(
            strata=len(prepared.shares),
            rate=ranking_rate(prepared, max(_RANKED_CELLS // len(classes), 1_000)),
            seed=job.options.seed,
            changes=True,
        )
        rows = rows_of(prepared, q.view(_alone), self._labels)
        tally = rows.sum(Tally.of, prepared.table.first_rows, wanted).get()
        comparison = Comparison.of(classes, ["before", "after"], tally, wanted, prepared.shares)
        return run_page(prepared.table.name, summary.to_dict(), comparison, self._trace)

    def _record(self, progress: Progress) -> None:
        """Evenly spaced steps of the last solve, and the latest step."""
        trace = self._trace
        if trace and _sweeps(progress) < _sweeps(trace[-1]):
            trace.clear()
            self._spacing = 0.0
        if len(trace) > 2 and _sweeps(trace[-1]) - _sweeps(trace[-2]) < self._spacing:
            trace.pop()
        trace.append(progress)
        if len(trace) > _MOST_STEPS:
            del trace[1:-1:2]
            self._spacing = _sweeps(progress) / len(trace)


def _sweeps(progress: Progress) -> int:
    return progress.sweeps or 0


def _alone(q: Matrix) -> tuple[Matrix, ...]:
    return (q,)
