"""Checking the shapes of a batch against the result of `describe_expected_inputs`, without reading values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_noisegrad.data.tensor_tree import get_named_tensors
from lightning_noisegrad.errors import SetupError

_FIRST_ARGUMENT_NAMES = ("", "0")  # of a single tensor, and of the first tensor in a tuple


def check_batch_dimension(expected_inputs: Mapping[str, Any] | None, inputs: Any) -> None:
    """Raise a `SetupError` if a tensor in `inputs` has one dimension fewer than it had in the reference.

    Args:
        expected_inputs: The result of `describe_expected_inputs`. If it is None, nothing is checked.
        inputs: The model's arguments: a tensor, a tuple or a mapping. Call this before `Inputs.from_value`,
            which would take the first dimension of an unbatched input for the batch size.
    """
    if not expected_inputs:
        return
    tensors = get_named_tensors(inputs)
    max_ndim = max((tensor.ndim for tensor in tensors.values()), default=0)
    for name, tensor in tensors.items():
        if name not in expected_inputs["tensors"] and tensor.ndim < max_ndim:
            continue  # It may be an optional argument that the reference lacked.
        row_shapes = [expected_inputs["tensors"][key][0] for key in match_tensor_names(expected_inputs, name)]
        if any(len(shape) + 1 == tensor.ndim for shape in row_shapes):
            continue
        for shape in row_shapes:
            if len(shape) == tensor.ndim:
                raise SetupError(_describe_missing_batch_dimension(name, tensor, shape))


def match_tensor_names(expected_inputs: Mapping[str, Any], name: str) -> list[str]:
    """Return the names of the reference's tensors that the tensor `name` may correspond to.

    These are all names if none matches, as when the reference had keyword arguments and `name` is an index.
    """
    aliases = _FIRST_ARGUMENT_NAMES if name in _FIRST_ARGUMENT_NAMES else (name,)
    expected_names = list(expected_inputs["tensors"])
    return [alias for alias in aliases if alias in expected_names] or expected_names


def describe_size_mismatch(expected_inputs: Mapping[str, Any] | None, inputs: Any) -> str:
    """Return a warning if the reference had images of one size and `inputs` have another, and else ""."""
    if not expected_inputs or expected_inputs["size"] is None:
        return ""
    expected_shape = list(expected_inputs["size"])
    row_shapes = [tensor.shape[1:] for tensor in get_named_tensors(inputs).values()]
    if not row_shapes or expected_shape in map(list, row_shapes):
        return ""
    actual_shape = list(max(row_shapes, key=lambda shape: shape.numel()))
    return (
        f"The detector was fitted on inputs of shape {expected_shape}, and these have {actual_shape}. Resize "
        "them, or most will be flagged."
    )


def get_row_shapes(inputs: Any) -> list[tuple[Any, int, tuple[int, ...]]] | None:
    """Return all that the checks depend on: the key, the rank and the row shape of each tensor in `inputs`.

    The result is None unless `inputs` is a tensor, or a tuple, list or dict that holds only tensors.
    """
    if isinstance(inputs, dict):
        items = list(inputs.items())
    else:
        items = list(enumerate(inputs)) if type(inputs) in (tuple, list) else [("", inputs)]
    if not all(isinstance(value, Tensor) for _, value in items):
        return None
    return [(key, tensor.ndim, tensor.shape[1:]) for key, tensor in items]


def _describe_missing_batch_dimension(name: str, tensor: Tensor, row_shape: list[int]) -> str:
    subject = f"The input tensor {name!r}" if name else "The input tensor"
    batch_shape = ", ".join(["batch_size", *map(str, row_shape)])
    return (
        f"{subject} has shape {list(tensor.shape)}, but the detector was fitted on batches of shape "
        f"[{batch_shape}]. For a single input, add the batch dimension to each tensor with `unsqueeze(0)`."
    )
