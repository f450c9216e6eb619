"""AUC, its confidence interval, and the FPR at 95% TPR."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score, roc_curve

from lightning_noisegrad import SetupError, UndefinedError, auc_with_interval, detection_auc, fpr_at_95_tpr
from lightning_noisegrad.detection.auc import compute_threshold_rank, is_flagged

SCORE_LISTS = st.lists(
    st.sampled_from([-math.inf, -1e300, -3.0, 0.0, 1e-300, 0.5, 40.0, 50.0, math.inf]),
    min_size=2,
    max_size=30,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(SCORE_LISTS, SCORE_LISTS)
def test_auc_matches_scikit_learn_and_delong_variance(in_dist_scores, ood_scores):
    in_dist_count = len(in_dist_scores)
    ood_count = len(ood_scores)
    ranks = rankdata(in_dist_scores + ood_scores)
    labels = [0] * in_dist_count + [1] * ood_count
    assert detection_auc(in_dist_scores, ood_scores) == pytest.approx(roc_auc_score(labels, ranks), abs=1e-12)

    fpr, tpr, _ = roc_curve(labels, ranks, drop_intermediate=False)
    assert fpr_at_95_tpr(in_dist_scores, ood_scores) == pytest.approx(fpr[tpr >= 0.95].min())

    comparisons = (np.sign(ranks[in_dist_count:, None] - ranks[:in_dist_count]) + 1) / 2
    variance = comparisons.mean(1).var(ddof=1) / ood_count + comparisons.mean(0).var(ddof=1) / in_dist_count
    assert auc_with_interval(in_dist_scores, ood_scores).error == pytest.approx(variance**0.5, abs=1e-12)


def test_auc_accepts_large_scores_in_lists_arrays_and_tensors():
    assert detection_auc([100, 200], [300, 400]) == 1.0
    assert detection_auc(np.array([[1e9], [1e9 + 1]]), torch.tensor([2e9])) == 1.0


def test_interval_has_95_percent_coverage_and_is_narrow_at_500_samples():
    rng = np.random.default_rng(0)
    # The mean over two OOD sets, which are shifted by 0 and by 1 standard deviation.
    true_auc = (0.5 + 0.5 * (1 + math.erf(0.5))) / 2
    estimates = [auc_with_interval(*(rng.normal(mean, 1, 100) for mean in (0, 0, 1))) for _ in range(400)]
    assert np.mean([auc.low <= true_auc <= auc.high for auc in estimates]) == pytest.approx(0.95, abs=0.03)
    assert 1.96 * auc_with_interval(*rng.normal(size=(2, 500))).error < 0.04


def test_nan_and_empty_scores_raise():
    with pytest.raises(UndefinedError, match="NaN"):
        detection_auc([1, math.nan], [2])
    with pytest.raises(SetupError, match="no unusual scores"):
        detection_auc([1], [])


def test_rate_of_k_over_n_plus_1_flags_exactly_k_ranks():
    for reference_count in range(1, 400):
        for k in range(1, reference_count + 1):
            fpr = k / (reference_count + 1)
            assert compute_threshold_rank(reference_count, fpr) == k
            assert compute_threshold_rank(reference_count, fpr - 1e-9) == k - 1
        quantile_ranks = torch.arange(reference_count + 1).double() / reference_count
        flags = is_flagged(quantile_ranks, reference_count, 1 / (reference_count + 1))
        assert flags.tolist() == [False] * reference_count + [True]
