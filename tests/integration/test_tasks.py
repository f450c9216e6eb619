"""Multi-label, segmentation, token and regression tasks through the callbacks, calibration and serving."""

import copy
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torchmetrics import R2Score

from lightning_noisegrad import (
    AUCEarlyStopping,
    NoiseGradMonitor,
    SetupError,
    UnusualInputDetector,
    audit,
    calibrate_sigma,
    log_fisher_form,
    noisegrad,
)
from lightning_noisegrad.selection.early_stopping import StopRule
from tests.helpers.image_tags import IMAGE_TAGS
from tests.helpers.records import build_record
from tests.helpers.reference_metrics import compute_reference_metric
from tests.helpers.task_problems import PROBLEMS, get_trained_network
from tests.helpers.training import compute_expected_auc, load_tensorboard_events


@pytest.mark.parametrize("name", PROBLEMS)
def test_default_run_produces_all_outputs(name):
    problem = PROBLEMS[name]
    logger = TensorBoardLogger(".")
    ood_inputs = problem.make_ood_inputs()
    monitor = NoiseGradMonitor(ood_inputs)
    module = problem.fit_module(monitor, logger=logger)
    torch.testing.assert_close(
        module.net.state_dict(), get_trained_network(name).state_dict(), atol=0, rtol=0
    )

    row = monitor.report.rows[-1]
    x, y = problem.make_data(120, 2)
    is_regression = problem.task == "regression"
    metric_key = "saturation/r2" if is_regression else "saturation/accuracy"
    assert monitor.monitor.history[-1]["task"] == problem.task
    assert row[metric_key] == pytest.approx(compute_reference_metric(module, problem, x, y))
    assert row["noisegrad/sigma"] > 0
    assert row["detector/auc"] > 0.7
    assert row["novelty/auc"] > 0.7
    if is_regression:
        assert not any(key.startswith(("fisher", "entropy", "saturation/confidence")) for key in row)
    else:
        expected_auc = compute_expected_auc(module, x, ood_inputs, task=problem.task)
        assert row["fisher/auc"] == pytest.approx(expected_auc, abs=1e-3)
    assert set(load_tensorboard_events(logger).Tags()["images"]) == IMAGE_TAGS
    assert str(monitor.report).startswith("Verdict: keep")
    assert Path(monitor.best_model_path).is_file()

    detector = UnusualInputDetector.load(monitor.detector_path, module)
    program = torch.export.export(detector.for_serving(), (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    outputs, unusualness = program.module()(ood_inputs)
    torch.testing.assert_close(outputs, module(ood_inputs))
    torch.testing.assert_close(unusualness.double(), detector(ood_inputs), atol=0.02, rtol=0)

    (audit_row,) = audit(module, problem.build_loader(120, 2), ood_inputs, calibration=False).rows
    for key in row:
        if key.endswith("/auc") or key.startswith("saturation"):
            assert audit_row[key] == pytest.approx(row[key], abs=1e-3)


@pytest.mark.parametrize("name", ["tags", "volumes", "one channel", "tokens", "depths"])
def test_mixed_precision_auc_matches_float32(name):
    problem = PROBLEMS[name]
    monitor = NoiseGradMonitor(problem.make_ood_inputs())
    module = problem.fit_module(monitor, precision="bf16-mixed", logger=True, max_epochs=1)
    (expected,) = audit(
        module, problem.build_loader(120, 2), problem.make_ood_inputs(), calibration=False
    ).rows
    for key in {"fisher/auc", "novelty/auc"} & expected.keys():
        assert monitor.report.rows[-1][key] == pytest.approx(expected[key], abs=0.01)


@pytest.mark.parametrize("name", ["tags", "masks", "tokens", "number"])
def test_calibrated_sigma_reaches_target_drop(name):
    problem = PROBLEMS[name]
    model = get_trained_network(name)
    x, y = problem.make_data(300, 4)
    sigma = sum(calibrate_sigma(model, [(x, y)], seed=seed).sigma for seed in range(4)) / 4
    torch.manual_seed(0)
    noisy_metrics = []
    noisy_model = copy.deepcopy(model).requires_grad_(False)
    for _ in range(200):
        for noisy_weight, weight in zip(noisy_model.parameters(), model.parameters(), strict=True):
            noisy_weight.copy_(weight.detach() * (1 + sigma * torch.randn_like(weight)))
        noisy_metrics.append(compute_reference_metric(noisy_model, problem, x[:100], y[:100]))
    clean_metric = compute_reference_metric(model, problem, x[:100], y[:100])
    chance = {"multilabel": 0.5, "regression": 0}.get(problem.task, 1 / 3)
    drop = 1 - (fmean(noisy_metrics) - chance) / (clean_metric - chance)
    assert 0.03 < drop < 0.07


def test_custom_metric_is_supported_for_regression_but_not_segmentation():
    model = get_trained_network("number")
    batches = [PROBLEMS["number"].make_data(300, 4)]
    result = calibrate_sigma(model, batches, metric=R2Score(), chance=0)
    assert result.sigma == pytest.approx(calibrate_sigma(model, batches).sigma, rel=0.25)
    with pytest.raises(SetupError, match="one row of outputs"):
        calibrate_sigma(
            get_trained_network("masks"), [PROBLEMS["masks"].make_data(9, 4)], metric=R2Score(), chance=0
        )


def test_segmentation_heatmap_targets_largest_foreground_class():
    model = get_trained_network("masks")
    x = PROBLEMS["masks"].make_data(5, 3)[0].requires_grad_()
    total = 0
    for logits in model(x):
        predictions = logits.argmax(0)
        largest_class = 1 + predictions.flatten().bincount(minlength=3)[1:].argmax()
        total = total + logits[largest_class][predictions == largest_class].mean()
    torch.testing.assert_close(noisegrad(model, x, sigma=0), torch.autograd.grad(total, x)[0].abs())


@pytest.mark.parametrize(
    ("name", "select_target"),
    [("tags", lambda outputs: outputs.amax(1)), ("shares", lambda outputs: outputs[:, 0])],
)
def test_heatmap_targets_top_label_or_first_regression_output(name, select_target):
    model = get_trained_network(name)
    x = PROBLEMS[name].make_data(5, 3)[0].requires_grad_()
    expected = torch.autograd.grad(select_target(model(x)).sum(), x)[0].abs()
    torch.testing.assert_close(noisegrad(model, x, sigma=0, task=PROBLEMS[name].task), expected)


@pytest.mark.parametrize("score", ["fisher", "entropy", "novelty"])
def test_padding_does_not_change_token_task_scores(score):
    x, _ = PROBLEMS["tokens"].make_data(60, 3)
    detector = UnusualInputDetector.fit(get_trained_network("tokens"), [x], score=score)
    torch.testing.assert_close(
        detector.raw_scores(F.pad(x, (0, 7))), detector.raw_scores(x), atol=1e-3, rtol=0
    )


def test_regression_stops_on_novelty_and_has_no_fisher_form():
    history = [
        build_record(epoch, a=0.9 if epoch < 3 else 0.6) | {"task": "regression"} for epoch in range(9)
    ]
    for record in history:
        record["sets"]["a"]["auc"] = {"novelty": record["sets"]["a"]["auc"]["fisher"]}
    assert StopRule().find_degraded_set(history) == "a"
    with pytest.raises(SetupError, match="Only a classifier has a Fisher form"):
        log_fisher_form(get_trained_network("number"), torch.randn(3, 6), task="regression")
    with pytest.raises(SetupError, match="watches 'entropy'"):
        PROBLEMS["number"].fit_module(NoiseGradMonitor(early_stopping=AUCEarlyStopping(score="entropy")))


def test_segmentation_logits_are_never_materialized_for_all_samples(monkeypatch):
    class TensorSizeRecorder(TorchDispatchMode):
        max_element_count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **kwargs or {})
            if isinstance(output, torch.Tensor):
                self.max_element_count = max(self.max_element_count, output.numel())
            return output

    monkeypatch.setattr("lightning_noisegrad.model.chunking._CPU_BUDGET", 2**22)
    monkeypatch.setattr("lightning_noisegrad.evaluation.validation_accumulator._MAX_PENDING_BYTES", 2**18)
    model = nn.Conv2d(2, 40, 1)
    x = torch.randn(200, 2, 16, 16)
    loader = DataLoader(list(zip(x, model(x).argmax(1), strict=True)), 8)
    with TensorSizeRecorder() as recorder:
        (row,) = audit(model, loader, 2 * x, scores=["fisher", "novelty", "entropy"]).rows
    assert row["noisegrad/sigma"] > 0
    assert recorder.max_element_count < model(x).numel() / 8
