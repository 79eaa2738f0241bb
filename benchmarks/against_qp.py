"""distcal against Clarabel on the whole quadratic programme, at 6,400 × 4 and gap 1e-3.

Run as: python -m benchmarks.against_qp
"""

import statistics

import clarabel
import click
import numpy as np
from scipy import sparse

import distcal
from benchmarks.common import SHARES, softmax_table, timed
from distcal.kernels.arrays import Matrix, Vector

GAP = 1e-3


def time_clarabel(p: Matrix, shares: Vector, gap: float | None = None) -> tuple[float, float]:
    """Seconds in Clarabel and its cost, on the textbook programme. Building it is not timed."""
    rows, classes = p.shape
    cells = sparse.eye_array(p.size, format="csr")
    ranked = np.argsort(p, axis=0) + rows * np.arange(classes)
    row_sums = sparse.hstack([sparse.eye_array(rows)] * classes)
    totals = sparse.kron(sparse.eye_array(classes), np.ones((1, rows)))
    order = cells[ranked[:-1].T.ravel()] - cells[ranked[1:].T.ravel()]
    matrix = sparse.csc_matrix(sparse.vstack([row_sums, totals, order, -cells]))
    limits = np.concatenate([np.ones(rows), shares * rows, np.zeros(order.shape[0] + p.size)])
    cones = [clarabel.ZeroConeT(rows + classes), clarabel.NonnegativeConeT(order.shape[0] + p.size)]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    if gap is not None:
        settings.tol_gap_rel = gap
    # In the move q − p, so that Clarabel's relative gap means what distcal's does.
    programme = sparse.csc_matrix(cells), np.zeros(p.size), matrix, limits - matrix @ p.T.ravel()
    seconds, solution = timed(lambda: clarabel.DefaultSolver(*programme, cones, settings).solve())
    return seconds, solution.obj_val


@click.command(help=__doc__)
@click.option("--rows", default=6_400, show_default=True)
def main(rows: int) -> None:
    p = softmax_table(rows)
    distcal.calibrate(softmax_table(200), SHARES, order="strict", gap=GAP)  # compiles
    runs = [timed(lambda: distcal.calibrate(p, SHARES, order="strict", gap=GAP)) for _ in range(5)]
    ours, result = statistics.median(seconds for seconds, _ in runs), runs[0][1]
    sweeps = result.iterations + result.feasibility_sweeps
    print(f"distcal: {ours:.3f} s, {result.status}, {sweeps} sweeps, cost {result.cost:.5f}")
    for label, gap in ("at its defaults", None), (f"at gap {GAP:g}", GAP):
        theirs, cost = time_clarabel(p, SHARES, gap)
        print(f"Clarabel {label}: {theirs:.1f} s, cost {cost:.5f}, ratio {theirs / ours:.0f}")


if __name__ == "__main__":
    main()
