"""The score tables of the in-distribution sample and the OOD sets, for one set of weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor

from lightning_noisegrad.data.columns import Table, concatenate_tables, select_rows
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.auc import (
    Auc,
    compute_grouped_auc,
    compute_null_standard_error,
    compute_tpr_at_fpr,
    detection_auc,
)
from lightning_noisegrad.detection.near_duplicates import get_group_ids
from lightning_noisegrad.detection.records import Record, SetRecord
from lightning_noisegrad.detection.scores import SCORES, Scorer
from lightning_noisegrad.errors import NonFiniteError
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.task import MetricSummary, Task
from lightning_noisegrad.tasks.task_runner import TaskRunner

_MAX_CONCATENATED_BYTES = 2**27  # up to this total size, all samples are scored as one
_MIN_ROWS_FOR_TPR = 20  # in-distribution rows; fewer cannot set a threshold at a false positive rate of 5%
_MIN_ROWS_PER_OUTCOME = 5  # correct and misclassified rows, for an AUC between them


@dataclass(frozen=True)
class DetectionScores:
    """The scores of the in-distribution sample and of each OOD set.

    Each table has a column for every score, the other columns of the `Scorer`, and `_row`: each input's index
    in its sample, since inputs with a NaN score are removed. `fits` holds the fitted scores by name.

    `extended` holds some of the scores on more inputs, of which these tables' inputs are a prefix. Those
    scores are fitted on its tables, and their AUCs come from there.
    """

    task: Task
    score_names: list[str]
    in_dist_table: Table
    ood_tables: dict[str, Table]
    fits: dict[str, Any]
    extended: Self | None = None

    @classmethod
    def from_tables(
        cls,
        task: Task,
        scorer: Scorer,
        in_dist_table: Table,
        ood_tables: dict[str, Table],
        use_outlier_exposure: bool,
        extended: Self | None = None,
    ) -> Self:
        """Fit the scores that have a `fitted_class`, and add their columns to the tables in place.

        `use_outlier_exposure` fits on `ood_tables`. Without it, `detector` equals `novelty`.
        """
        scores = scorer.get_scores_for_task(task)
        tables = [in_dist_table, *ood_tables.values()]
        fits = {}
        if extended:
            fits.update(extended.fits)
            extended_tables = [extended.in_dist_table, *extended.ood_tables.values()]
            for table, extended_table in zip(tables, extended_tables, strict=True):
                table.update(select_rows(extended_table, slice(len(table["_row"]))))
        for name in SCORES:
            if name in fits or name not in scores or not scores[name].fitted_class:
                continue
            if name == "detector" and not (use_outlier_exposure and ood_tables):
                new_columns = [{name: table["novelty"]} for table in tables]
            else:
                fits[name], new_columns = scores[name].fitted_class.fit(in_dist_table, ood_tables)
            for table, columns in zip(tables, new_columns, strict=True):
                table.update(columns)
                table[name] = columns[name].double()
        return cls(task, list(scores), in_dist_table, ood_tables, fits, extended)

    @property
    def ranking_score(self) -> str:
        """The name of the score by which individual inputs are ranked."""
        return "detector" if "detector" in self.score_names else self.score_names[0]

    def get_largest_sample(self, score: str) -> Self:
        """Return `extended` if it has `score`, and otherwise these scores."""
        return self.extended if self.extended and score in self.extended.score_names else self

    def compute_auc(self, score: str, set_name: str | None = None) -> Auc:
        """Return the AUC of `score` on the OOD set `set_name` or, by default, its mean over all sets."""
        sample = self.get_largest_sample(score)
        tables = sample.ood_tables.values() if set_name is None else [sample.ood_tables[set_name]]
        group_ids = [get_group_ids(table) for table in (sample.in_dist_table, *tables)]
        return compute_grouped_auc(sample.in_dist_table[score], [table[score] for table in tables], group_ids)

    def build_record(
        self, epoch: int, step: int, metric: MetricSummary | None, mixes: Mapping[str, Sequence[str]]
    ) -> Record:
        """Return the history record of these scores.

        Args:
            metric: The task's metric on the whole validation set. If None, that of the sample is used.
            mixes: For each set that mixes several corruptions, their names. Its rows cycle through them.
        """
        metric = metric or compute_table_metric(self.in_dist_table, self.task)
        if metric and not metric.has_varied_labels:
            metric = None
        return Record(
            task=self.task.name,
            epoch=epoch,
            step=step,
            accuracy=metric.value if metric else None,
            chance=metric.chance if metric else 0.0,
            at_chance=metric is not None and not metric.is_above_chance,
            validation_loss=None,
            training_loss=None,
            mistakes=self._compute_misclassification_aucs(),
            sets={name: self._build_set_record(name, mixes.get(name, ())) for name in self.ood_tables},
        )

    def _build_set_record(self, set_name: str, corruption_names: Sequence[str]) -> SetRecord:
        table = self.ood_tables[set_name]
        in_dist_count = len(self.in_dist_table["_row"])
        aucs = {score: self.compute_auc(score, set_name) for score in self.score_names}
        metric = compute_table_metric(table, self.task)

        tprs = {}
        tprs_by_corruption = {}
        if in_dist_count >= _MIN_ROWS_FOR_TPR:
            tprs = self._compute_tprs(table)
            for index, corruption in enumerate(corruption_names):
                subset = select_rows(table, table["_row"] % len(corruption_names) == index)
                if len(subset["_row"]):
                    tprs_by_corruption[corruption] = self._compute_tprs(subset)

        return SetRecord(
            parts=tprs_by_corruption,
            auc={score: auc.value for score, auc in aucs.items()},
            caught=tprs,
            error={score: auc.error for score, auc in aucs.items()},
            interval={score: [auc.low, auc.high] for score, auc in aucs.items()},
            null_error=compute_null_standard_error(in_dist_count, len(table["_row"])),
            confidence=float(table["_confidence"].mean()) if "_confidence" in table else None,
            accuracy=metric.value if metric else None,
        )

    def _compute_tprs(self, ood_table: Table) -> dict[str, float]:
        """Return each score's true positive rate on `ood_table`, at a false positive rate of 5%."""
        return {
            name: compute_tpr_at_fpr(self.in_dist_table[name], ood_table[name]) for name in self.score_names
        }

    def _compute_misclassification_aucs(self) -> dict[str, float]:
        """Return each score's AUC for detecting the model's errors on the in-distribution sample.

        If most inputs have some error, as in segmentation and regression, errors above the median count.
        """
        table = self.in_dist_table
        if "_outcomes" not in table:
            return {}
        errors = self.task.compute_errors(table["_outcomes"])
        is_wrong = errors > errors.nanmedian()
        if not is_wrong.any():
            is_wrong = errors > 0
        is_correct = ~(is_wrong | errors.isnan())
        if min(is_correct.sum(), is_wrong.sum()) < _MIN_ROWS_PER_OUTCOME:
            return {}
        return {
            name: detection_auc(table[name][is_correct], table[name][is_wrong]) for name in self.score_names
        }


def compute_table_metric(table: Table, task: Task) -> MetricSummary | None:
    """Return the task's metric over the rows of `table`, or None if no row has a label."""
    if "_outcomes" not in table or task.compute_errors(table["_outcomes"]).isnan().all():
        return None
    return task.compute_metric(task.compute_metric_state(table["_outcomes"]))


def compute_score_tables(
    samples: Sequence[Sample],
    scorer: Scorer,
    runner: TaskRunner,
    collective: Collective,
    captions: CaptionTable | None = None,
) -> list[Table]:
    """Return the table of each of `samples`, without the rows that have a NaN score.

    The work is split across the ranks, and small samples share their passes. The tables also have the columns
    `_row`, the index in the sample, and `_content`, the sample hash.

    Raises:
        NonFiniteError: More than half of a sample's rows have a NaN score.
    """
    return defer_score_tables(samples, scorer, runner, collective, captions)()


def defer_score_tables(
    samples: Sequence[Sample],
    scorer: Scorer,
    runner: TaskRunner,
    collective: Collective,
    captions: CaptionTable | None = None,
) -> Callable[[], list[Table]]:
    """Score this rank's shards now, and return a function that gives the result of `compute_score_tables`.

    The shards are gathered by the next operation of `collective`.
    """
    get_tables = _defer_unfiltered_tables(samples, scorer, runner, collective, captions)
    return cache(lambda: _filter_tables(get_tables(), samples, scorer))


def _filter_tables(tables: Sequence[Table], samples: Sequence[Sample], scorer: Scorer) -> list[Table]:
    for table, sample in zip(tables, samples, strict=True):
        nan_count = int(scorer.find_nan_rows(table).sum())
        if 2 * nan_count > len(sample):
            raise NonFiniteError(
                f"{nan_count} of {len(sample)} inputs have NaN scores. Look for NaN or infinite "
                "values in the weights and the inputs."
            )
    return [_remove_nan_rows(scorer, table, sample) for table, sample in zip(tables, samples, strict=True)]


def defer_extended_tables(
    get_tables: Callable[[], list[Table]],
    samples: Sequence[Sample],
    scored_count: int,
    scorer: Scorer,
    runner: TaskRunner,
    collective: Collective,
) -> Callable[[], list[Table]]:
    """Do as `defer_score_tables`, given its result `get_tables` for the first `scored_count` inputs of each.

    A table that grows keeps only the columns that `scorer` computes without labels.
    """
    remainders = {
        index: replace(sample[scored_count:], labels=None)
        for index, sample in enumerate(samples)
        if len(sample) > scored_count
    }
    get_new_tables = _defer_unfiltered_tables(list(remainders.values()), scorer, runner, collective)

    def get_extended_tables() -> list[Table]:
        tables = [dict(table) for table in get_tables()]
        for (index, remainder), new_table in zip(remainders.items(), get_new_tables(), strict=True):
            valid_rows = _remove_nan_rows(scorer, new_table, remainder)
            valid_rows["_row"] += scored_count
            tables[index] = concatenate_tables([tables[index], valid_rows])
        return tables

    return get_extended_tables


def _defer_unfiltered_tables(
    samples: Sequence[Sample],
    scorer: Scorer,
    runner: TaskRunner,
    collective: Collective,
    captions: CaptionTable | None = None,
) -> Callable[[], list[Table]]:
    def score_shard(sample: Sample, rows: slice) -> Table:
        shard = sample[rows]
        tables = [
            scorer.compute_table(runner, inputs, labels, captions)
            for inputs, labels in shard.list_labelled_groups()
        ]
        return select_rows(concatenate_tables(tables), shard.inverse_permutation)

    def score_sample(sample: Sample) -> Callable[[], list[Table]]:
        return collective.defer_split_across_ranks(partial(score_shard, sample), len(sample))

    has_extra_passes = any(spec.source == "extra passes" for spec in scorer.scores.values())
    total_bytes = sum(len(sample) * sample.first_group.row_bytes for sample in samples)
    if has_extra_passes or total_bytes > _MAX_CONCATENATED_BYTES:
        shard_getters = [score_sample(sample) for sample in samples]
        return lambda: [concatenate_tables(get_shards()) for get_shards in shard_getters]
    get_combined_shards = score_sample(Sample.cat(samples))

    def split_combined_table() -> list[Table]:
        combined_table = concatenate_tables(get_combined_shards())
        boundaries = accumulate(map(len, samples), initial=0)
        return [select_rows(combined_table, slice(start, stop)) for start, stop in pairwise(boundaries)]

    return split_combined_table


def _remove_nan_rows(scorer: Scorer, table: Table, sample: Sample) -> Table:
    is_nan = scorer.find_nan_rows(table)
    identifiers = {"_row": torch.arange(len(is_nan)), "_content": cast(Tensor, sample.sample_hashes)}
    return select_rows(table | identifiers, ~is_nan)
