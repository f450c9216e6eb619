"""The choice between the best validation's weights and the last ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from lightning_noisegrad.detection.records import Record, compute_mean_auc, list_score_names
from lightning_noisegrad.selection.degradation import Degradation
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.selection.history import (
    filter_by_score,
    get_detector_score_name,
    get_metric_above_chance,
)
from lightning_noisegrad.selection.selection_score import compute_selection_score

_MIN_ADVANTAGE = 0.01  # in selection score, for the best weights to be kept
_MIN_ADVANTAGE_AFTER_STOP = -0.03  # outweighs the accuracy that the best weights may give up


@dataclass(frozen=True)
class UserSelection:
    """The record that the user's own `ModelCheckpoint` prefers, and the key that it monitors."""

    record: Record
    monitored_key: str


def select_saved_best(
    rule: StopRule, history: Sequence[Record], set_name: str | None, is_saved: Callable[[Record], bool]
) -> Record | None:
    """Return the best record. If its checkpoint is lost, only a later saved record replaces it."""
    best = rule.select_best(history, set_name)
    if best is None or is_saved(best):
        return best
    saved_best = rule.select_best(list(filter(is_saved, history)), set_name)
    if saved_best is not None and saved_best["step"] >= best["step"]:
        return saved_best
    return best


@dataclass(frozen=True)
class CheckpointSelection:
    """The two candidates at the end of a run, and which of them to keep.

    Attributes:
        best: The best record by `rule`, or None if the model was never above chance.
        last: The record of the last weights, or None if they have no scores.
        best_path: The checkpoint of `best`, or "" if there is none.
        is_restored: Whether the best weights have already replaced the last ones in the module.
        stop: The degradation that stopped the run, if one did.
    """

    history: Sequence[Record]
    rule: StopRule
    best: Record | None
    last: Record | None
    best_path: str
    is_restored: bool = False
    stop: Degradation | None = None

    @property
    def is_best_better(self) -> bool:
        """After a stop the best weights win unless the last are clearly better; otherwise the reverse."""
        best, last = self.best, self.last
        if best is None or last is None:
            return best is not None
        if best == last:
            return False
        if last["task"] == "features" and not self.stop:
            return False  # no metric shows what the earlier weights would lose on the user's task
        if not self.rule.is_accurate_enough(best, get_metric_above_chance(last)):
            return False
        advantage = self._compute_advantage(best, last)
        return advantage > (_MIN_ADVANTAGE_AFTER_STOP if self.stop else _MIN_ADVANTAGE)

    @property
    def keeps_best(self) -> bool:
        """Whether the weights to keep are those in `best_path`, and differ from the last."""
        return bool(self.best_path) and self.best != self.last and (self.is_restored or self.is_best_better)

    @property
    def kept(self) -> Record | None:
        """The record of the weights to keep."""
        return self.best if self.keeps_best else self.last

    def find_degradation(self, score: str) -> Degradation | None:
        """Return the most severe degradation of `score`, which after a stop is the one that caused it."""
        if self.stop and self.stop.score == score:
            return self.stop
        degradations = replace(self.rule, score=score).find_degradations(self.history)
        return degradations[0] if degradations else None

    def find_peak_epochs(self) -> dict[str, int]:
        """Return the epoch of the peak for each score with a sustained degradation on some set."""
        peak_epochs = {}
        for score in list_score_names(self.history[-1]):
            degradation = self.find_degradation(score)
            if degradation and degradation.is_sustained:
                peak_epochs[score] = degradation.peak["epoch"]
        return peak_epochs

    def _compute_advantage(self, best: Record, last: Record) -> float:
        """Return the gap in the detector's selection score. The gap in AUC counts only beyond its error."""
        score = get_detector_score_name(last)
        auc_gap = 0.0
        if best in filter_by_score(self.history, score):
            auc_gap = compute_mean_auc(best, score) - compute_mean_auc(last, score)
        errors = [set_record["error"][score] for set_record in last["sets"].values()]
        standard_error = fmean(errors) / math.sqrt(len(errors))
        significant_auc_gap = math.copysign(max(0, abs(auc_gap) - standard_error), auc_gap)
        metric_gap = get_metric_above_chance(best) - get_metric_above_chance(last)
        return compute_selection_score(significant_auc_gap, metric_gap, self.rule.accuracy_weight)
