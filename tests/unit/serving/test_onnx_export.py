"""The ONNX file: its weights, dynamic dimensions, dtypes and metadata."""

import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from lightning_noisegrad import NoiseGradWarning, UnusualInputDetector
from lightning_noisegrad.detection.auc import is_flagged
from lightning_noisegrad.serving import onnx_export
from tests.helpers.detectors import fit_detector

CLASS_NAMES = ["cat", "dög"]
PREPROCESSING = {"image": None, "text": None, "column_names": None, "has_transfer_hooks": False}
REFERENCE_SIZES = [(8, 10, 12), (12, 9, 20), (10, 14, 16)]  # image height, image width, signal length
ROWS_PER_SIZE = 30


class ImageAndSignalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_layer = nn.Conv2d(3, 4, 3, 2)
        self.signal_layer = nn.Conv1d(2, 4, 1)
        self.head = nn.Linear(8, 2)

    def forward(self, image, signal):
        image_features = self.image_layer(image).relu().mean((2, 3))
        signal_features = self.signal_layer(signal).relu().mean(2)
        return self.head(torch.cat([image_features, signal_features], 1))


class LengthLoopModel(nn.Linear):
    def forward(self, steps):
        return super().forward(sum(steps.unbind(1)))


def make_batch(row_count, height, width, length):
    return {"image": torch.randn(row_count, 3, height, width), "signal": torch.randn(row_count, 2, length)}


def run_session(session, *tensors):
    feed = {node.name: tensor.numpy() for node, tensor in zip(session.get_inputs(), tensors, strict=True)}
    return tuple(map(torch.from_numpy, session.run(["logits", "unusualness"], feed)))


def read_metadata(session):
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


@pytest.fixture(scope="module")
def exported():
    """Return a detector on float64 weights, and a session of its export to a URL from one row of length 1."""
    torch.manual_seed(0)
    batches = [(make_batch(ROWS_PER_SIZE, *sizes), None) for sizes in REFERENCE_SIZES]
    detector = UnusualInputDetector.fit(ImageAndSignalModel().double(), batches, unpack=tuple)
    detector.fitted.metadata.update(class_names=CLASS_NAMES)
    serving_module = detector.for_serving()
    url = "memory://onnx_export/detector.onnx"
    assert serving_module.to_onnx(url, make_batch(1, 8, 8, 1)) == [url]
    assert serving_module.model.head.weight.dtype == torch.float64
    file_system = fsspec.filesystem("memory")
    assert file_system.find("onnx_export") == ["/onnx_export/detector.onnx"]
    yield detector, onnxruntime.InferenceSession(file_system.cat_file(url))
    file_system.rm("onnx_export", recursive=True)


@pytest.mark.parametrize("sizes", [(1, 8, 10, 12), (5, 17, 11, 33)])
def test_dimensions_that_varied_in_the_reference_are_dynamic(exported, sizes):
    detector, session = exported
    torch.manual_seed(1)
    batch = make_batch(*sizes)
    logits, unusualness = run_session(session, *batch.values())
    torch.testing.assert_close(logits, detector.model(*(x.double() for x in batch.values())).float())
    torch.testing.assert_close(unusualness, detector(batch).float())


def test_metadata_describes_classes_inputs_and_preprocessing(exported):
    metadata = read_metadata(exported[1])
    assert metadata["class_names"] == CLASS_NAMES
    assert metadata["preprocessing"] == PREPROCESSING
    assert metadata["inputs"] == [
        {"name": "image", "dtype": "float32", "shape": [None, 3, None, None]},
        {"name": "signal", "dtype": "float32", "shape": [None, 2, None]},
    ]
    assert "fraction of the 90 in-distribution reference inputs" in metadata["unusualness"]


def test_stored_thresholds_reproduce_flag(exported):
    detector, session = exported
    thresholds = read_metadata(session)["thresholds"]
    # With 90 reference inputs, p-values are multiples of 1/91: 4 of them are below 5%, and 9 below 10%.
    assert thresholds == {"0.01": None, "0.05": pytest.approx(86.5 / 90), "0.1": pytest.approx(81.5 / 90)}
    torch.manual_seed(1)
    batch = make_batch(500, *REFERENCE_SIZES[0])
    _, unusualness = run_session(session, *batch.values())
    for rate in (0.05, 0.1):
        expected = detector.flag(batch, rate)
        assert 0 < expected.sum() < len(expected)
        assert torch.equal(unusualness > thresholds[str(rate)], expected)


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.1])
def test_threshold_separates_every_float32_rank_as_is_flagged_does(rate):
    for reference_count in [*range(1, 202), 3999, 4000, 100_000]:
        lower_counts = torch.arange(reference_count + 1)
        expected = is_flagged(lower_counts.double() / reference_count, reference_count, rate)
        threshold = onnx_export.compute_threshold(reference_count, rate)
        if threshold is None:
            assert not expected.any()
        else:
            unusualness = 1 - (reference_count - lower_counts).float() / reference_count
            assert np.array_equal(unusualness.numpy() > np.float32(threshold), expected)


def test_half_weights_above_the_limit_go_to_a_named_second_file(monkeypatch, capsys):
    monkeypatch.setattr(onnx_export, "_MAX_EMBEDDED_WEIGHT_BYTES", 1000)
    torch.manual_seed(0)
    inputs = torch.randn(100, 64)
    model = nn.Linear(64, 32)
    detector = fit_detector(model, inputs, score="entropy")
    del detector.fitted.metadata["inputs"]["varying_dims"]  # as in earlier formats
    paths = detector.for_serving().half().to_onnx(Path("export", "model.onnx"), inputs[:2])
    assert paths == [str(Path("export", "model.onnx")), str(Path("export", "model.onnx.data"))]
    assert paths[1] in capsys.readouterr().out
    assert sorted(map(str, Path("export").iterdir())) == paths
    assert model.weight.detach().half().numpy().tobytes() in Path(paths[1]).read_bytes()

    shutil.move("export", "moved")
    logits, _ = run_session(onnxruntime.InferenceSession("moved/model.onnx"), inputs)
    torch.testing.assert_close(logits.float(), model(inputs), atol=0.005, rtol=0)


def test_varying_dimension_that_the_model_makes_static_warns_and_is_enforced():
    torch.manual_seed(0)
    batches = [torch.randn(20, length, 4) for length in (2, 3)]
    detector = UnusualInputDetector.fit(LengthLoopModel(4, 3), batches, score="entropy")
    with pytest.warns(NoiseGradWarning, match=r"dimensions \[1\] of 'inputs'.*\[None, 3, 4\]"):
        detector.for_serving().to_onnx("model.onnx", batches[1])
    session = onnxruntime.InferenceSession("model.onnx")
    torch.testing.assert_close(run_session(session, batches[1])[0], detector.model(batches[1]))
    with pytest.raises(Exception, match="invalid dimensions"):
        run_session(session, torch.zeros(2, 5, 4))
