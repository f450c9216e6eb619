"""Training recipes for the stopping benchmark: data, network, optimizer, schedule and augmentation.

`DEVELOPMENT_RECIPES` were used to choose the stop rule, with seeds from 100 on. `HELD_OUT_RECIPES` were not.
The pretrained ResNet-18 needs timm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn
from torch.optim import lr_scheduler

from benchmarks.scenarios import from_scratch
from benchmarks.scenarios.cifar_resnet import load_cifar_resnet
from benchmarks.scenarios.scenario import Scenario
from benchmarks.shared import networks
from benchmarks.shared.data import load_dataset
from benchmarks.shared.environment import MEMORY_FORMAT
from benchmarks.shared.transforms import add_noise, invert_green_channel, resize_images

BATCH_SIZE = 64
SCHEDULES = ("constant", "step", "cosine", "one-cycle", "warm-up")


def build_small_cnn(class_count, has_batch_norm=False):
    """Return two convolutions and two linear layers, for 16x16 RGB images."""
    layers = []
    for in_channels, out_channels in ((3, 16), (16, 32)):
        layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
        if has_batch_norm:
            layers.append(nn.BatchNorm2d(out_channels))
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, class_count))


build_normalized_cnn = partial(build_small_cnn, has_batch_norm=True)


def build_pooled_cnn(class_count):
    """Return four convolutions with BatchNorm, then global average pooling."""
    layers = []
    for in_channels, out_channels, stride in ((3, 16, 1), (16, 32, 2), (32, 48, 2), (48, 48, 1)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, class_count))


def load_images(data_directory, dataset_name, size=16):
    """Return `train_images, train_labels, test_images, test_labels` as RGB images of `size` pixels."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, dataset_name)
    train_images = resize_images(train_images, size).expand(-1, 3, -1, -1)
    test_images = resize_images(test_images, size).expand(-1, 3, -1, -1)
    return train_images, train_labels, test_images, test_labels


def resize_scenario(scenario, model):
    """Return a scenario for `model`, with all images of `scenario` at 16x16."""
    train_images, train_labels = scenario.train_data
    validation_images, validation_labels = scenario.validation_data
    return Scenario(
        model=model,
        train_data=(resize_images(train_images, 16), train_labels),
        validation_data=(resize_images(validation_images, 16), validation_labels),
        ood_sets={name: resize_images(images, 16) for name, images in scenario.ood_sets.items()},
    )


def build_bold_digits(data_directory, seed):
    """Digit parity on faint digits. The OOD digits have full contrast, and are rotated by 90 degrees."""
    mnist = load_dataset(data_directory, "mnist")
    images = resize_images(mnist.train_inputs[:4000], 16)
    parity = mnist.train_labels[:4000] % 2
    noise = 0.03 * torch.randn(images.shape)
    faint_images = (0.3 + 0.2 * torch.rand(len(images), 1, 1, 1)) * images + noise
    return Scenario(
        model=networks.build_lenet(image_size=16, class_count=2),
        train_data=(faint_images[:2500], parity[:2500]),
        validation_data=(faint_images[2500:], parity[2500:]),
        ood_sets={"bold": (images.rot90(1, (2, 3)) + noise)[2500:]},
    )


def build_brightness_shortcut(data_directory, seed, train_count, has_convolutions):
    """Digit parity in which only even digits are ever bright. Bright odd digits are OOD."""
    scenario = from_scratch.build_digit_parity(data_directory, seed, contrast=0.4, noise_sigma=0.12)
    scenario.train_data = tuple(tensor[:train_count] for tensor in scenario.train_data)
    if has_convolutions:
        return resize_scenario(scenario, networks.build_lenet(image_size=16, class_count=2))
    scenario.model = nn.Sequential(nn.Flatten(), *networks.build_mlp(784))
    return scenario


def build_dark_dogs(data_directory, seed):
    """Dogs vs. cats at 16x16. Dogs that are darker than the median dog are OOD."""
    scenario = from_scratch.build_dark_dogs(data_directory, seed)
    scenario.ood_sets = {"dark": scenario.ood_sets["dark dogs"]}
    return resize_scenario(scenario, build_small_cnn(2))


def build_low_contrast(data_directory, seed, dataset_name, positive_classes, train_count=2500):
    """Two groups of classes. The OOD images have twice the contrast, and are upside down."""
    train_images, train_labels, test_images, test_labels = load_images(data_directory, dataset_name)
    positives = torch.tensor(positive_classes)
    train_data = train_images[:train_count] - 0.45, torch.isin(train_labels[:train_count], positives).long()
    validation_data = test_images - 0.45, torch.isin(test_labels, positives).long()
    ood_sets = {"high contrast": 2 * (test_images.flip(0, 2) - 0.45)}
    return Scenario(build_small_cnn(2), train_data, validation_data, ood_sets)


def build_open_set(data_directory, seed, dataset_name, class_count, build_network, train_count=2500, size=16):
    """The first `class_count` classes, with three OOD sets: the other classes and two corruptions."""
    train_images, train_labels, test_images, test_labels = load_images(data_directory, dataset_name, size)
    is_trained = train_labels < class_count
    is_known = test_labels < class_count
    known_images = test_images[is_known].flip(0)
    ood_sets = {
        "new classes": test_images[~is_known],
        "noisy": add_noise(known_images, 0.3, seed),
        "green inverted": invert_green_channel(known_images),
    }
    train_data = train_images[is_trained][:train_count], train_labels[is_trained][:train_count]
    validation_data = test_images[is_known], test_labels[is_known]
    return Scenario(build_network(class_count), train_data, validation_data, ood_sets)


def build_imagenet_fine_tuning(data_directory, seed):
    """An ImageNet ResNet-18, with a new head, on scenes."""
    import timm

    def build_network(class_count):
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)

    scenario = build_open_set(data_directory, seed, "intel_scenes", 5, build_network, 640, size=32)
    scenario.ood_sets = {"new classes": scenario.ood_sets["new classes"]}
    return scenario


def build_cifar_fine_tuning(data_directory, seed):
    """The public CIFAR-10 ResNet-20, with a new head, on scenes."""

    def build_network(class_count):
        network = load_cifar_resnet(data_directory, depth=20)
        network.linear = nn.Linear(64, class_count)
        return network

    scenario = build_open_set(data_directory, seed, "intel_scenes", 5, build_network, 640)
    del scenario.ood_sets["green inverted"]
    return scenario


@dataclass(frozen=True)
class Recipe:
    build_scenario: Callable
    learning_rate: float
    epoch_count: int = 30
    optimizer: Literal["adam", "sgd"] = "adam"
    has_augmentation: bool = False


_build_cifar = partial(build_open_set, dataset_name="cifar10", class_count=6)
_build_scenes = partial(build_open_set, dataset_name="intel_scenes", class_count=5)
_build_fashion = partial(build_open_set, dataset_name="fashion_mnist", class_count=7)

DEVELOPMENT_RECIPES = {
    "bold digits": Recipe(build_bold_digits, 5e-4),
    "shortcut MLP": Recipe(partial(build_brightness_shortcut, train_count=600, has_convolutions=False), 2e-3),
    "dark dogs": Recipe(build_dark_dogs, 1e-3, 40),
    "low-contrast CIFAR": Recipe(
        partial(build_low_contrast, dataset_name="cifar10", positive_classes=[0, 1, 8, 9]), 1e-3
    ),
    "cards": Recipe(partial(from_scratch.build_credit_cards, use_paper_split=True), 1e-3),
    "CIFAR": Recipe(partial(_build_cifar, build_network=build_normalized_cnn), 2e-3),
    "scenes, augmented": Recipe(
        partial(_build_scenes, build_network=build_normalized_cnn), 3e-3, has_augmentation=True
    ),
}
HELD_OUT_RECIPES = {
    "shortcut CNN": Recipe(partial(build_brightness_shortcut, train_count=1500, has_convolutions=True), 2e-3),
    "low-contrast scenes": Recipe(
        partial(build_low_contrast, dataset_name="intel_scenes", positive_classes=[0, 5], train_count=1500),
        1e-3,
    ),
    "other cards": Recipe(from_scratch.build_credit_cards, 1e-3),
    "CIFAR, SGD, augmented": Recipe(
        partial(_build_cifar, build_network=build_pooled_cnn), 0.05, 30, "sgd", True
    ),
    "garments, SGD": Recipe(
        partial(_build_fashion, build_network=build_pooled_cnn, train_count=1500), 0.05, 30, "sgd"
    ),
    "fine-tuned ResNet-20": Recipe(build_cifar_fine_tuning, 1e-3, 20, has_augmentation=True),
    "fine-tuned ResNet-18": Recipe(build_imagenet_fine_tuning, 5e-4, 16, has_augmentation=True),
}
RECIPES = DEVELOPMENT_RECIPES | HELD_OUT_RECIPES


def augment_images(images):
    """Shift the batch by up to two pixels, and mirror half of its images."""
    size = images.shape[-1]
    top, left = torch.randint(5, (2,)).tolist()
    images = F.pad(images, (2, 2, 2, 2), "reflect")[..., top : top + size, left : left + size]
    is_mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(is_mirrored, images.flip(3), images)


def build_scheduler(name, optimizer, learning_rate, step_count):
    """Return a scheduler that is stepped after each batch, or None for a constant learning rate."""
    warm_up_steps = step_count // 10

    def compute_warm_up_factor(step):
        return min((step + 1) / warm_up_steps, (step_count - step) / (step_count - warm_up_steps))

    match name:
        case "step":
            return lr_scheduler.MultiStepLR(optimizer, [step_count // 2, step_count * 3 // 4])
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        case "one-cycle":
            return lr_scheduler.OneCycleLR(optimizer, 3 * learning_rate, total_steps=step_count)
        case "warm-up":  # then a linear decay to zero, as in Hugging Face's default
            return lr_scheduler.LambdaLR(optimizer, compute_warm_up_factor)
    return None


def build_optimizer(recipe, parameters):
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, recipe.learning_rate, 0.9, weight_decay=5e-4, fused=True)
    return torch.optim.Adam(parameters, recipe.learning_rate, fused=True)


class RecipeModule(LightningModule):
    """Trains `network` with the optimizer and augmentation of `recipe`, under one of `SCHEDULES`."""

    def __init__(self, network, recipe, schedule):
        super().__init__()
        self.network = network.to(memory_format=MEMORY_FORMAT)
        self.recipe = recipe
        self.schedule = schedule

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_index):
        inputs, labels = batch
        if self.recipe.has_augmentation:
            inputs = augment_images(inputs)
        return F.cross_entropy(self(inputs), labels)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = build_optimizer(self.recipe, self.parameters())
        step_count = self.trainer.estimated_stepping_batches
        scheduler = build_scheduler(self.schedule, optimizer, self.recipe.learning_rate, step_count)
        if scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
