"""The Fisher pass through convolutions, whose algorithm depends on the channel count and the map size."""

import torch
from torch import nn

from lightning_noisegrad import log_fisher_form
from tests.helpers.assertions import assert_scores_close
from tests.helpers.model_zoo import build_pooled_classifier
from tests.helpers.reference_math import compute_reference_fisher_form


def test_wide_convolutions_match_reference_for_each_algorithm():
    torch.manual_seed(0)
    large_map_layers = (
        nn.Conv2d(3, 64, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.SiLU(True),
    )
    small_map_layers = nn.AvgPool2d(4), nn.Conv2d(64, 192, 3), nn.Tanh(), nn.Conv2d(192, 64, 3, 2, 1)
    model = build_pooled_classifier(*large_map_layers, *small_map_layers, width=64)
    x = torch.randn(3, 3, 28, 28)
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(model, x))
