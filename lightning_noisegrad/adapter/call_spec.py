"""A template of a module call that `validation_step` made, which can be replayed on other batches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_noisegrad.adapter.argument_serialization import deserialize_arguments, serialize_arguments
from lightning_noisegrad.adapter.label_inference import find_label_key
from lightning_noisegrad.adapter.tensor_slot import TensorSlot
from lightning_noisegrad.data.inputs import select_attributes
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.tensor_tree import (
    find_packed_attributes,
    get_named_tensors,
    has_structure_attribute,
    map_tensors,
)
from lightning_noisegrad.errors import require
from lightning_noisegrad.torch_internals import tree_leaves, tree_map

_SERIALIZABLE_TYPES = (Tensor, bool, int, float, str, type(None))


@dataclass(frozen=True)
class CallSpec:
    """A recorded call. Its methods `unpack` and `forward` implement the options of the same names."""

    arguments: Any  # (args, kwargs), with a `TensorSlot` in place of each input tensor
    source_keys: dict[str, str]  # maps each slot's key to the path of its tensor in the batch
    label_key: str | None = None
    module_names: tuple[str, ...] = ("",)  # called in sequence, each on the previous result; "" is the root
    output_key: str = ""  # the path of the logits in the last result, or "" to return the whole result

    def unpack(self, batch: Any) -> tuple[Any, Any]:
        """Return `(inputs, labels)`. Several inputs are a tuple if any is positional, and else a dict."""
        tensors = get_named_tensors(batch)
        inputs = {key: tensors[source_key] for key, source_key in self.source_keys.items()}
        labels = None if self.label_key is None else tensors[self.label_key]
        if len(inputs) == 1:
            return next(iter(inputs.values())), labels
        if any(key[0].isdigit() for key in inputs):
            return tuple(inputs.values()), labels
        return inputs, labels

    def forward(self, module: nn.Module, inputs: Any) -> Any:
        """Replay the call on `module`, with `inputs` from `unpack` or a packed batch."""
        inputs = select_attributes(inputs, self.source_keys)
        if not isinstance(inputs, dict):
            input_tensors = [inputs] if isinstance(inputs, Tensor) else inputs
            require(
                len(input_tensors) == len(self.source_keys),
                f"The model takes {len(self.source_keys)} input tensors, {list(self.source_keys)}, but got "
                f"{len(input_tensors)}. Pass a validation batch, or a dict with these keys.",
            )
            inputs = dict(zip(self.source_keys, input_tensors, strict=True))
        args, kwargs = map_tensors(
            lambda slot: slot.convert_tensor(inputs[slot.key]), self.arguments, TensorSlot
        )
        result = module.get_submodule(self.module_names[0])(*args, **kwargs)
        for name in self.module_names[1:]:
            result = module.get_submodule(name)(result)
        return get_named_tensors(result)[self.output_key] if self.output_key else result

    @property
    def is_default_call(self) -> bool:
        """Whether `forward` is equivalent to the default `forward=`."""
        if self.module_names != ("",) or self.output_key:
            return False
        if has_structure_attribute(self.source_keys.values()):
            return False
        args, kwargs = self.arguments
        # The default passes a single input positionally, and never mixes positional and keyword arguments.
        if len(kwargs) == 1 or (args and kwargs):
            return False
        return all(
            isinstance(argument, TensorSlot) and argument == TensorSlot(argument.key)
            for argument in (*args, *kwargs.values())
        )

    def to_state(self) -> dict[str, Any] | None:
        """Return what `forward` needs as plain values, or None if an argument cannot be serialized."""
        arguments, slot_fields = serialize_arguments(self.arguments)
        if not all(type(leaf) in _SERIALIZABLE_TYPES for leaf in tree_leaves(arguments)):
            return None
        return {
            "arguments": arguments,
            "slots": slot_fields,
            "sources": self.source_keys,
            "path": self.module_names,
            "output": self.output_key,
        }

    @classmethod
    def from_state(
        cls,
        arguments: Any,
        slots: dict[str, Any],
        sources: dict[str, str],
        path: tuple[str, ...] = ("",),
        output: str = "",
    ) -> Self:
        """Rebuild a spec from the result of `to_state`, passed as keyword arguments."""
        return cls(deserialize_arguments(arguments, slots), sources, module_names=path, output_key=output)


def build_call_spec(
    arguments: Any, batch_tensors: dict[str, Tensor], model_output: Tensor | None = None
) -> CallSpec | None:
    """Return the spec of a call with `arguments`, or None unless all its tensors are in `batch_tensors`.

    `arguments` is `(args, kwargs)`. The shape of `model_output` helps to identify the labels.
    """
    argument_tensors = get_named_tensors(arguments)
    uses_accelerator = not all(tensor.is_cpu for tensor in argument_tensors.values())
    slots_by_id: dict[int, TensorSlot] = {}
    source_keys: dict[str, str] = {}
    for key, argument in zip(_shorten_paths(argument_tensors), argument_tensors.values(), strict=True):
        source_key = _find_source_key(key, argument, batch_tensors, source_keys.values())
        if source_key is None:
            return None
        source_keys[key] = source_key
        is_on_host = uses_accelerator and argument.is_cpu
        source = batch_tensors[source_key]
        slots_by_id[id(argument)] = TensorSlot.from_argument(key, source, argument, is_on_host)
    if not slots_by_id:
        return None
    input_keys = [key for key in source_keys.values() if key.rpartition(".")[2] not in LABEL_NAMES]
    label_candidates = {key: tensor for key, tensor in batch_tensors.items() if key not in input_keys}
    label_key = find_label_key(label_candidates, model_output)
    return CallSpec(_insert_slots(arguments, slots_by_id), source_keys, label_key)


def build_attribute_call_spec(arguments: Any, batch: Any) -> CallSpec | None:
    """Return the spec of a call that takes attributes of a packed batch inside `batch`, or None."""
    tensors, counts = find_packed_attributes(batch)
    spec = build_call_spec(arguments, tensors)
    if spec is None:
        return None
    names_by_count = {count: name for name, count in counts.items()}
    source_keys = dict(spec.source_keys)

    def replace_count(leaf: Any) -> Any:
        if type(leaf) is not int or leaf not in names_by_count:
            return leaf
        name = names_by_count[leaf]
        source_keys[name] = name
        return TensorSlot(name)

    arguments = tree_map(replace_count, spec.arguments)
    return CallSpec(arguments, source_keys)


def build_prepared_call_spec(arguments: Any) -> CallSpec | None:
    """Return the spec of a call whose inputs the step computes itself, or None if it has no tensor.

    Its `unpack` takes the call's `(args, kwargs)` instead of a batch. A tensor whose length differs from the
    first one's is kept as a constant.
    """
    argument_tensors = get_named_tensors(arguments)
    if not argument_tensors:
        return None
    batch_size = len(next(iter(argument_tensors.values())))
    input_paths = [path for path, tensor in argument_tensors.items() if len(tensor) == batch_size]
    source_keys = dict(zip(_shorten_paths(input_paths), input_paths, strict=True))
    slots_by_id = {id(argument_tensors[path]): TensorSlot(key) for key, path in source_keys.items()}
    return CallSpec(_insert_slots(arguments, slots_by_id), source_keys)


def has_same_values(tensor: Tensor, reference: Tensor) -> bool:
    """Return whether the two are equal up to dtype, device and a reshape that keeps the batch dimension."""
    if len(tensor) != len(reference) or tensor.numel() != reference.numel():
        return False
    converted = tensor.to(reference).reshape(reference.shape)
    return torch.allclose(converted, reference, rtol=0, atol=0, equal_nan=True)


def _find_source_key(
    slot_key: str, argument: Tensor, batch_tensors: dict[str, Tensor], used_keys: Collection[str]
) -> str | None:
    """Return the key of the batch tensor that equals `argument`, or None.

    Several may be equal, such as two masks of ones. Then prefer a matching name, and next an unused key.
    """

    def compute_sort_key(key: str) -> tuple[bool, bool]:
        has_matching_name = key.endswith(slot_key) and not slot_key.isdigit()
        return not has_matching_name, key in used_keys

    matching_keys = [key for key, tensor in batch_tensors.items() if has_same_values(tensor, argument)]
    return min(matching_keys, key=compute_sort_key, default=None)


def _insert_slots(arguments: Any, slots_by_id: dict[int, TensorSlot]) -> Any:
    return map_tensors(lambda tensor: slots_by_id.get(id(tensor), tensor), arguments)


def _shorten_paths(paths: Collection[str]) -> list[str]:
    """Return the last component of each dotted path, or the full paths if those components are not unique."""
    names = [path.rpartition(".")[2] for path in paths]
    return names if len(set(names)) == len(names) else list(paths)
