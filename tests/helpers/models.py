"""Small networks, and a LightningModule that trains them on three classes."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn


def build_small_mlp():
    """Return a classifier of 6 features, with batch normalization and dropout."""
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))


def build_small_cnn(channels=3):
    """Return a classifier of images of any size, with batch normalization and dropout."""
    features = nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(3)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(72, 3))


class ClassifierSteps:
    """The methods of `ClassifierModule`, as a mixin for the base class of either Lightning namespace.

    The constructor seeds the global generator and then calls `build()` for the network.
    """

    def __init__(self, build=build_small_mlp):
        super().__init__()
        torch.manual_seed(0)
        self.net = build()

    def forward(self, x):
        return self.net(x)

    def compute_loss(self, batch):
        """Return the loss of the training and validation steps. Tests override this method."""
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.compute_loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


class ClassifierModule(ClassifierSteps, pl.LightningModule):
    """The default module of the tests."""


def script_if_supported(module):
    """Return `module` compiled by TorchScript, or unchanged from torch 2.16 on, which has no TorchScript."""
    return torch.jit.script(module) if hasattr(torch.jit, "script") else module


class FunctionModel(nn.Module):
    """A module with the given `attributes`, whose `forward` calls `function(self, *args, **kwargs)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def build_packed_node_model():
    """Return a seeded model of `(x, mask)` that packs all samples' unmasked nodes into one dimension."""

    def forward(model, x, mask):
        nodes = model.node(x[mask]).tanh()
        return model.head(nodes.new_zeros(len(x), 8).index_add(0, mask.nonzero()[:, 0], nodes))

    torch.manual_seed(0)
    return FunctionModel(forward, node=nn.Linear(3, 8), head=nn.Linear(8, 2))
