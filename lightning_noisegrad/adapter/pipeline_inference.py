"""Building the `InputPipeline` of a run, by observing its validation loader and its OOD sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from lightning_noisegrad.adapter.batch_transfer import Transfer
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.token_limit import find_supported_length, get_configured_token_limit
from lightning_noisegrad.data.batch_template import BatchTemplate
from lightning_noisegrad.data.corruptions import is_corruption_name
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.datasets import unwrap_dataset
from lightning_noisegrad.data.image_decoder import ImageDecoder
from lightning_noisegrad.data.item_decoder import ItemDecoder
from lightning_noisegrad.data.item_kinds import assign_transform, get_item_kind
from lightning_noisegrad.data.item_source import ItemSource
from lightning_noisegrad.data.padding import compute_token_mask
from lightning_noisegrad.data.pipeline import InputPipeline
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.table_inference import infer_table_format
from lightning_noisegrad.data.table_reading import is_row_list, is_table
from lightning_noisegrad.data.text_decoder import TextFormat, find_truncation_length, select_token_limit
from lightning_noisegrad.data.text_inference import infer_text_columns, measure_text_lengths
from lightning_noisegrad.data.tokenizers import find_tokenizer
from lightning_noisegrad.model.introspection import get_padding_id


@dataclass(frozen=True)
class ValidationSetup:
    """The path of an in-distribution batch to the model, which other inputs must follow too.

    Attributes:
        loader: The in-distribution loader.
        transfer: Maps a batch of `loader` to what `validation_step` receives.
        in_dist_sample: Inputs from `loader`.
        ood_sources: The user's OOD sets and corruption names, by the name of the set.
        transform: The user's `transform=`.
        datamodule: The datamodule, if there is one.
        opened_streams: The OOD sets that are streams, by name. A run's setups share this dict, since a stream
            that is opened again may lack its first items.
    """

    loader: Any
    transfer: Transfer
    adapter: ModelAdapter
    model: nn.Module
    in_dist_sample: Sample
    ood_sources: dict[str, Any]
    transform: Transform | None
    datamodule: Any = None
    opened_streams: dict[str, ItemSource] = field(default_factory=dict)

    @cached_property
    def item_sources(self) -> dict[str, ItemSource]:
        """The OOD sets that are not corruptions."""
        sources = {
            name: self.opened_streams.get(name) or ItemSource.from_value(source)
            for name, source in self.ood_sources.items()
            if not is_corruption_name(source)
        }
        self.opened_streams.update({name: source for name, source in sources.items() if source.is_stream})
        return sources

    @cached_property
    def first_ood_items(self) -> list[Any]:
        """An item of each OOD set, or None if it has none."""
        return [source.read_first_item() for source in self.item_sources.values()]

    @cached_property
    def pipeline(self) -> InputPipeline:
        """The run's pipeline. Building it reads a few validation samples."""
        dataset = getattr(self.loader, "dataset", None)
        template = BatchTemplate.from_loader(self.loader)
        transforms = assign_transform(self.transform, list_item_kinds(self.first_ood_items))
        decoder = ItemDecoder(template, transforms, dataset=dataset)
        inputs = self.in_dist_sample.first_group
        if inputs.is_packed:
            return InputPipeline(decoder, self.transfer, self.adapter.read_batch)
        if inputs.is_text:
            decoder = self._add_text_format(decoder, template)
        image_decoder = ImageDecoder.from_dataset(dataset, decoder.example_sample)
        ood_datasets = [
            source.buffered_items if source.is_stream else source.dataset
            for source in self.item_sources.values()
        ]
        tables = [each for each in ood_datasets if is_table(each) or is_row_list(each)]
        decoder = replace(
            decoder,
            dataset_image_decoder=image_decoder,
            table_format=infer_table_format(dataset, template, tables, "row" in transforms),
        )
        return InputPipeline(decoder, self.transfer, self.adapter.read_batch)

    def _add_text_format(self, decoder: ItemDecoder, template: BatchTemplate) -> ItemDecoder:
        owners = [template.collate, *unwrap_dataset(decoder.dataset), self.model, self.datamodule]
        tokenizer = find_tokenizer(self.transform, *owners)
        transforms = {"text": tokenizer, **decoder.transforms} if tokenizer else decoder.transforms
        batches = [inputs for _, inputs in self.in_dist_sample.groups]
        longest = max(batches, key=lambda inputs: inputs.main_tensor.shape[1])
        longest_length = longest.main_tensor.shape[1]
        padding_id = getattr(tokenizer, "pad_token_id", None) or get_padding_id(self.model) or 0
        masks: Iterable[Any] = (compute_token_mask(inputs.tensor_tree, padding_id) for inputs in batches)
        lengths = [length for mask in masks for length in mask.sum(1).tolist()]
        token_limit = select_token_limit(
            find_truncation_length(lengths),
            get_configured_token_limit(self.model),
            getattr(tokenizer, "model_max_length", None),
        )
        sample_lengths = collated_lengths = {inputs.main_tensor.shape[1] for inputs in batches}
        if template.collate and len(batches) == 1:
            sample_lengths, collated_lengths = measure_text_lengths(decoder.dataset, template)
        padded_length = longest_length if collated_lengths == {longest_length} else None
        column_names = infer_text_columns(decoder.dataset, template, tokenizer, self.first_ood_items)
        return replace(
            decoder,
            transforms=transforms,
            text_format=TextFormat(token_limit, padded_length, longest_length, column_names),
            is_padded_by_collate=sample_lengths != {longest_length},
            limit_length=partial(find_supported_length, self.model, self.adapter.forward, longest),
        )


def list_item_kinds(first_items: Sequence[Any]) -> set[str]:
    """Return the kinds of `first_items`. None stands for an empty source."""
    return {get_item_kind(item) for item in first_items if item is not None}
