"""The engine, which knows no Trainer: it checks a set-up, evaluates weights and finalizes a run."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from lightning_noisegrad.calibration.sigma_pooling import SigmaEstimate
from lightning_noisegrad.calibration.sigma_search import CALIBRATION_SAMPLE_SIZE, Calibration
from lightning_noisegrad.data.reservoir import MAX_SAMPLE_COUNT
from lightning_noisegrad.engine.config import EngineConfig
from lightning_noisegrad.engine.finalization import CheckpointStore, FinalizationRequest, RunFinalizer
from lightning_noisegrad.engine.results import RunResult
from lightning_noisegrad.engine.stage_executor import ProgressDisplay, StageExecutor
from lightning_noisegrad.engine.state import RunState, RunStore
from lightning_noisegrad.errors import require
from lightning_noisegrad.evaluation.cost_model import CostModel
from lightning_noisegrad.evaluation.data_fingerprint import is_same_data
from lightning_noisegrad.evaluation.detection_scalars import map_auc_keys
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_entries import draws_token_ids
from lightning_noisegrad.evaluation.heatmap_selection import CANDIDATE_COUNT
from lightning_noisegrad.evaluation.heatmap_stage import HeatmapStage
from lightning_noisegrad.evaluation.plan import EvaluationContext, EvaluationPlan, Workload, plan_evaluation
from lightning_noisegrad.evaluation.stage import EvaluationResult, Stage, StageInputs
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.artifact_logger import ArtifactLogger
from lightning_noisegrad.reporting.charts import get_chart_renderers, get_overview_renderer
from lightning_noisegrad.reporting.console import print_message
from lightning_noisegrad.reporting.detection_logging import log_detection_summaries
from lightning_noisegrad.reporting.heatmap_images import get_heatmap_renderers
from lightning_noisegrad.reporting.log_keys import add_key_prefix
from lightning_noisegrad.selection.degradation import Degradation
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.selection.history import append_record, get_detector_score_name

_HEATMAP_ONLY_OOD_COUNT = 16  # inputs of each set to hold where nothing is scored
_TOKEN_IDS_MESSAGE = (
    "The heatmaps show token ids, because no tokenizer was found. To show words, pass `decode=`, as in "
    "`NoiseGradHeatmaps(decode=tokenizer.decode)`."
)
_FEATURES_WARNING = (
    "The model's output cannot be confirmed as a prediction. {} So this run has `novelty` and the detector, "
    "but no Fisher form, accuracy, sigma or heatmaps, and by default no early stop. If it is a prediction, "
    "pass its `task=`, with `unpack=` for labels that the step changes. `task='features'` ends this warning."
)


@dataclass(frozen=True)
class Evaluation:
    """One call of `MonitorEngine.evaluate`.

    Attributes:
        scalars: The values to log, under their full keys. Those of a stage that failed are NaN.
        degradations: The sustained ones, the most severe first.
    """

    inputs: StageInputs
    result: EvaluationResult
    scalars: dict[str, float]
    degradations: Sequence[Degradation]


class MonitorEngine:
    """Owns the run's state and the stages of one prefix.

    Attributes:
        stop_rule: The stopper's rule, or None if there is no stopper or it does not apply to the task.
        checked_task: The name of the task that `check_setup` last passed, or None before it has.
    """

    def __init__(
        self,
        config: EngineConfig,
        store: RunStore,
        collective: Collective,
        artifact_logger: ArtifactLogger,
        show_progress: ProgressDisplay,
    ) -> None:
        self.config = config.add_required_calibration()
        self.collective = collective
        self.artifact_logger = artifact_logger
        self.failures = artifact_logger.failures
        self.executor = StageExecutor(self.config, self.failures, show_progress)
        self.stop_rule = config.stopping
        self.checked_task: str | None = None
        self._store = store
        self._costs: CostModel | None = None
        self._latest: Evaluation | None = None
        self._printed_messages: set[str] = set()
        self._scalar_keys: dict[str, None] = {}  # those that each evaluation should have, as an ordered set
        self._check_stop_rule_has_its_score()

    @property
    def state(self) -> RunState:
        """The run's state, which the callbacks' state dicts are views of."""
        return self._store.state

    def update_state(self, **changes: Any) -> None:
        """Replace the given fields of `state`."""
        self._store.state = replace(self._store.state, **changes)

    @property
    def has_evaluated(self) -> bool:
        """Whether this engine has evaluated any weights, and so holds the data that `finalize` needs."""
        return self._latest is not None

    @property
    def degradation_rule(self) -> StopRule:
        """The rule that finds degradations. Without a stopper they are only reported."""
        return self.stop_rule or StopRule()

    @property
    def selection_rule(self) -> StopRule:
        """The rule that selects the best record. Without a stopper it goes by the detector."""
        return self.stop_rule or StopRule(get_detector_score_name(self.state.history[-1]))

    @property
    def degraded_set_name(self) -> str | None:
        """The set on which the stopper selects the best record, or None for the mean over all sets."""
        return self.stop_rule.find_degraded_set(self.state.history) if self.stop_rule else None

    @property
    def ood_capacity(self) -> int:
        """How many inputs of each OOD set to hold."""
        if self.config.detection:
            return self.config.detection.max_samples or MAX_SAMPLE_COUNT
        return _HEATMAP_ONLY_OOD_COUNT if self.config.heatmaps else 0

    @property
    def in_dist_capacity(self) -> int:
        """How many validation inputs to hold. A corruption takes as many again as are scored."""
        return max(
            2 * self.ood_capacity, CALIBRATION_SAMPLE_SIZE if self.config.calibration else CANDIDATE_COUNT
        )

    def print_once(self, message: str) -> None:
        """Print `message` on the first rank, unless it has been printed before."""
        if self.collective.rank == 0 and message not in self._printed_messages:
            self._printed_messages.add(message)
            print_message(message)

    def check_setup(self, source: WeightSource, data: EvaluationData) -> None:
        """Raise a `SetupError` if the options, the model and the data do not fit. All ranks must call it."""
        if list(data.corruption_mixes) == list(data.ood_samples) == ["unusual"]:
            corruptions = ", ".join(data.corruption_mixes["unusual"])
            self.print_once(f"Validation data with mild shifts stands in: {corruptions}.")
        is_prediction = data.task.is_prediction
        require(
            is_prediction or self.config.detection,
            f"{data.adapter.fallback_reason} Sigma and heatmaps need a prediction's `task=`.",
        )
        has_stopper = is_prediction or "stopping" not in self.config.optional
        self.stop_rule = self.config.stopping if has_stopper else None
        with self.collective.propagate_errors():
            self._costs = self.executor.check_setup(source, data, self.print_once)
            if self.executor.detection_stage:
                scores = self.executor.detection_stage.scorer.get_scores_for_task(data.task)
                self._scalar_keys = dict.fromkeys(map_auc_keys(scores, data.ood_samples))
                if self.stop_rule:
                    has_fisher_form = data.task.has_distribution
                    score = self.stop_rule.score if has_fisher_form else self.stop_rule.resolve_score(scores)
                    _check_score_is_computed(score, scores)
        heatmaps = self.config.heatmaps if "heatmaps" in self.executor.noise_stages else None
        if heatmaps and self.artifact_logger.image_loggers and draws_token_ids(heatmaps, data):
            self.print_once(_TOKEN_IDS_MESSAGE)
        self.checked_task = data.task.name

    def evaluate(self, source: WeightSource, data: EvaluationData, context: EvaluationContext) -> Evaluation:
        """Run the planned stages on the weights of `source`, and add their results to `state`.

        All ranks must call it, inside `Collective.propagate_errors`. A stage that fails on any rank is
        skipped on all, with one warning.
        """
        if data.adapter.fallback_reason:
            self.failures.warn_once("features", _FEATURES_WARNING.format(data.adapter.fallback_reason))
        plan = self._plan_evaluation(data, context)
        inputs = self._build_stage_inputs(data, context, plan)
        stages = self.executor.detection_stage, self.executor.noise_stages.get("calibration")
        with self.executor.open_runner(source, data) as runner:
            result = self.executor.run_stages(list(filter(None, stages)), runner, inputs, EvaluationResult())
            self._add_result_to_state(result, inputs)

            start_time = time.perf_counter()
            rule = self.degradation_rule
            degradations = rule.find_sustained_degradations(self.state.history) if result.record else []
            stopping_seconds = time.perf_counter() - start_time
            if context.is_training and not context.is_last and self._has_unreported(degradations):
                inputs = replace(inputs, plan=replace(plan, has_preview=True))
            heatmap_stage = self._select_heatmap_stage(inputs.plan)
            if heatmap_stage:
                result = self.executor.run_stages([heatmap_stage], runner, inputs, result)

        scalars = dict(result.scalars)
        if result.record and self.stop_rule:
            scalars["seconds/stopping"] = stopping_seconds
        self._scalar_keys |= dict.fromkeys(filter(_is_logged_at_every_evaluation, scalars))
        scalars = self.get_undefined_scalars() | {
            self._add_prefix(key): value for key, value in scalars.items()
        }
        self.update_state(rows=[*self.state.rows, {**scalars, "step": context.step}])
        self._latest = Evaluation(inputs, result, scalars, degradations)
        return self._latest

    def get_undefined_scalars(self) -> dict[str, float]:
        """Return NaN for each key of an evaluation, to overwrite its stale value in `callback_metrics`."""
        return dict.fromkeys(map(self._add_prefix, self._scalar_keys), math.nan)

    def log_artifacts(self, evaluation: Evaluation, step: int) -> None:
        """Send the histograms and images of `evaluation` to the loggers, at `step`."""
        logger, result = self.artifact_logger, evaluation.result
        logger.wait_for_images()  # those of the previous evaluation, so that images never pile up
        logger.step = step
        plan = evaluation.inputs.plan
        if result.detection:
            log_detection_summaries(logger, result.detection)
        if result.detection and evaluation.inputs.needs_images:
            history, rule = self.state.history, self.degradation_rule
            if plan.has_charts:
                logger.log_images(get_chart_renderers(result.detection, history, rule))
            elif plan.has_preview:
                logger.log_images(get_overview_renderer(history, rule))
        if result.heatmaps:
            logger.log_images(get_heatmap_renderers(result.heatmaps))

    def finalize(
        self,
        request: FinalizationRequest,
        checkpoint_store: CheckpointStore,
        data: EvaluationData | None = None,
    ) -> RunResult:
        """Select the weights to keep, fit their detector, and write the verdict and the other artifacts.

        Each rank works alone, since a gloo rank that exits right after a collective may abort the others.
        `data` is a fresh pass over the validation data, for an engine that has not evaluated any weights.
        """
        if self._latest:
            inputs, result = self._latest.inputs, self._latest.result
        else:
            assert data is not None
            inputs, result = (
                StageInputs(data, request.context, EvaluationPlan(self.state.budget), Collective()),
                None,
            )
        if "calibration" in self.executor.noise_stages and result and not self.state.calibration:
            self.print_once(
                f"No sigma was calibrated. {self.failures.latest_errors.get('the calibration', '')}"
            )
        inputs = replace(
            inputs,
            collective=Collective(),
            previous_calibration=self._get_latest_calibration(),
            sigma_estimates=self._list_sigma_estimates(),
            needs_accurate_sigma=inputs.needs_accurate_sigma
            if self._latest
            else not self.state.sigma_estimates,
            needs_fresh_sigma=False,
            needs_refined_sigma=True,
            needs_images=bool(self.artifact_logger.image_loggers) and not request.is_interrupted,
        )
        finalizer = RunFinalizer(self.config, self.executor, self.artifact_logger, request, checkpoint_store)
        if not self.config.detection or not self.state.history:
            return finalizer.finalize_without_scores(inputs, result)
        return finalizer.finalize_run(self.state, self.selection_rule, self.degraded_set_name, inputs, result)

    def _plan_evaluation(self, data: EvaluationData, context: EvaluationContext) -> EvaluationPlan:
        assert self._costs is not None, "`check_setup` comes first"
        state = self.state
        budget = state.budget
        if state.history and budget.sample_count is None:  # format 1 scored the largest sample
            budget = replace(budget, sample_count=MAX_SAMPLE_COUNT)
        set_sizes = [len(sample) for sample in (data.in_dist_sample, *data.ood_samples.values())]
        stage = self.executor.detection_stage
        workload = Workload(
            self._costs,
            set_sizes,
            evaluation_count=len(state.rows) + 1,
            uses_outlier_exposure=stage is not None and stage.uses_outlier_exposure(data),
        )
        heatmaps = self.config.heatmaps if "heatmaps" in self.executor.noise_stages else None
        plan = plan_evaluation(self.config.detection, heatmaps, budget, context, workload)
        if plan.cost_summary:
            task_note = "" if data.task.name == "multiclass" else f"The task is {data.task.name!r}. "
            self.print_once(task_note + plan.cost_summary)
        return plan

    @cached_property
    def _has_image_loggers_on_rank_zero(self) -> bool:
        return self.collective.broadcast_from_rank_zero(lambda: bool(self.artifact_logger.image_loggers))

    def _has_unreported(self, degradations: Sequence[Degradation]) -> bool:
        return any(each.set_name not in self.state.reported_degradations for each in degradations)

    def _select_heatmap_stage(self, plan: EvaluationPlan) -> Stage[Any] | None:
        """Return the stage of the full heatmaps or of their preview, or None if `plan` has neither."""
        stage = self.executor.noise_stages.get("heatmaps")
        if plan.has_heatmaps or not isinstance(stage, HeatmapStage):
            return stage
        if plan.has_preview and stage.config.allows_previews and self._has_image_loggers_on_rank_zero:
            return replace(stage, is_preview=True)
        return None

    def _build_stage_inputs(
        self, data: EvaluationData, context: EvaluationContext, plan: EvaluationPlan
    ) -> StageInputs:
        needs_images = bool(self.artifact_logger.image_loggers)
        draws_heatmaps = self._has_image_loggers_on_rank_zero and plan.has_heatmaps
        has_budget = self.config.detection is not None and context.is_training
        return StageInputs(
            data,
            context,
            plan,
            self.collective,
            previous_calibration=self._get_latest_calibration(),
            sigma_estimates=self._list_sigma_estimates(),
            needs_accurate_sigma=not has_budget,
            needs_refined_sigma=draws_heatmaps,
            needs_images=needs_images,
        )

    def _add_result_to_state(self, result: EvaluationResult, inputs: StageInputs) -> None:
        if self.config.detection and inputs.context.is_training:
            self._reset_history_if_data_changed(inputs)
        self.update_state(budget=inputs.plan.budget)
        if result.record:
            self.update_state(history=append_record(self.state.history, result.record))
            if len(self.state.history) == 1:  # earlier weights can no longer be compared
                self.update_state(checkpoints={}, best_path="", reported_degradations={})
        if result.calibration:
            self.update_state(calibration=asdict(result.calibration), calibrated_epoch=inputs.context.epoch)
        if result.calibration and not inputs.needs_accurate_sigma:
            estimate = SigmaEstimate.from_calibration(result.calibration, inputs.context.step)
            self.update_state(sigma_estimates=[*self.state.sigma_estimates, asdict(estimate)])

    def _reset_history_if_data_changed(self, inputs: StageInputs) -> None:
        state, fingerprint = self.state, inputs.data.fingerprint
        has_same_data = is_same_data(state.data_fingerprint or fingerprint, fingerprint)
        has_same_sample_count = state.budget.sample_count in (None, inputs.plan.budget.sample_count)
        if state.history and not (has_same_data and has_same_sample_count):
            epoch = inputs.context.epoch
            self.print_once(
                f"The scored data has changed at epoch {epoch}, so its AUC's history starts afresh."
            )
            self.update_state(history=[])
        self.update_state(data_fingerprint=fingerprint)

    def _get_latest_calibration(self) -> Calibration | None:
        return Calibration(**self.state.calibration) if self.state.calibration else None

    def _list_sigma_estimates(self) -> list[SigmaEstimate]:
        return [SigmaEstimate(**fields) for fields in self.state.sigma_estimates]

    def _add_prefix(self, key: str) -> str:
        return add_key_prefix(self.config.prefix, key)

    def _check_stop_rule_has_its_score(self) -> None:
        if self.stop_rule is None:
            return
        stage = self.executor.detection_stage
        require(stage, "AUCEarlyStopping needs a monitor. Add a FisherAUCMonitor with the same prefix.")
        # Whether "fisher" resolves to "novelty" depends on the task, so `check_setup` checks that score.
        if stage and self.stop_rule.score != "fisher":
            _check_score_is_computed(self.stop_rule.score, stage.scorer.scores)


def _is_logged_at_every_evaluation(key: str) -> bool:
    is_quality_metric = key in ("noisegrad/faithfulness", "noisegrad/robustness", "noisegrad/localisation")
    return not is_quality_metric and not key.startswith("seconds/")


def _check_score_is_computed(score: str, scores: Collection[str]) -> None:
    require(
        score in scores,
        f"AUCEarlyStopping watches {score!r}, but the monitor has {list(scores)}. "
        "Add it to the monitor's `scores`, or choose another `score`.",
    )
