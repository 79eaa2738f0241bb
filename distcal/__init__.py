"""Move class probabilities to known totals, keeping the order within every class.

Given scores P, row weights w and totals T, distcal minimises ½ Σ wᵢ‖Qᵢ − Pᵢ‖² over the tables Q
whose rows are probability vectors, whose weighted class totals are T, and in which no row
overtakes another within any class. The names below are the public API.
"""

from distcal.api.files import plan, run
from distcal.api.memory import Result, calibrate
from distcal.api.planning import Plan
from distcal.api.summary import Summary
from distcal.api.synthesis import synth
from distcal.api.verification import Verification, verify
from distcal.errors import (
    CalibrationWarning,
    CertificateError,
    DistcalError,
    InputError,
    ResourceError,
)
from distcal.options import Options
from distcal.progress import Progress
from distcal.version import __version__

__all__ = [
    "CalibrationWarning",
    "CertificateError",
    "DistcalError",
    "InputError",
    "Options",
    "Plan",
    "Progress",
    "ResourceError",
    "Result",
    "Summary",
    "Verification",
    "__version__",
    "calibrate",
    "plan",
    "run",
    "synth",
    "verify",
]
