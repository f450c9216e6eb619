"""Ranking the runs of a sweep by their verdict files."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from lightning_noisegrad.data.file_io import write_text_atomically
from lightning_noisegrad.errors import require
from lightning_noisegrad.evaluation.data_fingerprint import is_same_data
from lightning_noisegrad.reporting.templating import render_template
from lightning_noisegrad.selection.selection_score import DEFAULT_ACCURACY_WEIGHT, compute_selection_score
from lightning_noisegrad.serving.run_artifacts import find_verdict_paths, read_verdict
from lightning_noisegrad.tasks.registry import TASKS
from lightning_noisegrad.tasks.task import Task

_Z_95 = 1.96  # standard errors in half of a 95% interval
_COLUMN_FORMATS = {"accuracy": ".3f", "detector_auc": ".2f", "caught": ".0%"}
# What an unreadable file raises, or a JSON file with missing entries or entries of other types.
_DAMAGED_VERDICT_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `str(comparison)` is a table.

    Attributes:
        rows: One dict for each run, best first: the `run`'s directory, the `epoch` to keep, its `accuracy`,
            the `detector_auc`, the true positive rate `caught` at a false positive rate of 5%, and the
            hyper-parameters that differ between the runs. The detector's figures are means over the OOD sets.
        notes: Sentences on whether the lead is significant, and on the runs that could not be compared.
        metric_name: What `accuracy` is, and its heading in the table: "balanced accuracy" or "R²".
    """

    rows: Sequence[dict[str, Any]]
    notes: Sequence[str]
    metric_name: str = Task.metric_name

    def __str__(self) -> str:
        table = self._format_table()
        column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, column_widths)).rstrip() for row in table]
        return "\n".join([*lines, *self.notes])

    def save(self, path: str | os.PathLike) -> None:
        """Write the comparison to `path` as an HTML page."""
        html = render_template(
            "comparison.html", table=self._format_table(), notes=self.notes, metric_name=self.metric_name
        )
        write_text_atomically(path, html)

    def _format_table(self) -> list[list[str]]:
        headings = {"accuracy": self.metric_name}
        header = [_format_cell(headings.get(column, column), "") for column in self.rows[0]]
        body = [
            [_format_cell(value, _COLUMN_FORMATS.get(column, "")) for column, value in row.items()]
            for row in self.rows
        ]
        return [header, *body]


@dataclass(frozen=True)
class _RunSummary:
    """All that `compare` uses of one verdict, so that a damaged one fails while it is read."""

    name: str
    columns: dict[str, Any]
    metric_name: str
    hyperparameters: dict[str, Any]
    data_fingerprint: dict[str, Any]
    selection_score: float
    score_variance: float

    @classmethod
    def from_verdict(cls, name: str, verdict: Mapping[str, Any]) -> Self:
        """Summarize a verdict that has kept weights and a detector."""
        kept_record = verdict["kept"]
        auc = verdict["detector_auc"]
        tprs_by_set = [figures["caught"] for figures in verdict["detector"].values()]
        tprs = [tpr_by_fpr["5%"][0] for tpr_by_fpr in tprs_by_set if "5%" in tpr_by_fpr]
        columns = {
            "run": name,
            "epoch": kept_record["epoch"],
            "accuracy": kept_record["accuracy"],
            "detector_auc": auc["value"],
            "caught": fmean(tprs) if tprs else None,
        }
        metric = kept_record["accuracy"] or 0
        # The metric is treated as a binomial proportion, also where it is R².
        metric_variance = max(0, metric * (1 - metric)) / verdict["data"]["rows"]
        _has_same_data(verdict["data"], verdict["data"])  # It raises if entries are missing.
        return cls(
            name=name,
            columns=columns,
            metric_name=TASKS.get(kept_record["task"], Task).metric_name,
            hyperparameters=dict(verdict["hyper_parameters"]),
            data_fingerprint=verdict["data"],
            selection_score=compute_selection_score(auc["value"], metric, DEFAULT_ACCURACY_WEIGHT),
            score_variance=auc["error"] ** 2 + DEFAULT_ACCURACY_WEIGHT**2 * metric_variance,
        )


def compare(*folders: str | os.PathLike) -> Comparison:
    """Rank the runs in or under the directories `folders` by the detector's AUC plus twice the metric.

    The metric is the balanced accuracy, or R² for a regression. A run whose verdict is damaged, or has no
    detector, is left out and named in the notes.
    """
    runs = []
    damaged_names = []
    names_without_detector = []
    for path in _find_all_verdict_paths(folders):
        name = path.removesuffix("/verdict.json")
        try:
            verdict = read_verdict(path)
            if verdict.get("kept") and verdict["detector_auc"]:
                runs.append(_RunSummary.from_verdict(name, verdict))
            else:
                names_without_detector.append(name)
        except _DAMAGED_VERDICT_ERRORS:
            damaged_names.append(name)
    damage_notes = _describe_omitted_runs(damaged_names, "because the verdict file is damaged")
    remedy = "None of these runs has a detector's figures. `audit` their checkpoints with a `log_dir`."
    require(runs, " ".join([remedy, *damage_notes]))
    runs.sort(key=lambda run: -run.selection_score)
    varied_names = _find_varied_hyperparameters(runs)
    notes = [
        *_describe_ranking(runs),
        *_describe_omitted_runs(names_without_detector, "because there are no detector figures"),
        *damage_notes,
    ]
    metric_name = " or ".join(dict.fromkeys(run.metric_name for run in runs))
    return Comparison([_build_row(run, varied_names) for run in runs], notes, metric_name)


def _find_all_verdict_paths(directories: Sequence[str | os.PathLike]) -> list[str]:
    paths_by_target: dict[str, str] = {}
    for directory in directories:
        paths = find_verdict_paths(directory, "**/*verdict.json")
        require(
            paths, f"There is no verdict.json in or under {directory}. Give the directories of finished runs."
        )
        for path in paths:
            paths_by_target.setdefault(os.path.realpath(path), path)
    return list(paths_by_target.values())


def _find_varied_hyperparameters(runs: Sequence[_RunSummary]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.hyperparameters)
    return [name for name in names if len({repr(run.hyperparameters.get(name)) for run in runs}) > 1]


def _build_row(run: _RunSummary, hyperparameter_names: Sequence[str]) -> dict[str, Any]:
    row = dict(run.columns)
    for name in hyperparameter_names:
        column = f"hparams.{name}" if name in run.columns else name
        row[column] = run.hyperparameters.get(name)
    return row


def _format_cell(value: Any, format_spec: str) -> str:
    """Return `value` on one line, or "-" for None."""
    return "-" if value is None else " ".join(format(value, format_spec).split())


def _describe_ranking(ranked_runs: Sequence[_RunSummary]) -> list[str]:
    best, *others = ranked_runs
    comparable_runs = [run for run in others if _has_same_data(best.data_fingerprint, run.data_fingerprint)]
    incomparable_names = [run.name for run in others if run not in comparable_runs]
    tied_names = [run.name for run in comparable_runs if _is_gap_within_noise(best, run)]
    if tied_names:
        notes = [f"{best.name} comes first, but its gap to {', '.join(tied_names)} is within the noise."]
    elif comparable_runs:
        notes = [f"{best.name} comes first, by a clear margin."]
    else:
        notes = [f"{best.name} comes first."]
    if incomparable_names:
        listed_names = ", ".join(incomparable_names)
        notes.append(f"Scored on different data than it, and so not comparable: {listed_names}.")
    return notes


def _describe_omitted_runs(names: Sequence[str], reason: str) -> list[str]:
    return [f"Left out, {reason}: {', '.join(names)}."] if names else []


def _is_gap_within_noise(best: _RunSummary, other: _RunSummary) -> bool:
    gap = best.selection_score - other.selection_score
    return gap <= _Z_95 * math.sqrt(best.score_variance + other.score_variance)


def _has_same_data(first: dict[str, Any], second: dict[str, Any]) -> bool:
    has_same_corruptions = first["shifts"] == second["shifts"]
    return has_same_corruptions and is_same_data(first, second) and is_same_data(second, first)
