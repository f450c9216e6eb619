"""`noisegrad` against a loop over weight draws and against closed forms."""

import pytest
import torch
from captum import attr
from torch import nn

from benchmarks.shared.timing import measure_peak_megabytes
from lightning_noisegrad import SetupError, noisegrad
from tests.helpers.assertions import assert_maps_close
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import FunctionModel
from tests.helpers.noisegrad_checks import FLOAT_INPUT_MODELS, assert_noisegrad_matches_reference


@pytest.mark.parametrize("name", FLOAT_INPUT_MODELS)
def test_zoo_model_matches_reference(name):
    assert_noisegrad_matches_reference(*MODEL_ZOO[name]())


def test_maps_converge_to_expectation_for_each_noise_combination():
    """For z = w x², the absolute gradient |2 w η (x + ξ)| is a product of folded normal variables."""
    model = FunctionModel(lambda model, x: model.w * x**2, w=nn.Parameter(torch.ones(1)))
    x = torch.zeros(50, 1)
    half_normal_mean = (2 / torch.pi) ** 0.5
    mean_abs_eta = half_normal_mean * torch.tensor(-0.5).exp() + torch.tensor(0.5**0.5).erf()
    cases = [
        (1, 0, 0, 2),  # saliency
        (0, 0, 0.5, half_normal_mean),  # SmoothGrad
        (1, 1, 0, 2 * mean_abs_eta),  # NoiseGrad
        (0, 1, 0.5, half_normal_mean * mean_abs_eta),  # FusionGrad
    ]
    for offset, sigma, input_sigma, expected in cases:
        input_draws = 3 if sigma else 400
        maps = noisegrad(
            model, x + offset, 1, sigma=sigma, draws=1000, input_sigma=input_sigma, input_draws=input_draws
        )
        assert float(maps.mean()) == pytest.approx(float(expected), rel=0.05)


def test_smoothgrad_accepts_draws_or_input_draws():
    options = {"sigma": 0, "input_sigma": 0.5}
    maps = noisegrad(*MODEL_ZOO["mlp"](), **options, draws=50)
    assert torch.equal(maps, noisegrad(*MODEL_ZOO["mlp"](), **options, input_draws=50))


def test_maps_depend_on_seed_but_not_on_batch():
    model, x = MODEL_ZOO["resnet_in_place"]()
    maps = noisegrad(model, x, sigma=0.2)
    with torch.inference_mode():
        assert torch.equal(noisegrad(model, x.clone(), sigma=0.2), maps)
    assert_maps_close(noisegrad(model, x[2:3], sigma=0.2), maps[2:3])
    assert not torch.equal(noisegrad(model, x, sigma=0.2, seed=1), maps)


@pytest.mark.parametrize(
    ("output_count", "activation"), [(1, torch.sigmoid), (3, nn.Softmax(1)), (3, nn.LogSoftmax(1))]
)
def test_final_activation_does_not_change_maps(output_count, activation):
    torch.manual_seed(0)
    model = nn.Linear(4, output_count)
    x = 500 * torch.randn(6, 4)
    maps = noisegrad(model, x, sigma=0.1, forward=lambda model, x: activation(model(x)))
    assert_maps_close(maps, noisegrad(model, x, sigma=0.1))
    assert maps.min() > 0


@pytest.mark.parametrize("name", ["mlp", "vgg_with_view"])
def test_peak_memory_is_independent_of_draw_count(name):
    def measure_peak(draw_count):
        options = {"sigma": 0.1, "draws": draw_count, "input_sigma": 0.1, "input_draws": draw_count}
        return measure_peak_megabytes(lambda: noisegrad(model, x, **options))

    model, x = MODEL_ZOO[name]()
    x = x.repeat(8, *[1] * (x.ndim - 1))
    baseline_megabytes = measure_peak(10)
    assert measure_peak(50) <= 1.05 * baseline_megabytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": -1}, "`sigma` must be"),
        ({"draws": 0}, "positive integer"),
        ({"target": 3}, "class index below 3"),
        ({"explainer": "lime"}, "Unknown explainer"),
        ({"explainer": attr.Saliency(len)}, "not an instance"),
        ({"forward": lambda model, x: model(torch.tensor(x.tolist()))}, "no gradient"),
    ],
)
def test_invalid_option_errors_state_the_cause(options, message):
    with pytest.raises(SetupError, match=message):
        noisegrad(*MODEL_ZOO["mlp"](), **{"sigma": 0.1} | options)
