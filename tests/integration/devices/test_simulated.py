"""The kernel calls that reach an accelerator. Run with `pytest --simulate`."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_noisegrad import NoiseGradMonitor, UnusualInputDetector, audit, log_fisher_form, noisegrad
from lightning_noisegrad.demo import __main__ as demo
from lightning_noisegrad.engine import device_samples
from tests.helpers.detectors import assert_detector_was_saved
from tests.helpers.devices import build_deterministic_cnn, get_trainer_options
from tests.helpers.modality_problems import ALL_PROBLEMS
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.simulated_device import (
    DEVICE,
    install_hook,
    kernel_call_counts,
    simulate_mps,
    simulate_tf32,
)
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_ood_inputs
from tests.helpers.task_problems import PROBLEMS
from tests.helpers.training import compute_expected_auc, get_logged_metric, run_fit


def test_simulated_device_enforces_accelerator_restrictions():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device=DEVICE, generator=torch.Generator())
    with simulate_mps(), pytest.raises(TypeError, match="float64"):
        x.double()


def test_demo_runs_on_device(device, monkeypatch):
    digits = demo.load_digits()
    monkeypatch.setattr(demo, "load_digits", lambda: [values[::20] for values in digits])
    monitor = demo.run_demo(0, ".", early_stop=True, max_epochs=1, **get_trainer_options(device))
    assert monitor.report.rows[0]["fisher/auc"] > 0.5
    assert_detector_was_saved(monitor)


def test_noise_draws_run_as_one_batch(device):
    def count_convolutions(draw_count):
        kernel_call_counts.clear()
        noisegrad(model, make_ood_inputs(2, IMAGE_SHAPE), sigma=0.1, draws=draw_count)
        return sum(count for name, count in kernel_call_counts.items() if name.startswith("conv"))

    model = build_deterministic_cnn().to(device)
    assert count_convolutions(16) == count_convolutions(2)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory.",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Invalid buffer size: 19.00 GiB",
    ],
)
def test_each_allocation_error_reduces_chunk_size(message):
    def reject_large_batches(name, args):
        if name == "convolution" and len(args[0]) > 4:
            raise RuntimeError(message)

    model = build_deterministic_cnn()
    x = make_ood_inputs(8, IMAGE_SHAPE)
    expected = log_fisher_form(model, x)
    with install_hook(reject_large_batches):
        torch.testing.assert_close(log_fisher_form(model.to(DEVICE), x), expected, atol=1e-3, rtol=0)


def test_deterministic_trainer_scores_frozen_layer_with_nondeterministic_backward():
    def reject_nondeterministic_kernel(name, args):
        if name == "_adaptive_avg_pool2d_backward" and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} does not have a deterministic implementation")

    module = ClassifierModule(build_small_cnn)
    module.net[:2].requires_grad_(False)
    loader = build_loader(32, shape=IMAGE_SHAPE)
    ood_inputs = make_ood_inputs(8, IMAGE_SHAPE)
    monitor = NoiseGradMonitor(ood_inputs, calibration=False, heatmaps=False)
    options = {"deterministic": True, **get_trainer_options(DEVICE)}
    try:
        with install_hook(reject_nondeterministic_kernel):
            trainer = run_fit(monitor, module=module, train=loader, val=loader, **options)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    expected = compute_expected_auc(module, loader.dataset[:][0], ood_inputs)
    assert get_logged_metric(trainer) == pytest.approx(expected)


def test_device_rng_state_is_never_set(monkeypatch):
    """Setting the state, even to its current value, reseeds cuDNN's dropout."""
    assigned_states = []
    monkeypatch.setattr(torch.sim, "set_rng_state", lambda state, device=None: assigned_states.append(state))
    monitor = NoiseGradMonitor()
    run_fit(monitor, num_sanity_val_steps=0, **get_trainer_options(DEVICE))
    assert len(monitor.report.rows) == 2
    assert not assigned_states


def test_held_inputs_are_uploaded_once_if_they_fit_the_budget():
    def run_monitor(budget_bytes):
        def record_upload(name, args):
            if name == "copy_" and args[0].is_sim and not args[1].is_sim and args[1].shape[1:] == (6,):
                uploaded_row_counts[module.current_epoch] += len(args[1])

        module = ClassifierModule()
        uploaded_row_counts = Counter()
        monitor = NoiseGradMonitor(make_ood_inputs(), heatmaps=False, early_stopping=False)
        with (
            install_hook(record_upload),
            mock.patch.object(device_samples, "compute_resident_budget", return_value=budget_bytes),
        ):
            trainer = run_fit(monitor, module=module, max_epochs=3, **get_trainer_options(DEVICE))
        return uploaded_row_counts[1] - 192 - 120, get_logged_metric(trainer)  # without the loaders' rows

    resident_row_count, resident_auc = run_monitor(2**20)
    streamed_row_count, streamed_auc = run_monitor(0)
    assert resident_row_count == 1  # the input on which the replica is probed
    assert streamed_row_count > 120 + 40
    assert resident_auc == streamed_auc


def test_uploads_to_mps_are_blocking():
    """On MPS, a non-blocking copy can read its source after the source has been freed."""

    def reject_non_blocking_upload(name, args):
        is_upload = name == "copy_" and args[0].is_sim and not args[1].is_sim
        assert not (is_upload and len(args) > 2 and args[2]), "a non-blocking upload"

    problem = PROBLEMS["tags"]
    net = problem.fit_module().net.to(DEVICE)
    with simulate_mps(), install_hook(reject_non_blocking_upload):
        assert audit(net, problem.build_loader(64, 2)).rows[0]["noisegrad/sigma"] > 0


def build_wide_cnn():
    first_block = nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()
    second_block = nn.Conv2d(32, 128, 3, 2), nn.BatchNorm2d(128), nn.ReLU()
    return nn.Sequential(
        *first_block, *second_block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3)
    )


@pytest.mark.parametrize("name", ["photos", "texts", "table"])
def test_served_scores_are_stable_under_tf32(name):
    problem = ALL_PROBLEMS[name]
    model = ClassifierModule(build_wide_cnn if name == "photos" else problem.build).net
    x, _ = problem.make_data(400, 0)
    if name == "photos":
        x = x[..., ::4, ::4]
    serving_module = UnusualInputDetector.fit(model, [x[:300]]).for_serving()
    expected = serving_module(x[300:])[1]
    torch.set_float32_matmul_precision("high")
    try:
        with simulate_tf32():
            actual = serving_module.to(DEVICE)(x[300:].to(DEVICE))[1]
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(actual.cpu(), expected, atol=0.04, rtol=0)
