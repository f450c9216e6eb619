"""Lightning callbacks that stop training before a classifier stops noticing unusual input."""

from lightning_noisegrad.attribution.external_explainers import Captum
from lightning_noisegrad.attribution.noisegrad import noisegrad
from lightning_noisegrad.attribution.quality import Faithfulness, Localisation, Robustness
from lightning_noisegrad.calibration.sigma_search import Calibration, calibrate_sigma
from lightning_noisegrad.callbacks.auc_early_stopping import AUCEarlyStopping
from lightning_noisegrad.callbacks.fisher_auc_monitor import FisherAUCMonitor
from lightning_noisegrad.callbacks.noisegrad_heatmaps import NoiseGradHeatmaps
from lightning_noisegrad.callbacks.noisegrad_monitor import NoiseGradMonitor
from lightning_noisegrad.callbacks.sigma_calibrator import SigmaCalibrator
from lightning_noisegrad.detection.auc import auc_with_interval, detection_auc, fpr_at_95_tpr
from lightning_noisegrad.engine.audit import audit
from lightning_noisegrad.engine.results import Report
from lightning_noisegrad.errors import NoiseGradWarning, SetupError, UndefinedError
from lightning_noisegrad.fisher.fisher_pass import log_fisher_form
from lightning_noisegrad.reporting.comparison import compare
from lightning_noisegrad.serving.detector import UnusualInputDetector

__all__ = [
    "AUCEarlyStopping",
    "Calibration",
    "Captum",
    "Faithfulness",
    "FisherAUCMonitor",
    "Localisation",
    "NoiseGradHeatmaps",
    "NoiseGradMonitor",
    "NoiseGradWarning",
    "Report",
    "Robustness",
    "SetupError",
    "SigmaCalibrator",
    "UndefinedError",
    "UnusualInputDetector",
    "auc_with_interval",
    "audit",
    "calibrate_sigma",
    "compare",
    "detection_auc",
    "fpr_at_95_tpr",
    "log_fisher_form",
    "noisegrad",
]
