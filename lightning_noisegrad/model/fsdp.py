"""Converting between a model that FSDP2 has sharded and an ordinary copy with full weights."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.errors import require
from lightning_noisegrad.model.introspection import get_model_device
from lightning_noisegrad.model.structural_copy import StructuralCopier
from lightning_noisegrad.torch_internals import get_hook_dicts

_WEIGHT_COPIES = 4  # the weights, and for weight noise their flat copy, the normal samples and one draw
_BYTES_PER_GIB = 2**30


def is_shard(value: Any) -> bool:
    """Return whether `value` is a `DTensor`, without importing `torch.distributed.tensor`."""
    return hasattr(value, "full_tensor")


def check_full_model_fits(model: nn.Module, device: torch.device) -> None:
    """Raise `SetupError` if `model` is sharded and `device` cannot hold the float32 copies of its weights."""
    if not any(map(is_shard, model.parameters())):
        return
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    required_bytes = _WEIGHT_COPIES * torch.float32.itemsize * parameter_count
    require(
        required_bytes < _get_total_memory(device),
        f"lightning_noisegrad gathers the sharded weights on each device, and needs about "
        f"{required_bytes / _BYTES_PER_GIB:.0f} GiB there, which is more than one has. `audit` the saved "
        f"checkpoints on a larger device.",
    )


def is_sharded(model: nn.Module) -> bool:
    """Return whether `fully_shard` has been applied to `model` or to a submodule."""
    return any(map(_is_fsdp_module, model.modules()))


def gather_full_model(model: nn.Module) -> nn.Module:
    """Return an unsharded copy of `model`, or `model` itself if it is not sharded. All ranks must call it."""
    if not is_sharded(model):
        return model
    check_full_model_fits(model, get_model_device(model))
    with torch.inference_mode(False), torch.no_grad():
        model.state_dict()  # makes FSDP reshard any weights that a forward pass left gathered and cast
        # Gathered before copying, so that all ranks run the collectives in the same order.
        full_parameters = {
            id(shard): _gather_parameter(shard) for shard in model.parameters() if is_shard(shard)
        }
        copier = StructuralCopier(lambda tensor: full_parameters.get(id(tensor), tensor), in_place=False)
        copier.copy_from(model)
        full_model = copier.get_copy(model)
    for module in full_model.modules():
        _strip_fsdp(module)
    return full_model


def shard_state_dict(full_state: Mapping[str, Any], target_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `full_state` with each tensor sharded like the entry of the same key in `target_state`."""

    def shard_like(value: Tensor, target: Any) -> Tensor:
        if not is_shard(target):
            return value
        from torch.distributed.tensor import distribute_tensor  # slow to import

        return distribute_tensor(value, target.device_mesh, target.placements)

    return {key: shard_like(value, target_state.get(key)) for key, value in full_state.items()}


def _is_fsdp_module(module_or_type: Any) -> bool:
    return hasattr(module_or_type, "reshard")


def _gather_parameter(shard: Any) -> nn.Parameter:
    return nn.Parameter(shard.to(shard.device_mesh.device_type).full_tensor(), shard.requires_grad)


def _strip_fsdp(module: nn.Module) -> None:
    """Remove the subclass, attributes and hooks that `fully_shard` added to `module`."""
    if _is_fsdp_module(module):
        module.__class__ = next(base for base in type(module).__mro__ if not _is_fsdp_module(base))
    for name in list(vars(module)):
        if name.startswith("__composable_api"):
            del vars(module)[name]
    for hooks in get_hook_dicts(module):
        for key, hook in list(hooks.items()):
            if _is_distributed_hook(hook):
                del hooks[key]


def _is_distributed_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # unwraps `nn.Module`'s hook wrapper
    function = getattr(function, "func", function)  # unwraps a `partial`
    return getattr(function, "__module__", "").startswith("torch.distributed")


def _get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
