"""Scoring a whole dataset with a detector, and testing it for distribution shift."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.stats import betabinom
from torch import Tensor
from tqdm.auto import tqdm

from lightning_noisegrad.data.corruptions import is_corruption_name
from lightning_noisegrad.data.csv_format import format_csv
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.file_io import write_text_atomically
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.item_source import ItemSource
from lightning_noisegrad.data.ood_loading import to_named_ood_sources
from lightning_noisegrad.data.pipeline import DecodedChunk, InputPipeline
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.sample_sources import SampleSource
from lightning_noisegrad.data.table_decoder import describe_invalid_cells
from lightning_noisegrad.detection.acceptance import compute_gated_log_odds
from lightning_noisegrad.detection.auc import compute_quantile_ranks, compute_threshold_rank, is_flagged
from lightning_noisegrad.detection.selective_risk import Certificate
from lightning_noisegrad.errors import require
from lightning_noisegrad.serving.fitted_score import FittedScore
from lightning_noisegrad.serving.scan_pipeline import iter_checked_chunks
from lightning_noisegrad.serving.shape_checks import check_batch_dimension, describe_size_mismatch
from lightning_noisegrad.tasks.caption_table import CaptionTable

_TEST_FPR = 0.05  # the false positive rate of the flags that `p_value` counts
_SIGNIFICANCE_LEVEL = 0.01
_MAX_LISTED_SETS = 4
_MAX_LISTED_INPUTS = 5
_PROGRESS_DELAY_SECONDS = 2
_DROPPED_ERROR = "The loader's `collate_fn` drops this input."
_NAN_ERROR = "The model returns NaN for this input. Look for a missing or infinite value in it."

Row = dict[str, Any]


@dataclass(frozen=True)
class Scan:
    """The result of `UnusualInputDetector.scan`. `str(scan)` is a summary.

    Attributes:
        rows: One dict for each input: its `source`, `prediction`, `confidence`, `unusualness` and
            `is_flagged`, the unusual set that it `resembles` if it is flagged and similar to one, and the
            `error` if it could not be scored. A row with an error is flagged.
        p_value: The probability that at least this many in-distribution inputs would be flagged, at a false
            positive rate of 5%. Rows with an error do not count.
        false_alarm_rate: The false positive rate of `is_flagged`.
        max_error_rate: If it is not None, each row also has `is_accepted`, which is False with an error.
    """

    rows: Sequence[Row] = field(repr=False)
    p_value: float
    false_alarm_rate: float
    max_error_rate: float | None = None

    def save(self, path: str | os.PathLike) -> None:
        """Write `rows` as a CSV file, atomically, to a local path or an fsspec URL."""
        write_text_atomically(path, format_csv(list(self.rows[0]), self.rows))

    def __str__(self) -> str:
        flagged_rows = [row for row in self.rows if row["is_flagged"] and not row["error"]]
        flagged_rows.sort(key=lambda row: -row["unusualness"])
        unreadable_rows = [row for row in self.rows if row["error"]]
        scored_count = len(self.rows) - len(unreadable_rows)
        conclusion = "is unusual" if self.p_value < _SIGNIFICANCE_LEVEL else "shows no clear sign of change"
        lines = [
            f"{len(flagged_rows)} of {scored_count} inputs are flagged. "
            f"Of usual ones, {100 * self.false_alarm_rate:g}% would be.",
            f"The batch as a whole {conclusion} (p = {self.p_value:.2g}).",
        ]
        if self.max_error_rate is not None:
            accepted_count = sum(row["is_accepted"] for row in self.rows)
            lines.append(
                f"At an error rate of at most {100 * self.max_error_rate:g}% on usual inputs, "
                f"{accepted_count} of {scored_count} inputs are accepted."
            )
        # "unusual" is the default name of a single set, which says nothing.
        set_counts = Counter(
            row["resembles"] for row in flagged_rows if row["resembles"] not in (None, "unusual")
        )
        if set_counts:
            sets = ", ".join(
                f"{name!r} ({count})" for name, count in set_counts.most_common(_MAX_LISTED_SETS)
            )
            lines.append(f"Flagged inputs resemble {sets}.")
        if flagged_rows:
            lines.append("Among the most unusual:")
            lines += [f"  {row['source']!r}" for row in flagged_rows[:_MAX_LISTED_INPUTS]]
        if unreadable_rows:
            first_source = unreadable_rows[0]["source"]
            lines.append(
                f"{len(unreadable_rows)} could not be read, and are flagged. The first: {first_source!r}."
            )
        return "\n".join(lines)


def scan_inputs(
    fitted: FittedScore,
    reference_scores: Tensor,
    data: Any,
    transform: Transform | None,
    fpr: float,
    certificate: Certificate | None,
) -> Scan:
    """Score `data` one chunk at a time against the sorted `reference_scores`, and flag at the rate `fpr`.

    With a `certificate`, the rows have `is_accepted`.
    """
    values = to_named_ood_sources(data).values()
    require(
        not any(map(is_corruption_name, values)),
        "A built-in shift needs validation data. Give the inputs themselves.",
    )
    sources = [ItemSource.from_value(value) for value in values]
    total = (
        None if any(source.is_stream for source in sources) else sum(len(s.indices or ()) for s in sources)
    )
    rows: list[Row] = []
    with (
        tqdm(
            desc="scan", total=total, unit=" inputs", leave=False, delay=_PROGRESS_DELAY_SECONDS
        ) as progress,
        torch.no_grad(),
    ):
        for pipeline, chunk in iter_checked_chunks(fitted, sources, transform):
            rows += _score_chunk(fitted, reference_scores, pipeline, chunk, fpr, certificate)
            progress.update(len(chunk.sources))
    require(rows, "There is nothing to scan. Give at least one input.")
    quantile_ranks = [row["unusualness"] for row in rows if not row["error"]]
    max_error_rate = certificate.max_error_rate if certificate else None
    return Scan(rows, _compute_p_value(quantile_ranks, len(reference_scores)), fpr, max_error_rate)


def _score_chunk(
    fitted: FittedScore,
    reference_scores: Tensor,
    pipeline: InputPipeline,
    chunk: DecodedChunk,
    fpr: float,
    certificate: Certificate | None,
) -> list[Row]:
    """Return the rows of `chunk`, in the order of its items."""
    batches = list(pipeline.build_inputs(chunk))
    row_positions = np.fromiter(chain.from_iterable(batch.positions for batch in batches), dtype=np.int64)
    sample = Sample.from_batches([batch.inputs for batch in batches])
    positions: list[int] = []
    rows: list[Row] = []
    for indices, inputs in sample.groups:
        group_positions = row_positions[indices.cpu().numpy()].tolist()
        positions += group_positions
        rows += _score_batch(
            fitted, reference_scores, inputs, [chunk.sources[p] for p in group_positions], fpr, certificate
        )
    if not chunk.invalid_cells and positions == list(range(len(chunk.sources))):
        return rows
    for row, position in zip(rows, positions, strict=True):
        if row["error"] and position in chunk.invalid_cells:
            row["error"] = describe_invalid_cells(chunk.invalid_cells[position])
    for position in set(range(len(chunk.sources))).difference(positions):
        positions.append(position)
        error = str(chunk.errors.get(position, _DROPPED_ERROR))
        rows.append(_build_error_row(chunk.sources[position], error, certificate))
    return [rows[index] for index in sorted(range(len(rows)), key=positions.__getitem__)]


def _build_error_row(source: SampleSource | None, error: str, certificate: Certificate | None) -> Row:
    empty_columns = dict.fromkeys(("prediction", "confidence", "unusualness"))
    row = {"source": source, **empty_columns, "is_flagged": True, "resembles": None, "error": error}
    return {**row, "is_accepted": False} if certificate else row


def _score_batch(
    fitted: FittedScore,
    reference_scores: Tensor,
    inputs: Inputs,
    sources: list[Any],
    fpr: float,
    certificate: Certificate | None,
) -> list[Row]:
    if fitted.stored_preprocessing.answers:
        size_mismatch = describe_size_mismatch(fitted.metadata["inputs"], inputs.tensor_tree)
        require(not size_mismatch, size_mismatch)
    check_batch_dimension(fitted.metadata["inputs"], inputs.tensor_tree)
    with fitted.open_runner(inputs) as runner:
        captions = CaptionTable(runner.task, fitted.metadata["class_names"])
        table = fitted.compute_held_out_scores(runner, inputs, None, captions)
    quantile_ranks = compute_quantile_ranks(table[fitted.name], reference_scores)
    flags = is_flagged(quantile_ranks, len(reference_scores), fpr).tolist()
    set_names = [None] * len(inputs)
    if "detector" in fitted.fits:
        set_names = fitted.fits["detector"].find_resembled_sets(table)
    predictions = captions.select_cells("prediction", table["_caption"])
    confidences = captions.select_cells("confidence", table["_caption"])
    columns = zip(sources, predictions, confidences, quantile_ranks.tolist(), flags, set_names, strict=True)
    rows = [
        {
            "source": source,
            "prediction": prediction,
            "confidence": confidence,
            "unusualness": quantile_rank,
            "is_flagged": flag,
            "resembles": set_name if flag else None,
            "error": None,
        }
        for source, prediction, confidence, quantile_rank, flag, set_name in columns
    ]
    if certificate:
        log_odds = compute_gated_log_odds(table, table[fitted.name], reference_scores)
        for row, is_accepted in zip(rows, (log_odds > certificate.threshold).tolist(), strict=True):
            row["is_accepted"] = is_accepted
    for index in table["_centered_energy"].isnan().nonzero().flatten().tolist():
        rows[index] = _build_error_row(sources[index], _NAN_ERROR, certificate)
    return rows


def _compute_p_value(quantile_ranks: list[float], reference_count: int) -> float:
    """Return the probability of at least the observed number of flags, if all inputs are in-distribution.

    The threshold is the k-th largest of n reference scores. Its true false positive rate follows
    Beta(k, n + 1 - k), so the number of flags is beta-binomial.
    """
    threshold_rank = max(1, compute_threshold_rank(reference_count, _TEST_FPR))
    fpr = threshold_rank / (reference_count + 1)
    flags = is_flagged(torch.tensor(quantile_ranks, dtype=torch.float64), reference_count, fpr)
    flag_count = int(flags.sum())
    beta = reference_count + 1 - threshold_rank
    return float(betabinom.sf(flag_count - 1, len(quantile_ranks), threshold_rank, beta))
