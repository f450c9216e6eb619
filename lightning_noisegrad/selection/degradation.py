"""The one analysis of a falling AUC, which the early stop, the verdict and the page all use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from lightning_noisegrad.detection.records import Record, compute_mean_auc
from lightning_noisegrad.selection.history import filter_by_score, get_metric_above_chance, group_by_epoch

MIN_PEAK_METRIC_RATIO = 0.9  # a network with less of the present metric above chance is barely trained
_MIN_SATURATED_CONFIDENCE = 0.6  # as a fraction of the range from chance to 1
_MAX_UNCERTAINTY_RATIO = 0.9  # under saturation, 1 - confidence shrinks at least to this fraction
_MIN_LEARNT_GAIN = 0.05  # in accuracy on the OOD set
_MIN_LEARNT_RATIO = 0.75  # of the accuracy on the OOD set to that on the validation data


@dataclass(frozen=True)
class Degradation:
    """A fall of one score's AUC on one OOD set, from the record `peak` to the record `current`."""

    score: str
    set_name: str
    peak: Record
    current: Record
    is_sustained: bool  # whether it has lasted for `patience` epochs

    @property
    def peak_auc(self) -> float:
        return compute_mean_auc(self.peak, self.score, self.set_name)

    @property
    def current_auc(self) -> float:
        return compute_mean_auc(self.current, self.score, self.set_name)

    @property
    def confidences(self) -> tuple[float, float]:
        """The mean top probability on the set, at the peak and now."""
        before, after = (record["sets"][self.set_name]["confidence"] for record in (self.peak, self.current))
        return before or 0.0, after or 0.0

    @property
    def is_set_learnt(self) -> bool:
        """Whether the model has learnt to classify the set, which is then no longer OOD to it."""
        before, after = (record["sets"][self.set_name]["accuracy"] for record in (self.peak, self.current))
        if before is None or after is None:
            return False
        return after >= max(before + _MIN_LEARNT_GAIN, _MIN_LEARNT_RATIO * (self.current["accuracy"] or 1))

    @property
    def is_saturation(self) -> bool:
        """Whether a trained network has become confident on the set, while the AUC of `gain` has held."""
        before, after = self.confidences
        chance = self.current["chance"] or 0.5
        is_trained = get_metric_above_chance(self.peak) >= MIN_PEAK_METRIC_RATIO * get_metric_above_chance(
            self.current
        )
        is_confident = after >= chance + _MIN_SATURATED_CONFIDENCE * (1 - chance)
        has_confidence_risen = 1 - after < _MAX_UNCERTAINTY_RATIO * (1 - before)
        peak_aucs, aucs = (record["sets"][self.set_name]["auc"] for record in (self.peak, self.current))
        gain_auc_drop = peak_aucs["gain"] - aucs["gain"] if "gain" in peak_aucs and "gain" in aucs else 0.0
        has_gain_held = gain_auc_drop <= (self.peak_auc - self.current_auc) / 2
        return is_trained and is_confident and has_confidence_risen and has_gain_held


@dataclass(frozen=True)
class DegradationTest:
    """A function of the history alone, so that a resumed run decides as an unbroken one does.

    Attributes:
        score: The score whose AUC is tested.
        patience: How many epochs in a row must lie below the peak.
        min_delta: The smallest fall in AUC that counts.
        min_metric_ratio: The fraction of the present metric above chance that the peak must have had.
    """

    score: str
    patience: int
    min_delta: float
    min_metric_ratio: float

    def find_degradations(self, history: Sequence[Record]) -> list[Degradation]:
        """Return one for each OOD set whose AUC has fallen: sustained ones first, then the largest."""
        epochs = group_by_epoch(filter_by_score(history, self.score))
        if not epochs:
            return []
        results = (self._test_set(epochs, set_name) for set_name in epochs[-1][-1]["sets"])
        return sorted(filter(None, results), key=lambda x: (not x.is_sustained, x.current_auc - x.peak_auc))

    def _test_set(self, epochs: list[list[Record]], set_name: str) -> Degradation | None:
        def get_auc(record: Record) -> float:
            return compute_mean_auc(record, self.score, set_name)

        current = epochs[-1][-1]
        aucs = [fmean(map(get_auc, records)) for records in epochs]
        metrics = [fmean(map(get_metric_above_chance, records)) for records in epochs]
        min_metric = self.min_metric_ratio * median(metrics[-3:])
        trained = [index for index, metric in enumerate(metrics) if metric >= min_metric]
        windows = [[index for index in trained if abs(index - center) <= 1] for center in trained]
        window = max(windows, key=lambda indices: _average_window(aucs, indices))
        peak_index = max(window, key=aucs.__getitem__)
        peak = epochs[peak_index][-1]

        # The sampling error is only the floor of the noise: the weights fluctuate too.
        sampling_noise = 2 * current["sets"][set_name]["null_error"]
        epoch_noise = median([abs(after - before) for before, after in pairwise(aucs)] or [0.0])
        smoothed_peak_auc = _average_window(aucs, window)
        threshold = smoothed_peak_auc - max(self.min_delta, sampling_noise, epoch_noise)
        first_degraded_index = len(epochs) - self._count_required_degraded_values(epochs)
        is_sustained = first_degraded_index > max(1, peak_index) and all(
            aucs[index] < smoothed_peak_auc and median(aucs[max(0, index - 2) : index + 1]) < threshold
            for index in range(first_degraded_index, len(epochs))
        )
        if is_sustained or get_auc(peak) - get_auc(current) > max(self.min_delta, sampling_noise):
            return Degradation(self.score, set_name, peak, current, is_sustained)
        return None

    def _count_required_degraded_values(self, epochs: list[list[Record]]) -> int:
        """Convert `patience` from epochs to evaluations, of which it takes at least two unless it is 1."""
        intervals = [after[0]["epoch"] - before[0]["epoch"] for before, after in pairwise(epochs)]
        interval = max(1, median(intervals or [1]))
        return min(self.patience, max(2, math.ceil(self.patience / interval)))


def _average_window(aucs: Sequence[float], indices: Sequence[int]) -> float:
    return fmean(aucs[index] for index in indices)
