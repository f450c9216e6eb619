"""Decoding and transforming one raw item, such as a file, a text or a table's row, into a sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_noisegrad.data.batch_template import BatchTemplate
from lightning_noisegrad.data.dataset_transforms import Transform, list_arrays
from lightning_noisegrad.data.datasets import get_sample_fields
from lightning_noisegrad.data.image_decoder import ImageDecoder
from lightning_noisegrad.data.image_discovery import describe_non_image_file, is_image_file
from lightning_noisegrad.data.image_format import ImageFormat
from lightning_noisegrad.data.item_kinds import find_main_key, get_item_kind, has_image_layout, is_array
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.sample_template import rebuild_container
from lightning_noisegrad.data.table_decoder import TableFormat, describe_invalid_cells, parse_number
from lightning_noisegrad.data.table_reading import is_missing
from lightning_noisegrad.data.text_decoder import TextDecoder, TextFormat, select_text_columns
from lightning_noisegrad.data.tokenizers import find_tokenizer, is_tokenizer
from lightning_noisegrad.errors import SetupError, UnreadableError, log_fallback, require

_QUOTED_TEXT_LENGTH = 40


@dataclass(frozen=True)
class ItemDecoder:
    """Converts items as the training run did.

    Attributes:
        template: The form of the validation samples, or None if it is unknown.
        transforms: The user's `transform=` by item kind.
        dataset: The validation dataset, if it is available.
        dataset_image_decoder: Its own preprocessing of images, for when `transforms` has none.
        limit_length: Returns the greatest token count that the model takes, up to its argument.
        is_padded_by_collate: Whether the samples of texts have no padding until `collate_fn` adds it.
    """

    template: BatchTemplate | None
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    image_format: ImageFormat | None = None
    text_format: TextFormat = field(default_factory=TextFormat)
    table_format: TableFormat = field(default_factory=TableFormat)
    dataset: Any = None
    dataset_image_decoder: ImageDecoder | None = None
    limit_length: Callable[[int], int] = int
    is_padded_by_collate: bool = False

    def __call__(self, item: Any) -> Any:
        """Return the sample of `item`. Raise an `UnreadableError` if its input is missing or damaged."""
        if is_missing(item):
            raise UnreadableError("The input is missing. Fill it in or remove it.")
        if isinstance(item, Path | Image.Image):
            return self._decode_image(item)
        if isinstance(item, str):
            return self._decode_text(item)
        if is_array(item):
            return self._decode_array(item)
        if isinstance(item, Mapping) and get_item_kind(item) == "row":
            return self._decode_row(item)
        return self._decode_main_field(item)

    def select_route(self, item: Any) -> str:
        """Return the kind as which `item` is decoded. Pixels are images, and a row may stand for its text."""
        kind = get_item_kind(item)
        if kind == "row" and self.reads_text_rows:
            return "text"
        if kind == "array" and any(map(self.is_raw_image, list_arrays(item))):
            return "image"
        return kind

    def decode_pixels(self, pixels: np.ndarray) -> Any:
        """Return the sample of an 8-bit image of shape (height, width, channels)."""
        if self._collate_decodes_images:
            return self._decode_image(Image.fromarray(pixels))
        return self.image_decoder(pixels)

    def find_image_format(self) -> ImageFormat | None:
        """Return what the image transform takes, or None if there is no such transform."""
        if self._collate_decodes_images:
            example = self._find_raw_image()
            return ImageFormat(size=example.size) if isinstance(example, Image.Image) else None
        if not self._has_image_transform:
            return None
        try:
            return self.image_decoder.format
        except SetupError as error:
            log_fallback("The detector stores no image format", error)
            return None

    @property
    def reads_numeric_rows(self) -> bool:
        """Whether rows go to `decode_table`, since no transform and no `collate_fn` takes them."""
        return not ("row" in self.transforms or self.reads_text_rows or self._is_collated_raw("row"))

    @property
    def reads_text_rows(self) -> bool:
        """Whether a row stands for the texts in it."""
        if "row" in self.transforms:
            return False
        return self.can_decode_text

    @property
    def can_decode_text(self) -> bool:
        """Whether a transform or `collate_fn` takes texts."""
        return "text" in self.transforms or self._is_collated_raw("text")

    @cached_property
    def example_sample(self) -> Any:
        """A validation sample, or a row of a batch if `collate_fn` decodes the samples."""
        if self.template is None:
            return None
        has_decoded_sample = self.template.collate and list_arrays(self.template.raw_sample)
        return self.template.raw_sample if has_decoded_sample else self.template.row

    @cached_property
    def image_decoder(self) -> ImageDecoder:
        """The decoder of the user's transform, or else that of the validation dataset."""
        transform = self.transforms.get("image", self.transforms.get("array"))
        if transform:
            return ImageDecoder.from_transform(
                transform, self.example_sample, stored_format=self.image_format, dataset=self.dataset
            )
        if self.dataset_image_decoder is None:
            raise SetupError(
                "The inputs are images, and there is no validation dataset whose `transform` attribute does "
                "all of their preprocessing. Pass `transform=`, which maps a PIL image to the model's input."
            )
        return self.dataset_image_decoder

    def is_raw_image(self, array: Any) -> bool:
        """Return whether `array` holds pixels that `image_decoder` should convert."""
        if not (isinstance(array, Tensor | np.ndarray) and has_image_layout(array)):
            return False
        if str(array.dtype).endswith(("uint8", "uint16")):
            return "array" in self.transforms or self._dataset_converts_pixels
        return "array" in self.transforms and self.image_format is not None and bool(array.min() >= 0)

    @cached_property
    def _dataset_converts_pixels(self) -> bool:
        arrays = list_arrays(self.example_sample)
        return bool(self.dataset_image_decoder) and torch.as_tensor(arrays[0]).is_floating_point()

    @cached_property
    def _text_decoder(self) -> Callable[..., Any]:
        transform = self.transforms["text"]
        if not is_tokenizer(transform):
            return transform
        text_format = self.text_format
        if self.is_padded_by_collate:
            text_format = replace(text_format, padded_length=None)
        return TextDecoder(transform, text_format, self.limit_length)

    @cached_property
    def _collated_raw_kind(self) -> str | None:
        """The kind of the validation samples if `collate_fn` decodes them itself."""
        if self.template is None or self.template.collate is None:
            return None
        sample = self.template.raw_sample
        kind = get_item_kind(sample)
        if kind == "row" and any(isinstance(value, str) for value in select_text_columns(sample).values()):
            return "text"
        return kind

    def _is_collated_raw(self, kind: str) -> bool:
        return self._collated_raw_kind == kind

    @cached_property
    def _collate_tokenizes_texts(self) -> bool:
        if not (self.template and self._is_collated_raw("text")):
            return False
        return self.transforms.get("text") in (None, find_tokenizer(self.template.collate))

    @property
    def _has_image_transform(self) -> bool:
        return bool(self.dataset_image_decoder or self.transforms.keys() & {"image", "array"})

    @property
    def _collate_decodes_images(self) -> bool:
        return self._is_collated_raw("image") and not self.transforms.keys() & {"image", "array"}

    def _find_raw_image(self) -> Path | Image.Image:
        assert self.template is not None
        fields = get_sample_fields(self.template.raw_sample).values()
        return next(value for value in fields if isinstance(value, Path | Image.Image))

    def _decode_image(self, source: Path | Image.Image) -> Any:
        if not self._collate_decodes_images:
            if isinstance(source, Path) and not self._has_image_transform:
                require(is_image_file(source), describe_non_image_file(source))
            return self.image_decoder(source)
        example = self._find_raw_image()
        if isinstance(example, Path):
            return source
        if isinstance(source, Image.Image):
            return source.convert(example.mode)
        with Image.open(source) as image:
            return image.convert(example.mode)

    def _decode_text(self, *texts: str) -> Any:
        reads_pairs = len(self.text_format.column_names) == 2
        if self._collate_tokenizes_texts and len(texts) == 1 and not reads_pairs:
            return self._truncate_texts(*texts)[0]
        require(
            "text" in self.transforms,
            f"The inputs are strings, such as {texts[0][:_QUOTED_TEXT_LENGTH]!r}, that name no built-in "
            "shift, image or folder. If they are texts, pass `transform=tokenizer`.",
        )
        return self._text_decoder(*texts)

    def _truncate_texts(self, *texts: str) -> Sequence[str]:
        """Cut `texts` at the token limit, since `collate_fn` may tokenize without truncation."""
        decoder = self._text_decoder if "text" in self.transforms else None
        return decoder.truncate_texts(*texts) if isinstance(decoder, TextDecoder) else texts

    def _decode_array(self, array: Any) -> Any:
        if self.is_raw_image(array):
            return self.image_decoder(array)
        if "array" not in self.transforms:
            return array
        require(
            self.image_format is None,
            "`transform=` is given, but the inputs are not raw pixels: they have negative values, or another "
            "layout than (height, width, channels) arrays and (channels, height, width) tensors. If they are "
            "already preprocessed, leave out `transform=`.",
        )
        return self.transforms["array"](array)

    def _decode_main_field(self, sample: Any) -> Any:
        """Decode the image, the largest array or the first field, and keep the labels."""
        if not isinstance(sample, Mapping | tuple | list) or len(sample) == 0:
            require("array" not in self.transforms, f"`transform=` cannot be applied to a {type(sample)}.")
            return sample
        fields = get_sample_fields(sample)
        key = find_main_key(fields) if isinstance(sample, Mapping) else 0
        decoded = self(fields[key])
        if decoded is fields[key]:
            return sample
        if isinstance(decoded, Mapping):
            return {
                **decoded,
                **_select_labels(fields if isinstance(sample, Mapping) else _get_label_field(fields)),
            }
        fields[key] = decoded
        return fields if isinstance(sample, Mapping) else rebuild_container(sample, list(fields.values()))

    def _decode_row(self, row: Mapping[str, Any]) -> Any:
        if "row" in self.transforms:
            sample = self.transforms["row"](dict(row))
        elif self._is_validation_row(row):
            return self._convert_validation_row(row)
        else:
            sample = self._decode_text(*self._select_texts(row))
        labels = _select_labels(row)
        if isinstance(sample, Mapping):
            return {**labels, **sample}
        return sample if isinstance(sample, tuple) else (sample, *labels.values())

    def _is_validation_row(self, row: Mapping[str, Any]) -> bool:
        """Return whether `collate_fn` takes rows, and raise if `row` lacks a value that it reads."""
        sample = self.template.raw_sample if self.template else None
        if not (
            self._is_collated_raw("row") or (self._collate_tokenizes_texts and isinstance(sample, Mapping))
        ):
            return False
        keys = self._validation_row_keys
        missing_keys = [key for key in keys if key not in row]
        if missing_keys and self._collate_tokenizes_texts:
            return False
        require(not missing_keys, f"The table lacks the feature columns {missing_keys}. It has {list(row)}.")
        return True

    @cached_property
    def _validation_row_keys(self) -> list[Any]:
        """The columns that `collate_fn` reads."""
        sample = self.template.raw_sample if self.template else {}
        known_names = self.text_format.column_names or self.table_format.column_names
        if known_names and set(known_names) <= sample.keys():
            return list(known_names)
        return [key for key in select_text_columns(sample) or sample if key not in LABEL_NAMES]

    def _convert_validation_row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return `row` with the types of a validation sample, for `collate_fn`."""
        assert self.template is not None
        keys = self._validation_row_keys
        _check_cells(row, keys)
        sample = self.template.raw_sample
        numbers = {
            key: parse_number(row[key])
            for key in keys
            if isinstance(row[key], str) and not isinstance(sample[key], str)
        }
        invalid_keys = [key for key, number in numbers.items() if is_missing(number)]
        if invalid_keys:
            raise UnreadableError(describe_invalid_cells(invalid_keys))
        text_keys = [key for key in keys if key in self.text_format.column_names]
        texts = self._truncate_texts(*(str(row[key]) for key in text_keys)) if text_keys else ()
        cells = {key: value for key, value in row.items() if not (key in LABEL_NAMES and is_missing(value))}
        return cells | numbers | dict(zip(text_keys, texts, strict=True))

    def _select_texts(self, row: Mapping[str, Any]) -> list[str]:
        keys = list(self.text_format.column_names)
        missing_keys = [key for key in keys if key not in row]
        if missing_keys == keys:  # a table with its own names, such as another public dataset
            keys = list(select_text_columns(row)) or [key for key in row if is_missing(row[key])][:1]
        else:
            require(not missing_keys, f"The table lacks the text columns {missing_keys}. It has {list(row)}.")
        takes_pairs = len(self.text_format.column_names) == 2 or not self._collate_tokenizes_texts
        require(
            0 < len(keys) <= (2 if takes_pairs else 1),
            f"The rows have the text columns {keys}. Keep only the columns that the model reads.",
        )
        _check_cells(row, keys)
        return [str(row[key]) for key in keys]


def _get_label_field(fields: Mapping[int, Any]) -> dict[str, Any]:
    return {"label": fields[1]} if len(fields) > 1 else {}


def _select_labels(row: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in row.items()
        if key in LABEL_NAMES and not (isinstance(value, str) or is_missing(value))
    }


def _check_cells(row: Mapping[Any, Any], keys: list[Any]) -> None:
    missing_keys = [key for key in keys if is_missing(row[key])]
    if missing_keys:
        raise UnreadableError(f"The row has no value in {missing_keys}. Fill it in or remove the row.")
