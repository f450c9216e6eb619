"""Extracting a dataset's transforms, so that new inputs can be preprocessed in the same way."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.datasets import get_first_sample, unwrap_dataset
from lightning_noisegrad.data.image_conversion import are_images_close
from lightning_noisegrad.torch_internals import override_attribute, tree_leaves

Transform = Callable[..., Any]


class TransformRecord(NamedTuple):
    """What a dataset's transforms did while it loaded one sample.

    Attributes:
        transforms: The transforms, innermost dataset first.
        raw_value: The value that the dataset passed to the first transform.
        keyword: The keyword under which it was passed, as Albumentations' `image`, or None.
        is_complete: Whether the sample contains the last transform's result unchanged. The transforms are
            otherwise only a part of the preprocessing.
    """

    transforms: tuple[Transform, ...]
    raw_value: Any
    keyword: str | None
    is_complete: bool


class _TransformCall(NamedTuple):
    argument: Any
    keyword: str | None
    result: Any


def record_transforms(dataset: Any, index: int = 0) -> TransformRecord | None:
    """Record the transform calls while `dataset` loads sample `index`. Return None if there are none."""
    datasets = reversed(unwrap_dataset(dataset))
    locations = [(inner, name) for inner in datasets if (name := _find_transform_attribute(inner))]
    if not locations:
        return None
    transforms = tuple(getattr(owner, name) for owner, name in locations)
    calls: list[_TransformCall] = []

    def record_call(transform: Transform, *args: Any, **kwargs: Any) -> Any:
        keyword, argument = (None, args[0]) if args else next(iter(kwargs.items()))
        argument = deepcopy(argument)  # the transform may modify it in place
        result = transform(*args, **kwargs)
        calls.append(_TransformCall(argument, keyword, deepcopy(result)))
        return result

    with ExitStack() as stack:
        for (owner, name), transform in zip(locations, transforms, strict=True):
            stack.enter_context(override_attribute(owner, name, partial(record_call, transform)))
        sample = get_first_sample(dataset, index)
    if not calls:
        return None
    outputs = list_arrays(_to_sample(calls[-1].result))
    is_complete = bool(outputs) and any(are_images_close(outputs[0], leaf) for leaf in list_arrays(sample))
    return TransformRecord(transforms, calls[0].argument, calls[0].keyword, is_complete)


def apply_transforms(transforms: Sequence[Transform], value: Any, keyword: str | None) -> Any:
    """Apply `transforms` in order. The first takes `value` under `keyword`, and may return it under it."""
    first_transform, *other_transforms = transforms
    value = first_transform(value) if keyword is None else first_transform(**{keyword: value})
    if isinstance(value, Mapping) and keyword in value:
        value = value[keyword]
    for transform in other_transforms:
        value = transform(value)
    return _to_sample(value)


def list_arrays(sample: Any) -> list[Any]:
    """Return the tensors and the numeric arrays in `sample`."""
    leaves = tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) or _is_numeric_array(leaf)]


def find_largest_array(sample: Any) -> Any:
    """Return the tensor or array of `sample` with the most elements, or None if it has none."""
    if isinstance(sample, Tensor):
        return sample
    return max(list_arrays(sample), key=lambda array: math.prod(array.shape), default=None)


def _to_sample(output: Any) -> Any:
    """Convert a transform's arrays to tensors, and a Hugging Face `BatchFeature` of one image to a dict."""
    if hasattr(output, "convert_to_tensors"):
        output = {key: values[0] for key, values in output.items()}
    if isinstance(output, Mapping):
        return {key: _to_sample(value) for key, value in output.items()}
    return torch.from_numpy(output.copy()) if _is_numeric_array(output) else output


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _find_transform_attribute(dataset: Any) -> str | None:
    attributes = getattr(dataset, "__dict__", {})
    return next((name for name in ("transform", "transforms") if callable(attributes.get(name))), None)
