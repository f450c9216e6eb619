"""Locating the padding of token sequences and signals, and padding samples to a few common lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.tensor_tree import get_named_tensors, is_batched_tensor
from lightning_noisegrad.torch_internals import tree_leaves

# The keyword, positional index and encoding of the argument that marks the padding. The encoding is
# "real" (non-zero at real tokens), "padding" (non-zero at padding) or "lengths" (one length per row).
MaskLocation = tuple[str, int, str]

_MAX_PADDING_GROWTH = 2  # pad all rows to one length if the sample grows by at most this factor


def compute_token_mask(inputs: Any, padding_id: int | None) -> Tensor | None:
    """Return a (batch_size, length) mask that is False at padding, or None if the padding is unknown.

    The mask is the `attention_mask` of `inputs`, or else compares the token ids with `padding_id`. This
    function supports `torch.export`.
    """
    if isinstance(inputs, Mapping) and inputs.get("attention_mask") is not None:
        return inputs["attention_mask"] != 0
    if padding_id is None:
        return None
    for leaf in tree_leaves(inputs):
        if is_batched_tensor(leaf) and leaf.ndim == 2 and not leaf.is_floating_point():
            return leaf != padding_id
    return None


def find_mask_location(inputs: Inputs, parameter_names: Sequence[str]) -> MaskLocation | None:
    """Return the argument that marks one end of each row as padding, or None if there is none.

    `parameter_names` are the model's parameters, in the order of its signature.
    """
    if inputs.is_packed or inputs.main_tensor.ndim not in (2, 3):
        return None
    main_tensor = inputs.main_tensor
    candidates = []
    for index, (name, tensor) in enumerate(get_named_tensors(inputs.tensor_tree).items()):
        argument_index = parameter_names.index(name) if name in parameter_names else index
        for encoding in _list_possible_encodings(tensor, main_tensor):
            location = (name, argument_index, encoding)
            if name.endswith("attention_mask") and encoding == "real":
                return location
            mask = _decode_mask(tensor.cpu(), encoding, main_tensor)
            padded_values = main_tensor.cpu()[~mask]
            is_constant_fill = len(padded_values) > 1 and bool((padded_values == padded_values[0]).all())
            transition_counts = (mask[:, 1:] != mask[:, :-1]).sum(1)
            is_padded_at_one_end = mask.any(1).all() and transition_counts.max() <= 1
            # Without a constant fill value, accept only full lengths, or a mask that pads on the right.
            is_conventional = mask.all() if encoding == "lengths" else mask[:, 0].all()
            if index != inputs.main_index and is_padded_at_one_end and (is_constant_fill or is_conventional):
                candidates.append((is_constant_fill, encoding == "real", location))
    return max(candidates)[-1] if candidates else None


def get_padding_mask(inputs: Any, location: MaskLocation) -> Tensor | None:
    """Return the argument at `location` as a mask that is False at padding, or None if `inputs` lacks it.

    `inputs` may hold keyword or positional arguments. This function supports `torch.export`.
    """
    name, argument_index, encoding = location
    keyword_arguments = inputs if isinstance(inputs, Mapping) else {}
    tensors = [leaf for leaf in tree_leaves(inputs) if is_batched_tensor(leaf)]
    if name in keyword_arguments:
        argument = keyword_arguments[name]
    elif "attention_mask" in keyword_arguments:
        argument = keyword_arguments["attention_mask"]
        encoding = "real"
    else:
        argument = tensors[argument_index] if argument_index < len(tensors) else None
    if argument is None:
        return None
    sequences = next(tensor for tensor in tensors if tensor.ndim > 1)
    return _decode_mask(argument, encoding, sequences)


def pad_to_common_lengths(sample: Sample) -> Sample:
    """Return `sample` with fewer groups, by padding its sequences to the longest or to powers of two.

    The side and the fill values are copied from the sample's existing padding. A sample without an
    `attention_mask`, or without any padding, is returned unchanged.
    """
    batches = [inputs for _, inputs in sample.groups]
    masks: list[Any] = [inputs.padding_mask for inputs in batches]
    if len(masks) == 1 or any(mask is None or mask.ndim != 2 for mask in masks):
        return sample
    padded_index = next((index for index, mask in enumerate(masks) if not mask.all()), None)
    if padded_index is None:
        return sample
    is_padding = ~masks[padded_index]
    is_left_padded = bool(is_padding[:, 0].any())
    if is_left_padded and sample.labels is not None and sample.labels.ndim > 1:
        return sample  # padding on the left would misalign per-token labels
    fill_values = [
        tensor[is_padding][0].item() if tensor.shape == is_padding.shape else None
        for tensor in batches[padded_index].tensors
    ]
    max_length = max(mask.shape[1] for mask in masks)
    token_count = sum(mask.numel() for mask in masks)
    uses_one_length = max_length * len(sample) <= _MAX_PADDING_GROWTH * token_count

    def pad_batch(inputs: Inputs, mask: Tensor) -> Inputs:
        length = mask.shape[1]
        next_power_of_two = 1 << (length - 1).bit_length()
        target_length = max_length if uses_one_length else min(max_length, next_power_of_two)
        padding = (target_length - length, 0) if is_left_padded else (0, target_length - length)
        tensors = [
            tensor if fill_value is None else F.pad(tensor, padding, value=fill_value)
            for tensor, fill_value in zip(inputs.tensors, fill_values, strict=True)
        ]
        return inputs.replace_tensors(tensors)

    padded_sample = Sample.from_batches(list(map(pad_batch, batches, masks)))
    return replace(sample, groups=padded_sample[sample.inverse_permutation].groups)


def _list_possible_encodings(tensor: Tensor, main_tensor: Tensor) -> tuple[str, ...]:
    """Return the mask encodings that the shape, dtype and values of `tensor` allow."""
    if tensor.ndim == 1 and not tensor.is_floating_point():
        return ("lengths",)
    is_binary = tensor.shape == main_tensor.shape[:2] and bool(((tensor == 0) | (tensor == 1)).all())
    if not is_binary:
        return ()
    return ("real", "padding") if tensor.dtype == torch.bool else ("real",)


def _decode_mask(argument: Tensor, encoding: str, sequences: Tensor) -> Tensor:
    """Return `argument` as a mask over the first two dimensions of `sequences` that is False at padding."""
    if encoding == "lengths":
        return torch.arange(sequences.shape[1], device=argument.device) < argument[:, None]
    return argument != 0 if encoding == "real" else argument == 0
