"""The model's own confidence as an OOD score: the baseline that the detector is compared with."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.reporting.detector_figures import compute_detector_figures


def compute_baseline_figures(detection: DetectionScores, data: EvaluationData) -> dict[str, dict[str, Any]]:
    """Return `compute_detector_figures` for the maximum softmax probability, on the same inputs.

    The result is empty for a task without class probabilities.
    """
    if not detection.task.has_distribution:
        return {}
    baseline = replace(
        detection,
        in_dist_table=_replace_detector_score(detection.in_dist_table),
        ood_tables={name: _replace_detector_score(table) for name, table in detection.ood_tables.items()},
    )
    return compute_detector_figures(baseline, data)


def _replace_detector_score(table: Table) -> Table:
    """Return `table` with log(1 - confidence) in its "detector" column."""
    log_error_probabilities = torch.log1p(-table["_confidence"].clamp_max(1))
    # Above a margin of 37 the confidence rounds to 1. The bound 1 - p₁ >= sigmoid(-margin) breaks those ties.
    lower_bounds = F.logsigmoid(-table["_margin"])
    return {**table, "detector": torch.maximum(log_error_probabilities, lower_bounds)}
