"""The flags that commands share. `Options` and `Cluster` hold their defaults and ranges."""

from collections.abc import Callable
from typing import Any, get_args

import click

from distcal.execution.cluster import Cluster
from distcal.options import (
    DistanceName,
    InputKind,
    Method,
    MissingStrata,
    OnBadRow,
    OnFlatten,
    Options,
    OrderName,
    SolverName,
    Ties,
    UnmatchedTargets,
)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def group(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def option(flag: str, help: str, **settings: Any) -> Decorator:
    default = getattr(Options, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, default=default, show_default=True, help=help, **settings)


def names(context: click.Context, flag: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


margins = group(
    click.option(
        "--margin", multiple=True, metavar="COLS=FILE", help="Totals by these columns. Repeat it."
    ),
    click.option("--margins", metavar="FILE", help="Several margins, by variable and level."),
)

targets = group(
    click.option("--targets", metavar="FILE", help="class,total, after any --by columns."),
    option("--by", "The columns whose levels are strata.", metavar="COL,COL", callback=names),
    option("--score", "One column of probabilities, with one total or share.", metavar="COL"),
    margins,
    option(
        "--each",
        "Repeat the job for each value of these columns, with the same totals.",
        metavar="COL,COL",
        callback=names,
    ),
    option(
        "--unmatched-targets",
        "Totals that have no rows to meet them: stop, or leave them out.",
        type=click.Choice(get_args(UnmatchedTargets)),
    ),
    option(
        "--missing-strata",
        "A stratum or level with no totals: stop, or leave it to the other margins.",
        type=click.Choice(get_args(MissingStrata)),
    ),
    option(
        "--rescale-targets",
        "Use the totals as proportions, and fit later margins to the first.",
        is_flag=True,
    ),
)

reading = group(
    option(
        "--on-bad-row",
        "Stop, or leave the row's results empty.",
        type=click.Choice(get_args(OnBadRow)),
    ),
    option("--separator", "Between a text table's fields, if it is not found.", metavar="CHAR"),
    option("--decimal", "The decimal mark, if a file does not show it.", metavar="MARK"),
    option("--encoding", "Of text files, if it is not found.", metavar="NAME"),
    option("--sheet", "The worksheet that holds the table.", metavar="NAME"),
)

table = group(
    option(
        "--columns",
        "The score columns, if not all that have the prefix.",
        metavar="A,B,C",
        callback=names,
    ),
    option("--weight", "The column of row weights.", metavar="COL"),
    option("--input-kind", "What the scores are.", type=click.Choice(get_args(InputKind))),
    option("--input-prefix", "Class x is the column PREFIXx, or else x.", metavar="PREFIX"),
    option("--output-prefix", "Class x's result is the column PREFIXx.", metavar="PREFIX"),
    reading,
)

order = group(
    option(
        "--ties",
        "Equal scores: in any order, kept equal, or ordered by position.",
        type=click.Choice(get_args(Ties)),
    ),
    option("--tol", "The largest error in a row's sum or a class's share.", metavar="E"),
)

relaxation = group(
    option(
        "--order",
        "The strongest that does no harm in each stratum, or strict everywhere.  [default: auto, "
        "unless a flag says how to solve]",
        type=click.Choice(get_args(OrderName)),
    ),
    option(
        "--distance",
        "Move by amounts, or by factors as raking does.  [default: kl with --bands or --score]",
        type=click.Choice(get_args(DistanceName)),
    ),
    option(
        "--on-flatten",
        "Keep the order of a stratum that it flattens, or rake that stratum.",
        type=click.Choice(get_args(OnFlatten)),
    ),
    option("--bands", "Keep order only between K quantile bands.", type=int, metavar="K"),
    option("--slack", "Let a value fall by EPS from score to score.", type=float, metavar="EPS"),
    option("--penalty", "Keep no order, but charge for falls.", type=float, metavar="LAMBDA"),
    option(
        "--method",
        "Move as little as possible, or rake, which keeps no order.",
        type=click.Choice(get_args(Method)),
    ),
)

solver = group(
    option("--solver", "The method.", type=click.Choice(get_args(SolverName))),
    click.option(
        "--no-momentum",
        "momentum",
        flag_value=False,
        default=True,
        help="Run dykstra as the paper states it.",
    ),
    option(
        "--gap",
        "The largest certified (cost − optimum) / cost.  [default: 1e-8 to 1e-2, by size]",
        type=float,
        metavar="G",
    ),
    option("--max-iter", "The most sweeps.", metavar="K"),
    option("--min-spread", "A result that keeps less spread is `flattened`.", metavar="S"),
)

sizing = group(
    click.option("--scratch", metavar="DIR", help="Where state goes that memory cannot hold."),
    option("--partition-rows", "The rows that one task holds.", type=int, metavar="R"),
)

partitions = group(sizing, option("--seed", "Seeds all that is drawn.", metavar="N"))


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

assign = option(
    "--assign", "A column of one class for each row, drawn to meet the totals.", metavar="COL"
)

reuse = click.option(
    "--reuse", is_flag=True, help="Do nothing if OUT was made from this input with these options."
)
