"""`fit_grouped_ridge` against scikit-learn's `Ridge`, refitted without each group."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from lightning_noisegrad.detection import grouped_ridge
from lightning_noisegrad.detection.grouped_ridge import fit_grouped_ridge

PENALTIES = (1.0, 1e-2, 1e-4)
ROW_COUNT = 60


def fit_reference_weights(design, targets, sample_weights, penalty):
    ridge = Ridge(alpha=penalty, fit_intercept=False, solver="cholesky")
    return ridge.fit(design, targets, sample_weights).coef_.T


def compute_reference_outputs(design, targets, sample_weights, group_ids, penalty):
    outputs = np.empty_like(targets)
    for group_id in np.unique(group_ids):
        is_member = group_ids == group_id
        weights = fit_reference_weights(design, targets, sample_weights * ~is_member, penalty)
        outputs[is_member] = design[is_member] @ weights
    return outputs


@pytest.mark.parametrize(
    ("feature_count", "max_float64_size"),
    [(8, 512), (70, 512), (30, 0)],
    ids=["primal", "dual", "dual in float32"],
)
def test_penalties_weights_and_held_out_outputs_match_refits(monkeypatch, feature_count, max_float64_size):
    """One target is linear and the other is noise. A quarter of the rows have no weight."""
    monkeypatch.setattr(grouped_ridge, "_MAX_FLOAT64_SIZE", max_float64_size)
    generator = np.random.default_rng(0)
    design = generator.normal(size=(ROW_COUNT, feature_count)) / np.arange(1, feature_count + 1)
    targets = np.stack([design.sum(1), generator.normal(size=ROW_COUNT)], 1)
    sample_weights = generator.uniform(size=ROW_COUNT) / ROW_COUNT * (np.arange(ROW_COUNT) % 4 > 0)
    group_ids = generator.integers(20, size=ROW_COUNT)

    tensors = [torch.tensor(array, dtype=torch.float32) for array in (design, targets, sample_weights)]
    fit = fit_grouped_ridge(*tensors, torch.tensor(group_ids), PENALTIES)

    outputs = np.stack(
        [compute_reference_outputs(design, targets, sample_weights, group_ids, each) for each in PENALTIES]
    )
    best_indices = (sample_weights[:, None] * (outputs - targets) ** 2).sum(1).argmin(0)
    assert best_indices[0] > best_indices[1]
    for column, index in enumerate(best_indices):
        weights = fit_reference_weights(design, targets, sample_weights, PENALTIES[index])
        assert fit.penalties[column] == pytest.approx(PENALTIES[index])
        np.testing.assert_allclose(fit.weights[:, column], weights[:, column], atol=1e-3)
        np.testing.assert_allclose(fit.held_out_outputs[:, column], outputs[index, :, column], atol=1e-3)
