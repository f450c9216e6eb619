"""Attributions for integer inputs: token ids, category codes and uint8 images."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from lightning_noisegrad import noisegrad
from tests.helpers.assertions import assert_maps_close
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.noisegrad_checks import EMBEDDING_BAG_MODELS, TOKEN_EMBEDDING_PATHS, draw_noisy_weights
from tests.helpers.reference_math import compute_reference_logits


@pytest.mark.parametrize("name", TOKEN_EMBEDDING_PATHS)
def test_token_maps_match_embedding_gradients(name):
    model, inputs = MODEL_ZOO[name]()
    token_map, *other_maps = tree_leaves(noisegrad(model, inputs, 1, sigma=0.2, draws=3, input_sigma=0.5))
    draws = draw_noisy_weights(model, inputs, 0.2, 3)
    embeddings = []
    embedding_layer = model.eval().requires_grad_().get_submodule(TOKEN_EMBEDDING_PATHS[name])
    embedding_layer.register_forward_hook(lambda _, args, output: embeddings.append(output))
    expected = 0
    for weights in draws:
        for key, parameter in model.named_parameters():
            parameter.data.copy_(weights[key])
        target_logit = compute_reference_logits(model, inputs)[:, 1].sum()
        expected += torch.autograd.grad(target_logit, embeddings[-1])[0].abs().sum(-1) / 3
    assert_maps_close(token_map, expected)
    assert not any(other_map.any() for other_map in other_maps)


@pytest.mark.parametrize("name", EMBEDDING_BAG_MODELS)
def test_embedding_bag_attributions_sum_to_logit(name):
    model, ids = MODEL_ZOO[name]()
    maps = noisegrad(model, ids, 2, sigma=0, explainer="input_x_gradient")
    assert_maps_close(maps.sum(1), (model(ids)[:, 2] - model.head.bias[2]).detach())
    assert not maps[ids == 0].any()


def test_ids_padded_inside_forward_are_attributed():
    def pad_ids(ids):
        return F.pad(ids, (2, 1), value=4)

    model, ids = MODEL_ZOO["tied_reused_and_unused"]()
    expected = noisegrad(model, pad_ids(ids), sigma=0.1)[:, 2:-1]
    actual = noisegrad(model, ids, sigma=0.1, forward=lambda model, ids: model(pad_ids(ids)))
    assert_maps_close(actual, expected)


def test_category_columns_are_attributed_separately():
    model, (numbers, codes) = MODEL_ZOO["category_columns"]()
    embeddings = [table(codes[:, column]) for column, table in enumerate(model.tables)]
    logits = model.head(torch.cat([numbers, *embeddings], 1).tanh())
    gradients = torch.autograd.grad(logits[:, 0].sum(), embeddings)
    expected = torch.stack([gradient.abs().sum(1) for gradient in gradients], 1)
    assert_maps_close(noisegrad(model, (numbers, codes), 0, sigma=0)[1], expected)


def test_uint8_image_map_matches_float_map():
    model, x = MODEL_ZOO["vgg_with_view"]()
    pixels = (x.clamp(0, 1) * 255).byte()
    maps = noisegrad(model, pixels, sigma=0.1, forward=lambda model, x: model(x / 255))
    assert_maps_close(255 * maps, noisegrad(model, pixels / 255, sigma=0.1))
