"""Label tensors of shape (batch_size, ...). An unknown label is NaN if floating-point, otherwise negative."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The keys under which batches and datasets conventionally store labels.
LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class", "cls", "class_id")


def has_label(labels: Tensor) -> Tensor:
    """Return a (batch_size,) mask of the inputs that have at least one known label."""
    is_known = ~labels.isnan() if labels.is_floating_point() else labels >= 0
    return is_known.reshape(len(labels), -1).any(1)


def get_class_indices(labels: Tensor | None, batch_size: int) -> list[int]:
    """Return each input's class index, or -1 for every input unless `labels` has shape (batch_size,)."""
    if labels is None or labels.ndim > 1:
        return [-1] * batch_size
    return labels.tolist()


def resize_labels(labels: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `labels` with its last dimensions truncated to `shape`, or padded to it with unknown labels."""
    padding: list[int] = []
    for target_size, size in zip(shape[::-1], labels.shape[::-1], strict=False):
        padding += [0, target_size - size]
    if not any(padding):
        return labels
    return F.pad(labels, padding, value=torch.nan if labels.is_floating_point() else -1)


def concatenate_labels(parts: Sequence[Tensor | None], row_counts: Sequence[int]) -> Tensor | None:
    """Concatenate label tensors, where `parts[i]` belongs to `row_counts[i]` inputs.

    Token labels and masks may differ in size, and are padded to the largest with unknown labels. A part that
    is None becomes rows of unknown labels. Return None if every part is None.
    """
    labelled_parts = [part for part in parts if part is not None]
    if not labelled_parts:
        return None
    row_shapes = [part.shape[1:] for part in labelled_parts]
    max_row_shape = [max(sizes) for sizes in zip(*row_shapes, strict=True)]
    empty_labels = labelled_parts[0][:0]
    resized_parts = [
        resize_labels(empty_labels if part is None else part, [row_count, *max_row_shape])
        for part, row_count in zip(parts, row_counts, strict=True)
    ]
    return torch.cat(resized_parts)
