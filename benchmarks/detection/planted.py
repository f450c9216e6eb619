"""Whether the HTML report lists the mislabelled and OOD files of a validation directory. It needs timm.

A pretrained ResNet-18 is fine-tuned on 900 scenes. Among its 400 validation files are 10 with a wrong label,
and 5 photographs of pets.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.scenarios.pretrained import RESNET
from benchmarks.shared.classifier import ClassifierModule, create_quiet_trainer
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.results import RESULTS_DIRECTORY
from lightning_noisegrad import NoiseGradMonitor

CLASS_COUNT = 6
SCENE_COUNTS = {"train": 900, "test": 395}
WRONG_LABEL_COUNT = 10
PET_COUNT = 5


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_image_directories(data_directory, output_directory, rng):
    """Write `<split>/class <label>/<prefix>-<index>.png`, where the prefix is "scene", "wrong" or "pet"."""
    scenes = np.load(data_directory / "intel_scenes.npz")
    for split, scene_count in SCENE_COUNTS.items():
        images = scenes[f"x_{split}"]
        labels = scenes[f"y_{split}"]
        for index, row in enumerate(rng.permutation(len(labels))[:scene_count]):
            label = labels[row]
            prefix = "scene"
            if split == "test" and index < WRONG_LABEL_COUNT:
                label = (label + rng.integers(1, CLASS_COUNT)) % CLASS_COUNT
                prefix = "wrong"
            save_image(images[row], output_directory / split / f"class {label}" / f"{prefix}-{index}.png")
    pets = np.load(data_directory / "dogs_vs_cats.npz")["x_test"]
    for index, pixels in enumerate(rng.permutation(pets)[:PET_COUNT]):
        save_image(pixels, output_directory / "test" / f"class {index}" / f"pet-{index}.png")


def fit_classifier(image_directory):
    """Fine-tune on `image_directory`, and return the HTML report."""
    train_data = ImageFolder(image_directory / "train", timm.data.create_transform(96))
    validation_data = ImageFolder(image_directory / "test", timm.data.create_transform(96))
    network = timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=CLASS_COUNT)
    monitor = NoiseGradMonitor()
    trainer = create_quiet_trainer(
        max_epochs=4, callbacks=[monitor], logger=CSVLogger(RESULTS_DIRECTORY, "planted")
    )
    trainer.fit(
        ClassifierModule(network, use_cosine_decay=True),
        DataLoader(train_data, 32, shuffle=True),
        DataLoader(validation_data, 32),
    )
    return Path(monitor.report.html_path).read_text()


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as image_directory:
        write_image_directories(options.data, Path(image_directory), np.random.default_rng(options.seed))
        html = fit_classifier(Path(image_directory))
    sections = ("contradicted", "wrong", WRONG_LABEL_COUNT), ("oddest", "pet", PET_COUNT)
    for section_id, prefix, file_count in sections:
        section = re.search(f'(?s)<h2 id="{section_id}">.*?<h2', html)[0]
        listed_count = section.count(f">{prefix}-")
        print(f"{listed_count} of the {file_count} files `{prefix}-*` are among the 20 {section_id}.")


if __name__ == "__main__":
    main()
