"""When the Fisher pass stays batched, when it falls back, and what it reports."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, NoiseGradWarning, log_fisher_form
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.fisher.fisher_pass import FisherPass, compute_fisher_chunk_size
from lightning_noisegrad.model.precision import Precision
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.tasks.task_runner import TaskRunner
from tests.helpers.assertions import ALLOW_UNBATCHED_FISHER, assert_scores_close
from tests.helpers.model_zoo import MODEL_ZOO, UNBATCHED_ZOO_MODELS
from tests.helpers.models import ClassifierModule, FunctionModel, build_packed_node_model, build_small_cnn
from tests.helpers.reference_math import compute_reference_fisher_form
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader
from tests.helpers.training import run_fit


def test_mixed_precision_doubles_the_chunk_of_a_convolutional_network():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 256, 7), nn.ReLU())
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 2)])  # more weights than activations
    inputs = Inputs.from_value(torch.randn(1, 3, 12, 12))

    def compute_chunk_size(is_mixed):
        source = WeightSource(model, precision=Precision(is_mixed, False), memory_budget_bytes=2**23)
        with TaskRunner.open(source, inputs) as runner:
            return compute_fisher_chunk_size(runner, inputs)

    assert compute_chunk_size(True) == pytest.approx(2 * compute_chunk_size(False), rel=0.03)


def test_batch_layout_is_checked_in_every_chunk(monkeypatch):
    monkeypatch.setattr(TaskRunner, "compute_chunk_size", lambda *_: 4)
    model = build_packed_node_model()
    node_counts = torch.tensor([5, 5, 5, 5, 3, 4, 6, 7])  # equal in the first chunk only
    inputs = torch.randn(8, 9, 3), torch.arange(9) < node_counts[:, None]
    with pytest.warns(NoiseGradWarning, match="one input at a time"):
        scores = log_fisher_form(model, inputs)
    assert_scores_close(scores, compute_reference_fisher_form(model, inputs))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("einsum", "matrix' in `einsum`.*one input at a time"),
        ("no_second_derivative", "Cube.*9 unbatched"),
    ],
)
def test_fallback_warns_once_with_cause_and_cost(name, message):
    net, x = MODEL_ZOO[name]()
    loader = DataLoader([(sample, 0) for sample in x], 5)
    with pytest.warns(NoiseGradWarning, match=message) as recorded_warnings:
        run_fit(FisherAUCMonitor(2 * x), module=ClassifierModule(lambda: net), train=loader, val=loader)
    assert sum(warning.category is NoiseGradWarning for warning in recorded_warnings) == 1


@ALLOW_UNBATCHED_FISHER
@pytest.mark.parametrize("name", MODEL_ZOO)
def test_mixed_precision_stays_batched_and_accurate(name):
    model, inputs = MODEL_ZOO[name]()
    with TaskRunner.open(
        WeightSource(model, precision=Precision(True, True)), Inputs.from_value(inputs)
    ) as runner:
        fisher_pass = FisherPass(runner)
        scores = fisher_pass(Inputs.from_value(inputs))["fisher"]
    assert (scores - log_fisher_form(model, inputs)).abs().median() < 0.25
    if name not in UNBATCHED_ZOO_MODELS:
        is_recurrent = "lstm" in name or "gru" in name
        strategy_cache = fisher_pass.strategy_cache
        assert strategy_cache.needs_full_precision == is_recurrent, strategy_cache.failure_reason


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_standard_cnn_logs_no_fallback(precision, caplog):
    module = ClassifierModule(build_small_cnn)
    loader = build_loader(shape=IMAGE_SHAPE)
    with caplog.at_level("INFO", "lightning_noisegrad"):
        run_fit(NoiseGradMonitor(), module=module, train=loader, val=loader, precision=precision)
    assert not [record.message for record in caplog.records if record.name == "lightning_noisegrad"]


def test_last_strategy_error_includes_first_strategy_error():
    class FailingBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            # Only errors that mention a derivative, or similar autograd terms, cause a fallback.
            strategy = "first" if torch.is_grad_enabled() else "last"
            raise RuntimeError(f"no derivative in {strategy} strategy")

    model = FunctionModel(lambda model, x: FailingBackward.apply(model.head(x)), head=nn.Linear(4, 3))
    with pytest.raises(RuntimeError, match=r"in last strategy\n.*no derivative in first strategy"):
        log_fisher_form(model, torch.randn(3, 4))
