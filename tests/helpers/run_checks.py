"""Assertions about the weights, warnings and detector that a training run leaves."""

import warnings

import torch

from lightning_noisegrad import NoiseGradWarning, UnusualInputDetector


def assert_identical(actual, expected):
    """Assert that two tensors, or containers of them such as state dicts, are equal bit for bit."""
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def assert_same_weights(actual_module, expected_module):
    """Assert that the state dicts of two modules are equal bit for bit."""
    assert_identical(actual_module.state_dict(), expected_module.state_dict())


def count_noisegrad_warnings(recorded_warnings):
    """Return how many of the warnings that `pytest.warns` recorded are a `NoiseGradWarning`."""
    return sum(warning.category is NoiseGradWarning for warning in recorded_warnings)


def assert_saved_detector_matches(monitor, module, inputs):
    """Assert that the saved detector loads for `module` and scores `inputs` like `monitor.detector`."""
    with warnings.catch_warnings():
        # A reminder for steps that preprocess their inputs. Both detectors get the same inputs here.
        warnings.filterwarnings("ignore", "The detector takes inputs as", NoiseGradWarning)
        loaded_scores = UnusualInputDetector.load(monitor.detector_path, module).raw_scores(inputs)
        expected_scores = monitor.detector.raw_scores(inputs)
    assert loaded_scores.isfinite().all()
    assert len(loaded_scores.unique()) > 1
    torch.testing.assert_close(loaded_scores, expected_scores)
