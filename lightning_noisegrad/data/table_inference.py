"""Finding the names of the model's feature columns in the validation dataset or in the OOD tables."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_noisegrad.data.batch_template import BatchTemplate, get_batch_row
from lightning_noisegrad.data.datasets import unwrap_dataset
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.table_decoder import (
    TableFormat,
    select_feature_columns,
    select_feature_fields,
    to_float_column,
)
from lightning_noisegrad.data.table_reading import is_row_list, is_table, read_table_rows
from lightning_noisegrad.errors import log_fallback

_COMPARED_ROW_COUNT = 64
_SEARCHED_ROW_COUNT = 20_000  # among which the rows with the maximum of each column are found
_RELATIVE_TOLERANCE = 1e-5  # allows the cast from float64 to float32


def infer_table_format(
    dataset: Any, template: BatchTemplate, ood_tables: Sequence[Any], has_row_transform: bool
) -> TableFormat:
    """Return the column names that the table behind `dataset` has, or else those of the first OOD table.

    Args:
        dataset: The validation dataset, or None.
        template: The form of its samples and batches.
        ood_tables: The sets of `unusual=` for which `is_table` or `is_row_list` is true.
        has_row_transform: Whether `transform=` converts the rows of `ood_tables`.
    """
    raw_names: list[str] = []
    for inner in unwrap_dataset(dataset):
        for table in (inner, *getattr(inner, "__dict__", {}).values()):
            if not (is_table(table) or is_row_list(table)) or len(table) != len(inner):
                continue
            names = _match_columns(inner, table, template.collate)
            if names:
                return TableFormat(names)
            raw_names += map(str, read_table_rows(table, [0]))
    frames = [read_table_rows(table, range(min(len(table), _COMPARED_ROW_COUNT))) for table in ood_tables]
    if has_row_transform:
        return TableFormat(None, raw_names + [str(name) for frame in frames for name in frame])
    table_format = TableFormat(None, raw_names)
    fields = select_feature_fields(template.row)
    for frame in frames:
        try:
            names = select_feature_columns(frame, fields, table_format)
        except ValueError as error:
            log_fallback("An unusual table does not name the model's features", error)
            continue
        if any(isinstance(name, str) for name in names):
            return TableFormat(list(map(str, names)))
    return table_format


def _match_columns(dataset: Any, table: Any, collate: Callable[[list[Any]], Any] | None) -> list[str] | None:
    """Return the column of `table` that has the values of each feature of `dataset`, or None."""
    indices = np.unique(np.linspace(0, len(table) - 1, _COMPARED_ROW_COUNT).astype(int)).tolist()
    frame = read_table_rows(table, indices)
    columns = {str(name): to_float_column(frame[name]) for name in frame}
    if sum(tensor.numel() for tensor in _read_features(dataset, indices[0], collate)) > len(columns):
        return None
    if not _read_features(dataset, indices[0], collate):
        return None
    if len({column.tobytes() for column in columns.values()}) < len(columns):  # such as rare indicators
        indices = sorted({*indices, *_find_maximum_rows(table)})
        frame = read_table_rows(table, indices)
        columns = {str(name): to_float_column(frame[name]) for name in frame}
    columns = dict(
        sorted(columns.items(), key=lambda item: item[0] in LABEL_NAMES)
    )  # a tie goes to a feature
    rows = [_read_features(dataset, index, collate) for index in indices]
    features = torch.stack([torch.cat([tensor.flatten().double() for tensor in row]) for row in rows])
    names = []
    for feature in features.T.numpy():
        matches = (
            name
            for name, column in columns.items()
            if np.allclose(feature, column, _RELATIVE_TOLERANCE, 0, equal_nan=True)
        )
        name = next(matches, None)
        if name is None:
            return None
        names.append(name)
        del columns[name]
    return names


def _find_maximum_rows(table: Any) -> set[int]:
    frame = read_table_rows(table, range(min(len(table), _SEARCHED_ROW_COUNT)))
    return {int(np.nan_to_num(to_float_column(frame[name])).argmax()) for name in frame}


def _read_features(
    dataset: Any, index: int, collate: Callable[[list[Any]], Any] | None
) -> list[torch.Tensor]:
    sample = dataset[index]
    fields = select_feature_fields(sample)
    if collate and not any(tensor.ndim for tensor in fields.values()):  # `collate` joins the named scalars
        fields = select_feature_fields(get_batch_row(collate([sample]), 0))
    return list(fields.values())
