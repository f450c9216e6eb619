"""Candidate `unpack` functions, which split a batch of a conventional layout into inputs and labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_noisegrad.adapter.label_inference import (
    SEGMENTATION_LABEL_NAMES,
    find_key_by_name,
    find_label_key,
)
from lightning_noisegrad.data.tensor_tree import (
    get_batch_fields,
    get_label_attribute,
    get_named_tensors,
    to_tensor_tree,
)
from lightning_noisegrad.torch_internals import tree_map

Unpack = Callable[[Any], tuple[Any, Any]]  # maps a batch to (inputs, labels)


def list_unpack_candidates(batch: Any, model: nn.Module) -> list[Unpack]:
    """Return the conventional `unpack` functions for the layout of `batch`, the most likely first."""
    batch = to_tensor_tree(batch)
    if isinstance(batch, Mapping):
        return _list_mapping_candidates(batch, model)
    if isinstance(batch, tuple | list):
        return _list_sequence_candidates(batch)
    return [_unpack_single_object]


def get_batch_tensors(batch: Any) -> dict[str, Tensor]:
    """Return the tensors of `batch` by dotted path. Those of a packed batch are its attributes."""
    return get_named_tensors(get_batch_fields(batch))


def _list_sequence_candidates(batch: Sequence[Any]) -> list[Unpack]:
    """Return the functions for `(input, label, ...)`, `(*inputs, label)` and `(*inputs,)`."""
    indices = tuple(range(len(batch)))
    label_second = partial(_select_items, 0, 1 if len(batch) > 1 else None)
    label_last = partial(_select_items, indices[:-1], -1)
    unlabelled = partial(_select_items, indices, None)
    if len(batch) > 2:
        label_candidates = {key: tensor for key, tensor in get_named_tensors(batch).items() if key != "0"}
        if find_label_key(label_candidates) != "1":
            return [label_last, label_second, unlabelled]
    return [label_second, label_last, unlabelled]


def _list_mapping_candidates(batch: Mapping[str, Any], model: nn.Module) -> list[Unpack]:
    """Return functions that pass the batch's tensors as keywords, as one tensor, or as one dict."""
    tensors = {key: tensor for key, tensor in get_named_tensors(batch).items() if key in batch}
    label_key = find_label_key(tensors)
    if label_key is None and any(tensor.ndim > 3 for tensor in tensors.values()):
        unused_keys = tensors.keys() - inspect.signature(model.forward).parameters.keys()
        label_key = find_key_by_name(unused_keys, SEGMENTATION_LABEL_NAMES)
    input_keys = [key for key in tensors if key != label_key]
    all_keywords = {key: key for key in input_keys}
    accepted_keywords = {key: key for key in input_keys if key in inspect.signature(model.forward).parameters}
    key_trees: list[Any] = [all_keywords, accepted_keywords]
    multidimensional_keys = [key for key in input_keys if tensors[key].ndim > 1]
    if len(multidimensional_keys) == 1:
        key_trees.append(multidimensional_keys[0])
    single_dict_argument = ({key: key for key in tensors},)
    key_trees.append(single_dict_argument)
    return [partial(_select_items, key_tree, label_key) for key_tree in key_trees]


def _select_items(input_keys: Any, label_key: str | int | None, batch: Any) -> tuple[Any, Any]:
    """Unpack `batch`. `input_keys` is a tree of its keys or indices, in the structure of the model input."""
    batch = to_tensor_tree(batch)
    labels = None if label_key is None else batch[label_key]
    inputs = tree_map(lambda key: batch[key], input_keys)
    return inputs, labels if _is_numeric(labels) else None


def _unpack_single_object(batch: Any) -> tuple[Any, Any]:
    """Return `batch` itself as the input, and the labels that it holds, if any."""
    return batch, get_label_attribute(batch)


def _is_numeric(labels: Any) -> bool:
    first_label = labels[0] if isinstance(labels, tuple | list) else labels
    return isinstance(first_label, Tensor | int | float)
