"""A table of the label, prediction and confidence of each scored input."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisegrad.tasks.task import CaptionBatch, Task

_NUMBER_PATTERN = re.compile(r"-?[\d.]+(e[-+]\d+)?")


class CaptionTable:
    """Accumulates `columns`: the lists "label", "prediction" and "confidence", with a cell for each input.

    Classes appear by name, or by index if there are no `class_names`.
    """

    def __init__(self, task: Task, class_names: Sequence[str] | None) -> None:
        self._task = task
        self._has_class_names = bool(class_names) and task.has_distribution
        self._class_names = [str(name) for name in class_names or range(task.class_count)]
        self.columns: dict[str, list[Any]] = {"label": [], "prediction": [], "confidence": []}

    def add_batch(self, logits: Tensor, labels: Tensor | None) -> Tensor:
        """Append a row for each input, and return the indices of the new rows."""
        logits = logits.detach().cpu().float()
        row_count = len(logits)
        captions = CaptionBatch()
        if self._task.is_prediction:
            labels = None if labels is None else labels.cpu()
            captions = self._task.build_captions(logits, labels, self._class_names)
        new_columns: dict[str, Sequence[Any]] = {
            "label": self._parse_column(captions.true_labels, row_count),
            "prediction": self._parse_column(
                captions.predicted_labels or captions.explained_classes, row_count
            ),
            "confidence": captions.confidences or self._parse_column(None, row_count),
        }
        first_index = len(self.columns["label"])
        nan_indices = logits.flatten(1).isnan().any(1).nonzero()[:, 0].tolist()
        for name, column in self.columns.items():
            column += new_columns[name]
            for index in nan_indices:
                column[first_index + index] = None
        return torch.arange(first_index, first_index + row_count)

    def select_cells(self, name: str, indices: Tensor) -> list[Any]:
        """Return the cells of the column `name` at `indices`, which are results of `add_batch`."""
        return list(map(self.columns[name].__getitem__, indices.tolist()))

    def _parse_column(self, texts: Sequence[str | None] | None, row_count: int) -> list[Any]:
        if texts is None:
            return [None] * row_count
        cells_by_text = {text: self._parse_cell(text) for text in set(texts)}
        return list(map(cells_by_text.__getitem__, texts))

    def _parse_cell(self, text: str | None) -> str | int | float | None:
        """Convert a class index to an int and a regression value to a float. Return other `text` as it is."""
        if text is None or self._has_class_names or not _NUMBER_PATTERN.fullmatch(text):
            return text
        return int(text) if self._task.has_distribution else float(text)
