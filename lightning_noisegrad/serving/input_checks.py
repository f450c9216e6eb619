"""Describing the inputs that a detector was fitted on, and checking later inputs against that description."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.tensor_tree import get_named_tensors
from lightning_noisegrad.serving.shape_checks import describe_size_mismatch

PREPROCESSING_NOTE = (
    "The detector takes inputs as your transfer hooks or your step prepared them in training."
)
STATISTICS_ROW_COUNT = 64  # the number of inputs from which the range comes


def describe_expected_inputs(sample: Sample) -> dict[str, Any] | None:
    """Return the description of `sample` that a detector file stores, or None for packed inputs.

    Its keys are:
        tensors: The shape and dtype of each tensor of the largest input, without the batch dimension.
        varying_dims: The dimensions of each tensor, counted with the batch dimension, whose size varies.
        size: The shape of the main tensor if it is an image of a fixed size, and else None.
        range: The minimum and maximum of the main tensor.
    """
    largest_inputs = max((inputs for _, inputs in sample.groups), key=lambda inputs: inputs.values_per_row)
    if largest_inputs.is_packed:
        return None
    channel_minima, channel_maxima = sample[:STATISTICS_ROW_COUNT].compute_channel_range()
    shape = list(largest_inputs.main_tensor.shape[1:])
    is_fixed_size_image = len(sample.groups) == 1 and len(shape) > 2
    tensors = get_named_tensors(largest_inputs.tensor_tree)
    return {
        "tensors": {key: (list(tensor.shape[1:]), tensor.dtype) for key, tensor in tensors.items()},
        "varying_dims": dict(zip(tensors, _find_varying_dims(sample), strict=True)),
        "size": shape if is_fixed_size_image else None,
        "range": [float(channel_minima.min()), float(channel_maxima.max())],
    }


def describe_input_mismatch(expected: Mapping[str, Any], inputs: Inputs) -> str:
    """Return a warning, or "" if `inputs` have the size in `expected`.

    Up to format 4, `expected` has the standard deviation and the mean of the inputs before the transfer hooks
    as "raw", and after them as "level". The warning then also covers inputs that resemble the former.
    """
    size_mismatch = describe_size_mismatch(expected, inputs.tensor_tree)
    if size_mismatch:
        return size_mismatch
    raw_statistics = expected.get("raw")
    if raw_statistics is None:
        return ""
    if raw_statistics:
        statistics = _compute_std_mean(inputs)
        distance_to_preprocessed = math.dist(statistics, expected["level"])
        distance_to_raw = math.dist(statistics, raw_statistics)
        if distance_to_preprocessed < distance_to_raw / 2:
            return ""
    return f"{PREPROCESSING_NOTE} Prepare these in the same way, if you have not."


def build_example_inputs(expected: Mapping[str, Any]) -> Inputs:
    """Return a batch of one input like those in `expected`."""
    low, high = expected["range"]
    tensors = {
        key: torch.linspace(low, high, math.prod(shape)).view(1, *shape).to(dtype)
        for key, (shape, dtype) in expected["tensors"].items()
    }
    if "" in tensors:
        return Inputs.from_value(tensors[""])
    return Inputs.from_value(tuple(tensors.values()) if "0" in tensors else tensors)


def _find_varying_dims(sample: Sample) -> list[list[int]]:
    shapes_by_tensor = zip(*(inputs.row_shapes for _, inputs in sample.groups), strict=True)
    return [
        [dim for dim, sizes in enumerate(zip(*shapes, strict=False), 1) if len(set(sizes)) > 1]
        for shapes in shapes_by_tensor
    ]


def _compute_std_mean(inputs: Inputs) -> list[float]:
    values = inputs.main_tensor.float().nan_to_num(0, 0, 0)
    std, mean = torch.std_mean(values, correction=0)
    return [float(std), float(mean)]
