"""Move class probabilities to known totals, keeping the order within every class.

Given scores P, row weights w and totals T, distcal minimises ½ Σ wᵢ‖Qᵢ − Pᵢ‖² over the tables Q
whose rows are probability vectors, whose weighted class totals are T, and in which no row
overtakes another within any class. The public API is the names below, and those of
`distcal.calibrators`, `distcal.metrics` and `distcal.airflow`.
"""

from distcal.api.apply import Applied, apply
from distcal.api.calibrate import Result, calibrate
from distcal.api.estimate_targets import Estimate, estimate_targets
from distcal.api.evaluate import Evaluation, evaluate
from distcal.api.fit import fit
from distcal.api.run import plan, run
from distcal.api.synth import synth
from distcal.api.tradeoff import Tradeoff, tradeoff
from distcal.api.verify import Verification, verify
from distcal.cli.configurable import read_job
from distcal.errors import (
    CalibrationWarning,
    CertificateError,
    DistcalError,
    InputError,
    ResourceError,
)
from distcal.options import Options
from distcal.pipeline.planning import Plan
from distcal.pipeline.summary import Summary
from distcal.progress import Progress
from distcal.storage.model_file import Model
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
