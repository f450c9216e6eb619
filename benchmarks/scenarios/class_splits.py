"""Scenarios that train a small network on some classes of a dataset, and have every kind of OOD set."""

import torch
from torch import nn

from benchmarks.scenarios.scenario import Scenario
from benchmarks.shared import networks
from benchmarks.shared.data import load_dataset
from benchmarks.shared.transforms import add_noise, blur_images, resize_images

MAX_TRAIN_COUNT = 4000
MAX_IMAGE_SIZE = 32
MLP_WIDTH = 128


def _convert_images(images, channel_count, size):
    if images.shape[1] != channel_count:
        images = images.mean(1, keepdim=True).repeat(1, channel_count, 1, 1)
    return resize_images(images, size)


def build_class_split(data_directory, seed, dataset_name, known_classes, ood_dataset_names, stages):
    """Classify the sorted `known_classes` of one dataset.

    The OOD sets are the remaining classes, each of `ood_dataset_names`, and four corruptions. `stages` is
    the argument of `build_global_pooling_cnn`, or None for an MLP.
    """
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, dataset_name)
    channel_count = train_images.shape[1]
    size = min(MAX_IMAGE_SIZE, train_images.shape[-1])
    classes = torch.tensor(known_classes)

    def select_known(images, labels):
        (rows,) = torch.where(torch.isin(labels, classes))
        rows = rows[:MAX_TRAIN_COUNT]
        return resize_images(images[rows], size), torch.searchsorted(classes, labels[rows])

    validation_images, validation_labels = select_known(test_images, test_labels)
    clean_images = validation_images.flip(0)  # those that a score is fitted on come last
    ood_sets = {"new classes": resize_images(test_images[~torch.isin(test_labels, classes)], size)}
    for name in ood_dataset_names:
        other_images = load_dataset(data_directory, name).test_inputs
        ood_sets[f"{name} for {dataset_name}"] = _convert_images(other_images, channel_count, size)
    ood_sets |= {
        "blurred": blur_images(clean_images, 3),
        "noisy": add_noise(clean_images, 0.1, seed),
        "low contrast": clean_images.lerp(clean_images.mean((1, 2, 3), keepdim=True), 0.5),
        "rotated": clean_images.rot90(1, (2, 3)),
    }
    if stages is None:
        mlp = networks.build_mlp(channel_count * size**2, MLP_WIDTH, len(classes))
        model = nn.Sequential(nn.Flatten(), *mlp)
    else:
        model = networks.build_global_pooling_cnn(stages, len(classes), channel_count)
    return Scenario(
        model=model,
        train_data=select_known(train_images, train_labels),
        validation_data=(validation_images, validation_labels),
        ood_sets=ood_sets,
    )
