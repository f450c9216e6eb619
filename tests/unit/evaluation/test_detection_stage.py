"""Which inputs a validation's AUCs come from, if the plan's sample is smaller than the held data."""

import json
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score

from lightning_noisegrad import NoiseGradMonitor, log_fisher_form
from lightning_noisegrad.evaluation import plan
from lightning_noisegrad.evaluation.detection_stage import DetectionStage
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_blobs
from tests.helpers.training import run_fit


@pytest.fixture
def evaluations(monkeypatch):
    """Limit the plan's sample to 64, and collect each evaluation's data and `DetectionScores`."""
    monkeypatch.setattr(plan, "_MAX_UNBUDGETED_SAMPLE_COUNT", 0)
    summarize = DetectionStage.summarize
    recorded = []

    def record_evaluation(stage, computed, inputs):
        result = summarize(stage, computed, inputs)
        recorded.append((inputs.data, result.detection))
        return result

    monkeypatch.setattr(DetectionStage, "summarize", record_evaluation)
    return recorded


def run_monitor(ood_data):
    monitor = NoiseGradMonitor(ood_data, heatmaps=False, calibration=False, budget=0, page=False)
    module = ClassifierModule()
    run_fit(monitor, module=module, val=build_loader(200, 1), max_epochs=1)
    return monitor, module


@pytest.mark.parametrize("example_count", [40, 150])
def test_detector_auc_is_that_of_the_saved_detector_and_fisher_keeps_its_sample(evaluations, example_count):
    monitor, module = run_monitor(make_blobs(example_count, 3)[0] + 0.4)
    data, detection = evaluations[-1]
    row = monitor.report.rows[-1]

    (verdict_path,) = Path().rglob("detector-*.json")
    assert row["detector/auc"] == pytest.approx(
        json.loads(verdict_path.read_text())["detector_auc"]["value"], abs=1e-3
    )
    assert detection.extended.in_dist_table["_row"].tolist() == list(range(200))

    inputs = [
        sample[:64].first_group.main_tensor for sample in (data.in_dist_sample, data.ood_samples["unusual"])
    ]
    labels = [0] * 64 + [1] * min(64, example_count)
    assert row["fisher/auc"] == pytest.approx(
        roc_auc_score(labels, log_fisher_form(module, torch.cat(inputs))), abs=1e-3
    )


def test_default_corruptions_need_no_further_inputs(evaluations):
    run_monitor(None)
    _, detection = evaluations[-1]
    assert len(detection.in_dist_table["_row"]) == 64
    assert detection.extended is None
