"""The interface that the three stages of an evaluation share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from lightning_noisegrad.calibration.sigma_pooling import SigmaEstimate
from lightning_noisegrad.calibration.sigma_search import Calibration
from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_selection import HeatmapSet
from lightning_noisegrad.evaluation.plan import EvaluationContext, EvaluationPlan
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.task_runner import TaskRunner


@dataclass(frozen=True)
class StageInputs:
    """What all stages of one evaluation are given.

    Attributes:
        previous_calibration: The run's latest calibration, from which the next one starts.
        sigma_estimates: The run's tracked estimates so far.
        needs_accurate_sigma: Whether to search for σ in large rounds, or to track it with rough ones.
        needs_fresh_sigma: Whether tracking adds an estimate to log, as it does at every validation.
        needs_refined_sigma: Whether tracking adds the draws that the pooled σ lacks for full heatmaps.
        needs_images: Whether this rank has a logger that takes images.
    """

    data: EvaluationData
    context: EvaluationContext
    plan: EvaluationPlan
    collective: Collective
    previous_calibration: Calibration | None = None
    sigma_estimates: Sequence[SigmaEstimate] = ()
    needs_accurate_sigma: bool = True
    needs_fresh_sigma: bool = True
    needs_refined_sigma: bool = False
    needs_images: bool = False


@dataclass(frozen=True)
class EvaluationResult:
    """What the stages have produced so far. A stage that was skipped or failed leaves its fields None.

    Attributes:
        scalars: The values to log, by key, without the callbacks' prefix.
        pooled_sigma: If σ is tracked, the noise levels that heatmaps use in place of `calibration`'s.
    """

    scalars: Mapping[str, float] = field(default_factory=dict)
    detection: DetectionScores | None = None
    record: Record | None = None
    calibration: Calibration | None = None
    pooled_sigma: SigmaEstimate | None = None
    heatmaps: HeatmapSet | None = None

    def merge(self, other: EvaluationResult) -> EvaluationResult:
        """Return the scalars of both results, and the other fields of `other` where it has them."""
        outputs = {name: value for name, value in vars(other).items() if value is not None}
        outputs["scalars"] = {**self.scalars, **other.scalars}
        return replace(self, **outputs)


class Stage[Computed](Protocol):
    """A part of an evaluation, which succeeds or fails as a whole.

    Attributes:
        name: Its name in warnings and in the key `seconds/<name>`.
        progress_label: What the progress bar calls `compute`.
    """

    name: str
    progress_label: str

    def check_setup(self, runner: TaskRunner, data: EvaluationData) -> None:
        """Try the stage on a few inputs, and raise if the options, the model and the data do not fit."""

    def compute(self, runner: TaskRunner, inputs: StageInputs, result: EvaluationResult) -> Computed:
        """Run the passes that need the model, as a function for `Collective.defer_call`.

        `result` has the outputs of the stages that were summarized before.
        """

    def summarize(self, computed: Computed, inputs: StageInputs) -> EvaluationResult:
        """Return this stage's outputs. It runs on the host, without the model and without a collective."""
