"""Tasks with one class for each pixel, voxel or token.

Logits are (batch, classes, *positions), and labels are (batch, *positions).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisegrad.data.labels import resize_labels
from lightning_noisegrad.data.padding import compute_token_mask
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.introspection import get_label_names, get_padding_id
from lightning_noisegrad.model.logit_extraction import ensure_batch_dim
from lightning_noisegrad.tasks.classification import VOID_LABEL, Classification, count_positions_per_class
from lightning_noisegrad.tasks.distributions import PositionwiseDistribution
from lightning_noisegrad.tasks.task import CaptionBatch, TaskExample

_OUTSIDE_TAG = "O"  # the background class of BIO tagging


@dataclass(frozen=True)
class Segmentation(Classification):
    """Semantic segmentation. An input's entropy is the mean over its positions."""

    name = "segmentation"
    axes: int  # the number of spatial dimensions
    ignore_index: int | None = None  # negative labels and 255 are ignored too
    background: int = 0  # the index of the class that is neither explained nor drawn
    stride: int = 1  # the resolution of the labels divided by that of the logits
    # The label that replaces 255 in a binary mask: 1 if the masks are {0, 255}, -1 once a mask has contained
    # a 1, and None while they have contained neither value.
    white: int | None = None

    @classmethod
    def from_example(cls, example: TaskExample) -> Self:
        """Return the task for the example's output, whose resolution may be a fraction of the labels'."""
        model_output = ensure_batch_dim(example.outputs, len(example.inputs))
        require(
            model_output.ndim > 2,
            "task='segmentation' needs an output with spatial dimensions, but the model returned shape "
            f"{tuple(model_output.shape)}.",
        )
        input_shape = example.inputs.main_tensor.shape
        is_channel_squeezed = model_output.shape[1:] == input_shape[2:] or (
            len(input_shape) == 4 and model_output.ndim == 3
        )
        if is_channel_squeezed:
            model_output = model_output[:, None]
        stride = 1 if example.labels is None else _infer_label_stride(example.labels, model_output)
        return cls(model_output.shape[1], model_output.ndim - 2, example.ignore_index, stride=stride)

    @property
    def is_dense(self) -> bool:
        """Always True."""
        return True

    def to_logits(self, model_output: Tensor, batch_size: int, inputs: Any) -> Tensor:
        """Return `model_output` with any squeezed dimension restored, and a single channel z as [0, z]."""
        if self.outputs > 1:
            is_batch_squeezed = model_output.ndim == self.axes + 1
            return model_output[None] if is_batch_squeezed else model_output
        foreground_logits = model_output.reshape(batch_size, 1, *model_output.shape[-self.axes :])
        return torch.cat([torch.zeros_like(foreground_logits), foreground_logits], 1)

    def convert_labels(self, labels: Any) -> Tensor:
        """Return int32 class indices, subsampled by `stride`, with -1 for ignored positions.

        `labels` may have a channel dimension, of size 1 or one-hot. Soft labels are rounded.
        """
        slices: list[Any] = [slice(self.stride // 2, None, self.stride)] * self.axes
        labels = torch.as_tensor(labels).detach()[..., *slices]
        if labels.ndim == self.axes + 2:
            labels = labels[:, 0] if labels.shape[1] == 1 else labels.float().max(1).indices
        if labels.is_floating_point():
            labels = labels.nan_to_num(-1).round()
        labels = labels.int()
        if self.ignore_index is not None:
            labels = labels.masked_fill(labels == self.ignore_index, -1)
        if self.class_count <= VOID_LABEL:
            labels = labels.masked_fill(labels == VOID_LABEL, self.white or -1)
        require(
            labels.ndim == self.axes + 1 and labels.max() < self.class_count,
            f"The labels have shape {tuple(labels.shape)} and values up to {labels.max()}, but this model "
            f"has {self.class_count} classes at each position. In `unpack=`, convert them to class indices, "
            "with -100 for positions to ignore.",
        )
        return labels.clamp_min(-1)

    def update_from_labels(self, labels: Any) -> Self:
        """For a single output channel, decide from `labels` whether 255 means foreground or "ignore"."""
        if self.outputs > 1 or self.white == -1:
            return self
        labels = torch.as_tensor(labels)
        if (labels == 1).any():
            return replace(self, white=-1)
        if (labels == VOID_LABEL).any():
            return replace(self, white=1)
        return self

    def build_distribution(self, logits: Tensor) -> PositionwiseDistribution:
        """Return the distribution whose entropy is the mean over the positions."""
        return PositionwiseDistribution(logits)

    def compute_target_logits(self, logits: Tensor, predicted_labels: Tensor) -> Tensor:
        """Return each class's logit, averaged over the positions where it is predicted, or else over all."""
        predicted_labels = predicted_labels.flatten(1)
        is_valid = predicted_labels >= 0
        class_indices = predicted_labels.clamp_min(0)
        logits = logits.flatten(2).masked_fill(~is_valid[:, None], 0)
        if self.outputs == 1:  # [-z, z], because the zero padding would give a blank heatmap
            logits = logits - logits.flip(1)
        global_means = logits.sum(2) / is_valid.sum(1, keepdim=True)
        region_sizes = count_positions_per_class(predicted_labels, self.class_count)
        predicted_logits = logits.gather(1, class_indices[:, None])[:, 0]
        region_sums = torch.zeros_like(global_means).scatter_add(1, class_indices, predicted_logits)
        return torch.where(region_sizes > 0, region_sums / region_sizes.clamp_min(1), global_means)

    def select_target(self, logits: Tensor) -> Tensor:
        """Return the foreground class with the largest predicted region. The mean logit breaks ties."""
        predicted_labels = self.predict_labels(logits)
        region_sizes = count_positions_per_class(predicted_labels.flatten(1), self.class_count)
        logit_ranks = self.compute_target_logits(logits, predicted_labels).argsort(1).argsort(1)
        priorities = region_sizes * self.class_count + logit_ranks
        priorities[:, self.background] = -1
        return priorities.argmax(1)

    def build_captions(
        self, logits: Tensor, labels: Tensor | None, class_names: Sequence[str]
    ) -> CaptionBatch:
        """Return captions that name only the explained class."""
        class_indices = self.select_target(logits).tolist()
        return CaptionBatch(explained_classes=[class_names[index] for index in class_indices])

    def build_masks(self, logits: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        """Return the true and the predicted mask, with -1 for the background."""
        masks = {} if labels is None else {"true": resize_labels(labels, logits.shape[2:])}
        masks["predicted"] = self.predict_labels(logits)
        return {title: mask[0].masked_fill(mask[0] == self.background, -1) for title, mask in masks.items()}


@dataclass(frozen=True)
class Tokens(Segmentation):
    """Token classification: the model output has its classes in the last dimension, and padding is masked."""

    name = "tokens"
    padding: int | None = None  # the padding token's id, for inputs without an `attention_mask`

    @classmethod
    def from_example(cls, example: TaskExample) -> Self:
        """Return the task for the example's output, with the padding id and tag names of its model."""
        model_output = example.outputs
        token_count = example.inputs.main_tensor.shape[:2].numel()
        output_count = 1 if model_output.numel() == token_count else model_output.shape[-1]
        tag_names = get_label_names(example.model) or []
        has_outside_tag = _OUTSIDE_TAG in tag_names and len(tag_names) == output_count
        return cls(
            output_count,
            axes=max(1, model_output.ndim - 2),
            ignore_index=example.ignore_index,
            background=tag_names.index(_OUTSIDE_TAG) if has_outside_tag else 0,
            padding=get_padding_id(example.model),
        )

    def to_logits(self, model_output: Tensor, batch_size: int, inputs: Any) -> Tensor:
        """Return `model_output` with the classes in dimension 1, and -inf at the padding of `inputs`."""
        if self.axes == 1:
            model_output = model_output.reshape(batch_size, -1, self.outputs)
        logits = super().to_logits(model_output.movedim(-1, 1), batch_size, inputs)
        token_mask = compute_token_mask(inputs, self.padding)
        if token_mask is None or token_mask.shape[1:] != logits.shape[2:]:
            return logits
        return logits.masked_fill(~token_mask.to(logits.device)[:, None], -torch.inf)

    def convert_labels(self, labels: Any) -> Tensor:
        """As in `Segmentation`, but one-hot `labels` have their classes in the last dimension."""
        labels = torch.as_tensor(labels)
        if labels.ndim == self.axes + 2:
            labels = labels.movedim(-1, 1)
        return super().convert_labels(labels)


def _infer_label_stride(labels: Tensor, model_output: Tensor) -> int:
    """Return the ratio of the two resolutions. Raise a `SetupError` unless it is the same for all axes."""
    output_size = model_output.shape[2:]
    label_size = labels.shape[1:][-len(output_size) :]
    stride = max(1, round(labels.shape[-1] / output_size[-1]))
    is_compatible = len(label_size) == len(output_size) and all(
        abs(label_length / stride - output_length) < 1
        for label_length, output_length in zip(label_size, output_size, strict=True)
    )
    require(
        is_compatible,
        f"The labels have shape {tuple(labels.shape)}, which does not fit logits of shape "
        f"{tuple(model_output.shape)}. Select or crop the masks with `unpack=`, or pass a `forward=` that "
        "resizes the logits to match them.",
    )
    return stride
