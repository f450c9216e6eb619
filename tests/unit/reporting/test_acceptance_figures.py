"""The accepted fractions and the risk-coverage curve, on tables whose results are known."""

import json

import pytest
import torch

from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.reporting.acceptance_figures import compute_acceptance_figures
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task import Task


def build_table(count, error_count=0, score_offset=0):
    """Return rows of rising confidence and OOD score, of which the first `error_count` are misclassified."""
    indices = torch.arange(count)
    margins = indices.double() + 1
    return {
        "_confidence": margins.sigmoid(),
        "_margin": margins,
        "_outcomes": torch.stack([indices < error_count, torch.zeros(count)], 1).double(),
        "_content": indices,
        "_group": indices,
        "detector": margins + score_offset,
    }


def compute_figures(table, task=None, **ood_tables):
    detection = DetectionScores(task or Multiclass(2), ["detector"], table, ood_tables, {})
    return compute_acceptance_figures(detection)


def test_figures_count_unflagged_inputs_above_the_threshold():
    figures = compute_figures(build_table(200, error_count=50), night=build_table(100, score_offset=100))
    # Scores above 191 are flagged. Of the other 191 rows, n₃ = 132 pass, and n₄ = 158 have 17 errors.
    assert figures["max_error_rate"] == 0.05
    assert figures["validation"] == pytest.approx(132 / 200)
    assert figures["sets"] == {"night": pytest.approx((91 - 59) / 100)}
    assert len(figures["coverage"]) == 50
    assert figures["risk"][0] == 0
    assert (figures["coverage"][-1], figures["risk"][-1]) == (1, 0.25)
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures


def test_near_duplicates_count_once():
    table = build_table(300) | {"_group": torch.arange(300) % 30}
    assert compute_figures(table)["max_error_rate"] == 0.075  # 1 - 0.1 ** (1 / 30), rounded up


def test_there_are_no_figures_without_a_certificate():
    table = build_table(100)
    assert compute_figures(table, Task(0)) is None
    assert compute_figures(table | {"_outcomes": -torch.ones(100, 2)}) is None
    assert compute_figures(build_table(100, error_count=100)) is None
