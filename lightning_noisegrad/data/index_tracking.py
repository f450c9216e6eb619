"""Loading chosen samples through a loader's collate function, with the dataset index of each resulting row.

A collate function may sort, drop or duplicate samples, so a row's index is confirmed by its content.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.row_matching import find_equal_rows
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.tensor_tree import get_named_tensors, infer_batch_size
from lightning_noisegrad.errors import log_fallback

_MIN_BATCHES_PER_WORKER = 8
_MIN_PERMUTED_BATCH_SIZE = 4  # in a smaller batch, a reordering may commute with the permutation
_UNBATCHED_ROW_COUNT = 4  # rows that are confirmed alone, where no reordering is possible


def are_indices_confirmed(
    loader: DataLoader, read_inputs: Callable[[Any], Inputs], rows_by_index: dict[int, Inputs]
) -> bool:
    """Return whether loading each index of `rows_by_index` again gives its row.

    The indices must be in random order, so that the collate function gets other batches than it did before.
    """
    indices = list(rows_by_index)
    index_batches = [[index] for index in indices[:_UNBATCHED_ROW_COUNT]]
    index_batches += _split_into_batches(loader, indices[_UNBATCHED_ROW_COUNT:])
    batches = _build_subset_loader(loader, index_batches, loader.collate_fn)
    try:
        for batch_indices, batch in zip(index_batches, batches, strict=True):
            inputs = read_inputs(batch).map_tensors(Tensor.cpu)
            if len(inputs) != len(batch_indices):
                return False
            for row, index in enumerate(batch_indices):
                if not find_equal_rows(rows_by_index[index].tensors, inputs[row : row + 1].tensors):
                    return False
    except Exception as error:
        log_fallback("The dataset indices of the held inputs are unknown", error)
        return False
    return True


def hash_batch_rows(batch: Any) -> Tensor:
    """Return a CPU hash of each row of `batch`, over all its tensors that have one row for each sample."""
    batch_size = infer_batch_size(batch)
    tensors = {name: tensor for name, tensor in get_named_tensors(batch).items() if len(tensor) == batch_size}
    return hash_rows(Inputs.from_value(tensors)).cpu() if tensors else torch.empty(0, dtype=torch.long)


def iter_indexed_batches(
    loader: DataLoader, indices: Sequence[int], read_sample: Callable[[Any], Sample]
) -> Iterator[tuple[list[int | None], Sample]]:
    """Yield each row's dataset index, or None if it is unknown, and the rows, for batches of `indices`.

    `read_sample` converts a collated batch. Rows that the collate function has duplicated are removed.
    """
    index_batches = _split_into_batches(loader, indices)
    batches = _build_subset_loader(loader, index_batches, partial(_collate_both_orders, loader.collate_fn))
    for batch_indices, (batch, permuted_batch) in zip(index_batches, batches, strict=True):
        sample = read_sample(batch)
        if len(sample) != len(batch_indices):
            is_in_order = False
        elif len(sample) == 1 or loader.collate_fn is default_collate:
            is_in_order = True
        else:
            is_in_order = permuted_batch is not None and _is_permuted(sample, read_sample(permuted_batch))
        if is_in_order:
            yield list(batch_indices), sample
        else:
            indices_by_row = _identify_rows(sample, _load_unbatched(loader, batch_indices, read_sample))
            yield list(indices_by_row.values()), sample[torch.tensor(list(indices_by_row))]


def _split_into_batches(loader: DataLoader, indices: Sequence[int]) -> list[list[int]]:
    batch_size = getattr(loader.batch_sampler, "batch_size", None) or 1
    return [list(batch) for batch in batched(indices, batch_size, strict=False)]


def _build_subset_loader(
    loader: DataLoader, index_batches: list[list[int]], collate: Callable[[Any], Any]
) -> DataLoader:
    return DataLoader(
        loader.dataset,
        batch_sampler=index_batches,
        num_workers=min(loader.num_workers, len(index_batches) // _MIN_BATCHES_PER_WORKER),
        collate_fn=collate,
        worker_init_fn=loader.worker_init_fn,
        generator=torch.Generator(),  # for the workers' seeds, which otherwise advance the global generator
    )


def _collate_both_orders(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, Any]:
    """Return the batch of `samples`, and that of their permutation, or None where it proves nothing."""
    if collate is default_collate or not isinstance(samples, list) or len(samples) < _MIN_PERMUTED_BATCH_SIZE:
        return collate(samples), None
    # They are copied, since `collate` may pop the labels from its samples.
    permuted_samples = list(map(copy, _permute_items(samples)))
    return collate(samples), collate(permuted_samples)


def _permute_items[T](items: list[T]) -> list[T]:
    """Rotate all `items` but the last. This commutes with no sort, reversal or rotation of all of them."""
    return [*items[1:-1], items[0], items[-1]]


def _is_permuted(sample: Sample, permuted_sample: Sample) -> bool:
    expected_hashes = _permute_items(hash_rows(sample.first_group).tolist())
    return hash_rows(permuted_sample.first_group).tolist() == expected_hashes


def _load_unbatched(
    loader: DataLoader, indices: list[int], read_sample: Callable[[Any], Sample]
) -> dict[int, list[Tensor]]:
    """Return the tensors of each of `indices` in a batch of its own, unless the collate function drops it."""
    tensors_by_index = {}
    for index in indices:
        try:
            sample = read_sample(loader.collate_fn([loader.dataset[index]]))
            tensors_by_index[index] = [tensor[:1] for tensor in _list_tensors(sample)]
        except Exception as error:
            log_fallback(f"No row is attributed to sample {index}", error)
    return tensors_by_index


def _identify_rows(sample: Sample, tensors_by_index: dict[int, list[Tensor]]) -> dict[int, int | None]:
    """Return the dataset index or None by row of `sample`, without the rows that repeat an index."""
    tensors = _list_tensors(sample)
    matches_by_row: list[dict[int, int]] = [{} for _ in range(len(sample))]  # element counts by index
    for index, row_tensors in tensors_by_index.items():
        for row in find_equal_rows(tensors, row_tensors).nonzero()[:, 0].tolist():
            matches_by_row[row][index] = sum(map(Tensor.numel, row_tensors))
    indices_by_row: dict[int, int | None] = {}
    for row, sizes in enumerate(matches_by_row):
        # A shorter match is a prefix or a suffix of the row. Matches of one size are equal samples.
        indices = [index for index, size in sizes.items() if size == max(sizes.values())]
        unused_indices = [index for index in indices if index not in indices_by_row.values()]
        if unused_indices or not indices:
            indices_by_row[row] = next(iter(unused_indices), None)
    return indices_by_row


def _list_tensors(sample: Sample) -> list[Tensor]:
    labels = [] if sample.labels is None else [sample.labels]
    return [*sample.first_group.tensors, *labels]
