"""The floating-point precision of evaluation passes: autocast, TF32 and the resulting error bounds."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from lightning_noisegrad.model.backend_flags import RefCountedContext
from lightning_noisegrad.model.function_modes import InterceptMode
from lightning_noisegrad.model.introspection import find_script_modules
from lightning_noisegrad.torch_internals import override_attribute

MIN_MIXED_PRECISION_SIGMA = 0.02  # the relative rounding error of bfloat16 is about a tenth of this

# Relative errors of a network's output, by the format of its matrix products.
_BFLOAT16_TOLERANCE = 4e-2
_TF32_TOLERANCE = 5e-3
_FLOAT32_TOLERANCE = 1e-4
_TOLERANCE_PER_SUMMAND = torch.finfo(torch.float32).eps / 32

_MATMUL_OP_PATTERN = re.compile("conv|linear|mm|matmul|einsum|dot|attention|lstm|gru|rnn|^grad$")
_BACKENDS: Any = torch.backends  # its `fp32_precision` attributes have no type annotations


@dataclass(frozen=True)
class Precision:
    """The formats that matrix products may use.

    Attributes:
        is_mixed: Whether they run under bfloat16 autocast.
        allows_tf32: Whether PyTorch's TF32 flags apply. If False, float32 products follow IEEE 754.
    """

    is_mixed: bool
    allows_tf32: bool

    @classmethod
    def from_trainer_precision(cls, name: str, device: torch.device) -> Self:
        """Return the precision that matches the `Trainer.precision` called `name` on `device`.

        bfloat16 replaces float16, whose small gradients would underflow without a gradient scaler.
        """
        return cls(is_mixed="16" in name and supports_bfloat16(device), allows_tf32=True)

    def compute_tolerance(self, device: torch.device, summand_count: int) -> float:
        """Return the relative rounding error of a network whose sums have up to `summand_count` terms."""
        if self.is_mixed:
            matmul_tolerance = _BFLOAT16_TOLERANCE
        elif self.allows_tf32 and device.type != "cpu":
            matmul_tolerance = _TF32_TOLERANCE
        else:
            matmul_tolerance = _FLOAT32_TOLERANCE
        return min(_BFLOAT16_TOLERANCE, matmul_tolerance + summand_count * _TOLERANCE_PER_SUMMAND)


FULL_PRECISION = Precision(is_mixed=False, allows_tf32=False)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether to use bfloat16 on `device`. MPS is excluded, because only recent Macs support it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not torch.empty(0, device=device).is_mps


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which autocast is off for `device`."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def disable_tf32(model: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which the float32 matrix products of `model` follow IEEE 754.

    TF32 and bfloat16 products change a log Fisher form by more than 1e-3, and a detector's features too.
    """
    if device.type == "cpu" and _BACKENDS.mkldnn.matmul.fp32_precision in ("none", "ieee"):
        return nullcontext()
    if find_script_modules(model):  # a function mode does not see the operations inside TorchScript
        return _force_ieee_float32
    return InterceptMode(_call_with_ieee_matmul)


def _call_with_ieee_matmul(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Override the flags only during each product: meanwhile the model could not read `allow_tf32`."""
    if not _MATMUL_OP_PATTERN.search(func.__name__):
        return func(*args, **kwargs)
    with _force_ieee_float32:
        return func(*args, **kwargs)


@RefCountedContext
@contextmanager
def _force_ieee_float32() -> Iterator[None]:
    """Set every `fp32_precision` flag to "ieee".

    A flag stops inheriting from its parent once it is written, so parents are set first.
    """
    cudnn = _BACKENDS.cudnn
    backends = (_BACKENDS, cudnn, cudnn.conv, cudnn.rnn, _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul)
    with ExitStack() as stack:
        for backend in backends:
            if backend.fp32_precision != "ieee":
                stack.enter_context(override_attribute(backend, "fp32_precision", "ieee"))
        yield
