"""Mapping the rows that a data loader yields to indices in its dataset."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    default_collate,
)


@dataclass(frozen=True)
class LoaderOrder:
    """The order in which a loader yields its dataset, as far as its sampler reveals it.

    Attributes:
        length: The length of the dataset, or None for a stream.
        is_fixed: Whether the sampler is sequential. A row's position is then its dataset index, unless a
            subclass, the batch sampler or the collate function reorders the rows.
        rank: The rank of this process in a `DistributedSampler`.
        world_size: The number of processes that share the dataset.
        end_index: Rows from this index on are duplicates: a `DistributedSampler` pads, or a combined loader
            cycles. None if it is unknown.
    """

    length: int | None
    is_fixed: bool
    rank: int = 0
    world_size: int = 1
    end_index: int | None = None

    @classmethod
    def from_loader(cls, loader: Any) -> Self:
        """Return the order of `loader`, which may be any iterable of batches."""
        dataset = getattr(loader, "dataset", None)
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            return cls(None, is_fixed=False)
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, DistributedSampler):
            is_fixed = not sampler.shuffle and sampler.dataset is dataset
            end_index = len(sampler.dataset)  # type: ignore[arg-type]
            return cls(len(dataset), is_fixed, sampler.rank, sampler.num_replicas, end_index)
        is_fixed = isinstance(sampler, SequentialSampler)
        return cls(len(dataset), is_fixed, end_index=len(dataset) if is_fixed else None)

    def get_dataset_indices(self, seen_count: int, batch_size: int) -> Tensor:
        """Return the global indices of this rank's next `batch_size` rows, after its first `seen_count`.

        Indices from `end_index` on are omitted.
        """
        indices = torch.arange(seen_count, seen_count + batch_size) * self.world_size + self.rank
        return indices if self.end_index is None else indices[indices < self.end_index]


def uses_default_batching(loader: Any) -> bool:
    """Return whether only PyTorch's own code selects, orders and collates the samples of `loader`."""
    return (
        getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        and type(loader.batch_sampler) is BatchSampler
        and type(loader.batch_sampler.sampler) in (SequentialSampler, DistributedSampler)
        and loader.collate_fn is default_collate
        and getattr(loader, "in_order", True)
    )
