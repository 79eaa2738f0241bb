"""The cost of one ADMM sweep on one core, in copies of the table.

Run as: python -m benchmarks.sweep
"""

import statistics
import tracemalloc
from collections.abc import Callable
from operator import attrgetter

import click
import numpy as np

from benchmarks.common import SHARES, softmax_table, timed
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner
from distcal.execution.whole import WholeEngine
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Scores
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.solvers import admm
from distcal.solvers.certificate import zero_per_row

SWEEPS = 20  # an epoch, whose set-up is timed with it
RHO = np.array([3.0])


def epochs_of(problem: Problem) -> Callable[[], None]:
    """A function that runs one more epoch each time it is called."""
    problem.keep_rows()
    state = problem.mapped(problem.affine).map(admm.start_at, 0 * problem.shares)
    m = admm.penalties(problem, problem.rows.view(zero_per_row), RHO)

    def run() -> None:
        nonlocal state
        state, x = admm.run_sweeps(problem, problem.rows.view(attrgetter("p")), state, m, SWEEPS)
        x.sum(len).get()

    return run


@click.command(help=__doc__)
@click.option("--rows", default=1_000_000, show_default=True)
def main(rows: int) -> None:
    table = softmax_table(rows)
    p = np.ascontiguousarray(table.T)
    chunks: Partitions[Scores] = Partitions(InlineRunner(), [Scores(p, p, np.ones(rows))])
    spare = np.empty_like(p)

    def copies() -> None:
        for _ in range(SWEEPS):
            np.copyto(spare, p)

    contenders = {
        "distcal": epochs_of(Problem(WholeEngine(chunks, Strict("free")), Euclidean(), SHARES)),
        "copy": copies,
    }
    # In turns, so that a busy moment hits all alike. The first turn compiles, and is dropped.
    turns = [{name: timed(run)[0] for name, run in contenders.items()} for _ in range(6)][1:]
    each = {name: statistics.median(turn[name] for turn in turns) / SWEEPS for name in contenders}
    for name, seconds in each.items():
        print(f"{name}: {1e3 * seconds:.1f} ms, {seconds / each['copy']:.1f} copies")

    tracemalloc.start()
    epochs_of(Problem(WholeEngine(chunks, Strict("free")), Euclidean(), SHARES))()
    print(
        f"peak memory besides the table: {tracemalloc.get_traced_memory()[1] / p.nbytes:.1f} tables"
    )


if __name__ == "__main__":
    main()
