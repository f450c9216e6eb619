"""Certified thresholds and the risk-coverage curve, against slow implementations and by simulation."""

import math
from itertools import pairwise

import pytest
import torch

from lightning_noisegrad.detection.selective_risk import (
    certify_lowest_rate,
    certify_threshold,
    compute_aurc,
    compute_risk_coverage_curve,
)


def draw_predictions(count, seed):
    """Return uniform confidences c, and errors with the probability 0.3 (1 - c)."""
    confidences, draws = torch.rand(2, count, generator=torch.Generator().manual_seed(seed)).double()
    return confidences, draws < 0.3 * (1 - confidences)


def count_certified_inputs(sorted_errors, rate):
    def is_significant(error_count, count):
        terms = (math.comb(count, k) * rate**k * (1 - rate) ** (count - k) for k in range(error_count + 1))
        return sum(terms) <= 0.1

    total = len(sorted_errors)
    certified_count = 0
    for allowed_count in range(1, total):
        counts = range(certified_count + 1, total)
        count = next((count for count in counts if is_significant(allowed_count, count)), total)
        if count < total / 10:
            continue
        if not is_significant(sum(sorted_errors[:count]), count):
            break
        certified_count = count
        if count == total:
            break
    return certified_count


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.1, 0.3])
def test_certificate_matches_the_sequence_of_binomial_tests(rate):
    for seed in range(5):
        confidences, is_error = draw_predictions(200, seed)
        ranks = confidences.argsort().argsort().double()
        expected_count = count_certified_inputs(is_error[ranks.argsort(descending=True)].tolist(), rate)
        certificate = certify_threshold(ranks, is_error, rate)
        assert (int((ranks > certificate.threshold).sum()) if certificate else 0) == expected_count


def test_true_error_rate_holds_with_90_percent_confidence():
    certificates = [certify_threshold(*draw_predictions(1000, seed), 0.1) for seed in range(300)]
    thresholds = torch.tensor([certificate.threshold for certificate in certificates if certificate])
    true_rates = 0.15 * (1 - thresholds.clamp_min(0))
    assert (true_rates <= 0.1).double().mean() >= 0.9
    assert true_rates.mean() > 0.07


def test_wrong_labels_among_the_most_confident_inputs_do_not_end_the_sequence():
    is_error = torch.arange(2000) >= 1997
    assert certify_threshold(torch.arange(2000.0), is_error, 0.05).accepted_count == 2000


def test_tied_inputs_are_tested_together():
    confidences = torch.cat([torch.ones(200), torch.zeros(200)])
    assert certify_threshold(confidences, torch.arange(400) >= 150, 0.05) is None
    assert certify_threshold(confidences, torch.arange(400) >= 200, 0.05).threshold == 0.5


def test_lowest_rate_is_rounded_up_to_half_a_percent():
    # Without an error in 30 inputs, the bound is 1 - 0.1 ** (1 / 30) = 7.39%.
    confidences = torch.arange(30.0)
    assert certify_lowest_rate(confidences, torch.zeros(30, dtype=torch.bool)).max_error_rate == 0.075
    assert certify_lowest_rate(confidences, torch.ones(30, dtype=torch.bool)) is None
    assert certify_lowest_rate(torch.empty(0), torch.empty(0, dtype=torch.bool)) is None


@pytest.mark.parametrize("decimals", [1, 9])
def test_curve_and_aurc_match_a_loop_over_thresholds(decimals):
    confidences, is_error = draw_predictions(80, seed=0)
    confidences = confidences.round(decimals=decimals)
    masks = [confidences >= value for value in sorted(set(confidences.tolist()), reverse=True)]
    points = [(int(mask.sum()) / 80, int(is_error[mask].sum()) / int(mask.sum())) for mask in masks]
    area = sum((x1 - x0) * (y0 + y1) / 2 for (x0, y0), (x1, y1) in pairwise(points))

    coverages, risks = compute_risk_coverage_curve(confidences, is_error)
    assert list(zip(coverages.tolist(), risks.tolist(), strict=True)) == points
    assert compute_aurc(confidences, is_error) == pytest.approx(area / (1 - points[0][0]))
