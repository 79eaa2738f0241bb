"""The flags that commands share. Their defaults and legal ranges belong to `Options`."""

from collections.abc import Callable
from typing import Any, get_args

import click

from distcal.engines.cluster import Cluster
from distcal.options import InputKind, Options, SolverName, Ties

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _group(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _option(flag: str, help: str, **settings: Any) -> Decorator:
    default = getattr(Options, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, default=default, show_default=True, help=help, **settings)


def _names(context: click.Context, flag: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


table = _group(
    click.option(
        "--targets",
        required=True,
        metavar="FILE",
        help="CSV of class,total, after any --by columns.",
    ),
    _option(
        "--columns",
        "The score columns, if not all that have the prefix.",
        metavar="A,B,C",
        callback=_names,
    ),
    _option("--weight", "The column of row weights.", metavar="COL"),
    _option("--by", "The columns whose cells are strata.", metavar="COL,COL", callback=_names),
    _option("--input-kind", "What the scores are.", type=click.Choice(get_args(InputKind))),
    _option("--input-prefix", "Class x is the column PREFIXx, or else x.", metavar="PREFIX"),
    _option("--output-prefix", "Class x's result is the column PREFIXx.", metavar="PREFIX"),
    _option(
        "--rescale-targets", "Use the totals as proportions, whatever their sum.", is_flag=True
    ),
    _option(
        "--ties",
        "Equal scores: in any order, kept equal, or ordered by position.",
        type=click.Choice(get_args(Ties)),
    ),
    _option("--tol", "The largest error in a row's sum or a class's share.", metavar="E"),
)

solver = _group(
    _option("--solver", "The method.", type=click.Choice(get_args(SolverName))),
    click.option(
        "--no-momentum",
        "momentum",
        flag_value=False,
        default=True,
        help="Run dykstra as the paper states it.",
    ),
    _option(
        "--gap",
        "The largest certified (cost − optimum) / cost.  [default: 1e-8 to 1e-2, by size]",
        type=float,
        metavar="G",
    ),
    _option("--max-iter", "The most sweeps.", metavar="K"),
    _option("--min-spread", "A result that keeps less spread is `flattened`.", metavar="S"),
)

cluster = _group(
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

partitions = _group(
    click.option("--scratch", metavar="DIR", help="Where state goes that memory cannot hold."),
    _option("--partition-rows", "The rows that one task holds.", type=int, metavar="R"),
    _option("--seed", "Seeds sampling.", metavar="N"),
)
