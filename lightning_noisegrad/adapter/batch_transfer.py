"""Running the transfer hooks of a module or a datamodule without a Trainer."""

from collections.abc import Callable
from copy import copy
from typing import Any

from torch import nn

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.data.tensor_tree import clone_tensors, map_tensors
from lightning_noisegrad.model.introspection import get_model_device
from lightning_noisegrad.model.structural_copy import StructuralCopier

Transfer = Callable[[Any], Any]

_HOOK_NAMES = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_DATALOADER_INDEX = 0


def has_transfer_hooks(owner: Any) -> bool:
    """Return whether a module or a datamodule overrides a transfer hook."""
    return any(lightning_internals.is_data_hook_overridden(owner, name) for name in _HOOK_NAMES)


def build_transfer(model: nn.Module, datamodule: Any = None) -> Transfer:
    """Return a function from a batch to what `validation_step` would receive on the model's device.

    As in a Trainer, a hook of `datamodule` replaces the module's. The hooks run on copies of their owners,
    which are in eval mode and have a stand-in for a validating Trainer.
    """
    device = get_model_device(model)
    module = _copy_for_validation(model, datamodule) if has_transfer_hooks(model) else model
    if has_transfer_hooks(datamodule):
        datamodule = copy(datamodule)
        datamodule.trainer = lightning_internals.build_validating_trainer(module, datamodule)
    before_hook, device_hook, after_hook = (
        getattr(
            datamodule if lightning_internals.is_data_hook_overridden(datamodule, name) else module,
            name,
            None,
        )
        for name in _HOOK_NAMES
    )

    def transfer_batch(batch: Any) -> Any:
        if before_hook:
            batch = before_hook(clone_tensors(batch), _DATALOADER_INDEX)
        if device_hook:
            batch = device_hook(batch, device, _DATALOADER_INDEX)
        else:
            batch = map_tensors(lambda tensor: tensor.to(device), batch)
        return after_hook(batch, _DATALOADER_INDEX) if after_hook else batch

    return transfer_batch


def build_preprocessing_transfer(model: nn.Module, datamodule: Any = None) -> Transfer:
    """Like `build_transfer`, but without hooks a batch stays on its device, as lengths may have to."""
    if has_transfer_hooks(model) or has_transfer_hooks(datamodule):
        return build_transfer(model, datamodule)
    return lambda batch: batch


def copy_without_trainer(datamodule: Any) -> Any:
    """Return a shallow copy of `datamodule` that can be pickled without its Trainer, or None for None."""
    datamodule = copy(datamodule)
    if hasattr(datamodule, "trainer"):
        datamodule.trainer = None
    return datamodule


def _copy_for_validation(model: nn.Module, datamodule: Any) -> nn.Module:
    copier = StructuralCopier(lambda tensor: tensor, in_place=False)
    copier.copy_from(model)
    model_copy = copier.get_copy(model)
    for module in model_copy.modules():
        module.training = False
    lightning_internals.attach_validating_trainer(model_copy, datamodule)
    return model_copy
