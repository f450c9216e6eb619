"""Drawing a fixed sample of the in-distribution inputs in one pass over a loader, on any number of ranks."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.sample_padding import pad_if_logits_unchanged
from lightning_noisegrad.data.index_tracking import are_indices_confirmed, hash_batch_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.loader_order import LoaderOrder, uses_default_batching
from lightning_noisegrad.data.reservoir import (
    Reservoir,
    ReservoirRow,
    build_sample_from_rows,
    select_merged_rows,
)
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.sample_sources import SampleSource, list_sample_sources
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.task import Task


@dataclass(frozen=True)
class InDistSamples:
    """The sampled in-distribution inputs, on the CPU.

    Attributes:
        main_sample: A uniform sample.
        full_sample: `main_sample`, followed by extra rows of rare classes.
        sources: The file, text or index of each row of `full_sample`, or None where it is not confirmed.
        hashes_by_index: The hash of each row by its position in the loader, which is its dataset index if it
            has a source. Empty unless the loader's order is fixed.
    """

    main_sample: Sample
    full_sample: Sample
    sources: Sequence[SampleSource | None]
    hashes_by_index: dict[int, int]


class InDistSampler:
    """Tracks the dataset indices of the rows that `loader` yields on this rank, and samples those rows.

    Args:
        capacity: The maximum size of the main sample. With 0, only the indices are tracked.
        class_count: The number of classes that share the extra rows.
        restored_hashes: `InDistSamples.hashes_by_index` of an earlier sample, which is then reproduced.

    Attributes:
        order: The order in which `loader` yields its dataset.
        seen_count: The number of rows so far, including a distributed sampler's padding. After
            `build_samples`, the largest number of any rank, since a collate function may drop rows.
    """

    def __init__(
        self, loader: Any, capacity: int, class_count: int, restored_hashes: Mapping[int, int] | None = None
    ) -> None:
        self.order = LoaderOrder.from_loader(loader)
        self.seen_count = 0
        self._loader = loader
        self._batch_hashes: dict[int, int] = {}  # by position, if `validation_step` computes the inputs
        self._is_stream = self.order.length is None
        self._reservoir = Reservoir(capacity, class_count, restored_hashes) if capacity else None

    @property
    def is_sampling(self) -> bool:
        """Whether `add_rows` keeps any rows."""
        return self._reservoir is not None

    def assign_dataset_indices(self, batch_size: int) -> Tensor:
        """Count the next batch, and return the dataset index of each row except for trailing padding rows."""
        indices = self.order.get_dataset_indices(self.seen_count, batch_size)
        self.seen_count += batch_size
        return indices

    def add_rows(self, inputs: Inputs, labels: Tensor | None, hashes: Tensor, indices: Tensor) -> None:
        """Offer the rows of `inputs` to the sample. `indices` is the result of `assign_dataset_indices`."""
        if self._reservoir is not None and len(indices):
            row_count = len(indices)
            self._reservoir.add_batch(inputs[:row_count], labels, hashes[:row_count], indices)

    def record_batch(self, batch: Any, indices: Tensor) -> None:
        """Hash the rows of `batch`, to confirm their `indices` if only the step can compute the inputs."""
        if self.is_sampling and self.order.is_fixed and not uses_default_batching(self._loader):
            self._batch_hashes.update(zip(indices.tolist(), hash_batch_rows(batch).tolist(), strict=False))

    def build_samples(
        self,
        model: nn.Module,
        adapter: ModelAdapter,
        dataset: Any,
        collective: Collective,
        transfer: Callable[[Any], Any] = lambda batch: batch,
    ) -> InDistSamples:
        """Return the sample of all ranks, without the inputs for which `model` returns NaN.

        All ranks must call it, and each gets the sample that a single process would have drawn.
        `transfer` maps a batch of the loader to the one that `add_rows` got its inputs from.
        """
        self.seen_count = max(collective.all_gather(self.seen_count))
        rows = _drop_nan_rows(model, adapter, self._gather_rows(adapter.task, collective))
        full_sample = pad_if_logits_unchanged(model, adapter, build_sample_from_rows(rows))
        main_count = sum(not row.is_extra for row in rows)
        batch_hashes = ChainMap(*collective.all_gather(self._batch_hashes))
        hashes_by_index = {}
        sources: Sequence[SampleSource | None] = [None] * len(rows)
        if self.order.is_fixed:
            hashes_by_index = {row.dataset_index: row.sample_hash for row in rows}
            if self._are_positions_dataset_indices(rows, adapter, transfer, batch_hashes):
                sources = list_sample_sources(dataset, hashes_by_index)
        elif self._is_stream:  # whose rows are identified by their position
            sources = [row.dataset_index for row in rows]
        return InDistSamples(full_sample[:main_count], full_sample, sources, hashes_by_index)

    def _are_positions_dataset_indices(
        self,
        rows: list[ReservoirRow],
        adapter: ModelAdapter,
        transfer: Callable[[Any], Any],
        batch_hashes: Mapping[int, int],
    ) -> bool:
        """Compare `rows` with the samples at their positions, unless nothing can have reordered them."""
        expected_rows = {row.dataset_index: row.inputs for row in rows}
        if len(expected_rows) < len(rows):
            return False
        if uses_default_batching(self._loader):
            return True
        has_computed_inputs = adapter.input_module_name is not None
        if has_computed_inputs:
            if any(index not in batch_hashes for index in expected_rows):  # the batches have no tensors
                return False
            expected_rows = {
                index: Inputs.from_value(torch.tensor([batch_hashes[index]])) for index in expected_rows
            }

        def read_rows(batch: Any) -> Inputs:
            batch = transfer(batch)
            if has_computed_inputs:
                return Inputs.from_value(hash_batch_rows(batch))
            return adapter.read_batch(batch)[0]

        with use_global_seed(0, torch.device("cpu")), torch.no_grad():
            return are_indices_confirmed(self._loader, read_rows, expected_rows)

    def _gather_rows(self, task: Task, collective: Collective) -> list[ReservoirRow]:
        """Select from all ranks' rows by their metadata, and then exchange only the selected inputs."""
        assert self._reservoir is not None
        local_rows = self._reservoir.rows
        local_metadata = [replace(row, inputs=None) for row in local_rows]  # type: ignore[arg-type]
        metadata_by_rank = collective.all_gather(local_metadata)
        hashes_by_rank = [[row.sample_hash for row in metadata] for metadata in metadata_by_rank]
        if all(hashes == hashes_by_rank[0] for hashes in hashes_by_rank):
            metadata_by_rank = metadata_by_rank[:1]  # without a distributed sampler, each rank has all rows
        is_extra_by_index = select_merged_rows(
            list(chain(*metadata_by_rank)), self._reservoir.capacity, task.class_count
        )
        rank_offset = sum(map(len, metadata_by_rank[: collective.rank]))
        selected_local_rows = {
            index: row for index, row in enumerate(local_rows, rank_offset) if index in is_extra_by_index
        }
        rows_by_index = ChainMap(*collective.all_gather(selected_local_rows))
        rows = [
            replace(rows_by_index[index], is_extra=is_extra) for index, is_extra in is_extra_by_index.items()
        ]
        if task.is_prediction:
            return rows
        return [replace(row, label=None) for row in rows]


def _drop_nan_rows(model: nn.Module, adapter: ModelAdapter, rows: list[ReservoirRow]) -> list[ReservoirRow]:
    """Run the model on rows with non-finite values, since some models accept NaN as a missing value."""
    are_finite = [all(map(_is_finite, row.inputs.tensors)) for row in rows]
    if all(are_finite):
        return rows
    with adapter.open_runner(model, rows[0].inputs) as runner:
        valid_rows = [
            row
            for row, is_finite in zip(rows, are_finite, strict=True)
            if is_finite or not runner.find_nan_outputs(row.inputs)
        ]
    require(
        valid_rows, "The model returns NaN for all the usual data. Fill in its missing or infinite values."
    )
    return valid_rows


def _is_finite(tensor: Tensor) -> bool:
    # The sum is the fast check, but it can overflow.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
