"""The summary of one evaluation. It holds plain values only, because it is stored in checkpoints."""

from statistics import fmean
from typing import NotRequired, TypedDict

MAX_STEPS_PER_EPOCH = 500  # a longer epoch counts as several
_Z_95 = 1.96  # standard errors in half of a 95% normal interval


class SetRecord(TypedDict):
    """The results on one OOD set. The dicts are by score name."""

    auc: dict[str, float]
    caught: dict[str, float]  # the true positive rate at a false positive rate of 5%
    parts: dict[str, dict[str, float]]  # the same for each corruption, if the set is a mix
    error: dict[str, float]  # DeLong's standard error of the AUC
    interval: NotRequired[dict[str, list[float]]]  # the AUC's 95% interval; earlier formats lack it
    null_error: float  # the standard error of an AUC of 0.5 on samples of these sizes
    confidence: float | None  # the mean top probability; None for a regression
    accuracy: float | None  # None if the set has no labels


class Record(TypedDict):
    """The results of one set of weights on the validation data and on each OOD set."""

    task: str
    epoch: int
    step: int
    accuracy: float | None  # balanced accuracy, or R² for a regression; None without labels
    chance: float
    at_chance: bool
    validation_loss: float | None  # the mean cross-entropy, or squared error, on all the validation data
    training_loss: float | None  # the same on some training steps since the previous record
    mistakes: dict[str, float]  # each score's AUC for the model's own errors, if it makes a few
    sets: dict[str, SetRecord]
    novelty_version: NotRequired[int]  # only if `novelty` and `detector` are those of an earlier release


def list_score_names(record: Record) -> list[str]:
    """Return the names of the record's scores, in the user's order."""
    return list(next(iter(record["sets"].values()))["auc"])


def compute_mean_auc(record: Record, score: str, set_name: str | None = None) -> float:
    """Return the AUC of `score` on the set `set_name`, or its mean over all sets."""
    set_records = record["sets"].values() if set_name is None else [record["sets"][set_name]]
    return fmean(set_record["auc"][score] for set_record in set_records)


def get_auc_interval(set_record: SetRecord, score: str) -> list[float]:
    """Return `[low, high]` for the AUC of `score`. A record of an earlier format has the normal interval."""
    if "interval" in set_record:
        return set_record["interval"][score]
    auc = set_record["auc"][score]
    half_width = _Z_95 * set_record["error"][score]
    return [max(0.0, auc - half_width), min(1.0, auc + half_width)]


def is_new_epoch(epoch: int, step: int, later_epoch: int, later_step: int) -> bool:
    """Return whether the later point lies in another epoch, or `MAX_STEPS_PER_EPOCH` steps further on."""
    return later_epoch != epoch or later_step - step >= MAX_STEPS_PER_EPOCH
