"""Anomaly maps: an OOD score for each position of an image.

At a few layers, the features of each position get their mean distance to the nearest in-distribution
positions in a memory bank. The layers' maps are standardized, summed and smoothed.
"""

from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.spatial_ops import (
    apply_adaptive_avg_pool,
    apply_gaussian_blur,
    resize_maps,
    to_channels_first,
)
from lightning_noisegrad.model.spatial_layers import SpatialLayer, find_spatial_layers
from lightning_noisegrad.tasks.task_runner import TaskRunner

_MIN_IN_DIST_IMAGES = 8
_MAX_BANK_IMAGES = 48
_MAX_REFERENCE_IMAGES = 16  # in-distribution images outside the bank, which standardize the maps
_BANK_SIZE = 2048  # positions per layer
_MAX_POSITIONS_PER_IMAGE = 600
_MAX_LAYERS = 4
_NEIGHBOR_COUNT = 3
_MIN_CHANNELS_TO_NORMALIZE = 128
_RELATIVE_BLUR_SIGMA = 0.06  # of the image's longest side
_MIN_STD = 1e-6


def compute_anomaly_maps(runner: TaskRunner, in_dist_sample: Sample, sample: Sample) -> list[Tensor] | None:
    """Return a map for each image of `sample`, as z-scores relative to the positions of `in_dist_sample`.

    Each map has its image's spatial size. The result is None if no layer has a spatial output, or if
    `in_dist_sample` is too small.
    """
    batches = [inputs for _, inputs in (*in_dist_sample.groups, *sample.groups)]
    smallest_batch = min(batches, key=lambda inputs: inputs.values_per_row)
    extractor = _FeatureExtractor(runner, smallest_batch)
    if not extractor.layer_names or len(in_dist_sample) < _MIN_IN_DIST_IMAGES:
        return None

    bank_image_count = min(_MAX_BANK_IMAGES, 3 * len(in_dist_sample) // 4)
    banks = _build_memory_banks(runner, extractor, in_dist_sample[:bank_image_count])
    reference_sample = in_dist_sample[bank_image_count : bank_image_count + _MAX_REFERENCE_IMAGES]
    reference_maps = _compute_distance_maps(runner, extractor, banks, reference_sample)

    # Some positions, such as the borders, are far from the bank in every image, so the mean is per position.
    reference_size = reference_maps[0].shape[1:]
    mean_maps = torch.cat([resize_maps(maps[None], reference_size) for maps in reference_maps]).mean(0)
    layer_stds = torch.cat([maps.flatten(1) for maps in reference_maps], 1).std(1).clamp_min(_MIN_STD)

    def combine_layers(layer_maps: Tensor) -> Tensor:
        centered = layer_maps - resize_maps(mean_maps[None], layer_maps.shape[1:])[0]
        total = centered.movedim(0, -1) @ layer_stds.reciprocal()
        return apply_gaussian_blur(total[None, None], _RELATIVE_BLUR_SIGMA * max(total.shape))[0, 0]

    std, mean = torch.std_mean(torch.cat([combine_layers(maps).flatten() for maps in reference_maps]))
    return [
        ((combine_layers(maps) - mean) / std.clamp_min(_MIN_STD)).nan_to_num(0)
        for maps in _compute_distance_maps(runner, extractor, banks, sample)
    ]


class _FeatureExtractor:
    """Extracts the feature maps of the layers that are selected on `example`, for images of any size."""

    def __init__(self, runner: TaskRunner, example: Inputs) -> None:
        self._runner = runner
        layers = _select_layers(self._find_layers(example))
        self.layer_names = [layer.name for layer in layers]
        self._layers_by_input_shape = {example.row_shapes: layers}

    def extract_features(self, inputs: Inputs) -> list[Tensor]:
        """Return each layer's normalized features, shaped (images, channels, *grid)."""
        if inputs.row_shapes not in self._layers_by_input_shape:
            layers = [layer for layer in self._find_layers(inputs) if layer.name in self.layer_names]
            self._layers_by_input_shape[inputs.row_shapes] = layers
        outputs: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for layer in self._layers_by_input_shape[inputs.row_shapes]:
                record_output = partial(outputs.setdefault, layer.name)
                stack.enter_context(layer.intercept_output(self._runner.model, record_output))
            self._runner.compute_logits(inputs)
        return [_normalize_features(outputs[name].float()) for name in self.layer_names]

    def _find_layers(self, inputs: Inputs) -> list[SpatialLayer]:
        return find_spatial_layers(self._runner, inputs[:1], _get_spatial_size(inputs))


def _build_memory_banks(runner: TaskRunner, extractor: _FeatureExtractor, sample: Sample) -> list[Tensor]:
    """Return for each layer the features of random positions of `sample`, shaped (positions, channels)."""
    generator = create_generator("cpu", 0)
    positions_per_image = _BANK_SIZE // len(sample)

    def draw_positions(inputs: Inputs, _: slice) -> list[Tensor]:
        layer_features = []
        for features in extractor.extract_features(inputs):
            by_position = features.flatten(2).mT
            positions = torch.randperm(by_position.shape[1], generator=generator)[:positions_per_image]
            layer_features.append(by_position[:, positions].flatten(0, 1))
        return layer_features

    chunks = [
        chunk for _, inputs in sample.groups for chunk in runner.map_input_chunks(draw_positions, inputs)
    ]
    return [torch.cat(layer_chunks) for layer_chunks in zip(*chunks, strict=True)]


def _compute_distance_maps(
    runner: TaskRunner, extractor: _FeatureExtractor, banks: list[Tensor], sample: Sample
) -> list[Tensor]:
    """Return for each image its distances to `banks`, shaped (layers, *image size), on the CPU."""

    def compute_chunk(inputs: Inputs, _: slice) -> Tensor:
        layer_maps = []
        for features, bank in zip(extractor.extract_features(inputs), banks, strict=True):
            distances = torch.stack([_compute_knn_distances(image, bank) for image in features])
            layer_maps.append(resize_maps(distances[:, None], _get_spatial_size(inputs)))
        return torch.cat(layer_maps, 1).cpu()

    maps: list[Tensor] = []
    for _, inputs in sample.groups:
        for chunk in runner.map_input_chunks(compute_chunk, inputs):
            maps.extend(chunk)
    return [maps[index] for index in sample.inverse_permutation]


def _normalize_features(features: Tensor) -> Tensor:
    """Downsample and normalize `features`, shaped (images, channels, *grid).

    The signed square root keeps a few large channels from dominating. In a wide layer the direction encodes
    the content, and the norm would only flag strong activations, so positions are L2-normalized. A narrow
    layer needs its norm, and has its image's mean subtracted instead.
    """
    spatial_dims = list(range(2, features.ndim))
    downscale = (features[0, 0].numel() / _MAX_POSITIONS_PER_IMAGE) ** (1 / len(spatial_dims))
    if downscale > 1:
        grid = [max(1, int(size / downscale)) for size in features.shape[2:]]
        features = apply_adaptive_avg_pool(features, grid)
    features = features.sign() * features.abs().sqrt()
    if features.shape[1] >= _MIN_CHANNELS_TO_NORMALIZE:
        return F.normalize(features)
    return features - features.mean(spatial_dims, keepdim=True)


def _compute_knn_distances(features: Tensor, bank: Tensor) -> Tensor:
    """Return each position's mean distance to its nearest rows of `bank`. `features` is (channels, *grid).

    Unlike `cdist`, this takes square roots of the nearest distances only.
    """
    queries = features.flatten(1).T
    partial_distances = torch.addmm(bank.square().sum(1), queries, bank.T, alpha=-2)
    nearest = partial_distances.topk(_NEIGHBOR_COUNT, largest=False).values
    squared_distances = (nearest + queries.square().sum(1, keepdim=True)).relu()
    return squared_distances.sqrt().mean(1).view(features.shape[1:])


def _get_spatial_size(inputs: Inputs) -> torch.Size:
    return to_channels_first(inputs.main_tensor).shape[2:]


def _select_layers(layers: list[SpatialLayer]) -> list[SpatialLayer]:
    """Return the last layer of each resolution or, if there is only one, blocks spread over the depth."""
    layers = [layer for layer in layers if max(layer.grid) > 2]
    last_per_grid = list({layer.grid: layer for layer in layers}.values())
    if len(last_per_grid) > 1:
        return last_per_grid[-_MAX_LAYERS:]
    # The blocks of a transformer are the numbered children of a container.
    blocks = [layer for layer in layers if layer.name.rpartition(".")[2].isdigit()] or layers
    if not blocks:
        return []
    selected = (blocks[index * len(blocks) // (_MAX_LAYERS + 1)] for index in range(_MAX_LAYERS))
    return list(dict.fromkeys(selected))
