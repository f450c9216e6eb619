"""Pooling tracked estimates, against the posterior of a Gaussian process."""

import numpy as np
import pytest

from lightning_noisegrad.calibration import sigma_pooling
from lightning_noisegrad.calibration.sigma_pooling import (
    SigmaEstimate,
    compute_heatmap_sigma,
    pool_estimates,
    refine_heatmap_sigma,
)
from lightning_noisegrad.calibration.sigma_search import Calibration
from lightning_noisegrad.errors import AtChanceError

ESTIMATES = [
    SigmaEstimate(40, 0.1, 0.3, 0.9),
    SigmaEstimate(10, 0.4, 0.8, 2.0),
    SigmaEstimate(20, 0.2, 0.5, 0.5),
    SigmaEstimate(25, 0.3, 0.4, 1.0),
    SigmaEstimate(80, 0.05, 0.2, 0.7),
]
PRIOR_VARIANCE = 1e7


@pytest.mark.parametrize("step", [0, 10, 20, 30, 80, 200])
def test_pooled_estimate_is_the_posterior_of_a_random_walk(step):
    times = np.log1p([step, *(estimate.step for estimate in ESTIMATES)])
    covariance = PRIOR_VARIANCE + sigma_pooling._DRIFT_VARIANCE * np.minimum.outer(times, times)
    covariance += sigma_pooling._DEVIATION_VARIANCE * np.equal.outer(times, times)
    noise_covariance = np.diag([1 / estimate.precision for estimate in ESTIMATES])
    coefficients = np.linalg.solve(covariance[1:, 1:] + noise_covariance, covariance[0, 1:])
    expected_levels = np.exp(coefficients @ np.log([(each.sigma, each.input_sigma) for each in ESTIMATES]))
    expected_variance = covariance[0, 0] - coefficients @ covariance[0, 1:]

    pooled = pool_estimates(ESTIMATES, step)
    assert (pooled.sigma, pooled.input_sigma) == pytest.approx(expected_levels, rel=1e-4)
    assert pooled.precision == pytest.approx(1 / expected_variance, rel=1e-4)


def raise_at_chance(start, round_scale):
    raise AtChanceError("The model is at chance.")


def test_precise_estimates_need_no_round():
    estimates = [*ESTIMATES, SigmaEstimate(110, 0.2, 0.0, 5.0)]
    pooled = refine_heatmap_sigma(lambda *_: pytest.fail("A round was run."), estimates, 110, 0.05)
    assert pooled == compute_heatmap_sigma(estimates, 110)


def test_only_the_missing_precision_is_added():
    def calibrate(start, round_scale):
        assert start == Calibration(0.1, 0.05)
        return Calibration(0.1, 0.05, round_weight=round_scale)

    pooled = refine_heatmap_sigma(calibrate, [SigmaEstimate(7, 0.1, 0.0, 2.0)], 7, 0.05)
    assert pooled.precision == pytest.approx(sigma_pooling._REQUIRED_PRECISION)
    assert pooled.input_sigma == 0


def test_failed_round_raises_only_without_estimates():
    estimates = ESTIMATES[:1]
    assert refine_heatmap_sigma(raise_at_chance, estimates, 9, 0.05) == compute_heatmap_sigma(estimates, 9)
    with pytest.raises(AtChanceError):
        refine_heatmap_sigma(raise_at_chance, [], 9, 0.05)
