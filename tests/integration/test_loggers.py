"""Scalars, images and text reach each supported logger at the correct step."""

import csv
import io
from itertools import cycle
from pathlib import Path
from unittest.mock import Mock

import fsspec
import pytest
from PIL import Image
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.data import DataLoader

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, NoiseGradWarning
from lightning_noisegrad.reporting import charts, image_loggers
from tests.helpers.image_tags import IMAGE_TAGS
from tests.helpers.iterable_datasets import StreamDataset
from tests.helpers.models import ClassifierModule
from tests.helpers.scripted_scores import build_scripted_monitor, get_scripted_stop_epoch
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import load_tensorboard_events, run_fit


@pytest.fixture
def mlflow_logger(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())


def build_mock_comet_logger():
    class CometLogger(CSVLogger):  # loggers are recognized by class name
        experiment = Mock()

    return CometLogger(".")


def build_every_validation_monitor():
    return NoiseGradMonitor(make_ood_inputs(), every_n_validations=1)


def test_tensorboard_receives_images_at_steps_of_scalars():
    class TwoOptimizerStepsModule(ClassifierModule):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for _ in range(2):  # so that `global_step` differs from the step of the scalars
                self.optimizers().zero_grad()
                self.manual_backward(self.compute_loss(batch))
                self.optimizers().step()

    logger = TensorBoardLogger(".")
    run_fit(build_every_validation_monitor(), module=TwoOptimizerStepsModule(), logger=logger, max_epochs=3)
    events = load_tensorboard_events(logger)
    scalar_steps = [event.step for event in events.Scalars("fisher/auc")]
    assert len(scalar_steps) == 3
    assert set(events.Tags()["images"]) == IMAGE_TAGS
    for tag in IMAGE_TAGS:
        assert [event.step for event in events.Images(tag)] == scalar_steps
        assert len({(event.width, event.height) for event in events.Images(tag)}) == 1
    assert [event.histogram_value.num for event in events.Histograms("fisher_scores/unusual")] == [40] * 3
    assert "custom_scalars__config__" in events.Tags()["tensors"]
    timing_keys = {f"seconds/{stage}" for stage in ("monitor", "calibration", "heatmaps", "stopping")}
    assert timing_keys <= set(events.Tags()["scalars"])
    assert Image.open(io.BytesIO(events.Images("detection/roc")[0].encoded_image_string)).width > 300


def test_tensorboard_receives_stop_message():
    monitor = build_scripted_monitor()
    logger = TensorBoardLogger(".")
    run_fit(monitor, logger=logger, max_epochs=20)
    (event,) = load_tensorboard_events(logger).Tensors("detection/early_stop/text_summary")
    assert monitor.best_model_path in markdown_to_safe_html(event.tensor_proto.string_val[0])


def test_csv_logger_gets_png_files_only_without_image_logger():
    only_logger = CSVLogger("alone")
    run_fit(build_every_validation_monitor(), logger=only_logger)
    assert len(list(Path(only_logger.log_dir, "pictures").glob("*.png"))) == 2 * len(IMAGE_TAGS)

    csv_logger = CSVLogger("both")
    tensorboard_logger = TensorBoardLogger("both")
    run_fit(build_every_validation_monitor(), logger=[csv_logger, tensorboard_logger])
    rows = csv.DictReader(Path(csv_logger.log_dir, "metrics.csv").read_text().splitlines())
    events = load_tensorboard_events(tensorboard_logger)
    assert [float(row["fisher/auc"]) for row in rows] == [
        event.value for event in events.Scalars("fisher/auc")
    ]
    assert set(events.Tags()["images"]) == IMAGE_TAGS
    assert not list(Path("both").rglob("*.png"))


def test_offline_wandb_receives_heatmaps(monkeypatch):
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = WandbLogger(offline=True)
    run_fit(build_every_validation_monitor(), logger=logger)
    logger.experiment.finish()
    assert len(list(Path("wandb").glob("offline-*/files/media/images/noisegrad/heatmaps*.png"))) == 2


def test_mlflow_receives_scalars_and_heatmaps(mlflow_logger):
    run_fit(NoiseGradMonitor(make_ood_inputs()), logger=mlflow_logger)
    assert len(mlflow_logger.experiment.get_metric_history(mlflow_logger.run_id, "fisher/auc")) == 2
    assert len(list(Path("mlruns").rglob("noisegrad_heatmaps*.png"))) == 2


def test_mlflow_keys_stay_unique_for_special_set_names(mlflow_logger):
    ood_sets = dict.fromkeys(["data/night/", "夜", "雨", "a/../b"], make_ood_inputs())
    run_fit(FisherAUCMonitor(ood_sets, prefix="größe"), logger=mlflow_logger, max_epochs=1)
    metrics = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data.metrics
    assert sum("fisher/auc_" in key for key in metrics) == 4


def test_remote_log_directory_and_comet_receive_images():
    run_fit(NoiseGradMonitor(make_ood_inputs()), logger=CSVLogger("memory://pictures"), max_epochs=1)
    assert len(fsspec.filesystem("memory").glob("/pictures/**/*.png")) == len(IMAGE_TAGS)

    logger = build_mock_comet_logger()
    run_fit(NoiseGradMonitor(make_ood_inputs()), logger=logger, max_epochs=1)
    assert {call.kwargs["name"] for call in logger.experiment.log_image.call_args_list} == IMAGE_TAGS
    assert not list(Path().rglob("*.png"))


def test_comet_receives_images_before_epoch_ends():
    """An image that is logged later would move Comet's current step backwards."""

    class ImageCountingModule(ClassifierModule):
        def on_train_epoch_end(self):
            image_counts.append(logger.experiment.log_image.call_count)

    logger = build_mock_comet_logger()
    image_counts = []
    run_fit(build_every_validation_monitor(), module=ImageCountingModule(), logger=logger, max_epochs=1)
    assert image_counts == [len(IMAGE_TAGS)]


def test_images_use_step_logged_by_module():
    class CustomStepModule(ClassifierModule):
        def on_validation_epoch_end(self):
            self.log("step", 100.0 + self.current_epoch)

    logger = TensorBoardLogger(".")
    run_fit(NoiseGradMonitor(make_ood_inputs()), module=CustomStepModule(), logger=logger)
    events = load_tensorboard_events(logger)
    assert [event.step for event in events.Scalars("fisher/auc")] == [100, 101]
    assert [event.step for event in events.Images("detection/overview")] == [100, 101]


def test_short_run_on_infinite_loader_logs_previews_as_steps_double(capsys):
    logger = TensorBoardLogger(".")
    run_fit(
        NoiseGradMonitor(make_ood_inputs()),
        train=DataLoader(StreamDataset(cycle(build_loader().dataset)), 32),
        logger=logger,
        max_epochs=-1,
        max_steps=30,
        val_check_interval=6,
    )
    events = load_tensorboard_events(logger)
    assert len(events.Scalars("noisegrad/sigma")) == 5
    for tag in IMAGE_TAGS:
        is_previewed = tag in ("detection/overview", "noisegrad/heatmaps")
        assert [event.step for event in events.Images(tag)] == ([5, 11, 23, 29] if is_previewed else [29])
    assert "120 usual and 40 unusual inputs. Pictures come now, whenever" in capsys.readouterr().out


@pytest.mark.parametrize("failure", ["image encoding", "add_histogram", "add_text", "chart", "disk space"])
def test_logging_failure_does_not_affect_scalars_or_early_stopping(failure, monkeypatch):
    expected_epoch_count = get_scripted_stop_epoch()
    logger = TensorBoardLogger(".")
    raise_error = Mock(side_effect=OSError("no room"))
    match failure:
        case "disk space":
            monkeypatch.setattr(image_loggers, "_MIN_FREE_DISK_BYTES", 2**62)
        case "chart":
            monkeypatch.setattr(charts, "render_roc_chart", raise_error)
        case "image encoding":
            monkeypatch.setattr(image_loggers, "Summary", raise_error)
        case method_name:
            monkeypatch.setattr(logger.experiment, method_name, raise_error)

    monitor = build_scripted_monitor()
    with pytest.warns(NoiseGradWarning, match="room"):
        trainer = run_fit(monitor, logger=logger, max_epochs=30)
    assert trainer.current_epoch == expected_epoch_count
    assert len(load_tensorboard_events(logger).Scalars("scripted/auc")) == expected_epoch_count
    assert monitor.best_model_path
