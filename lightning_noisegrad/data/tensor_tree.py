"""Traversing the tensors in nested values: tuples, lists, mappings, dataclasses and similar records.

A packed batch, which is a batch of graphs, concatenates its samples inside its attributes. Its tensors do not
have one row for each input, so it is a leaf, and only the functions that take a `batch` read it.
"""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_noisegrad.data.attributes import get_attributes
from lightning_noisegrad.data.graphs import (
    GRAPH_COUNT_ATTRIBUTE,
    STRUCTURE_ATTRIBUTES,
    count_graphs,
    get_graph_attributes,
    get_graph_labels,
    is_graph,
)
from lightning_noisegrad.torch_internals import tree_flatten_with_path, tree_leaves, tree_map


def to_tensor_tree(value: Any) -> Any:
    """Return `value` with every mapping or record as a dict, and every numeric array as a base `Tensor`."""
    return tree_map(_convert_leaf, value, is_leaf=is_record)


def _convert_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):  # a subclass's metadata would not survive slicing and concatenation
        return leaf if type(leaf) is Tensor else leaf.as_subclass(Tensor)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.from_numpy(leaf.copy())
    if isinstance(leaf, Mapping):
        return to_tensor_tree(dict(leaf))
    if is_record(leaf):
        return to_tensor_tree(get_attributes(leaf))
    return leaf


def is_record(value: Any) -> bool:
    """Return whether `value` holds batch tensors in its attributes.

    That is an object that Lightning's batch transfer recurses into, or one that has its own `to` method.
    """
    is_holder = is_dataclass(value) or isinstance(value, UserDict | SimpleNamespace) or hasattr(value, "to")
    return is_holder and not (isinstance(value, type | Tensor | nn.Module) or is_graph(value))


def map_tensors(function: Callable[[Any], Any], value: Any, leaf_type: Any = Tensor) -> Any:
    """Return a copy of `value` with `function` applied to each `leaf_type`. Containers keep their types."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, leaf_type):
            return function(leaf)
        if isinstance(leaf, dict | list):  # pytree treats their subclasses as leaves
            container = copy(leaf)
            items = leaf.items() if isinstance(leaf, dict) else enumerate(leaf)
            for key, item in items:
                container[key] = map_tensors(function, item, leaf_type)
            return container
        if is_record(leaf):
            record = copy(leaf)
            for name, item in get_attributes(leaf).items():
                object.__setattr__(record, name, map_tensors(function, item, leaf_type))
            return record
        return leaf

    return tree_map(map_leaf, value, is_leaf=is_record)


def clone_tensors(value: Any) -> Any:
    """Return a copy of `value` in which every tensor is detached and cloned."""
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def get_named_tensors(value: Any) -> dict[str, Tensor]:
    """Return the non-scalar tensors in `value`, keyed by paths such as `0` or `text.input_ids`."""
    leaves, _ = tree_flatten_with_path(to_tensor_tree(value))
    return {
        ".".join(str(key).strip("[].'") for key in path): leaf
        for path, leaf in leaves
        if is_batched_tensor(leaf)
    }


def infer_batch_size(batch: Any) -> int:
    """Return the number of graphs in `batch`, or else the largest leading dimension, or else 1."""
    graph_counts = [count_graphs(leaf) for leaf in tree_leaves(batch) if is_graph(leaf)]
    if graph_counts:
        return max(graph_counts)
    return max(map(len, get_named_tensors(batch).values()), default=1)


def get_batch_fields(batch: Any) -> Any:
    """Return the attributes of a packed `batch` as a dict, and any other `batch` unchanged."""
    return get_graph_attributes(batch) if is_graph(batch) else batch


def get_label_attribute(batch: Any) -> Any:
    """Return the labels that a packed `batch` holds beside its inputs, and None for any other `batch`."""
    return get_graph_labels(batch) if is_graph(batch) else None


def find_packed_attributes(batch: Any) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Return the tensors and the counts, by attribute name, of the first packed batch inside `batch`.

    Both are empty if there is none. A count is an integer that changes with the batch size.
    """
    graphs = next(filter(is_graph, tree_leaves(batch)), None)
    if graphs is None:
        return {}, {}
    return get_named_tensors(get_graph_attributes(graphs)), {GRAPH_COUNT_ATTRIBUTE: count_graphs(graphs)}


def has_structure_attribute(names: Iterable[str]) -> bool:
    """Return whether `names` includes an attribute that only a packed batch has."""
    return not STRUCTURE_ATTRIBUTES.isdisjoint(names)


def is_batched_tensor(leaf: Any) -> bool:
    """Return whether `leaf` is a tensor with at least one dimension."""
    return isinstance(leaf, Tensor) and leaf.ndim > 0
