"""The flags that say where a command runs. Their defaults belong to `Cluster`."""

import click

from distcal.cli.flags import group
from distcal.engines.cluster import Cluster

cluster = group(
    click.option("--scheduler", metavar="ADDRESS", help="Join a running Dask cluster."),
    click.option("--scheduler-file", metavar="FILE", help="Join the cluster that wrote this file."),
    click.option("--tls-ca-file", metavar="FILE", help="The authority that a TLS cluster trusts."),
    click.option("--tls-cert", metavar="FILE", help="This client's certificate."),
    click.option("--tls-key", metavar="FILE", help="Its private key, if that is a separate file."),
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

reuse = click.option(
    "--reuse", is_flag=True, help="Do nothing if OUT was made from this input with these options."
)
