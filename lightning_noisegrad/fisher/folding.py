"""Folding a batch norm into the preceding convolution, whose kernel and bias become derived weights.

A batch norm's own derivatives read its large activations six times. After folding they read only the
convolution's per-sample gradients, which is faster if those are much smaller.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_noisegrad.fisher.convolution import ConvolutionGeometry
from lightning_noisegrad.torch_internals import get_tensor_version

_MIN_OUTPUT_ELEMENTS = 2**19  # in a chunk; amortizes the fixed cost of differentiating derived weights
_MIN_OUTPUT_TO_KERNEL_RATIO = 4  # of the element counts, for one row of the output


def is_folding_faster(weight: Tensor, geometry: ConvolutionGeometry, output: Tensor) -> bool:
    """Return whether to fold a batch norm into the convolution with `weight` that gave `output`.

    Only depthwise and pointwise kernels have cheap per-sample gradients. On a GPU, folding adds launches.
    """
    if not output.is_cpu or geometry.transposed or output.numel() < _MIN_OUTPUT_ELEMENTS:
        return False
    is_cheap = weight.shape[1] == 1 or weight.shape[2:].numel() == 1
    return is_cheap and output.shape[1:].numel() >= _MIN_OUTPUT_TO_KERNEL_RATIO * weight.numel()


@dataclass
class FoldableConvolution:
    """The arguments and the result of a recorded convolution, all in the autograd graph."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: ConvolutionGeometry
    output: Tensor

    def __post_init__(self) -> None:
        self._output_version = get_tensor_version(self.output)

    def can_fold(self, norm_input: Tensor) -> bool:
        """Return whether `norm_input` is the unmodified output, and autocast applies to neither layer."""
        if norm_input is not self.output or get_tensor_version(norm_input) != self._output_version:
            return False
        return norm_input.dtype == self.weight.dtype and not torch.is_autocast_enabled(norm_input.device.type)

    def fold_batch_norm(
        self, running_mean: Tensor, inverse_std: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the kernel and the bias of one convolution that also applies the given batch norm."""
        scale = weight * inverse_std
        kernel = self.weight * scale.view(-1, *[1] * (self.weight.ndim - 1))
        shift = scale * (-running_mean if self.bias is None else self.bias - running_mean)
        return kernel, shift if bias is None else shift + bias
