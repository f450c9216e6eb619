"""Jacobians of a layer's output with respect to its input, as explicit VJP and JVP functions.

Autograd's double backward of a convolution or a normalization layer also computes weight gradients and
curvature terms. The Fisher form needs neither, and together they cost more than the whole Fisher pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Jacobian:
    """A layer's input Jacobian.

    Attributes:
        vjp: Maps `grad_output` to the gradient of the input.
        add_jvp: Maps `(input_tangent, total)` to `total` plus the output's tangent. It may overwrite `total`.
    """

    vjp: Callable[[Tensor], Tensor]
    add_jvp: Callable[[Tensor, Tensor], Tensor]


IDENTITY_JACOBIAN = Jacobian(
    vjp=lambda grad_output: grad_output,
    add_jvp=lambda tangent, total: total.add_(tangent),
)


def build_scaling_jacobian(factor: Tensor | None) -> Jacobian:
    """Return the Jacobian of `input * factor`, or the identity if `factor` is None."""
    if factor is None:
        return IDENTITY_JACOBIAN
    return Jacobian(
        vjp=lambda grad_output: grad_output * factor,
        add_jvp=lambda tangent, total: total.addcmul_(tangent, factor),
    )


def build_linear_jacobian(weight: Tensor) -> Jacobian:
    """Return the Jacobian of `input @ weight.T`."""

    def add_jvp(tangent: Tensor, total: Tensor) -> Tensor:
        total = total.contiguous()
        total.flatten(0, -2).addmm_(tangent.flatten(0, -2), weight.T)
        return total

    return Jacobian(vjp=lambda grad_output: grad_output.contiguous() @ weight, add_jvp=add_jvp)


def build_layer_norm_jacobian(
    x: Tensor, normalized_shape: Sequence[int], mean: Tensor, inverse_std: Tensor, weight: Tensor | None
) -> Jacobian:
    """Return the Jacobian of a layer norm at `x`, given the statistics from `torch.native_layer_norm`."""

    def compute_input_gradient(grad_output: Tensor, weight: Tensor | None) -> Tensor:
        output_mask = (True, False, False)
        return torch.ops.aten.native_layer_norm_backward.default(
            grad_output, x, normalized_shape, mean, inverse_std, weight, None, output_mask
        )[0]

    def add_jvp(tangent: Tensor, total: Tensor) -> Tensor:
        # Without the weight the Jacobian is symmetric, so the backward kernel also computes the JVP.
        return build_scaling_jacobian(weight).add_jvp(compute_input_gradient(tangent, None), total)

    return Jacobian(vjp=partial(compute_input_gradient, weight=weight), add_jvp=add_jvp)


def call_linearized(function: Callable, jvp: Callable, vjp: Callable, *tensors: Tensor) -> Any:
    """Return `function(*tensors)`, with `vjp` as its backward pass and `jvp` as the backward pass of `vjp`.

    Each of the three callables returns a tensor or a tuple of tensors.
    """
    return _Linearized.apply((function, jvp, vjp), *tensors)


class _Linearized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, functions: tuple[Callable, ...], *tensors: Tensor) -> Any:
        function, ctx.jvp_function, ctx.vjp_function = functions
        result = function(*tensors)
        # Detached, because autograd forbids in-place changes to a view that a custom function returns.
        if isinstance(result, Tensor):
            return result.detach()
        return tuple(map(Tensor.detach, result))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        # The VJP is linear, so it is its own JVP, and its VJP is the original JVP.
        result = call_linearized(ctx.vjp_function, ctx.vjp_function, ctx.jvp_function, *grad_outputs)
        return (None, result) if isinstance(result, Tensor) else (None, *result)
