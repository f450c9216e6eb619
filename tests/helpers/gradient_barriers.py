"""The ways in which a `forward` blocks gradients to its backbone. Each is a function `barrier(block, x)`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import FunctionModel


def build_context_barrier(grad_mode):
    """Return a barrier that runs the block inside the context manager `grad_mode()`."""

    def run_block(block, x):
        with grad_mode():
            features = block(x)
        return features.clone()

    return run_block


GRADIENT_BARRIERS = {
    "no_grad": build_context_barrier(torch.no_grad),
    "inference_mode": build_context_barrier(torch.inference_mode),
    "detach": lambda block, x: block(x).detach(),
    "data": lambda block, x: block(x).data,
    "no_grad and detach": lambda block, x: build_context_barrier(torch.no_grad)(block, x).detach(),
    "reentrant checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
}


def build_frozen_backbone_model(barrier):
    """Return a model that calls its frozen backbone through `barrier`, and a batch of inputs.

    The rounding in the head is a straight-through estimator, whose `detach` must not be bypassed.
    """

    def forward(model, x):
        hidden = model.hidden(barrier(model.backbone, x))
        return model.head(hidden + ((8 * hidden).round() / 8 - hidden).detach())

    backbone, x = MODEL_ZOO["resnet_in_place"]()
    backbone.requires_grad_(False)
    return FunctionModel(forward, backbone=backbone, hidden=nn.Linear(3, 5), head=nn.Linear(5, 3)), x
