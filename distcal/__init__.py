"""Move class probabilities to known totals, keeping the order within every class.

Given scores P, row weights w and totals T, distcal minimises ½ Σ wᵢ‖Qᵢ − Pᵢ‖² over the tables Q
whose rows are probability vectors, whose weighted class totals are T, and in which no row
overtakes another within any class. The public API is the names below, and those of
`distcal.calibrators`, `distcal.metrics` and `distcal.airflow`.
"""

from distcal.api.applying import Applied, apply
from distcal.api.estimating import Estimate, estimate_targets
from distcal.api.evaluate import evaluate
from distcal.api.evaluation import Evaluation
from distcal.api.files import plan, run
from distcal.api.fitting import fit
from distcal.api.memory import Result, calibrate
from distcal.api.planning import Plan
from distcal.api.summary import Summary
from distcal.api.synthesis import synth
from distcal.api.tradeoff import Tradeoff, tradeoff
from distcal.api.verification import Verification, verify
from distcal.errors import (
    CalibrationWarning,
    CertificateError,
    DistcalError,
    InputError,
    ResourceError,
)
from distcal.job import read_job
from distcal.options import Options
from distcal.progress import Progress
from distcal.tables.model_file import Model
from distcal.version import __version__

__all__ = [
    "Applied",
    "CalibrationWarning",
    "CertificateError",
    "DistcalError",
    "Estimate",
    "Evaluation",
    "InputError",
    "Model",
    "Options",
    "Plan",
    "Progress",
    "ResourceError",
    "Result",
    "Summary",
    "Tradeoff",
    "Verification",
    "__version__",
    "apply",
    "calibrate",
    "estimate_targets",
    "evaluate",
    "fit",
    "plan",
    "read_job",
    "run",
    "synth",
    "tradeoff",
    "verify",
]
