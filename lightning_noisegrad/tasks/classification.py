"""The base class of all classifiers, and the multiclass task. Logits are (batch, classes, *positions).

A single logit z is represented as [0, z]. At a padding position every logit is -inf. Labels are class
indices with shape (batch, *positions), and a negative label is unknown.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.data.labels import resize_labels
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.logit_extraction import ensure_batch_dim
from lightning_noisegrad.tasks.distributions import SoftmaxDistribution, compute_non_padding_mask
from lightning_noisegrad.tasks.task import CaptionBatch, MetricSummary, Task, TaskExample

CHANCE_Z_SCORE = 3  # a metric is above chance if it exceeds the chance level by this many standard errors
PROBABILITY_SUM_TOLERANCE = 1e-2  # soft labels are a distribution if their sum is this close to 1
VOID_LABEL = 255  # the conventional ignore index of 8-bit masks

# Positions of one input are correlated, so they count as at most this many independent labels of a class.
_MAX_EFFECTIVE_LABELS_PER_INPUT = 8
# Added to each class's prediction count, so that one correct prediction of a rarely predicted class is not
# significant.
_PREDICTION_PSEUDOCOUNT = 2
_CONFIDENT_MARGIN = 1.5  # above this logit margin, label smoothing may decrease the label's logit
_MIN_SHIFTED_LOGIT = -1e4  # replaces the -inf of masked classes
_ZERO_SUM_TOLERANCE = 0.02  # relative to the L1 norm; allows for 16-bit rounding
_HEAD_BOUNDARY_TOLERANCE = 0.01  # relative to the smaller L1 norm of the two heads' gradients
_MIN_HEAD_BOUNDARY_RATE = 0.8  # the fraction of inputs that must show the same boundary


@dataclass(frozen=True)
class Classification(Task):
    """A task with a softmax over dimension 1 of the logits. Its metric is balanced accuracy.

    Outcomes are (batch, 3, classes): how many positions have each class as their label, as their prediction,
    and as both. The metric state is (4, classes): the sums of those, and the effective label count.
    """

    has_distribution = True

    @property
    def class_count(self) -> int:
        """The number of classes, which is 2 for a single logit."""
        return max(2, self.outputs)

    def compute_centered_energy(self, logits: Tensor) -> Tensor:
        """Return mean(logits) - logsumexp(logits), averaged over the positions that are not padding."""
        is_valid = compute_non_padding_mask(logits)
        shifted = _subtract_max_logit(logits.masked_fill(~is_valid[:, None], 0))
        energies = (shifted.mean(1) - shifted.logsumexp(1)) * is_valid
        return energies.unsqueeze(-1).flatten(1).sum(1) / is_valid.unsqueeze(-1).flatten(1).sum(1)

    def are_logits_close(self, logits: Tensor, reference: Tensor, tolerance: float = 0.05) -> bool:
        """Compare the logits without padding, and up to a shift at each position, which softmax ignores."""
        return super().are_logits_close(
            _subtract_max_logit(_select_valid_positions(logits)),
            _subtract_max_logit(_select_valid_positions(reference)),
            tolerance,
        )

    def check_gradient_matches_labels(
        self, model_output: Tensor, gradient: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Accept a label if gradient descent increases its logit, or if that logit has a large margin."""
        logits = self.to_logits(model_output, len(labels), None)
        gradient = self.to_logits(gradient, len(labels), None)
        labels = resize_labels(labels, logits.shape[2:]).long().flatten()
        logits = logits.movedim(1, -1).flatten(0, -2)
        gradient = gradient.movedim(1, -1).flatten(0, -2)
        if not gradient[:, 0].any():  # `to_logits` has padded a single logit with zeros
            gradient[:, 0] = -gradient.sum(1)
        is_informative = (labels >= 0) & gradient.any(1)
        logits = logits[is_informative]
        gradient = gradient[is_informative]
        labels = labels[is_informative]

        is_label = F.one_hot(labels, logits.shape[1]).bool()
        is_only_increase = ((gradient < 0) == is_label).all(1)
        is_largest_increase = (gradient.argmin(1) == labels) & (gradient <= 0).all(1)
        is_classification_gradient = has_zero_sum(gradient) | is_only_increase | is_largest_increase
        is_increased = (gradient[is_label] < 0) & is_classification_gradient
        max_other_logit = logits.masked_fill(is_label, -torch.inf).amax(1)
        is_confident = logits[is_label] > max_other_logit + _CONFIDENT_MARGIN
        return is_increased | is_confident, labels

    def predict_labels(self, logits: Tensor) -> Tensor:
        """Return the argmax over the classes, and -1 at padding."""
        max_logits, class_indices = logits.max(1)
        return class_indices.masked_fill(max_logits == -torch.inf, -1)

    def compute_outcomes(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each input's counts of labels, predictions and true positives, as (batch, 3, classes)."""
        labels = resize_labels(labels, logits.shape[2:])
        return count_outcomes(labels, self.predict_labels(logits), self.class_count)

    def sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the cross-entropies and the number of known labels."""
        labels = resize_labels(labels, logits.shape[2:]).long()
        label_logits = logits.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        is_known = (labels >= 0) & compute_non_padding_mask(logits)
        losses = (logits.logsumexp(1) - label_logits).masked_fill(~is_known, 0)
        return torch.stack([losses.sum(), is_known.sum()]).cpu().double()

    def compute_metric_state(self, outcomes: Tensor) -> Tensor:
        """Return the sums of `outcomes` and each class's effective number of independent labels."""
        effective_counts = outcomes[:, :1].clamp_max(_MAX_EFFECTIVE_LABELS_PER_INPUT)
        return super().compute_metric_state(torch.cat([outcomes, effective_counts], 1))

    def compute_metric(self, metric_state: Tensor) -> MetricSummary:
        """Return the balanced accuracy over the classes that occur in the labels."""
        is_present = metric_state[0] > 0
        accuracy, null_variance, present_count = compute_balanced_accuracy(
            metric_state[:, is_present].double()
        )
        threshold = 1 / max(1, present_count) + CHANCE_Z_SCORE * null_variance.sqrt()
        return MetricSummary(
            value=float(accuracy),
            chance=1 / self.class_count,
            is_above_chance=bool(accuracy > threshold),
            has_varied_labels=present_count > 1,
        )

    def compute_errors(self, outcomes: Tensor) -> Tensor:
        """Return the fraction of each input's labelled positions that are misclassified."""
        true_positive_counts = outcomes[:, 2].sum(1)
        label_counts = outcomes[:, 0].sum(1)
        return 1 - true_positive_counts / label_counts


@dataclass(frozen=True)
class Multiclass(Classification):
    """One class for each input. Logits are (batch, classes), and labels are (batch,).

    Outcomes are (batch, 2), the label and the prediction, so that their size does not grow with the classes.
    """

    name = "multiclass"
    ignore_index: int | None = None

    @classmethod
    def from_example(cls, example: TaskExample) -> Self:
        """Return the task with one class for each column of the example's output."""
        logits = _to_logit_matrix(example.outputs, len(example.inputs))
        return cls(logits.shape[1], example.ignore_index)

    def to_logits(self, model_output: Tensor, batch_size: int, inputs: Any) -> Tensor:
        """Return `model_output` with shape (batch, class_count)."""
        logits = _to_logit_matrix(model_output, batch_size)
        return F.pad(logits, (1, 0)) if self.outputs == 1 else logits

    def convert_labels(self, labels: Any) -> Tensor:
        """Convert class indices, one-hot labels or soft labels to int64 class indices on the CPU."""
        labels = torch.as_tensor(labels).detach().cpu()
        original_shape = tuple(labels.shape)
        labels = labels.reshape(len(labels), -1).double()
        if labels.shape[1] > 1:
            is_normalized = ((labels.sum(1) - 1).abs() < PROBABILITY_SUM_TOLERANCE).all()
            require(
                labels.shape[1] == self.class_count and is_normalized and (labels >= 0).all(),
                f"The labels have shape {original_shape} and are not one-hot vectors over "
                f"{self.class_count} classes. Pass `task='multilabel'` or `task='regression'`; if the batch "
                "has class labels elsewhere, select them with `unpack=`.",
            )
            return labels.argmax(1)
        if self.ignore_index is not None:
            labels = labels.masked_fill(labels == self.ignore_index, -1)
        labels = labels.nan_to_num(-1)
        if self.outputs == 1:  # binary labels may be smoothed
            labels = torch.where((labels > 0) & (labels < 1), labels.round(), labels)
        require(
            (labels == labels.round()).all() and (labels < self.class_count).all(),
            f"The labels, such as {labels.max():g}, are not indices of the model's {self.class_count} "
            "classes. Select the class labels with `unpack=`, or pass `task='regression'`.",
        )
        return labels[:, 0].long()

    def build_distribution(self, logits: Tensor) -> SoftmaxDistribution:
        """Return the softmax distribution of `logits`."""
        return SoftmaxDistribution(logits)

    def compute_outcomes(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each input's label and predicted class, as (batch, 2)."""
        return torch.stack([labels, logits.argmax(1)], 1)

    def compute_metric_state(self, outcomes: Tensor) -> Tensor:
        """Return the (4, classes) state of `Classification`. Every label counts as independent."""
        is_labelled = outcomes[:, 0] >= 0
        labels, predictions = outcomes[is_labelled].long().T
        true_positives = labels[labels == predictions]
        state_rows = labels, predictions, true_positives, labels
        return torch.stack([indices.bincount(minlength=self.class_count) for indices in state_rows])

    def compute_errors(self, outcomes: Tensor) -> Tensor:
        """Return 1 for each misclassified input, 0 for a correct one and NaN for an unlabelled one."""
        labels = outcomes[:, 0]
        predictions = outcomes[:, 1]
        return (labels != predictions).double().masked_fill(labels < 0, torch.nan)

    def compute_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the label's logit minus the largest other logit for each input, or NaN without a label."""
        label_indices = labels.clamp_min(0)[:, None]
        label_logits = logits.gather(1, label_indices)[:, 0].double()
        max_other_logits = logits.scatter(1, label_indices, -torch.inf).amax(1)
        return (label_logits - max_other_logits).masked_fill(labels < 0, torch.nan)

    def check_gradient_matches_labels(
        self, model_output: Tensor, gradient: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As in `Classification`, but reject every label if the output concatenates several softmax heads."""
        matches, class_indices = super().check_gradient_matches_labels(model_output, gradient, labels)
        has_several_heads = _has_head_boundary(_to_logit_matrix(gradient, len(labels)))
        return matches & ~has_several_heads, class_indices

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return the softmax of `logits` in float64."""
        return logits.double().softmax(1)

    def compute_target_logits(self, logits: Tensor, predicted_labels: Tensor) -> Tensor:
        """Return `logits`, or [-z, z] for a single logit z, whose zero padding would give a blank heatmap."""
        return logits - logits.flip(1) if self.outputs == 1 else logits

    def build_captions(
        self, logits: Tensor, labels: Tensor | None, class_names: Sequence[str]
    ) -> CaptionBatch:
        """Return the names of the true and the predicted class, and the latter's probability."""
        predicted_indices = logits.argmax(1)
        captions = CaptionBatch(
            predicted_labels=[class_names[index] for index in predicted_indices.tolist()],
            confidences=logits.softmax(1).amax(1).tolist(),
        )
        if labels is None:
            return captions
        return replace(
            captions,
            true_labels=[class_names[index] if index >= 0 else None for index in labels.tolist()],
            wrong_flags=((labels >= 0) & (labels != predicted_indices)).tolist(),
        )


def count_outcomes(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """Return each input's counts of labels, predictions and true positives, as (batch, 3, class_count).

    `labels` and `predictions` are (batch, *positions). Positions at which either is negative are ignored.
    """
    labels = labels.flatten(1).long()
    predictions = predictions.flatten(1)
    is_known = (labels >= 0) & (predictions >= 0)
    is_correct = is_known & (labels == predictions)
    counts = [
        count_positions_per_class(class_indices.masked_fill(~is_counted, -1), class_count)
        for class_indices, is_counted in ((labels, is_known), (predictions, is_known), (labels, is_correct))
    ]
    return torch.stack(counts, 1)


def count_positions_per_class(class_indices: Tensor, class_count: int) -> Tensor:
    """Return the histogram of each row of `class_indices`, (batch, positions), ignoring negative ones."""
    counts = class_indices.new_zeros(len(class_indices), class_count)
    return counts.scatter_add(1, class_indices.clamp_min(0), (class_indices >= 0).long())


def compute_balanced_accuracy(metric_state: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the balanced accuracy, its variance for shuffled predictions, and the number of classes.

    `metric_state` is (4, classes, ...), and the two tensors have the shape of its trailing dimensions.
    """
    label_counts, prediction_counts, true_positive_counts, effective_counts = metric_state
    class_count = len(label_counts)
    accuracy = (true_positive_counts / label_counts).mean(0)
    smoothed_total = label_counts.sum(0) + _PREDICTION_PSEUDOCOUNT * class_count
    prediction_rates = (prediction_counts + _PREDICTION_PSEUDOCOUNT) / smoothed_total
    recall_variances = prediction_rates * (1 - prediction_rates) / effective_counts
    return accuracy, recall_variances.sum(0) / class_count**2, class_count


def has_zero_sum(gradient: Tensor, dim: int = 1) -> Tensor:
    """Return where `gradient` sums to about zero along `dim`, as the gradient at a softmax's input does."""
    return gradient.sum(dim).abs() <= _ZERO_SUM_TOLERANCE * gradient.abs().sum(dim)


def _has_head_boundary(gradient: Tensor) -> Tensor:
    """Return whether a proper prefix of the columns of `gradient` sums to zero for most inputs."""
    magnitudes = gradient.abs()
    prefix_norms = magnitudes.cumsum(1)
    suffix_norms = magnitudes.flip(1).cumsum(1).flip(1) - magnitudes
    is_boundary = gradient.cumsum(1).abs() < _HEAD_BOUNDARY_TOLERANCE * prefix_norms.minimum(suffix_norms)
    return (is_boundary.float().mean(0) > _MIN_HEAD_BOUNDARY_RATE).any()


def _select_valid_positions(logits: Tensor) -> Tensor:
    """Return the logits of all positions that are not padding, as (positions, classes)."""
    return logits.movedim(1, -1)[compute_non_padding_mask(logits)]


def _subtract_max_logit(logits: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)).clamp_min(_MIN_SHIFTED_LOGIT)


def _to_logit_matrix(model_output: Tensor, batch_size: int) -> Tensor:
    """Return `model_output` as (batch, outputs). Raise a `SetupError` if it has positions too."""
    model_output = ensure_batch_dim(model_output, batch_size)
    if model_output.ndim > 2 and sum(size > 1 for size in model_output.shape[1:]) > 1:
        raise SetupError(
            f"The model returned shape {tuple(model_output.shape)}, which is not one row of logits for each "
            "input. Pass `task='segmentation'` or `task='tokens'`, or select the class logits with "
            "`forward=`."
        )
    return model_output if model_output.ndim == 2 else model_output.reshape(batch_size, -1)
