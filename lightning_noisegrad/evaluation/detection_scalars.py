"""The scalars that the detection stage logs, and their keys."""

from collections.abc import Collection
from statistics import fmean

from lightning_noisegrad.detection.auc import fpr_at_95_tpr
from lightning_noisegrad.detection.records import Record, compute_mean_auc
from lightning_noisegrad.detection.score_table import DetectionScores


def compute_detection_scalars(detection: DetectionScores, record: Record) -> dict[str, float]:
    """Return the AUCs, the first score's interval and false positive rate, the confidence and the metric."""
    auc_keys = map_auc_keys(detection.score_names, record["sets"])
    scalars = {key: compute_mean_auc(record, score, set_name) for key, (score, set_name) in auc_keys.items()}
    first_score = detection.score_names[0]
    auc = detection.compute_auc(first_score)
    in_dist_scores = detection.in_dist_table[first_score]
    fprs = [fpr_at_95_tpr(in_dist_scores, table[first_score]) for table in detection.ood_tables.values()]
    scalars[f"{first_score}/interval_low"] = auc.low
    scalars[f"{first_score}/interval_high"] = auc.high
    scalars[f"{first_score}/fpr_at_95_tpr"] = fmean(fprs)
    if detection.task.has_distribution:
        scalars["saturation/confidence"] = fmean(each["confidence"] or 0 for each in record["sets"].values())
    if record["accuracy"] is not None:
        scalars[get_metric_key(record)] = record["accuracy"]
    return scalars


def map_auc_keys(scores: Collection[str], set_names: Collection[str]) -> dict[str, tuple[str, str | None]]:
    """Return the score and the set of each AUC's key, with None for the mean over all sets."""
    keys: dict[str, tuple[str, str | None]] = {f"{score}/auc": (score, None) for score in scores}
    for index, score in enumerate(scores):
        if len(set_names) > 1 or index == 0 or score == "detector":
            keys |= {f"{score}/auc_{set_name}": (score, set_name) for set_name in set_names}
    return keys


def get_metric_key(record: Record) -> str:
    """Return the key of the record's balanced accuracy or R²."""
    return "saturation/r2" if record["task"] == "regression" else "saturation/accuracy"
