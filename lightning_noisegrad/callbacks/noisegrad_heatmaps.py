"""The callback that logs NoiseGrad heatmaps."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.attribution.noisegrad import NoiseGradConfig
from lightning_noisegrad.callbacks.base import BaseCallback
from lightning_noisegrad.callbacks.component import Component
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.ood_loading import OODSources
from lightning_noisegrad.evaluation.config import UNCALIBRATED_SIGMA, HeatmapConfig
from lightning_noisegrad.model.replica import Forward


class NoiseGradHeatmaps(Component, BaseCallback):
    """Explains the model's prediction on a few usual and unusual inputs.

    With a monitor present, a preview is logged whenever the epoch count has doubled, and the full images at
    the end, with the unusual inputs that have the lowest OOD scores. Without one, or with `draws` or
    `quality`, the full images are logged once an epoch.

    Args:
        sigma: A fixed weight noise. By default the `SigmaCalibrator`'s noise and layers are used, and
            where there is none σ is calibrated with the defaults.
        input_sigma, draws, input_draws, explainer, layers: As in `noisegrad`.
        inputs: Your own inputs to explain in place of validation samples, ready for the model.
        masks: Where the object is in each of `inputs`. They add localisation to `quality`.
        quality: Logs the faithfulness and robustness of the maps of `inputs`, or of the usual inputs.
        class_names, feature_names: For captions, and for a table's bars or a signal's channels.
            Class names are by default the dataset's `classes`, or the model's `id2label`.
        decode: Maps a token id to its text, as a tokenizer's `decode` does.
        kind: "image", "table", "signal" or "text". By default it follows from the input's shape and type.
        unusual, transform, val_loader, unpack, forward, task, prefix: As in `FisherAUCMonitor`. Give each
            to one callback.
    """

    name = "heatmaps"
    state_fields: ClassVar = {
        "epoch": "budget.heatmap_epoch",
        "step": "budget.heatmap_step",
        "own_calibration": "calibration",
        "sigma_estimates": "sigma_estimates",
    }

    def __init__(
        self,
        *,
        sigma: float | None = None,
        input_sigma: float = 0.0,
        draws: int | None = None,
        input_draws: int = 1,
        explainer: Any = "saliency",
        layers: Sequence[str] | None = None,
        inputs: Any = None,
        masks: Tensor | None = None,
        quality: bool = False,
        class_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
        decode: Callable[[int], str] | None = None,
        kind: str | None = None,
        unusual: OODSources | None = None,
        transform: Transform | None = None,
        val_loader: int | None = None,
        unpack: Unpack | None = None,
        forward: Forward | None = None,
        task: str | None = None,
        prefix: str = "",
    ) -> None:
        noisegrad = NoiseGradConfig(
            UNCALIBRATED_SIGMA if sigma is None else sigma,
            NoiseGradConfig.draws if draws is None else draws,
            input_sigma,
            input_draws,
            explainer,
            layers=layers,
        )
        logs_quality = quality or masks is not None
        config = HeatmapConfig(
            noisegrad,
            is_calibrated=sigma is None,
            inputs=inputs,
            masks=masks,
            quality=logs_quality,
            class_names=class_names,
            feature_names=feature_names,
            decode=decode,
            kind=kind,
            allows_previews=draws is None and not logs_quality,
        )
        shared_options = {"unusual": unusual, "transform": transform, "val_loader": val_loader}
        super().__init__(config, prefix, **shared_options, unpack=unpack, forward=forward, task=task)
