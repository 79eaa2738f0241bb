"""On real worker processes."""

import hashlib
import threading
import time
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.execution import dask_runner
from distcal.execution.dask_runner import DaskRunner
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.whole import WholeEngine
from distcal.orders.sorted import Strict
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.solvers import admm, dykstra
from distcal.solvers.certificate import lower_bound, zero_per_row
from tests import oracles, samples
from tests.processes import wait_until
from tests.samples import SHARES, joined, scores


def admm_iterate(problem):
    state, u = (
        problem.mapped(problem.affine).map(admm.start_at, 0 * problem.shares),
        problem.rows.map(zero_per_row),
    )
    for _ in range(2):
        m = admm.penalties(problem, u, np.array([3.0]))
        state, x = admm.run_sweeps(problem, problem.rows.view(attrgetter("p")), state, m, 4)
        u = state.view(attrgetter("u"))
    return x, u


def dykstra_iterate(problem):
    return dykstra.run_sweeps(problem, problem.rows.view(dykstra.no_correction), True, 5)[1:]


@pytest.mark.parametrize("iterate", [admm_iterate, dykstra_iterate])
@pytest.mark.parametrize(
    ("make", "ties"),
    [(samples.softmax, "free"), *((samples.votes, ties) for ties in samples.TIES)],
)
def test_distributed_iterate_equals_the_in_process_one(client, make, ties, iterate):
    p, w, shares = make(3000), samples.weights(3000), np.array([0.005, 0.2, 0.3, 0.495])
    if make is samples.votes:
        p[:2100] = np.column_stack([np.zeros(2100), samples.votes(2100, 3)])
    edges = [600, 1200, 1800, 2400]
    here = Problem(WholeEngine(scores(p, w), Strict(ties)), Euclidean(), shares)
    there = Problem(
        PartitionedEngine(scores(p, w, edges, DaskRunner(client)), Strict(ties)),
        Euclidean(),
        shares,
    )
    (x, u), (their_x, their_u) = iterate(here), iterate(there)
    assert_allclose(joined(their_x), joined(x), atol=1e-10, rtol=0)
    assert_allclose(joined(their_u), joined(u), atol=1e-10, rtol=0)
    assert lower_bound(there, their_u).value == pytest.approx(lower_bound(here, u).value, abs=1e-9)
    # The case is the hard one: a block or a tie group covers more than two partitions.
    spanning = p[:, 0] if make is samples.votes else joined(x)[:, 0]
    assert np.unique(spanning, return_counts=True)[1].max() > 1200


@pytest.mark.parametrize("solver", ["admm", "dykstra"])
def test_solvers_converge_across_partitions(client, solver):
    p, w = samples.softmax(24), samples.weights(24)
    result = distcal.calibrate(p, SHARES, w, client=client, solver=solver, partition_rows=14)
    assert (result.status, result.engine, result.partitions) == ("converged", "dask", 2)
    assert result.iterations > 0
    oracles.assert_guarantees(p, result.q, SHARES, w)


def test_one_task_reports_progress_and_leaves_nothing_on_the_cluster(client):
    events = []
    result = distcal.calibrate(
        samples.softmax(3000), SHARES, client=client, progress=events.append, order="strict"
    )
    assert (result.status, result.engine, result.partitions) == ("converged", "dask", 1)
    assert any(event.sweeps for event in events)
    wait_until(lambda: not any(client.has_what().values()), 20)


def test_the_scheduler_remembers_no_more_after_many_sweeps_than_after_few(cli, table, client):
    def remembered(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return len(dask_scheduler.tasks), sum(len(span.groups) for span in spans)

    seen = {}
    options = {"solver": "dykstra", "max_iter": 60, "partition_rows": 35, "client": client}
    distcal.run(
        "in.parquet",
        "targets.csv",
        "out",
        progress=lambda event: seen.update({event.sweeps: client.run_on_scheduler(remembered)}),
        **options,
    )
    (tasks, groups), (later_tasks, later_groups) = seen[40], seen[60]
    assert later_tasks < 1.2 * tasks
    assert later_groups == groups


def test_the_same_bytes_on_any_number_of_workers(cli, table, scheduler, tmp_path):
    job = "run in.parquet --targets targets.csv --solver admm --partition-rows 25 --gap 0.1"
    assert cli(f"{job} --tol 1e-2 --output one.parquet --workers 1").status == 0
    assert cli(f"{job} --tol 1e-2 --output two.parquet --scheduler", scheduler).status == 0
    digests = {
        hashlib.sha256((tmp_path / f"{n}.parquet").read_bytes()).digest() for n in ("one", "two")
    }
    assert len(digests) == 1


def test_bad_input_found_by_a_worker_reaches_the_user(cli, table, scheduler, tmp_path):
    with (tmp_path / "in.csv").open("a") as file:
        file.write("0060,0.5,0.5\n")
    job = "run in.csv --targets targets.csv --output out --partition-rows 25 --scheduler"
    outcome = cli(job, scheduler)
    assert outcome.status == 2
    assert "Row 61 of" in outcome.err


def large_strata(tmp_path):
    table, targets = distcal.synth(tmp_path / "in", 3_600, strata=3)
    return partial(distcal.run, table, targets, by="stratum", bands=4, partition_rows=700, gap=0.01)


def test_large_strata_that_are_solved_at_once_get_the_same_bytes(client, tmp_path, monkeypatch):
    run, threads = large_strata(tmp_path), set()
    run(tmp_path / "in_turn.csv", client=client)
    monkeypatch.setattr(dask_runner, "_WORKERS_PER_JOB", 1)

    def note(progress):
        if progress.stage == "bounding":
            threads.add(threading.get_ident())

    assert run(tmp_path / "at_once.csv", client=client, progress=note).converged
    assert len(threads) == 2
    assert (tmp_path / "in_turn.csv").read_bytes() == (tmp_path / "at_once.csv").read_bytes()


def test_a_failure_stops_the_jobs_beside_it(client, monkeypatch):
    def endless(runner):
        while True:
            runner.call(abs, -1).get()

    monkeypatch.setattr(dask_runner, "_WORKERS_PER_JOB", 1)
    with pytest.raises(ZeroDivisionError):
        list(DaskRunner(client).each([lambda runner: 1 / 0, endless]))


class SlowToSend:
    def __reduce__(self):
        time.sleep(0.2)
        return str, ("arrived",)


def test_a_result_arrives_even_if_its_fetch_outlasts_a_check(client, monkeypatch):
    monkeypatch.setattr(dask_runner, "_SECONDS_BETWEEN_CHECKS", 0.02)
    runner, beats = DaskRunner(client), []
    runner.heartbeat = lambda: beats.append(None) or len(beats) < 500 or pytest.fail("no result")
    assert runner.call(SlowToSend).get() == "arrived"
