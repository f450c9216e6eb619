"""The stage that scores the validation sample and each OOD set."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.score_table import (
    DetectionScores,
    compute_score_tables,
    defer_extended_tables,
    defer_score_tables,
)
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.evaluation.config import DetectionConfig
from lightning_noisegrad.evaluation.detection_scalars import compute_detection_scalars
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.plan import count_detector_inputs
from lightning_noisegrad.evaluation.stage import EvaluationResult, StageInputs
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.task_runner import TaskRunner

_CHECK_SAMPLE_COUNT = 2


@dataclass(frozen=True)
class DetectionTables:
    """Functions that return the tables of the validation sample, and then of each OOD set.

    Attributes:
        get_scored: The inputs that get every score.
        get_extended: The same inputs and more, with the detector's features. None if it needs no more.
    """

    get_scored: Callable[[], list[Table]]
    get_extended: Callable[[], list[Table]] | None = None


class DetectionStage:
    """Computes each score's AUC, and the record that the history keeps."""

    name = "monitor"
    progress_label = "scoring inputs"

    def __init__(self, config: DetectionConfig) -> None:
        self.scorer = Scorer(config.scores, config.ensemble, config.layers)
        self._detector_scorer = Scorer(["detector"])

    def uses_outlier_exposure(self, data: EvaluationData) -> bool:
        """Return whether the `detector` score is computed, and fitted on the OOD sets of `data`."""
        return data.has_user_ood_data and "detector" in self.scorer.get_scores_for_task(data.task)

    def check_setup(self, runner: TaskRunner, data: EvaluationData) -> None:
        """Score two inputs of each set."""
        tables = score_samples(runner, self.scorer, data, _CHECK_SAMPLE_COUNT, Collective())
        fit_scores(self.scorer, data, tables)

    def compute(self, runner: TaskRunner, inputs: StageInputs, result: EvaluationResult) -> DetectionTables:
        """Score the plan's sample, and run a forward pass on the further inputs that the detector needs."""
        data = inputs.data
        sample_count = inputs.plan.sample_count
        samples = [data.in_dist_sample, *data.ood_samples.values()]
        scored_samples = [sample[:sample_count] for sample in samples]
        get_tables = defer_score_tables(scored_samples, self.scorer, runner, inputs.collective)
        input_counts = count_detector_inputs([len(sample) for sample in samples], sample_count)
        if not self.uses_outlier_exposure(data) or max(input_counts) <= sample_count:
            return DetectionTables(get_tables)

        self._detector_scorer.pooling = self.scorer.pooling
        samples = [sample[:count] for sample, count in zip(samples, input_counts, strict=True)]
        get_extended_tables = defer_extended_tables(
            get_tables, samples, sample_count, self._detector_scorer, runner, inputs.collective
        )
        return DetectionTables(get_tables, get_extended_tables)

    def summarize(self, computed: DetectionTables, inputs: StageInputs) -> EvaluationResult:
        """Fit the scores that need it, and return the detection scores, the record and their scalars."""
        context, baseline = inputs.context, inputs.data.baseline
        extended = None
        if computed.get_extended:
            extended = fit_scores(self._detector_scorer, inputs.data, computed.get_extended())
        detection = fit_scores(self.scorer, inputs.data, computed.get_scored(), extended)
        metric = baseline.metric if baseline else None
        record = detection.build_record(context.epoch, context.step, metric, inputs.data.corruption_mixes)
        record["validation_loss"] = baseline.loss if baseline else None
        record["training_loss"] = context.training_loss
        return EvaluationResult(compute_detection_scalars(detection, record), detection, record)


def score_samples(
    runner: TaskRunner,
    scorer: Scorer,
    data: EvaluationData,
    max_sample_count: int,
    collective: Collective,
    captions: CaptionTable | None = None,
) -> list[Table]:
    """Return a table for the first `max_sample_count` validation inputs, and then one for each OOD set."""
    samples = [sample[:max_sample_count] for sample in (data.in_dist_sample, *data.ood_samples.values())]
    return compute_score_tables(samples, scorer, runner, collective, captions)


def fit_scores(
    scorer: Scorer, data: EvaluationData, tables: list[Table], extended: DetectionScores | None = None
) -> DetectionScores:
    """Return all scores of the `tables` from `score_samples`, with those that need a fit."""
    in_dist_table, *ood_tables = tables
    tables_by_set = dict(zip(data.ood_samples, ood_tables, strict=True))
    return DetectionScores.from_tables(
        data.task, scorer, in_dist_table, tables_by_set, data.has_user_ood_data, extended
    )
