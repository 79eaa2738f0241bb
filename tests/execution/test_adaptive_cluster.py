"""A real adaptive cluster, which has no workers until it has a task."""

import pytest
from distributed import Client, LocalCluster

import distcal
from distcal.execution.cluster import Cluster


@pytest.fixture
def adaptive():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, **loopback) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="20ms", wait_count=1)
        yield cluster


def test_a_job_wakes_the_cluster(table, adaptive):
    address = adaptive.scheduler_address
    assert distcal.run("in.parquet", "targets.csv", "out", scheduler=address, timeout=20).converged


def test_a_client_s_workers_are_there_to_be_checked_and_stay_between_tasks(adaptive):
    with Client(adaptive, set_as_default=False) as client, Cluster(client=client).runner(True) as r:
        assert r.resources.workers == 1
        r.call(int).get()
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.adaptive_target()) == 1
