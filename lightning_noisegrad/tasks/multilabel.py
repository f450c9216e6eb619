"""The multilabel task: an independent binary prediction for each tag.

Logits are (batch, 2, tags, *positions), and labels are (batch, tags, *positions). Positions occur in a
segmentation that has one sigmoid channel for each of several overlapping regions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import ne
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisegrad.data.labels import resize_labels
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.logit_extraction import ensure_batch_dim
from lightning_noisegrad.tasks.classification import (
    CHANCE_Z_SCORE,
    VOID_LABEL,
    Classification,
    compute_balanced_accuracy,
    count_outcomes,
)
from lightning_noisegrad.tasks.distributions import PositionwiseDistribution
from lightning_noisegrad.tasks.task import CaptionBatch, MetricSummary, TaskExample

_CHANCE_ACCURACY = 0.5


@dataclass(frozen=True)
class Multilabel(Classification):
    """Outcomes have 2 * tags classes: first "absent" for each tag, then "present" for each tag."""

    name = "multilabel"
    has_positions: bool = False

    @classmethod
    def from_example(cls, example: TaskExample) -> Self:
        """Return the task with one tag for each channel of the example's output."""
        tag_logits = _to_tag_layout(example.outputs, len(example.inputs))
        return cls(tag_logits.shape[1], has_positions=tag_logits.ndim > 2)

    @property
    def class_count(self) -> int:
        """The number of tags."""
        return self.outputs

    @property
    def is_dense(self) -> bool:
        """Whether each tag is predicted at each position."""
        return self.has_positions

    def to_logits(self, model_output: Tensor, batch_size: int, inputs: Any) -> Tensor:
        """Return [0, z] along dimension 1 for each tag's logit z."""
        tag_logits = _to_tag_layout(model_output, batch_size)
        return torch.stack([torch.zeros_like(tag_logits), tag_logits], 1)

    def convert_labels(self, labels: Any) -> Tensor:
        """Return int8 labels: 0 or 1, with soft labels rounded, and -1 for NaN, negative values and 255."""
        labels = torch.as_tensor(labels).detach()
        labels = _to_tag_layout(labels, len(labels)).float().nan_to_num(-1)
        require(
            labels.shape[1] == self.outputs and ((labels <= 1) | (labels == VOID_LABEL)).all(),
            f"The labels have shape {tuple(labels.shape)} and values up to {labels.max():g}, but this model "
            f"needs a 0 or 1 for each of its {self.outputs} tags. Convert them in `unpack=`, or pass "
            "another `task=`.",
        )
        is_unknown = (labels < 0) | (labels > 1)
        return (labels >= 0.5).to(torch.int8).masked_fill(is_unknown, -1)

    def build_distribution(self, logits: Tensor) -> PositionwiseDistribution:
        """Return the distribution whose entropy is summed over the tags and averaged over the positions."""
        return PositionwiseDistribution(logits, scale=self.outputs)

    def compute_outcomes(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each input's counts of labels, predictions and true positives, as (batch, 3, 2 * tags)."""
        tag_count = self.outputs
        position_ndim = logits.ndim - 3
        tag_indices = torch.arange(tag_count, device=logits.device).view(-1, *[1] * position_ndim)
        labels = resize_labels(labels, logits.shape[2:]).long()
        label_classes = (labels * tag_count + tag_indices).masked_fill(labels < 0, -1)
        predicted_classes = self.predict_labels(logits) * tag_count + tag_indices
        return count_outcomes(label_classes, predicted_classes, 2 * tag_count)

    def compute_metric(self, metric_state: Tensor) -> MetricSummary:
        """Return the mean balanced accuracy of the tags that have both positive and negative labels."""
        metric_state = metric_state.unflatten(1, (2, -1))
        has_both_labels = (metric_state[0] > 0).all(0)
        accuracies, null_variances, _ = compute_balanced_accuracy(metric_state[..., has_both_labels])
        if not len(accuracies):
            return MetricSummary(
                _CHANCE_ACCURACY, _CHANCE_ACCURACY, is_above_chance=False, has_varied_labels=False
            )
        accuracy = float(accuracies.mean())
        standard_error = math.sqrt(null_variances.sum()) / len(accuracies)
        is_above_chance = accuracy > _CHANCE_ACCURACY + CHANCE_Z_SCORE * standard_error
        return MetricSummary(accuracy, _CHANCE_ACCURACY, is_above_chance, has_varied_labels=True)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return each tag's sigmoid in float64."""
        return logits[:, 1].double().sigmoid()

    def compute_target_logits(self, logits: Tensor, predicted_labels: Tensor) -> Tensor:
        """Return each tag's logit, averaged over the positions where it is predicted, or else over all."""
        tag_logits = logits[:, 1]
        if tag_logits.ndim == 2:
            return tag_logits
        region = predicted_labels.flatten(2) > 0
        region = region | ~region.any(2, keepdim=True)
        return (tag_logits.flatten(2) * region).sum(2) / region.sum(2)

    def build_captions(
        self, logits: Tensor, labels: Tensor | None, class_names: Sequence[str]
    ) -> CaptionBatch:
        """Return the lists of true and predicted tags, and the name of the explained tag."""
        predicted_tags = self._format_tags(self.predict_labels(logits), class_names)
        captions = CaptionBatch(
            predicted_labels=predicted_tags,
            explained_classes=[class_names[index] for index in self.select_target(logits).tolist()],
        )
        if labels is None:
            return captions
        true_tags = self._format_tags(labels, class_names)
        return replace(captions, true_labels=true_tags, wrong_flags=list(map(ne, true_tags, predicted_tags)))

    def build_masks(self, logits: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        """Return the true and predicted masks of the explained tag: its index where present, else -1."""
        if logits.ndim <= 3:
            return {}
        tag_index = int(self.select_target(logits))
        masks = {} if labels is None else {"true": resize_labels(labels, logits.shape[2:])}
        masks["predicted"] = self.predict_labels(logits)
        return {title: torch.where(mask[0, tag_index] > 0, tag_index, -1) for title, mask in masks.items()}

    def _format_tags(self, labels: Tensor, class_names: Sequence[str]) -> list[str]:
        """Return, for each input, the names of the tags that are present at any of its positions."""
        is_present = (labels > 0).unsqueeze(-1).flatten(2).any(2)
        return [", ".join(compress(class_names, flags)) or "none" for flags in is_present.tolist()]


def _to_tag_layout(values: Tensor, batch_size: int) -> Tensor:
    """Return `values` as (batch, tags, *positions), or as (batch, tags) if there is only one position."""
    values = ensure_batch_dim(values, batch_size)
    return values.reshape(batch_size, -1) if math.prod(values.shape[2:]) == 1 else values
