"""Classifying a raw item as an image, a text, a table's row or an array."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.datasets import get_sample_fields
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.sample_template import is_number_list
from lightning_noisegrad.data.tokenizers import is_tokenizer

_MAX_IMAGE_CHANNELS = 4


def get_item_kind(item: Any) -> str:
    """Return "image", "text", "array", or "row" for a mapping of only scalars and texts."""
    fields = get_sample_fields(item).values()
    has_array = is_number_list(item) or any(map(is_array, fields))
    if any(isinstance(value, Image.Image) for value in fields):
        return "image"
    if has_array:
        return "array"
    if isinstance(item, Mapping):
        return "row"
    first_field = next(iter(fields), None)
    if isinstance(first_field, Path):
        return "image"
    return "text" if isinstance(first_field, str) else "array"


def assign_transform(transform: Transform | None, item_kinds: Collection[str]) -> dict[str, Transform]:
    """Return `transform` by the kinds of item that it applies to, among sets that have `item_kinds`.

    Beside sets of raw items, sets of arrays are already samples.
    """
    if transform is None:
        return {}
    if is_tokenizer(transform):
        return {"text": transform}
    raw_kinds = [kind for kind in item_kinds if kind != "array"]
    return dict.fromkeys(raw_kinds or item_kinds or ("image", "text"), transform)


def is_array(value: Any) -> bool:
    """Return whether `value` is a list of numbers, or an array or a tensor with a dimension."""
    return is_number_list(value) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def has_image_layout(array: Tensor | np.ndarray) -> bool:
    """Return whether `array` is an (H, W[, C]) array or a ([C, ]H, W) tensor."""
    channel_dim = 0 if isinstance(array, Tensor) else -1
    return array.ndim == 2 or (array.ndim == 3 and array.shape[channel_dim] <= _MAX_IMAGE_CHANNELS)


def find_main_key(fields: Mapping[Any, Any]) -> Any:
    """Return the key of the image in `fields`, or else of the largest array that is no label."""

    def compute_priority(key: Any) -> tuple[bool, bool, int]:
        value = fields[key]
        size = int(np.prod(np.shape(value))) if is_array(value) else 0
        return key not in LABEL_NAMES, isinstance(value, Image.Image), size

    return max(fields, key=compute_priority)
