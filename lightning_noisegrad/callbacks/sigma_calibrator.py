"""The callback that keeps NoiseGrad's weight noise calibrated."""

from collections.abc import Sequence
from typing import ClassVar

from torchmetrics import Metric

from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.calibration.noise_evaluator import CalibrationConfig
from lightning_noisegrad.callbacks.base import BaseCallback
from lightning_noisegrad.callbacks.component import Component
from lightning_noisegrad.model.replica import Forward


class SigmaCalibrator(Component, BaseCallback):
    """At each validation, finds the noise that costs `drop` of the accuracy above chance.

    `drop`, `input_noise`, `metric`, `chance` and `layers` are as in `calibrate_sigma`, and the rest as in
    `FisherAUCMonitor`. While the model is at chance nothing is logged.
    """

    name = "calibration"
    state_fields: ClassVar = {
        "latest": "calibration",
        "epoch": "calibrated_epoch",
        "estimates": "sigma_estimates",
    }

    def __init__(
        self,
        *,
        drop: float = 0.05,
        input_noise: bool = False,
        metric: Metric | None = None,
        chance: float | None = None,
        layers: Sequence[str] | None = None,
        val_loader: int | None = None,
        unpack: Unpack | None = None,
        forward: Forward | None = None,
        task: str | None = None,
        prefix: str = "",
    ) -> None:
        config = CalibrationConfig(drop, input_noise, metric, chance, layers)
        super().__init__(config, prefix, val_loader=val_loader, unpack=unpack, forward=forward, task=task)
