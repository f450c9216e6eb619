"""Bottom-k sampling from a stream of batches, independent of their order and their split over processes.

Each row gets a pseudorandom key derived from its content hash, and the rows with the smallest keys form the
main sample. Each class also keeps a quota of rows with its own smallest keys, so that rare classes are
represented. The rows that only this quota keeps are called extra rows.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import concatenate_labels, get_class_indices
from lightning_noisegrad.data.sample import Sample

MAX_SAMPLE_COUNT = 500  # inputs of each set, unless the user sets `max_samples`
BYTE_LIMIT = 2**29  # applies once to the in-distribution rows, and once to all OOD sets together
_MAX_EXTRA_FRACTION = 0.25  # the maximum number of extra rows, as a fraction of the main sample
_PRUNE_FACTOR = 1.5  # prune the candidates when they exceed the main sample's size by this factor

# Constants of the SplitMix64 generator.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_MULTIPLIER = 0xBF58476D1CE4E5B9


@dataclass(frozen=True)
class ReservoirRow:
    """One sampled input. `inputs` and `label` are on the CPU, with a batch dimension of size 1."""

    key: int  # rows with smaller keys are kept
    sample_hash: int
    dataset_index: int
    size_bytes: int
    inputs: Inputs
    label: Tensor | None
    class_index: int  # negative if the row has no single class
    is_extra: bool = False  # whether only its class's quota keeps it


class Reservoir:
    """Keeps CPU copies of a sample of the rows that are added, within `BYTE_LIMIT`.

    Args:
        capacity: The maximum number of rows in the main sample.
        class_count: The number of classes that share the extra rows.
        restored_hashes: The hash of each row of an earlier sample, by dataset index. If given, only those
            indices are sampled and they keep those hashes, which reproduces the earlier sample.
    """

    def __init__(
        self, capacity: int, class_count: int, restored_hashes: Mapping[int, int] | None = None
    ) -> None:
        self.capacity = capacity
        self._class_count = class_count
        self._restored_hashes = restored_hashes
        self._candidates: list[ReservoirRow] = []
        self._hash_counts: Counter[int] = Counter()
        # The smallest key rejected so far from the main sample, and from each class's quota.
        self._key_threshold: float = inf
        self._class_key_thresholds: dict[int, int] = {}

    @property
    def rows(self) -> list[ReservoirRow]:
        """The current sample in ascending order of keys, so that the extra rows come last."""
        self._prune_candidates()
        return self._candidates

    def add_batch(
        self, inputs: Inputs, labels: Tensor | None, hashes: Tensor, dataset_indices: Tensor
    ) -> None:
        """Offer each row of `inputs` to the sample. The other arguments have one entry for each row."""
        labels = None if labels is None else labels.cpu()
        indices = dataset_indices.tolist()
        class_indices = get_class_indices(labels, len(inputs))
        row_bytes = inputs.row_bytes
        if labels is not None and labels.ndim > 1:
            row_bytes += labels[0].nbytes
        if self._restored_hashes:
            sample_hashes = [self._restored_hashes.get(index, 0) for index in indices]
        else:
            sample_hashes = hashes.tolist()
        keys = compute_sampling_keys(sample_hashes, self._hash_counts)

        for row, (key, class_index, index) in enumerate(zip(keys, class_indices, indices, strict=True)):
            if self._restored_hashes and index not in self._restored_hashes:
                continue
            if key >= max(self._key_threshold, self._class_key_thresholds.get(class_index, inf)):
                continue
            inputs = inputs.map_tensors(Tensor.cpu)  # transfers the batch once, and only if a row is kept
            row_inputs = inputs[row : row + 1].map_tensors(torch.clone)
            label = None if labels is None else labels[row : row + 1].clone()
            self._candidates.append(
                ReservoirRow(key, sample_hashes[row], index, row_bytes, row_inputs, label, class_index)
            )

        max_main_count = min(self.capacity, BYTE_LIMIT / row_bytes / (1 + _MAX_EXTRA_FRACTION))
        if len(self._candidates) > _PRUNE_FACTOR * max_main_count:
            self._prune_candidates()

    def _prune_candidates(self) -> None:
        """Discard the candidates that are not in the sample, and lower the key thresholds accordingly."""
        rows = sorted(self._candidates, key=lambda row: row.key)
        is_extra_by_index = _select_rows(rows, self.capacity, self._class_count)
        for index, row in enumerate(rows):
            is_rejected = index not in is_extra_by_index
            if is_rejected or is_extra_by_index[index]:
                self._key_threshold = min(self._key_threshold, row.key)
            if is_rejected:
                threshold = self._class_key_thresholds.get(row.class_index, row.key)
                self._class_key_thresholds[row.class_index] = min(threshold, row.key)
        self._candidates = [
            replace(rows[index], is_extra=is_extra) for index, is_extra in is_extra_by_index.items()
        ]


def select_merged_rows(rows: list[ReservoirRow], capacity: int, class_count: int) -> dict[int, bool]:
    """Select, from the `rows` of several reservoirs, those that a single reservoir would have kept.

    Return a dict from each selected index to whether that row is extra, in ascending order of keys.
    """
    keys = compute_sampling_keys([row.sample_hash for row in rows], Counter())
    sort_indices = sorted(range(len(rows)), key=keys.__getitem__)
    is_extra_by_index = _select_rows([rows[index] for index in sort_indices], capacity, class_count)
    return {sort_indices[index]: is_extra for index, is_extra in is_extra_by_index.items()}


def build_sample_from_rows(rows: list[ReservoirRow]) -> Sample:
    """Return a `Sample` of the inputs, labels and hashes of `rows`, with tensors that support autograd."""
    with torch.inference_mode(False):
        labels = concatenate_labels([row.label for row in rows], [1] * len(rows))
        sample = Sample.from_batches([row.inputs for row in rows], labels)
        return replace(sample, sample_hashes=torch.tensor([row.sample_hash for row in rows]))


def _select_rows(sorted_rows: list[ReservoirRow], capacity: int, class_count: int) -> dict[int, bool]:
    """Return a dict from the index of each row to keep to whether that row is extra."""
    cumulative_bytes = np.cumsum([row.size_bytes for row in sorted_rows[:capacity]])
    main_byte_limit = BYTE_LIMIT / (1 + _MAX_EXTRA_FRACTION)
    main_count = max(1, int(np.searchsorted(cumulative_bytes, main_byte_limit, side="right")))
    is_extra_by_index = {}
    rows_per_class = Counter[int]()
    for index, row in enumerate(sorted_rows):
        rows_per_class[row.class_index] += 1
        if index < main_count:
            is_extra_by_index[index] = False
        elif row.class_index >= 0:
            class_quota = _MAX_EXTRA_FRACTION * main_count / class_count
            if rows_per_class[row.class_index] <= class_quota:
                is_extra_by_index[index] = True
    return is_extra_by_index


def compute_sampling_keys(sample_hashes: list[int], hash_counts: Counter[int]) -> list[int]:
    """Return a uint64 key for each hash, and add the hashes to `hash_counts`.

    The key also depends on how often the hash has occurred, so that duplicates are sampled independently.
    """
    occurrences = []
    for sample_hash in sample_hashes:
        occurrences.append(hash_counts[sample_hash])
        hash_counts[sample_hash] += 1
    keys = np.array(sample_hashes, np.int64).view(np.uint64)
    keys = keys + np.array(occurrences, np.uint64) * _SPLITMIX_INCREMENT
    for _ in range(2):  # the hash is linear in the input, so similar rows need a non-linear mixing step
        keys = (keys ^ (keys >> 31)) * _SPLITMIX_MULTIPLIER
    return keys.tolist()
