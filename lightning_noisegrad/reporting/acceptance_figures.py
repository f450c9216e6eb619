"""What the saved detector's `accept` does on the run's inputs, for the verdict and the page."""

from typing import Any

import torch

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.acceptance import (
    DEFAULT_MAX_ERROR_RATE,
    build_certification_sample,
    compute_gated_log_odds,
)
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.detection.selective_risk import (
    certify_lowest_rate,
    certify_threshold,
    compute_risk_coverage_curve,
)

_MAX_CURVE_POINTS = 50


def compute_acceptance_figures(detection: DetectionScores) -> dict[str, Any] | None:
    """Return JSON values, or None without multiclass labels or if no error rate can be certified.

    `max_error_rate` is 5%, or else the lowest certifiable rate. `validation` and `sets` are the accepted
    fractions of the validation inputs and of each OOD set. `coverage` and `risk` are the risk-coverage curve
    of the labelled validation inputs. Its last point, at a coverage of 1, adds the flagged inputs.
    """
    score_name = detection.ranking_score
    sample = build_certification_sample(detection, score_name)
    if sample is None:
        return None
    certificate = certify_threshold(**sample, max_error_rate=DEFAULT_MAX_ERROR_RATE)
    certificate = certificate or certify_lowest_rate(**sample)
    if certificate is None:
        return None
    in_dist_table = detection.in_dist_table
    reference_scores = in_dist_table[score_name].sort().values

    def compute_accepted_fraction(table: Table) -> float:
        confidences = compute_gated_log_odds(table, table[score_name], reference_scores)
        return float((confidences > certificate.threshold).double().mean())

    errors = detection.task.compute_errors(in_dist_table["_outcomes"])
    is_labelled = ~errors.isnan()
    confidences = compute_gated_log_odds(in_dist_table, in_dist_table[score_name], reference_scores)
    coverages, risks = compute_risk_coverage_curve(confidences[is_labelled], errors[is_labelled] > 0)
    point_indices = torch.linspace(0, len(risks) - 1, min(len(risks), _MAX_CURVE_POINTS)).round().long()
    return {
        "max_error_rate": certificate.max_error_rate,
        "validation": compute_accepted_fraction(in_dist_table),
        "sets": {name: compute_accepted_fraction(table) for name, table in detection.ood_tables.items()},
        "coverage": coverages[point_indices].tolist(),
        "risk": risks[point_indices].tolist(),
    }
