"""The end of a fit has one detector fit, and no pass that the last evaluation has already made."""

import copy
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from lightning_noisegrad import FisherAUCMonitor, UnusualInputDetector
from lightning_noisegrad.engine import detector_fitting
from tests.helpers.models import ClassifierModule
from tests.helpers.scripted_scores import FAR_OOD_INPUTS, build_scripted_monitor
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import build_trainer, run_fit


def assert_matches_refitted_detector(path, module, ood_inputs):
    actual = UnusualInputDetector.load(path, module)(make_ood_inputs())
    expected = UnusualInputDetector.fit(module, build_loader(), ood_inputs)(make_ood_inputs())
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_other_detector_is_fitted_on_first_access_with_weights_of_fit():
    module = ClassifierModule()
    monitor = build_scripted_monitor([0.99, 0.1], {"accuracy_weight": 0})
    run_fit(monitor, module=module, max_epochs=2)
    assert monitor.report.checkpoint_path == monitor.best_model_path
    assert [path.name.endswith("-best.pt") for path in Path().rglob("detector*.pt")] == [True]
    assert copy.deepcopy(monitor).detector_path == ""

    last_module = ClassifierModule()
    last_module.load_state_dict(module.state_dict())
    module.load_state_dict(torch.load(monitor.best_model_path)["state_dict"])
    assert_matches_refitted_detector(monitor.detector_path, last_module, FAR_OOD_INPUTS)


@pytest.mark.parametrize(("weight_scale", "expected_full_pass_count"), [(1.0, 0), (1.002, 1)])
def test_last_evaluation_is_reused_only_for_same_weights(weight_scale, expected_full_pass_count, monkeypatch):
    @torch.no_grad()
    def scale_weights(trainer, module):
        for weight in module.parameters():
            weight.mul_(weight_scale)

    score_samples = Mock(wraps=detector_fitting.score_samples)
    monkeypatch.setattr(detector_fitting, "score_samples", score_samples)
    module = ClassifierModule()
    monitor = FisherAUCMonitor(FAR_OOD_INPUTS)
    run_fit(monitor, LambdaCallback(on_train_end=scale_weights), module=module, max_epochs=1)
    assert score_samples.call_count == expected_full_pass_count
    assert_matches_refitted_detector(monitor.detector_path, module, FAR_OOD_INPUTS)

    inputs, labels = build_loader().dataset.tensors
    confidences, predictions = module.eval()(inputs).detach().softmax(1).max(1)
    rows = monitor.report.inputs[: len(inputs)]
    assert [row["label"] for row in rows] == labels.tolist()
    assert [row["prediction"] for row in rows] == predictions.tolist()
    assert [row["confidence"] for row in rows] == pytest.approx(confidences.tolist(), abs=1e-5)


def test_fully_held_stream_is_not_read_again():
    class CountingStream:
        full_pass_count = 0

        def __iter__(self):
            yield from build_loader()
            self.full_pass_count += 1

    stream = CountingStream()
    monitor = FisherAUCMonitor(FAR_OOD_INPUTS)
    pass_counts = []
    recorder = LambdaCallback(on_train_end=lambda *_: pass_counts.append(stream.full_pass_count))
    build_trainer(monitor, recorder, max_epochs=1).fit(ClassifierModule(), build_loader(), stream)
    assert pass_counts == [stream.full_pass_count]
    _, labels = build_loader().dataset.tensors
    rows = [row for row in monitor.report.inputs if row["set"] == "validation"]
    assert [(row["source"], row["label"]) for row in rows] == list(enumerate(labels.tolist()))
