"""Reading any source of `unusual=` or `scan` as chunks of raw items."""

import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_noisegrad.data.corruptions import CORRUPTIONS
from lightning_noisegrad.data.datasets import list_loader_indices
from lightning_noisegrad.data.image_discovery import are_paths, list_image_files
from lightning_noisegrad.data.sample_sources import SampleSource, format_sample_source, list_sample_sources
from lightning_noisegrad.data.table_reading import (
    is_data_frame,
    is_missing,
    is_table,
    read_table_rows,
    to_row_dicts,
)
from lightning_noisegrad.errors import UnreadableError, require

_STREAM_READ_FACTOR = 20  # a stream may be infinite, so only this many times `max_count` items are read


@dataclass(frozen=True)
class ItemChunk:
    """Consecutive items of a source.

    Attributes:
        sources: The file, text or index of each item.
        items: A tensor or a DataFrame with a row for each item, or a list, which has an `UnreadableError` in
            place of an item that could not be read.
    """

    sources: Sequence[SampleSource | None]
    items: Any


@dataclass(frozen=True)
class ItemSource:
    """A source as a sequence or a stream of items.

    Attributes:
        dataset: The items.
        indices: The indices to read, or None for a stream.
        collate: The `collate_fn` of a loader that has its own.
        buffered_items: The items that have been taken from a stream, up to the first that is not missing.
    """

    dataset: Any
    indices: Sequence[int] | None
    collate: Callable[[list[Any]], Any] | None = None
    buffered_items: Sequence[Any] = ()

    @classmethod
    def from_value(cls, source: Any) -> Self:
        """Wrap a directory, files, texts, a table, a tokenizer's output, an array, a dataset or a stream."""
        if isinstance(source, DataLoader) and source.batch_sampler is None:  # its dataset makes the batches
            return cls._from_stream(source, None)
        dataset: Any = source.dataset if isinstance(source, DataLoader) else _to_item_sequence(source)
        collate = getattr(source, "collate_fn", None) if isinstance(source, DataLoader) else None
        if collate is default_collate:
            collate = None
        if isinstance(dataset, IterableDataset | Iterator):
            return cls._from_stream(dataset, collate)
        indices = list_loader_indices(source) if isinstance(source, DataLoader) else range(len(dataset))
        return cls(dataset, indices, collate)

    @classmethod
    def _from_stream(cls, stream: Iterable[Any], collate: Callable[[list[Any]], Any] | None) -> Self:
        items = iter(stream)
        buffered_items = []
        for item in items:
            buffered_items.append(item)
            if not is_missing(item):
                break
        if collate is None and are_paths(buffered_items[-1:]):
            return cls(map(_to_path, items), None, None, list(map(_to_path, buffered_items)))
        return cls(items, None, collate, buffered_items)

    @property
    def is_stream(self) -> bool:
        """Whether the items can be iterated over only once."""
        return self.indices is None

    def read_first_item(self) -> Any:
        """Return the first item that is readable and not missing, or None."""
        if self.indices is None:
            return next(itertools.filterfalse(is_missing, self.buffered_items), None)
        items = (self._read_items([index]) for index in self.indices)
        rows = (to_row_dicts(chunk)[0] if is_data_frame(chunk) else chunk[0] for chunk in items)
        return next((row for row in rows if not (is_missing(row) or isinstance(row, UnreadableError))), None)

    def iter_chunks(
        self, chunk_size: int, split_batch: Callable[[Any], list[Any]], max_count: int | None = None
    ) -> Iterator[ItemChunk]:
        """Yield all items in order, or a uniform random subset that is the same for every type of source.

        Args:
            chunk_size: The number of items in each chunk but the last.
            split_batch: Maps an item of a stream, which may be a whole batch, to the list of its samples.
            max_count: The size of the subset.
        """
        if self.indices is None:
            stream = itertools.chain(self.buffered_items, self.dataset)
            items = itertools.chain.from_iterable(map(split_batch, stream))
            indexed_items = enumerate(items) if max_count is None else _sample_stream(items, max_count)
            for chunk in itertools.batched(indexed_items, chunk_size, strict=False):
                item_sources = [format_sample_source(item, index) for index, item in chunk]
                yield ItemChunk(item_sources, [item for _, item in chunk])
            return
        indices = self.indices
        if max_count is not None:
            indices = [indices[index] for index in _draw_sort_keys(len(indices)).argsort()[:max_count]]
        sources = list_sample_sources(self.dataset, indices)
        for start in range(0, len(indices), chunk_size):
            rows = slice(start, start + chunk_size)
            yield ItemChunk(sources[rows], self._read_items(indices[rows]))

    def _read_items(self, indices: Sequence[int]) -> Any:
        if is_table(self.dataset):
            return read_table_rows(self.dataset, indices)
        if isinstance(self.dataset, Tensor):
            return self.dataset[torch.as_tensor(np.asarray(indices))]
        if isinstance(self.dataset, np.ndarray):
            return self.dataset[np.asarray(indices)]
        return [_read_item(self.dataset, index) for index in indices]


def is_tokenizer_output(source: Any) -> bool:
    """Return whether `source` is a tokenizer's output for many texts: a mapping, but a single set."""
    return isinstance(source, Mapping) and "input_ids" in source


def _to_item_sequence(source: Any) -> Any:
    if is_tokenizer_output(source):
        return [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    is_series = hasattr(source, "iloc") and source.ndim == 1
    if is_series or (isinstance(source, np.ndarray) and source.dtype.kind in "UO"):
        source = source.tolist()
    if isinstance(source, str | os.PathLike):
        require(
            os.path.exists(os.path.expanduser(source)),
            f"There is no folder, no file and no built-in shift named {str(source)!r}. "
            f"The built-in shifts are {['mix', *CORRUPTIONS]}.",
        )
    if are_paths(source):
        return list_image_files(source)
    if isinstance(source, list | tuple) and are_paths([item for item in source if not is_missing(item)]):
        return list(map(_to_path, source))
    return source


def _to_path(item: Any) -> Path | None:
    return None if is_missing(item) else Path(item).expanduser()


def _read_item(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except Exception as cause:
        error = UnreadableError(
            f"Sample {index} cannot be read. Repair or remove it. {type(cause).__name__}: {cause}"
        )
        error.__cause__ = cause
        return error


def _sample_stream(items: Iterable[Any], max_count: int) -> list[tuple[int, Any]]:
    keys = _draw_sort_keys(_STREAM_READ_FACTOR * max_count).tolist()
    selected = heapq.nsmallest(max_count, zip(keys, itertools.count(), items))
    return [(index, item) for _, index, item in selected]


def _draw_sort_keys(count: int) -> np.ndarray:
    """Return the first `count` values of a fixed pseudorandom sequence."""
    return np.random.default_rng(0).random(count)
