"""Whether a degradation stops the run, and which evaluation was the best."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from heapq import nlargest
from statistics import fmean, median

from lightning_noisegrad.detection.records import Record, compute_mean_auc, list_score_names
from lightning_noisegrad.selection.degradation import MIN_PEAK_METRIC_RATIO, Degradation, DegradationTest
from lightning_noisegrad.selection.history import filter_by_score, get_metric_above_chance, group_by_epoch
from lightning_noisegrad.selection.selection_score import DEFAULT_ACCURACY_WEIGHT, compute_selection_score

_PLATEAU_WINDOW = 4  # epochs, which are compared with at least as many earlier ones
_MAX_PLATEAU_GAIN = 0.002  # in the metric
_MAX_FITTED_LOSS_RATIO = 1 / 3  # of the training loss to the lowest validation loss
# Of the present metric. It is below `MIN_PEAK_METRIC_RATIO`, so that a checkpoint is not removed while its
# record can still be the peak.
_MIN_KEPT_PEAK_METRIC_RATIO = 0.8
_MAX_WEIGHTED_METRIC_LOSS = 0.02  # one point of accuracy at the default `accuracy_weight`


class ContinueReason(Enum):
    """Why a sustained degradation does not stop the run."""

    STOPPING_DISABLED = "early stopping is off"
    SET_LEARNT = "the model has learnt to classify this set"
    METRIC_IMPROVING = "the {metric} has not levelled off"
    DECAY_PENDING = "the learning rate may still decay, which usually improves the {metric}"
    MINIMUM_NOT_REACHED = "it has not reached `min_epochs` or `min_steps`"


@dataclass(frozen=True)
class StopRule:
    """The options of `AUCEarlyStopping`, and the decisions that follow from them and a history."""

    score: str = "fisher"
    patience: int = 4
    min_delta: float = 0.05
    accuracy_weight: float = DEFAULT_ACCURACY_WEIGHT

    def resolve_score(self, available_scores: Collection[str]) -> str:
        """Return the score to test. `novelty` replaces the Fisher form for a task that has none."""
        if self.score == "fisher" and "fisher" not in available_scores:
            return "novelty"
        return self.score

    def find_degradations(self, history: Sequence[Record]) -> list[Degradation]:
        """Return one for each OOD set whose AUC has fallen: sustained ones first, then the largest."""
        min_metric_ratio = MIN_PEAK_METRIC_RATIO if self.accuracy_weight else 0.0
        score = self.resolve_score(list_score_names(history[-1]))
        return DegradationTest(score, self.patience, self.min_delta, min_metric_ratio).find_degradations(
            history
        )

    def find_sustained_degradations(self, history: Sequence[Record]) -> list[Degradation]:
        """Return the degradations that have lasted `patience` epochs, with `is_set_learnt` ones last."""
        sustained = [each for each in self.find_degradations(history) if each.is_sustained]
        return sorted(sustained, key=lambda each: each.is_set_learnt)

    def find_degraded_set(self, history: Sequence[Record]) -> str | None:
        """Return the name of the set with a sustained degradation, for which the best record is selected."""
        degradations = self.find_sustained_degradations(history)
        return next((each.set_name for each in degradations if not each.is_set_learnt), None)

    def find_continue_reason(
        self, history: Sequence[Record], degradation: Degradation, is_decay_pending: Callable[[], bool]
    ) -> ContinueReason | None:
        """Return why training goes on despite a sustained `degradation`, or None if it should stop."""
        if degradation.is_set_learnt:
            return ContinueReason.SET_LEARNT
        if not self.accuracy_weight:
            return None
        epochs = group_by_epoch(history)
        if not has_metric_plateaued(epochs):
            return ContinueReason.METRIC_IMPROVING
        if not is_training_data_fitted(epochs) and is_decay_pending():
            return ContinueReason.DECAY_PENDING
        return None

    def select_best(self, history: Sequence[Record], set_name: str | None = None) -> Record | None:
        """Return the record with the highest selection score, among those with nearly the highest metric.

        The AUC is that on `set_name`, or the mean over all sets. Only the newest record ever replaces the
        best, since the weights of the others are gone.
        """
        best = None
        highest_metric = 0.0
        for record in self._filter_comparable(history):
            highest_metric = max(highest_metric, get_metric_above_chance(record))
            if best is None or not self.is_accurate_enough(best, highest_metric):
                best = record
            elif self.is_accurate_enough(record, highest_metric):
                best = max(best, record, key=lambda other: self._compute_selection_score(other, set_name))
        return best

    def select_checkpoint_before(self, degradation: Degradation, saved: Sequence[Record]) -> Record | None:
        """Return the `saved` record with the highest AUC, if that is clearly above the degraded one."""
        aucs = [self._get_auc(record, degradation.set_name) for record in self._filter_comparable(saved)]
        if max(aucs, default=0.0) <= degradation.current_auc + self.min_delta:
            return None
        return self._filter_comparable(saved)[aucs.index(max(aucs))]

    def select_peak(self, history: Sequence[Record], set_name: str) -> Record | None:
        """Return the record whose checkpoint to keep in case the AUC on `set_name` degrades later."""
        peak = None
        for record in self._filter_comparable(history):
            if peak is None or get_metric_above_chance(
                peak
            ) < _MIN_KEPT_PEAK_METRIC_RATIO * get_metric_above_chance(record):
                peak = record
            else:
                peak = max(peak, record, key=lambda other: self._get_auc(other, set_name))
        return peak

    def is_accurate_enough(self, record: Record, highest_metric: float) -> bool:
        """Return whether the metric of `record` is within the tolerance of `highest_metric`.

        Both are measured above chance. The tolerance is `_MAX_WEIGHTED_METRIC_LOSS / accuracy_weight`.
        """
        return (
            self.accuracy_weight * (highest_metric - get_metric_above_chance(record))
            <= _MAX_WEIGHTED_METRIC_LOSS + 1e-9
        )

    def _compute_selection_score(self, record: Record, set_name: str | None) -> float:
        auc, metric = self._get_auc(record, set_name), get_metric_above_chance(record)
        return compute_selection_score(auc, metric, self.accuracy_weight)

    def _get_auc(self, record: Record, set_name: str | None) -> float:
        return compute_mean_auc(record, self.resolve_score(list_score_names(record)), set_name)

    def _filter_comparable(self, history: Sequence[Record]) -> list[Record]:
        records = (
            filter_by_score(history, self.resolve_score(list_score_names(history[-1]))) if history else []
        )
        return [record for record in records if not record["at_chance"]]


def has_metric_plateaued(epochs: Sequence[Sequence[Record]]) -> bool:
    """Return whether the two best metrics of the last epochs barely exceed the two best before them.

    Each of the two spans has at least `_PLATEAU_WINDOW` epochs, and at least two evaluations.
    """
    last_epoch = epochs[-1][-1]["epoch"]
    recent_count = sum(records[-1]["epoch"] > last_epoch - _PLATEAU_WINDOW for records in epochs)
    recent_count = min(_PLATEAU_WINDOW, max(2, recent_count))
    if len(epochs) < 2 * recent_count:
        return False
    metrics = [fmean(map(get_metric_above_chance, records)) for records in epochs]
    earlier, recent = metrics[:-recent_count], metrics[-recent_count:]
    return fmean(nlargest(2, recent)) - fmean(nlargest(2, earlier)) <= _MAX_PLATEAU_GAIN


def is_training_data_fitted(epochs: Sequence[Sequence[Record]]) -> bool:
    """Return whether the training loss of the last three epochs is far below the lowest validation loss."""
    training_losses = [record["training_loss"] for records in epochs[-3:] for record in records]
    validation_losses = [record["validation_loss"] for records in epochs for record in records]
    known_training_losses = [loss for loss in training_losses if loss is not None]
    known_validation_losses = [loss for loss in validation_losses if loss is not None]
    if len(known_training_losses) < 2 or not known_validation_losses:
        return False
    return median(known_training_losses) < _MAX_FITTED_LOSS_RATIO * min(known_validation_losses)
