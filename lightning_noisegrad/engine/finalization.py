"""The end of a `fit` or an `audit`: select the weights to keep, fit their detector, write the artifacts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from lightning_noisegrad.calibration.drop_estimators import CleanBaseline
from lightning_noisegrad.data.file_io import file_exists
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.detection.score_table import (
    DetectionScores,
    compute_score_tables,
    compute_table_metric,
)
from lightning_noisegrad.detection.scores import Scorer, subsample_logits
from lightning_noisegrad.engine.config import EngineConfig
from lightning_noisegrad.engine.decline_examples import DeclineExplainer
from lightning_noisegrad.engine.detector_fitting import DetectorFitter, FittedDetector
from lightning_noisegrad.engine.final_images import FinalImageCollector
from lightning_noisegrad.engine.results import DetectorFile, Report, RunResult
from lightning_noisegrad.engine.run_files import OutputLocations, RunFiles, RunFileWriter
from lightning_noisegrad.engine.stage_executor import StageExecutor
from lightning_noisegrad.engine.state import RunState
from lightning_noisegrad.evaluation.config import HeatmapConfig
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_data import DeclineExamples
from lightning_noisegrad.evaluation.heatmap_entries import build_heatmap_style
from lightning_noisegrad.evaluation.plan import EvaluationContext
from lightning_noisegrad.evaluation.stage import EvaluationResult, StageInputs
from lightning_noisegrad.model.host_copies import copy_to_host
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.acceptance_figures import compute_acceptance_figures
from lightning_noisegrad.reporting.artifact_logger import ArtifactLogger
from lightning_noisegrad.reporting.class_false_alarms import find_overflagged_classes
from lightning_noisegrad.reporting.confidence_baseline import compute_baseline_figures
from lightning_noisegrad.reporting.detector_figures import compute_detector_figures
from lightning_noisegrad.reporting.prediction_table import PredictionTable
from lightning_noisegrad.reporting.verdict_text import NAN_HINT, Verdict
from lightning_noisegrad.selection.checkpoint_selection import UserSelection, select_saved_best
from lightning_noisegrad.selection.degradation import Degradation
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.selection.history import append_record
from lightning_noisegrad.serving.detector import UnusualInputDetector
from lightning_noisegrad.serving.weight_fingerprint import are_weights_equal
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task_runner import TaskRunner

_WEIGHT_CHECK_INPUT_COUNT = 8  # whose logits show whether the weights have changed since they were scored
_WEIGHT_CHECK_TOLERANCE = 0.05
_UNKNOWN_AVERAGE_HINT = "The run was interrupted, and they are not the averaged weights that it validates."


class CheckpointStore(Protocol):
    """The checkpoint files of a run: those that a `fit` writes, or those that an `audit` is given."""

    def get_path(self, record: Record) -> str:
        """Return the checkpoint with the weights of `record`, or "" if there is none."""

    def read_weights(self, path: str) -> Mapping[str, Any]:
        """Return the state dict in `path`, without changing the model."""

    def restore_weights(self, path: str) -> bool:
        """Load `path` into the model if the user has asked for that, and return whether it did."""

    def ensure_recommended_checkpoint(self, existing_path: str, needs_last_weights: bool) -> str:
        """Return the checkpoint to recommend: one of the last weights if needed, or else `existing_path`."""

    def find_user_selection(self, history: Sequence[Record]) -> UserSelection | None:
        """Return the record that the user's own `ModelCheckpoint` prefers, if there is one."""


@dataclass(frozen=True)
class FinalizationRequest:
    """How a run has ended.

    Attributes:
        source, context: The last weights, and their epoch and step.
        has_validation_weights: Whether `source` has the weights that a validation would see. False if a
            callback swaps in averaged weights for validation, and `source` has the training weights.
        is_interrupted: Whether a signal ended the run. No images are computed then.
        stop: The degradation that stopped the run, if one did.
    """

    source: WeightSource
    context: EvaluationContext
    locations: OutputLocations
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    has_validation_weights: bool = True
    is_interrupted: bool = False
    stop: Degradation | None = None


class RunFinalizer:
    """One finalization. The detector and the verdict are written first, in case the job is killed."""

    def __init__(
        self,
        config: EngineConfig,
        executor: StageExecutor,
        artifact_logger: ArtifactLogger,
        request: FinalizationRequest,
        checkpoint_store: CheckpointStore,
    ) -> None:
        self._config = config
        self._executor = executor
        self._logger = artifact_logger
        self._failures = artifact_logger.failures
        self._request = request
        self._checkpoint_store = checkpoint_store
        self._images = FinalImageCollector(config, executor, artifact_logger, request.source)

    def finalize_run(
        self,
        state: RunState,
        rule: StopRule,
        degraded_set_name: str | None,
        latest_inputs: StageInputs,
        latest_result: EvaluationResult | None,
    ) -> RunResult:
        """Return the result of a run with a history. `latest_result` is that of its latest evaluation."""
        inputs, result = self._score_last_weights(latest_inputs, latest_result)
        is_from_validation = result is latest_result  # so it is already in the history, and logged
        history = state.history
        if result.record and not is_from_validation:
            history = append_record(history, result.record)
        decline_examples = self._explain_decline(history, rule, inputs, result)
        verdict = self._select_weights(state.history, history, result.record, rule, degraded_set_name)
        verdict = replace(verdict, decline_examples=decline_examples)

        fitter = DetectorFitter(self._executor, self._failures, inputs.data)
        kept, files = self._fit_and_save_detector(verdict, fitter, result.detection)
        writer = RunFileWriter(self._request.locations, files, inputs.data, self._failures)
        verdict = replace(
            verdict, has_ood_examples=inputs.data.has_user_ood_data, file_lines=writer.list_file_lines()
        )
        if kept:
            verdict = self._add_detector_figures(verdict, kept, inputs.data)
        summary = writer.build_summary(verdict, kept, self._request.hyperparameters)
        writer.write_summary(summary, str(verdict), html_path="")

        table = fitter.build_prediction_table(kept) if kept and self._request.locations.is_writer else None
        if table:
            verdict = self._add_class_figures(verdict, table, inputs.data)
            summary = {**summary, "class_false_alarms": verdict.overflagged_classes}
        images, new_images = self._images.collect_images(
            verdict, kept, inputs, result, is_logged=is_from_validation
        )
        html_path = ""
        if self._config.detection and self._config.detection.page:
            style = build_heatmap_style(self._config.heatmaps or HeatmapConfig(), inputs.data)
            html_path = writer.write_page(verdict, summary, images, table, style)
        self._logger.log_images(new_images)  # only now, since their thread would compete with the work above
        text = f"{verdict}\nReport: {html_path}" if html_path else str(verdict)
        self._logger.log_text("detection/verdict", text)
        writer.write_summary(summary, text, html_path)

        report = Report(
            state.rows, verdict.best_path, text, table.rows if table else (), html_path, files.checkpoint
        )
        run_result = RunResult(report, files.last_detector, files.best_detector)
        if kept is None:
            return run_result
        return attach_detector(run_result, partial(kept.detector.copy_with_weights, kept.source.state_dict))

    def finalize_without_scores(
        self, inputs: StageInputs, latest_result: EvaluationResult | None
    ) -> RunResult:
        """Log the last heatmaps of a run that has no monitor, or whose every evaluation failed."""
        request = self._request
        is_current = inputs.context.step == request.context.step
        if not (is_current and inputs.plan.has_heatmaps):
            data = inputs.data if is_current else replace(inputs.data, baseline=None)
            inputs = replace(inputs, data=data, context=request.context)
            self._logger.log_images(self._images.draw_heatmaps(request.source, inputs, EvaluationResult()))
        if self._config.detection is None:
            return RunResult()
        error = self._failures.latest_errors.get("the monitor", "")
        return RunResult.from_missing_verdict(f"No weights could be scored. {error}".strip())

    def _score_last_weights(
        self, latest_inputs: StageInputs, latest_result: EvaluationResult | None
    ) -> tuple[StageInputs, EvaluationResult]:
        """Return the latest evaluation if it was of the last weights, or else a new one of the detection."""
        request = self._request
        stage = self._executor.detection_stage
        assert stage is not None
        stale_data = replace(latest_inputs.data, baseline=None)
        inputs = replace(latest_inputs, data=stale_data, context=request.context)
        if not request.has_validation_weights:
            return inputs, EvaluationResult()
        with (
            self._failures.warn_and_continue("the last weights' results"),
            self._executor.open_runner(request.source, inputs.data) as runner,
        ):
            if latest_result is None:  # the data is fresh, and so is its baseline
                scored_data = latest_inputs.data
            elif self._are_weights_unchanged(runner, latest_inputs, latest_result):
                return replace(latest_inputs, context=request.context), latest_result
            else:
                scored_data = replace(stale_data, baseline=_estimate_baseline(runner, inputs))
            scored_inputs = replace(inputs, data=scored_data)
            return inputs, self._executor.run_stages([stage], runner, scored_inputs, EvaluationResult())
        return inputs, EvaluationResult()

    def _are_weights_unchanged(
        self, runner: TaskRunner, inputs: StageInputs, result: EvaluationResult
    ) -> bool:
        """Weight averaging and pruning may change the weights without another step."""
        if result.detection is None or inputs.context.step != self._request.context.step:
            return False
        table = result.detection.in_dist_table
        sample = inputs.data.in_dist_sample[table["_row"][:_WEIGHT_CHECK_INPUT_COUNT]]
        logits = sample.map_groups(partial(runner.predict_in_chunks, reduce=subsample_logits))
        return is_close(
            logits, table["_subsampled_logits"][:_WEIGHT_CHECK_INPUT_COUNT], _WEIGHT_CHECK_TOLERANCE
        )

    def _explain_decline(
        self, history: Sequence[Record], rule: StopRule, inputs: StageInputs, result: EvaluationResult
    ) -> DeclineExamples | None:
        """It needs the last weights, so it runs before `_select_weights` may restore the best ones."""
        if not (self._config.detection and self._config.detection.page):
            return None
        store = self._checkpoint_store
        explainer = DeclineExplainer(self._executor, self._request.source, store.get_path, store.read_weights)
        with self._failures.warn_and_continue("the heatmaps before and after the decline"):
            return explainer.compute_examples(history, rule, inputs, result)
        return None

    def _select_weights(
        self,
        validated_history: Sequence[Record],
        history: Sequence[Record],
        last: Record | None,
        rule: StopRule,
        degraded_set_name: str | None,
    ) -> Verdict:
        """`history` is `validated_history`, with the record of the last weights if no validation saw them."""
        store = self._checkpoint_store
        best = select_saved_best(
            rule, validated_history, degraded_set_name, lambda each: bool(store.get_path(each))
        )
        best_path = store.get_path(best) if best else ""
        is_restored = False
        if best_path:
            with self._failures.warn_and_continue("restoring the best weights"):
                is_restored = store.restore_weights(best_path)
        user_selection = None
        with self._failures.warn_and_continue("the comparison with your ModelCheckpoint"):
            user_selection = store.find_user_selection(history)
        return Verdict(
            history,
            rule,
            best,
            last,
            best_path if file_exists(best_path) else "",
            is_restored,
            self._request.stop,
            user_selection,
            missing_scores_hint=NAN_HINT if self._request.has_validation_weights else _UNKNOWN_AVERAGE_HINT,
        )

    def _fit_and_save_detector(
        self, verdict: Verdict, fitter: DetectorFitter, last_scores: DetectionScores | None
    ) -> tuple[FittedDetector | None, RunFiles]:
        """Return the detector of the weights to keep, and the run's files.

        The other weights' detector is the same one if the weights are equal, and is otherwise deferred.
        """
        request = self._request
        last_path, best_path = request.locations.get_detector_paths(verdict.keeps_best)
        if not (verdict.last or verdict.is_restored):
            last_path = ""
        if not (verdict.best and verdict.best_path):
            best_path = ""
        best_source = None
        if verdict.keeps_best or (verdict.best and verdict.best["step"] == request.context.step):
            best_source = self._read_best_weights(verdict)
        is_best_last = best_source is not None and _have_same_weights(best_source, request.source)

        kept = None
        if verdict.keeps_best and best_source:
            kept = fitter.fit_detector(best_source, _get_best_context(verdict))
        elif not verdict.keeps_best and (verdict.last or verdict.is_restored):
            kept = fitter.fit_detector(request.source, request.context, last_scores)

        last_file, best_file = DetectorFile(), DetectorFile()
        if is_best_last or not verdict.keeps_best:
            last_file.path = self._save_detector(kept, last_path, request.locations.is_writer)
        elif last_path:
            last_weights = copy_to_host(request.source.state_dict or request.source.model.state_dict())
            last_source = replace(request.source, state_dict=last_weights)
            last_file.create_file = partial(
                self._create_detector_file, fitter, lambda: last_source, request.context, last_path
            )
        if is_best_last or verdict.keeps_best:
            best_file.path = self._save_detector(kept, best_path, request.locations.is_writer)
        elif best_path:
            read_source = partial(self._read_best_weights, verdict)
            best_file.create_file = partial(
                self._create_detector_file, fitter, read_source, _get_best_context(verdict), best_path
            )

        has_checkpoint = verdict.keeps_best or is_best_last
        checkpoint_path = self._checkpoint_store.ensure_recommended_checkpoint(
            verdict.best_path if has_checkpoint else "",
            needs_last_weights=not has_checkpoint and verdict.kept is not None,
        )
        kept_file = best_file if verdict.keeps_best else last_file
        return kept, RunFiles(checkpoint_path, kept_file.path, last_file, best_file)

    def _read_best_weights(self, verdict: Verdict) -> WeightSource | None:
        if verdict.best_path:
            with self._failures.warn_and_continue("the best weights' detector"):
                weights = self._checkpoint_store.read_weights(verdict.best_path)
                return replace(self._request.source, state_dict=weights)
        return None

    def _create_detector_file(
        self,
        fitter: DetectorFitter,
        read_source: Callable[[], WeightSource | None],
        context: EvaluationContext,
        path: str,
    ) -> str:
        """Fit and save a deferred detector. Any rank that is asked for it writes it, atomically."""
        source = read_source()
        fitted = fitter.fit_detector(source, context) if source else None
        return self._save_detector(fitted, path, is_writer=True)

    def _save_detector(self, fitted: FittedDetector | None, path: str, is_writer: bool) -> str:
        """Return `path`, or "" if there is nothing to save or the write fails."""
        if fitted is None or not path:
            return ""
        with self._failures.warn_and_continue("saving a detector"):
            if is_writer:
                fitted.detector.save(path)
            return path
        return ""

    def _add_detector_figures(self, verdict: Verdict, kept: FittedDetector, data: EvaluationData) -> Verdict:
        verdict = replace(
            verdict,
            detector_metrics=compute_detector_figures(kept.detection, data),
            in_dist_count=len(kept.detection.in_dist_table["_row"]),
        )
        with self._failures.warn_and_continue("the confidence baseline"):
            verdict = replace(verdict, baseline_metrics=compute_baseline_figures(kept.detection, data))
        with self._failures.warn_and_continue("the acceptance figures"):
            verdict = replace(verdict, acceptance=compute_acceptance_figures(kept.detection))
        return verdict

    def _add_class_figures(self, verdict: Verdict, table: PredictionTable, data: EvaluationData) -> Verdict:
        if not isinstance(data.task, Multiclass):
            return verdict
        with self._failures.warn_and_continue("the false alarms by class"):
            classes = find_overflagged_classes(table.rows[: table.validation_count], verdict.in_dist_count)
            verdict = replace(verdict, overflagged_classes=classes)
        return verdict


def attach_detector(result: RunResult, build_detector: Callable[[], UnusualInputDetector]) -> RunResult:
    """Return `result` with a detector on its own copy of the model, or with the reason why that failed."""
    try:
        return replace(result, detector=build_detector())
    except Exception as error:
        return replace(
            result, missing_detector_reason=f"The detector cannot have its own copy of the model. {error}"
        )


def _estimate_baseline(runner: TaskRunner, inputs: StageInputs) -> CleanBaseline | None:
    """Return the metric on all held validation inputs, for weights that no validation has seen."""
    (table,) = compute_score_tables([inputs.data.held_sample], Scorer(["novelty"]), runner, inputs.collective)
    metric = compute_table_metric(table, inputs.data.task)
    return CleanBaseline(metric, {}) if metric else None


def _get_best_context(verdict: Verdict) -> EvaluationContext:
    assert verdict.best is not None
    return EvaluationContext(verdict.best["epoch"], verdict.best["step"])


def _have_same_weights(first: WeightSource, second: WeightSource) -> bool:
    return are_weights_equal(first.model.state_dict(), first.state_dict or {}, second.state_dict or {})
