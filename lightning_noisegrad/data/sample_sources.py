"""Finding the file or text that each sample of a dataset comes from, to identify it in reports."""

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cache, partial
from itertools import filterfalse, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from lightning_noisegrad.data.datasets import WRAPPED_DATASET_ATTRIBUTES, get_sample_fields
from lightning_noisegrad.data.index_mapping import UNKNOWN_ROW, infer_row_indices, is_pandas_object
from lightning_noisegrad.data.table_reading import is_missing

SampleSource = str | int
_SourceLookup = Callable[[int], Path | str | None]
_CellGetter = Callable[[int], Any]

_MAX_TEXT_LENGTH = 80
_LABEL_COLUMN_PATTERN = re.compile("mask|label|target|class", re.IGNORECASE)


class _Column(NamedTuple):
    attribute: str  # the dataset's attribute that stores it, or "" if the dataset is itself the table
    name: str
    get_cell: _CellGetter
    first_cell: str | os.PathLike  # of the first row that is not missing


def list_sample_sources(dataset: Any, indices: Iterable[int]) -> list[SampleSource]:
    """Return, for each of `indices`, the sample's file path, the start of its text, or else the index."""
    get_source = build_source_lookup(dataset)
    if get_source is _get_no_source:
        return list(indices)
    return [format_sample_source(get_source(index), index) for index in indices]


def format_sample_source(value: Any, index: int) -> SampleSource:
    """Return `value` if it is a path, its start if it is a text, and else `index`."""
    if isinstance(value, str):
        return " ".join(value.split())[:_MAX_TEXT_LENGTH] or index
    return str(value) if isinstance(value, os.PathLike) else index


def build_source_lookup(dataset: Any) -> _SourceLookup:
    """Return a function from a sample's index to its file path or text.

    A list, a DataFrame or a Hugging Face dataset is indexed by position. For a dataset that stores one, a few
    samples are loaded to observe which rows they read. The function returns None where that is unknown.
    """
    if isinstance(dataset, IterableDataset | Tensor) or not isinstance(dataset, Sized) or not len(dataset):
        return _get_no_source
    if _is_table(dataset):
        lookups = _iter_column_lookups(list(_iter_string_columns("", "", dataset)), [""])
        return next((lookup for _, lookup in lookups), _get_no_source)
    get_item = getattr(type(dataset), "__getitem__", None)
    if isinstance(dataset, ConcatDataset) and get_item is ConcatDataset.__getitem__:
        return _build_concatenated_lookup(dataset)
    if isinstance(dataset, Subset) and get_item is Subset.__getitem__:
        return _build_subset_lookup(dataset)
    return _build_observed_lookup(dataset) if get_item else _get_no_source


def _get_no_source(index: int) -> None:
    return None


def _build_subset_lookup(subset: Any) -> _SourceLookup:
    get_source = build_source_lookup(subset.dataset)
    if get_source is _get_no_source:
        return get_source
    return lambda index: get_source(int(subset.indices[index]) % len(subset.dataset))


def _build_concatenated_lookup(dataset: ConcatDataset) -> _SourceLookup:
    get_part_lookup = cache(lambda part_index: build_source_lookup(dataset.datasets[part_index]))
    offsets = [0, *dataset.cumulative_sizes]

    def get_source(index: int) -> Path | str | None:
        part_index = bisect_right(offsets, index) - 1
        return get_part_lookup(part_index)(index - offsets[part_index])

    return get_source


def _build_observed_lookup(dataset: Sized) -> _SourceLookup:
    """Return a lookup in the first wrapped dataset or stored column whose rows `dataset` is seen to read."""
    directories: list[Any] = [""]
    columns: list[_Column] = []
    lookups: list[tuple[str, _SourceLookup]] = []
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        if isinstance(value, str | os.PathLike):
            directories += [value] if os.path.isdir(value) else []
        elif _is_table(value):
            if len(value) >= len(dataset):  # a shorter one has something that samples share, as class names
                columns += _iter_string_columns(
                    name, "" if name in WRAPPED_DATASET_ATTRIBUTES else name, value
                )
        elif isinstance(value, Dataset) or name in WRAPPED_DATASET_ATTRIBUTES:
            lookups.append((name, build_source_lookup(value)))
    lookups = [(name, lookup) for name, lookup in lookups if lookup is not _get_no_source]
    lookups += _iter_column_lookups(columns, directories)
    if lookups:
        row_indices = infer_row_indices(dataset, dict(lookups).keys())
        for name, lookup in lookups:
            if name in row_indices:
                return partial(_get_mapped_source, lookup, row_indices[name])
    return _get_no_source


def _get_mapped_source(get_source: _SourceLookup, row_indices: np.ndarray, index: int) -> Path | str | None:
    row = int(row_indices[index])
    return None if row == UNKNOWN_ROW else get_source(row)


def _iter_column_lookups(
    columns: list[_Column], directories: list[Any]
) -> Iterator[tuple[str, _SourceLookup]]:
    """Yield the attribute and a lookup for the columns of existing files, of path objects, then of texts."""
    columns = [column for column in columns if not _LABEL_COLUMN_PATTERN.search(column.name)]
    for (attribute, _, get_cell, first_cell), directory in product(columns, directories):
        if os.path.isfile(os.path.join(directory, first_cell)):
            yield attribute, partial(_get_file_path, directory, get_cell)
    for attribute, _, get_cell, first_cell in columns:
        if isinstance(first_cell, os.PathLike):  # a path, although its file no longer exists
            yield attribute, partial(_get_file_path, "", get_cell)
    for attribute, name, get_cell, first_cell in columns:
        if isinstance(first_cell, str) and ("text" in name or " " in first_cell or name == ""):
            yield attribute, get_cell


def _get_file_path(directory: str | os.PathLike, get_cell: _CellGetter, index: int) -> Path | None:
    path = get_cell(index)
    return Path(directory, path) if path else None


def _is_table(value: Any) -> bool:
    """Return whether `value` is a list, a 1-D array, a pandas object or a map-style Hugging Face dataset."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    is_hugging_face = hasattr(type(value), "with_format") and hasattr(type(value), "select")
    return isinstance(value, list | tuple) or is_pandas_object(value) or is_hugging_face


def _iter_string_columns(attribute: str, default_name: str, table: Any) -> Iterator[_Column]:
    """Yield the columns of strings or paths in `table`. One without a name of its own has `default_name`."""
    if not len(table):
        return
    for name, column in _split_columns(default_name, table).items():
        first_row = next(filterfalse(is_missing, column), None)
        for key, value in get_sample_fields(first_row).items():
            if isinstance(value, str | os.PathLike):
                yield _Column(
                    attribute, key if isinstance(key, str) else name, partial(_get_cell, column, key), value
                )


def _split_columns(default_name: str, table: Any) -> dict[str, Any]:
    if is_pandas_object(table):
        named_columns = table.items() if table.ndim == 2 else [(default_name, table)]
        return {str(name): column.to_numpy() for name, column in named_columns}
    if hasattr(table, "with_format"):
        return {
            name: table.with_format(None)[name][:]
            for name, feature in table.features.items()
            if "string" in str(getattr(feature, "dtype", ""))
        }
    return {default_name: table}


def _get_cell(column: Any, key: Any, index: int) -> Any:
    """Return the field `key` of `column[index]`, or None if it is missing or is not a string or path."""
    value = column[index]
    if not isinstance(value, str):
        value = get_sample_fields(value).get(key)
    return value if isinstance(value, str | os.PathLike) else None
