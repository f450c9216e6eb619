"""The options of the detection and heatmap stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_noisegrad.attribution.noisegrad import NoiseGradConfig
from lightning_noisegrad.data.modalities import MODALITIES
from lightning_noisegrad.detection.scores import EnsembleMembers, ScoreChoices
from lightning_noisegrad.errors import require, require_positive

UNCALIBRATED_SIGMA = 0.1


@dataclass(frozen=True)
class DetectionConfig:
    """The options of `FisherAUCMonitor` that concern scoring, under the same names."""

    scores: ScoreChoices = ("fisher", "novelty", "entropy", "gain")
    max_samples: int | None = None
    ensemble: EnsembleMembers | None = None
    layers: Sequence[str] | None = None
    budget: float = 0.015
    every_n_validations: int | None = None
    page: bool = True

    def __post_init__(self) -> None:
        counts = {"max_samples": self.max_samples, "every_n_validations": self.every_n_validations}
        require_positive(**{name: count for name, count in counts.items() if count is not None})
        require(
            self.budget >= 0,
            f"`budget` must be a fraction of the training cost, such as 0.05, not {self.budget}.",
        )
        require(self.scores, "`scores` is empty. Name at least one, such as 'fisher'.")


@dataclass(frozen=True)
class HeatmapConfig:
    """The options of `NoiseGradHeatmaps`.

    Attributes:
        is_calibrated: Whether the calibrated noise levels replace those in `noisegrad`.
        allows_previews: Whether a run may draw previews before its end, instead of full heatmaps each epoch.
    """

    noisegrad: NoiseGradConfig = NoiseGradConfig(UNCALIBRATED_SIGMA)  # noqa: RUF009
    is_calibrated: bool = True
    inputs: Any = None
    masks: Tensor | None = None
    quality: bool = False
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None
    decode: Callable[[int], str] | None = None
    kind: str | None = None
    allows_previews: bool = True

    def __post_init__(self) -> None:
        require(self.masks is None or self.inputs is not None, "`masks` requires `inputs`. Pass both.")
        require(
            self.kind in (None, *MODALITIES),
            f"Unknown `kind` {self.kind!r}. Choose one of {list(MODALITIES)}.",
        )
        require(
            not (self.is_calibrated and self.noisegrad.input_sigma),
            "Give `sigma` with `input_sigma`, or calibrate both with `SigmaCalibrator(input_noise=True)`.",
        )
