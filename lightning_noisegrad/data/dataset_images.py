"""Observing how a dataset decodes its image files: the format, the orientation and the `loader`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightning_noisegrad.data.dataset_transforms import find_largest_array, record_transforms
from lightning_noisegrad.data.datasets import unwrap_dataset
from lightning_noisegrad.data.image_conversion import (
    RawImage,
    are_images_close,
    get_image_size,
    infer_image_format,
    is_image,
)
from lightning_noisegrad.data.image_format import WHITE_LEVEL_8_BIT, ImageFormat
from lightning_noisegrad.data.image_reading import FileLoader, ImageHeader, ImageReader, read_header
from lightning_noisegrad.data.sample_sources import build_source_lookup
from lightning_noisegrad.errors import UnreadableError, log_fallback

_VERIFIED_FILE_COUNT = 5  # validation files that are decoded and compared with the dataset's result
_SEARCHED_FILE_COUNT = 200  # validation files whose headers are searched for a rotation and an aspect ratio
_TORCHVISION_LOADER_MODULE = "torchvision.datasets.folder"


@dataclass(frozen=True)
class DatasetFile:
    """A file of a dataset, with the index of its sample. `header` is None if Pillow cannot open it."""

    index: int
    path: Path
    header: ImageHeader | None


@dataclass(frozen=True)
class DatasetImages:
    """What was observed of a dataset's images.

    Attributes:
        reader: A reader in the dataset's format, or in the default format unless `is_reproduced`.
        is_reproduced: Whether `reader` returns what the dataset's transform receives or its `loader` returns.
        files: The files that were examined.
    """

    reader: ImageReader
    is_reproduced: bool
    files: list[DatasetFile]


def inspect_dataset_images(dataset: Any) -> DatasetImages:
    """Find a reader that decodes a few files as `dataset` does, which may, for example, swap channels."""
    loader = getattr(unwrap_dataset(dataset)[-1], "loader", None)
    loader = loader if callable(loader) else None
    searched_files = [file for file in _search_files(dataset) if file.header or loader]
    files = _select_verification_files(searched_files)
    raw_images, keyword = _collect_raw_images(dataset, files, loader)

    sizes = [get_image_size(image) for image in raw_images.values()]
    sizes = sizes or [file.header.size for file in files if file.header]
    shapes = {getattr(find_largest_array(dataset[file.index]), "shape", None) for file in files}
    size = max(sizes, key=_compute_aspect_ratio, default=None)
    default_format = ImageFormat(size=size, has_variable_shape=len(shapes) > 1)
    if not raw_images:
        return DatasetImages(ImageReader(default_format), False, files)

    formats = [infer_image_format(image) for image in raw_images.values()]
    # The format must hold every image: modes may be mixed, and dark floats understate their white level.
    image_format = max(formats, key=lambda candidate: (candidate.white_level, candidate.channel_count or 1))
    image_format = replace(image_format, keyword=keyword, size=size, has_variable_shape=len(shapes) > 1)
    headers = frozenset(file.header for file in searched_files if file.header)
    for reader in _list_candidate_readers(image_format, loader, headers):
        if all(_is_reproduced(reader, path, image) for path, image in raw_images.items() if path):
            return DatasetImages(reader, True, files)
    return DatasetImages(ImageReader(default_format), False, files)


def _search_files(dataset: Any) -> list[DatasetFile]:
    get_source = build_source_lookup(dataset)
    if not get_source(0):
        return []
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SEARCHED_FILE_COUNT).astype(int)).tolist()
    sources = {index: get_source(index) for index in indices}
    return [
        DatasetFile(index, path, read_header(path))
        for index, path in sources.items()
        if isinstance(path, Path) and path.is_file()
    ]


def _select_verification_files(files: list[DatasetFile]) -> list[DatasetFile]:
    """Return a few evenly spaced files, the least square one, and one with an EXIF rotation if any."""
    headers = {file: file.header for file in files if file.header}
    rotated = [file for file, header in headers.items() if header.has_exif_rotation]
    least_square = sorted(headers, key=lambda file: -_compute_aspect_ratio(headers[file].size))
    stride = 1 + len(files) // _VERIFIED_FILE_COUNT
    return list(dict.fromkeys(files[::stride] + rotated[:1] + least_square[:1]))


def _compute_aspect_ratio(size: tuple[int, int]) -> float:
    return max(size) / max(min(size), 1)


def _collect_raw_images(
    dataset: Any, files: list[DatasetFile], loader: FileLoader | None
) -> tuple[dict[Path | None, RawImage], str | None]:
    """Return the images before any transform by path, and the keyword under which they are passed.

    A dataset without files has its first image under the path None.
    """
    indices: dict[Path | None, int] = {file.path: file.index for file in files}
    raw_values = {}
    keyword = None
    for path, index in (indices or {None: 0}).items():
        record = record_transforms(dataset, index)
        if record:
            raw_values[path] = record.raw_value
            keyword = record.keyword
        elif loader and path:
            try:
                raw_values[path] = loader(str(path))
            except Exception as error:
                log_fallback(f"The dataset's `loader` is not used for {path}", error)
    return {path: value for path, value in raw_values.items() if is_image(value)}, keyword


def _list_candidate_readers(
    image_format: ImageFormat, loader: FileLoader | None, headers: frozenset[ImageHeader]
) -> list[ImageReader]:
    """Return readers that use Pillow with and without the EXIF orientation, then one that needs `loader`."""
    # torchvision's loader is Pillow's `convert("RGB")`, so calling it would only open each file again.
    is_redundant = getattr(loader, "__module__", None) == _TORCHVISION_LOADER_MODULE
    formats = [replace(image_format, applies_exif_orientation=applies) for applies in (True, False)]
    if loader and image_format.white_level != WHITE_LEVEL_8_BIT and any(h.is_lossy for h in headers):
        formats = []
    readers = [ImageReader(candidate, None if is_redundant else loader, headers) for candidate in formats]
    if loader:
        readers.append(ImageReader(replace(image_format, requires_loader=True), loader, headers))
    return readers


def _is_reproduced(reader: ImageReader, path: Path, expected: RawImage) -> bool:
    """Return whether `reader` decodes `path` to `expected`, and without its loader unless it requires it."""
    if isinstance(expected, Image.Image) and reader.format.mode in ("RGB", "RGBA"):
        expected = expected.convert(reader.format.mode)  # the transform of a dataset of mixed modes does so
    readers = [reader]
    if reader.loader and not reader.format.requires_loader:
        readers.append(replace(reader, loader=None))
    try:
        return all(are_images_close(expected, read_image(path)) for read_image in readers)
    except UnreadableError as error:
        log_fallback("A reader does not decode the dataset's files", error)
        return False
