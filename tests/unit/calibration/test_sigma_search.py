"""`calibrate_sigma` against a Monte Carlo estimate of the metric's drop."""

import copy
import math
from functools import cache
from statistics import fmean

import pytest
import torch
from sklearn.metrics import brier_score_loss, f1_score
from torch import nn
from torchmetrics import MeanSquaredError, Recall, Specificity
from torchmetrics.classification import MulticlassF1Score

from lightning_noisegrad import SetupError, UndefinedError, calibrate_sigma
from lightning_noisegrad.calibration.sigma_search import _search_noise_factor
from tests.helpers.models import FunctionModel
from tests.helpers.synthetic_data import make_blobs
from tests.helpers.training import train_small_mlp

X, Y = make_blobs(2000, 1)


@pytest.fixture(scope="module")
def model():
    return train_small_mlp(max_epochs=4).eval()


@cache
def calibrate_with_seed(model, seed, drop):
    """Return the calibration on all of `X`, which several tests need, computed once per process."""
    return calibrate_sigma(model, [(X, Y)], drop=drop, seed=seed)


def compute_balanced_accuracy(logits):
    is_correct = logits.argmax(1) == Y
    return float((Y.bincount(is_correct.double()) / Y.bincount()).mean())


@torch.no_grad()
def estimate_drop(model, sigma, input_sigma=0.0, metric=compute_balanced_accuracy, chance=1 / 3, prefix=""):
    """Return the relative drop of `metric` above `chance`, with noise on the weights named `prefix*`."""
    torch.manual_seed(0)
    values = []
    noisy_model = copy.deepcopy(model)
    for _ in range(300):
        for name, weight in noisy_model.named_parameters():
            factor = 1 + sigma * name.startswith(prefix) * torch.randn_like(weight)
            weight.copy_(model.get_parameter(name) * factor)
        values.append(metric(noisy_model(X + input_sigma * torch.randn_like(X))))
    return 1 - (sum(values) / len(values) - chance) / (metric(model(X)) - chance)


@pytest.mark.parametrize("drop", [0.05, 0.2])
def test_sigma_reaches_target_drop_within_evaluation_budget(model, drop):
    cold_starts = [calibrate_with_seed(model, seed, drop) for seed in range(5)]
    warm_starts = [
        calibrate_sigma(model, [(X, Y)], drop=drop, start=start, seed=5 + index)
        for index, start in enumerate(cold_starts)
    ]
    for results, budget in ((cold_starts, 2400), (warm_starts, 1400)):
        assert estimate_drop(model, fmean(result.sigma for result in results)) == pytest.approx(
            drop, rel=0.15
        )
        assert fmean(result.drop for result in results) == pytest.approx(drop, rel=0.35)
        assert max(result.evaluations for result in results) - len(X) <= budget


def test_evaluation_count_is_accurate_and_search_recovers_from_bad_start(model):
    batch_sizes = []

    def forward(wrapper, x):
        batch_sizes.append(len(x))
        return wrapper.net(x) + 0 * x[0, 0].item()  # `item` rules out vmap

    expected = calibrate_sigma(FunctionModel(forward, net=model), [(X, Y)])
    assert 0 <= sum(batch_sizes) - expected.evaluations < 50
    for factor in (0.05, 10):
        start = type(expected)(sigma=factor * expected.sigma, drop=0.05)
        assert calibrate_sigma(model, [(X, Y)], start=start).sigma == pytest.approx(expected.sigma, rel=0.2)


def test_weight_and_input_noise_contribute_equally(model):
    result = calibrate_sigma(model, [(X, Y)], drop=0.1, input_noise=True)
    assert estimate_drop(model, result.sigma, result.input_sigma) == pytest.approx(0.1, rel=0.3)
    input_noise_drop = estimate_drop(model, 0, result.input_sigma)
    assert estimate_drop(model, result.sigma) == pytest.approx(input_noise_drop, rel=0.5)


def test_layers_option_restricts_noise(model):
    sigma = fmean(calibrate_sigma(model, [(X, Y)], layers=["4"], seed=seed).sigma for seed in range(5))
    assert estimate_drop(model, sigma, prefix="4.") == pytest.approx(0.05, abs=0.02)


def test_custom_metric_reaches_target_drop(model):
    result = calibrate_sigma(model, [(X, Y)], metric=MulticlassF1Score(3), chance=1 / 3)
    drop = estimate_drop(
        model, result.sigma, metric=lambda logits: f1_score(Y, logits.argmax(1), average="macro")
    )
    assert drop == pytest.approx(0.05, rel=0.3)


def test_lower_is_better_metric_reaches_target_drop(model):
    class BrierScore(MeanSquaredError):
        def update(self, probabilities, labels):
            super().update(probabilities, nn.functional.one_hot(labels, 3))

    def compute_brier_score(logits):
        return brier_score_loss(Y, logits.softmax(1)) / 3

    result = calibrate_sigma(model, [(X, Y)], metric=BrierScore(), chance=2 / 9)
    drop = estimate_drop(model, result.sigma, metric=compute_brier_score, chance=2 / 9)
    assert drop == pytest.approx(0.05, rel=0.3)


def test_result_is_independent_of_batch_size_order_and_format(model):
    expected = calibrate_sigma(model, [(X, Y)])
    reversed_batches = list(zip(X.flip(0).split(77), Y.flip(0).split(77), strict=True))
    dict_batches = ({"id": y, "image": x, "label": y[:, None]} for x, y in reversed_batches)
    for batches in (reversed_batches, dict_batches, [(X, Y, "extra")]):
        assert calibrate_sigma(model, batches) == expected
    ignored_batch = X[:9] + 1, torch.full((9,), -100)
    assert calibrate_sigma(model, [(X, Y), ignored_batch]).sigma == pytest.approx(expected.sigma, rel=0.15)


def test_chance_accuracy_nan_and_missing_labels_raise(model):
    constant_model = nn.Linear(6, 2)
    nn.init.zeros_(constant_model.weight)
    with pytest.raises(UndefinedError, match="chance"):
        calibrate_sigma(constant_model, [(X, (torch.arange(2000) < 180).long())])
    with pytest.raises(UndefinedError, match="NaN"):
        calibrate_sigma(model, [(X * math.nan, Y)])
    with pytest.raises(SetupError, match="needs labels"):
        calibrate_sigma(model, [X])


@pytest.mark.parametrize("slope", [2, 4, 10])
@pytest.mark.parametrize("start", [0.02, 0.3, 2])
def test_search_converges_on_shallow_and_steep_curves(slope, start):
    generator = torch.Generator().manual_seed(0)

    def measure_drop(factor):
        true_drop = 1 / (1 + 19 * (0.3 / (start * factor)) ** slope)  # 0.05 at a noise level of 0.3
        noisy_drop = true_drop * float(1 + 0.1 * torch.randn((), generator=generator))
        return lambda relative_factor: noisy_drop * relative_factor**2

    assert start * _search_noise_factor(measure_drop, 0.05, 3.2, 0)[0] == pytest.approx(0.3, rel=0.15)


def test_search_raises_if_noise_has_no_effect():
    with pytest.raises(UndefinedError, match="No noise level"):
        _search_noise_factor(lambda factor: lambda relative_factor: 0.0, 0.05, 3.2, 0)


def test_reported_drop_is_measured_not_copied_from_target(model):
    results = [calibrate_with_seed(model, seed, 0.05) for seed in range(12)]
    drops = torch.tensor([result.drop for result in results])
    mean_sigma = sum(result.sigma for result in results) / 12
    assert drops.std() > 0.003
    assert drops.mean() == pytest.approx(estimate_drop(model, mean_sigma), abs=0.008)


def test_composed_binary_metric_matches_balanced_accuracy(model):
    binary_model = FunctionModel(lambda wrapper, x: wrapper.net(x)[:, :2], net=model)
    batches = [(X[Y < 2], Y[Y < 2])]
    metric = (Recall("binary") + Specificity("binary")) / 2
    actual = calibrate_sigma(binary_model, batches, metric=metric, chance=0.5)
    assert actual.sigma == pytest.approx(calibrate_sigma(binary_model, batches).sigma, rel=0.2)
