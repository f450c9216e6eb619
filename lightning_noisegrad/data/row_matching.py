"""Recognizing the same input in batches that are padded to different sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def find_equal_rows(batch: Sequence[Tensor], row: Sequence[Tensor]) -> Tensor:
    """Return a CPU mask of the rows of `batch` that equal `row`, apart from leading or trailing padding.

    Both have one tensor for each field. Those of `row` have a batch dimension of size 1.
    """
    is_equal = torch.ones(len(batch[0]), dtype=torch.bool)
    for batch_tensor, row_tensor in zip(batch, row, strict=True):
        if batch_tensor.ndim != row_tensor.ndim:
            return torch.zeros_like(is_equal)
        row_tensor = row_tensor.to(batch_tensor)
        sizes = list(map(min, batch_tensor.shape[1:], row_tensor.shape[1:]))
        crops = [[slice(size) for size in sizes]]
        if batch_tensor.shape[1:] != row_tensor.shape[1:]:
            crops.append([slice(-size, None) if size else slice(0) for size in sizes])
        matches = [_compare_rows(batch_tensor[:, *crop], row_tensor[:, *crop]) for crop in crops]
        is_equal &= (matches[0] | matches[-1]).cpu()
    return is_equal


def _compare_rows(batch: Tensor, row: Tensor) -> Tensor:
    is_equal = batch == row
    if batch.is_floating_point():
        is_equal |= batch.isnan() & row.isnan()
    return is_equal.unsqueeze(-1).flatten(1).all(1)
