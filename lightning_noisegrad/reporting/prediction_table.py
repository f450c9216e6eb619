"""The prediction and the unusualness of each validation and OOD input: the rows of `inputs.csv`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.csv_format import format_csv
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.auc import compute_quantile_ranks, is_flagged
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.errors import FailureLog
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.reporting.validation_batches import (
    IndexedBatch,
    holds_whole_stream,
    iter_extra_held_batches,
    iter_remaining_batches,
)
from lightning_noisegrad.serving.detector import UnusualInputDetector
from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.task_runner import TaskRunner

_MAX_EXAMPLE_COUNT = 20  # in each list of examples
_FALSE_NEGATIVE_FPR = 0.05  # the false positive rate of the threshold that defines the false negatives
_COLUMNS = ("set", "source", "label", "prediction", "confidence", "unusualness")


@dataclass(frozen=True)
class ScoredInput:
    """The input `sample[index]`, with its row of the table and its raw OOD `score`."""

    row: dict[str, Any]
    score: float
    error: float  # of the prediction; 0 if it is correct or has no label
    prediction_margin: float  # by which the model prefers its prediction to the label
    sample: Sample
    index: int


@dataclass(frozen=True)
class _ScoredBatch:
    """The fields of several `ScoredInput`s, as columns."""

    rows: list[dict[str, Any]]
    scores: Tensor
    errors: Tensor
    prediction_margins: Tensor
    sample: Sample
    indices: Tensor

    def extract_input(self, position: int) -> ScoredInput:
        """Return one input in a sample of its own, so that it does not keep the batch in memory."""
        return ScoredInput(
            self.rows[position],
            float(self.scores[position]),
            float(self.errors[position]),
            float(self.prediction_margins[position]),
            self.sample[self.indices[position : position + 1]],
            index=0,
        )


class _ExampleRanking:
    """The `_MAX_EXAMPLE_COUNT` inputs with the lowest keys so far, in order. Earlier inputs win ties."""

    def __init__(self, key_count: int) -> None:
        self.inputs: list[ScoredInput] = []
        self._keys = np.empty((key_count, 0))

    def add_batch(self, batch: _ScoredBatch, keys: Sequence[Tensor], is_candidate: Tensor) -> None:
        """Rank the inputs of `batch` for which `is_candidate` holds. The first of `keys` is the primary."""
        positions = is_candidate.nonzero()[:, 0].numpy()
        new_keys = np.stack([key.double().numpy()[positions] for key in keys])
        all_keys = np.concatenate([self._keys, new_keys], axis=1)
        order = np.lexsort(all_keys[::-1])[:_MAX_EXAMPLE_COUNT]
        earlier_count = len(self.inputs)
        self._keys = all_keys[:, order]
        self.inputs = [
            self.inputs[index]
            if index < earlier_count
            else batch.extract_input(positions[index - earlier_count])
            for index in order.tolist()
        ]


class PredictionTable:
    """A row for each input, and the few inputs that the HTML report shows. No other input is kept.

    Attributes:
        rows: The validation inputs in the dataset's order, those without a source, and then the OOD sets.
        validation_count: The number of validation inputs among `rows`.
    """

    def __init__(self, detector: UnusualInputDetector, captions: CaptionTable, data: EvaluationData) -> None:
        self._detector = detector
        self._captions = captions
        self._data = data
        self._reference_scores = torch.empty(0)
        self.rows: list[dict[str, Any]] = []
        self.validation_count = 0
        self._false_negatives = _ExampleRanking(key_count=1)
        self._outliers = _ExampleRanking(key_count=1)
        self._confident_errors = _ExampleRanking(key_count=2)

    @property
    def false_negatives(self) -> list[ScoredInput]:
        """The unflagged OOD inputs with the lowest scores."""
        return self._false_negatives.inputs

    @property
    def outliers(self) -> list[ScoredInput]:
        """The validation inputs with the highest scores."""
        return self._outliers.inputs

    @property
    def confident_errors(self) -> list[ScoredInput]:
        """The validation inputs whose predictions disagree most with their labels."""
        return self._confident_errors.inputs

    def fill_rows(
        self,
        detection: DetectionScores,
        open_runner: Callable[[], AbstractContextManager[TaskRunner]],
        failures: FailureLog,
    ) -> None:
        """Add the held inputs with their scores in `detection`, and score the other validation inputs.

        `open_runner` is called at most once, and must run the weights that the detector was fitted on.
        """
        data = self._data
        self._reference_scores = detection.in_dist_table["detector"].sort().values
        dataset_indices = list(data.fingerprint["rows"])  # of the held inputs; empty if they are unknown
        is_fully_held = holds_whole_stream(data)
        if is_fully_held:  # the source of a stream's input is its position
            data = replace(data, sources={**data.sources, None: dataset_indices})
        if None in data.sources[None]:  # the keys are only positions in the loader
            dataset_indices = []
        held_rows = detection.in_dist_table["_row"].tolist() if dataset_indices else []
        held_indices = [dataset_indices[row] for row in held_rows]
        can_read_loader = data.adapter.input_module_name is None  # or else only the step computes the inputs
        reads_loader = can_read_loader and not is_fully_held
        if reads_loader:
            batches = iter_remaining_batches(data, set(held_indices))
        else:
            batches = iter_extra_held_batches(data, dataset_indices)
        row_indices = self._add_remaining_inputs(batches, open_runner, failures)
        # If the held inputs have no indices, the loader's pass has included them, unless it scored nothing.
        if held_indices or not (reads_loader and row_indices):
            self._add_validation_inputs(detection.in_dist_table, data.sources[None], data.in_dist_sample)
            row_indices += held_indices or [None] * len(self._reference_scores)
        sort_keys = np.array(row_indices, dtype=float)  # None becomes NaN, which is sorted last
        self.rows = list(map(self.rows.__getitem__, np.argsort(sort_keys, stable=True).tolist()))
        for name, table in detection.ood_tables.items():
            self._add_ood_inputs(name, table, data.sources[name], data.ood_samples[name])

    def to_csv(self) -> str:
        """Return `rows` as CSV text with a header."""
        return format_csv(_COLUMNS, self.rows)

    def _add_remaining_inputs(
        self,
        batches: Iterable[IndexedBatch],
        open_runner: Callable[[], AbstractContextManager[TaskRunner]],
        failures: FailureLog,
    ) -> list[int | None]:
        """Score the validation inputs in `batches`, and return their dataset indices, where known."""
        scored_indices: list[int | None] = []
        with (
            failures.warn_and_continue("the validation inputs that are not held"),
            use_global_seed(0, torch.device("cpu")),
            ExitStack() as stack,
        ):
            runner = None
            for indices, sources, sample in batches:
                if runner is None:
                    runner = stack.enter_context(open_runner())
                table = self._detector.fitted.compute_held_out_scores(
                    runner, sample.first_group, sample.labels, self._captions
                )
                self._add_validation_inputs({**table, "_row": torch.arange(len(sample))}, sources, sample)
                scored_indices += indices
        return scored_indices

    def _add_validation_inputs(self, table: Table, sources: Sequence[Any], sample: Sample) -> None:
        batch = self._add_rows("validation", table, sources, sample)
        self.validation_count += len(batch.rows)
        self._outliers.add_batch(batch, [-batch.scores], torch.ones(len(batch.rows), dtype=torch.bool))
        self._confident_errors.add_batch(batch, [-batch.errors, -batch.prediction_margins], batch.errors > 0)

    def _add_ood_inputs(self, set_name: str, table: Table, sources: Sequence[Any], sample: Sample) -> None:
        batch = self._add_rows(set_name, table, sources, sample)
        quantile_ranks = compute_quantile_ranks(batch.scores, self._reference_scores)
        flags = is_flagged(quantile_ranks, len(self._reference_scores), _FALSE_NEGATIVE_FPR)
        self._false_negatives.add_batch(batch, [batch.scores], ~flags)

    def _add_rows(self, set_name: str, table: Table, sources: Sequence[Any], sample: Sample) -> _ScoredBatch:
        """Append a row for each input in `table`, whose "_row" column indexes `sources` and `sample`."""
        scores = table[self._detector.score]
        errors = torch.zeros(len(scores))
        if "_outcomes" in table:
            errors = self._data.task.compute_errors(table["_outcomes"]).nan_to_num(0)
        margins = -table.get("_label_margin", torch.zeros(len(scores)))
        columns = {
            "set": [set_name] * len(scores),
            "source": map(sources.__getitem__, table["_row"].tolist()),
            **{name: self._captions.select_cells(name, table["_caption"]) for name in self._captions.columns},
            "unusualness": compute_quantile_ranks(scores, self._reference_scores).tolist(),
        }
        # With `map` and `zip`, no Python code runs for each input.
        rows = list(map(dict, map(zip, repeat(tuple(columns)), zip(*columns.values(), strict=True))))
        self.rows += rows
        return _ScoredBatch(rows, scores, errors, margins, sample, table["_row"])
