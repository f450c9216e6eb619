"""ROC statistics of an out-of-distribution (OOD) score. OOD inputs are the positive class and score high."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_roc

from lightning_noisegrad.detection.intervals import compute_auc_interval
from lightning_noisegrad.errors import check_no_nan, require

_FPR_RELATIVE_TOLERANCE = 1e-12  # in floating point, k / (n + 1) * (n + 1) can be less than k
_MAX_PLACEMENT_VARIANCE = 0.25  # the largest variance of a value in [0, 1]


@dataclass(frozen=True)
class Auc:
    """An area under the ROC curve (`value`), with the bounds of its 95% interval (`low` and `high`).

    `error` is DeLong's standard error, which takes all inputs as independent.
    """

    value: float
    error: float
    low: float
    high: float


def detection_auc(usual_scores: Any, unusual_scores: Any) -> float:
    """Return the AUROC: the probability that an OOD input scores above an in-distribution input.

    Ties count half. Each argument is a tensor, array or sequence with one score per input.

    >>> detection_auc([100, 200], [300, 400])
    1.0
    """
    in_dist_scores = _to_score_tensor(usual_scores, "usual")
    ood_scores = _to_score_tensor(unusual_scores, "unusual")
    return float(_compute_placements(ood_scores, in_dist_scores).mean())


def auc_with_interval(usual_scores: Any, *unusual_scores: Any) -> Auc:
    """Return the AUROC with DeLong's standard error and a 95% confidence interval.

    With several `unusual_scores`, the result is the mean AUROC of those sets against the same `usual_scores`.
    """
    in_dist_scores = _to_score_tensor(usual_scores, "usual")
    ood_sets = [_to_score_tensor(scores, "unusual") for scores in unusual_scores]
    row_counts = [len(scores) for scores in (in_dist_scores, *ood_sets)]
    return compute_grouped_auc(in_dist_scores, ood_sets, torch.arange(sum(row_counts)).split(row_counts))


def compute_grouped_auc(
    in_dist_scores: Tensor, ood_sets: Sequence[Tensor], group_ids: Sequence[Tensor]
) -> Auc:
    """Return the mean AUROC of `ood_sets`, with an interval that takes only groups as independent.

    `group_ids` holds the ids of the in-distribution rows, and then those of each OOD set.
    """
    in_dist_scores = _to_score_tensor(in_dist_scores, "usual")
    ood_sets = [_to_score_tensor(scores, "unusual") for scores in ood_sets]
    ood_placements = [_compute_placements(scores, in_dist_scores) for scores in ood_sets]
    in_dist_placements = torch.stack(
        [_compute_placements(in_dist_scores, scores) for scores in ood_sets]
    ).mean(0)

    in_dist_variance = _compute_variance_of_mean(in_dist_placements)
    ood_variance = sum(map(_compute_variance_of_mean, ood_placements)) / len(ood_sets) ** 2
    mean_auc = float(np.mean([float(placements.mean()) for placements in ood_placements]))
    low, high = compute_auc_interval(mean_auc, in_dist_placements, ood_placements, group_ids)
    return Auc(mean_auc, (in_dist_variance + ood_variance) ** 0.5, low, high)


def compute_roc_curve(in_dist_scores: Any, ood_scores: Any) -> tuple[Tensor, Tensor]:
    """Return the false positive rates and the true positive rates at every threshold."""
    negatives = _to_score_tensor(in_dist_scores, "usual")
    positives = _to_score_tensor(ood_scores, "unusual")
    scores = torch.cat([negatives, positives])
    is_ood = torch.arange(len(scores)) >= len(negatives)
    # torchmetrics applies a sigmoid to scores outside [0, 1], which ties the large ones. Ranks avoid that.
    ranks = compute_quantile_ranks(scores, scores.sort().values)
    return binary_roc(ranks, is_ood.long())[:2]


def fpr_at_95_tpr(usual_scores: Any, unusual_scores: Any) -> float:
    """Return the lowest false positive rate at which the true positive rate is at least 95%."""
    fprs, tprs = compute_roc_curve(usual_scores, unusual_scores)
    return float(fprs[tprs >= 0.95].min())


def compute_tpr_at_fpr(in_dist_scores: Tensor, ood_scores: Tensor, fpr: float = 0.05) -> float:
    """Return the fraction of `ood_scores` that `is_flagged` flags at the false positive rate `fpr`."""
    quantile_ranks = compute_quantile_ranks(ood_scores, in_dist_scores.sort().values)
    return float(is_flagged(quantile_ranks, len(in_dist_scores), fpr).double().mean())


def is_flagged(quantile_ranks: Tensor, reference_count: int, fpr: float) -> Tensor:
    """Return whether each input's conformal p-value is at most `fpr`.

    `quantile_ranks` are relative to `reference_count` in-distribution scores. A new in-distribution input is
    flagged with a probability of at most `fpr`.
    """
    count_at_or_above = reference_count - (quantile_ranks * reference_count).round()
    return count_at_or_above < compute_threshold_rank(reference_count, fpr)


def compute_threshold_rank(reference_count: int, fpr: float) -> int:
    """Return the largest k with `k / (reference_count + 1) <= fpr`.

    `is_flagged` flags the scores above the k-th highest reference score, and none if k is 0.
    """
    return math.floor(fpr * (reference_count + 1) * (1 + _FPR_RELATIVE_TOLERANCE))


def compute_quantile_ranks(scores: Tensor, sorted_reference: Tensor) -> Tensor:
    """Return for each score the fraction of `sorted_reference` that is strictly lower, in float64.

    This is the normalization of Martin and Elster.
    """
    return torch.searchsorted(sorted_reference, scores.contiguous()).double() / len(sorted_reference)


def compute_null_standard_error(in_dist_count: int, ood_count: int) -> float:
    """Return the standard error of an AUC between two samples of these sizes from one distribution."""
    return math.sqrt((1 / in_dist_count + 1 / ood_count) / 12)


def _compute_placements(scores: Tensor, reference: Tensor) -> Tensor:
    """Return DeLong's placement values: the fraction of `reference` below each score. Ties count half."""
    sorted_reference = reference.sort().values
    count_below = torch.searchsorted(sorted_reference, scores)
    count_at_or_below = torch.searchsorted(sorted_reference, scores, right=True)
    return (count_below + count_at_or_below).double() / (2 * len(reference))


def _compute_variance_of_mean(placements: Tensor) -> float:
    if len(placements) <= 1:  # a single value has no sample variance
        return _MAX_PLACEMENT_VARIANCE
    return float(placements.var()) / len(placements)


def _to_score_tensor(values: Tensor | Sequence[float], kind: str) -> Tensor:
    """Validate `values` and return them as a float64 vector on the CPU. Error messages call them `kind`."""
    scores = values if isinstance(values, Tensor) else torch.tensor(np.array(values, float))
    require(
        scores.numel() > 0,
        f"There are no {kind} scores. An AUC needs at least one usual and one unusual score.",
    )
    require(
        scores.squeeze().ndim < 2,
        f"The {kind} scores have shape {tuple(scores.shape)}. Pass one score per input.",
    )
    return check_no_nan(kind, scores.detach().cpu().double().flatten().contiguous())
