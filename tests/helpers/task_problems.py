"""A small problem for each task: a network, data that it can learn, and its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers.models import ClassifierModule
from tests.helpers.training import run_fit


class UNet(nn.Module):
    """A two-level U-Net for inputs with 2 channels and 2 or 3 spatial dimensions."""

    def __init__(self, output_channels, spatial_dims=2):
        super().__init__()
        convolution = getattr(nn, f"Conv{spatial_dims}d")
        self.first = convolution(2, 6, 3, padding=1)
        self.down = convolution(6, 8, 3, 2, 1)
        self.up = getattr(nn, f"ConvTranspose{spatial_dims}d")(8, 4, 2, 2)
        self.norm = getattr(nn, f"InstanceNorm{spatial_dims}d")(8, affine=True)
        self.activation = nn.PReLU()
        self.head = convolution(18, output_channels, 1)
        self.interpolation_mode = "bilinear" if spatial_dims == 2 else "trilinear"

    def forward(self, x):
        skip = self.first(x).relu()
        bottleneck = self.activation(self.norm(self.down(skip)))
        upsampled = self.up(bottleneck)
        interpolated = F.interpolate(bottleneck, scale_factor=2, mode=self.interpolation_mode)
        return self.head(torch.cat([skip, upsampled, interpolated], 1))


class TokenTagger(nn.Module):
    """Maps ids of shape (batch, length) to logits of shape (batch, length, 3). Id 0 is padding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8, padding_idx=0)
        self.mix = nn.Conv1d(8, 8, 1)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        vectors = self.embedding(ids)
        context = vectors.sum(1, keepdim=True) / (ids > 0).sum(1)[:, None, None]
        return self.head(self.mix((vectors + 0.3 * context).mT).mT.tanh())


def build_tanh_mlp(output_count):
    """Return an MLP of 6 features, without normalization or dropout."""
    return nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, output_count))


def make_table_inputs(count):
    """Return `count` rows of 6 standard normal features."""
    return torch.randn(count, 6)


def make_image_inputs(count, spatial_dims=2):
    """Return piecewise constant inputs of shape (count, 2, 8, 12), or (count, 2, 4, 6, 4) in 3D."""
    size = (8, 12) if spatial_dims == 2 else (4, 6, 4)
    return F.interpolate(torch.randn(count, 2, *[4] * spatial_dims), size)


def make_segmentation_labels(x):
    """Return a mask of three classes for images `x`. The first row has the ignored label 255."""
    labels = (x[:, 0] > 0.3).long() + (x[:, 0] > 0.3) * (x[:, 1] > 0)
    labels[:, 0] = 255
    return labels


def make_token_ids(count):
    """Return `count` sequences of 3 to 9 ids, padded with zeros to length 9."""
    return torch.randint(1, 30, (count, 9)) * (torch.arange(9) < torch.randint(3, 10, (count, 1)))


class CriterionModule(ClassifierModule):
    """A module whose loss is `self.criterion(outputs, labels)`. The caller sets that attribute."""

    def compute_loss(self, batch):
        return self.criterion(self(batch[0]), batch[1])


@dataclass
class Problem:
    """The expected task name, and the functions that define a learning problem."""

    task: str
    build: Callable  # () -> network
    inputs: Callable  # (count) -> inputs
    labels: Callable  # (inputs) -> labels
    loss: Callable  # (outputs, labels) -> scalar

    def make_data(self, count, seed):
        """Return `count` inputs and their labels, and leave the global generator unchanged."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            x = self.inputs(count)
            return x, self.labels(x)

    def build_loader(self, count, seed):
        """Return a DataLoader over `count` samples, in batches of 16."""
        return DataLoader(TensorDataset(*self.make_data(count, seed)), 16)

    def make_ood_inputs(self):
        """Return 40 OOD inputs: scaled and shifted values, or texts of only three distinct tokens."""
        x = self.make_data(40, 9)[0]
        return 2 * x + 1 if x.is_floating_point() else (x % 3 + 1) * (x > 0)

    def build_module(self):
        """Return an untrained module."""
        module = CriterionModule(self.build)
        module.criterion = self.loss
        return module

    def fit_module(self, *callbacks, **options):
        """Train a new module and return it in eval mode. `options` go to `run_fit`."""
        defaults = {"train": self.build_loader(256, 1), "val": self.build_loader(120, 2), "max_epochs": 3}
        module = self.build_module()
        run_fit(*callbacks, module=module, **(defaults | options))
        return module.eval()


def compute_pixel_loss(logits, labels):
    """Return the cross-entropy over the pixels whose label is not 255."""
    return F.cross_entropy(logits, labels, ignore_index=255)


def _compute_token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _compute_binary_loss(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, labels.view_as(logits).float())


PROBLEMS = {
    "tags": Problem(
        "multilabel",
        lambda: build_tanh_mlp(4),
        make_table_inputs,
        lambda x: (x[:, :4] > 0.4).float(),
        _compute_binary_loss,
    ),
    "masks": Problem(
        "segmentation", lambda: UNet(3), make_image_inputs, make_segmentation_labels, compute_pixel_loss
    ),
    "one channel": Problem(
        "segmentation", lambda: UNet(1), make_image_inputs, lambda x: x[:, 0] > 0.3, _compute_binary_loss
    ),
    "volumes": Problem(
        "segmentation",
        lambda: UNet(3, 3),
        lambda count: make_image_inputs(count, 3),
        make_segmentation_labels,
        compute_pixel_loss,
    ),
    "overlapping masks": Problem(
        "multilabel", lambda: UNet(2), make_image_inputs, lambda x: x > 0.3, _compute_binary_loss
    ),
    "tokens": Problem(
        "tokens",
        TokenTagger,
        make_token_ids,
        lambda x: (x % 3).masked_fill(x == 0, -100),
        _compute_token_loss,
    ),
    "number": Problem(
        "regression",
        lambda: build_tanh_mlp(1),
        make_table_inputs,
        lambda x: x[:, 0] + x[:, 1].sin(),
        lambda outputs, labels: F.mse_loss(outputs[:, 0], labels),
    ),
    "shares": Problem(
        "regression",
        lambda: nn.Sequential(build_tanh_mlp(2), nn.Sigmoid()),
        make_table_inputs,
        lambda x: x[:, :2].sigmoid(),
        F.l1_loss,
    ),
    "depths": Problem(
        "regression", lambda: UNet(1), make_image_inputs, lambda x: 2 * x[:, :1] + 1, F.mse_loss
    ),
}
CLASSIFICATION_PROBLEM_NAMES = [name for name, problem in PROBLEMS.items() if problem.task != "regression"]


@cache
def get_trained_network(name):
    """Return the network of `PROBLEMS[name]`, trained once per process. Callers must not modify it."""
    return PROBLEMS[name].fit_module().net
