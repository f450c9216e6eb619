"""Observing which columns the validation dataset tokenizes, and where its texts are padded."""

from collections.abc import Mapping, Sequence
from itertools import islice, permutations
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from lightning_noisegrad.data.batch_template import BatchTemplate
from lightning_noisegrad.data.dataset_transforms import list_arrays
from lightning_noisegrad.data.datasets import get_sample_fields, unwrap_dataset
from lightning_noisegrad.data.sample_template import is_number_list
from lightning_noisegrad.data.table_reading import is_data_frame, is_row_list, to_row_dicts
from lightning_noisegrad.data.tensor_tree import get_named_tensors
from lightning_noisegrad.data.text_decoder import select_text_columns
from lightning_noisegrad.errors import log_fallback

_OBSERVED_SAMPLE_COUNT = 32


def infer_text_columns(
    dataset: Any, template: BatchTemplate, tokenizer: Any, ood_items: Sequence[Any]
) -> list[str]:
    """Return the columns that give a sample of `dataset` its tokens, or else those of the first OOD row."""
    for inner in unwrap_dataset(dataset) if tokenizer else ():
        for table in (inner, *getattr(inner, "__dict__", {}).values()):
            try:
                row = _read_first_row(table)
                names = row and _match_columns(row, _collate_single_sample(inner[0], template), tokenizer)
            except Exception as error:
                log_fallback("A table of the validation dataset does not name its text columns", error)
                continue
            if names:
                return names
    return next(filter(None, (list(map(str, select_text_columns(item))) for item in ood_items)), [])


def measure_text_lengths(dataset: Any, template: BatchTemplate) -> tuple[set[int], set[int]]:
    """Return the token counts of the first samples: as `dataset` gives them, and when collated alone."""
    if isinstance(dataset, IterableDataset):
        samples = list(islice(dataset, _OBSERVED_SAMPLE_COUNT))
    else:
        samples = [dataset[index] for index in range(min(_OBSERVED_SAMPLE_COUNT, len(dataset)))]
    sample_lengths = set()
    collated_lengths = set()
    for sample in samples:
        try:
            collated_lengths.add(BatchTemplate(_collate_single_sample(sample, template)).values_per_row)
        except Exception as error:
            log_fallback("`collate_fn` does not take a single validation sample", error)
            continue
        sequences = filter(is_number_list, (sample, *get_sample_fields(sample).values()))
        array_lengths = [array.shape[-1] for array in list_arrays(sample) if array.ndim]
        sample_lengths.add(max([*map(len, sequences), *array_lengths], default=0))
    return sample_lengths, collated_lengths


def _collate_single_sample(sample: Any, template: BatchTemplate) -> Any:
    return (template.collate or default_collate)([sample])


def _read_first_row(table: Any) -> Mapping[Any, Any] | None:
    if is_data_frame(table):
        return to_row_dicts(table.iloc[:1])[0]
    if hasattr(table, "with_format") and hasattr(table, "__len__"):
        return table.with_format(None)[0]
    return table[0] if is_row_list(table) else None


def _match_columns(row: Mapping[Any, Any], batch: Any, tokenizer: Any) -> list[str]:
    """Return the one or two columns of `row` whose tokens are those of `batch`, which has one sample."""
    text_names = [name for name, value in row.items() if isinstance(value, str)]
    sequences = [_remove_padding(tensor, tokenizer) for tensor in get_named_tensors(batch).values()]
    for names in (*permutations(text_names, 1), *permutations(text_names, 2)):
        for token_ids in filter(None, sequences):
            encoding = tokenizer(*map(row.get, names), truncation=True, max_length=len(token_ids))
            if encoding["input_ids"] == token_ids:
                return list(map(str, names))
    return []


def _remove_padding(tensor: Tensor, tokenizer: Any) -> list[int]:
    if tensor.ndim != 2 or tensor.is_floating_point():
        return []
    return [token_id for token_id in tensor[0].tolist() if token_id != tokenizer.pad_token_id]
