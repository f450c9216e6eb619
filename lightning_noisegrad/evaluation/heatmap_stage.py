"""The stage that computes NoiseGrad heatmaps, and their quality."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, islice

from lightning_noisegrad.attribution.quality import compute_quality_metrics
from lightning_noisegrad.calibration.sigma_pooling import SigmaEstimate, compute_heatmap_sigma
from lightning_noisegrad.calibration.sigma_search import Calibration
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.errors import require
from lightning_noisegrad.evaluation.config import HeatmapConfig
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_data import HeatmapEntry
from lightning_noisegrad.evaluation.heatmap_entries import compute_heatmap_entries
from lightning_noisegrad.evaluation.heatmap_selection import (
    CANDIDATE_COUNT,
    MAX_SECTION_SIZE,
    HeatmapSet,
    select_missed_inputs,
    select_ood_inputs,
    select_primary_inputs,
)
from lightning_noisegrad.evaluation.stage import EvaluationResult, StageInputs
from lightning_noisegrad.tasks.task_runner import TaskRunner

_PREVIEW_DRAWS = 4
_PREVIEW_PATH_DRAWS = 8  # with fewer, each draw of integrated gradients evaluates the whole path

NoiseLevels = Calibration | SigmaEstimate
ComputedHeatmaps = tuple[HeatmapSet | None, Callable[[], dict[str, float]]]  # and the quality by metric


@dataclass
class HeatmapStage:
    """Explains a few validation and OOD inputs, on the first rank.

    Attributes:
        render_entry: Draws one entry, so that `check_setup` finds names that do not fit the inputs.
        is_preview: Whether to take few draws, and to omit the anomaly maps and the missed inputs.
    """

    config: HeatmapConfig
    render_entry: Callable[[HeatmapEntry], object]
    is_preview: bool = False
    name: str = "heatmaps"
    progress_label: str = "drawing heatmaps"

    def check_setup(self, runner: TaskRunner, data: EvaluationData) -> None:
        """Explain and draw one input, with one draw of noise."""
        config = replace(self.config, noisegrad=replace(self.config.noisegrad, draws=1, input_draws=1))
        selection = select_primary_inputs(config, data, None, CANDIDATE_COUNT)
        (entry,) = compute_heatmap_entries(runner, config, data, selection[:1], needs_anomaly_maps=False)
        self.render_entry(entry)
        if config.masks is not None:
            require(len(config.masks) == len(selection), "Give one of the `masks` for each of the `inputs`.")
            sample = Sample.from_batches([selection[0].inputs])
            compute_quality_metrics(runner, sample, config.noisegrad, config.masks[:1])

    def compute(self, runner: TaskRunner, inputs: StageInputs, result: EvaluationResult) -> ComputedHeatmaps:
        """Return the heatmaps if this rank logs images, and on all ranks the first rank's quality metrics."""
        config = self.build_calibrated_config(select_noise_levels(inputs, result))
        heatmaps = None
        if inputs.needs_images:
            heatmaps = self._compute_heatmap_set(runner, config, inputs, result)

        def compute_quality() -> dict[str, float]:
            if not config.quality:
                return {}
            selection = select_primary_inputs(config, inputs.data, result.detection, inputs.plan.sample_count)
            sample = Sample.from_batches([selected.inputs for selected in selection])
            return compute_quality_metrics(runner, sample, config.noisegrad, config.masks)

        return heatmaps, inputs.collective.defer_broadcast(compute_quality)

    def summarize(self, computed: ComputedHeatmaps, inputs: StageInputs) -> EvaluationResult:
        """Return the heatmaps, and the quality metrics as scalars."""
        heatmaps, get_quality = computed
        scalars = {f"noisegrad/{name}": value for name, value in get_quality().items()}
        return EvaluationResult(scalars, heatmaps=heatmaps)

    def _compute_heatmap_set(
        self, runner: TaskRunner, config: HeatmapConfig, inputs: StageInputs, result: EvaluationResult
    ) -> HeatmapSet:
        data, detection = inputs.data, result.detection
        sample_count = inputs.plan.sample_count
        primary = select_primary_inputs(config, data, detection, sample_count)[:MAX_SECTION_SIZE]
        ood = select_ood_inputs(data, detection, sample_count)
        missed = select_missed_inputs(data, detection) if detection and not self.is_preview else {}
        selection = list(chain(primary, *ood.values(), *missed.values()))
        time_description = f"epoch {inputs.context.epoch}"
        if self.is_preview:
            config = _reduce_draws(config)
            time_description = f"preview at {time_description}"
        needs_anomaly_maps = not self.is_preview
        entries = iter(compute_heatmap_entries(runner, config, data, selection, needs_anomaly_maps))
        calibration = select_noise_levels(inputs, result)
        noise_description = self._describe_noise(config, calibration, data.task.metric_name)
        return HeatmapSet(
            subtitle=f"{time_description}, {noise_description}",
            is_preview=self.is_preview,
            has_user_inputs=config.inputs is not None,
            primary=list(islice(entries, len(primary))),
            ood={name: list(islice(entries, len(section))) for name, section in ood.items()},
            missed={name: list(islice(entries, len(section))) for name, section in missed.items()},
        )

    def build_calibrated_config(self, calibration: NoiseLevels | None) -> HeatmapConfig:
        """Return `config` with the noise levels of `calibration`, unless the user has fixed them."""
        if not self.config.is_calibrated or calibration is None:
            return self.config
        noisegrad = replace(
            self.config.noisegrad, sigma=calibration.sigma, input_sigma=calibration.input_sigma
        )
        return replace(self.config, noisegrad=noisegrad, is_calibrated=False)

    def _describe_noise(
        self, config: HeatmapConfig, calibration: NoiseLevels | None, metric_name: str
    ) -> str:
        if not self.config.is_calibrated:
            origin = "fixed"
        elif isinstance(calibration, SigmaEstimate):
            origin = "calibrated during training"
        elif calibration is None:
            origin = "a default, since none could be calibrated"
        else:
            origin = f"calibrated, costs {calibration.drop:.0%} of {metric_name}"
        sigma, input_sigma = config.noisegrad.sigma, config.noisegrad.input_sigma
        if input_sigma:
            return f"NoiseGrad++ with σ = {sigma:.3g}, input σ = {input_sigma:.3g} ({origin})"
        return f"NoiseGrad with σ = {sigma:.3g} ({origin})"


def _reduce_draws(config: HeatmapConfig) -> HeatmapConfig:
    is_path_method = config.noisegrad.explainer == "integrated_gradients"
    draws = _PREVIEW_PATH_DRAWS if is_path_method else _PREVIEW_DRAWS
    return replace(config, noisegrad=replace(config.noisegrad, draws=draws, input_draws=1))


def select_noise_levels(inputs: StageInputs, result: EvaluationResult) -> NoiseLevels | None:
    """Return the levels that this evaluation has found, or else those that the run's earlier ones give."""
    if result.pooled_sigma or result.calibration:
        return result.pooled_sigma or result.calibration
    if inputs.sigma_estimates:
        return compute_heatmap_sigma(inputs.sigma_estimates, inputs.context.step)
    return inputs.previous_calibration
