"""Copying, casting, transferring and comparing single tensors."""

import torch
from torch import Tensor

_MIN_SCALE = 0.01  # keeps the tolerance of `is_close` positive when the reference is all zeros


def clone_as_base_tensor(tensor: Tensor) -> Tensor:
    """Return a detached copy of `tensor` whose type is `Tensor`, not a subclass."""
    return tensor.detach().as_subclass(Tensor).clone()


def cast_float64_to_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` as float32 if it is float64, and otherwise unchanged."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, without blocking the host where that is safe.

    CUDA has read the source when the call returns. MPS reads it later, when it may have been freed.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_close(values: Tensor, reference: Tensor, tolerance: float) -> bool:
    """Return whether the shapes match and all differences are within `tolerance` times max |reference|.

    NaN and infinite values count as 0.
    """
    actual = values.detach().to(reference.device).float().nan_to_num(0, 0, 0)
    expected = reference.detach().float().nan_to_num(0, 0, 0)
    if actual.shape != expected.shape:
        return False
    scale = float(expected.abs().max()) + _MIN_SCALE
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale)
