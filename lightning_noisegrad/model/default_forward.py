"""The default of the `forward=` option."""

from typing import Any

from torch import nn

from lightning_noisegrad.data.inputs import to_call_arguments


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Return the output of `model` for `inputs`, which `to_call_arguments` maps to its parameters."""
    args, kwargs = to_call_arguments(inputs, model)
    return model(*args, **kwargs)
