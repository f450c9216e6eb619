"""The distribution of the weight noise."""

import copy

import pytest
import torch
from torch import nn

from lightning_noisegrad import noisegrad
from tests.helpers.assertions import assert_maps_close
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.noisegrad_checks import draw_noisy_weights
from tests.helpers.reference_math import compute_reference_saliency


def test_weight_noise_is_multiplicative_normal_in_independent_antithetic_pairs():
    model = nn.Linear(200, 100)
    nn.init.constant_(model.weight, 3.0)
    draws = draw_noisy_weights(model, torch.ones(1, 200), 0.1, 300)
    noise = torch.stack([(draw["weight"].flatten() / 3 - 1) / 0.1 for draw in draws])
    assert_maps_close(noise[1::2], -noise[::2])
    assert noise[::2].std(0).mean() == pytest.approx(1, abs=0.02)
    assert (noise**4).mean() == pytest.approx(3, abs=0.15)
    assert (noise[::2].corrcoef() - torch.eye(150)).abs().max() < 0.04


def test_layers_option_restricts_noise():
    model, x = MODEL_ZOO["mlp"]()
    noisy_weights = draw_noisy_weights(model, x, 0.5, 4, layers=["0"])
    draws = [dict(copy.deepcopy(model.state_dict()), **weights) for weights in noisy_weights]
    maps = noisegrad(model, x, 0, sigma=0.5, draws=4, layers=["0"])
    assert_maps_close(maps, compute_reference_saliency(model, x, 0, draws))
