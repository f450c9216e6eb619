"""Per-layer statistics of a Fisher pass, which are the features of the `profile` score."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.spatial_ops import apply_adaptive_avg_pool
from lightning_noisegrad.fisher.recorder import LayerRecord
from lightning_noisegrad.fisher.weight_terms import compute_squared_norms

_CHANNEL_GROUP_COUNT = 4
# Added to each channel group, as a fraction of their mean, because the log of an inactive group is noise.
_CHANNEL_GROUP_FLOOR = 0.01


def compute_layer_profile(
    weights: dict[str, Tensor], squared_norms: dict[str, Tensor], records: Sequence[LayerRecord]
) -> Table:
    """Return columns named `<kind>/<layer>`, each a per-sample sum of squares.

    The kinds are `share` (of the layer's weight gradients, its part of ‖Jᵀĝ‖²), `gradient` (of its
    `grad_output`), `input`, and for a layer with spatial dimensions `channels` (of groups of input channels).

    Args:
        weights: The selected weights by name.
        squared_norms: The squared norm of each weight's per-sample gradient, shaped (batch,), by name.
        records: The layers that the backward pass reached.
    """
    layer_names = {id(weight): name.rpartition(".")[0] for name, weight in weights.items()}
    profile: Table = {}

    def add_to_column(kind: str, weight: Tensor, values: Tensor) -> None:
        if values.itemsize < torch.float32.itemsize:
            values = values.float()
        column = f"{kind}/{layer_names[id(weight)]}"
        profile[column] = profile[column] + values if column in profile else values

    for name, values in squared_norms.items():
        add_to_column("share", weights[name], values)
    for record in records:
        layer_input = record.layer_input
        if layer_input is None or not record.terms:
            continue
        weight = record.terms[0].weight
        if id(weight) not in layer_names:  # a derived weight
            continue
        add_to_column("gradient", weight, compute_squared_norms(record.grad_output))
        if record.spatial_ndim:
            channel_sums = layer_input.square().sum([1, *range(3, layer_input.ndim)])
            group_means = apply_adaptive_avg_pool(channel_sums, [_CHANNEL_GROUP_COUNT])
            add_to_column("input", weight, channel_sums.sum(1))
            floor = _CHANNEL_GROUP_FLOOR * group_means.mean(1, keepdim=True)
            add_to_column("channels", weight, group_means + floor)
        else:
            # Padded positions have no gradient, and are excluded.
            has_gradient = torch.linalg.vector_norm(record.grad_output, dim=-1) > 0
            input_norms = torch.linalg.vector_norm(layer_input, dim=-1)
            add_to_column("input", weight, compute_squared_norms(input_norms * has_gradient))
    return profile
