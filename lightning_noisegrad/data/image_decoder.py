"""Converting image files and raw pixels to samples, with the dataset's transforms or with the user's."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from lightning_noisegrad.data.dataset_images import DatasetFile, inspect_dataset_images
from lightning_noisegrad.data.dataset_transforms import (
    Transform,
    apply_transforms,
    find_largest_array,
    record_transforms,
)
from lightning_noisegrad.data.image_conversion import (
    RawImage,
    compute_relative_difference,
    crop_to_fit,
    get_image_size,
    is_image,
)
from lightning_noisegrad.data.image_format import ImageFormat
from lightning_noisegrad.data.image_reading import ImageReader
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.transform_probing import infer_transform_format
from lightning_noisegrad.errors import log_fallback

_CPU = torch.device("cpu")
_PROBE_SEED = 0
_MIN_IMPROVEMENT_FACTOR = 2  # a smaller gain may be chance, if the transform differs from that of the dataset


@dataclass(frozen=True)
class ImageDecoder:
    """Converts an image file or raw pixels to a sample like those of the validation dataset.

    Attributes:
        reader: Converts a source to what the first transform receives.
        transforms: The preprocessing, in order.
        expected_shape: The shape of the largest array of a validation sample, or None if it has no array.
        is_user_transform: Whether `transforms` is the user's `transform=`, and not the dataset's own.
    """

    reader: ImageReader
    transforms: tuple[Transform, ...]
    expected_shape: tuple[int, ...] | None
    is_user_transform: bool = False

    @property
    def format(self) -> ImageFormat:
        """What the first transform receives."""
        return self.reader.format

    @classmethod
    def from_dataset(cls, dataset: Any, example_sample: Any) -> Self | None:
        """Return a decoder with the transforms of `dataset`, which may be None.

        Return None unless they take images and do all the preprocessing, which is verified on a few files.
        """
        with use_global_seed(_PROBE_SEED, _CPU):
            record = record_transforms(dataset)
            if record is None or not is_image(record.raw_value):
                return None
            if not record.is_complete:
                cause = "it changes the result of its `transform`"
            else:
                images = inspect_dataset_images(dataset)
                if images.is_reproduced:
                    return cls(images.reader, record.transforms, _find_shape(example_sample))
                cause = "it changes the decoded files before its `transform`"
        log_fallback("Images are not preprocessed with the validation dataset's transforms", cause)
        return None

    @classmethod
    def from_transform(
        cls,
        transform: Transform,
        example_sample: Any,
        *,
        stored_format: ImageFormat | None = None,
        dataset: Any = None,
    ) -> Self:
        """Return a decoder that passes images to `transform` in the format that it is observed to take.

        Args:
            transform: A function of a Pillow image, array or tensor, or a Hugging Face image processor.
            example_sample: A validation sample, or one with the same shapes, dtypes and value range.
            stored_format: The format of the training run, which takes precedence over that of `dataset`.
            dataset: The validation dataset, which provides the orientation, the bit depth and the `loader`.

        Raises:
            SetupError: If `transform` raises for every format.
        """
        with use_global_seed(_PROBE_SEED, _CPU):
            images = inspect_dataset_images(dataset)
            default_format = stored_format or images.reader.format
            known_format = default_format if stored_format or images.is_reproduced else None
            image_format = infer_transform_format(transform, example_sample, known_format, default_format)
        reader = replace(images.reader, format=image_format)
        readers = [reader]
        if stored_format is None:
            readers += _list_alternative_readers(reader, known_format)
        decoders = [cls(candidate, (transform,), _find_shape(example_sample), True) for candidate in readers]
        if len(decoders) == 1 or not images.files:
            return decoders[0]
        return _select_closest_decoder(decoders, dataset, images.files)

    def __call__(self, source: Path | RawImage) -> Any:
        """Return the sample of a file, a Pillow image, an (H, W[, C]) array or a ([C, ]H, W) tensor.

        Arrays and tensors hold raw pixels: uint8, uint16, or floats in [0, 1]. Raise an `UnreadableError` if
        `source` cannot be decoded.
        """
        image = self.reader(source)
        sample = apply_transforms(self.transforms, image, self.format.keyword)
        if not self._needs_crop(get_image_size(image), sample):
            return sample
        # An array or a tensor is read again, since the transform may have modified it in place.
        image = image if self.format.container == "pillow" else self.reader(source)
        return apply_transforms(self.transforms, crop_to_fit(image, self.format), self.format.keyword)

    def _needs_crop(self, size: tuple[int, int], sample: Any) -> bool:
        """Return whether the transforms need an image of the validation images' size, and not of `size`."""
        if self.format.size in (None, size) or self.format.has_variable_shape:
            return False
        shape = _find_shape(sample)
        if shape is None or self.expected_shape in (None, shape):
            return False
        return not self.is_user_transform or size[::-1] in (shape[-2:], shape[:2])


def _find_shape(sample: Any) -> tuple[int, ...] | None:
    array = find_largest_array(sample)
    return None if array is None else tuple(array.shape)


def _list_alternative_readers(reader: ImageReader, dataset_format: ImageFormat | None) -> list[ImageReader]:
    """Return the readers that a user's transform may need in place of `reader`, which only files can tell."""
    readers = []
    if dataset_format and dataset_format != reader.format:  # an example of low contrast misleads the probe
        readers.append(replace(reader, format=dataset_format))
    if dataset_format is None:
        readers.append(replace(reader, format=replace(reader.format, applies_exif_orientation=False)))
    if reader.format.requires_loader:  # the transform may repeat what the loader does, such as a channel swap
        for applies in (True, False):
            pillow_format = replace(reader.format, requires_loader=False, applies_exif_orientation=applies)
            readers.append(ImageReader(pillow_format))
    return readers


def _select_closest_decoder[T: ImageDecoder](decoders: list[T], dataset: Any, files: list[DatasetFile]) -> T:
    """Return the first decoder, unless another reproduces the dataset's samples of `files` much better."""
    with use_global_seed(_PROBE_SEED, _CPU):
        expected = [find_largest_array(dataset[file.index]) for file in files]

    def compute_difference(decoder: T) -> float:
        try:
            with use_global_seed(_PROBE_SEED, _CPU):
                actual = [find_largest_array(decoder(file.path)) for file in files]
            return max(map(compute_relative_difference, expected, actual))
        except Exception as error:
            log_fallback(f"`transform` does not reproduce the dataset from {decoder.format}", error)
            return math.inf

    differences = [compute_difference(decoder) for decoder in decoders]
    limit = _MIN_IMPROVEMENT_FACTOR * min(differences)
    return next(decoder for decoder, value in zip(decoders, differences, strict=True) if value <= limit)
