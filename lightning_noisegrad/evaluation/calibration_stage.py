"""The stage that calibrates NoiseGrad's noise levels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lightning_noisegrad.calibration.noise_evaluator import CalibrationConfig
from lightning_noisegrad.calibration.sigma_pooling import (
    SigmaEstimate,
    compute_heatmap_sigma,
    refine_heatmap_sigma,
)
from lightning_noisegrad.calibration.sigma_search import (
    Calibration,
    calibrate_noise_levels,
    check_calibration,
)
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.stage import EvaluationResult, StageInputs
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.task_runner import TaskRunner

ComputedSigma = tuple[Calibration | None, SigmaEstimate | None]  # the value to log, and the pooled one

_REFINEMENT_SEED_OFFSET = 2**40  # above any step, so that the added draws differ from the tracked ones


@dataclass
class CalibrationStage:
    """Finds the noise that costs `config.drop` of the metric above chance."""

    config: CalibrationConfig
    name: str = "calibration"
    progress_label: str = "calibrating sigma"

    def check_setup(self, runner: TaskRunner, data: EvaluationData) -> None:
        """Raise if the labels or the user's metric do not allow a calibration."""
        check_calibration(runner, data.in_dist_sample, self.config)

    def compute(
        self, runner: TaskRunner, inputs: StageInputs, result: EvaluationResult
    ) -> Callable[[], ComputedSigma]:
        """Search for σ accurately on all ranks, or track it on the first, whose few draws need no others."""
        if not inputs.needs_accurate_sigma:
            local_inputs = replace(inputs, collective=Collective())
            return inputs.collective.defer_broadcast(partial(self._track_sigma, runner, local_inputs))
        with inputs.collective.propagate_errors():
            calibration = self._calibrate(runner, inputs, inputs.context.step, inputs.previous_calibration)
        return lambda: (calibration, None)

    def summarize(self, computed: Callable[[], ComputedSigma], inputs: StageInputs) -> EvaluationResult:
        """Return the calibration with its scalars, and the pooled σ."""
        calibration, pooled_sigma = computed()
        scalars: dict[str, float] = {}
        if calibration:
            scalars |= {"noisegrad/sigma": calibration.sigma, "noisegrad/accuracy_drop": calibration.drop}
        if calibration and self.config.input_noise:
            scalars["noisegrad/input_sigma"] = calibration.input_sigma
        return EvaluationResult(scalars, calibration=calibration, pooled_sigma=pooled_sigma)

    def _track_sigma(self, runner: TaskRunner, inputs: StageInputs) -> ComputedSigma:
        """Return a rough calibration if one is needed, and its pool with the run's other estimates."""
        step = inputs.context.step
        estimates = inputs.sigma_estimates
        calibration = None
        if inputs.needs_fresh_sigma:
            # A new seed each time, so that one unlucky set of draws does not bias the whole run.
            calibration = self._calibrate(runner, inputs, step, inputs.previous_calibration)
            estimates = [*estimates, SigmaEstimate.from_calibration(calibration, step)]
        if not inputs.needs_refined_sigma:
            return calibration, compute_heatmap_sigma(estimates, step)
        refine = partial(self._calibrate, runner, inputs, step + _REFINEMENT_SEED_OFFSET)
        return calibration, refine_heatmap_sigma(refine, estimates, step, self.config.drop)

    def _calibrate(
        self,
        runner: TaskRunner,
        inputs: StageInputs,
        seed: int,
        start: Calibration | None,
        round_scale: int = 1,
    ) -> Calibration:
        data = inputs.data
        config = replace(self.config, seed=seed)
        # Balanced accuracy gains from the extra inputs of rare classes, which would bias the user's metric.
        sample = data.held_sample if config.metric is None else data.in_dist_sample
        is_rough = not inputs.needs_accurate_sigma
        return calibrate_noise_levels(
            runner, sample, config, start, inputs.collective, data.baseline, is_rough, round_scale
        )
