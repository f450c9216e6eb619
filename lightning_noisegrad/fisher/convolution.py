"""The weight term of a convolution. Tensors are (batch, frames, channels, *spatial).

A sample has several frames if the model folds another axis, such as a video's time, into the batch dimension.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.fisher.weight_terms import DenseTerm, WeightTerm, compute_jvp_from_gram

Size = int | Sequence[int]

_SCRATCH_BYTES = {"cpu": 2**23}  # patches and Gram matrices should fit in the CPU cache
_DEFAULT_SCRATCH_BYTES = 2**27
_FLOAT32_BYTES = 4
_COPY_COST = 64  # the time to copy one element, in multiply-adds
_COPIES_PER_GRAM_ELEMENT = 4  # for summing shifted slices of the pixel Gram matrix
_MAX_THIN_CHANNELS = 4  # a convolution with so few input channels never takes the grouped strategy
_MAX_SMALL_KERNEL_WIDTH = 3
_convolution_backward = torch.ops.aten.convolution_backward.default


def expand_to_axes(value: Size, axis_count: int) -> tuple[int, ...]:
    """Return a stride, padding or dilation with one entry for each of `axis_count` spatial axes."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axis_count if len(values) == 1 else values


class ConvolutionGeometry(NamedTuple):
    """The non-tensor arguments of `torch.convolution`, in its order. Methods take PyTorch's own layout."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def apply_convolution(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, group_multiplier: int = 1
    ) -> Tensor:
        """Convolve `x` with `weight`, in `groups * group_multiplier` groups."""
        return torch.convolution(x, weight, bias, *self._build_arguments(group_multiplier))

    def compute_input_gradient(self, grad_output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Return the gradient of the input `x`."""
        output_mask = (True, False, False)
        return _convolution_backward(grad_output, x, weight, None, *self._build_arguments(1), output_mask)[0]

    def compute_weight_gradient(
        self, grad_output: Tensor, x: Tensor, weight: Tensor, group_multiplier: int
    ) -> Tensor:
        """Return the gradient of `weight`, whose values are not read."""
        arguments = self._build_arguments(group_multiplier)
        output_mask = (False, True, False)
        return _convolution_backward(grad_output, x, weight, None, *arguments, output_mask)[1]

    def _build_arguments(self, group_multiplier: int) -> tuple:
        return *self[:-1], self.groups * group_multiplier


@dataclass
class ConvolutionTerm(WeightTerm):
    """output = convolution(layer_input, weight).

    Per-sample weights are applied as one grouped convolution, with separate groups for each sample.
    """

    layer_input: Tensor
    geometry: ConvolutionGeometry

    def compute_gradient(self, grad_output: Tensor) -> Tensor:
        """Return the per-sample gradient of the weight, shaped (batch, *weight.shape)."""
        if self._is_pointwise:
            gradient = self._build_dense_term().compute_gradient(grad_output.movedim(2, -1))
            return gradient.view(-1, *self.weight.shape)
        has_large_kernel = self.weight.shape[-1] > _MAX_SMALL_KERNEL_WIDTH
        if self._is_depthwise and has_large_kernel and self._frame_count == 1:
            return self._compute_depthwise_gradient(grad_output)
        batch_size = len(grad_output)
        stacked_weight = grad_output.new_empty(batch_size * len(self.weight), *self.weight.shape[1:])
        gradient = self.geometry.compute_weight_gradient(
            self._to_grouped_layout(grad_output),
            self._grouped_input,
            stacked_weight,
            group_multiplier=batch_size,
        )
        return gradient.unflatten(0, (batch_size, -1))

    def compute_jvp(self, weight_tangent: Tensor, grad_output: Tensor) -> Tensor:
        """Return the output's tangent for `weight_tangent`, which is (batch, *weight.shape)."""
        if self._is_pointwise:
            dense_term = self._build_dense_term()
            return dense_term.compute_jvp(weight_tangent.flatten(2), grad_output.movedim(2, -1)).movedim(
                -1, 2
            )
        batch_size = len(weight_tangent)
        tangent = self.geometry.apply_convolution(
            self._grouped_input, weight_tangent.flatten(0, 1), group_multiplier=batch_size
        )
        del self._grouped_input  # a copy, which has no further use
        return tangent.unflatten(1, (batch_size, -1)).transpose(0, 1)

    def compute_gradient_jvp(self, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Use the cheapest of a grouped convolution, unfolded patches and the pixel Gram matrix."""
        if self.geometry.groups > 1 or self.geometry.transposed or self._frame_count > 1:
            return super().compute_gradient_jvp(grad_output)
        if self._is_pointwise:
            tangent, squared_norms = self._build_dense_term().compute_gradient_jvp(grad_output.movedim(2, -1))
            return tangent.movedim(-1, 2), squared_norms
        out_channels, in_channels = self.weight.shape[:2]
        patch_size = self.weight.shape[1:].numel()
        position_count = grad_output.shape[3:].numel()
        pixel_count = self.layer_input.shape[3:].numel()

        # Costs are multiply-adds per sample.
        direct_cost = 2 * position_count * patch_size * out_channels
        patch_gram_cost = position_count**2 * (patch_size + out_channels)
        patch_cost = position_count * patch_size * _COPY_COST + min(direct_cost, patch_gram_cost)
        pixel_gram_cost = pixel_count**2 * (in_channels + _COPIES_PER_GRAM_ELEMENT * _COPY_COST)
        pixel_cost = pixel_gram_cost + position_count**2 * out_channels
        if in_channels > _MAX_THIN_CHANNELS and 2 * direct_cost < min(patch_cost, pixel_cost):
            return super().compute_gradient_jvp(grad_output)
        if pixel_cost < patch_cost:
            compute_chunk = self._compute_jvp_from_pixels
            scratch_elements = pixel_count**2
        else:
            compute_chunk = self._compute_jvp_from_patches
            scratch_elements = position_count * patch_size

        scratch_bytes = _SCRATCH_BYTES.get(grad_output.device.type, _DEFAULT_SCRATCH_BYTES)
        chunk_size = max(1, scratch_bytes // (_FLOAT32_BYTES * scratch_elements))
        input_chunks = self.layer_input[:, 0].movedim(1, -1).split(chunk_size)
        grad_chunks = grad_output[:, 0].movedim(1, -1).split(chunk_size)
        results = list(map(compute_chunk, input_chunks, grad_chunks))
        if len(results) == 1:
            tangent, squared_norms = results[0]
        else:
            tangent, squared_norms = map(torch.cat, zip(*results, strict=True))
        return tangent.movedim(-1, 1).unsqueeze(1), squared_norms

    def _build_dense_term(self) -> DenseTerm:
        """Return a pointwise convolution as a dense layer over the pixels, with the channels last."""
        return DenseTerm(self.weight.flatten(1), self.layer_input.movedim(2, -1))

    def _compute_depthwise_gradient(self, grad_output: Tensor) -> Tensor:
        """Convolve the input with `grad_output` as the kernel.

        This computes the same sums as the backends' depthwise weight gradient, which is much slower.
        """
        kernels = grad_output.reshape(-1, 1, *grad_output.shape[3:])
        swapped_geometry = ConvolutionGeometry(
            stride=self.geometry.dilation,
            padding=self.geometry.padding,
            dilation=self.geometry.stride,
            transposed=False,
            output_padding=(0,) * len(self.geometry.stride),
            groups=len(kernels),
        )
        gradient = swapped_geometry.apply_convolution(self._grouped_input, kernels)[0]
        for dim, size in enumerate(self.weight.shape[2:], start=1):
            gradient = gradient.narrow(dim, 0, size)
        return gradient.reshape(len(grad_output), *self.weight.shape)

    def _compute_jvp_from_patches(self, x: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Unfold `x` to (batch, positions, patch size) for a dense layer. Arguments are channels-last."""
        windows = self._pad_input(x)
        for dim, span, stride, dilation in self._iterate_axes():
            windows = windows.unfold(dim, span, stride)[..., ::dilation]
        spatial_ndim = x.ndim - 2
        patch_size = self.weight.shape[1:].numel()
        if x.shape[-1] == 1:  # copying is fastest along the longest contiguous axis
            windows = windows.movedim(tuple(range(1, spatial_ndim + 1)), tuple(range(-spatial_ndim, 0)))
            patches = windows.reshape(len(x), patch_size, -1).mT
        else:
            patches = windows.movedim(spatial_ndim + 1, -1).reshape(len(x), -1, patch_size)
        flat_weight = torch.empty(len(self.weight), patch_size, device="meta")  # only its shape is read
        return DenseTerm(flat_weight, patches).compute_gradient_jvp(grad_output)

    def _compute_jvp_from_pixels(self, x: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Sum shifted slices of the pixels' Gram matrix to get the patches'. Arguments are channels-last."""
        padded = self._pad_input(x)
        spatial_shape = padded.shape[1:-1]
        pixels = padded.flatten(1, -2)
        gram = (pixels @ pixels.mT).view(-1, *spatial_shape, *spatial_shape)
        for dim, span, stride, dilation in self._iterate_axes():
            index = [slice(None)] * gram.ndim
            start_count = spatial_shape[dim - 1] - span + 1
            shifted_slices = []
            for offset in range(0, span, dilation):
                window = slice(offset, offset + start_count, stride)
                index[dim] = window
                index[dim + len(spatial_shape)] = window
                shifted_slices.append(gram[tuple(index)])
            gram = sum(shifted_slices[1:], shifted_slices[0])
        return compute_jvp_from_gram(gram.flatten(1, len(spatial_shape)).flatten(2), grad_output)

    def _pad_input(self, x: Tensor) -> Tensor:
        """Zero-pad the spatial axes of the channels-last `x`."""
        pads = [pad for pad in reversed(self.geometry.padding) for _side in range(2)]
        return F.pad(x, [0, 0, *pads]) if any(pads) else x

    def _iterate_axes(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield each spatial axis's channels-last index, and the kernel's span, stride and dilation."""
        axes = zip(self.weight.shape[2:], self.geometry.stride, self.geometry.dilation, strict=True)
        for dim, (size, stride, dilation) in enumerate(axes, start=1):
            yield dim, dilation * (size - 1) + 1, stride, dilation

    @cached_property
    def _grouped_input(self) -> Tensor:
        return self._to_grouped_layout(self.layer_input)

    @property
    def _is_pointwise(self) -> bool:
        is_unit = all(size == 1 for size in (*self.weight.shape[2:], *self.geometry.stride))
        is_dense = self.geometry.groups == 1 and not self.geometry.transposed
        return is_unit and is_dense and not any(self.geometry.padding)

    @property
    def _frame_count(self) -> int:
        return self.layer_input.shape[1]

    @property
    def _is_depthwise(self) -> bool:
        return self.weight.shape[:2] == (self.geometry.groups, 1) and not self.geometry.transposed

    def _to_grouped_layout(self, tensor: Tensor) -> Tensor:
        """Return (frames, batch * channels, *spatial). Depthwise kernels are faster in channels-last."""
        if self._is_depthwise:
            return tensor.movedim((0, 2), (-2, -1)).flatten(-2).movedim(-1, 1)
        return tensor.transpose(0, 1).flatten(1, 2).contiguous()
