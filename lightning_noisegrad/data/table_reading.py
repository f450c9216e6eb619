"""Reading DataFrames, and Hugging Face datasets of scalar columns, without importing either library."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

_SCALAR_FEATURE_TYPES = ("Value", "ClassLabel")
_PANDAS_MISSING_TYPES = ("NAType", "NaTType")


def is_data_frame(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame."""
    return hasattr(value, "iloc") and value.ndim == 2


def is_table(value: Any) -> bool:
    """Return whether `read_table_rows` can read `value`."""
    if not (hasattr(value, "with_format") and hasattr(value, "__len__")):
        return is_data_frame(value)
    has_transform = getattr(value, "format", {}).get("type") == "custom"
    features = getattr(value, "features", {}).values()
    return not has_transform and all(type(feature).__name__ in _SCALAR_FEATURE_TYPES for feature in features)


def is_row_list(value: Any) -> bool:
    """Return whether `value` is a list of mappings of scalars, some of which may be missing."""
    if not isinstance(value, list):
        return False
    first_row = next((row for row in value if not is_missing(row)), None)
    if not isinstance(first_row, Mapping):
        return False
    return all(
        is_missing(cell) or np.isscalar(cell) or getattr(cell, "ndim", None) == 0
        for cell in first_row.values()
    )


def to_columns(rows: Sequence[Any]) -> dict[Any, list[Any]]:
    """Return the cells of `rows` by column, in the order of the longest row, with None for absent cells."""
    mappings = [row if isinstance(row, Mapping) else {} for row in rows]
    longest_row: Mapping[Any, Any] = max(mappings, key=len)
    names = dict.fromkeys(chain(longest_row, *mappings))
    return {name: [row.get(name) for row in mappings] for name in names}


def mark_missing_cells(rows: Sequence[Any], texts_only: bool) -> list[Any]:
    """Return `rows` with None for each absent or missing cell. With `texts_only`, in text columns."""
    columns = to_columns(rows)
    names = [
        name
        for name, cells in columns.items()
        if not texts_only or any(isinstance(cell, str) for cell in cells)
    ]
    return [
        {**row, **{name: None for name in names if is_missing(row.get(name))}}
        if isinstance(row, Mapping)
        else row
        for row in rows
    ]


def read_table_rows(table: Any, indices: Sequence[int]) -> Any:
    """Return the rows of `table` at the positions `indices`, as a DataFrame or a dict of columns."""
    if isinstance(table, list):
        return to_columns([table[index] for index in indices])
    if is_data_frame(table):
        if isinstance(indices, range) and indices.step > 0:  # A slice copies nothing.
            return table.iloc[indices.start : indices.stop : indices.step]
        return table.iloc[np.asarray(indices)]
    return table.with_format("pandas", columns=table.format["columns"])[indices]


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN or one of pandas' missing values."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in _PANDAS_MISSING_TYPES


def to_row_dicts(frame: Any) -> list[dict[Any, Any]]:
    """Return the rows of a DataFrame as dicts, with None for each missing text."""
    text_columns = [name for name in frame if frame[name].dtype.kind == "O"]
    rows = frame.to_dict("records")
    for name in text_columns:
        for position in np.flatnonzero(frame[name].isna()):
            rows[position][name] = None
    return rows
