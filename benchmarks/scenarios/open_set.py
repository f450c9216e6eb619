"""Public open-set benchmarks: CIFAR-10 against CIFAR-100, CLINC150, and half of Banking77."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import torch

from benchmarks.scenarios.cifar_resnet import load_cifar_resnet
from benchmarks.scenarios.pretrained import BackboneClassifier
from benchmarks.scenarios.scenario import Scenario
from benchmarks.scenarios.text import MINILM, add_typing_errors, tokenize_texts
from benchmarks.shared.data import load_dataset
from benchmarks.shared.transforms import add_noise, blur_images


def build_cifar_open_set(data_directory, seed, depth):
    """The public CIFAR-10 ResNet of that `depth`, against CIFAR-100 and two corruptions."""
    train_images, train_labels, test_images, test_labels = load_dataset(data_directory, "cifar_open_set")
    cifar100_pixels = torch.from_numpy(np.load(Path(data_directory, "cifar_open_set.npz"))["x_new"])
    return Scenario(
        model=load_cifar_resnet(data_directory, depth),
        train_data=(train_images, train_labels),
        validation_data=(test_images[:1500], test_labels[:1500]),
        ood_sets={
            "new classes of CIFAR-100": cifar100_pixels.permute(0, 3, 1, 2) / 255,
            "blurred": blur_images(test_images[1500:2000], 3),
            "noisy": add_noise(test_images[2000:], 0.05, seed),
        },
    )


def _build_intent_scenario(train_samples, test_samples, ood_samples, seed):
    """Build a scenario for MiniLM from three lists of `(text, intent)` pairs."""
    rng = random.Random(seed)
    intents = sorted({intent for _, intent in train_samples})
    train_samples = rng.sample(train_samples, len(train_samples))
    test_samples = rng.sample(test_samples, len(test_samples))
    ood_samples = rng.sample(ood_samples, len(ood_samples))

    def encode_samples(samples):
        labels = torch.tensor([intents.index(intent) for _, intent in samples])
        return tokenize_texts([text for text, _ in samples]), labels

    misspelled_texts = add_typing_errors([text for text, _ in test_samples[1000:1500]], rng)
    return Scenario(
        model=BackboneClassifier(MINILM, len(intents)),
        train_data=encode_samples(train_samples[:4000]),
        validation_data=encode_samples(test_samples[:1000]),
        ood_sets={
            "new intents": tokenize_texts([text for text, _ in ood_samples[:500]]),
            "typing errors": tokenize_texts(misspelled_texts),
        },
    )


def build_clinc150(data_directory, seed):
    """CLINC150, with its out-of-scope queries as OOD."""
    splits = json.loads(Path(data_directory, "clinc150.json").read_text())
    return _build_intent_scenario(splits["train"], splits["test"], splits["oos_test"], seed)


def _read_banking77(data_directory, split):
    lines = Path(data_directory, f"banking77_{split}.csv").read_text().splitlines(keepends=True)
    _header, *samples = csv.reader(lines)
    return samples


def build_banking77(data_directory, seed):
    """Banking77, with every second intent as OOD."""
    train_samples = _read_banking77(data_directory, "train")
    test_samples = _read_banking77(data_directory, "test")
    known_intents = sorted({intent for _, intent in train_samples})[::2]
    return _build_intent_scenario(
        train_samples=[(text, intent) for text, intent in train_samples if intent in known_intents],
        test_samples=[(text, intent) for text, intent in test_samples if intent in known_intents],
        ood_samples=[(text, intent) for text, intent in test_samples if intent not in known_intents],
        seed=seed,
    )
