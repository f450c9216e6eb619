"""Running the stages of an evaluation on the run's one `TaskRunner`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.ood_checks import check_ood_preprocessing
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.engine.config import EngineConfig
from lightning_noisegrad.engine.device_samples import DeviceSampleCache
from lightning_noisegrad.errors import FailureLog, SetupError, UndefinedError, UnsupportedError
from lightning_noisegrad.evaluation.calibration_stage import CalibrationStage
from lightning_noisegrad.evaluation.cost_model import CostModel
from lightning_noisegrad.evaluation.detection_stage import DetectionStage
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_stage import HeatmapStage
from lightning_noisegrad.evaluation.stage import EvaluationResult, Stage, StageInputs
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.heatmap_grid import render_single_input
from lightning_noisegrad.tasks.task_runner import TaskRunner

# Takes a label, and yields a function that counts inputs.
ProgressDisplay = Callable[[str], AbstractContextManager[Callable[[int], object]]]

_SINGLE_INPUT_FAILURE = (
    "The model fails on one input taken out of its batch. If it needs batch-dependent preprocessing, such "
    "as trimming the padding to the longest sequence, pass a `forward=` that applies it."
)


class StageExecutor:
    """Owns the runner, whose replica lasts for the whole run, and the stages.

    Attributes:
        detection_stage: The stage of `FisherAUCMonitor`, if there is one.
        noise_stages: The calibration and heatmap stages that passed `check_setup`, by name and in order.
        device_samples: The copies of the held inputs that detection and calibration run on.
    """

    def __init__(self, config: EngineConfig, failures: FailureLog, show_progress: ProgressDisplay) -> None:
        self._config = config
        self._failures = failures
        self._show_progress = show_progress
        self._runner: TaskRunner | None = None
        self.detection_stage = DetectionStage(config.detection) if config.detection else None
        self.noise_stages: dict[str, Stage[Any]] = {}
        self.device_samples = DeviceSampleCache()

    @contextmanager
    def open_runner(self, source: WeightSource, data: EvaluationData) -> Iterator[TaskRunner]:
        """Yield the runner with the weights of `source`, under a fixed seed, and release them afterwards."""
        runner = self._get_runner(data.adapter)
        try:
            with (
                use_global_seed(0, source.target_device),
                runner.sync_weights(source, data.in_dist_sample.first_group),
            ):
                yield runner
        finally:
            runner.release_weights()

    def predict_logits(self, source: WeightSource, adapter: ModelAdapter, inputs: Inputs) -> Tensor:
        """Return the logits of one validation batch. `source` must not change until `release_weights`."""
        runner = self._get_runner(adapter)
        context = runner.activate() if runner.has_weights else runner.sync_weights(source, inputs)
        with use_global_seed(0, source.target_device), context:
            return runner.predict_in_chunks(inputs)

    def release_weights(self) -> None:
        """Free the runner's copies of tensors, so that they take no memory from training."""
        if self._runner:
            self._runner.release_weights()

    def check_setup(
        self, source: WeightSource, data: EvaluationData, notify: Callable[[str], None]
    ) -> CostModel:
        """Try each stage on a few inputs, and return the model's costs.

        An invalid set-up raises. An `UndefinedError`, as from NaN or untrained weights, is suppressed. An
        optional stage that does not support this model is disabled, and `notify` is called with the reason.
        """
        stages = self._build_noise_stages() if data.task.is_prediction else []
        with ExitStack() as stack:
            try:
                runner = stack.enter_context(self.open_runner(source, data))
            except RuntimeError as error:
                raise SetupError(f"{_SINGLE_INPUT_FAILURE} {error}") from error
            has_heatmaps = any(isinstance(stage, HeatmapStage) for stage in stages)
            costs = CostModel.from_runner(runner, data.in_dist_sample.first_group[:1], has_heatmaps)
            for set_name, sample in data.ood_samples.items():
                check_ood_preprocessing(set_name, sample, data.in_dist_sample, runner.find_nan_outputs)
            if self.detection_stage:
                with suppress(UndefinedError):
                    self.detection_stage.check_setup(runner, data)
            self.noise_stages = {
                stage.name: stage for stage in stages if self._can_run_stage(stage, runner, data, notify)
            }
        return costs

    def run_stages(
        self, stages: Sequence[Stage[Any]], runner: TaskRunner, inputs: StageInputs, result: EvaluationResult
    ) -> EvaluationResult:
        """Return `result` with the outputs and times of `stages`, none of which needs another's outputs.

        All stages compute, and then all summarize, with one collective after each of the two phases. A stage
        that fails on any rank is skipped on all, with a warning.
        """
        collective = inputs.collective
        seconds: defaultdict[str, float] = defaultdict(float)

        def defer_timed_call[T](stage: Stage[Any], function: Callable[[], T]) -> Callable[[], T]:
            start_time = time.perf_counter()
            get_output = collective.defer_call(function)
            seconds[stage.name] += time.perf_counter() - start_time
            return get_output

        def summarize_stage(stage: Stage[Any], get_computed: Callable[[], Any]) -> EvaluationResult:
            return stage.summarize(get_computed(), inputs)

        computed = [
            defer_timed_call(stage, partial(self._compute_stage, stage, runner, inputs, result))
            for stage in stages
        ]
        collective.send_deferred()
        summaries = [
            defer_timed_call(stage, partial(summarize_stage, stage, get_computed))
            for stage, get_computed in zip(stages, computed, strict=True)
        ]
        collective.send_deferred()
        for stage, get_summary in zip(stages, summaries, strict=True):
            with self._failures.warn_and_continue(f"the {stage.name}", inputs.context.epoch):
                timing = EvaluationResult({f"seconds/{stage.name}": seconds[stage.name]})
                result = result.merge(get_summary()).merge(timing)
        return result

    def _compute_stage(
        self, stage: Stage[Any], runner: TaskRunner, inputs: StageInputs, result: EvaluationResult
    ) -> Any:
        with self._show_progress(stage.progress_label) as count_inputs, runner.report_passes(count_inputs):
            data = inputs.data
            if not isinstance(stage, HeatmapStage):  # which draws its few inputs on the host
                data = self.device_samples.move_samples(data, runner)
            return stage.compute(runner, replace(inputs, data=data), result)

    def _get_runner(self, adapter: ModelAdapter) -> TaskRunner:
        runner = self._runner
        if runner is None or runner.user_forward != adapter.forward or runner.task != adapter.task:
            runner = self._runner = TaskRunner(adapter.forward, task=adapter.task)
        return runner

    def _build_noise_stages(self) -> list[Stage[Any]]:
        stages: list[Stage[Any]] = []
        if self._config.calibration:
            stages.append(CalibrationStage(self._config.calibration))
        if self._config.heatmaps:
            stages.append(HeatmapStage(self._config.heatmaps, render_single_input))
        return stages

    def _can_run_stage(
        self, stage: Stage[Any], runner: TaskRunner, data: EvaluationData, notify: Callable[[str], None]
    ) -> bool:
        try:
            stage.check_setup(runner, data)
        except UndefinedError:
            return True  # the result is undefined for these weights, but may be defined for later ones
        except Exception as error:
            is_user_mistake = isinstance(error, SetupError) and not isinstance(error, UnsupportedError)
            if is_user_mistake or stage.name not in self._config.optional:
                raise
            notify(f"This run has no {stage.name}. {error}")
            return False
        return True
