"""Observing which row of its stored lists, DataFrames and wrapped datasets a dataset reads for an index."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch

from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.rng_isolation import preserve_generators
from lightning_noisegrad.errors import log_fallback

UNKNOWN_ROW = -1

_PROBE_COUNT = 8  # the number of samples that are loaded
_PANDAS_VIEW_ATTRIBUTES = ("loc", "iloc", "at", "iat", "values", "array")
_PANDAS_VIEW_METHODS = ("to_numpy", "tolist", "to_list")


def infer_row_indices(dataset: Any, attribute_names: Collection[str]) -> dict[str, np.ndarray]:
    """Return, for each of the containers `attribute_names`, the row that each sample of `dataset` reads.

    A few samples are loaded. Their reads select among these mappings: a constant offset, a stored sequence of
    integers, and a lookup of either by pandas label. A sample has `UNKNOWN_ROW` where the remaining mappings
    disagree. A container is omitted if no mapping remains, or if `dataset` does not read it.
    """
    probe_indices = np.unique(np.linspace(0, len(dataset) - 1, _PROBE_COUNT).astype(int)).tolist()
    with use_global_seed(0, torch.device("cpu")), preserve_generators([dataset]):
        observations = _observe_rows(dataset, attribute_names, probe_indices)
    row_indices = {}
    for name, rows_by_index in observations.items():
        if 2 * len(rows_by_index) < len(probe_indices):
            continue
        mappings = [
            mapping
            for mapping in _iter_candidate_mappings(dataset, vars(dataset)[name], rows_by_index)
            if all(mapping[index] == row for index, row in rows_by_index.items())
        ]
        if mappings:
            is_unanimous = (np.stack(mappings) == mappings[0]).all(0)
            row_indices[name] = np.where(is_unanimous, mappings[0], UNKNOWN_ROW)
    return row_indices


def is_pandas_object(value: Any) -> bool:
    """Return whether `value` is a DataFrame or a Series, and not a wrapper that forwards attributes."""
    return hasattr(type(value), "iloc")


def _observe_rows(dataset: Any, names: Collection[str], indices: list[int]) -> dict[str, dict[int, int]]:
    """Return the row of each container by sample index, for the samples that read exactly one row of it."""
    read_rows: dict[str, set[int]] = {name: set() for name in names}
    observations: dict[str, dict[int, int]] = {name: {} for name in names}
    attributes = vars(dataset)  # `setattr` would fail on a frozen dataclass
    with ExitStack() as stack:
        for name in names:
            container = attributes[name]
            stack.callback(attributes.update, {name: container})
            attributes[name] = _ReadRecorder(container, _build_row_numbers(container), read_rows[name])
        for index in indices:
            try:
                dataset[index]
            except Exception as error:
                log_fallback(f"Sample {index} was traced only up to an error", error)
            for name, rows in read_rows.items():
                if len(rows) == 1:
                    observations[name][index] = rows.pop()
                rows.clear()
    return observations


def _iter_candidate_mappings(
    dataset: Any, container: Any, rows_by_index: dict[int, int]
) -> Iterator[np.ndarray]:
    indices = np.arange(len(dataset))
    first_index, first_row = next(iter(rows_by_index.items()))
    yield (indices + first_row - first_index) % len(container)
    stored_mappings = [
        np.asarray(value.tolist() if isinstance(value, torch.Tensor) else value)
        for value in vars(dataset).values()
        if _is_integer_sequence(value, len(dataset))
    ]
    yield from stored_mappings
    if is_pandas_object(container) and container.index.is_unique:
        yield from map(container.index.get_indexer, [indices, *stored_mappings])


def _is_integer_sequence(value: Any, length: int) -> bool:
    if isinstance(value, list | tuple | range):
        return len(value) == length and all(isinstance(item, int | np.integer) for item in value)
    if isinstance(value, torch.Tensor):
        return value.shape == (length,) and not value.is_floating_point()
    is_vector = hasattr(type(value), "__array__") and getattr(value, "shape", None) == (length,)
    return is_vector and np.asarray(value).dtype.kind in "iu"


def _build_row_numbers(container: Any) -> Any:
    """Return a container that is indexed as `container` is, and whose cells are their row numbers."""
    row_numbers = np.arange(len(container))
    if not is_pandas_object(container):
        return row_numbers
    if container.ndim == 1:
        return type(container)(row_numbers, container.index)
    cells = np.broadcast_to(row_numbers[:, None], container.shape)
    return type(container)(cells, container.index, container.columns, copy=False)


class _ReadRecorder:
    """A proxy of `container` that repeats each lookup on `row_numbers`, and adds the result to `rows`."""

    def __init__(self, container: Any, row_numbers: Any, rows: set[int]) -> None:
        self._container = container
        self._row_numbers = row_numbers
        self._rows = rows

    def __len__(self) -> int:
        return len(self._container)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._container)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and isinstance(self._row_numbers, np.ndarray):  # a Hugging Face column
            return _ReadRecorder(self._container[key], self._row_numbers, self._rows)
        row_numbers = self._row_numbers[key]
        if isinstance(row_numbers, Integral) or _is_one_row(np.asarray(row_numbers)):
            self._rows.add(int(np.asarray(row_numbers).flat[0]))
            return self._container[key]
        return _ReadRecorder(self._container[key], row_numbers, self._rows)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._container, name)
        if not is_pandas_object(self._container):
            return value
        if name in _PANDAS_VIEW_METHODS:
            return partial(self._call_view_method, value, getattr(self._row_numbers, name))
        if name in _PANDAS_VIEW_ATTRIBUTES or is_pandas_object(value):
            return _ReadRecorder(value, getattr(self._row_numbers, name), self._rows)
        return value

    def _call_view_method(self, method: Callable[..., Any], get_row_numbers: Callable[[], Any]) -> Any:
        return _ReadRecorder(method(), np.asarray(get_row_numbers()), self._rows)


def _is_one_row(row_numbers: np.ndarray) -> bool:
    return row_numbers.size > 0 and row_numbers.min() == row_numbers.max()
