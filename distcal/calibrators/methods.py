"""The calibrators by the names that `--method` and model files use."""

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
from distcal.calibrators.prior import BBSECorrection, EMCorrection
from distcal.calibrators.temperature import EnsembleTemperature, TemperatureScaling

METHODS: dict[str, type[Calibrator]] = {
    "temperature": TemperatureScaling,
    "ets": EnsembleTemperature,
    "gc-ts": GroupTemperature,
    "gc-ets": GroupEnsembleTemperature,
    "vector": VectorScaling,
    "matrix": MatrixScaling,
    "dirichlet": DirichletCalibration,
    "beta": BetaCalibration,
    "irm": SharedIsotonic,
    "isotonic": OneVsRestIsotonic,
    "na-isotonic": NormalisationAwareIsotonic,
    "histogram": HistogramBinning,
    "bbq": BayesianBinning,
    "gpc": GaussianProcessCalibration,
    "em": EMCorrection,
    "bbse": BBSECorrection,
}
