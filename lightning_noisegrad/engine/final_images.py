"""The images at the end of a run: the charts of the last weights and the heatmaps of the kept weights."""

from dataclasses import dataclass, replace

from lightning_noisegrad.calibration.drop_estimators import CleanBaseline
from lightning_noisegrad.data.columns import select_rows
from lightning_noisegrad.detection.score_table import DetectionScores, compute_table_metric
from lightning_noisegrad.engine.config import EngineConfig
from lightning_noisegrad.engine.detector_fitting import FittedDetector
from lightning_noisegrad.engine.stage_executor import StageExecutor
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.stage import EvaluationResult, StageInputs
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.artifact_logger import ArtifactLogger, ImageRenderer
from lightning_noisegrad.reporting.charts import get_chart_renderers
from lightning_noisegrad.reporting.heatmap_images import get_heatmap_renderers
from lightning_noisegrad.reporting.verdict_text import Verdict


@dataclass(frozen=True)
class FinalImageCollector:
    """Computes the images of one finalization. `last_source` has the last weights."""

    config: EngineConfig
    executor: StageExecutor
    logger: ArtifactLogger
    last_source: WeightSource

    def collect_images(
        self,
        verdict: Verdict,
        kept: FittedDetector | None,
        inputs: StageInputs,
        result: EvaluationResult,
        is_logged: bool,
    ) -> tuple[dict[str, ImageRenderer], dict[str, ImageRenderer]]:
        """Return the heatmaps of the kept weights, and all images that the loggers have not yet had.

        `result` is that of the last weights, and `is_logged` says whether it came from a validation.
        """
        new_images = {}
        if inputs.needs_images and result.detection and not (is_logged and inputs.plan.has_charts):
            new_images = get_chart_renderers(result.detection, verdict.history, verdict.rule)
        if is_logged and inputs.plan.has_heatmaps and not verdict.keeps_best:
            return get_heatmap_renderers(result.heatmaps) if result.heatmaps else {}, new_images
        source, kept_result = self.last_source, EvaluationResult()
        if kept:
            source, kept_result = kept.source, EvaluationResult(detection=kept.detection)
            inputs = replace(inputs, context=kept.context)
        if verdict.keeps_best:
            baseline = _extract_baseline(kept.detection, inputs.data) if kept else None
            inputs = replace(inputs, data=replace(inputs.data, baseline=baseline))
        heatmaps = self.draw_heatmaps(source, inputs, kept_result)
        return heatmaps, new_images | heatmaps

    def draw_heatmaps(
        self, source: WeightSource, inputs: StageInputs, result: EvaluationResult
    ) -> dict[str, ImageRenderer]:
        stages = self.executor.noise_stages
        if not inputs.needs_images or "heatmaps" not in stages:
            return {}
        assert self.config.heatmaps is not None
        with (
            self.logger.failures.warn_and_continue("the heatmaps", inputs.context.epoch),
            self.executor.open_runner(source, inputs.data) as runner,
        ):
            if "calibration" in stages and self.config.heatmaps.is_calibrated:
                result = self.executor.run_stages([stages["calibration"]], runner, inputs, result)
            result = self.executor.run_stages([stages["heatmaps"]], runner, inputs, result)
        return get_heatmap_renderers(result.heatmaps) if result.heatmaps else {}


def _extract_baseline(detection: DetectionScores, data: EvaluationData) -> CleanBaseline | None:
    """Return the results without noise that a detector's fit has computed, or None if it has no labels."""
    table = detection.in_dist_table
    metric = compute_table_metric(table, data.task)
    if metric is None or data.in_dist_sample.labels is None:
        return None
    if "_label_margin" not in table:  # only a multiclass task needs rows
        return CleanBaseline(metric, {})
    labels = data.in_dist_sample.labels[table["_row"]]
    rows = {"content": table["_content"], "margin": table["_label_margin"], "label": labels}
    return CleanBaseline(metric, select_rows(rows, labels >= 0))
