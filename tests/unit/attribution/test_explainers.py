"""The built-in explainers against Captum's."""

import pytest
from captum import attr

from lightning_noisegrad import noisegrad
from tests.helpers.assertions import assert_maps_close
from tests.helpers.model_zoo import MODEL_ZOO


@pytest.mark.parametrize(
    ("name", "captum_class"),
    [
        ("saliency", attr.Saliency),
        ("input_x_gradient", attr.InputXGradient),
        ("integrated_gradients", attr.IntegratedGradients),
    ],
)
def test_built_in_explainer_matches_captum(name, captum_class):
    model, x = MODEL_ZOO["depthwise_and_grouped"]()
    expected = captum_class(model.eval()).attribute(x.clone().requires_grad_(), target=1).detach().float()
    assert_maps_close(noisegrad(model, x, 1, sigma=0, explainer=name), expected)
    assert_maps_close(
        noisegrad(model, x, sigma=0.1, draws=4, explainer=captum_class),
        noisegrad(model, x, sigma=0.1, draws=4, explainer=name),
    )


def test_integration_steps_split_across_draws_are_unbiased():
    model, x = MODEL_ZOO["one_logit"]()
    options = {"sigma": 0.2, "draws": 64}
    expected = noisegrad(model, 3 * x, **options, explainer=attr.IntegratedGradients)
    actual = noisegrad(model, 3 * x, **options, explainer="integrated_gradients")
    assert_maps_close(actual, expected, tolerance=0.01)
