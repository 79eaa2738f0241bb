"""The cluster that distcal starts unasked. Other tests share one, as starting takes seconds."""

import distcal


def test_a_table_of_several_partitions_gets_workers(table):
    summary = distcal.run("in.parquet", "targets.csv", "out", partition_rows=30, gap=1.0)
    assert (summary.status, summary.engine) == ("converged", "dask")
    assert summary.partitions > 1
    assert distcal.verify("out", "targets.csv").holds
