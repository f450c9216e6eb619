"""Gradient barriers in the user's `forward` are bypassed."""

import pytest
import torch

from lightning_noisegrad import log_fisher_form, noisegrad
from tests.helpers.assertions import assert_maps_close, assert_scores_close
from tests.helpers.gradient_barriers import GRADIENT_BARRIERS, build_frozen_backbone_model
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.reference_math import compute_reference_fisher_form


@pytest.mark.parametrize("barrier", GRADIENT_BARRIERS)
def test_backbone_behind_gradient_barrier_matches_frozen_backbone(barrier):
    model, x = build_frozen_backbone_model(GRADIENT_BARRIERS[barrier])
    plain_model, _ = build_frozen_backbone_model(lambda block, x: block(x))
    torch.testing.assert_close(noisegrad(model, x, sigma=0.1), noisegrad(plain_model, x, sigma=0.1))
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(plain_model, x))


def test_no_grad_in_custom_forward_does_not_change_maps():
    def forward(model, x):
        with torch.no_grad():
            features = model[:-1](x)
        return model[-1](features)

    model, x = MODEL_ZOO["mlp"]()
    assert_maps_close(noisegrad(model, x, sigma=0.1, forward=forward), noisegrad(model, x, sigma=0.1))
