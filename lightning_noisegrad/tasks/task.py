"""The `Task` interface, which holds all behaviour that depends on the kind of model output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.errors import SetupError, UnsupportedError
from lightning_noisegrad.model.logit_extraction import ensure_batch_dim
from lightning_noisegrad.tasks.distributions import Distribution

NO_DISTRIBUTION_MESSAGE = "Only a classifier has a Fisher form and an entropy. Use the score 'novelty'."
_NO_PREDICTION_MESSAGE = "task='features' has no prediction to evaluate or to explain. Pass another `task=`."


@dataclass(frozen=True)
class MetricSummary:
    """A task's validation metric, balanced accuracy or R², with its chance level."""

    value: float
    chance: float  # the metric's expected value for uninformative predictions
    is_above_chance: bool  # whether `value` exceeds `chance` significantly
    has_varied_labels: bool  # False if the labels are constant, so that the metric is meaningless


@dataclass(frozen=True)
class Caption:
    """The text that describes one input's label and prediction. None means unknown or not applicable."""

    true_label: str | None
    predicted_label: str | None
    confidence: float | None = None
    is_wrong: bool = False
    explained_class: str | None = None  # the heatmap's target, if the prediction has several components


@dataclass(frozen=True)
class CaptionBatch:
    """The fields of `Caption` as columns, with one element for each input. None is a column of None."""

    true_labels: Sequence[str | None] | None = None
    predicted_labels: Sequence[str] | None = None
    confidences: Sequence[float] | None = None
    wrong_flags: Sequence[bool] | None = None
    explained_classes: Sequence[str] | None = None

    def __getitem__(self, index: int) -> Caption:
        return Caption(
            true_label=self.true_labels[index] if self.true_labels else None,
            predicted_label=self.predicted_labels[index] if self.predicted_labels else None,
            confidence=self.confidences[index] if self.confidences else None,
            is_wrong=self.wrong_flags[index] if self.wrong_flags else False,
            explained_class=self.explained_classes[index] if self.explained_classes else None,
        )


@dataclass(frozen=True)
class TaskExample:
    """A batch from which a task is configured. `outputs` is the raw output of `model` for `inputs`."""

    model: nn.Module
    inputs: Inputs
    outputs: Tensor
    labels: Tensor | None = None
    ignore_index: int | None = None
    activation: str = ""  # the key in `ACTIVATIONS` that is applied to the output before a regression loss

    @property
    def squeezed_shape(self) -> list[int]:
        """The shape of one input's output, without dimensions of size 1."""
        outputs = ensure_batch_dim(self.outputs, len(self.inputs))
        return [size for size in outputs.shape[1:] if size > 1]


@dataclass(frozen=True)
class Task:
    """The base class of all tasks, and itself the task "features": an output that is not a prediction.

    Each subclass defines a layout for logits and one for labels. `to_logits` and `convert_labels` produce
    them, and the other methods expect them. The metric is computed in three steps: `compute_outcomes` for
    each input, `compute_metric_state` for each batch, and `compute_metric` on the sum of those states.

    The dataclass fields are saved with a detector, so they hold plain values and keep their names.
    """

    name: ClassVar[str] = "features"
    metric_name: ClassVar[str] = "balanced accuracy"
    has_distribution: ClassVar[bool] = False  # whether `build_distribution` is implemented
    outputs: int  # the number of output channels, or 0 if the output is not a prediction

    @classmethod
    def from_example(cls, example: TaskExample) -> Self:
        """Return the task that matches the shapes in `example`, or raise a `SetupError`."""
        return cls(0)

    @property
    def is_prediction(self) -> bool:
        """Whether the output can be compared with labels."""
        return self.outputs > 0

    @property
    def class_count(self) -> int:
        """The number of classes, tags or regression outputs. Each has a name and can be a heatmap target."""
        return self.outputs

    @property
    def is_dense(self) -> bool:
        """Whether there is a prediction at each position of an input."""
        return False

    def to_logits(self, model_output: Tensor, batch_size: int, inputs: Any) -> Tensor:
        """Convert `model_output` to this task's logit layout. Must be traceable by `torch.export`.

        `inputs` is the tensor tree that the model was given, or None. It is used to mask padding.
        """
        return model_output.reshape(batch_size, -1)

    def build_distribution(self, logits: Tensor) -> Distribution:
        """Return the predictive distribution of `logits`. Raise a `SetupError` unless `has_distribution`."""
        raise SetupError(NO_DISTRIBUTION_MESSAGE)

    def compute_centered_energy(self, logits: Tensor) -> Tensor:
        """Return each input's energy score after subtracting the mean logit. Must be traceable.

        It is high if no class dominates, 0 for a task without classes, and NaN if the logits contain NaN.
        """
        return 0 * logits.flatten(1).mean(1)

    def are_logits_close(self, logits: Tensor, reference: Tensor, tolerance: float = 0.05) -> bool:
        """Return whether both predict the same, within `tolerance` relative to the range of `reference`."""
        return is_close(logits, reference, tolerance)

    # The methods below require `is_prediction`.

    def convert_labels(self, labels: Any) -> Tensor:
        """Convert a batch's `labels` to this task's label layout. Raise a `SetupError` if invalid."""
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def update_from_labels(self, labels: Any) -> Self:
        """Return this task with any fields updated that depend on the values in the unconverted `labels`."""
        return self

    def check_gradient_matches_labels(
        self, model_output: Tensor, gradient: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Test whether `gradient`, of the training loss at `model_output`, is that of a loss on `labels`.

        Return two vectors with an element for each known label that has a nonzero gradient: whether the
        gradient is consistent with the label, and the label's class index.
        """
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def compute_outcomes(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the per-input statistics that `compute_metric_state` and `compute_errors` take."""
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the cross-entropies or squared errors, and the number of known labels."""
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def compute_metric_state(self, outcomes: Tensor) -> Tensor:
        """Reduce `outcomes` to sufficient statistics of the metric, which add over batches and ranks."""
        return outcomes.double().sum(0)

    def compute_metric(self, metric_state: Tensor) -> MetricSummary:
        """Return the metric for a result of `compute_metric_state`, or for a sum of such results."""
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def compute_errors(self, outcomes: Tensor) -> Tensor:
        """Return each input's error rate or mean squared error, or NaN for an input without a label."""
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return the float64 predictions for a torchmetrics metric: probabilities, or regression outputs."""
        return logits.double()

    def predict_labels(self, logits: Tensor) -> Tensor:
        """Return the prediction in the label layout."""
        return logits

    def compute_target_logits(self, logits: Tensor, predicted_labels: Tensor) -> Tensor:
        """Return the scalar that a heatmap of each class explains, with shape (batch, class_count).

        `predicted_labels` come from the model without noise. Dense tasks average over the regions in them.
        """
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def select_target(self, logits: Tensor) -> Tensor:
        """Return the index of the default class to explain, for each input."""
        return self.compute_target_logits(logits, self.predict_labels(logits)).argmax(1)

    def build_captions(
        self, logits: Tensor, labels: Tensor | None, class_names: Sequence[str]
    ) -> CaptionBatch:
        """Return the label, prediction and confidence of each input of a batch."""
        raise UnsupportedError(_NO_PREDICTION_MESSAGE)

    def build_masks(self, logits: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        """Return the class index at each position, by panel title, for a batch of one input.

        A negative index means background or unknown. The result is empty unless the task has such masks.
        """
        return {}
