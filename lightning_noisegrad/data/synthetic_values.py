"""Describing a sample or a batch in plain values, and building a synthetic one from the description.

A description has the structure, shapes, dtypes and value ranges, and none of the user's data.
"""

from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_noisegrad.data.attributes import get_attributes
from lightning_noisegrad.data.sample_template import is_number_list
from lightning_noisegrad.data.tensor_tree import is_record

Description = dict[str, Any]

_SYNTHETIC_TEXT = "text"
# A greater integer may be an identifier. A smaller one is valid wherever an index or a length is.
_MAX_SCALAR = 2**10
_MAX_RANGE_LIMIT = 2**16


def describe_value(value: Any) -> Description:
    """Return the description of `value`. An object of an unknown type is described as None."""
    if isinstance(value, Tensor):
        return {"kind": "tensor", **_describe_tensor(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"kind": "array", **_describe_tensor(torch.from_numpy(np.array(value)))}
    if is_number_list(value):
        return {"kind": "numbers", **_describe_tensor(torch.tensor(value))}
    if isinstance(value, Mapping) or is_record(value):
        fields = value if isinstance(value, Mapping) else get_attributes(value)
        keys = [key if type(key) is int else str(key) for key in fields]
        return {"kind": "dict", "keys": keys, "items": [describe_value(item) for item in fields.values()]}
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {
            "kind": kind,
            "keys": getattr(value, "_fields", None),
            "items": list(map(describe_value, value)),
        }
    if isinstance(value, Image.Image):
        return {"kind": "image", "mode": value.mode, "size": value.size}
    if isinstance(value, str | Path):
        return {"kind": "constant", "value": _SYNTHETIC_TEXT}
    if type(value) is float:
        return {"kind": "constant", "value": 1.0}
    if type(value) is int:
        return {"kind": "constant", "value": _coarsen_integer(value)}
    return {"kind": "constant", "value": value if type(value) is bool else None}


def build_value(description: Description) -> Any:
    """Return a value that matches `description`. It is the same in every release and on every machine."""
    match description["kind"]:
        case "tensor":
            return _build_tensor(description)
        case "array":
            return _build_tensor(description).numpy()
        case "numbers":
            return _build_tensor(description).tolist()
        case "image":
            return Image.new(description["mode"], description["size"])
        case "constant":
            return description["value"]
    items = [build_value(item) for item in description["items"]]
    if description["kind"] == "dict":
        return dict(zip(description["keys"], items, strict=True))
    if description["keys"]:
        return namedtuple("Batch", description["keys"])(*items)
    return items if description["kind"] == "list" else tuple(items)


def draw_uniform_noise(*shape: int) -> np.ndarray:
    """Return fixed pseudorandom values in [0, 1). NumPy never changes the stream of `RandomState`."""
    return np.asarray(np.random.RandomState(0).random_sample(shape))


def _describe_tensor(tensor: Tensor) -> Description:
    values = tensor.detach().to_dense().cpu().double().nan_to_num(0, 0, 0)
    low, high = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
    if tensor.is_floating_point():
        low, high = float(f"{low:.2g}"), float(f"{high:.2g}")
    elif values.numel() and (values.ndim < 2 or high <= 1):
        # A label, a length or a mask has few valid values.
        low = high = float(_coarsen_integer(int(values.flatten()[0])))
    elif values.numel() and tensor.dtype != torch.uint8:
        high = float(values.amax(0).min())  # Each column may index an embedding table of another size.
        low, high = min(low, _MAX_SCALAR), min(high, _MAX_RANGE_LIMIT)
    return {"shape": list(tensor.shape), "dtype": tensor.dtype, "low": low, "high": high}


def _coarsen_integer(value: int) -> int:
    """Round `value` down to a power of two, up to `_MAX_SCALAR`. Return 0 if it is not positive."""
    return min(1 << (value.bit_length() - 1), _MAX_SCALAR) if value > 0 else 0


def _build_tensor(description: Description) -> Tensor:
    noise = torch.from_numpy(draw_uniform_noise(*description["shape"]))
    values = description["low"] + noise * (description["high"] - description["low"])
    if description["dtype"].is_floating_point:
        return values.bfloat16().to(description["dtype"])  # Half precision then receives the same values.
    return values.round().to(description["dtype"])
