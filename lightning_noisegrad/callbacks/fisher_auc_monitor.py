"""The callback that logs each score's AUC at every validation, and ends a fit with the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.callbacks.base import BaseCallback
from lightning_noisegrad.callbacks.component import Component
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.ood_loading import OODSources, to_named_ood_sources
from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.detection.scores import EnsembleMembers, ScoreChoice
from lightning_noisegrad.engine.results import Report
from lightning_noisegrad.errors import SetupError
from lightning_noisegrad.evaluation.config import DetectionConfig
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.serving.detector import UnusualInputDetector


class FisherAUCMonitor(Component, BaseCallback):
    """At each validation, scores a fixed sample of validation inputs and of each unusual set.

    Args:
        unusual: A folder or list of images, a Dataset, DataLoader, iterator, tensor or DataFrame, texts, the
            name of a built-in shift, or a mapping of names to these. By default the datamodule's or module's
            `unusual_dataloader()`, else a mix of mild shifts.
        transform: Prepares unusual images, texts or table rows, where the validation dataset has no
            `transform` that does. A tokenizer will do.
        max_samples: The most inputs to score from each set. By default 64 to 500, as the budget allows.
        budget: The monitoring cost, as a fraction of the training cost. It sets the sample's size. The
            smallest sample, sigma and the images are computed whatever they cost.
        scores: Names, or callables from `(module, inputs)` to scores; a mapping names the callables.
            The first one gets the interval and the histograms.
        ensemble: Models or checkpoint paths, for the score `ensemble_entropy`.
        layers: Module or parameter names that the Fisher form is limited to.
        every_n_validations: The callbacks of this prefix skip the validations in between.
        val_loader: Which validation loader holds the usual data. By default the first.
        unpack: Maps a batch to `(inputs, labels)`, where watching `validation_step` is not enough.
        forward: Maps `(module, inputs)` to logits, likewise.
        task: "multiclass", "multilabel", "segmentation", "tokens", "regression" or "features". By default
            it follows from the outputs, the labels and the loss.
        page: Whether to write `report.html` and `inputs.csv`, which hold samples of the data.
        prefix: Goes before every key. Callbacks with one prefix work together.
    """

    name = "monitor"
    state_fields: ClassVar = {
        "history": "history",
        "rows": "rows",
        "data": "data_fingerprint",
        "validations": "validation_count",
        "reported_degradations": "reported_degradations",
        "learning_rate_ranges": "learning_rate_ranges",
        "samples": "budget.sample_count",
        "pictured_epoch": "budget.chart_epoch",
        "pictured_step": "budget.chart_step",
        "checkpoints": "checkpoints",
        "best_path": "best_path",
        "stem": "path_prefix",
    }

    def __init__(
        self,
        unusual: OODSources | None = None,
        *,
        max_samples: int | None = None,
        budget: float = DetectionConfig.budget,
        scores: Sequence[ScoreChoice] | Mapping[str, ScoreChoice] = DetectionConfig.scores,
        ensemble: EnsembleMembers | None = None,
        layers: Sequence[str] | None = None,
        every_n_validations: int | None = None,
        transform: Transform | None = None,
        val_loader: int | None = None,
        unpack: Unpack | None = None,
        forward: Forward | None = None,
        task: str | None = None,
        page: bool = True,
        prefix: str = "",
    ) -> None:
        if unusual is not None:
            to_named_ood_sources(unusual)
        config = DetectionConfig(scores, max_samples, ensemble, layers, budget, every_n_validations, page)
        shared_options = {"unusual": unusual, "transform": transform, "val_loader": val_loader}
        super().__init__(config, prefix, **shared_options, unpack=unpack, forward=forward, task=task)

    @property
    def history(self) -> Sequence[Record]:
        """The record of each evaluation that can be compared with the latest."""
        return self.state.history

    @property
    def report(self) -> Report:
        """The run so far. It has a verdict once `fit` has ended."""
        path = self.state.best_path if self.store.wait_for_file(self.state.best_path) else ""
        return replace(self.store.result.report, rows=tuple(self.state.rows), best_model_path=path)

    @property
    def detector(self) -> UnusualInputDetector:
        """After `fit`: the detector that the verdict names, on its own copy of those weights."""
        if self.store.result.detector is None:
            raise SetupError(self.store.result.missing_detector_reason)
        return self.store.result.detector

    @property
    def detector_path(self) -> str:
        """After `fit`: the saved detector for the weights that it ended with, or "".

        If the verdict keeps other weights, the first access fits and saves it.
        """
        return self.store.result.last_detector_file.ensure_path()

    @property
    def best_detector_path(self) -> str:
        """After `fit`: the saved detector for the best checkpoint, or "".

        If the verdict keeps other weights, the first access fits and saves it.
        """
        return self.store.result.best_detector_file.ensure_path()
