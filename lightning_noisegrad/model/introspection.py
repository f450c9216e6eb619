"""Reading a model's properties from its modules and configuration, without running it."""

import torch
from torch import nn


def get_model_device(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if it has none."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def get_padding_id(model: nn.Module) -> int | None:
    """Return the `padding_idx` of the first `nn.Embedding` in `model`, or None if there is none."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            return module.padding_idx
    return None


def is_recurrent(model: nn.Module) -> bool:
    """Return whether `model` has an RNN layer, by parameter name: a scripted LSTM is not an `nn.LSTM`."""
    return any("weight_hh_l" in name for name, _ in model.named_parameters())


def get_label_names(model: nn.Module) -> list[str] | None:
    """Return the class names in the first Hugging Face `config.id2label`, unless they are its defaults."""
    for module in model.modules():
        config = getattr(module, "config", None)
        names_by_id = getattr(config, "id2label", None)
        if names_by_id:
            names = [str(names_by_id[key]) for key in sorted(names_by_id, key=int)]
            return None if names[0] == "LABEL_0" else names
    return None


def find_script_modules(model: nn.Module) -> list[nn.Module]:
    """Return the TorchScript modules in `model`, including `model` itself if it is one."""
    return [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
