"""Heuristics that identify the labels among a batch's tensors, by name, position, shape and dtype."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.tensor_tree import get_named_tensors

# These are not in `LABEL_NAMES`, because a model may also take a tensor with such a name as an input.
SEGMENTATION_LABEL_NAMES = ("mask", "masks", "seg", "segmentation", "tags", "ner_tags")
_NON_LABEL_SUFFIXES = ("id", "ids", "idx", "index", "weight", "weights")


def find_label_key(candidates: dict[str, Tensor], model_output: Tensor | None = None) -> str | None:
    """Return the key of the labels in `candidates`, or None if they are absent or ambiguous.

    `candidates` are the batch's tensors that are not model inputs, by path. If `model_output` is given, its
    shape is used as a hint.
    """
    positional_keys = [key for key in candidates if key.isdigit()]
    dense_keys = [key for key, tensor in candidates.items() if tensor.shape[1:].numel() > 1]
    scalar_keys = [key for key, tensor in candidates.items() if tensor.shape[1:].numel() == 1]
    is_dense_output = model_output is not None and sum(size > 1 for size in model_output.shape[1:]) > 1
    if is_dense_output and dense_keys:
        return (
            find_key_by_name(dense_keys, LABEL_NAMES + SEGMENTATION_LABEL_NAMES)
            or _find_single_candidate(dense_keys)
            or next(filter(str.isdigit, dense_keys), None)
        )
    if named_key := find_key_by_name(candidates, LABEL_NAMES):
        return named_key
    if positional_keys:  # `(x, y, extra)`, or `(x, mask, y)` where only y has one value for each input
        return next((key for key in positional_keys if key in scalar_keys), positional_keys[0])
    integer_keys = [key for key in scalar_keys if not candidates[key].is_floating_point()]
    output_sized_keys = [
        key
        for key, tensor in candidates.items()
        if model_output is not None and tensor.numel() == model_output.numel()
    ]
    return _find_single_candidate(integer_keys) or _find_single_candidate(output_sized_keys)


def find_key_by_name(keys: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the dotted key whose last component, in lower case, comes first in `names`, or None."""
    return next((key for name in names for key in keys if key.rpartition(".")[2].lower() == name), None)


def to_label_tensor(labels: Any) -> Tensor | None:
    """Return `labels` as one tensor. Of `(target, weight)` or a dict of tensors, that is the target."""
    if isinstance(labels, tuple | list | Mapping):
        tensors = get_named_tensors(labels)
        if tensors:
            key = find_label_key(tensors) if isinstance(labels, Mapping) else next(iter(tensors))
            labels = tensors.get(key or "")
    return None if labels is None else torch.as_tensor(labels).as_subclass(Tensor)


def _find_single_candidate(keys: Iterable[str]) -> str | None:
    """Return the only key that does not name sample ids or weights, or None if there is not exactly one."""
    remaining_keys = [key for key in keys if not key.lower().endswith(_NON_LABEL_SUFFIXES)]
    return remaining_keys[0] if len(remaining_keys) == 1 else None
