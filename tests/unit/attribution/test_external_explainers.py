"""Captum classes and callables as `explainer=`."""

import pytest
import torch
import torch.nn.functional as F
from captum import attr

from lightning_noisegrad import Captum, SetupError, noisegrad
from tests.helpers.assertions import assert_maps_close
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.spatial_models import build_squeeze_excite_case


def test_captum_methods_match_direct_calls_and_are_reproducible():
    model, x = MODEL_ZOO["vgg_with_view"]()
    model.eval()
    occlusion_options = {"sliding_window_shapes": (3, 2, 3), "strides": (3, 2, 3)}
    expected = attr.Occlusion(model).attribute(x, target=1, **occlusion_options)
    occlusion = Captum(attr.Occlusion, **occlusion_options)
    assert_maps_close(noisegrad(model, x, 1, sigma=0, explainer=occlusion), expected)

    cam = attr.LayerGradCam(model, model.features[2]).attribute(x, target=1).detach()
    cam = attr.LayerAttribution.interpolate(cam, x.shape[2:], "bilinear").expand(x.shape)
    assert_maps_close(noisegrad(model, x, 1, sigma=0, explainer=attr.LayerGradCam), cam)

    rng_state = torch.get_rng_state()
    for explainer in (attr.GradientShap, attr.Occlusion, attr.LayerGradCam):
        maps = noisegrad(model, x, sigma=0.2, draws=2, explainer=explainer)
        assert torch.equal(maps, noisegrad(model, x, sigma=0.2, draws=2, explainer=explainer))
        assert not torch.equal(maps, noisegrad(model, x, sigma=0, draws=2, explainer=explainer))
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_captum_attributes_tokens_with_attention_mask():
    model, inputs = MODEL_ZOO["transformer_with_padding"]()
    expected = noisegrad(model, inputs, sigma=0, explainer="integrated_gradients")
    actual = noisegrad(model, inputs, sigma=0, explainer=attr.IntegratedGradients)
    assert_maps_close(actual["input_ids"], expected["input_ids"], tolerance=1e-3)


def test_captum_options_are_forwarded_and_validated():
    torch.manual_seed(0)
    model, _, _ = build_squeeze_excite_case()
    x = torch.randn(3, 3, 6, 6)
    expected = attr.IntegratedGradients(model, multiply_by_inputs=False).attribute(x, x / 2, 0, n_steps=4)
    explainer = Captum(attr.IntegratedGradients, multiply_by_inputs=False, baselines=x / 2, n_steps=4)
    actual = noisegrad(model, x, 0, explainer=explainer, sigma=0, input_sigma=1e-7, input_draws=4)
    torch.testing.assert_close(actual, expected.float().detach())

    activations = F.interpolate(model.features(x).sum(1, keepdim=True), 6, mode="bilinear").expand(x.shape)
    torch.testing.assert_close(
        noisegrad(model, x, sigma=0, explainer=attr.LayerActivation), activations.detach()
    )

    for explainer, message in (
        (attr.NoiseTunnel, "wraps another"),
        (Captum(attr.Saliency, colour=1), "colour"),
    ):
        with pytest.raises(SetupError, match=message):
            noisegrad(model, x, sigma=0, explainer=explainer)


def test_callable_explainer_receives_noisy_model():
    def compute_saliency(model, x, target):
        return torch.autograd.grad(model(x).gather(1, target[:, None]).sum(), x)[0].abs()

    model, x = MODEL_ZOO["mlp"]()
    assert_maps_close(
        noisegrad(model, x, sigma=0.3, explainer=compute_saliency), noisegrad(model, x, sigma=0.3)
    )
