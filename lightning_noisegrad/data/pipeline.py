"""The one path from any source to the model's inputs: decode, transform, collate, and transfer hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.batch_template import split_batch
from lightning_noisegrad.data.collation import Collate, CollatedBatch, collate_samples, fill_batch
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.item_decoder import ItemDecoder
from lightning_noisegrad.data.item_kinds import get_item_kind
from lightning_noisegrad.data.item_source import ItemChunk, ItemSource
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.sample_sources import SampleSource
from lightning_noisegrad.data.table_decoder import (
    decode_table,
    describe_invalid_cells,
    nest_fields,
    select_feature_fields,
)
from lightning_noisegrad.data.table_reading import (
    is_data_frame,
    is_row_list,
    mark_missing_cells,
    to_columns,
    to_row_dicts,
)
from lightning_noisegrad.data.tensor_ops import cast_float64_to_float32
from lightning_noisegrad.data.tensor_tree import get_named_tensors, map_tensors
from lightning_noisegrad.errors import SetupError, UnreadableError

_MIN_CHUNK_SIZE = 32
_MAX_CHUNK_SIZE = 8192
_TARGET_CHUNK_VALUES = 2**18  # amortizes the fixed cost of a chunk
_MAX_CHUNK_VALUES = 2**25  # limits its memory, also below `_MIN_CHUNK_SIZE`


@dataclass(frozen=True)
class DecodedChunk:
    """Consecutive items of a source, after their transform. A position is an index into `sources`.

    Attributes:
        sources: The file, text or index of each item.
        positions: Those of the items that were decoded.
        samples: Their samples as a list, or else as one batch: a tensor, or a dict or tuple of them.
        errors: By position, why each other item was not decoded.
        invalid_cells: By position, the columns of a decoded row that are NaN.
        collate: The `collate_fn` of the source, if it has its own.
    """

    sources: Sequence[SampleSource | None]
    positions: list[int]
    samples: Any
    errors: dict[int, UnreadableError] = field(default_factory=dict)
    invalid_cells: dict[int, list[Any]] = field(default_factory=dict)
    collate: Collate | None = None


@dataclass(frozen=True)
class InputBatch:
    """Model inputs of one shape, with the position of each row's item and the labels if they are real."""

    positions: Sequence[int]
    inputs: Inputs
    labels: Tensor | None


@dataclass(frozen=True)
class InputPipeline:
    """Preprocesses inputs as the validation data was. `unusual=`, `audit`, `fit` and `scan` all use it.

    Attributes:
        decoder: Maps an item to a sample.
        transfer: Maps a batch to what `validation_step` receives.
        read_batch: Maps that to the model's inputs and the labels.
    """

    decoder: ItemDecoder
    transfer: Callable[[Any], Any]
    read_batch: Callable[[Any], tuple[Inputs, Tensor | None]]

    def replace_transforms(self, transforms: Mapping[str, Transform]) -> Self:
        """Return this pipeline with other transforms, by item kind."""
        return replace(self, decoder=replace(self.decoder, transforms=transforms))

    def decode_source(self, source: ItemSource, max_count: int | None = None) -> Iterator[DecodedChunk]:
        """Yield the items of `source` in order, or a uniform random subset of `max_count` of them."""
        if isinstance(source.dataset, list) and source.dataset and self.is_batch(source.dataset[0]):
            source = replace(source, indices=None)
        for chunk in source.iter_chunks(self._chunk_size, self._split_item, max_count):
            yield self.decode_chunk(chunk, source.collate)

    def decode_chunk(self, chunk: ItemChunk, collate: Collate | None = None) -> DecodedChunk:
        """Return the samples of `chunk`. With its own `collate`, a source is decoded only for a transform."""
        decoder, items = self.decoder, chunk.items
        if isinstance(items, Tensor | np.ndarray) and not (collate or self._is_transformed(items[0])):
            return DecodedChunk(chunk.sources, list(range(len(items))), torch.as_tensor(items))
        has_rows = is_data_frame(items) or is_row_list(items)
        if has_rows and decoder.template and not collate and decoder.reads_numeric_rows:
            return self._decode_columns(chunk.sources, items if is_data_frame(items) else to_columns(items))
        if is_data_frame(items):
            items = to_row_dicts(items)
        elif has_rows and not collate and "row" not in decoder.transforms:
            items = mark_missing_cells(items, texts_only=decoder.reads_text_rows)
        decode = decoder if decoder.transforms or not collate else lambda item: item
        results = [_try_decode(decode, item) for item in items]
        errors = {
            index: result for index, result in enumerate(results) if isinstance(result, UnreadableError)
        }
        if len(errors) == len(results) and all(
            isinstance(error, _TransformError) for error in errors.values()
        ):
            raise SetupError(f"`transform` fails on every input. {errors[0]}") from errors[0].__cause__
        positions = [position for position in range(len(results)) if position not in errors]
        return DecodedChunk(
            chunk.sources, positions, [results[index] for index in positions], errors, {}, collate
        )

    def build_inputs(self, chunk: DecodedChunk) -> Iterator[InputBatch]:
        """Collate the samples of `chunk`, and run the transfer hooks."""
        if not chunk.positions:
            return
        template = self.decoder.template
        batches: Any
        if isinstance(chunk.samples, list):
            batches = collate_samples(chunk.samples, template, chunk.collate)
        elif template and template.collate and get_item_kind(template.raw_sample) == "array":
            batches = collate_samples(split_batch(chunk.samples), template, None)
        else:
            batches = [fill_batch(chunk.samples, range(len(chunk.positions)), template)]
        for batch in batches:
            inputs, labels = self.transfer_batch(batch.value)
            self._check_no_placeholder_inputs(batch, inputs)
            positions = [chunk.positions[index] for index in batch.positions]
            if len(positions) == 1:  # A `collate_fn` may make several rows of one sample.
                positions *= len(inputs)
            yield InputBatch(positions, inputs, labels if batch.filler.is_complete else None)

    def transfer_batch(self, batch: Any) -> tuple[Inputs, Tensor | None]:
        """Return the model's inputs and the labels for a collated `batch`, which is left unchanged."""

        def copy_tensor(tensor: Tensor) -> Tensor:
            # MPS does not support float64, so it is kept only if the validation data has it too.
            return (tensor if self._uses_float64 else cast_float64_to_float32(tensor)).detach().clone()

        return self.read_batch(self.transfer(map_tensors(copy_tensor, batch)))

    @cached_property
    def _uses_float64(self) -> bool:
        tensors = get_named_tensors(self.decoder.template.batch) if self.decoder.template else {}
        return any(tensor.dtype == torch.float64 for tensor in tensors.values())

    @property
    def _chunk_size(self) -> int:
        template = self.decoder.template
        if template is None or template.values_per_row <= 1:
            return _MIN_CHUNK_SIZE
        chunk_size = max(_MIN_CHUNK_SIZE, _TARGET_CHUNK_VALUES // template.values_per_row)
        return max(1, min(chunk_size, _MAX_CHUNK_SIZE, _MAX_CHUNK_VALUES // template.values_per_row))

    def is_batch(self, item: Any) -> bool:
        """Return whether `item` is a whole batch, as some streams yield."""
        template = self.decoder.template
        return template is not None and template.is_batch(item, "array" in self.decoder.transforms)

    def _split_item(self, item: Any) -> list[Any]:
        return split_batch(item) if self.is_batch(item) else [item]

    def _is_transformed(self, array: Any) -> bool:
        return "array" in self.decoder.transforms or self.decoder.is_raw_image(array)

    def _decode_columns(self, sources: Sequence[SampleSource | None], columns: Any) -> DecodedChunk:
        fields = select_feature_fields(self.decoder.example_sample)
        table = decode_table(columns, fields, self.decoder.table_format)
        positions = np.flatnonzero(table.is_representable).tolist()
        errors = {
            position: UnreadableError(describe_invalid_cells(names))
            for position, names in table.invalid_cells.items()
            if not table.is_representable[position]
        }
        is_representable = torch.from_numpy(table.is_representable)
        batch = {key: tensor[is_representable] for key, tensor in table.fields.items()}
        batch = nest_fields(batch, self.decoder.example_sample)
        return DecodedChunk(sources, positions, batch, errors, table.invalid_cells)

    def _check_no_placeholder_inputs(self, batch: CollatedBatch, inputs: Inputs) -> None:
        """Raise a `SetupError` if `inputs` depend on a field that the samples lack."""
        if batch.filler.is_complete or len(inputs.tensors) == 1 or inputs.is_packed:
            return
        variant_inputs, _ = self.transfer_batch(batch.build_variant())
        tensors = get_named_tensors(inputs.tensor_tree)
        variant_tensors = get_named_tensors(variant_inputs.tensor_tree)
        names = [name for name in tensors if name.rpartition(".")[2] not in LABEL_NAMES]
        if len(names) <= batch.filler.supplied_field_count - batch.filler.supplied_label_count:
            return
        for name in names:
            hashes = [hash_rows(Inputs.from_value(each[name])) for each in (tensors, variant_tensors)]
            if not torch.equal(*hashes):
                raise SetupError(
                    f"The model takes {len(names)} inputs, and the samples lack {name!r}. Give a Dataset "
                    "whose samples have all of them, as the validation samples do, or a DataLoader with "
                    "the validation loader's `collate_fn`."
                )


class _TransformError(UnreadableError):
    """The user's transform has raised for one item."""


def _try_decode(decode: Callable[[Any], Any], item: Any) -> Any:
    """Return the sample of `item`, or an `UnreadableError`. Other `SetupError`s concern all items."""
    if isinstance(item, UnreadableError):
        return item
    try:
        return decode(item)
    except UnreadableError as unreadable_error:
        return unreadable_error
    except SetupError:
        raise
    except Exception as cause:
        error = _TransformError(f"The input cannot be preprocessed. {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error
