"""The regression task. Its "logits" are the predicted values.

Logits and labels are (batch, outputs), or (batch, outputs, positions) if dense. A NaN label is unknown.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisegrad.data.labels import resize_labels
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.logit_extraction import ACTIVATIONS, ensure_batch_dim
from lightning_noisegrad.tasks.classification import CHANCE_Z_SCORE
from lightning_noisegrad.tasks.distributions import to_float64
from lightning_noisegrad.tasks.task import CaptionBatch, MetricSummary, Task, TaskExample

_NON_FINITE_SQUARED_ERROR = 1e100  # replaces the squared error of a NaN or infinite prediction
_CONSTANT_LABEL_TOLERANCE = 1e-12  # labels are constant if variance / mean square is at most this
_LOW_VARIANCE_RATIO = 0.05  # relative to the median label variance of the outputs
_MAX_CHANCE_R2 = 0.5  # a higher R² is above chance for any sample count

# The labels count as rescaled before the loss if allowing for a scale and an offset reduces the gradient's
# relative residual by this factor. The test needs a minimum number of labels.
_RESCALING_RESIDUAL_FACTOR = 100
_RESCALING_RESIDUAL_TOLERANCE = 1e-3
_MIN_RESCALING_LABEL_COUNT = 8


@dataclass(frozen=True)
class Regression(Task):
    """Each channel of an image or a series is one output with many positions. The metric is R²."""

    name = "regression"
    metric_name = "R²"
    channel_dim: int | None = None  # in a dense model output: 1, 2, or 0 if it has none. None if not dense
    activation: str = ""  # the key in `ACTIVATIONS` that maps the model output to the prediction

    @classmethod
    def from_example(cls, example: TaskExample) -> Self:
        """Return the task for the example's output. Of a 3-D one, the shorter axis holds the channels."""
        model_output = ensure_batch_dim(example.outputs, len(example.inputs))
        value_count = model_output[0].numel()
        require(
            example.labels is None or example.labels[0].numel() == value_count,
            f"A regression needs one label for each of the model's {value_count} outputs. Select the "
            "labels with `unpack=`, or the predicted values with `forward=`.",
        )
        shape = model_output.shape
        input_shape = example.inputs.main_tensor.shape
        if sum(size > 1 for size in shape[1:]) < 2:
            return cls(value_count, channel_dim=None, activation=example.activation)
        if shape[1:] == input_shape[2:]:
            return cls(1, channel_dim=0, activation=example.activation)
        channel_dim = 2 if len(shape) == 3 and shape[2] < shape[1] else 1
        return cls(shape[channel_dim], channel_dim, example.activation)

    @property
    def is_dense(self) -> bool:
        """Whether the outputs have positions."""
        return self.channel_dim is not None

    def to_logits(self, model_output: Tensor, batch_size: int, inputs: Any) -> Tensor:
        """Return the predicted values: `model_output` after `activation`, with the channels first."""
        return self._to_channels_first(ACTIVATIONS[self.activation](model_output), batch_size)

    def convert_labels(self, labels: Any) -> Tensor:
        """Return `labels` with the channels first, in float32 unless they are float64."""
        labels = torch.as_tensor(labels).detach()
        if labels.dtype != torch.float64:
            labels = labels.float()
        return self._to_channels_first(labels, len(labels))

    def check_gradient_matches_labels(
        self, model_output: Tensor, gradient: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Accept a label if the gradient has the sign of its residual, unless the loss rescales labels."""
        predictions = self.to_logits(model_output, len(labels), None)
        gradient = self._to_channels_first(gradient, len(labels))
        labels = resize_labels(labels, predictions.shape[1:])
        is_informative = (gradient != 0) & ~labels.isnan()
        predictions = predictions[is_informative].double()
        labels = labels[is_informative].double()
        gradient = gradient[is_informative].double()

        residuals = predictions - labels
        unscaled_error = _compute_unexplained_fraction(gradient, residuals)
        rescaled_error = _compute_unexplained_fraction(gradient, predictions, labels, torch.ones_like(labels))
        is_unscaled = (
            len(gradient) < _MIN_RESCALING_LABEL_COUNT
            or unscaled_error < _RESCALING_RESIDUAL_FACTOR * rescaled_error + _RESCALING_RESIDUAL_TOLERANCE
        )
        matches = (residuals * gradient > 0) & is_unscaled
        return matches, torch.zeros_like(matches, dtype=torch.long)

    def compute_outcomes(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the means over labelled positions of 1, y, y² and the squared error, as (batch, 4, outputs).

        All four are 0 for an output without a label.
        """
        labels = to_float64(resize_labels(labels, logits.shape[1:])).unsqueeze(-1).flatten(2)
        predictions = to_float64(logits).unsqueeze(-1).flatten(2)
        nan_if_unlabelled = 0 * labels
        squared_errors = (predictions - labels).square()
        squared_errors = squared_errors.nan_to_num(_NON_FINITE_SQUARED_ERROR, _NON_FINITE_SQUARED_ERROR)
        terms = 1 + nan_if_unlabelled, labels, labels.square(), squared_errors + nan_if_unlabelled
        return torch.stack([term.nanmean(2) for term in terms], 1).nan_to_num(0)

    def sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the squared errors and the number of known labels."""
        labels = resize_labels(labels, logits.shape[1:])
        losses = (logits - labels).square().masked_fill(labels.isnan(), 0)
        return torch.stack([losses.sum(), (~labels.isnan()).sum()]).cpu().double()

    def compute_metric(self, metric_state: Tensor) -> MetricSummary:
        """Return the mean R² of the outputs whose labels vary."""
        label_counts, label_sums, squared_label_sums, residual_squares = metric_state
        total_squares = squared_label_sums - label_sums.square() / label_counts
        is_varying = total_squares > _CONSTANT_LABEL_TOLERANCE * squared_label_sums
        if not is_varying.any():
            return MetricSummary(0.0, 0.0, is_above_chance=False, has_varied_labels=False)
        # An output with very low variance, such as a border pixel, can have an arbitrarily negative R².
        has_enough_variance = total_squares >= _LOW_VARIANCE_RATIO * total_squares[is_varying].median()
        is_included = is_varying & ((residual_squares <= total_squares) | has_enough_variance)
        r2 = float((1 - residual_squares / total_squares)[is_included].mean())
        # For uninformative predictions, the correlation √R² has a standard error of 1 / √n.
        threshold = min(_MAX_CHANCE_R2, CHANCE_Z_SCORE**2 / float(label_counts.max()))
        return MetricSummary(r2, 0.0, is_above_chance=r2 > threshold, has_varied_labels=True)

    def compute_errors(self, outcomes: Tensor) -> Tensor:
        """Return each input's mean squared error over its labelled outputs."""
        squared_error_sums = outcomes[:, 3].sum(1)
        label_counts = outcomes[:, 0].sum(1)
        return squared_error_sums / label_counts

    def compute_target_logits(self, logits: Tensor, predicted_labels: Tensor) -> Tensor:
        """Return each output, averaged over its positions."""
        return logits.mean(2) if self.is_dense else logits

    def select_target(self, logits: Tensor) -> Tensor:
        """Return index 0, the first output, for each input."""
        return logits.new_zeros(len(logits), dtype=torch.long)

    def build_captions(
        self, logits: Tensor, labels: Tensor | None, class_names: Sequence[str]
    ) -> CaptionBatch:
        """Return the true and the predicted value of the first output."""
        return CaptionBatch(
            true_labels=None if labels is None else self._format_first_output(labels),
            predicted_labels=self._format_first_output(logits),
            explained_classes=[class_names[0]] * len(logits) if self.outputs > 1 else None,
        )

    def _format_first_output(self, values: Tensor) -> list[str]:
        suffix = " on average" if self.is_dense else ""
        means = values[:, 0].unsqueeze(-1).flatten(1).nanmean(1)
        return [f"{mean:.4g}{suffix}" for mean in means.tolist()]

    def _to_channels_first(self, values: Tensor, batch_size: int) -> Tensor:
        if self.channel_dim == 2:
            return values.reshape(batch_size, -1, self.outputs).mT
        if self.is_dense:
            return values.reshape(batch_size, self.outputs, -1)
        return values.reshape(batch_size, self.outputs)


def _compute_unexplained_fraction(values: Tensor, *regressors: Tensor) -> float:
    """Return ‖residual‖² / ‖values‖² for the least-squares fit of `values` on `regressors`."""
    design_matrix = torch.stack(regressors, 1)
    coefficients = design_matrix.pinverse() @ values
    residuals = design_matrix @ coefficients - values
    return float(residuals.square().sum() / values.square().sum())
