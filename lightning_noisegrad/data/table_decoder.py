"""Converting the numeric columns of a table to the fields of a batch, matched by name where possible."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.datasets import get_sample_fields
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.sample_template import rebuild_container
from lightning_noisegrad.data.table_reading import is_missing
from lightning_noisegrad.errors import SetupError, require

Columns = Any  # a DataFrame, or a dict from each column's name to its values


@dataclass(frozen=True)
class TableFormat:
    """What the training run showed about tables.

    Attributes:
        column_names: The feature columns, in the order of the model's inputs. None if none had names.
        raw_column_names: The columns of a table whose rows the validation dataset or `transform=` changed
            before the model got them. A table of these columns needs a transform.
    """

    column_names: Sequence[str] | None = None
    raw_column_names: Sequence[str] = ()


@dataclass(frozen=True)
class DecodedTable:
    """Rows of a table as tensors.

    Attributes:
        fields: A tensor with a row for each input, by the key of its field, and then the labels.
        invalid_cells: By row index, the columns whose cells are missing or not numbers. They are NaN in a
            floating-point field.
        is_representable: For each row, whether its invalid cells are only missing values of floating-point
            fields, which a model may impute.
    """

    fields: dict[Any, Tensor]
    invalid_cells: dict[int, list[Any]]
    is_representable: np.ndarray


def select_feature_fields(sample: Any) -> dict[Any, Tensor]:
    """Return the numeric fields of `sample` that are not labels. Scalars count only if all fields are."""
    fields = {}
    is_nested = _has_nested_inputs(sample)
    for key, value in get_sample_fields(sample[0] if is_nested else sample).items():
        if key in LABEL_NAMES or not isinstance(value, Tensor | np.ndarray | np.number | list | int | float):
            continue
        if isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
            continue
        tensor = torch.as_tensor(value)
        is_positional_label = not (is_nested or isinstance(key, str)) and key != 0 and tensor.numel() <= 1
        if not is_positional_label:
            fields[key] = tensor
    return {key: tensor for key, tensor in fields.items() if tensor.ndim} or fields


def nest_fields(fields: dict[Any, Tensor], sample: Any) -> Any:
    """Return decoded `fields` as `(inputs, labels)` if `sample` has its inputs in such a container."""
    if not _has_nested_inputs(sample):
        return fields
    inputs = {key: tensor for key, tensor in fields.items() if key not in LABEL_NAMES}
    labels = [tensor for key, tensor in fields.items() if key in LABEL_NAMES]
    if isinstance(sample[0], Mapping):
        return (inputs, *labels[:1])
    return (rebuild_container(sample[0], list(inputs.values())), *labels[:1])


def _has_nested_inputs(sample: Any) -> bool:
    if not (isinstance(sample, tuple | list) and sample and isinstance(sample[0], Mapping | tuple | list)):
        return False
    return any(isinstance(value, Tensor | np.ndarray) for value in get_sample_fields(sample[0]).values())


def select_feature_columns(columns: Columns, fields: Mapping[Any, Tensor], table_format: TableFormat) -> list:
    """Return the names of the columns that fill `fields`, in order. Raise a `SetupError` if none do."""
    names_by_text = {str(name): name for name in columns}
    has_names = any(isinstance(name, str) for name in columns)
    expected_names = table_format.column_names
    are_named_scalars = all(not tensor.ndim and isinstance(key, str) for key, tensor in fields.items())
    if expected_names is None and fields and are_named_scalars:
        expected_names = list(fields)
    if has_names and expected_names is not None:
        missing_names = [name for name in expected_names if name not in names_by_text]
        require(
            not missing_names,
            f"The table lacks the feature columns {missing_names}. It has {list(names_by_text)}. Add or "
            "rename columns.",
        )
        return [names_by_text[name] for name in expected_names]
    names = [name for name in columns if not _is_label_column(name, names_by_text)]
    require(
        not (has_names and set(map(str, names)) <= set(table_format.raw_column_names)),
        f"In training, rows with the columns {names} were preprocessed before the model got them. Pass "
        "`transform=`, which maps a row's dict to a sample, or give preprocessed rows as an array.",
    )
    return _order_columns_by_dtype(columns, names, fields)


def decode_table(columns: Columns, fields: Mapping[Any, Tensor], table_format: TableFormat) -> DecodedTable:
    """Return the rows of `columns` as a batch of `fields`, the result of `select_feature_fields`."""
    columns = {name: _to_cells(columns[name]) for name in columns}  # Indexing a DataFrame is slow.
    names = select_feature_columns(columns, fields, table_format)
    values = np.stack([to_float_column(columns[name]) for name in names], 1)
    is_integer = np.repeat(
        [not example.is_floating_point() for example in fields.values()],
        [example.numel() for example in fields.values()],
    )
    is_invalid = np.isnan(values)
    integers = values[:, is_integer]
    is_invalid[:, is_integer] = ~np.isfinite(integers) | (integers != integers.round())
    is_representable = ~is_invalid[:, is_integer].any(1)
    for index in np.flatnonzero(is_invalid.any(0)):
        rows = np.flatnonzero(is_invalid[:, index])
        cells = np.asarray(columns[names[index]], dtype=object)[rows]
        is_representable[rows] &= np.array([is_missing(cell) for cell in cells])
    invalid_cells = {
        int(row): [names[index] for index in np.flatnonzero(is_invalid[row])]
        for row in np.flatnonzero(is_invalid.any(1))
    }
    tensors = {}
    blocks = torch.from_numpy(values).split([example.numel() for example in fields.values()], 1)
    for (key, example), block in zip(fields.items(), blocks, strict=True):
        tensors[key] = block.to(example.dtype).reshape(len(values), *example.shape)
    for name in columns:
        if name in LABEL_NAMES and name not in names and np.asarray(columns[name]).dtype.kind in "biuf":
            tensors[name] = torch.tensor(np.asarray(columns[name]))
    return DecodedTable(tensors, invalid_cells, is_representable)


def _to_cells(column: Any) -> Any:
    return column if isinstance(column, list) else np.asarray(column)


def to_float_column(column: Any) -> np.ndarray:
    """Return the cells of `column` as float64, with NaN for each that is missing or not a number."""
    cells = np.asarray(column)
    if cells.dtype.kind in "biuf":
        return cells.astype(np.float64)
    return np.array([parse_number(cell) for cell in cells])


def describe_invalid_cells(column_names: Sequence[Any]) -> str:
    """Return the error of a row that has no number in `column_names`."""
    return f"The row has no valid number in {list(column_names)}. Fill it in or remove the row."


def parse_number(cell: Any) -> float:
    """Return `cell` as a float, or NaN if it is missing or not a number."""
    try:
        return float(cell)
    except TypeError, ValueError:
        return np.nan


def _is_label_column(name: Any, all_names: Mapping[str, Any]) -> bool:
    """Return whether `name` is that of a label. Beside an `x`, a `y` is a coordinate."""
    lowercase_name = str(name).lower()
    if lowercase_name == "y" and ("x" in all_names or "X" in all_names):
        return False
    return lowercase_name in LABEL_NAMES


def _order_columns_by_dtype(columns: Columns, names: list[Any], fields: Mapping[Any, Tensor]) -> list[Any]:
    """A single field takes all the columns. Of several, each takes those of its kind: floats or integers."""
    is_float_by_name = {name: np.asarray(columns[name]).dtype.kind not in "biu" for name in names}
    names_by_field = [
        [name for name in names if len(fields) == 1 or is_float_by_name[name] == example.is_floating_point()]
        for example in fields.values()
    ]
    sizes = [example.numel() for example in fields.values()]
    if (
        not fields
        or list(map(len, names_by_field)) != sizes
        or any(_is_text(columns[name]) for name in names)
    ):
        expected = " and ".join(f"{example.numel()} of {example.dtype}" for example in fields.values())
        raise SetupError(
            f"The table's feature columns {names} do not fit the validation samples, which have {expected}. "
            "Keep only the model's columns, as numbers in its order, or pass `transform=`, which maps a "
            "row's dict to a sample."
        )
    return [name for field_names in names_by_field for name in field_names]


def _is_text(column: Any) -> bool:
    """Return whether `column` has several values, and none of them is a number."""
    if not np.isnan(to_float_column(column)).all():
        return False
    return sum(not is_missing(cell) for cell in column) > 1
