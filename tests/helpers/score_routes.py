"""The routes by which an input gets its score: live and loaded detectors, the served module, and ONNX."""

import onnxruntime
import pytest
import torch

from lightning_noisegrad import UnusualInputDetector


def list_live_and_loaded(detector):
    """Return `detector`, and the result of saving and loading it."""
    detector.save("detector.pt")
    return [detector, UnusualInputDetector.load("detector.pt", detector.model)]


def get_scan_scores(scan):
    """Return the unusualness of each row. Assert that exactly the rows without one have a flagged error."""
    for row in scan.rows:
        assert (row["unusualness"] is None) == bool(row["error"] and row["is_flagged"])
    return [row["unusualness"] for row in scan.rows]


def build_score_check(detector, path, example):
    """Export `detector`, and return a function that asserts that all routes give a scan's scores."""
    served = detector.for_serving()
    served.to_onnx(path, example)
    session = onnxruntime.InferenceSession(str(path))

    def assert_same_scores(scan, inputs):
        expected = pytest.approx(get_scan_scores(scan), abs=1e-6)
        arrays = inputs if isinstance(inputs, dict) else {session.get_inputs()[0].name: inputs}
        feed = {name: tensor.numpy() for name, tensor in arrays.items()}
        assert detector(inputs).tolist() == expected
        assert detector.flag(inputs).tolist() == [row["is_flagged"] for row in scan.rows]
        with torch.no_grad():
            assert served(inputs)[1].tolist() == expected
        assert session.run(["unusualness"], feed)[0].tolist() == expected

    return assert_same_scores
