"""Converting images between Pillow, NumPy and PyTorch, and between bit depths, channel counts and sizes.

Arrays have shape (height, width[, channels]), and tensors ([channels, ]height, width).
"""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_noisegrad.data.image_format import (
    WHITE_LEVEL_8_BIT,
    WHITE_LEVEL_16_BIT,
    WHITE_LEVEL_FLOAT,
    Container,
    ImageFormat,
)

RawImage = Image.Image | np.ndarray | Tensor

MODES_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_HIGH_BIT_DEPTH_MODE_PREFIXES = ("I", "F")
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow
_MAX_UNIT_RANGE_VALUE = 2  # floats that are nominally in [0, 1] overshoot, for example after resampling
_DECODER_TOLERANCE = 0.004  # about one 8-bit level, as a fraction of the largest value


def is_image(value: Any) -> bool:
    """Return whether `value` is a Pillow image, or a numeric array or tensor with 2 or 3 dimensions."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        return False
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray | Tensor) and value.ndim in (2, 3))


def to_array(image: Any) -> np.ndarray:
    """Return a Pillow image, array or tensor as an array with the same layout. bfloat16 becomes float32."""
    if not isinstance(image, Tensor):
        return np.asarray(image)
    return (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)


def compute_relative_difference(expected: Any, actual: Any) -> float:
    """Return the mean absolute difference as a fraction of the largest value, or infinity if shapes differ.

    NaN and infinite pixels count as 0.
    """
    expected_pixels = to_array(expected)
    actual_pixels = to_array(actual)
    if expected_pixels.shape != actual_pixels.shape or actual_pixels.dtype.kind not in "biuf":
        return math.inf
    expected_pixels = _zero_non_finite_pixels(expected_pixels.astype(float))
    difference = abs(expected_pixels - _zero_non_finite_pixels(actual_pixels)).mean()
    return float(difference / (abs(expected_pixels).max() or 1))


def are_images_close(expected: Any, actual: Any) -> bool:
    """Return whether two images are equal, up to the mean absolute difference between JPEG decoders."""
    return compute_relative_difference(expected, actual) <= _DECODER_TOLERANCE


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the mode of `image` has more than 8 bits per channel."""
    return image.mode.startswith(_HIGH_BIT_DEPTH_MODE_PREFIXES)


def get_image_size(image: RawImage) -> tuple[int, int]:
    """Return the (width, height) of `image`."""
    if isinstance(image, Image.Image):
        return image.size
    height, width = image.shape[-2:] if isinstance(image, Tensor) else image.shape[:2]
    return width, height


def infer_image_format(image: RawImage) -> ImageFormat:
    """Return the container, channels, dtype, white level and size of `image`."""
    pixels = _to_channels_last(image)
    container: Container = "tensor" if isinstance(image, Tensor) else "array"
    mode = None
    if isinstance(image, Image.Image):
        container = "pillow"
        mode = image.mode
    channel_count = pixels.shape[-1] if pixels.ndim == 3 else None
    white_level = _infer_white_level(pixels)
    if pixels.dtype.kind == "f" and (pixels < 0).any():  # measurements, which have no white level to scale to
        white_level = WHITE_LEVEL_FLOAT
    size = get_image_size(image)
    return ImageFormat(container, mode, channel_count, pixels.dtype.name, white_level, size=size)


def convert_image(image: RawImage, image_format: ImageFormat) -> RawImage:
    """Return `image` with the container, channels, dtype and white level of `image_format`.

    The result shares no memory with an array or tensor, since a transform may modify it in place.
    """
    if isinstance(image, Image.Image):
        if image.mode == image_format.mode:
            return image
        if not has_high_bit_depth(image):
            if image_format.mode and image_format.dtype == "uint8":
                return image.convert(image_format.mode)
            mode = MODES_BY_CHANNEL_COUNT.get(image_format.channel_count or 1, "RGB")
            image = image if image.mode == mode else image.convert(mode)
    pixels = np.atleast_3d(_to_channels_last(image))
    if image_format.mode and image_format.dtype in ("uint8", "bool"):
        return _to_pillow(_convert_bit_depth(pixels, "uint8", WHITE_LEVEL_8_BIT)).convert(image_format.mode)
    channel_count = image_format.channel_count or 1
    if pixels.dtype == np.uint8:  # Pillow then rounds the luma, as it does for a file
        pixels = _convert_channels(pixels, channel_count)
    pixels = _convert_bit_depth(pixels, image_format.dtype, image_format.white_level)
    pixels = _convert_channels(pixels, channel_count)
    return _to_container(pixels, image_format)


def crop_to_fit(image: RawImage, image_format: ImageFormat) -> RawImage:
    """Return `image`, which has `image_format`, resized and center-cropped to `image_format.size`."""
    assert image_format.size
    if isinstance(image, Image.Image):
        return ImageOps.fit(image, image_format.size)
    pixels = np.atleast_3d(_to_channels_last(image))
    channels = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), -1, 0)
    fitted_channels = [ImageOps.fit(Image.fromarray(channel), image_format.size) for channel in channels]
    resized = np.dstack([np.asarray(channel) for channel in fitted_channels])
    if pixels.dtype.kind in "iu":
        limits = np.iinfo(pixels.dtype)
        resized = resized.round().clip(limits.min, limits.max)
    return _to_container(resized.astype(pixels.dtype), image_format)


def _zero_non_finite_pixels(pixels: np.ndarray) -> np.ndarray:
    return np.nan_to_num(pixels, posinf=0, neginf=0)


def _to_channels_last(image: RawImage) -> np.ndarray:
    return to_array(image.movedim(0, -1) if isinstance(image, Tensor) and image.ndim == 3 else image)


def _to_pillow(pixels: np.ndarray) -> Image.Image:
    if pixels.shape[-1] not in MODES_BY_CHANNEL_COUNT:
        raise ValueError(f"Its pixels have (height, width, channels) {pixels.shape}, which no mode has.")
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _to_container(pixels: np.ndarray, image_format: ImageFormat) -> RawImage:
    """Return a copy of (height, width, channels) `pixels` in the container of `image_format`."""
    if image_format.container == "pillow":
        return _to_pillow(pixels.copy())
    if image_format.channel_count is None:
        pixels = pixels[..., 0]
    elif image_format.container == "tensor":
        pixels = np.moveaxis(pixels, -1, 0)
    return torch.from_numpy(pixels.copy()) if image_format.container == "tensor" else pixels.copy()


def _infer_white_level(pixels: np.ndarray) -> int:
    """Return the white level from the dtype, or else from the largest finite value."""
    if pixels.dtype == np.uint8:
        return WHITE_LEVEL_8_BIT
    if pixels.dtype.name in ("uint16", "int32"):  # Pillow's mode I holds 16-bit files as int32
        return WHITE_LEVEL_16_BIT
    maximum = pixels.max(initial=0, where=np.isfinite(pixels))
    if pixels.dtype.kind in "bf" and maximum <= _MAX_UNIT_RANGE_VALUE:
        return WHITE_LEVEL_FLOAT
    return WHITE_LEVEL_8_BIT if maximum <= WHITE_LEVEL_8_BIT else WHITE_LEVEL_16_BIT


def _convert_bit_depth(pixels: np.ndarray, dtype_name: str, white_level: int) -> np.ndarray:
    """Return `pixels` rescaled to `white_level`. An integer dtype has 0 in place of NaN and infinity."""
    dtype = np.dtype(dtype_name)
    if pixels.dtype.kind == dtype.kind == "f":
        # Floats outside [0, 1] are in the dataset's own unit already.
        is_unit_range = not ((pixels < 0) | (pixels > 1)).any()
        return pixels.astype(dtype, copy=False) * (white_level if is_unit_range else 1)
    if pixels.dtype.name == dtype_name:
        return pixels.astype(dtype, copy=False)  # in native byte order
    source_white_level = _infer_white_level(pixels)
    values = pixels.astype(np.result_type(dtype, np.float32))
    if dtype.kind == "f":
        return (values / (source_white_level / white_level)).astype(dtype, copy=False)
    # Values outside the range are compressed into it, not clipped.
    values = _zero_non_finite_pixels(values)
    minimum = min(0, values.min())
    maximum = max(source_white_level, values.max())
    return ((values - minimum) * (white_level / (maximum - minimum))).round().astype(dtype)


def _convert_channels(pixels: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert (height, width, channels) `pixels` between greyscale, RGB and RGBA."""
    source_count = pixels.shape[-1]
    if source_count == channel_count:
        return pixels
    if not {source_count, channel_count} <= MODES_BY_CHANNEL_COUNT.keys():
        raise ValueError(f"Its channel count is {source_count}, and the transform takes {channel_count}.")
    mode = MODES_BY_CHANNEL_COUNT[channel_count]
    if pixels.dtype == np.uint8:
        return np.atleast_3d(np.asarray(_to_pillow(pixels).convert(mode)))
    colors = pixels[..., :3] if source_count >= 3 else pixels[..., :1].repeat(3, axis=-1)
    if not mode.startswith("RGB"):
        luma = colors @ _LUMA_WEIGHTS[:, None]
        colors = (luma if pixels.dtype.kind == "f" else luma.round()).astype(pixels.dtype)
    if mode.endswith("A"):
        return np.dstack([colors, np.full_like(colors[..., 0], _infer_white_level(pixels))])
    return colors
