"""Sentences about a degradation, for the console, TensorBoard, the verdict and the page."""

from lightning_noisegrad.detection.records import Record, compute_mean_auc
from lightning_noisegrad.selection.degradation import Degradation
from lightning_noisegrad.selection.early_stopping import ContinueReason
from lightning_noisegrad.tasks.registry import TASKS

# A record's "detector" is fitted on that validation's sample, so its AUC is not that of the saved detector.
_SCORE_NAMES = {"fisher": "Fisher", "detector": "monitored detector"}


def format_score_name(score: str) -> str:
    """Return the name of a record's `score` as it reads in a sentence."""
    return _SCORE_NAMES.get(score, score)


def format_mean_auc_name(score: str, record: Record) -> str:
    """Return the name of `compute_mean_auc(record, score)`, which says so if it averages several sets."""
    prefix = "mean " if len(record["sets"]) > 1 else ""
    return f"{prefix}{format_score_name(score)} AUC"


def format_metric(record: Record) -> str:
    """Return the record's balanced accuracy or R², or its step count if the validation data has no labels."""
    if record["accuracy"] is None:
        return f"{record['step']} steps of training"
    return f"{TASKS[record['task']].metric_name} {record['accuracy']:.3f}"


def describe_auc_drop(degradation: Degradation) -> str:
    """Return a clause such as "Fisher AUC fell from 0.90 at epoch 2 to 0.55 at epoch 9"."""
    set_clause = "" if degradation.set_name == "unusual" else f" on {degradation.set_name!r}"
    peak = f"{degradation.peak_auc:.2f} at epoch {degradation.peak['epoch']}"
    current = f"{degradation.current_auc:.2f} at epoch {degradation.current['epoch']}"
    return f"{format_score_name(degradation.score)} AUC{set_clause} fell from {peak} to {current}"


def describe_cause(degradation: Degradation) -> str:
    """Return a sentence that says whether a degradation of the Fisher form is saturation."""
    if not degradation.is_saturation:
        return "The evidence does not point to saturation as the cause."
    before, after = degradation.confidences
    return f"This is saturation: confidence on unusual inputs rose from {before:.2f} to {after:.2f}."


def describe_stop(degradation: Degradation) -> str:
    """Return the sentence that says why the run was stopped."""
    return f"Stopped early: the {describe_auc_drop(degradation)}."


def describe_continuation(
    degradation: Degradation, reason: ContinueReason, earlier: Record | None, checkpoint_path: str
) -> str:
    """Return the notice of a degradation that does not stop the run.

    `checkpoint_path` holds the weights of `earlier`, a record from before the degradation.
    """
    metric_name = TASKS[degradation.current["task"]].metric_name
    lines = [
        f"Detection has declined: the {describe_auc_drop(degradation)}.",
        f"The run goes on, because {reason.value.format(metric=metric_name)}.",
    ]
    if earlier is None:
        return "\n".join([*lines, "No checkpoint from before the decline was saved."])
    auc = compute_mean_auc(earlier, degradation.score, degradation.set_name)
    summary = f"epoch {earlier['epoch']}, AUC {auc:.2f}, {format_metric(earlier)}"
    return "\n".join([*lines, f"From before the decline ({summary}): {checkpoint_path}"])
