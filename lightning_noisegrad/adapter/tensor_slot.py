"""A placeholder for a tensor argument in a recorded call."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorSlot:
    """The input named `key` as an argument, with the reshape, cast and device that the step gave it."""

    key: str
    shape: tuple[int, ...] | None = None  # without the batch dimension; None if the step does not reshape
    dtype: torch.dtype | None = None  # None if the step does not cast, or only between floating-point types
    is_on_host: bool = False  # on the CPU while other arguments are not, like a packed sequence's lengths

    @classmethod
    def from_argument(cls, key: str, source: Tensor, argument: Tensor, is_on_host: bool) -> Self:
        """Return the slot that converts the batch tensor `source` to `argument`."""
        shape = list(argument.shape[1:])
        if shape:
            shape[shape.index(max(shape))] = -1  # the sequence length may differ in the next batch
        is_reshaped = argument.shape != source.shape
        are_both_floating = source.is_floating_point() and argument.is_floating_point()
        is_cast = argument.dtype != source.dtype and not are_both_floating
        return cls(
            key,
            shape=tuple(shape) if is_reshaped else None,
            dtype=argument.dtype if is_cast else None,
            is_on_host=is_on_host,
        )

    def convert_tensor(self, tensor: Tensor) -> Tensor:
        """Return the batch tensor `tensor` as the step would pass it."""
        if self.shape is not None:
            tensor = tensor.reshape(tensor.shape[0], *self.shape)
        if self.dtype is not None:
            tensor = tensor.to(self.dtype)
        return tensor.cpu() if self.is_on_host else tensor
