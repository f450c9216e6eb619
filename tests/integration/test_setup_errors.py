"""An invalid configuration raises before the first epoch ends, and degenerate data or weights do not."""

import csv
import math
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import (
    AUCEarlyStopping,
    FisherAUCMonitor,
    NoiseGradHeatmaps,
    NoiseGradMonitor,
    NoiseGradWarning,
    SetupError,
    SigmaCalibrator,
)
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.run_checks import count_noisegrad_warnings
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import (
    MetricsRecorder,
    build_trainer,
    compute_expected_auc,
    get_logged_metric,
    run_fit,
)


def build_unlabelled_options():
    """Return the arguments of `run_fit` for a module whose batches have no labels."""
    module = build_custom_module(
        lambda m, x: F.kl_div(m(x).log_softmax(1), x[:, :3].softmax(1), reduction="batchmean")
    )
    inputs = make_ood_inputs()
    return {"module": module, "train": DataLoader(inputs, 8), "val": DataLoader(inputs, 8)}


def build_unused_label_options(labels, build_cnn=None):
    """Return the arguments of `run_fit` for a module whose loss ignores `labels`."""
    inputs = make_ood_inputs(shape=IMAGE_SHAPE if build_cnn else (6,))
    loader = DataLoader(TensorDataset(inputs, labels), 8)
    module = build_custom_module(lambda m, batch: m(batch[0]).mean(), build=build_cnn)
    return {"module": module, "train": loader, "val": loader}


def make_inputs_with_nan_row():
    return make_ood_inputs().index_fill(0, torch.tensor(33), math.nan)


@pytest.mark.parametrize("sanity_step_count", [0, 2])
@pytest.mark.parametrize(
    ("build_callback", "build_fit_options", "expected_message"),
    [
        (lambda: NoiseGradMonitor(make_ood_inputs(0)), dict, "is empty"),
        (lambda: NoiseGradMonitor(make_ood_inputs(shape=(5,))), dict, r"shape \(5,\).*same way"),
        (lambda: NoiseGradMonitor(make_inputs_with_nan_row()), dict, "returns NaN"),
        (lambda: NoiseGradMonitor([build_loader(), build_loader()]), dict, "as a mapping"),
        (lambda: NoiseGradMonitor(make_blobs(9)), dict, "TensorDataset"),
        (lambda: NoiseGradMonitor(["a.png", "b.png"]), dict, "`transform=`"),
        (lambda: NoiseGradMonitor(val_loader=build_loader()), dict, "the index"),
        (lambda: NoiseGradMonitor(patience=3), dict, "early_stopping=AUCEarlyStopping"),
        (lambda: NoiseGradMonitor("fog"), dict, "no built-in shift"),
        (lambda: NoiseGradMonitor(val_loader=1), dict, "1 validation loaders"),
        (lambda: NoiseGradMonitor(class_names=["a"]), dict, "1 `class_names` for 3"),
        (lambda: NoiseGradMonitor(scores=["dropout"]), dict, "Unknown score"),
        (lambda: NoiseGradMonitor(make_ood_inputs(), scores=["gain"]), dict, "watches 'fisher'"),
        (AUCEarlyStopping, dict, "needs a monitor"),
        (SigmaCalibrator, build_unlabelled_options, "needs labels"),
        (SigmaCalibrator, lambda: build_unused_label_options(torch.rand(40)), "need a prediction"),
        (
            lambda: FisherAUCMonitor(task="multiclass"),
            lambda: build_unused_label_options(torch.ones(40, 3)),
            "multilabel",
        ),
        (lambda: FisherAUCMonitor(task="detection"), dict, "Unknown `task`"),
        (
            lambda: FisherAUCMonitor(task="segmentation"),
            lambda: build_unused_label_options(torch.zeros(40, 5, 5).long(), lambda: nn.Conv2d(3, 2, 1)),
            "does not fit",
        ),
    ],
)
def test_invalid_setup_raises_before_first_validation_ends(
    build_callback, build_fit_options, expected_message, sanity_step_count
):
    metrics = MetricsRecorder()
    with pytest.raises(SetupError, match=expected_message):
        run_fit(build_callback(), metrics, **build_fit_options(), num_sanity_val_steps=sanity_step_count)
    assert not metrics.recorded_metrics


def test_missing_validation_loader_raises():
    with pytest.raises(SetupError, match="validation loader"):
        build_trainer(NoiseGradMonitor()).fit(ClassifierModule(), build_loader())


@pytest.mark.parametrize("strategy_name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_unsupported_sharding_strategy_raises_in_setup(strategy_name):
    monitor = NoiseGradMonitor()
    trainer = build_trainer(monitor)
    # These strategies need a GPU or DeepSpeed to be set up, so the instance is left uninitialized.
    trainer._accelerator_connector.strategy = object.__new__(getattr(pl.strategies, strategy_name))
    with pytest.raises(SetupError, match=f"{strategy_name} is not supported"):
        monitor.setup(trainer, ClassifierModule(), "fit")


def test_ood_scale_mismatch_is_reported_before_training():
    loaders = {"train": build_loader(96, 2, IMAGE_SHAPE), "val": build_loader(shape=IMAGE_SHAPE)}
    float_pixels = 255 * torch.rand(9, *IMAGE_SHAPE)
    byte_pixels = torch.randint(256, (9, *IMAGE_SHAPE), dtype=torch.uint8)
    for pixels in (float_pixels, byte_pixels):
        trainer = build_trainer(NoiseGradMonitor(pixels))
        with pytest.raises(SetupError, match="mismatch of scale"):
            trainer.fit(ClassifierModule(build_small_cnn), *loaders.values())
        assert trainer.global_step == 0

    large_images = make_ood_inputs(shape=(3, 16, 16))
    with pytest.raises(SetupError, match=r"shape \(3, 16, 16\)"):
        run_fit(FisherAUCMonitor(large_images), module=ClassifierModule(build_small_cnn), **loaders)
    unnormalized_images = torch.rand(9, *IMAGE_SHAPE)
    with pytest.warns(NoiseGradWarning, match="mismatch of scale"):
        run_fit(FisherAUCMonitor(unnormalized_images), module=ClassifierModule(build_small_cnn), **loaders)
    with pytest.warns(NoiseGradWarning, match="mismatch of scale"):
        run_fit(FisherAUCMonitor(100 * make_ood_inputs()))


def test_monitoring_and_early_stopping_work_without_labels():
    fit_options = build_unlabelled_options()
    ood_inputs = make_blobs(50)[0]
    stopper = AUCEarlyStopping()
    callbacks = FisherAUCMonitor(ood_inputs), stopper, NoiseGradHeatmaps(sigma=0.1)
    trainer = run_fit(*callbacks, **fit_options, logger=True)
    expected_auc = compute_expected_auc(fit_options["module"], make_ood_inputs(), ood_inputs)
    assert get_logged_metric(trainer) == pytest.approx(expected_auc)
    assert stopper.best_model_path


def test_majority_class_predictor_is_at_chance():
    module = build_custom_module(
        ClassifierModule.compute_loss, lambda m, x: 0.01 * m.net(x).tanh() + torch.tensor([1.0, 0, 0])
    )
    imbalanced_labels = (torch.arange(200) < 18).long()
    val_loader = DataLoader(TensorDataset(make_blobs(200, 1)[0], imbalanced_labels), 32)
    monitor = NoiseGradMonitor(make_ood_inputs())
    trainer = run_fit(monitor, module=module, val=val_loader, logger=True)
    assert get_logged_metric(trainer, "saturation/accuracy") == 0.5
    assert "noisegrad/sigma" not in trainer.callback_metrics
    assert "seconds/heatmaps" in trainer.callback_metrics
    assert monitor.best_model_path == ""


def test_correctly_predicted_rare_class_is_above_chance():
    x, y = make_blobs(600, 1)
    indices = torch.cat([torch.arange(0, 600, 3), torch.tensor([1, 4])])  # 200 of class 0, and 2 of class 1
    monitor = NoiseGradMonitor(["gaussian_noise", "swap_values"])
    trainer = run_fit(monitor, val=DataLoader(TensorDataset(x[indices], y[indices]), 32))
    assert {"noisegrad/sigma", "fisher/auc_swap_values"} <= trainer.callback_metrics.keys()
    assert monitor.best_model_path


def test_nan_weights_warn_once_and_log_nan():
    class NanInjector(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 3:
                module.net[0].weight.data.fill_(math.nan)

    monitor = NoiseGradMonitor(make_ood_inputs(), early_stopping=AUCEarlyStopping(patience=1, min_delta=0.5))
    logger = CSVLogger(".")
    with pytest.warns(NoiseGradWarning, match="NaN") as recorded_warnings:
        trainer = run_fit(monitor, NanInjector(), max_epochs=7, logger=logger)
    assert count_noisegrad_warnings(recorded_warnings) == 1
    assert trainer.current_epoch == 7
    assert [record["epoch"] for record in monitor.monitor.history] == [0, 1, 2]
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [math.isnan(float(row["fisher/auc"])) for row in rows] == [False] * 3 + [True] * 4


class MaskModule(pl.LightningModule):
    """A binary segmenter whose weights are NaN from epoch 2."""

    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(1, 1, 1)

    def forward(self, images):
        return self.net(images)

    def on_train_epoch_start(self):
        self.net.weight.data.fill_(1.0 if self.current_epoch < 2 else math.nan)
        self.net.bias.data.zero_()

    def training_step(self, batch):
        return self(batch[0]).square().mean()

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit_on_ambiguous_masks(max_epochs):
    """Return the monitor of a fit whose first batches have only the mask values 0 and 255."""
    masks = torch.zeros(16, 8, 8, dtype=torch.uint8)
    masks[8:, :2, :2] = 1
    masks[:, 6:] = 255
    images = (masks == 1).float()[:, None] * 2 - 1 + 0.1 * torch.randn(16, 1, 8, 8)
    loader = DataLoader(TensorDataset(images, masks), 4)
    monitor = NoiseGradMonitor(images[8:] / 2, task="segmentation", calibration=False, heatmaps=False)
    run_fit(
        monitor, module=MaskModule(), train=loader, val=loader, max_epochs=max_epochs, num_sanity_val_steps=0
    )
    return monitor


def test_missing_verdict_names_error_before_first_setup_check():
    with pytest.warns(NoiseGradWarning, match="255 marks pixels"):
        monitor = fit_on_ambiguous_masks(max_epochs=1)
    assert "No validation could be evaluated. Later masks showed" in monitor.report.verdict


def test_mask_warning_does_not_suppress_nan_warning():
    with pytest.warns(NoiseGradWarning) as recorded_warnings:
        fit_on_ambiguous_masks(max_epochs=4)
    messages = [str(each.message) for each in recorded_warnings if each.category is NoiseGradWarning]
    assert len(messages) == 2
    assert "UndefinedError: Later masks showed" in messages[0]
    assert "UndefinedError: " in messages[1]
    assert "NaN" in messages[1]
