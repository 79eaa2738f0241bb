"""Maps from a model's scores to better probabilities, fitted to labels.

They follow scikit-learn's conventions. `X` is rows × classes, and `y` is each row's true column.
docs/calibrators.md defines each method.

>>> scores, labels = [[0.9, 0.1]] * 4, [0, 0, 0, 1]
>>> TemperatureScaling().fit(scores, labels).predict_proba([[0.9, 0.1]]).round(6).tolist()
[[0.75, 0.25]]
"""

from typing import TYPE_CHECKING, Any

from distcal.calibrators.base import Calibrator
from distcal.calibrators.beta import BetaCalibration
from distcal.calibrators.binning import BayesianBinning, HistogramBinning
from distcal.calibrators.gaussian_process import GaussianProcessCalibration
from distcal.calibrators.group import GroupEnsembleTemperature, GroupTemperature
from distcal.calibrators.isotonic import (
    NormalisationAwareIsotonic,
    OneVsRestIsotonic,
    SharedIsotonic,
)
from distcal.calibrators.linear import DirichletCalibration, MatrixScaling, VectorScaling
from distcal.calibrators.methods import METHODS
from distcal.calibrators.optimise import FitError
from distcal.calibrators.prior import BBSECorrection, EMCorrection
from distcal.calibrators.temperature import EnsembleTemperature, TemperatureScaling

if TYPE_CHECKING:
    from distcal.api.totals_calibrator import TotalsCalibrator

__all__ = [
    "METHODS",
    "BBSECorrection",
    "BayesianBinning",
    "BetaCalibration",
    "Calibrator",
    "DirichletCalibration",
    "EMCorrection",
    "EnsembleTemperature",
    "FitError",
    "GaussianProcessCalibration",
    "GroupEnsembleTemperature",
    "GroupTemperature",
    "HistogramBinning",
    "MatrixScaling",
    "NormalisationAwareIsotonic",
    "OneVsRestIsotonic",
    "SharedIsotonic",
    "TemperatureScaling",
    "TotalsCalibrator",
    "VectorScaling",
]


def __getattr__(name: str) -> Any:
    """`TotalsCalibrator` runs a whole job, so it belongs to `api`, and is only named here."""
    if name != "TotalsCalibrator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from distcal.api.totals_calibrator import TotalsCalibrator

    return TotalsCalibrator
