"""A model's arguments as one batch that can be indexed and concatenated along the batch dimension."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.graphs import GraphLayout, is_graph
from lightning_noisegrad.data.tensor_tree import get_named_tensors, is_batched_tensor, to_tensor_tree
from lightning_noisegrad.errors import require
from lightning_noisegrad.torch_internals import tree_flatten, tree_map


@dataclass(frozen=True)
class Inputs:
    """A tensor, a tuple of positional arguments or a dict of keyword arguments, with one row per input.

    `tensors` are the leaves that have a batch dimension. Any other leaf is a constant, shared by all rows.
    A batch of graphs has one row for each graph.
    """

    tensors: tuple[Tensor, ...]
    # A `GraphLayout`, or the nested value with the class `Tensor` as a placeholder for each tensor.
    _structure: Any
    # The indices of the tensors that arrived on the CPU while others were on an accelerator.
    _cpu_tensor_indices: tuple[int, ...] = ()

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Wrap a nested value or a batch of graphs. Raise a `SetupError` unless it has one batch size."""
        if is_graph(value):
            layout, padded_tensors = GraphLayout.split_batch(value)
            return cls(tuple(padded_tensors), layout)
        leaves, tree_spec = tree_flatten(to_tensor_tree(value))
        tensors = tuple(leaf.detach() for leaf in leaves if is_batched_tensor(leaf))
        require(
            tensors,
            f"Found no tensor in the inputs (a {type(value).__name__}). Pass a tensor, or a tuple or dict "
            "of tensors; for batches, `unpack=` maps a batch to `(inputs, labels)`.",
        )
        shapes = [tuple(tensor.shape) for tensor in tensors]
        require(
            len({shape[0] for shape in shapes}) == 1,
            f"The input tensors differ in their first dimension: {shapes}. Each needs one row per input: pad "
            "ragged inputs with `unpack=`, and pass tensors that all rows share inside `forward=`.",
        )
        structure = tree_spec.unflatten([Tensor if is_batched_tensor(leaf) else leaf for leaf in leaves])
        cpu_indices = tuple(index for index, tensor in enumerate(tensors) if tensor.is_cpu)
        is_mixed_device = len(cpu_indices) < len(tensors)
        return cls(tensors, structure, cpu_indices if is_mixed_device else ())

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, which have the same structure and row shapes, along the batch dimension."""
        columns = zip(*(part.tensors for part in parts), strict=True)
        return parts[0].replace_tensors([torch.cat(column) for column in columns])

    @property
    def value(self) -> Any:
        """The inputs in the structure that the model takes."""
        if self.graph_layout:
            return self.graph_layout.build_batch(self.tensors)
        return self.tensor_tree

    @property
    def graph_layout(self) -> GraphLayout | None:
        """The layout of `tensors` if the inputs are graphs, otherwise None."""
        return self._structure if isinstance(self._structure, GraphLayout) else None

    @property
    def is_packed(self) -> bool:
        """Whether `value` concatenates the samples along one dimension, as the nodes of graphs are."""
        return self.graph_layout is not None

    @property
    def packed_masks(self) -> list[Tensor]:
        """For each length at which packed samples occur, a mask (batch_size, length), False at padding."""
        return self.graph_layout.get_padding_masks(self.tensors) if self.graph_layout else []

    @property
    def tensor_tree(self) -> Any:
        """The same as `value`, except that graphs remain a tuple of padded tensors."""
        if self._structure is Tensor:
            return self.tensors[0]
        if self.graph_layout:
            return self.tensors
        tensors = iter(self.tensors)
        return tree_map(lambda leaf: next(tensors) if leaf is Tensor else leaf, self._structure)

    @property
    def main_index(self) -> int:
        """The index of the tensor that heatmaps show and corruptions modify: the largest that is no mask."""
        if len(self.tensors) == 1:
            return 0
        if self.graph_layout:
            return self.graph_layout.main_index
        priorities = [
            ("mask" not in name, self.tensors[index].shape[1:].numel(), "input" in name)
            for index, name in enumerate(get_named_tensors(self.value))
        ]
        return priorities.index(max(priorities))

    @property
    def main_tensor(self) -> Tensor:
        """The tensor at `main_index`."""
        return self.tensors[self.main_index]

    @property
    def padding_mask(self) -> Tensor | None:
        """The Hugging Face `attention_mask` as bools (False at padding), if shaped like the main tensor."""
        for name, tensor in get_named_tensors(self.tensor_tree).items():
            if name.endswith("attention_mask"):
                return tensor.bool() if tensor.shape == self.main_tensor.shape else None
        return None

    @property
    def is_text(self) -> bool:
        """Whether the main tensor holds token ids: integers of shape (batch_size, length)."""
        return self.main_tensor.ndim == 2 and not self.main_tensor.is_floating_point()

    @property
    def row_shapes(self) -> tuple[torch.Size, ...]:
        """The shape of each tensor without its batch dimension."""
        return tuple(tensor.shape[1:] for tensor in self.tensors)

    @property
    def values_per_row(self) -> int:
        """The number of elements in one row, over all tensors."""
        return sum(tensor.shape[1:].numel() for tensor in self.tensors)

    @property
    def row_bytes(self) -> int:
        """The size in bytes of one row, over all tensors."""
        return sum(tensor[:1].nbytes for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map_tensors(lambda tensor: tensor[rows])

    def remove_padding_rows(self, outputs: Tensor) -> Tensor:
        """Return the model's `outputs` for `value` without the rows that belong to no input."""
        return self.graph_layout.remove_padding_rows(outputs, len(self)) if self.graph_layout else outputs

    def to(self, device: torch.device, float_dtype: torch.dtype) -> Self:
        """Return the inputs on `device`, with the floating-point tensors cast to `float_dtype`.

        Tensors that arrived on the CPU while others did not stay there, as packed sequences' lengths must.
        """
        tensors = []
        for index, tensor in enumerate(self.tensors):
            target_device = "cpu" if index in self._cpu_tensor_indices else device
            target_dtype = float_dtype if tensor.is_floating_point() else tensor.dtype
            tensors.append(tensor.to(target_device, target_dtype))
        return self.replace_tensors(tensors)

    def replace_tensors(self, tensors: Sequence[Tensor]) -> Self:
        """Return inputs with the same structure and constants, and with `tensors` as their leaves."""
        return type(self)(tuple(tensors), self._structure, self._cpu_tensor_indices)

    def replace_main_tensor(self, tensor: Tensor) -> Self:
        """Return these inputs with `tensor` as the main tensor."""
        tensors = list(self.tensors)
        tensors[self.main_index] = tensor
        return self.replace_tensors(tensors)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return these inputs with `function` applied to each tensor."""
        return self.replace_tensors([function(tensor) for tensor in self.tensors])

    def tile(self, repeat_count: int) -> Self:
        """Return `repeat_count` consecutive copies of the whole batch, as `Tensor.tile` does."""
        return self if repeat_count == 1 else self.cat([self] * repeat_count)


def to_call_arguments(value: Any, model: nn.Module) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the `(args, kwargs)` that pass `value`, an `Inputs.value`, to `model`.

    A tuple or a list is positional arguments, and a dict is keyword arguments if `model.forward` accepts
    them. A batch of graphs is the attributes that `model.forward` names, if it names more than one.
    Anything else is a single argument.
    """
    if is_graph(value):
        attributes = {
            name: getattr(value, name, None) for name in inspect.signature(model.forward).parameters
        }
        kwargs = {name: item for name, item in attributes.items() if isinstance(item, Tensor | int)}
        if len(kwargs) > 1:
            return (), kwargs
    elif isinstance(value, tuple | list):
        return value, {}
    elif isinstance(value, dict) and _accepts_keywords(model, value):
        return (), value
    return (value,), {}


def select_attributes(value: Any, attribute_names: Mapping[str, str]) -> Any:
    """Return `{key: attribute}` for `attribute_names` if `value` is packed, and otherwise `value` itself."""
    if not is_graph(value):
        return value
    return {key: getattr(value, name) for key, name in attribute_names.items()}


def _accepts_keywords(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**kwargs)
    except TypeError:
        return False
    return True
