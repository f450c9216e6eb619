"""The monitor's charts: the AUCs over training, and the ROC curves of one evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Literal

from PIL import Image

from lightning_noisegrad.detection.auc import compute_roc_curve
from lightning_noisegrad.detection.records import Record, compute_mean_auc, get_auc_interval, list_score_names
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.reporting import canvas
from lightning_noisegrad.reporting.artifact_logger import ImageRenderer
from lightning_noisegrad.reporting.degradation_text import format_mean_auc_name, format_score_name
from lightning_noisegrad.reporting.line_chart import (
    DEFAULT_LINE_WIDTH,
    UNIT_TICKS,
    Axes,
    Line,
    render_line_chart,
)
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.selection.history import filter_by_score
from lightning_noisegrad.tasks.registry import TASKS

XAxis = Literal["epoch", "step"]

_LINE_COLORS = (canvas.BLUE, canvas.ORANGE, canvas.GREEN, canvas.PINK, canvas.SKY_BLUE, canvas.AMBER)
_MAIN_LINE_WIDTH = 4.0
_MAX_POINT_COUNT = 500  # A longer history is subsampled.
_MAX_TICK_COUNT = 7
_UNPLOTTED_SCORES = ("gain", "profile", "novelty")  # unless one of them is the first score


def get_chart_renderers(
    detection: DetectionScores, history: Sequence[Record], rule: StopRule
) -> dict[str, ImageRenderer]:
    """Return a function that renders each chart, by its log key."""
    return {
        **get_overview_renderer(history, rule),
        "detection/roc": partial(render_roc_chart, detection, history[-1]),
    }


def get_overview_renderer(history: Sequence[Record], rule: StopRule) -> dict[str, ImageRenderer]:
    """Return the function that renders the only chart of a preview, by its log key."""
    return {"detection/overview": partial(render_overview_chart, history, rule)}


def select_x_axis(history: Sequence[Record]) -> XAxis:
    """Return "epoch", or "step" if some epoch has several records."""
    return "epoch" if len({record["epoch"] for record in history}) == len(history) else "step"


def list_ticks(min_x: int, max_x: int) -> range:
    """Return the epochs or steps that an x axis labels."""
    return range(min_x, max_x + 1, 1 + (max_x - min_x) // _MAX_TICK_COUNT)


def build_training_curves(history: Sequence[Record], axis: XAxis, rule: StopRule) -> list[Line]:
    """Return the first score's AUC on its most degraded set, the metric, and the other scores' mean AUCs."""
    last_record = history[-1]
    first_score, *other_scores = list_score_names(last_record)
    degradations = replace(rule, score=first_score).find_degradations(history)
    set_name = degradations[0].set_name if degradations else next(iter(last_record["sets"]))
    stride = 1 + len(history) // _MAX_POINT_COUNT
    history = [*history[:-1:stride], last_record]
    lines = [_build_curve_with_interval(history, axis, first_score, set_name)]
    if last_record["accuracy"] is not None:
        metric_name = TASKS[last_record["task"]].metric_name
        x_values = [record[axis] for record in history]
        metrics = [record["accuracy"] or 0 for record in history]
        lines.append(Line(metric_name, x_values, metrics, canvas.TEXT_COLOR, is_metric=True))
    plotted_scores = [score for score in other_scores if score not in _UNPLOTTED_SCORES]
    plotted_scores.sort(key=lambda score: score != "detector")
    for score, color in zip(plotted_scores, cycle(_LINE_COLORS[1:])):
        records = filter_by_score(history, score)
        aucs = [compute_mean_auc(record, score) for record in records]
        name = format_mean_auc_name(score, last_record)
        lines.append(Line(name, [record[axis] for record in records], aucs, color))
    return lines


def _build_curve_with_interval(history: Sequence[Record], axis: XAxis, score: str, set_name: str) -> Line:
    records = filter_by_score(history, score)
    aucs = [compute_mean_auc(record, score, set_name) for record in records]
    intervals = [get_auc_interval(record["sets"][set_name], score) for record in records]
    lower_bounds = [low for low, _ in intervals]
    upper_bounds = [high for _, high in intervals]
    scope = f" on {set_name}" if len(history[-1]["sets"]) > 1 else ", 95% interval"
    name = f"{format_score_name(score)} AUC{scope}"
    x_values = [record[axis] for record in records]
    return Line(name, x_values, aucs, _LINE_COLORS[0], _MAIN_LINE_WIDTH, band=(lower_bounds, upper_bounds))


def render_overview_chart(history: Sequence[Record], rule: StopRule) -> Image.Image:
    """Return the chart of `build_training_curves`, with a dashed line at the AUC of chance."""
    title = f"Detection and {TASKS[history[-1]['task']].metric_name}"
    axis = select_x_axis(history)
    x_range = history[0][axis], history[-1][axis]
    axes = Axes(x_range, list_ticks(*x_range), x_label=axis, y_label="", reference=(0.5, 0.5))
    return render_line_chart(title, build_training_curves(history, axis, rule), axes)


def render_roc_chart(detection: DetectionScores, record: Record) -> Image.Image:
    """Return the ROC curve of every score if there is one OOD set, or else the ranking score's on each."""
    ranking_score = detection.ranking_score
    set_names = list(detection.ood_tables)
    if len(set_names) == 1:
        title = f"ROC at epoch {record['epoch']}"
        curves = {score: (score, set_names[0]) for score in detection.score_names}
    else:
        title = f"ROC of {ranking_score} at epoch {record['epoch']}"
        curves = {set_name: (ranking_score, set_name) for set_name in set_names}
    lines = []
    for (label, (score, set_name)), color in zip(curves.items(), cycle(_LINE_COLORS)):
        sample = detection.get_largest_sample(score)
        fpr, tpr = compute_roc_curve(sample.in_dist_table[score], sample.ood_tables[set_name][score])
        name = f"AUC {compute_mean_auc(record, score, set_name):.2f}  {label}"
        width = _MAIN_LINE_WIDTH if score == ranking_score else DEFAULT_LINE_WIDTH
        lines.append(Line(name, fpr.tolist(), tpr.tolist(), color, width))
    labels = "share of usual inputs flagged", "share of unusual inputs flagged"
    return render_line_chart(title, lines, Axes((0, 1), UNIT_TICKS, *labels, reference=(0, 1)))
