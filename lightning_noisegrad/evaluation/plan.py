"""How many inputs an evaluation scores within the run's budget, and which images it draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_noisegrad.calibration.noise_evaluator import ROUGH_ROUND_EVALUATIONS
from lightning_noisegrad.data.reservoir import MAX_SAMPLE_COUNT
from lightning_noisegrad.detection.outlier_exposure import compute_ood_row_limit
from lightning_noisegrad.detection.records import is_new_epoch
from lightning_noisegrad.evaluation.config import DetectionConfig, HeatmapConfig
from lightning_noisegrad.evaluation.cost_model import CostModel

MIN_SAMPLE_COUNT = 64  # inputs of each set, which give an AUC within ±0.1
_MAX_UNBUDGETED_SAMPLE_COUNT = 200  # the most to score beyond the budget, if fixed costs dominate

# With outlier exposure, the detector's AUC grows with the inputs that it is fitted on. From this many of each
# set on, it is on average within 0.015 of the AUC of the saved detector, which is fitted on all held inputs.
_DETECTOR_SAMPLE_COUNT = 200


@dataclass(frozen=True)
class EvaluationContext:
    """The point of a run at which weights are evaluated. The other fields are known only during training.

    Attributes:
        trained_input_count: The inputs that all ranks have trained on since the previous evaluation.
        trained_step_count: The optimizer steps since the previous evaluation.
        run_fraction: The fraction of the run that is done, or 0 if it has no set end.
        training_loss: The mean loss of some of those steps.
    """

    epoch: int
    step: int
    is_training: bool = False
    trained_input_count: int = 0
    trained_step_count: int = 0
    run_fraction: float = 0.0
    training_loss: float | None = None

    @property
    def is_last(self) -> bool:
        """Whether the run has no steps left, so that its final images follow."""
        return self.run_fraction >= 1


@dataclass(frozen=True)
class BudgetState:
    """What the plan carries from one evaluation to the next. It is stored in checkpoints.

    Attributes:
        sample_count: The inputs to score from each set, which the first evaluation settles.
        chart_epoch, chart_step: When the monitor's images were last due, as a preview or in full.
        heatmap_epoch, heatmap_step: When the full heatmaps were last drawn.
    """

    sample_count: int | None = None
    chart_epoch: int = -1
    chart_step: int = 0
    heatmap_epoch: int = -1
    heatmap_step: int = 0


@dataclass(frozen=True)
class EvaluationPlan:
    """What one evaluation does.

    Attributes:
        budget: The state after it.
        has_charts, has_heatmaps: Whether it draws all charts, and all heatmaps with every draw of noise.
        has_preview: Whether it draws the overview chart and one heatmap grid with few draws, unless the full
            images include them.
        cost_summary: A line for the user, at the run's first evaluation.
    """

    budget: BudgetState
    has_charts: bool = False
    has_heatmaps: bool = False
    has_preview: bool = False
    cost_summary: str = ""

    @property
    def sample_count(self) -> int:
        """The most inputs to score from each set."""
        return self.budget.sample_count or MAX_SAMPLE_COUNT


@dataclass(frozen=True)
class Workload:
    """What the plan's costs depend on.

    Attributes:
        set_sizes: The number of held inputs of the validation data, and then of each OOD set.
        evaluation_count: The run's evaluations so far, this one included.
        uses_outlier_exposure: Whether the detector is fitted on the OOD sets.
    """

    costs: CostModel
    set_sizes: Sequence[int]
    evaluation_count: int
    uses_outlier_exposure: bool = False


def plan_evaluation(
    detection: DetectionConfig | None,
    heatmaps: HeatmapConfig | None,
    state: BudgetState,
    context: EvaluationContext,
    workload: Workload,
) -> EvaluationPlan:
    """Return the plan of one evaluation. Outside training or without detection, there is no budget."""
    is_first = state.sample_count is None
    if detection and detection.max_samples:
        state = replace(state, sample_count=detection.max_samples)
    if not context.is_training:
        return EvaluationPlan(state, has_charts=True, has_heatmaps=heatmaps is not None)

    cost_summary = ""
    if detection and is_first:
        sample_count, cost_summary = _allocate_budget(detection, context, workload)
        state = replace(state, sample_count=sample_count)

    now = context.epoch, context.step
    uses_previews = detection is not None and not detection.every_n_validations
    has_charts = not uses_previews and is_new_epoch(state.chart_epoch, state.chart_step, *now)
    is_preview_due = uses_previews and _has_progress_doubled(state, context)
    if has_charts or is_preview_due:
        state = replace(state, chart_epoch=context.epoch, chart_step=context.step)
    has_heatmaps = (
        heatmaps is not None
        and not (uses_previews and heatmaps.allows_previews)
        and is_new_epoch(state.heatmap_epoch, state.heatmap_step, *now)
    )
    if has_heatmaps:
        state = replace(state, heatmap_epoch=context.epoch, heatmap_step=context.step)
    has_preview = is_preview_due and not context.is_last
    return EvaluationPlan(state, has_charts, has_heatmaps, has_preview, cost_summary)


def count_detector_inputs(set_sizes: Sequence[int], sample_count: int) -> list[int]:
    """Return how many inputs of each set an evaluation fits a detector with outlier exposure on.

    Args:
        set_sizes: The number of held inputs of the validation data, and then of each OOD set.
        sample_count: The inputs of each set that get every score. The detector always includes them.
    """
    set_count = len(set_sizes) - 1
    ood_count = min(_DETECTOR_SAMPLE_COUNT, compute_ood_row_limit(set_count))
    required_counts = [_DETECTOR_SAMPLE_COUNT] + [ood_count] * set_count
    return [
        min(size, max(sample_count, count)) for size, count in zip(set_sizes, required_counts, strict=True)
    ]


def _has_progress_doubled(state: BudgetState, context: EvaluationContext) -> bool:
    """Return whether the epoch count or the step count has doubled since the last images, or none exist."""
    has_epoch_count_doubled = context.epoch + 1 >= 2 * (state.chart_epoch + 1)
    has_step_count_doubled = context.step >= max(1, 2 * state.chart_step)
    return has_epoch_count_doubled or has_step_count_doubled


def _allocate_budget(
    config: DetectionConfig, context: EvaluationContext, workload: Workload
) -> tuple[int, str]:
    """Return the run's sample count and its cost summary. All costs are means over the run's evaluations."""
    batch_size = context.trained_input_count / max(1, context.trained_step_count)
    costs = workload.costs.adjust_to_training_batch(batch_size)
    workload = replace(workload, costs=costs)
    training_cost = costs.estimate_training(context.trained_input_count, context.trained_step_count)
    run_fraction_per_evaluation = context.run_fraction / workload.evaluation_count
    if config.every_n_validations:
        schedule = "once an epoch"
        image_cost = costs.estimate_images()
    else:
        schedule = "now, whenever the epoch count has doubled, and at the end"
        preview_count = math.ceil(-math.log2(run_fraction_per_evaluation or 1))
        image_cost = preview_count * costs.estimate_preview() * run_fraction_per_evaluation
    finalization_cost = costs.estimate_finalization(sum(workload.set_sizes)) * run_fraction_per_evaluation
    fixed_cost = costs.estimate_calibration(ROUGH_ROUND_EVALUATIONS) + image_cost + finalization_cost

    max_feature_cost = costs.estimate_features(_count_extra_inputs(workload, MIN_SAMPLE_COUNT))
    allowance = config.budget * training_cost - fixed_cost - max_feature_cost
    sample_count = config.max_samples or _count_affordable_samples(workload, allowance)
    in_dist_count, *ood_counts = (min(sample_count, size) for size in workload.set_sizes)
    extra_count = _count_extra_inputs(workload, sample_count)
    scoring_cost = costs.estimate_scoring(in_dist_count + sum(ood_counts))
    total_cost = fixed_cost + scoring_cost + costs.estimate_features(extra_count)

    extra_note = f", and fits the detector on {extra_count} more" if extra_count else ""
    cost_summary = (
        f"Each validation scores {in_dist_count} usual and {sum(ood_counts)} unusual inputs{extra_note}. "
        f"Pictures come {schedule}. In all, monitoring adds about {total_cost / training_cost:.0%} to this "
        "run."
    )
    final_image_cost = costs.estimate_images() * run_fraction_per_evaluation
    if costs.has_heatmaps and final_image_cost > max(total_cost / 2, training_cost / 4):
        cost_summary += " Most of that is the last heatmaps, which `heatmaps=False` leaves out."
    return sample_count, cost_summary


def _count_extra_inputs(workload: Workload, sample_count: int) -> int:
    """Return how many inputs the detector is fitted on, beyond the `sample_count` of each set."""
    if not workload.uses_outlier_exposure:
        return 0
    scored_count = sum(min(sample_count, size) for size in workload.set_sizes)
    return sum(count_detector_inputs(workload.set_sizes, sample_count)) - scored_count


def _count_affordable_samples(workload: Workload, allowance: float) -> int:
    """Return how many inputs of each set the detection stage can score for `allowance` forward passes."""
    cost_per_sample = workload.costs.fisher_cost * len(workload.set_sizes)
    fixed_cost = workload.costs.estimate_scoring(0)
    unbudgeted_count = min(_MAX_UNBUDGETED_SAMPLE_COUNT, fixed_cost / 2 / cost_per_sample)
    affordable_count = (allowance - fixed_cost) / cost_per_sample
    return int(min(MAX_SAMPLE_COUNT, max(MIN_SAMPLE_COUNT, unbudgeted_count, affordable_count)))
