"""95% confidence intervals for an AUC and a true positive rate, from few inputs or few groups of them.

Scores and group ids are vectors with one entry per row. Rows with the same group id may be dependent.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import betaincinv
from scipy.stats import binom
from torch import Tensor

_TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
_MIN_COMPLEMENT_SHARE = 1e-12  # prevents 0 / 0 where a sample is a single group


def compute_auc_interval(
    auc: float,
    in_dist_placements: Tensor,
    ood_placements: Sequence[Tensor],
    group_ids: Sequence[Tensor],
) -> tuple[float, float]:
    """Return the interval of Korn and Graubard (1998): Clopper and Pearson's at the effective sample size.

    Args:
        auc: The mean AUC over the OOD sets.
        in_dist_placements: DeLong's placement values of the in-distribution rows, averaged over the sets.
        ood_placements: Those of each OOD set.
        group_ids: The ids of the in-distribution rows, and then those of each OOD set.
    """
    in_dist_ratio, in_dist_bound = _estimate_variance_ratio(auc, [in_dist_placements], group_ids[:1])
    ood_ratio, ood_bound = _estimate_variance_ratio(auc, ood_placements, group_ids[1:])
    # Birnbaum and Klose (1957): an AUC varies at most as much as a proportion of the smaller sample.
    variance_ratio = min(in_dist_ratio + ood_ratio, max(in_dist_bound, ood_bound))
    return compute_proportion_interval(auc, 1 / variance_ratio)


def compute_tpr_interval(
    tpr: float, in_dist_scores: Tensor, ood_scores: Tensor, fpr: float, group_ids: Sequence[Tensor]
) -> tuple[float, float]:
    """Return an interval for the true positive rate that also covers the threshold's sampling error.

    On each side, the binomial margin and the threshold's margin add in quadrature (Zou and Donner, 2008).

    Args:
        tpr: The fraction of `ood_scores` that is flagged at the false positive rate `fpr`.
        group_ids: The ids of the in-distribution rows, and then those of the OOD rows.
    """
    in_dist_count, ood_count = map(compute_effective_group_count, group_ids)
    binomial_low, binomial_high = compute_proportion_interval(tpr, ood_count)
    low_threshold, high_threshold = _compute_threshold_interval(in_dist_scores, fpr, round(in_dist_count))
    lowest_tpr = min(tpr, float((ood_scores > high_threshold).double().mean()))
    highest_tpr = max(tpr, float((ood_scores > low_threshold).double().mean()))
    low = tpr - math.hypot(tpr - binomial_low, tpr - lowest_tpr)
    high = tpr + math.hypot(binomial_high - tpr, highest_tpr - tpr)
    return max(0.0, low), min(1.0, high)


def compute_proportion_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the interval of Clopper and Pearson (1934). `sample_size` need not be an integer."""
    successes = proportion * sample_size
    failures = sample_size - successes
    low = betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures > 0 else 1.0
    return float(low), float(high)


def compute_effective_group_count(group_ids: Tensor) -> float:
    """Return Kish's effective sample size: the number of groups, or less if their sizes differ."""
    _, group_sizes = group_ids.unique(return_counts=True)
    return len(group_ids) ** 2 / int(group_sizes.square().sum())


def _estimate_variance_ratio(
    auc: float, placements: Sequence[Tensor], group_ids: Sequence[Tensor]
) -> tuple[float, float]:
    """Return the variance of the mean of the samples' mean placements, and its upper bound.

    Both are relative to `auc * (1 - auc)`. The variance is summed over groups (Obuchowski, 1997). A small
    sample often lacks the rare misranked inputs that cause most of it, so the estimate is shrunk towards the
    bound, with the weight of one such input.
    """
    row_weights = []
    residuals = []
    for values, ids in zip(placements, group_ids, strict=True):
        _, indices, sizes = np.unique(ids.numpy(), return_inverse=True, return_counts=True)
        weight = 1 / (len(values) * len(placements))
        # Dividing by the share of the other groups generalizes Bessel's correction.
        complement_shares = np.maximum(1 - sizes[indices] / len(values), _MIN_COMPLEMENT_SHARE)
        residuals.append(weight * (values - values.mean()).numpy() / np.sqrt(complement_shares))
        row_weights.append(np.full(len(values), weight))

    _, group_indices = np.unique(torch.cat(list(group_ids)).numpy(), return_inverse=True)
    variance = np.square(np.bincount(group_indices, np.concatenate(residuals))).sum()
    bound = np.square(np.bincount(group_indices, np.concatenate(row_weights))).sum()
    return float((variance + bound**2) / (auc * (1 - auc) + bound)), float(bound)


def _compute_threshold_interval(scores: Tensor, fpr: float, group_count: int) -> tuple[float, float]:
    """Return the order statistics that bound the `1 - fpr` quantile, for `group_count` independent scores."""
    descending_scores = scores.sort(descending=True).values
    rows_per_group = len(scores) / group_count
    min_count, max_count = binom.ppf([_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], group_count, fpr)
    low_rank = min(len(scores), round((max_count + 1) * rows_per_group))
    low = float(descending_scores[low_rank - 1])
    if min_count == 0:
        return low, _extrapolate_quantile_bound(descending_scores, fpr, group_count)
    return low, float(descending_scores[round((min_count - 1) * rows_per_group)])


def _extrapolate_quantile_bound(descending_scores: Tensor, fpr: float, group_count: int) -> float:
    """Return an upper bound of a `1 - fpr` quantile that may exceed every score, by an exponential tail."""
    # The tail is the upper half, since the excess of a few scores is smallest just when they are too low.
    tail = descending_scores[: len(descending_scores) // 2 + 1]
    tail_scale = float((tail[:-1] - tail[-1]).mean().nan_to_num(math.inf))
    _, max_fpr_of_highest_score = compute_proportion_interval(0, group_count)
    return float(tail[0]) + tail_scale * math.log(max_fpr_of_highest_score / fpr)
