"""Grad-CAM (Selvaraju et al.), with the choice of its layer and the resizing of its map to the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_noisegrad.attribution.explainers import ExplainerInput
from lightning_noisegrad.data.spatial_ops import resize_maps
from lightning_noisegrad.model.spatial_layers import SpatialLayer
from lightning_noisegrad.tasks.task_runner import TaskRunner


@dataclass(frozen=True)
class SpatialLayout:
    """The channel dimension and the spatial size of the feature that a layer's map is attributed to."""

    feature_index: int  # in `ExplainerInput.features`
    channel_dim: int | None
    size: tuple[int, ...]
    is_embedding: bool

    def expand_layer_map(self, layer_map: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
        """Return `layer_map`, shaped (rows, channels, *grid), as an attribution for each of `features`.

        The map is repeated over the channels of an image, and divided equally over the width of an embedding.
        The other features get zeros.
        """
        main_feature = features[self.feature_index]
        resized = resize_maps(layer_map.float().sum(1, keepdim=True), self.size)
        resized = resized[:, 0] if self.channel_dim is None else resized.movedim(1, self.channel_dim)
        if self.is_embedding:
            resized = resized / main_feature.shape[-1]
        attribution = resized.to(main_feature).expand(main_feature.shape)
        return [attribution if feature is main_feature else torch.zeros_like(feature) for feature in features]


def select_default_layer(layers: Sequence[SpatialLayer], runner: TaskRunner) -> SpatialLayer | None:
    """Return the last of `layers`, preferring those with more than 2 positions along some axis.

    For a dense task only the coarsest grid is considered, and for a transformer only `LayerNorm` modules.
    """
    if not layers:
        return None
    layers = [layer for layer in layers if max(layer.grid) > 2] or layers
    if runner.task.is_dense:
        coarsest_grid = min((layer.grid for layer in layers), key=math.prod)
        layers = [layer for layer in layers if layer.grid == coarsest_grid]
    norms = [layer for layer in layers if isinstance(runner.model.get_submodule(layer.name), nn.LayerNorm)]
    if norms and layers[-1].is_channels_last:
        return norms[-1]
    return layers[-1]


def compute_gradcam(
    model: nn.Module, layer: SpatialLayer, layout: SpatialLayout, with_saliency: bool, request: ExplainerInput
) -> list[Tensor]:
    """Return the Grad-CAM attribution at `layer` for each feature of `request`.

    With `with_saliency`, the features' saliencies, from the same backward pass, come first.
    """
    layer_outputs: list[Tensor] = []

    def record_output(output: Tensor) -> Tensor:
        layer_outputs.append(output if output.requires_grad else output.detach().requires_grad_())
        return layer_outputs[-1]

    features = [feature.detach().requires_grad_(with_saliency) for feature in request.features]
    with layer.intercept_output(model, record_output):
        total = request.sum_target_scores(features)
    activations = layer_outputs[0]
    differentiated = [*features, activations] if with_saliency else [activations]
    *feature_gradients, layer_gradient = torch.autograd.grad(total, differentiated, materialize_grads=True)

    channel_weights = layer_gradient.float().mean(list(range(2, layer_gradient.ndim)), keepdim=True)
    layer_map = (channel_weights * activations.detach()).sum(1, keepdim=True).relu()
    saliencies = [gradient.abs() for gradient in feature_gradients]
    return [*saliencies, *layout.expand_layer_map(layer_map, request.features)]
