"""Defaults and choices that `--help` shows, apart from the slow imports of the code they serve."""

from typing import Literal

STDOUT = "-"
"""As the path of a summary, this has the command print it."""

TIMEOUT = 60.0
"""A job waits this many seconds for a scheduler or workers that are absent."""
SECONDS_BETWEEN_SAVES = 30.0

BINS = 15
TOP = 0.1

TRADEOFF_GAP = 0.01
TRADEOFF_TOL = 1e-4  # Meeting the sums more exactly takes most of the sweeps, and no table is kept.

PriorMethod = Literal["em", "bbse"]
GroupMethod = Literal["gc-ts", "gc-ets"]
CalibratorName = Literal[
    "temperature",
    "ets",
    GroupMethod,
    "vector",
    "matrix",
    "dirichlet",
    "beta",
    "irm",
    "isotonic",
    "na-isotonic",
    "histogram",
    "bbq",
    "gpc",
    PriorMethod,
]
