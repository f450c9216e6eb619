"""Synthetic OOD sets, made by corrupting in-distribution inputs. The user docs call them shifts.

Every corruption modifies the main tensor, or a graph's edges, and keeps the labels. A `TensorCorruption`
takes and returns a tensor of shape (batch_size, channels, *spatial), scaled so that each channel's observed
range is [0, 1]. The other corruptions work on a whole `Sample`.
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_noisegrad.data.graphs import rewire_edges
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.spatial_ops import apply_gaussian_blur, to_channels_first
from lightning_noisegrad.errors import require

TensorCorruption = Callable[[Tensor, torch.Generator], Tensor]

_NOISE_STD = 0.3  # as in the paper
_TABLE_JITTER_SCALE = 0.5  # in standard deviations of the column
_CHANNEL_JITTER_SCALE = 0.2  # in standard deviations of the channel
_OUTLIER_VALUE = 1.5  # half the observed range above the maximum
_MIN_IMAGE_BLUR_SIGMA = 0.8  # in pixels
_SIGNAL_BLUR_SIGMA = 2.0  # in time steps
_JPEG_QUALITY = 15
_INPUT_TO_OCCLUSION_RATIO = 9  # of their lengths, areas or volumes
_OCCLUSION_VALUE = 0.5
_SWAP_VALUES_PROBABILITY = 0.5
_SWAP_FEW_PROBABILITY = 0.15
_REWIRE_PROBABILITY = 0.5
_MIN_RANGE = 1e-12  # prevents a division by zero for a constant input or channel


def _add_gaussian_noise(x: Tensor, generator: torch.Generator) -> Tensor:
    """Add noise, then rescale each image or signal to [0, 1]."""
    x = x + _NOISE_STD * torch.randn(x.shape, generator=generator)
    if x.ndim > 2:
        dims = list(range(1, x.ndim))
        x = x - x.amin(dims, keepdim=True)
        x = x / x.amax(dims, keepdim=True).clamp_min(_MIN_RANGE)
    return x


def _invert_channel(x: Tensor, generator: torch.Generator) -> Tensor:
    """Invert the second channel (green), or the only one."""
    channel = min(1, x.shape[1] - 1)
    return x.select_scatter(1 - x[:, channel], 1, channel)


def _add_jitter(x: Tensor, generator: torch.Generator) -> Tensor:
    """Add noise in proportion to the standard deviation of each column or channel."""
    std = x.nan_to_num().std([0, *range(2, x.ndim)], correction=0, keepdim=True)
    scale = _TABLE_JITTER_SCALE if x.ndim == 2 else _CHANNEL_JITTER_SCALE
    return x + scale * std * torch.randn(x.shape, generator=generator)


def _insert_outlier(x: Tensor, generator: torch.Generator) -> Tensor:
    """Set one random column or channel of each input to a value above its observed range."""
    channels = torch.randint(x.shape[1], (len(x),), generator=generator)
    return x.index_put((torch.arange(len(x)), channels), torch.tensor(_OUTLIER_VALUE))


def _apply_blur(x: Tensor, generator: torch.Generator) -> Tensor:
    """Apply a Gaussian blur. For images, sigma is 1% of the longest side."""
    is_image = x.ndim > 3
    sigma = max(_MIN_IMAGE_BLUR_SIGMA, max(x.shape[2:]) / 100) if is_image else _SIGNAL_BLUR_SIGMA
    return apply_gaussian_blur(x, sigma)


def _reduce_brightness(x: Tensor, generator: torch.Generator) -> Tensor:
    """Halve all values."""
    return x / 2


def _apply_jpeg_compression(x: Tensor, generator: torch.Generator) -> Tensor:
    """Encode and decode each RGB image, or else each 2-D slice, as a low-quality JPEG."""

    def encode_and_decode(pixels: np.ndarray) -> np.ndarray:
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=_JPEG_QUALITY)
        return np.asarray(Image.open(buffer))

    is_rgb = x.ndim == 4 and x.shape[1] == 3
    images = x.movedim(1, -1) if is_rgb else x.reshape(-1, *x.shape[-2:])
    uint8_images = (255 * images.nan_to_num()).round().clamp(0, 255).byte().numpy()
    decoded = torch.from_numpy(np.stack([encode_and_decode(pixels) for pixels in uint8_images])) / 255
    return decoded.movedim(-1, 1) if is_rgb else decoded.view(x.shape)


def _apply_occlusion(x: Tensor, generator: torch.Generator) -> Tensor:
    """Fill a randomly positioned box in each input with grey."""
    side_ratio = _INPUT_TO_OCCLUSION_RATIO ** (1 / (x.ndim - 2))
    box_size = [max(1, round(size / side_ratio)) for size in x.shape[2:]]
    occluded = x.clone()
    for region in occluded:
        for dim, length in enumerate(box_size, 1):
            start = int(torch.randint(region.shape[dim] - length + 1, (), generator=generator))
            region = region.narrow(dim, start, length)
        region.fill_(_OCCLUSION_VALUE)
    return occluded


def _apply_tensor_corruption(name: str, corruption: TensorCorruption, sample: Sample) -> Sample:
    """Scale the main tensor to [0, 1], apply `corruption`, and restore the original range and dtype."""
    require(
        is_continuous(sample),
        f"The shift {name!r} does not support token ids or category codes. Use 'swap_values'.",
    )
    require(
        sample.main_tensors[0].ndim > 2 or name not in _SPATIAL_CORRUPTIONS,
        f"The shift {name!r} is for images and signals. For a table, use 'jitter'.",
    )
    minimum, maximum = sample.compute_channel_range()
    value_range = maximum - minimum
    generator = create_generator("cpu", 0)

    def corrupt_inputs(inputs: Inputs) -> Inputs:
        original = inputs.main_tensor
        scaled = (original.float() - minimum) / value_range.clamp_min(_MIN_RANGE)
        corrupted = scaled.clone()
        to_channels_first(corrupted).copy_(corruption(to_channels_first(scaled), generator))
        # Unmodified values are copied from the original, so that scaling adds no rounding error to them.
        result = torch.where(corrupted == scaled, original, minimum + value_range * corrupted)
        if not original.is_floating_point():
            result = result.round().clamp(0, 255)
        return inputs.replace_main_tensor(result.to(original.dtype))

    return sample.map_inputs(corrupt_inputs)


def _swap_values(sample: Sample, probability: float) -> Sample:
    """Replace each value, with `probability`, by a random input's value at the same position.

    Padding is neither replaced nor copied.
    """
    values, mask = _flatten_main_tensors(sample)
    # Drawn position by position, so that the amount of trailing padding changes no earlier draw.
    draws = torch.rand(*values.shape[::-1], 2, generator=create_generator("cpu", 0)).transpose(0, 1)
    source_rows = (draws[..., 0] * len(values)).long().clamp_max(len(values) - 1)
    is_selected = draws[..., 1] < probability
    is_swapped = is_selected & mask & mask.gather(0, source_rows)
    return _replace_main_tensors(sample, torch.where(is_swapped, values.gather(0, source_rows), values))


def _shuffle_tokens(sample: Sample) -> Sample:
    """Permute the tokens of each text, except for the first, the last and the padding."""
    tokens, mask = _flatten_main_tensors(sample)
    token_numbers = mask.cumsum(1)
    is_interior = mask & (token_numbers > 1) & (token_numbers < mask.sum(1, keepdim=True))
    # Random keys are below 1, so sorting moves the interior tokens to the front, in random order.
    sort_keys = torch.rand(tokens.shape, generator=create_generator("cpu", 0)).masked_fill(~is_interior, 2)
    is_interior_after_sort = is_interior.sort(dim=1, descending=True).values
    shuffled = tokens.gather(1, sort_keys.argsort(1))[is_interior_after_sort]
    return _replace_main_tensors(sample, tokens.masked_scatter(is_interior, shuffled))


def _rewire_sample(sample: Sample) -> Sample:
    """Redirect a random subset of each graph's edges to random target nodes of the same graph."""
    require(sample.first_group.graph_layout, "The shift 'rewire' supports only graphs. Choose another shift.")
    generator = create_generator("cpu", 0)

    def rewire_inputs(inputs: Inputs) -> Inputs:
        return inputs.replace_tensors(rewire_edges(inputs.tensors, _REWIRE_PROBABILITY, generator))

    return sample.map_inputs(rewire_inputs)


# The keys are the names that users pass as `unusual=`.
_GENERAL_CORRUPTIONS: dict[str, TensorCorruption] = {
    "gaussian_noise": _add_gaussian_noise,
    "invert_channel": _invert_channel,
    "jitter": _add_jitter,
    "outlier": _insert_outlier,
}
_SPATIAL_CORRUPTIONS: dict[str, TensorCorruption] = {
    "blur": _apply_blur,
    "darkness": _reduce_brightness,
    "compression": _apply_jpeg_compression,
    "occlusion": _apply_occlusion,
}
CORRUPTIONS: dict[str, Callable[[Sample], Sample]] = {
    **{
        name: partial(_apply_tensor_corruption, name, corruption)
        for name, corruption in (_GENERAL_CORRUPTIONS | _SPATIAL_CORRUPTIONS).items()
    },
    "swap_values": partial(_swap_values, probability=_SWAP_VALUES_PROBABILITY),
    "shuffle": _shuffle_tokens,
    "rewire": _rewire_sample,
    "swap_few": partial(_swap_values, probability=_SWAP_FEW_PROBABILITY),
}


def mix_corruptions(names: Sequence[str], sample: Sample) -> Sample:
    """Return `sample` with the corruption `names[i % len(names)]` applied to its input `i`."""
    stride = len(names)
    rows_by_corruption = [
        CORRUPTIONS[name](sample[offset::stride]).split_rows()
        for offset, name in enumerate(names[: len(sample)])
    ]
    rows = [rows_by_corruption[index % stride][index // stride] for index in range(len(sample))]
    return Sample.from_batches(rows, sample.labels)


def is_corruption_name(source: Any) -> bool:
    """Return whether `source` is a key of `CORRUPTIONS`, or "mix"."""
    return isinstance(source, str) and source in (*CORRUPTIONS, "mix")


def is_continuous(sample: Sample) -> bool:
    """Return whether the main tensor holds floats or uint8 pixels, not token ids or category codes."""
    tensor = sample.main_tensors[0]
    return tensor.is_floating_point() or (tensor.dtype == torch.uint8 and tensor.ndim > 2)


def _flatten_main_tensors(sample: Sample) -> tuple[Tensor, Tensor]:
    """Return the main tensors' values and a mask that is False at padding, as (sample_count, max_size)."""
    rows = sample.split_rows()
    values = pad_sequence([row.main_tensor[0].flatten() for row in rows], batch_first=True)
    mask = pad_sequence([_get_mask_or_ones(row).flatten() for row in rows], batch_first=True)
    if rows[0].padding_mask is None and not is_continuous(sample):
        mask &= ~_infer_trailing_padding(values, mask)
    return values, mask


def _replace_main_tensors(sample: Sample, values: Tensor) -> Sample:
    """Return `sample` with main tensors taken from `values`: the inverse of `_flatten_main_tensors`."""
    groups = []
    for indices, inputs in sample.groups:
        original = inputs.main_tensor
        replacement = values[indices, : original[0].numel()].view(original.shape)
        groups.append((indices, inputs.replace_main_tensor(replacement)))
    return Sample(groups, sample.labels)


def _get_mask_or_ones(inputs: Inputs) -> Tensor:
    mask = inputs.padding_mask
    return torch.ones_like(inputs.main_tensor, dtype=torch.bool) if mask is None else mask


def _infer_trailing_padding(token_ids: Tensor, mask: Tensor) -> Tensor:
    """Return a mask of each row's trailing run of the padding id, taken to be the most frequent last id."""
    last_ids = token_ids.gather(1, mask.sum(1, keepdim=True) - 1)
    padding_id = last_ids.flatten().mode().values
    may_be_padding = (token_ids == padding_id) | ~mask
    return may_be_padding.flip(1).cummin(1).values.flip(1)
