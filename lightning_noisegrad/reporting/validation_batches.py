"""Reading the validation loader after training, outside the Trainer's loop."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lightning_noisegrad.data.datasets import list_loader_indices
from lightning_noisegrad.data.index_tracking import iter_indexed_batches
from lightning_noisegrad.data.loader_order import LoaderOrder
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.sample_sources import SampleSource, list_sample_sources
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData

MAX_VALIDATION_INPUTS = 100_000

IndexedBatch = tuple[Sequence[int | None], list[SampleSource | None], Sample]


def holds_whole_stream(data: EvaluationData) -> bool:
    """Return whether the validation loader is a stream, and the input at each of its positions is held."""
    if LoaderOrder.from_loader(data.setup.loader).length is not None:
        return False
    held_positions = sorted(data.fingerprint["rows"])
    return len(held_positions) == data.validation_size == held_positions[-1] + 1


def iter_extra_held_batches(data: EvaluationData, dataset_indices: Sequence[int]) -> Iterator[IndexedBatch]:
    """Yield the held inputs of rare classes that `data.in_dist_sample` lacks, one batch for each shape.

    `dataset_indices` has the index of each held input, or is empty if they are unknown.
    """
    main_count = len(data.in_dist_sample)
    for group_rows, _ in data.held_sample.groups:
        rows = group_rows[group_rows >= main_count]
        if len(rows):
            indices = [dataset_indices[row] if dataset_indices else None for row in rows.tolist()]
            yield indices, [data.sources[None][row] for row in rows.tolist()], data.held_sample[rows]


@torch.no_grad()
def iter_remaining_batches(data: EvaluationData, held_indices: set[int]) -> Iterator[IndexedBatch]:
    """Yield `(dataset indices, sources, sample)` for the batches of the validation inputs that are not held.

    An index and its source are None where they cannot be confirmed. Only the first `MAX_VALIDATION_INPUTS`
    count. A loader without a batch sampler is read from its start, whatever `held_indices` has.
    """
    loader = data.setup.loader
    remaining_count = min(data.validation_size, MAX_VALIDATION_INPUTS)
    batches: Iterator[tuple[Sequence[int | None], Sample]]
    sources: dict[int | None, SampleSource] = {}
    if _has_map_style_dataset(loader):
        loader_indices = list_loader_indices(loader)[:MAX_VALIDATION_INPUTS]
        indices = [index for index in loader_indices if index not in held_indices]
        remaining_count -= len(loader_indices) - len(indices)
        if remaining_count <= 0 or not indices:
            return
        sources.update(zip(indices, list_sample_sources(loader.dataset, indices), strict=True))
        batches = iter_indexed_batches(loader, indices, partial(_read_sample, data))
    else:
        batches = _iter_loader_batches(data)
    for batch_indices, sample in batches:
        batch_indices = batch_indices[:remaining_count]
        yield batch_indices, [sources.get(index, index) for index in batch_indices], sample[:remaining_count]
        remaining_count -= len(batch_indices)
        if not remaining_count:
            return


def _iter_loader_batches(data: EvaluationData) -> Iterator[tuple[Sequence[int | None], Sample]]:
    """Yield the loader's own batches. Only a stream's rows have indices, which are their positions."""
    is_stream = LoaderOrder.from_loader(data.setup.loader).length is None
    start = 0
    for batch in data.setup.loader:
        sample = _read_sample(data, batch)
        yield range(start, start + len(sample)) if is_stream else [None] * len(sample), sample
        start += len(sample)


def _has_map_style_dataset(loader: Any) -> bool:
    has_sampler = getattr(loader, "batch_sampler", None) is not None
    return has_sampler and not isinstance(loader.dataset, IterableDataset)


def _read_sample(data: EvaluationData, batch: Any) -> Sample:
    inputs, labels = data.adapter.read_batch(data.setup.transfer(batch))
    if labels is not None and data.task.is_prediction:
        labels = data.adapter.output_spec.convert_labels(labels)
    else:
        labels = None
    if not inputs.is_packed:
        # The held inputs record which of their tensors must stay on the CPU.
        inputs = data.in_dist_sample.first_group.replace_tensors(inputs.tensors)
    return Sample.from_batches([inputs], labels)
