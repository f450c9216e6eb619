"""Finding the layers whose output has a spatial grid that corresponds to the input's, in any layout."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.model.runner import ModelRunner

CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

_MAX_EXTRA_TOKENS = 8
_MAX_DOWNSAMPLING_FACTOR = 32


@dataclass(frozen=True)
class SpatialLayer:
    """The layout of one submodule's output, valid for inputs of one spatial size.

    Attributes:
        name: The submodule's qualified name.
        grid: The spatial shape of its output.
        extra_tokens: The number of class and register tokens that precede the patch tokens.
    """

    name: str
    grid: tuple[int, ...]
    is_channels_last: bool = False
    extra_tokens: int = 0
    batch_dim: int = 0

    def to_spatial_layout(self, output: Tensor) -> Tensor:
        """Return the layer's `output` as (batch, channels, *grid), without the extra tokens."""
        features = output.movedim(self.batch_dim, 0)
        if self.is_channels_last:
            features = features.movedim(-1, 1)
        return features.flatten(2)[..., self.extra_tokens :].unflatten(2, self.grid)

    @contextmanager
    def intercept_output(self, model: nn.Module, transform: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Replace the layer's output by `transform(output)` in the block, both (batch, channels, *grid)."""

        def replace_output(_: nn.Module, args: tuple, output: Any) -> Any:
            original = _get_main_output(output)
            features = original.clone()  # later in-place operations must not change what `transform` received
            self.to_spatial_layout(features).copy_(transform(self.to_spatial_layout(original)))
            return _replace_main_output(output, features)

        with model.get_submodule(self.name).register_forward_hook(replace_output):
            yield


def find_spatial_layers(runner: ModelRunner, row: Inputs, spatial_shape: Sequence[int]) -> list[SpatialLayer]:
    """Return, in execution order, the layers that run once and affect the logits at several positions.

    Args:
        row: One input.
        spatial_shape: The shape of that input without its batch and channel dimensions.
    """
    outputs: dict[str, Tensor] = {}
    call_counts: Counter[str] = Counter()

    def record_output(name: str, _: nn.Module, args: tuple, output: Any) -> Any:
        features = _get_main_output(output)
        if not (isinstance(features, Tensor) and features.is_floating_point() and features.ndim > 2):
            return None
        if not features.requires_grad:
            features = features.detach().requires_grad_()
        call_counts[name] += 1
        outputs[name] = features
        return _replace_main_output(output, features.clone())

    with ExitStack() as stack, torch.enable_grad():
        for name, module in runner.model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(partial(record_output, name)))
        objective = runner.compute_logits(row).nan_to_num(0, 0, 0).square().sum()
    if not (outputs and objective.requires_grad):
        return []
    gradients = torch.autograd.grad(objective, list(outputs.values()), materialize_grads=True)

    convolution_shapes = {
        name: output.shape[2:]
        for name, output in outputs.items()
        if isinstance(runner.model.get_submodule(name), CONVOLUTION_TYPES)
    }
    grids = _list_candidate_grids(spatial_shape, list(convolution_shapes.values()))
    layers = []
    active_position_counts = []
    for name, gradient in zip(outputs, gradients, strict=True):
        prefer_channels_last = len(spatial_shape) == 1 and name not in convolution_shapes
        layer = _infer_layout(name, gradient.shape, grids, prefer_channels_last)
        if layer is None or call_counts[name] != 1:
            continue
        layers.append(layer)
        active_position_counts.append(layer.to_spatial_layout(gradient).any(1).sum())
    if not layers:
        return []
    is_active = (torch.stack(active_position_counts) > 1).tolist()  # one host sync for all layers
    return list(compress(layers, is_active))


def _get_main_output(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


def _replace_main_output(output: Any, features: Tensor) -> Any:
    return (features, *output[1:]) if isinstance(output, tuple) else features


def _list_candidate_grids(
    spatial_shape: Sequence[int], convolution_shapes: Sequence[Sequence[int]]
) -> list[tuple[int, ...]]:
    """Return the grids that a layer may have, the most likely first.

    These are the input's and the convolutions' shapes and, in 2 or more dimensions, their downsampled shapes.
    """
    grids = [
        tuple(shape) for shape in (spatial_shape, *convolution_shapes) if len(shape) == len(spatial_shape)
    ]
    factors = range(2, _MAX_DOWNSAMPLING_FACTOR + 1) if len(spatial_shape) > 1 else ()
    downsampled_grids = [
        tuple(round_size(size / factor) for size in grid)
        for grid in dict.fromkeys(grids)
        for factor in factors
        for round_size in (math.floor, math.ceil)
    ]
    return [grid for grid in dict.fromkeys([*grids, *downsampled_grids]) if math.prod(grid) > 1]


def _infer_layout(
    name: str, shape: torch.Size, grids: list[tuple[int, ...]], prefer_channels_last: bool
) -> SpatialLayer | None:
    """Match an output `shape` for batch size 1 against `grids`. Return None if no layout fits."""
    if shape[0] == 1:
        batch_dim = 0
    elif len(shape) == 3 and shape[1] == 1:  # (tokens, batch, channels)
        batch_dim = 1
    else:
        return None
    sample_shape = tuple(shape[:batch_dim] + shape[batch_dim + 1 :])
    channels_first_grid = sample_shape[1:]
    channels_last_grid = sample_shape[:-1]

    is_channels_first = channels_first_grid in grids
    if is_channels_first and channels_last_grid in grids:
        is_more_likely = grids.index(channels_first_grid) <= grids.index(channels_last_grid)
        is_channels_first = is_more_likely and not prefer_channels_last
    if is_channels_first:
        return SpatialLayer(name, channels_first_grid)
    if channels_last_grid in grids:
        return SpatialLayer(name, channels_last_grid, is_channels_last=True, batch_dim=batch_dim)

    if len(sample_shape) != 2:
        return None
    token_count = sample_shape[0]  # a flattened grid of patches, as in a vision transformer
    for extra_tokens in range(_MAX_EXTRA_TOKENS + 1):
        for grid in grids:
            if len(grid) > 1 and math.prod(grid) + extra_tokens == token_count:
                return SpatialLayer(
                    name, grid, is_channels_last=True, extra_tokens=extra_tokens, batch_dim=batch_dim
                )
    return None
