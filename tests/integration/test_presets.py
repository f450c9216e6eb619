"""The YAML presets in `callbacks/`, and configuration through LightningCLI and Hydra."""

import importlib
import sys
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning as pl
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch.utils.data import Dataset

from tests.helpers.image_files import read_rgb_image, write_random_images
from tests.helpers.models import ClassifierModule, ClassifierSteps
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import compute_expected_auc, get_logged_metric, run_fit

PRESET_DIRECTORY = REPOSITORY_ROOT / "callbacks"


class OodDataset(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return make_ood_inputs()[index]


def read_first_pixels(image):
    return torch.tensor([image.getpixel((column, 0)) / 30 for column in range(6)])


def run_cli(namespace, *config_paths):
    class CliModule(ClassifierSteps, namespace.LightningModule):
        def __init__(self):
            super().__init__()

        def train_dataloader(self):
            return build_loader(192, 2)

        def val_dataloader(self):
            return build_loader()

    user_config = "trainer: {max_epochs: 2, accelerator: cpu, callbacks: [LearningRateMonitor]}"
    Path("user.yaml").write_text(user_config)
    arguments = ["fit", "--config=user.yaml", *(f"--config={path}" for path in config_paths)]
    return importlib.import_module(f"{namespace.__name__}.cli").LightningCLI(CliModule, args=arguments)


@pytest.fixture(autouse=True)
def clear_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


@pytest.mark.parametrize("namespace", [pl, L])
@pytest.mark.parametrize(
    ("preset", "expected_stages"),
    [
        ("monitor", {"monitor"}),
        ("early_stop", {"monitor", "stopping"}),
        ("heatmaps", {"calibration", "heatmaps"}),
        ("everything", {"monitor", "calibration", "heatmaps"}),
    ],
)
def test_preset_appends_to_existing_callbacks(namespace, preset, expected_stages):
    metrics = run_cli(namespace, PRESET_DIRECTORY / f"{preset}.yaml").trainer.callback_metrics
    assert {key.removeprefix("seconds/") for key in metrics if key.startswith("seconds/")} == expected_stages
    assert "lr-Adam" in metrics


def test_yaml_configures_datasets_and_nested_callbacks():
    Path("full.yaml").write_text(f"""
trainer:
  callbacks+:
    - class_path: lightning_noisegrad.NoiseGradMonitor
      init_args:
        unusual:
          custom:
            class_path: {__name__}.OodDataset
          noise: gaussian_noise
        scores: [fisher, energy]
        early_stopping:
          class_path: lightning_noisegrad.AUCEarlyStopping
          init_args:
            patience: 7
""")
    cli = run_cli(pl, "full.yaml")
    assert get_logged_metric(cli.trainer, "fisher/auc_custom") == pytest.approx(
        compute_expected_auc(cli.model)
    )
    assert {"energy/auc_noise", "seconds/stopping"} <= cli.trainer.callback_metrics.keys()


def test_hydra_preset_instantiates_monitor():
    config = OmegaConf.load(PRESET_DIRECTORY / "hydra.yaml").noisegrad
    config.unusual.custom = {"_target_": f"{__name__}.OodDataset"}
    config.update(scores=["fisher", "entropy"], class_names=["a", "b", "c"], layers=["net"])
    module = ClassifierModule()
    trainer = run_fit(instantiate(config), module=module, logger=True)
    assert get_logged_metric(trainer, "fisher/auc_custom") == pytest.approx(compute_expected_auc(module))
    assert {"fisher/auc_noise", "fisher/auc_inverted", "seconds/heatmaps"} <= trainer.callback_metrics.keys()


@pytest.mark.parametrize("ood_yaml", ["night", "[night/0.png, night/1.png]", "{dark: night}"])
def test_yaml_configures_image_directories_and_files(ood_yaml):
    write_random_images("night", 2, 0)
    Path("images.yaml").write_text(f"""
trainer:
  callbacks+:
    - class_path: lightning_noisegrad.NoiseGradMonitor
      init_args:
        unusual: {ood_yaml}
        transform: {__name__}.read_first_pixels
""")
    cli = run_cli(pl, "images.yaml")
    images = [read_rgb_image(f"night/{index}.png").convert("L") for index in range(2)]
    ood_inputs = torch.stack([read_first_pixels(image) for image in images])
    assert get_logged_metric(cli.trainer) == pytest.approx(compute_expected_auc(cli.model, None, ood_inputs))
