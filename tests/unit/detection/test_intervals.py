"""The intervals of the AUC and the true positive rate, against analytic values."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, norm

from lightning_noisegrad import auc_with_interval
from lightning_noisegrad.detection.auc import compute_grouped_auc, compute_tpr_at_fpr
from lightning_noisegrad.detection.intervals import compute_proportion_interval, compute_tpr_interval
from lightning_noisegrad.detection.records import get_auc_interval


@pytest.mark.parametrize(
    ("in_dist_count", "ood_count", "true_auc", "std", "is_exponential"),
    [
        (300, 5, 0.95, 1, False),
        (300, 10, 0.99, 3, False),
        (20, 20, 0.95, 1 / 3, False),
        (30, 300, 0.8, 1, False),
        (100, 20, 0.99, None, True),
    ],
)
def test_intervals_cover_true_values(in_dist_count, ood_count, true_auc, std, is_exponential):
    rng = np.random.default_rng(0)
    trial_count = 250
    if is_exponential:
        scale = true_auc / (1 - true_auc)
        true_tpr = 0.05 ** (1 / scale)
        in_dist_trials = rng.exponential(1, (trial_count, in_dist_count))
        ood_trials = rng.exponential(scale, (trial_count, ood_count))
    else:
        mean = norm.ppf(true_auc) * np.hypot(1, std)
        true_tpr = norm.sf(norm.isf(0.05), mean, std)
        in_dist_trials = rng.normal(0, 1, (trial_count, in_dist_count))
        ood_trials = rng.normal(mean, std, (trial_count, ood_count))

    group_ids = [torch.arange(in_dist_count), torch.arange(ood_count)]
    is_covered = []
    for in_dist_scores, ood_scores in zip(
        torch.tensor(in_dist_trials), torch.tensor(ood_trials), strict=True
    ):
        auc = auc_with_interval(in_dist_scores, ood_scores)
        tpr = compute_tpr_at_fpr(in_dist_scores, ood_scores)
        low, high = compute_tpr_interval(tpr, in_dist_scores, ood_scores, 0.05, group_ids)
        is_covered.append([auc.low <= true_auc <= auc.high, low <= true_tpr <= high])
    assert np.mean(is_covered, 0).min() >= 0.92


@pytest.mark.parametrize("success_count", [0, 3, 10])
def test_proportion_interval_matches_scipy(success_count):
    expected = binomtest(success_count, 10).proportion_ci(method="exact")
    assert compute_proportion_interval(success_count / 10, 10) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("ood_count", [1, 5, 300])
def test_separated_scores_get_exact_binomial_interval_of_smaller_sample(ood_count):
    auc = auc_with_interval(torch.arange(300), 1000 + torch.arange(ood_count))
    assert (auc.low, auc.high) == pytest.approx((0.025 ** (1 / ood_count), 1))


def test_large_sample_interval_is_as_narrow_as_normal_interval():
    rng = np.random.default_rng(0)
    auc = auc_with_interval(rng.normal(0, 1, 2000), rng.normal(1.5, 1, 2000))
    assert auc.high - auc.low == pytest.approx(2 * 1.96 * auc.error, rel=0.05)


def test_repeating_rows_within_groups_leaves_intervals_unchanged():
    generator = torch.Generator().manual_seed(0)
    scores = [torch.randn(200, generator=generator), 2 + torch.randn(8, generator=generator)]
    group_ids = [torch.arange(200), torch.arange(8)]
    intervals = []
    for repeat_count in 1, 30:
        in_dist_scores, ood_scores, *ids = (x.repeat_interleave(repeat_count) for x in scores + group_ids)
        auc = compute_grouped_auc(in_dist_scores, [ood_scores], ids)
        tpr = compute_tpr_at_fpr(in_dist_scores, ood_scores)
        intervals.append(
            [auc.low, auc.high, *compute_tpr_interval(tpr, in_dist_scores, ood_scores, 0.05, ids)]
        )
    assert intervals[1] == pytest.approx(intervals[0])


def test_record_of_earlier_format_keeps_its_normal_interval():
    set_record = {"auc": {"fisher": 0.9}, "error": {"fisher": 0.1}}
    assert get_auc_interval(set_record, "fisher") == pytest.approx([0.704, 1])
    assert get_auc_interval({**set_record, "interval": {"fisher": [0.6, 0.98]}}, "fisher") == [0.6, 0.98]
