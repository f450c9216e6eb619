"""Fitting the default detector on all the inputs that a run holds."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.engine.score_reuse import reuse_score_tables
from lightning_noisegrad.engine.stage_executor import StageExecutor
from lightning_noisegrad.errors import FailureLog
from lightning_noisegrad.evaluation.detection_stage import fit_scores, score_samples
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.plan import EvaluationContext
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.precision import FULL_PRECISION
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.prediction_table import PredictionTable
from lightning_noisegrad.serving.detector import UnusualInputDetector
from lightning_noisegrad.serving.preprocessing import (
    PreprocessingObjects,
    StoredPreprocessing,
    record_preprocessing,
)
from lightning_noisegrad.tasks.caption_table import CaptionTable


@dataclass(frozen=True)
class FittedDetector:
    """A detector for the weights of `source`, with the scores and captions of its fitting inputs."""

    source: WeightSource
    context: EvaluationContext
    detector: UnusualInputDetector
    detection: DetectionScores
    captions: CaptionTable


class DetectorFitter:
    """Works in full precision, as a saved detector does. A failure warns, and gives None."""

    def __init__(self, executor: StageExecutor, failures: FailureLog, data: EvaluationData) -> None:
        self._executor = executor
        self._failures = failures
        self._data = data

    @cached_property
    def preprocessing(self) -> tuple[StoredPreprocessing, PreprocessingObjects]:
        """The run's preprocessing, which all its detectors share."""
        with use_global_seed(0, torch.device("cpu")), torch.no_grad():
            return record_preprocessing(self._data.setup)

    def fit_detector(
        self, source: WeightSource, context: EvaluationContext, earlier: DetectionScores | None = None
    ) -> FittedDetector | None:
        """Return the detector for the weights of `source`.

        `earlier` is an evaluation of the same data and step, whose logits and features may be reused.
        """
        data = self._data
        with (
            self._failures.warn_and_continue("a detector"),
            self._executor.open_runner(replace(source, precision=FULL_PRECISION), data) as runner,
        ):
            detector = UnusualInputDetector(source.model, forward=data.adapter.forward)
            scorer, captions = detector.fitted.scorer, CaptionTable(data.task, data.class_names)
            tables = None
            if self._executor.detection_stage:  # selecting the layers takes several passes
                scorer.pooling = self._executor.detection_stage.scorer.pooling
            if earlier and not source.precision.is_mixed:
                tables = reuse_score_tables(runner, scorer, data, captions, earlier)
            if tables is None:
                largest_set_size = max(map(len, (data.in_dist_sample, *data.ood_samples.values())))
                tables = score_samples(runner, scorer, data, largest_set_size, Collective(), captions)
            detection = fit_scores(scorer, data, tables)
            detector.set_reference(
                runner, detection, data.in_dist_sample, data.class_names, source.state_dict
            )
            detector.fitted.set_preprocessing(*self.preprocessing)
            return FittedDetector(source, context, detector, detection, captions)
        return None

    def build_prediction_table(self, fitted: FittedDetector) -> PredictionTable:
        """Return a row for each validation input, which takes another pass over those that are not held."""
        table = PredictionTable(fitted.detector, fitted.captions, self._data)
        source = replace(fitted.source, precision=FULL_PRECISION)
        with self._failures.warn_and_continue("the table of inputs"):
            table.fill_rows(
                fitted.detection, partial(self._executor.open_runner, source, self._data), self._failures
            )
        return table
