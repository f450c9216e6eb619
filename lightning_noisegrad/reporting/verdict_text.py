"""The verdict: which weights to keep, why, and what their detector catches, in at most 15 lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from lightning_noisegrad.detection.records import Record, compute_mean_auc, list_score_names
from lightning_noisegrad.evaluation.heatmap_data import DeclineExamples
from lightning_noisegrad.reporting.class_false_alarms import ClassFalseAlarms
from lightning_noisegrad.reporting.degradation_text import (
    describe_auc_drop,
    describe_cause,
    describe_stop,
    format_mean_auc_name,
    format_metric,
)
from lightning_noisegrad.reporting.detector_text import (
    MAX_NAME_LENGTH,
    describe_acceptance,
    describe_overflagged_classes,
    describe_scarce_groups,
)
from lightning_noisegrad.selection.checkpoint_selection import CheckpointSelection, UserSelection
from lightning_noisegrad.selection.history import filter_by_score, get_metric_above_chance
from lightning_noisegrad.tasks.registry import TASKS

NAN_HINT = "Look for NaN."
_MAX_LINE_COUNT = 14  # The page's path is appended as one more line.
_MAX_TABLE_ROWS = 4
_POOR_TPR = 0.5


@dataclass(frozen=True)
class Verdict(CheckpointSelection):
    """A selection with the text that explains it. `str(verdict)` is the whole text.

    Attributes:
        user_selection: What the user's own `ModelCheckpoint` prefers.
        detector_metrics: The saved detector's results on each set, from `compute_detector_figures`.
        baseline_metrics: The same for the model's own confidence, from `compute_baseline_figures`.
        in_dist_count: The number of validation inputs in those results.
        acceptance: The result of `compute_acceptance_figures`.
        overflagged_classes: The result of `find_overflagged_classes`.
        has_ood_examples: Whether the user supplied the OOD sets, which the detector has then learnt.
        file_lines: The last lines, which name the files.
        decline_examples: The inputs that the page shows before and after a decline of the Fisher AUC.
        missing_scores_hint: A sentence on why the last weights may have no scores.
    """

    user_selection: UserSelection | None = None
    detector_metrics: Mapping[str, Any] = field(default_factory=dict)
    baseline_metrics: Mapping[str, Any] = field(default_factory=dict)
    in_dist_count: int = 0
    acceptance: Mapping[str, Any] | None = None
    overflagged_classes: Sequence[ClassFalseAlarms] = ()
    has_ood_examples: bool = False
    file_lines: Sequence[str] = ()
    decline_examples: DeclineExamples | None = None
    missing_scores_hint: str = NAN_HINT

    def __str__(self) -> str:
        leading_lines = [f"Verdict: {self.advice}", *self.findings, *self.user_checkpoint_lines]
        trailing_lines = [
            *self.group_lines,
            *self.class_lines,
            *self.acceptance_lines,
            *self.next_steps,
            *self.file_lines,
        ]
        table_lines = self._format_table(_MAX_LINE_COUNT - len(leading_lines) - len(trailing_lines))
        return "\n".join([*leading_lines, *table_lines, *trailing_lines])

    @property
    def advice(self) -> str:
        """Which weights to keep, and how the other candidate compares."""
        kept, best = self.kept, self.best
        if kept is None:
            reason = "The last weights have no scores, and no earlier ones were saved."
            return f"none. {reason} {self.missing_scores_hint}"
        if best is None:
            metric_name = TASKS[kept["task"]].metric_name
            return f"none. On this validation data, the {metric_name} was never clearly above chance."
        if self.keeps_best:
            advice = f"keep the weights of epoch {kept['epoch']}, with {format_metric(kept)}."
            return f"{advice} {self._describe_last_weights(kept)}"
        advice = f"keep the last weights (epoch {kept['epoch']}), with {format_metric(kept)}."
        if self.is_best_better:
            return f"{advice} Those of epoch {best['epoch']} did better, but there is no checkpoint of them."
        if self.stop and best != kept:
            return f"{advice} They are clearly better than those of epoch {best['epoch']}."
        if len(self.history) > 1 and kept["task"] != "features":
            return f"{advice} No earlier ones were clearly better."
        return advice

    @property
    def findings(self) -> list[str]:
        """Why the run stopped, and whether the Fisher form saturated."""
        lines = [describe_stop(self.stop)] if self.stop else []
        records = filter_by_score(self.history, "fisher")
        if len(records) < 2:
            return lines
        degradation = self.find_degradation("fisher")
        if degradation is None:
            return [*lines, _describe_steady_fisher_auc(records[-1])]
        if degradation is not self.stop:
            caveat = "" if degradation.is_sustained else ", too recently to call it a lasting decline"
            lines.append(f"The {describe_auc_drop(degradation)}{caveat}.")
        return [*lines, describe_cause(degradation)]

    @property
    def user_checkpoint_lines(self) -> list[str]:
        """One line if the user's `ModelCheckpoint` prefers other weights than those that are kept."""
        kept, selection = self.kept, self.user_selection
        if kept is None or selection is None or selection.record["step"] == kept["step"]:
            return []
        preferred = selection.record
        axis: Literal["epoch", "step"] = "step" if preferred["epoch"] == kept["epoch"] else "epoch"
        shared_scores = set(list_score_names(kept)) & set(list_score_names(preferred))
        candidates = dict.fromkeys([self.rule.resolve_score(list_score_names(kept)), "fisher"])
        scores = [score for score in candidates if score in shared_scores]
        return [
            f"By {selection.monitored_key!r} your ModelCheckpoint prefers {axis} {preferred[axis]} "
            f"({_summarize_record(preferred, scores)}) to {axis} {kept[axis]} "
            f"({_summarize_record(kept, scores)})."
        ]

    @property
    def group_lines(self) -> list[str]:
        """One line if the detector's figures rest on few groups of near-duplicates."""
        sentence = describe_scarce_groups(self.detector_metrics, self.in_dist_count)
        return [sentence] if sentence else []

    @property
    def class_lines(self) -> list[str]:
        """One line if some classes have far more false positives than the nominal rate."""
        return [describe_overflagged_classes(self.overflagged_classes)] if self.overflagged_classes else []

    @property
    def acceptance_lines(self) -> list[str]:
        """One line on the share of predictions that `accept` accepts, if an error rate can be certified."""
        return [describe_acceptance(self.acceptance, self.has_ood_examples)] if self.acceptance else []

    @property
    def next_steps(self) -> list[str]:
        """Advice on how to get a better detector."""
        tprs = [
            metrics["caught"]["5%"][0]
            for metrics in self.detector_metrics.values()
            if "5%" in metrics["caught"]
        ]
        if not tprs:
            return []
        if not self.has_ood_examples:
            return ["These shifts only stand in. Give real examples as `unusual=`, and it learns them."]
        if min(tprs) < _POOR_TPR:
            return [
                "Detection is poor. Give it a few hundred examples, with each kind as a set of its own, and "
                "look at those that it misses."
            ]
        return []

    def _describe_last_weights(self, kept: Record) -> str:
        last = self.last
        if last is None:
            return f"The last have no scores. {self.missing_scores_hint}"
        if get_metric_above_chance(last) < get_metric_above_chance(kept):
            return f"The last had {format_metric(last)}."
        if not self.is_best_better:
            return "The last were replaced, as `restore_best_weights` asks."
        if self.stop:
            return f"The last had {format_metric(last)}, and a lower AUC."
        return "The last detected less."

    def _format_table(self, max_line_count: int) -> list[str]:
        """Return a heading and a row for each set, or for the hardest ones if there are many."""
        if not self.detector_metrics:
            return []
        rows = list(self.detector_metrics.items())
        scope = ""
        max_row_count = min(_MAX_TABLE_ROWS, max_line_count - 1)
        if len(rows) > max_row_count:
            scope = f", on the {max_row_count} hardest of {len(rows)} sets"
            rows = sorted(rows, key=lambda row: row[1]["auc"][0])[:max_row_count]
        labels = [" ".join(set_name.split())[:MAX_NAME_LENGTH] for set_name, _ in rows]
        label_width = max(map(len, labels))
        lines = [f"Its detector at 5% false alarms{scope}, with 95% intervals:"]
        for label, (_, metrics) in zip(labels, rows, strict=True):
            cells = [label.ljust(label_width), "AUC {:.2f} ({:.2f} to {:.2f})".format(*metrics["auc"])]
            if "5%" in metrics["caught"]:
                cells.append("catches {:.0%} ({:.0%} to {:.0%})".format(*metrics["caught"]["5%"]))
            lines.append("  " + "   ".join(cells))
        return lines


def _summarize_record(record: Record, scores: Sequence[str]) -> str:
    aucs = [
        f"{format_mean_auc_name(score, record)} {compute_mean_auc(record, score):.2f}" for score in scores
    ]
    return ", ".join([format_metric(record), *aucs])


def _describe_steady_fisher_auc(record: Record) -> str:
    auc = compute_mean_auc(record, "fisher")
    sampling_noise = 2 * fmean(set_record["null_error"] for set_record in record["sets"].values())
    auc_name = "mean AUC" if len(record["sets"]) > 1 else "AUC"
    figure = f"{auc:.2f} at epoch {record['epoch']}"
    if auc < 0.5 + sampling_noise:
        return f"The Fisher form misses these inputs ({auc_name} {figure}), so it cannot warn you."
    return f"The Fisher form has not saturated: its {auc_name} is {figure}."
