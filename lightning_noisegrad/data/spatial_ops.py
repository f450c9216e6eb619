"""Operations on images and signals of shape (batch_size, channels, *spatial), in any number of dimensions."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import Tensor

# A 3-D batch within these limits holds greyscale images, not multichannel signals.
_MIN_IMAGE_SIDE = 8
_MAX_IMAGE_ASPECT_RATIO = 2

_IMAGE_CHANNEL_COUNTS = (1, 3, 4)  # greyscale, RGB, RGBA
_INTERPOLATION_MODES = ("linear", "bilinear", "trilinear")


def infer_channel_dim(batch: Tensor) -> int | None:
    """Return the dimension of a batch's channels, or of a table's features.

    Return None if there is none, as for greyscale images of shape (batch_size, height, width).
    """
    if batch.ndim == 3:
        short_side, long_side = min(batch.shape[1:]), max(batch.shape[1:])
        if short_side >= _MIN_IMAGE_SIDE and long_side <= _MAX_IMAGE_ASPECT_RATIO * short_side:
            return None
        return 1 if batch.shape[1] <= batch.shape[2] else 2
    if (
        batch.ndim > 3
        and batch.shape[-1] in _IMAGE_CHANNEL_COUNTS
        and batch.shape[1] > max(_IMAGE_CHANNEL_COUNTS)
    ):
        return batch.ndim - 1
    return 1 if batch.ndim > 1 else None


def to_channels_first(batch: Tensor) -> Tensor:
    """Return a view of `batch` with shape (batch_size, channels, *spatial)."""
    channel_dim = infer_channel_dim(batch)
    return batch[:, None] if channel_dim is None else batch.movedim(channel_dim, 1)


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Linearly interpolate the 1 to 3 spatial dimensions of `maps` to `size`."""
    return F.interpolate(maps, tuple(size), mode=_INTERPOLATION_MODES[len(size) - 1])


def apply_gaussian_blur(batch: Tensor, sigma: float) -> Tensor:
    """Blur the spatial dimensions of a CPU `batch`, in float32. `sigma` is in pixels or time steps."""
    spatial_dims = range(2, batch.ndim)
    return torch.from_numpy(gaussian_filter(batch.float().numpy(), sigma, axes=spatial_dims, truncate=3))


def apply_adaptive_avg_pool(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Average-pool the last `len(size)` dimensions of `batch` to `size`.

    This uses matrix products, because MPS implements adaptive pooling only for sizes that divide evenly.
    """
    for dim, output_size in enumerate(size, -len(size)):
        pooling_matrix = _get_pooling_matrix(batch.shape[dim], output_size, batch.device, batch.dtype)
        batch = (batch.movedim(dim, -1) @ pooling_matrix).movedim(-1, dim)
    return batch


@lru_cache(maxsize=64)
def _get_pooling_matrix(
    input_size: int, output_size: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    return F.adaptive_avg_pool1d(torch.eye(input_size), output_size).to(device, dtype)
