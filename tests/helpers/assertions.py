"""Assertions with the tolerances that many tests share."""

import pytest
import torch

ALLOW_UNBATCHED_FISHER = pytest.mark.filterwarnings("ignore:The Fisher form of this model")


def assert_scores_close(actual, expected):
    """Assert that two tensors of scores, on any devices, differ by at most 1e-3."""
    torch.testing.assert_close(actual.cpu(), expected.detach().cpu(), atol=1e-3, rtol=0)


def assert_maps_close(actual, expected, tolerance=1e-4):
    """Assert that two attribution maps differ by at most `tolerance` times the largest expected magnitude."""
    torch.testing.assert_close(actual, expected, atol=tolerance * float(expected.abs().max()), rtol=0)
