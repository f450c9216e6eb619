"""Trainer options and models for the tests that run on an accelerator."""

from torch import nn
from torch.utils._pytree import tree_map

from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import build_small_cnn


def get_trainer_options(device):
    """Return the Trainer arguments that select `device`."""
    if device.type != "sim":
        return {"accelerator": device.type, "devices": 1}
    from tests.helpers import simulated_device  # the import patches PyTorch

    return {"strategy": simulated_device.build_strategy(), "accelerator": "auto"}


def build_zoo_case_on_device(name, device):
    """Return the model and inputs of `MODEL_ZOO[name]`, moved to `device`."""
    model, inputs = MODEL_ZOO[name]()
    return model.to(device), tree_map(lambda x: x.to(device), inputs)


def build_deterministic_cnn():
    """Return the small CNN without adaptive pooling, which has no deterministic backward pass."""
    net = build_small_cnn()
    net[3] = nn.AvgPool2d(2)
    return net
