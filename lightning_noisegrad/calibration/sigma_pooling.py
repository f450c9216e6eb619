"""Pooling a run's tracked noise levels into those of the weights at one step.

log σ is modelled as a random walk over the log of the step, plus an independent deviation at each step. A
tracked estimate is a noisy measurement of it. Variances are in units of one rough round's, so a precision is
a number of rough rounds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

from lightning_noisegrad.calibration.sigma_search import Calibration
from lightning_noisegrad.errors import UndefinedError, log_fallback

_DRIFT_VARIANCE = 1.0  # of the random walk, per unit of log step
_DEVIATION_VARIANCE = 0.5  # of one step's weights from the random walk
_REQUIRED_PRECISION = 5.0
_HEATMAP_SIGMA_FACTOR = 1.05  # heatmaps tolerate a drop above the target better than one below it


@dataclass(frozen=True)
class SigmaEstimate:
    """The noise levels of the weights at `step`. `precision` is the inverse of the variance of log σ."""

    step: int
    sigma: float
    input_sigma: float
    precision: float

    @classmethod
    def from_calibration(cls, calibration: Calibration, step: int) -> Self:
        """Return the estimate that a rough `calibration` of the weights at `step` gives."""
        return cls(step, calibration.sigma, calibration.input_sigma, calibration.round_weight)


def pool_estimates(estimates: Sequence[SigmaEstimate], step: int) -> SigmaEstimate:
    """Return the posterior for the weights at `step`, given one or more `estimates`."""
    ordered = sorted(estimates, key=lambda estimate: estimate.step)
    earlier = [estimate for estimate in ordered if estimate.step < step]
    later = [estimate for estimate in reversed(ordered) if estimate.step > step]
    terms = [estimate for estimate in ordered if estimate.step == step]
    trends = [_filter_estimates(side, step) for side in (earlier, later) if side]
    if trends:
        terms.append(_add_variance(reduce(_merge_estimates, trends), _DEVIATION_VARIANCE))
    return reduce(_merge_estimates, terms)


def compute_heatmap_sigma(estimates: Sequence[SigmaEstimate], step: int) -> SigmaEstimate:
    """Return the pooled noise levels at `step`, times `_HEATMAP_SIGMA_FACTOR`."""
    pooled = pool_estimates(estimates, step)
    factor = _HEATMAP_SIGMA_FACTOR
    return replace(pooled, sigma=factor * pooled.sigma, input_sigma=factor * pooled.input_sigma)


def refine_heatmap_sigma(
    calibrate: Callable[[Calibration | None, int], Calibration],
    estimates: Sequence[SigmaEstimate],
    step: int,
    target_drop: float,
) -> SigmaEstimate:
    """Return `compute_heatmap_sigma` after adding the draws that `estimates` lack for a precise result.

    Args:
        calibrate: Runs a rough search on the weights at `step`, given its `start` and `round_scale`.
        target_drop: The drop that `estimates` were calibrated to.
    """
    start = None
    missing_precision = _REQUIRED_PRECISION
    if estimates:
        pooled = pool_estimates(estimates, step)
        start = Calibration(pooled.sigma, target_drop, pooled.input_sigma)
        missing_precision -= pooled.precision
    if missing_precision <= 0:
        return compute_heatmap_sigma(estimates, step)
    try:
        # One large round is less biased than several small ones, and can be a single batch.
        calibration = calibrate(start, math.ceil(missing_precision))
    except UndefinedError as error:
        if not estimates:
            raise
        log_fallback("The heatmaps' sigma is pooled without further draws", error)
        return compute_heatmap_sigma(estimates, step)
    return compute_heatmap_sigma([*estimates, SigmaEstimate.from_calibration(calibration, step)], step)


def _filter_estimates(estimates: Sequence[SigmaEstimate], step: int) -> SigmaEstimate:
    """Return the random walk at `step`, by a Kalman filter. `estimates` are ordered from far to near."""
    trend, *measurements = [_add_variance(estimate, _DEVIATION_VARIANCE) for estimate in estimates]
    for measurement in measurements:
        trend = _merge_estimates(_predict_at_step(trend, measurement.step), measurement)
    return _predict_at_step(trend, step)


def _predict_at_step(estimate: SigmaEstimate, step: int) -> SigmaEstimate:
    distance = abs(math.log1p(step) - math.log1p(estimate.step))
    return replace(_add_variance(estimate, _DRIFT_VARIANCE * distance), step=step)


def _add_variance(estimate: SigmaEstimate, variance: float) -> SigmaEstimate:
    return replace(estimate, precision=1 / (1 / estimate.precision + variance))


def _merge_estimates(first: SigmaEstimate, second: SigmaEstimate) -> SigmaEstimate:
    """Return the precision-weighted geometric mean of two estimates for the same step."""
    precision = first.precision + second.precision
    fraction = second.precision / precision
    sigma = first.sigma ** (1 - fraction) * second.sigma**fraction
    input_sigma = first.input_sigma ** (1 - fraction) * second.input_sigma**fraction
    return SigmaEstimate(second.step, sigma, input_sigma, precision)
