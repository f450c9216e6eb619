"""The callbacks under the Trainer's options, and together with Lightning's own callbacks."""

import gc
import pickle
import random

import lightning.pytorch as L
import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader, Dataset

from lightning_noisegrad import (
    AUCEarlyStopping,
    FisherAUCMonitor,
    NoiseGradHeatmaps,
    NoiseGradMonitor,
    NoiseGradWarning,
    SigmaCalibrator,
)
from lightning_noisegrad.reporting import console
from tests.helpers.models import ClassifierModule, ClassifierSteps, build_small_cnn
from tests.helpers.run_checks import assert_identical, assert_same_weights
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import (
    MetricsRecorder,
    build_trainer,
    compute_expected_auc,
    get_logged_metric,
    run_fit,
)


class AugmentedDataset(Dataset):
    """Adds noise from the global generators of PyTorch, Python and NumPy."""

    def __init__(self, count, seed):
        self.images, self.labels = make_blobs(count, seed, IMAGE_SHAPE)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.images[index] + 0.1 * noise, self.labels[index]


def run_seeded_fit(*callbacks, **options):
    """Return the Trainer, and a tuple of the final weights and the next draw of each global generator."""
    pl.seed_everything(0)
    module = ClassifierModule(lambda: nn.Sequential(nn.BatchNorm2d(3).eval(), build_small_cnn()))
    trainer = run_fit(
        *callbacks,
        module=module,
        train=DataLoader(AugmentedDataset(96, 2), 8, shuffle=True),
        val=DataLoader(AugmentedDataset(90, 1), 32, shuffle=True),
        accumulate_grad_batches=3,
        val_check_interval=4,
        logger=True,
        **options,
    )
    return trainer, (module.state_dict(), torch.rand(3), random.random(), np.random.rand())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_monitor_leaves_weights_and_rng_state_unchanged(precision):
    from captum.attr import GradientShap

    monitor = NoiseGradMonitor(
        {"own": DataLoader(AugmentedDataset(30, 3), 4, shuffle=True), "shift": "invert_channel"},
        scores=["fisher", "profile", "dropout_entropy", lambda module, x: torch.rand(len(x))],
        early_stopping=AUCEarlyStopping(patience=99),
        calibration=SigmaCalibrator(input_noise=True),
        heatmaps=NoiseGradHeatmaps(explainer=GradientShap, draws=2, quality=True),
    )
    trainer, actual_state = run_seeded_fit(monitor, precision=precision)
    _, expected_state = run_seeded_fit(precision=precision)
    assert_identical(actual_state, expected_state)
    assert {"noisegrad/input_sigma", "noisegrad/robustness"} <= trainer.callback_metrics.keys()
    assert monitor.best_model_path


def test_exception_under_weight_noise_leaves_training_unchanged():
    class WeightRecorder(pl.Callback):
        def on_validation_start(self, trainer, module):
            clean_weights.append(module.net[0].weight.detach().clone())

    def fail_under_weight_noise(model, x, target):
        if model.model.global_step:
            torch.rand(5)
            if not torch.equal(model.model.net[0].weight, clean_weights[-1]):
                raise MemoryError("simulated failure")
        return torch.zeros_like(x)

    clean_weights = []
    heatmaps = NoiseGradHeatmaps(sigma=0.5, explainer=fail_under_weight_noise)
    with pytest.warns(NoiseGradWarning, match="simulated failure"):
        _, actual_state = run_seeded_fit(WeightRecorder(), heatmaps)
    _, expected_state = run_seeded_fit()
    assert_identical(actual_state, expected_state)


def test_validate_logs_same_metrics_as_fit():
    module = ClassifierModule()
    fit_trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=module)
    validation_trainer = build_trainer(NoiseGradMonitor(make_ood_inputs()))
    (metrics,) = validation_trainer.validate(module, build_loader(), verbose=False)
    assert metrics["fisher/auc"] == pytest.approx(compute_expected_auc(module))
    for key in ("fisher/auc", "entropy/auc", "gain/auc", "detector/auc", "saturation/confidence"):
        assert metrics[key] == get_logged_metric(fit_trainer, key)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_auc_in_other_precisions_is_close_to_float32(precision):
    class CastingModule(ClassifierModule):
        def forward(self, x):
            return self.net(x.to(self.dtype))

    module = CastingModule()
    run_fit(module=module)
    expected_auc = compute_expected_auc(module)
    trainer = build_trainer(NoiseGradMonitor(make_ood_inputs()), precision=precision)
    (metrics,) = trainer.validate(module, build_loader(), verbose=False)
    assert metrics["fisher/auc"] == pytest.approx(expected_auc, abs=0.01)


@pytest.mark.parametrize(("sigma", "expected_dtype"), [(0.1, torch.bfloat16), (0.005, torch.float32)])
def test_noisy_passes_use_trainer_precision_unless_sigma_is_too_small(sigma, expected_dtype):
    def record_output_dtype(layer, inputs, output):
        dtypes.append(output.dtype)

    def explain(model, x, target):
        with model.model.net[0].register_forward_hook(record_output_dtype):
            model(x)
        return x

    dtypes = []
    run_fit(NoiseGradHeatmaps(sigma=sigma, draws=2, explainer=explain), precision="bf16-mixed", logger=True)
    assert set(dtypes[-3:-1]) == {expected_dtype}  # the last pass is the one without noise


def test_unpickled_monitor_works_in_lightning_namespace():
    class UnifiedPackageModule(ClassifierSteps, L.LightningModule):
        pass

    module = UnifiedPackageModule()
    monitor = pickle.loads(pickle.dumps(NoiseGradMonitor(make_ood_inputs())))
    trainer = run_fit(monitor, module=module, namespace=L, logger=True)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    assert "seconds/heatmaps" in trainer.callback_metrics


@pytest.mark.parametrize("compile_target", ["network", "module"])
def test_compiled_model_gives_same_auc(compile_target):
    uncompiled_module = run_fit().lightning_module
    module = ClassifierModule()
    if compile_target == "module":
        module = torch.compile(module, backend="eager")
    else:
        module.net = torch.compile(module.net, backend="eager")
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(uncompiled_module))


def test_manual_optimization_is_supported():
    class ManualOptimizationModule(ClassifierModule):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.compute_loss(batch))
            self.optimizers().step()

    module = ManualOptimizationModule()
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


@pytest.mark.parametrize(
    ("trainer_options", "evaluation_count", "validated_row_count"),
    [
        ({"val_check_interval": 2}, 6, 120),
        ({"check_val_every_n_epoch": 2, "max_epochs": 4}, 2, 120),
        ({"limit_val_batches": 2}, 2, 64),
        ({"fast_dev_run": True}, 1, 32),
        ({"overfit_batches": 2}, 2, 64),
        ({"num_sanity_val_steps": -1}, 2, 120),
    ],
)
def test_evaluations_follow_validation_schedule(trainer_options, evaluation_count, validated_row_count):
    module = ClassifierModule()
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = run_fit(monitor, module=module, train=build_loader(192), **trainer_options)
    assert len(monitor.monitor.history) == evaluation_count
    validated_inputs = torch.cat([x for x, _ in trainer.val_dataloaders])[:validated_row_count]
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module, validated_inputs))


def test_sigma_is_recalibrated_at_every_validation():
    metrics = MetricsRecorder()
    run_fit(SigmaCalibrator(), metrics, val_check_interval=2, max_epochs=3)
    assert len({row["noisegrad/sigma"] for row in metrics.recorded_metrics[3:]}) == 6


def test_nothing_is_logged_outside_validation():
    class TestableModule(ClassifierModule):
        test_step = ClassifierModule.validation_step

    module = TestableModule()
    trainer = build_trainer(NoiseGradMonitor(make_ood_inputs()), limit_val_batches=0)
    trainer.fit(module, build_loader(), build_loader())
    trainer.test(module, build_loader(), verbose=False)
    trainer.predict(module, DataLoader(make_ood_inputs(), 8))
    assert not trainer.callback_metrics


def test_builtin_callbacks_listed_first_receive_current_auc():
    early_stopping = EarlyStopping("fisher/auc", mode="max", patience=99)
    checkpoint = ModelCheckpoint(monitor="fisher/auc", save_top_k=-1)
    monitor = FisherAUCMonitor(make_ood_inputs())
    run_fit(early_stopping, checkpoint, monitor, max_epochs=3, enable_checkpointing=True)
    aucs = [record["sets"]["unusual"]["auc"]["fisher"] for record in monitor.history]
    assert [float(value) for value in checkpoint.best_k_models.values()] == pytest.approx(aucs)
    assert float(early_stopping.best_score) == pytest.approx(max(aucs))


def test_separate_callbacks_in_reverse_order_match_noisegrad_monitor():
    def compute_metrics(*callbacks):
        metrics = run_fit(*callbacks, logger=True).callback_metrics
        return {key: float(value) for key, value in metrics.items() if "seconds" not in key}

    expected = compute_metrics(NoiseGradMonitor(make_ood_inputs(), every_n_validations=1))
    actual = compute_metrics(
        AUCEarlyStopping(),
        NoiseGradHeatmaps(),
        SigmaCalibrator(),
        FisherAUCMonitor(make_ood_inputs(), every_n_validations=1),
    )
    assert actual == expected
    # Without a `SigmaCalibrator`, the heatmap callback calibrates by itself.
    expected_sigma = compute_metrics(SigmaCalibrator())["noisegrad/sigma"]
    assert compute_metrics(NoiseGradHeatmaps())["noisegrad/sigma"] == expected_sigma


def test_history_resets_when_data_or_trainer_changes():
    class TunableModule(ClassifierModule):
        lr = 0.03

    module = TunableModule()
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = build_trainer(monitor)
    Tuner(trainer).lr_find(module, build_loader(), build_loader(), num_training=5, update_attr=False)
    trainer.fit(module, build_loader(), build_loader())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, build_loader(), build_loader(seed=5))
    assert [record["epoch"] for record in monitor.monitor.history] == [2]
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module, make_blobs(120, 5)[0]))
    run_fit(monitor, max_epochs=1)
    assert len(monitor.monitor.history) == 1


@pytest.mark.parametrize("is_monitor_first", [False, True])
def test_weight_averaging_scores_and_saves_averaged_weights(is_monitor_first):
    module = ClassifierModule()
    monitor = NoiseGradMonitor(make_ood_inputs())
    averaging = pl.callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.8))
    callbacks = [monitor, averaging] if is_monitor_first else [averaging, monitor]
    trainer = run_fit(*callbacks, module=module, max_epochs=1)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    torch.testing.assert_close(torch.load(monitor.best_model_path)["state_dict"], module.state_dict())


def test_stochastic_weight_averaging_is_unaffected():
    def train_module(*callbacks):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, 2)
        return run_fit(averaging, *callbacks, max_epochs=4).lightning_module

    assert_same_weights(train_module(NoiseGradMonitor(make_ood_inputs())), train_module())


@pytest.mark.parametrize("progress_bar_class", [TQDMProgressBar, RichProgressBar])
def test_slow_evaluation_shows_progress(progress_bar_class, monkeypatch, capsys):
    def record_rich_tasks(module, x):
        progress = getattr(module.trainer.progress_bar_callback, "progress", None)
        if progress:
            rich_descriptions.extend(task.description for task in progress.tasks if task.visible)
        return x.sum(1)

    rich_descriptions = []
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0)
    monitor = FisherAUCMonitor(make_ood_inputs(), scores=["fisher", record_rich_tasks])
    run_fit(monitor, progress_bar_class(), enable_progress_bar=True)
    assert "scoring inputs" in (rich_descriptions or capsys.readouterr().out)


def test_memory_is_constant_over_200_validations():
    class MemoryRecorder(pl.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.current_epoch in (80, 199):
                gc.collect()
                resident_bytes.append(psutil.Process().memory_info().rss)

    resident_bytes = []
    monitor = NoiseGradMonitor(make_ood_inputs(), early_stopping=AUCEarlyStopping(patience=999))
    run_fit(monitor, MemoryRecorder(), train=build_loader(32), max_epochs=200, logger=True)
    assert resident_bytes[1] - resident_bytes[0] < 15 * 2**20
