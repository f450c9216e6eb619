"""The result type, reference metrics and data split that `public_modules` and `library_modules` share.

A case is a function that takes the Trainer's options, including `callbacks`, fits its module, and returns a
`FitResult`.
"""

from dataclasses import dataclass, field

import lightning as L
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch.utils.data import DataLoader, TensorDataset

EPOCH_COUNT = 3
TRAIN_ROWS = slice(200, None)
VALIDATION_ROWS = slice(200)


@dataclass
class FitResult:
    module: torch.nn.Module
    expected_metrics: dict = field(
        default_factory=dict
    )  # by logged key; empty if the output is no prediction
    callbacks: list | None = None  # set if the library runs copies of the callbacks that it was given


def compute_expected_accuracy(labels, predictions):
    return {"saturation/accuracy": balanced_accuracy_score(labels.flatten(), predictions.flatten())}


def compute_expected_r2(labels, predictions):
    return {"saturation/r2": r2_score(labels, predictions)}


def create_loaders(samples, loader_class=DataLoader):
    """Split a list of samples into a training loader and a validation loader."""
    return loader_class(samples[TRAIN_ROWS], 32, shuffle=True), loader_class(samples[VALIDATION_ROWS], 32)


def create_tensor_loaders(inputs, labels):
    return create_loaders(list(TensorDataset(inputs, labels)))


def fit_module(module, loaders, trainer_options, **overrides):
    """Fit `module`, and return it in eval mode."""
    L.Trainer(max_epochs=EPOCH_COUNT, **trainer_options | overrides).fit(module, *loaders)
    return module.eval()
