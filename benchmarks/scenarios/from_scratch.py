"""Scenarios with small networks that are trained from scratch."""

import torch
from torch import nn

from benchmarks.scenarios.scenario import Scenario
from benchmarks.scenarios.text import HASH_VOCABULARY_SIZE, load_hashed_passages
from benchmarks.shared import networks
from benchmarks.shared.data import load_dataset
from benchmarks.shared.transforms import add_noise, blur_images, invert_green_channel, resize_images


def build_cifar(data_directory, seed):
    """The first six classes of CIFAR-10."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "cifar10")
    is_trained = train_labels < 6
    is_known = test_labels < 6
    return Scenario(
        model=networks.build_cnn(32, 6, has_batch_norm=True),
        train_data=(train_images[is_trained], train_labels[is_trained]),
        validation_data=(test_images[is_known], test_labels[is_known]),
        ood_sets={
            "new CIFAR classes": test_images[~is_known],
            "blurred CIFAR": blur_images(test_images[is_known].flip(0), 3),
            "scenes for CIFAR": resize_images(load_dataset(data_directory, "intel_scenes").test_inputs, 32),
        },
    )


def build_cifar_animals(data_directory, seed):
    """The six animal classes of CIFAR-10, whose labels are 2 to 7."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "cifar10")
    is_trained = (train_labels >= 2) & (train_labels <= 7)
    is_known = (test_labels >= 2) & (test_labels <= 7)
    return Scenario(
        model=networks.build_resnet(class_count=6, width=16),
        train_data=(train_images[is_trained], train_labels[is_trained] - 2),
        validation_data=(test_images[is_known], test_labels[is_known] - 2),
        ood_sets={
            "new classes": test_images[~is_known],
            "noisy": add_noise(test_images[is_known].flip(0), 0.1, seed),
        },
    )


def build_scenes(data_directory, seed, dropout=0.0):
    """All six classes of Intel's scenes, with the two corruptions of Martin and Elster."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "intel_scenes")
    return Scenario(
        model=networks.build_cnn(48, 6, has_batch_norm=True, dropout=dropout),
        train_data=(train_images, train_labels),
        validation_data=(test_images, test_labels),
        ood_sets={
            "green inverted": invert_green_channel(test_images.flip(0)),
            "noisy scenes": add_noise(test_images.flip(0), 0.3, seed),
        },
    )


def build_five_scenes(data_directory, seed):
    """The first five classes of Intel's scenes, at 32x32."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "intel_scenes")
    train_images = resize_images(train_images, 32)
    test_images = resize_images(test_images, 32)
    is_trained = train_labels < 5
    is_known = test_labels < 5
    return Scenario(
        model=networks.build_cnn(32, 5, has_batch_norm=True),
        train_data=(train_images[is_trained], train_labels[is_trained]),
        validation_data=(test_images[is_known], test_labels[is_known]),
        ood_sets={
            "new classes": test_images[~is_known],
            "green inverted": invert_green_channel(test_images[is_known].flip(0)),
            "dark": 0.4 * test_images[is_known].flip(0),
        },
    )


def build_dark_dogs(data_directory, seed, dropout=0.0):
    """Dogs vs. cats. Dogs that are darker than the median dog are OOD."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "dogs_vs_cats")
    threshold = train_images[train_labels == 1].mean((1, 2, 3)).median()
    is_train_ood = (train_labels == 1) & (train_images.mean((1, 2, 3)) < threshold)
    is_test_ood = (test_labels == 1) & (test_images.mean((1, 2, 3)) < threshold)
    return Scenario(
        model=networks.build_cnn(48, 2, has_batch_norm=False, dropout=dropout),
        train_data=(train_images[~is_train_ood], train_labels[~is_train_ood]),
        validation_data=(test_images[~is_test_ood], test_labels[~is_test_ood]),
        ood_sets={"dark dogs": torch.cat([test_images[is_test_ood], train_images[is_train_ood]])},
    )


def build_digits(data_directory, seed, train_count=10_000):
    """The MNIST digits 0 to 6."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "mnist")
    is_trained = train_labels < 7
    is_known = test_labels < 7
    return Scenario(
        model=networks.build_lenet(class_count=7),
        train_data=(train_images[is_trained][:train_count], train_labels[is_trained][:train_count]),
        validation_data=(test_images[is_known], test_labels[is_known]),
        ood_sets={
            "new digits": test_images[~is_known],
            "rotated digits": test_images[is_known].flip(0).rot90(1, (2, 3)),
        },
    )


def build_digits_with_narrow_lenet(data_directory, seed):
    scenario = build_digits(data_directory, seed)
    scenario.model = networks.build_lenet(class_count=7, width=8)
    return scenario


def build_digits_with_ood_photos(data_directory, seed):
    """As `build_digits`, with greyscale CIFAR-10 images in place of the rotated digits."""
    scenario = build_digits(data_directory, seed)
    photos = resize_images(load_dataset(data_directory, "cifar10").test_inputs.mean(1, keepdim=True), 28)
    scenario.ood_sets = {"new digits": scenario.ood_sets["new digits"], "grey CIFAR for digits": photos}
    return scenario


def build_digit_parity(data_directory, seed, contrast=0.5, noise_sigma=0.3):
    """The parity of low-contrast digits in noise. Only even digits are bright; bright odd ones are OOD."""
    mnist = load_dataset(data_directory, "mnist")
    digits = mnist.train_inputs[:5000]
    parity = mnist.train_labels[:5000] % 2
    train_count = 3500
    generator = torch.Generator().manual_seed(seed)

    def add_brightness_and_noise(images, min_brightness, brightness_range):
        brightness = min_brightness + brightness_range * torch.rand(len(images), generator=generator)
        noise = noise_sigma * torch.randn(images.shape, generator=generator)
        return contrast * images + brightness.view(-1, 1, 1, 1) + noise

    in_dist_images = add_brightness_and_noise(digits, 0, 0.6 - 0.3 * parity)
    ood_images = add_brightness_and_noise(digits[train_count:][parity[train_count:] == 1], 0.3, 0.3)
    return Scenario(
        model=networks.build_cnn(28, 2, has_batch_norm=False, channel_count=1),
        train_data=(in_dist_images[:train_count], parity[:train_count]),
        validation_data=(in_dist_images[train_count:], parity[train_count:]),
        ood_sets={"bright odd digits": ood_images},
    )


def build_credit_cards(data_directory, seed, dropout=0.0, use_paper_split=False):
    """Fraud detection, with the transactions on one side of V1 = -3 as OOD.

    With `use_paper_split`, training uses the few rows below -3, as Martin and Elster do.
    """
    splits = load_dataset(data_directory, "creditcard")
    features = torch.cat([splits.train_inputs, splits.test_inputs])
    labels = torch.cat([splits.train_labels, splits.test_labels])
    is_in_dist = (features[:, 0] < -3) == use_paper_split
    in_dist_labels = labels[is_in_dist]
    train_count = int(0.7 * len(in_dist_labels))
    train_features = features[is_in_dist][:train_count]
    features = (features - train_features.mean(0)) / train_features.std(0)
    in_dist_features = features[is_in_dist]
    return Scenario(
        model=networks.build_mlp(29, 64, dropout=dropout),
        train_data=(in_dist_features[:train_count], in_dist_labels[:train_count]),
        validation_data=(in_dist_features[train_count:], in_dist_labels[train_count:]),
        ood_sets={"other transactions": features[~is_in_dist]},
    )


class MeanOverTokens(nn.Module):
    def forward(self, x):
        return x.mean(1)


def build_docstrings(data_directory, seed):
    """Classify docstring passages by their standard library package. Other packages are OOD."""
    known_packages = ("asyncio", "email", "logging", "tkinter", "unittest", "importlib")
    ood_packages = ("xml", "http", "json", "urllib")
    passages_by_class = [load_hashed_passages(package) for package in known_packages]
    inputs = torch.cat(passages_by_class)
    labels = torch.cat([torch.full((len(rows),), label) for label, rows in enumerate(passages_by_class)])
    validation_indices, train_indices = torch.randperm(len(inputs)).tensor_split([1000])
    ood_inputs = torch.cat([load_hashed_passages(package) for package in ood_packages])
    block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(HASH_VOCABULARY_SIZE, 64), block, MeanOverTokens(), nn.Linear(64, len(known_packages))
    )
    return Scenario(
        model=model,
        train_data=(inputs[train_indices], labels[train_indices]),
        validation_data=(inputs[validation_indices], labels[validation_indices]),
        ood_sets={"other packages": ood_inputs[torch.randperm(len(ood_inputs))]},
    )
