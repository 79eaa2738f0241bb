"""The flags that say where a command runs. Their defaults belong to `Cluster`."""

import click

from distcal.cli.flags import group
from distcal.engines.cluster import Cluster

cluster = group(
    click.option("--scheduler", metavar="ADDRESS", help="Join a running Dask cluster."),
    click.option("--workers", type=int, metavar="N", help="Start a local Dask cluster."),
    click.option("--memory-limit", metavar="SIZE", help="For each local worker, such as 3GB."),
    click.option(
        "--timeout",
        default=Cluster.timeout,
        show_default=True,
        metavar="SECONDS",
        help="How long to wait for an absent scheduler or workers.",
    ),
)
