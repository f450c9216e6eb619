"""Image classifiers whose last spatial layer is hard to locate.

Each builder returns the model, that layer, and a function that converts the layer's output for 12 × 16
inputs to the shape (batch, channels, height, width).
"""

import transformers
from torch import nn

from tests.helpers.models import FunctionModel


def build_squeeze_excite_case():
    """Build a CNN whose last convolution is a gate on a 1 × 1 map."""

    def forward(model, x):
        features = model.features(x)
        gate = model.gate(features.mean((2, 3), keepdim=True)).sigmoid()
        return model.head((features * gate).mean((2, 3)))

    model = FunctionModel(
        forward,
        features=nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True)),
        gate=nn.Conv2d(4, 4, 1),
        head=nn.Linear(4, 3),
    )
    return model, model.features, lambda output: output


def build_vit_case():
    """Build a vision transformer with a class token and a 3 × 4 grid of patches."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=(12, 16), patch_size=4, **sizes)
    model = transformers.ViTForImageClassification(config)
    norms = [layer for name, layer in model.named_modules() if name.endswith("layernorm_before")]
    return model, norms[-1], lambda output: output[:, 1:].mT.unflatten(2, (3, 4))


def build_channels_last_case():
    """Build a model whose last spatial layer has its channels in the last dimension."""
    model = FunctionModel(
        lambda model, x: model.head(model.norm(model.patches(x).movedim(1, -1)).mean((1, 2))),
        patches=nn.Conv2d(3, 5, 4, 4),
        norm=nn.LayerNorm(5),
        head=nn.Linear(5, 3),
    )
    return model, model.norm, lambda output: output.movedim(-1, 1)
