"""Collating samples into batches like the validation loader's, and keeping track of each row's sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_noisegrad.data.batch_template import BatchTemplate
from lightning_noisegrad.data.dataset_transforms import list_arrays
from lightning_noisegrad.data.item_kinds import get_item_kind
from lightning_noisegrad.data.sample_template import SampleTemplateFiller
from lightning_noisegrad.data.tensor_tree import get_named_tensors, infer_batch_size, map_tensors
from lightning_noisegrad.errors import log_fallback

Collate = Callable[[list[Any]], Any]

_CUSTOM_BATCH_SIZE = 32  # a custom `collate_fn` may pad a batch to its longest sample


@dataclass(frozen=True)
class CollatedBatch:
    """A batch before the transfer hooks.

    Attributes:
        positions: The index of each row's sample, among those that were collated.
        filler: Records the fields of `value` that are placeholders.
        build_variant: Returns the same batch with other placeholders.
    """

    positions: Sequence[int]
    value: Any
    filler: SampleTemplateFiller
    build_variant: Callable[[], Any]


def fill_batch(batch: Any, positions: Sequence[int], template: BatchTemplate | None) -> CollatedBatch:
    """Give `batch`, which has a row for each of `positions`, the structure of the validation batches."""
    template_batch = batch if template is None else template.batch
    return _build_batch(positions, template_batch, lambda fill: fill(batch, len(positions)))


def collate_samples(
    samples: list[Any], template: BatchTemplate | None, source_collate: Collate | None
) -> Iterator[CollatedBatch]:
    """Yield `samples` in batches. One that a `collate_fn` drops is in none of them.

    Args:
        template: The form of the validation batches, whose `collate_fn` is used if it takes these samples.
        source_collate: The `collate_fn` of the samples' own loader, which takes precedence.
    """
    if source_collate or template is None:
        build = partial(_collate_with_source, source_collate or default_collate, template, samples)
    elif template.collate and _is_accepted_by_collate(samples[0], template):
        build = partial(_collate_with_template, template.collate, template.raw_sample, samples)
    else:
        for positions in _group_by_shape(samples):
            yield _collate_with_template(default_collate, template.row, samples, positions)
        return
    for batch_positions in batched(range(len(samples)), _CUSTOM_BATCH_SIZE, strict=False):
        yield from _collate_in_order(build, list(batch_positions))


def _is_accepted_by_collate(sample: Any, template: BatchTemplate) -> bool:
    """A `collate_fn` that decodes raw items does not take decoded ones."""
    return get_item_kind(template.raw_sample) == "array" or get_item_kind(sample) != "array"


def _collate_in_order(
    build: Callable[[list[int]], CollatedBatch], positions: list[int]
) -> Iterator[CollatedBatch]:
    """Yield one batch if its rows follow `positions`, and otherwise a batch for each sample."""
    batch = build(positions)
    if len(positions) == 1 or _is_rotation(
        batch.value, build(positions[-1:] + positions[:-1]).value, positions
    ):
        yield batch
        return
    for position in positions:
        try:
            single = build([position])
        except Exception as error:
            log_fallback(f"`collate_fn` drops sample {position} of a batch", error)
            continue
        if single.value is not None:
            yield single


def _is_rotation(batch: Any, rotated_batch: Any, positions: list[int]) -> bool:
    """Return whether rotating the samples by one has rotated the rows, which a sort or a filter does not."""
    if infer_batch_size(batch) != len(positions):
        return False
    rotated_tensors = get_named_tensors(rotated_batch)
    return all(
        tensor.shape == rotated_tensors[name].shape
        and torch.allclose(tensor.roll(1, 0), rotated_tensors[name], 0, 0, equal_nan=True)
        for name, tensor in get_named_tensors(batch).items()
        if len(tensor) == len(positions)
    )


def _collate_with_source(
    collate: Collate, template: BatchTemplate | None, samples: list[Any], positions: list[int]
) -> CollatedBatch:
    return fill_batch(collate([samples[position] for position in positions]), positions, template)


def _collate_with_template(
    collate: Collate, template_sample: Any, samples: list[Any], positions: list[int]
) -> CollatedBatch:
    return _build_batch(
        positions, template_sample, lambda fill: collate([fill(samples[position]) for position in positions])
    )


def _build_batch(
    positions: Sequence[int], template: Any, build: Callable[[SampleTemplateFiller], Any]
) -> CollatedBatch:
    filler = SampleTemplateFiller(template)
    return CollatedBatch(
        positions, build(filler), filler, lambda: build(SampleTemplateFiller(_vary_numbers(template)))
    )


def _vary_numbers(template: Any) -> Any:
    """Return `template` with every number changed to 0 or 1, which are valid as labels too."""

    def vary_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return (leaf == 0).to(leaf.dtype)
        return (leaf == 0).astype(leaf.dtype) if isinstance(leaf, np.ndarray) else type(leaf)(leaf == 0)

    return map_tensors(vary_leaf, template, Tensor | np.ndarray | int | float)


def _group_by_shape(samples: list[Any]) -> list[list[int]]:
    positions_by_shape = defaultdict(list)
    for position, sample in enumerate(samples):
        positions_by_shape[_get_shapes(sample)].append(position)
    return list(positions_by_shape.values())


def _get_shapes(sample: Any) -> tuple[Any, ...]:
    if isinstance(sample, dict) and any(isinstance(value, list) for value in sample.values()):
        return tuple(len(value) for value in sample.values() if isinstance(value, list))
    if isinstance(sample, Tensor | np.ndarray | list) and np.ndim(sample[0] if len(sample) else 0) == 0:
        return (len(sample),)
    return tuple(tuple(array.shape) for array in list_arrays(sample))
