"""Selective classification: the error rate (risk) among the predictions whose confidence passes a threshold.

Each function takes one entry for each independent input: `confidences`, which are higher for predictions that
are more likely correct, and the boolean `is_error`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

SIGNIFICANCE_LEVEL = 0.1  # the probability that a certified threshold exceeds its error rate
_RATE_STEP_COUNT = 200  # the lowest certifiable rate is a multiple of 0.5%
_MIN_COVERAGE = 0.1  # in a smaller first candidate, a few wrong labels would end the sequence
_TIE_TOLERANCE = 1e-4  # closer confidences may swap their order with the batch or the runtime


@dataclass(frozen=True)
class Certificate:
    """Predictions with a confidence above `threshold` have an error rate of at most `max_error_rate`.

    Attributes:
        threshold: Halfway between two observed confidences, or -inf if all predictions pass.
        accepted_count: The number of inputs of the test that pass `threshold`.
        error_count: The number of errors among them.
    """

    max_error_rate: float
    threshold: float
    accepted_count: int
    error_count: int


def certify_threshold(confidences: Tensor, is_error: Tensor, max_error_rate: float) -> Certificate | None:
    """Return the lowest threshold that fixed-sequence testing certifies, or None if it certifies none.

    The candidates accept the most confident n₁, n₂, … inputs, and finally all. nⱼ is the smallest count for
    which j errors reject an error rate above `max_error_rate` in a binomial test. Those with under a tenth of
    the inputs are skipped. A candidate is extended to all inputs that tie with its last one. Testing stops at
    the first failure, so it needs no correction for multiple tests.

    >>> certify_threshold(torch.arange(100.0), torch.arange(100) < 10, max_error_rate=0.05)
    Certificate(max_error_rate=0.05, threshold=22.5, accepted_count=77, error_count=0)
    """
    return _certify_first_rate(confidences, is_error, [max_error_rate])


def certify_lowest_rate(confidences: Tensor, is_error: Tensor) -> Certificate | None:
    """Return the certificate of the lowest certifiable multiple of 0.5%, or None if there is none below 1."""
    rates = [step / _RATE_STEP_COUNT for step in range(1, _RATE_STEP_COUNT)]
    return _certify_first_rate(confidences, is_error, rates)


def compute_risk_coverage_curve(confidences: Tensor, is_error: Tensor) -> tuple[Tensor, Tensor]:
    """Return the accepted fraction (coverage) and its error rate, for each distinct confidence.

    Both are float64, in the order of increasing coverage.
    """
    _, accepted_counts, error_counts = _count_by_threshold(confidences, is_error, tie_tolerance=0)
    coverages = accepted_counts / len(confidences)
    return torch.from_numpy(coverages), torch.from_numpy(error_counts / accepted_counts)


def compute_aurc(confidences: Tensor, is_error: Tensor) -> float:
    """Return the trapezoidal area under the risk-coverage curve, divided by its range of coverages."""
    coverages, risks = compute_risk_coverage_curve(confidences, is_error)
    if len(risks) == 1:
        return float(risks)
    return float(torch.trapezoid(risks, coverages) / (1 - coverages[0]))


def _certify_first_rate(confidences: Tensor, is_error: Tensor, rates: Sequence[float]) -> Certificate | None:
    """Return the result of `certify_threshold` for the first of `rates` that has one."""
    if len(confidences) == 0:
        return None
    thresholds, accepted_counts, error_counts = _count_by_threshold(confidences, is_error, _TIE_TOLERANCE)
    for rate in rates:
        certificate = None
        for candidate_count in _iter_candidate_counts(len(confidences), rate):
            index = accepted_counts.searchsorted(candidate_count)
            accepted_count = int(accepted_counts[index])
            error_count = int(error_counts[index])
            if bdtr(error_count, accepted_count, rate) > SIGNIFICANCE_LEVEL:
                break
            certificate = Certificate(rate, float(thresholds[index]), accepted_count, error_count)
        if certificate:
            return certificate
    return None


def _count_by_threshold(
    confidences: Tensor, is_error: Tensor, tie_tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the decreasing thresholds that split no tie, and the numbers of inputs and errors above each."""
    sorted_confidences, order = confidences.cpu().double().sort(descending=True)
    values = sorted_confidences.numpy()
    last_indices = np.flatnonzero(values[:-1] > values[1:] + tie_tolerance)
    midpoints = (values[last_indices] + values[last_indices + 1]) / 2
    accepted_counts = np.append(last_indices + 1, len(values))
    error_counts = is_error.cpu()[order].numpy().cumsum()[accepted_counts - 1]
    return np.append(midpoints, -math.inf), accepted_counts, error_counts


def _iter_candidate_counts(input_count: int, max_error_rate: float) -> Iterator[int]:
    """Yield the nⱼ of `certify_threshold` from `_MIN_COVERAGE` of `input_count` on, and then that count."""
    allowed_error_count = 1
    for count in range(1, input_count):
        if bdtr(allowed_error_count, count, max_error_rate) <= SIGNIFICANCE_LEVEL:
            allowed_error_count += 1
            if count >= _MIN_COVERAGE * input_count:
                yield count
    yield input_count
