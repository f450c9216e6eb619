"""Tests that need a real CUDA device. Those for any accelerator are in `test_accelerators.py`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.shared.networks import build_resnet
from lightning_noisegrad import NoiseGradMonitor, audit, log_fisher_form, noisegrad
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.fisher.fisher_pass import FisherPass
from lightning_noisegrad.model.precision import Precision
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.tasks.task_runner import TaskRunner
from tests.helpers.assertions import ALLOW_UNBATCHED_FISHER, assert_scores_close
from tests.helpers.detectors import assert_detector_was_saved
from tests.helpers.devices import build_zoo_case_on_device
from tests.helpers.modality_problems import LstmClassifier
from tests.helpers.models import ClassifierModule, script_if_supported
from tests.helpers.reference_math import compute_reference_fisher_form
from tests.helpers.synthetic_data import build_loader
from tests.helpers.task_problems import PROBLEMS
from tests.helpers.training import run_fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_tf32_is_disabled_for_scores_and_restored():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64 * 36, 256), nn.Tanh(), nn.Linear(256, 3)
    )
    model[-1].weight.data *= 200
    x = torch.randn(32, 64, 8, 8)
    torch.set_float32_matmul_precision("high")
    try:
        scores = log_fisher_form(copy.deepcopy(model).cuda(), x)
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_scores_close(scores, log_fisher_form(model.double(), x))


def test_cuda_out_of_memory_reduces_chunk_size():
    torch.manual_seed(0)
    model = build_resnet(width=32).cuda()
    x = torch.randn(256, 3, 32, 32).cuda()
    expected_scores = log_fisher_form(model, x)
    expected_maps = noisegrad(model, x[:64], sigma=0.1, draws=8)
    torch.cuda.empty_cache()
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    limit_bytes = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        assert (log_fisher_form(model, x) - expected_scores).abs().median() < 1e-4
        maps = noisegrad(model, x[:64], sigma=0.1, draws=8)
        assert (maps - expected_maps).norm() < 0.02 * expected_maps.norm()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count


@pytest.mark.parametrize("name", ["resnet_in_place", "hugging_face_vit", "depthwise_and_grouped"])
def test_bfloat16_fisher_chunk_does_not_synchronize_after_first_pass(name):
    model, model_inputs = build_zoo_case_on_device(name, "cuda")
    inputs = Inputs.from_value(model_inputs)
    precision = Precision.from_trainer_precision("bf16-mixed", torch.device("cuda"))
    with TaskRunner.open(WeightSource(model, precision=precision), inputs) as runner:
        fisher_pass = FisherPass(runner)
        scores = fisher_pass(inputs)["fisher"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            with runner.use_weights(fisher_pass._weights), torch.enable_grad():
                fisher_pass._score_chunk(inputs, force_check=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert fisher_pass.strategy_cache.is_batched
    assert not fisher_pass.strategy_cache.needs_full_precision
    assert (scores - log_fisher_form(model, model_inputs)).abs().median() < 0.25


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_task_in_bfloat16_matches_float32_audit(name):
    problem = PROBLEMS[name]
    monitor = NoiseGradMonitor(problem.make_ood_inputs())
    module = problem.fit_module(
        monitor, precision="bf16-mixed", accelerator="gpu", devices=1, logger=CSVLogger(".")
    )
    (expected,) = audit(module, problem.build_loader(120, 2), problem.make_ood_inputs()).rows
    row = monitor.report.rows[-1]
    assert row["novelty/auc"] == pytest.approx(expected["novelty/auc"], rel=0.03)
    assert row["noisegrad/sigma"] == pytest.approx(expected["noisegrad/sigma"], rel=0.4)


@ALLOW_UNBATCHED_FISHER
def test_scripted_lstm_is_scored_without_cudnn():
    model = LstmClassifier().eval()
    x = torch.randn(3, 5, 8)
    expected = compute_reference_fisher_form(model, x)
    model.rnn = script_if_supported(model.rnn)
    assert_scores_close(log_fisher_form(model.cuda(), x), expected)


def test_model_that_requires_flash_attention_is_scored():
    class FlashAttentionModel(nn.Linear):
        def forward(self, x):
            heads = super().forward(x)[:, None]
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # accepts only half precision
                return F.scaled_dot_product_attention(heads, heads, heads).mean((1, 2))[:, :3]

    module = ClassifierModule(lambda: FlashAttentionModel(8, 16))
    loader = build_loader(shape=(5, 8))
    monitor = NoiseGradMonitor()
    run_fit(
        monitor, module=module, train=loader, val=loader, accelerator="gpu", devices=1, precision="bf16-mixed"
    )
    assert monitor.report.rows[-1]["saturation/accuracy"] > 0.9
    assert_detector_was_saved(monitor)
