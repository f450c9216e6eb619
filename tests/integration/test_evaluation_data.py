"""Logged values stay correct when the validation data is imbalanced, changes, or has NaNs or odd formats."""

import math
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.utilities import CombinedLoader
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.shared.timing import measure_peak_megabytes
from lightning_noisegrad import (
    FisherAUCMonitor,
    NoiseGradMonitor,
    NoiseGradWarning,
    SetupError,
    SigmaCalibrator,
    calibrate_sigma,
)
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.item_loaders import fit_on_items
from tests.helpers.iterable_datasets import StreamDataset
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import build_trainer, compute_expected_auc, get_logged_metric, run_fit


def get_history_epochs(monitor):
    return [record["epoch"] for record in monitor.history]


@pytest.mark.parametrize(
    ("compute_logits", "options"),
    [
        (lambda module, x: module(x), {}),
        (lambda module, x: module.forward(x), {}),
        (lambda module, x: module.net(x), {}),
        (lambda module, x: module(x + 1), {"forward": lambda module, x: module(x)}),
    ],
    ids=["module", "forward", "inner network", "forward differs from step"],
)
def test_rare_class_counts_in_accuracy_and_calibration(compute_logits, options):
    x, y = make_blobs(30_000, 1)
    is_kept = (y == 0) | ((y == 1) & (torch.arange(len(y)) < 60))
    x = x[is_kept]
    y = y[is_kept]
    module = build_custom_module(
        lambda module, batch: F.cross_entropy(compute_logits(module, batch[0]), batch[1])
    )
    monitor = NoiseGradMonitor(make_ood_inputs(), **options)
    trainer = run_fit(monitor, module=module, val=DataLoader(TensorDataset(x, y), 2000))
    expected_accuracy = balanced_accuracy_score(y, module.eval()(x).argmax(1))
    expected_sigma = calibrate_sigma(module, [(x, y)]).sigma
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected_accuracy)
    assert get_logged_metric(trainer, "noisegrad/sigma") == pytest.approx(expected_sigma, rel=0.35)
    assert Path(monitor.best_model_path).is_file()


def test_memory_is_linear_in_class_count():
    def train_module():
        run_fit(NoiseGradMonitor(make_ood_inputs()), module=module, train=loader, val=loader, max_epochs=1)

    loader = DataLoader(TensorDataset(make_ood_inputs(100), torch.arange(100)), 50)
    module = ClassifierModule(lambda: nn.Linear(6, 5000))
    assert measure_peak_megabytes(train_module) < 90


class ReloadingModule(ClassifierModule):
    """Validates on `build_later_loader()` from epoch 2 on."""

    def __init__(self, build_later_loader):
        super().__init__(build_small_cnn)
        self.build_later_loader = build_later_loader

    def val_dataloader(self):
        return self.build_later_loader() if self.current_epoch >= 2 else build_loader(shape=IMAGE_SHAPE)

    def train_dataloader(self):
        return build_loader(192, 2, IMAGE_SHAPE)

    def unusual_dataloader(self):
        return DataLoader(make_ood_inputs(shape=self.val_dataloader().dataset[0][0].shape))


@pytest.mark.parametrize(
    ("build_later_loader", "expected_epochs"),
    [
        (lambda: build_loader(shape=(3, 12, 12)), [2, 3]),
        (lambda: build_loader(seed=7, shape=IMAGE_SHAPE), [2, 3]),
        (lambda: build_loader(shape=IMAGE_SHAPE), [0, 1, 2, 3]),
    ],
    ids=["larger images", "different split", "unchanged"],
)
def test_history_restarts_only_if_reloaded_data_differs(build_later_loader, expected_epochs):
    module = ReloadingModule(build_later_loader)
    monitor = FisherAUCMonitor()
    trainer = build_trainer(monitor, max_epochs=4, reload_dataloaders_every_n_epochs=1)
    trainer.fit(module)
    assert get_history_epochs(monitor) == expected_epochs
    in_dist_inputs = build_later_loader().dataset.tensors[0]
    expected_auc = compute_expected_auc(module, in_dist_inputs, module.unusual_dataloader().dataset)
    assert get_logged_metric(trainer) == pytest.approx(expected_auc)


def test_data_modified_in_place_is_resampled():
    class InPlaceOffset(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            val.dataset.tensors[0].add_(0.01 * (trainer.current_epoch >= 2))

    val = build_loader()
    module = ClassifierModule()
    monitor = FisherAUCMonitor(make_ood_inputs())
    with pytest.warns(NoiseGradWarning, match="has changed"):
        trainer = run_fit(monitor, InPlaceOffset(), module=module, val=val, max_epochs=4)
    assert get_history_epochs(monitor) == [3]
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module, val.dataset.tensors[0]))


class JitteredDataset(TensorDataset):
    """Adds a little new noise to an input at every access."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 1e-5 * torch.randn(6), y


def test_resume_keeps_sample_under_random_transforms_and_detects_new_ood_data():
    def run_monitor(ood_inputs, **options):
        val = DataLoader(JitteredDataset(*make_blobs(3000, 1)), 500)
        module = ClassifierModule(lambda: nn.Linear(6, 3))
        monitor = FisherAUCMonitor(ood_inputs)
        return monitor, run_fit(monitor, module=module, train=build_loader(192, 2), val=val, **options)

    _, first_trainer = run_monitor(make_ood_inputs())
    first_trainer.save_checkpoint("middle.ckpt")
    resumed_monitor, resumed_trainer = run_monitor(make_ood_inputs(), max_epochs=4, ckpt_path="middle.ckpt")
    assert get_history_epochs(resumed_monitor) == [0, 1, 2, 3]

    _, uninterrupted_trainer = run_monitor(make_ood_inputs(), max_epochs=4)
    assert get_logged_metric(resumed_trainer) == pytest.approx(
        get_logged_metric(uninterrupted_trainer), abs=1e-3
    )

    new_data_monitor, _ = run_monitor(make_ood_inputs(80)[40:], max_epochs=4, ckpt_path="middle.ckpt")
    assert get_history_epochs(new_data_monitor) == [2, 3]


def test_jitter_on_standardized_inputs_does_not_restart_history():
    x, y = make_blobs(200, 1)
    val = DataLoader(JitteredDataset((x - x.mean(1, True)) / x.std(1, keepdim=True), y), 50)
    monitor = FisherAUCMonitor(make_ood_inputs())
    run_fit(monitor, val=val, max_epochs=4)
    assert len(monitor.history) == 4


def test_truncated_shuffled_loader_does_not_restart_history():
    monitor = FisherAUCMonitor(make_ood_inputs())
    run_fit(monitor, val=build_loader(600, shuffle=True), limit_val_batches=2, max_epochs=6)
    assert len(monitor.history) == 6


def test_unlabelled_tuple_samples_are_scored():
    module = build_custom_module(lambda module, batch: module(batch[0]).log_softmax(1)[:, 0].mean())
    loader = DataLoader(TensorDataset(make_blobs(120, 1)[0]), 32)
    trainer = run_fit(FisherAUCMonitor(make_ood_inputs()), module=module, train=loader, val=loader)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


def test_input_with_zero_columns_is_supported():
    module = build_custom_module(
        lambda module, batch: F.cross_entropy(module(batch[0], batch[1]), batch[2]),
        lambda module, *inputs: module.net(torch.cat(inputs, 1)),
    )
    monitor = NoiseGradMonitor([(x, torch.empty(0)) for x in make_ood_inputs()])
    trainer = fit_on_items(lambda x, y: (x, torch.empty(0), y), module, monitor)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module.net))


def test_tensor_subclass_is_converted_to_plain_tensor():
    class MetadataTensor(torch.Tensor):
        """Fails in `torch.cat`, as MONAI's `MetaTensor` does when it cannot merge its metadata."""

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func is not torch.cat
            return super().__torch_function__(func, types, args, kwargs)

    module = ClassifierModule()
    monitor = NoiseGradMonitor(make_ood_inputs().as_subclass(MetadataTensor))
    trainer = fit_on_items(lambda x, y: (x.as_subclass(MetadataTensor), y), module, monitor)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


@pytest.mark.parametrize("nan_source", ["input", "model"])
def test_nan_sample_is_excluded_without_affecting_others(nan_source):
    def forward(module, x):
        return module.net(x * x.norm(dim=1, keepdim=True) / x.norm(dim=1, keepdim=True))  # NaN for a zero row

    x, y = make_blobs(120, 1)
    x[5] = math.nan if nan_source == "input" else 0
    module = build_custom_module(ClassifierModule.compute_loss, forward)
    monitor = NoiseGradMonitor({"custom": make_ood_inputs(), "corrupted": "gaussian_noise"})
    trainer = run_fit(monitor, module=module, val=DataLoader(TensorDataset(x, y), 32), logger=True)
    expected = compute_expected_auc(module, x[torch.arange(120) != 5])
    assert get_logged_metric(trainer, "fisher/auc_custom") == pytest.approx(expected)
    assert {"noisegrad/sigma", "seconds/heatmaps"} <= trainer.callback_metrics.keys()


def test_single_pass_ood_stream_is_supported():
    module = ClassifierModule()
    trainer = run_fit(NoiseGradMonitor(StreamDataset(iter(make_ood_inputs()))), module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


def test_validation_step_with_dataloader_iter_is_supported():
    class IteratorStepModule(ClassifierModule):
        def validation_step(self, dataloader_iter):
            self.compute_loss(next(dataloader_iter)[0])

    module = IteratorStepModule()
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    assert get_logged_metric(trainer, "saturation/accuracy") > 0.8


def test_module_calls_from_other_callbacks_are_not_traced():
    class EmbeddingCallback(pl.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            module.net[0](batch[0][:4])

    module = ClassifierModule()
    trainer = run_fit(EmbeddingCallback(), FisherAUCMonitor(make_ood_inputs()), module=module)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size"])
def test_val_loader_selects_from_combined_loader(mode):
    class CombinedBatchModule(ClassifierModule):
        def validation_step(self, batch, batch_idx):
            for sub_batch in filter(None, batch.values()):
                self.compute_loss(sub_batch)

    val = CombinedLoader({"long": build_loader(300, 4), "short": build_loader()}, mode)
    module = CombinedBatchModule()
    trainer = run_fit(NoiseGradMonitor(make_ood_inputs(), val_loader=1), module=module, val=val)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(module))
    x, y = make_blobs(120, 1)
    expected_accuracy = balanced_accuracy_score(y, module.eval()(x).argmax(1))
    assert get_logged_metric(trainer, "saturation/accuracy") == pytest.approx(expected_accuracy)


def test_normalization_mismatch_warns():
    x = torch.rand(60, *IMAGE_SHAPE)
    loader = DataLoader(TensorDataset(x, torch.arange(60) % 3), 30)
    with pytest.warns(NoiseGradWarning, match="mismatch of scale"):
        run_fit(
            FisherAUCMonitor((x - 0.45) / 0.22),
            module=ClassifierModule(build_small_cnn),
            train=loader,
            val=loader,
        )


class FailingDataset(TensorDataset):
    """Raises for sample 17."""

    def __getitem__(self, index):
        return super().__getitem__(index if index != 17 else "invalid")


def build_stochastic_module():
    return build_custom_module(
        ClassifierModule.compute_loss, lambda module, x: module.net(x + 0.1 * torch.randn_like(x))
    )


def build_stacked_ensemble_module():
    return build_custom_module(
        lambda module, batch: module(batch[0]).mean(), lambda module, x: module.net(x).repeat(3, 1)
    )


def build_batch_statistics_module():
    return ClassifierModule(
        lambda: nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), nn.Linear(6, 3))
    )


@pytest.mark.parametrize(
    ("build_module", "ood_data", "message"),
    [
        (build_stochastic_module, make_ood_inputs(), "is random"),
        (build_stacked_ensemble_module, make_ood_inputs(), "ensemble"),
        (build_batch_statistics_module, make_ood_inputs(), "rest of the batch"),
        (ClassifierModule, FailingDataset(make_ood_inputs()), "Sample 17 cannot"),
    ],
)
def test_setup_error_states_the_cause(build_module, ood_data, message):
    with pytest.raises(SetupError, match=message):
        run_fit(NoiseGradMonitor(ood_data), module=build_module())


def test_failed_calibration_prints_the_cause(capsys):
    def add_unused_layer(module):
        module.unused = nn.Linear(1, 1)

    module = build_custom_module(ClassifierModule.compute_loss, configure_model=add_unused_layer)
    with pytest.warns(NoiseGradWarning):
        run_fit(SigmaCalibrator(layers=["unused"]), module=module)
    assert "No sigma was calibrated. No noise level was found" in capsys.readouterr().out
