"""One grayscale image, saved in several file formats, bit depths and orientations."""

from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

GRAY_PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
_GRAY_PIXELS_16_BIT = GRAY_PIXELS.astype(np.uint16) * 257
_ROTATION_EXIF = Image.Exif()
_ROTATION_EXIF[ExifTags.Base.Orientation] = 6  # display rotated by 90° clockwise
IMAGE_WRITERS = {
    "plain.png": lambda path: Image.fromarray(GRAY_PIXELS).save(path),
    "rgba.png": lambda path: Image.fromarray(GRAY_PIXELS).convert("RGBA").save(path),
    "16 bits.png": lambda path: Image.fromarray(_GRAY_PIXELS_16_BIT).save(path),
    "16 bits, big-endian.tif": lambda path: Image.fromarray(_GRAY_PIXELS_16_BIT.astype(">u2")).save(path),
    "floats.tif": lambda path: Image.fromarray(GRAY_PIXELS / np.float32(255)).save(path),
    "rotated.png": lambda path: Image.fromarray(GRAY_PIXELS).rotate(90).save(path, exif=_ROTATION_EXIF),
    "rare.tga": lambda path: Image.fromarray(GRAY_PIXELS).save(path),
}


def write_gray_image(filename, directory="new"):
    """Write the image with `IMAGE_WRITERS[filename]`, and return its path."""
    Path(directory).mkdir(exist_ok=True)
    path = Path(directory, filename)
    IMAGE_WRITERS[filename](path)
    return path


def build_scaling_transform(max_value):
    """Return a transform from an image to a (channels, height, width) tensor, divided by `max_value`."""

    def transform_image(image):
        return torch.from_numpy(np.atleast_3d(np.array(image)) / np.float32(max_value)).movedim(-1, 0)

    return transform_image
