"""Reading image files with Pillow or with a dataset's `loader`, for any mode, bit depth or orientation."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from lightning_noisegrad.data.image_conversion import (
    RawImage,
    convert_image,
    has_high_bit_depth,
    infer_image_format,
    is_image,
)
from lightning_noisegrad.data.image_discovery import describe_non_image_file, is_image_file
from lightning_noisegrad.data.image_format import WHITE_LEVEL_16_BIT, ImageFormat
from lightning_noisegrad.errors import UnreadableError, log_fallback

FileLoader = Callable[[str], Any]

_TRANSPOSITIONS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GREYSCALE_8_BIT = ImageFormat(mode="L", channel_count=None)
_GREYSCALE_16_BIT = ImageFormat("pillow", "I;16", None, "uint16", WHITE_LEVEL_16_BIT)
_LAYOUT_FIELDS = ("container", "channel_count", "dtype")
_LOADER_REMEDY = "Scan a `Dataset` that reads the files with the validation dataset's `loader`."


@dataclass(frozen=True)
class ImageHeader:
    """What Pillow knows of a file without decoding it.

    Attributes:
        size: The stored (width, height).
        has_exif_rotation: Whether its EXIF orientation rotates or mirrors it.
        has_high_bit_depth: Whether it has more than 8 bits per channel.
        is_lossy: Whether Pillow drops bits or bands of it, as of a 16-bit RGB file.
    """

    size: tuple[int, int]
    has_exif_rotation: bool
    has_high_bit_depth: bool
    is_lossy: bool


def read_header(path: Path) -> ImageHeader | None:
    """Return None if Pillow cannot open the file. The dataset's `loader` may still be able to."""
    try:
        with Image.open(path) as image:
            is_lossy = _is_lossy(image)
            has_rotation = _find_transposition(image) is not None
            return ImageHeader(image.size, has_rotation, is_lossy or has_high_bit_depth(image), is_lossy)
    except Exception as error:  # Pillow's plugins raise many types for a header that they do not support
        log_fallback(f"Only a dataset's `loader` can read {path}", error)
        return None


@dataclass(frozen=True)
class ImageReader:
    """Converts a file, Pillow image, array or tensor to what the transform receives.

    Attributes:
        format: The format of the result.
        loader: The dataset's function from a path to an image, as `ImageFolder.loader`.
        loader_headers: The headers of files that the dataset reads with `loader`.
    """

    format: ImageFormat
    loader: FileLoader | None = None
    loader_headers: frozenset[ImageHeader] = frozenset()

    def __call__(self, source: Path | RawImage) -> RawImage:
        """Raise an `UnreadableError` if `source` cannot be decoded, or not as the dataset would decode it."""
        try:
            image = self._read_source(source)
            if self.format.requires_loader and isinstance(source, Path) and self._is_in_format(image):
                return image  # the floats of a loader are not rescaled, however dark the image is
            return convert_image(image, self.format)
        except Exception as error:
            raise UnreadableError(self._describe_error(source, error)) from error

    def _is_in_format(self, image: RawImage) -> bool:
        if isinstance(image, Image.Image):
            return image.mode == self.format.mode
        actual = infer_image_format(image)
        return all(getattr(actual, name) == getattr(self.format, name) for name in _LAYOUT_FIELDS)

    def _read_source(self, source: Path | RawImage) -> RawImage:
        if not isinstance(source, Path | Image.Image):
            if not is_image(source):
                raise ValueError("An array must be (height, width[, channels]), a tensor channels-first.")
            return source
        if self.format.requires_loader and not self.loader:
            raise UnreadableError(f"Pillow does not reproduce the validation images. {_LOADER_REMEDY}")
        if isinstance(source, Path):
            return self._read_with_loader(source) if self.loader else self._read_with_pillow(source)
        image = self._apply_orientation(source.copy())
        return self._load_copy(image, ".png") if self.format.requires_loader else image

    def _read_with_pillow(self, path: Path) -> Image.Image:
        with Image.open(path) as image:
            if self.format.white_level == WHITE_LEVEL_16_BIT and _is_lossy(image):
                raise UnreadableError(f"Pillow drops some of its bits or bands. {_LOADER_REMEDY}")
            image.load()
            return self._apply_orientation(image)

    def _read_with_loader(self, path: Path) -> RawImage:
        """Return the result of `loader`, unless it might clip the file or ignore its orientation."""
        assert self.loader
        header = read_header(path)
        if header is None or header.is_lossy:
            return self.loader(str(path))
        has_other_bit_depth = self._has_other_bit_depth(header.has_high_bit_depth)
        if self.format.requires_loader:
            if has_other_bit_depth:
                return self._load_copy(self._read_with_pillow(path), path.suffix)
            return self.loader(str(path))
        if has_other_bit_depth or header.has_exif_rotation:
            return self._read_with_pillow(path)
        try:
            return self.loader(str(path))
        except Exception as error:
            log_fallback(f"Pillow reads {path} in place of the dataset's `loader`", error)
            return self._read_with_pillow(path)

    def _has_other_bit_depth(self, is_high: bool) -> bool:
        """Return whether the files of `loader` have another bit depth, which Pillow can write."""
        headers = self.loader_headers
        return bool(headers) and all(h.has_high_bit_depth != is_high and not h.is_lossy for h in headers)

    def _load_copy(self, image: Image.Image, suffix: str) -> RawImage:
        """Return the result of `loader` for a lossless copy of `image` at the bit depth of its own files."""
        assert self.loader
        copy: Any = image.convert("RGB") if image.mode == "CMYK" else image  # which PNG cannot store
        if self._has_other_bit_depth(has_high_bit_depth(image)):
            copy = convert_image(image, _GREYSCALE_8_BIT if has_high_bit_depth(image) else _GREYSCALE_16_BIT)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "image.tif" if suffix.lower() in (".tif", ".tiff") else "image.png")
            copy.save(path, compress_level=0)
            return deepcopy(self.loader(str(path)))  # a lazy loader must read the file before it is deleted

    def _apply_orientation(self, image: Image.Image) -> Image.Image:
        transposition = _find_transposition(image) if self.format.applies_exif_orientation else None
        if transposition is None:
            return image
        upright = image.transpose(transposition)
        upright.info = {}  # without the orientation, a transform that applies it does not rotate again
        if "transparency" in image.info:
            upright.info["transparency"] = image.info["transparency"]
        return upright

    def _describe_error(self, source: Path | RawImage, error: Exception) -> str:
        if not isinstance(source, Path):
            shape = source.size if isinstance(source, Image.Image) else tuple(np.shape(source))
            return f"The {type(source).__name__} of size {shape} cannot be read as an image. {error}"
        if isinstance(error, UnreadableError):
            return f"The image {str(source)!r} cannot be read. {error}"
        if self.loader or is_image_file(source):
            return f"The image {str(source)!r} cannot be read. Repair or remove it. {error}"
        return describe_non_image_file(source)


def _find_transposition(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that makes `image` upright, or None if its EXIF orientation asks for none.

    `ImageOps.exif_transpose` also serializes the other tags, and raises if one of them is damaged.
    """
    try:
        # The base class's method reads only the header, while the PNG override decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        return _TRANSPOSITIONS_BY_ORIENTATION.get(orientation)
    except Exception as error:
        log_fallback("An image's EXIF orientation is ignored", error)
        return None


def _is_lossy(image: Any) -> bool:
    """Return whether decoding the unloaded `image` drops bits or bands."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > len(image.getbands()):
            return True
        has_16_bits = 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    else:
        has_16_bits = any(";16B" in str(tile.args) for tile in image.tile)
    return has_16_bits and not has_high_bit_depth(image)
