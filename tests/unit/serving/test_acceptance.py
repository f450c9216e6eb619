"""`accept`, and the same decision from `scan`, the served module and the ONNX file."""

import json
import re
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import NoiseGradMonitor, SetupError, UnusualInputDetector, audit
from lightning_noisegrad.detection.selective_risk import certify_threshold
from tests.helpers.detectors import fit_detector
from tests.helpers.models import ClassifierModule
from tests.helpers.training import build_trainer

FEATURE_COUNT = 16


def build_model(output_count=3, scale=1.0):
    """Return a linear model whose logits are `scale` times its first inputs."""
    model = nn.Linear(FEATURE_COUNT, output_count, bias=False)
    with torch.no_grad():
        model.weight.copy_(scale * torch.eye(output_count, FEATURE_COUNT))
    return model


def compute_class_logits(outputs):
    return outputs if outputs.shape[1] > 1 else torch.cat([torch.zeros_like(outputs), outputs], 1)


def draw_batch(count, output_count=3, seed=0):
    """Return inputs, and labels that are the argmax of the first inputs with added noise."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, FEATURE_COUNT, generator=generator)
    noise = 0.5 * torch.randn(count, output_count, generator=generator)
    return inputs, compute_class_logits(inputs[:, :output_count] + noise).argmax(1)


def draw_served_inputs():
    """Return 100 in-distribution inputs, 10 OOD inputs, and one with NaN."""
    inputs, _ = draw_batch(111, seed=1)
    inputs[100:] *= 30
    inputs[-1] = torch.nan
    return inputs


@pytest.mark.parametrize(
    ("output_count", "scale", "score"),
    [(3, 1, "detector"), (2, 1, "detector"), (1, 1, "detector"), (3, 500, "detector"), (3, 1, "energy")],
    ids=["three classes", "two classes", "one logit", "saturated softmax", "energy"],
)
def test_accepted_predictions_keep_the_error_rate(output_count, scale, score):
    model = build_model(output_count, scale)
    UnusualInputDetector.fit(model, [draw_batch(600, output_count)], score=score).save("detector.pt")
    detector = UnusualInputDetector.load("detector.pt", model)
    inputs, labels = draw_batch(3000, output_count, seed=1)
    is_error = compute_class_logits(model(inputs)).argmax(1) != labels

    is_accepted = detector.accept(inputs)
    assert is_error.double().mean() > 0.1
    assert is_error[is_accepted].double().mean() <= 0.05
    assert is_accepted.double().mean() > 0.3
    assert not (is_accepted & detector.flag(inputs)).any()
    assert torch.equal(detector.for_serving(max_error_rate=0.05)(inputs)[2], is_accepted)


@pytest.fixture(scope="module")
def detector():
    return UnusualInputDetector.fit(build_model(), [draw_batch(400)])


def test_accept_thresholds_the_top_probability_of_unflagged_inputs(detector):
    def compute_log_odds(inputs):
        return inputs[:, :3].double().softmax(1).amax(1).logit()

    inputs, labels = draw_batch(400)
    is_unflagged = torch.tensor([not row["is_flagged"] for row in detector.scan(inputs).rows])
    is_error = inputs[:, :3].argmax(1) != labels
    threshold = certify_threshold(
        compute_log_odds(inputs)[is_unflagged], is_error[is_unflagged], 0.1
    ).threshold

    new_inputs = draw_served_inputs()
    expected = (compute_log_odds(new_inputs) > threshold) & ~detector.flag(new_inputs)
    assert torch.equal(detector.accept(new_inputs, max_error_rate=0.1), expected)
    assert not expected[100:].any()
    assert detector.accept(new_inputs[:0]).tolist() == []


def test_scan_agrees_with_accept(detector):
    inputs = draw_served_inputs()
    expected = detector.accept(inputs).tolist()
    scan = detector.scan(inputs, false_alarm_rate=0.5, max_error_rate=0.05)
    assert [row["is_accepted"] for row in scan.rows] == expected
    assert scan.rows[-1]["error"]
    assert f"at most 5% on usual inputs, {sum(expected)} of 110 inputs are accepted." in str(scan)
    scan.save("scan.csv")
    assert ",is_accepted" in Path("scan.csv").read_text()
    assert "is_accepted" not in detector.scan(inputs).rows[0]


def test_onnx_file_agrees_with_accept(detector):
    inputs = draw_served_inputs()
    detector.for_serving(max_error_rate=0.05).to_onnx("detector.onnx", inputs[:2])
    session = onnxruntime.InferenceSession("detector.onnx")
    (is_accepted,) = session.run(["is_accepted"], {"inputs": inputs.numpy()})
    assert is_accepted.tolist() == detector.accept(inputs).tolist()
    description = json.loads(session.get_modelmeta().custom_metadata_map["is_accepted"])
    assert description == {"max_error_rate": 0.05, "confidence_level": 0.9, "false_alarm_rate": 0.05}


def test_error_names_the_lowest_certifiable_rate():
    inputs, labels = draw_batch(30)
    detector = UnusualInputDetector.fit(build_model(), [(inputs, labels)] * 10)  # Duplicates add nothing.
    with pytest.raises(SetupError, match="5% cannot be certified") as error:
        detector.accept(inputs)
    lowest_rate = float(re.search(r"max_error_rate=([\d.]+)", str(error.value))[1])
    assert lowest_rate > 1 - 0.1 ** (1 / 30)
    assert detector.accept(inputs, lowest_rate).any()
    with pytest.raises(SetupError, match="cannot be certified"):
        detector.for_serving(max_error_rate=lowest_rate - 0.005)


def test_accept_needs_class_labels_and_a_valid_rate(detector):
    inputs, labels = draw_batch(100)
    with pytest.raises(SetupError, match="must lie in"):
        detector.accept(inputs, max_error_rate=5)
    with pytest.raises(SetupError, match="without class labels"):
        fit_detector(build_model(), inputs).accept(inputs)
    with pytest.raises(SetupError, match="without class labels"):
        UnusualInputDetector.fit(build_model(), [(inputs, labels), (-inputs, labels + 9)]).accept(inputs)
    with pytest.raises(SetupError, match="the task is 'regression'"):
        fit_detector(build_model(), inputs, task="regression").accept(inputs)


def test_state_of_format_4_has_no_certificate(detector):
    state = detector.state_dict()
    del state["_extra_state"]["acceptance"]
    state["_extra_state"]["format"] = 4
    torch.save(state, "detector.pt")
    with pytest.raises(SetupError, match="before format 5"):
        UnusualInputDetector.load("detector.pt", detector.model).accept(draw_served_inputs())


def test_fit_does_not_depend_on_the_order_of_the_inputs(monkeypatch):
    monkeypatch.setattr("lightning_noisegrad.serving.fitting.MAX_FIT_ROWS", 100)
    monkeypatch.setattr("lightning_noisegrad.detection.outlier_exposure._MAX_IN_DIST_ROWS", 50)
    inputs, labels = draw_batch(400)
    ood_inputs = draw_batch(40, seed=2)[0] + 1
    scores = []
    for order in (torch.arange(400), labels.argsort()):
        batches = [(inputs[rows], labels[rows]) for rows in order.split(50)]
        scores.append(UnusualInputDetector.fit(build_model(), batches, ood_inputs).raw_scores(inputs))
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize("source", ["run", "audit"])
def test_detector_of_a_run_accepts_as_a_fitted_one(detector, source):
    module = ClassifierModule(build_model)
    batches = DataLoader(TensorDataset(*draw_batch(400)), batch_size=200)
    options = {"calibration": False, "heatmaps": False}
    if source == "audit":
        audit(module, batches, log_dir="run", **options)
    else:
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0)
        trainer = build_trainer(NoiseGradMonitor(**options), max_epochs=1, default_root_dir="run")
        trainer.fit(module, batches, batches)
    inputs = draw_served_inputs()
    assert torch.equal(UnusualInputDetector.from_run("run", module).accept(inputs), detector.accept(inputs))
