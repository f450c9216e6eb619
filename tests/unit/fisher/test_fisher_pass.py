"""`log_fisher_form` against the float64 reference and closed forms."""

import copy
import gc
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_noisegrad import NoiseGradWarning, SetupError, UndefinedError, detection_auc, log_fisher_form
from lightning_noisegrad.fisher.recorder import LayerRecord
from tests.helpers.assertions import ALLOW_UNBATCHED_FISHER, assert_scores_close
from tests.helpers.model_zoo import MODEL_ZOO, UNBATCHED_ZOO_MODELS, ZOO_BATCH_SIZE
from tests.helpers.models import FunctionModel, script_if_supported
from tests.helpers.reference_math import compute_reference_fisher_form, split_samples


def expect_fallback_warning(name):
    """Return a context that requires the fallback warning if the zoo model `name` cannot be batched."""
    if name in UNBATCHED_ZOO_MODELS:
        return pytest.warns(NoiseGradWarning, match="exact but slow")
    return nullcontext()


def build_memory_limited_forward(max_batch_size):
    """Return a `forward=` that raises `OutOfMemoryError` above `max_batch_size`."""

    def forward(model, x):
        if len(x) > max_batch_size:
            raise torch.OutOfMemoryError
        return model(x)

    return forward


def record_batch_sizes(model):
    """Return a list that receives the batch size of each later forward pass of `model`."""
    batch_sizes = []
    model.register_forward_hook(
        lambda _, args, output: batch_sizes.append(len(getattr(output, "logits", output)))
    )
    return batch_sizes


@pytest.mark.parametrize("name", MODEL_ZOO)
def test_zoo_model_matches_reference(name):
    model, inputs = MODEL_ZOO[name]()
    batch_sizes = record_batch_sizes(model)
    with expect_fallback_warning(name):
        scores = log_fisher_form(model, inputs)
        last_batch_size = batch_sizes[-1]
        single_score = log_fisher_form(model, split_samples(inputs)[1])
    assert (last_batch_size >= ZOO_BATCH_SIZE) == (name not in UNBATCHED_ZOO_MODELS)
    expected = compute_reference_fisher_form(model, inputs)
    assert scores.dtype == torch.float64
    assert_scores_close(scores, expected)
    assert_scores_close(single_score, expected[1:2])


@st.composite
def generate_networks(draw):
    sizes = st.integers(1, 3)
    channels = draw(st.sampled_from([2, 4, 24]))
    layers = [nn.Conv2d(2, channels, 1)]
    for _ in range(draw(sizes)):
        kernel_size = draw(sizes), draw(sizes)
        dilation = draw(st.integers(1, 2))
        options = {"groups": draw(st.sampled_from([1, 2, channels])), "bias": draw(st.booleans())}
        layers.append(nn.Conv2d(channels, channels, kernel_size, draw(sizes), 2, dilation, **options))
        norms = [nn.Identity(), nn.BatchNorm2d(channels), nn.GroupNorm(1, channels), nn.PReLU()]
        layers += [draw(st.sampled_from(norms)), draw(st.sampled_from([nn.SiLU(True), nn.Tanh(), nn.GELU()]))]
    reused = nn.Linear(channels, channels)
    head = [reused, nn.Tanh()] * draw(st.integers(0, 2)) + [nn.Linear(channels, draw(st.integers(1, 4)))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(generate_networks(), st.integers(1, 6), st.integers(3, 9))
def test_random_network_matches_reference(model, batch_size, height):
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.uniform_(weight, -0.5, 0.5)
    x = torch.randn(batch_size, 2, height, 5)
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(model, x))


def test_binary_margins_up_to_1000_match_closed_form():
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    nn.init.zeros_(model.bias)
    margins = torch.tensor([20.0, 50, 100, 370, 500, 1000])
    z = margins.double()
    log_pq = F.logsigmoid(z) + F.logsigmoid(-z)
    assert_scores_close(log_fisher_form(model, margins[:, None]), 3 * log_pq + 2 * (z * (z**2 + 1)).log())


def test_large_multiclass_margins_give_distinct_scores():
    model = nn.Linear(3, 3)
    nn.init.eye_(model.weight)
    nn.init.zeros_(model.bias)
    scores = log_fisher_form(model, torch.linspace(20, 1000, 50)[:, None] * torch.tensor([1.0, 0, -0.1]))
    assert scores.isfinite().all()
    assert (scores.diff() < 0).all()


def test_uniform_prediction_scores_minus_infinity():
    scores = log_fisher_form(nn.Linear(2, 3, bias=False), torch.tensor([[0.0, 0], [1, 2]]))
    assert scores[0] == -math.inf
    assert detection_auc(scores[:1], scores[1:]) == 1


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("activation", ["sigmoid", "softmax", "log_softmax"])
def test_final_activation_does_not_change_scores(activation, batch_size):
    def forward(model, x):
        if activation == "sigmoid":
            return model(x).sigmoid().squeeze()
        return getattr(model(x), activation)(1)

    torch.manual_seed(0)
    model = nn.Linear(4, 1 if activation == "sigmoid" else 3)
    x = 500 * torch.randn(batch_size, 4)
    assert_scores_close(log_fisher_form(model, x, forward=forward), log_fisher_form(model, x))


def test_averaged_softmax_outputs_are_read_as_probabilities():
    def forward(model, x):
        return (model.first(x).softmax(1) + model.second(x).softmax(1)) / 2

    torch.manual_seed(0)
    model = FunctionModel(forward, first=nn.Linear(4, 3), second=nn.Linear(4, 3))
    x = torch.randn(6, 4)
    scores = log_fisher_form(model, x)
    assert_scores_close(scores, log_fisher_form(model, x, forward=lambda model, x: model(x).log()))


@pytest.mark.parametrize("name", ["transformer_with_padding", "hugging_face_distilbert"])
def test_padding_does_not_change_scores(name):
    model, inputs = MODEL_ZOO[name]()
    padded_inputs = {key: F.pad(value, (0, 4)) for key, value in inputs.items()}
    assert_scores_close(log_fisher_form(model, padded_inputs), log_fisher_form(model, inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_scores_ignore_caller_mode_and_model_is_unchanged(mode):
    model, x = MODEL_ZOO["resnet_in_place"]()
    model[1].eval()
    expected = log_fisher_form(model, x)
    original_state = copy.deepcopy(model.state_dict())
    rng_state = torch.get_rng_state()
    with mode():
        assert torch.equal(log_fisher_form(model, x.clone()), expected)
    torch.testing.assert_close(model.state_dict(), original_state, atol=0, rtol=0)
    assert [module.training for module in model[:3]] == [True, False, True]
    assert all(type(weight) is nn.Parameter and weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), rng_state)


@ALLOW_UNBATCHED_FISHER
def test_inference_mode_scripted_and_compiled_models_match_eager_model():
    model, x = MODEL_ZOO["mlp"]()
    with torch.inference_mode():
        inference_model = copy.deepcopy(model)
    for variant in (inference_model, script_if_supported(model), torch.compile(model, backend="aot_eager")):
        assert_scores_close(log_fisher_form(variant, x), log_fisher_form(model, x))


@ALLOW_UNBATCHED_FISHER
def test_frozen_layer_with_overwritten_input_matches_reference():
    def forward(model, x):
        x += model.frozen(x)
        return model.head(x)

    torch.manual_seed(0)
    model = FunctionModel(forward, frozen=nn.Linear(4, 4).requires_grad_(False), head=nn.Linear(4, 3))
    x = torch.randn(3, 4)
    scores = log_fisher_form(model, x)
    model.function = lambda model, x: model.head(x + model.frozen(x))
    assert_scores_close(scores, compute_reference_fisher_form(model, x))


@ALLOW_UNBATCHED_FISHER
def test_batch_statistics_do_not_leak_between_samples():
    model, x = MODEL_ZOO["resnet_in_place"]()
    model[1] = nn.BatchNorm2d(6, affine=False, track_running_stats=False)
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(model, x))


def test_layers_option_selects_parameters():
    model, x = MODEL_ZOO["resnet_in_place"]()
    parameter_names = {"3.conv.weight", "3.norm.weight", "3.norm.bias", "7.bias"}
    scores = log_fisher_form(model, x, layers=["3", "7.b*"])
    assert_scores_close(scores, compute_reference_fisher_form(model, x, parameter_names))
    with pytest.raises(SetupError, match="matches none"):
        log_fisher_form(model, x, layers=["trunk"])


@pytest.mark.parametrize("name", ["one_logit", "time_first_as_long_as_the_batch"])
def test_out_of_memory_error_reduces_chunk_size(name):
    model, x = MODEL_ZOO[name]()
    x = torch.randn(40, *x.shape[1:])
    scores = log_fisher_form(model, x, forward=build_memory_limited_forward(6))
    assert_scores_close(scores, compute_reference_fisher_form(model, x))


def test_scores_are_independent_of_input_container():
    model, x = MODEL_ZOO["mlp"]()
    for inputs in (x.numpy(), x.double(), (x,), {"input": x}):
        assert torch.equal(log_fisher_form(model, inputs), log_fisher_form(model, x))
    assert log_fisher_form(model, x[:0]).shape == (0,)


def test_invalid_input_errors_state_the_cause():
    model, x = MODEL_ZOO["mlp"]()
    with pytest.raises(UndefinedError, match="1 of 6 fisher scores are NaN"):
        log_fisher_form(model, torch.cat([x, x[:1] * math.nan]))
    with pytest.raises(SetupError, match="task='segmentation'"):
        log_fisher_form(nn.Conv2d(1, 3, 1), torch.randn(2, 1, 4, 4), task="multiclass")
    with pytest.raises(SetupError, match="first dimension"):
        log_fisher_form(model, (x, x[:2]))


def test_segmentation_score_is_independent_of_resolution():
    """Rounding errors grow with the pixel count, and must not be mistaken for a missing derivative."""
    net = nn.Conv2d(3, 3, 1)
    net.weight.data = 5 * torch.eye(3)[..., None, None]
    net.bias.data = torch.zeros(3)
    x = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    upsampled_scores = log_fisher_form(net, F.interpolate(x, 512), task="segmentation")
    torch.testing.assert_close(
        upsampled_scores, log_fisher_form(net, x, task="segmentation"), atol=0.02, rtol=0
    )


def test_autograd_graph_is_freed_without_garbage_collector():
    model, x = MODEL_ZOO["resnet_in_place"]()
    gc.collect()
    gc.disable()
    try:
        log_fisher_form(model, x[:2])
        assert not [instance for instance in gc.get_objects() if type(instance) is LayerRecord]
    finally:
        gc.enable()
