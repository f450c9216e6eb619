"""The options of all stages of one engine."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from lightning_noisegrad.calibration.noise_evaluator import CalibrationConfig
from lightning_noisegrad.errors import require
from lightning_noisegrad.evaluation.config import DetectionConfig, HeatmapConfig
from lightning_noisegrad.selection.early_stopping import StopRule


@dataclass(frozen=True)
class EngineConfig:
    """Each component's options, or None if it is absent.

    Attributes:
        optional: The names of the components that are only on by default. One that cannot work on the model
            is disabled, whereas one that the user asked for raises.
        prefix: The callbacks' prefix, which goes before every key and file name.
    """

    detection: DetectionConfig | None = None
    calibration: CalibrationConfig | None = None
    heatmaps: HeatmapConfig | None = None
    stopping: StopRule | None = None
    optional: Collection[str] = ()
    prefix: str = ""

    def add_required_calibration(self) -> Self:
        """Return a copy in which heatmaps without a fixed σ have a calibration, and perturb its layers."""
        if self.heatmaps is None or not self.heatmaps.is_calibrated:
            return self
        noisegrad = self.heatmaps.noisegrad
        calibration = self.calibration or CalibrationConfig(layers=noisegrad.layers)
        require(
            noisegrad.layers in (None, calibration.layers),
            "The calibrated sigma holds only for the calibrator's `layers`. Give them to it alone.",
        )
        heatmaps = replace(self.heatmaps, noisegrad=replace(noisegrad, layers=calibration.layers))
        optional = self.optional
        if self.calibration is None and "heatmaps" in optional:
            optional = (*optional, "calibration")
        return replace(self, calibration=calibration, heatmaps=heatmaps, optional=optional)
