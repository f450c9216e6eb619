"""Finding the format in which a transform takes images, by calling it on a synthetic image in each format."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from lightning_noisegrad.data.dataset_transforms import Transform, apply_transforms, find_largest_array
from lightning_noisegrad.data.image_conversion import MODES_BY_CHANNEL_COUNT, convert_image, to_array
from lightning_noisegrad.data.image_format import (
    WHITE_LEVEL_8_BIT,
    WHITE_LEVEL_16_BIT,
    WHITE_LEVEL_FLOAT,
    Container,
    ImageFormat,
)
from lightning_noisegrad.errors import SetupError, log_fallback

_FORMS: tuple[tuple[Container, str, int, str | None], ...] = (  # container, dtype, white level, keyword
    ("pillow", "uint8", WHITE_LEVEL_8_BIT, None),
    ("array", "uint8", WHITE_LEVEL_8_BIT, None),
    ("array", "uint8", WHITE_LEVEL_8_BIT, "image"),
    ("tensor", "uint8", WHITE_LEVEL_8_BIT, None),
    ("tensor", "float32", WHITE_LEVEL_FLOAT, None),
    ("pillow", "uint16", WHITE_LEVEL_16_BIT, None),
    ("array", "uint16", WHITE_LEVEL_16_BIT, None),
    ("array", "uint16", WHITE_LEVEL_16_BIT, "image"),
    ("tensor", "uint16", WHITE_LEVEL_16_BIT, None),
    ("array", "float32", WHITE_LEVEL_FLOAT, None),
    ("array", "float32", WHITE_LEVEL_FLOAT, "image"),
)
# The probe has full contrast, so its output's range is usually the example's or more. A wrong bit depth
# changes the ratio of the two by a factor of 255 or more.
_MIN_RANGE_RATIO = 1 / 8
_MAX_RANGE_RATIO = 64
_DEFAULT_PROBE_SIZE = (256, 256)
_MAX_REPORTED_ERRORS = 3


def infer_transform_format(
    transform: Transform, example_sample: Any, known_format: ImageFormat | None, default_format: ImageFormat
) -> ImageFormat:
    """Return the first format for which the output of `transform` is most like `example_sample`.

    Args:
        transform: A function of one image.
        example_sample: A sample with the expected shape, dtype and value range.
        known_format: The format to try first, or None.
        default_format: Provides the fields that do not depend on the transform, such as the orientation.

    Raises:
        SetupError: If `transform` raises for every format.
    """
    example = find_largest_array(example_sample)
    example = None if example is None else to_array(example)
    size = default_format.size or _infer_probe_size(example)
    mismatches = {}
    errors = []
    for candidate in dict.fromkeys(_iter_candidates(example, known_format, default_format)):
        try:
            output = apply_transforms([transform], _create_probe(candidate, size), candidate.keyword)
        except Exception as error:
            log_fallback(f"`transform` does not accept {candidate}", error)
            errors.append(error)
            continue
        mismatches[candidate] = _compute_mismatch(find_largest_array(output), example)
        if not any(mismatches[candidate]):
            break
    if mismatches:
        return min(mismatches, key=mismatches.__getitem__)
    messages = list(dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors))
    raise SetupError(
        "`transform` accepts neither a PIL image, nor an array, nor a tensor. Pass a function from one image "
        f"to the model's input. It raised {'; '.join(messages[:_MAX_REPORTED_ERRORS])}"
    ) from errors[0]


def _iter_candidates(
    example: np.ndarray | None, known_format: ImageFormat | None, default_format: ImageFormat
) -> Iterator[ImageFormat]:
    forms = list(_FORMS)
    channel_counts = [3, 1]
    if example is not None:
        channel_counts.insert(0, min(example.shape[-3:]) if example.ndim >= 3 else 1)
    if known_format:
        yield known_format
        yield replace(known_format, keyword=None)
        channel_counts.insert(0, known_format.channel_count or 1)
        forms.sort(key=lambda form: form[1] != known_format.dtype)
    for channel_count, (container, dtype, white_level, keyword) in product(channel_counts, forms):
        mode = None
        if container == "pillow":
            mode = (MODES_BY_CHANNEL_COUNT if dtype == "uint8" else {1: "I;16"}).get(channel_count)
            if mode is None:
                continue
        candidate = replace(
            default_format,
            container=container,
            mode=mode,
            channel_count=channel_count,
            dtype=dtype,
            white_level=white_level,
            keyword=keyword,
        )
        if channel_count > 1 or container == "tensor":
            yield candidate
        else:
            yield replace(candidate, channel_count=None)
            if container == "array":
                yield candidate


def _infer_probe_size(example: np.ndarray | None) -> tuple[int, int]:
    if example is None or example.ndim < 2:
        return _DEFAULT_PROBE_SIZE
    is_channels_last = example.ndim == 3 and example.shape[-1] < example.shape[0]
    height, width = example.shape[:2] if is_channels_last else example.shape[-2:]
    return width, height


def _create_probe(image_format: ImageFormat, size: tuple[int, int]) -> Any:
    """Return black and white quadrants, which keep their contrast under resizing and center crops."""
    width, height = size
    is_white = (np.arange(height) < height // 2)[:, None] ^ (np.arange(width) < width // 2)
    pixels = is_white.astype(np.uint8)[..., None].repeat(image_format.channel_count or 1, axis=-1)
    return convert_image(pixels * WHITE_LEVEL_8_BIT, image_format)


def _compute_mismatch(output: Any, example: np.ndarray | None) -> tuple[float, ...]:
    """Return the ways in which `output` differs from `example`, most significant first."""
    if example is None:
        return ()
    if output is None:
        return (math.inf,)
    pixels = to_array(output)
    output_range = _compute_range(pixels)
    example_range = _compute_range(example)
    range_error = 0.0
    if example_range and not _MIN_RANGE_RATIO <= output_range / example_range <= _MAX_RANGE_RATIO:
        # Rounded, so that formats with equal ranges keep their order of preference.
        range_error = round(abs(math.log(output_range / example_range))) if output_range else math.inf
    return (
        (pixels.dtype.kind == "f") != (example.dtype.kind == "f"),
        range_error,
        pixels.ndim != example.ndim,
        sum(actual != expected for actual, expected in zip(pixels.shape, example.shape, strict=False)),
    )


def _compute_range(pixels: np.ndarray) -> float:
    finite = pixels[np.isfinite(pixels)]
    return float(finite.max()) - float(finite.min()) if finite.size else 0.0
