"""The form of the validation loader's samples and batches, which other inputs are given too."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from lightning_noisegrad.data.sample_template import rebuild_container
from lightning_noisegrad.data.tensor_tree import get_named_tensors, infer_batch_size
from lightning_noisegrad.errors import ExhaustedLoaderError

_TEMPLATE_BATCH_SIZE = 4


@dataclass(frozen=True)
class BatchTemplate:
    """A batch before the transfer hooks, and how it was made.

    Attributes:
        batch: A real or synthetic batch.
        collate: The loader's `collate_fn`, unless it is the default or is not available.
        raw_sample: A sample that `collate` takes.
    """

    batch: Any
    collate: Callable[[list[Any]], Any] | None = None
    raw_sample: Any = None

    @classmethod
    def from_loader(cls, loader: Any) -> Self:
        """Read the first samples of a DataLoader, or the first batch of any other iterable."""
        if getattr(loader, "batch_sampler", None) is None:
            return cls(_read_stream_start(loader, 1)[0])
        dataset = loader.dataset
        batch_size = min(_TEMPLATE_BATCH_SIZE, loader.batch_size or 1)
        if isinstance(dataset, IterableDataset):
            samples = _read_stream_start(dataset, batch_size)
        else:
            samples = [dataset[index] for index in range(min(batch_size, len(dataset)))]
        if loader.collate_fn is default_collate:
            return cls(default_collate(samples))
        raw_sample = next(sample for sample in samples if sample is not None)
        return cls(loader.collate_fn(list(samples)), loader.collate_fn, raw_sample)

    @cached_property
    def row(self) -> Any:
        """The first sample of `batch`, in the form that `default_collate` takes."""
        return get_batch_row(self.batch, 0)

    @cached_property
    def _largest_shape(self) -> tuple[int, ...]:
        return _find_largest_shape(self.batch)

    @property
    def values_per_row(self) -> int:
        """The number of elements in one row of the largest tensor."""
        return int(np.prod(self._largest_shape[1:]))

    def is_batch(self, item: Any, requires_equal_shape: bool) -> bool:
        """Return whether the largest tensor of `item` has a batch dimension, as that of `batch` has."""
        shape = _find_largest_shape(item)
        if len(shape) < 2 or len(shape) != len(self._largest_shape):
            return False
        return not requires_equal_shape or shape[1:] == self._largest_shape[1:]


def get_batch_row(batch: Any, index: int) -> Any:
    """Return sample `index` of `batch`, which is the inverse of `default_collate`."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch[index] if batch.ndim and index < len(batch) else batch
    if isinstance(batch, Mapping):
        return {key: get_batch_row(value, index) for key, value in batch.items()}
    if not isinstance(batch, tuple | list):
        return batch
    if batch and all(isinstance(item, str | int | float) for item in batch):
        return batch[min(index, len(batch) - 1)]
    return rebuild_container(batch, [get_batch_row(item, index) for item in batch])


def split_batch(batch: Any) -> list[Any]:
    """Return the samples of `batch`."""
    return [get_batch_row(batch, index) for index in range(infer_batch_size(batch))]


def _read_stream_start(stream: Iterable[Any], count: int) -> list[Any]:
    items = list(islice(stream, count))
    if not items:
        raise ExhaustedLoaderError(
            "The validation loader cannot be read again, so other inputs cannot be batched like its own. "
            "Give a loader that starts again at each iteration."
        )
    return items


def _find_largest_shape(value: Any) -> tuple[int, ...]:
    shapes = [tensor.shape for tensor in get_named_tensors(value).values()]
    return tuple(max(shapes, key=lambda shape: (shape.numel(), len(shape)), default=()))
