"""Private copies of the user's model for inference, optionally with the weights of a checkpoint."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.model.checkpoint_io import load_checkpoint_into_model
from lightning_noisegrad.model.structural_copy import StructuralCopier
from lightning_noisegrad.torch_internals import remove_lazy_hooks, uncompile_module


def copy_model_for_inference(model: nn.Module, forward: Any) -> tuple[Any, Any]:
    """Return a copy of `model`, in eval mode and without a Trainer, and a copy of `forward`.

    If `forward` closes over `model`, its copy closes over the copy.
    """
    copier = StructuralCopier(_clone_tensor, in_place=False)
    copier.copy_from(model)
    model_copy = copier.get_copy(model)
    for module in model_copy.modules():
        module.training = False
        uncompile_module(module)
        lightning_internals.detach_from_trainer(module)
    _rebind_hook_handles(model, copier)
    return model_copy, copier.get_copy(forward)


def copy_model_with_checkpoint(model: nn.Module, forward: Any, path: str) -> tuple[Any, Any]:
    """Like `copy_model_for_inference`, but the copy has the weights of the checkpoint at `path`.

    As in `load_from_checkpoint`, `configure_model` and `on_load_checkpoint` run first, on the copy.
    """
    if not hasattr(model, "configure_model") or _has_trainer(model):
        return _load_into_copy(model, forward, path, should_configure=False)
    try:
        return _load_into_copy(model, forward, path, should_configure=True)
    except Exception as error:
        # A hook that only shards the model needs a process group, and the weights load without it.
        try:
            copies = _load_into_copy(model, forward, path, should_configure=False)
        except Exception:
            raise error from error.__cause__
        log_fallback("The checkpoint was loaded without `configure_model`", error)
        return copies


def _has_trainer(model: nn.Module) -> bool:
    """Return whether `model` is attached to a Trainer, which has then called `configure_model`."""
    try:
        return getattr(model, "trainer", None) is not None
    except RuntimeError:  # Lightning raises this for a module that is not attached.
        return False


def _load_into_copy(model: nn.Module, forward: Any, path: str, should_configure: bool) -> tuple[Any, Any]:
    model_copy, forward_copy = copy_model_for_inference(model, forward)
    modules_before_hooks = set(model_copy.modules())
    with torch.inference_mode(False):  # Layers that are created under inference mode have no gradients.
        if should_configure:
            model_copy.configure_model()
        load_checkpoint_into_model(model_copy, path)
    for module in model_copy.modules():
        module.training = False
        if isinstance(module, LazyModuleMixin) and not module.has_uninitialized_params():  # type: ignore[misc]
            _finalize_lazy_module(module)
    if set(model_copy.modules()) <= modules_before_hooks:
        return model_copy, forward_copy
    # The layers that the hooks have created may be compiled, and require gradients.
    return copy_model_for_inference(model_copy, forward_copy)


def _clone_tensor(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        if is_lazy(tensor):
            lazy_class: Any = type(tensor)
            return lazy_class(requires_grad=False, device=tensor.device, dtype=tensor.dtype)
        clone = tensor.detach().clone()
    return nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone


def _rebind_hook_handles(model: nn.Module, copier: StructuralCopier) -> None:
    """Point the copied hook handles at the copy's hooks, so that a lazy layer removes its own hook."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    for handle in (value for value in attributes if isinstance(value, RemovableHandle)):
        handle_copy = copier.get_copy(handle)
        hooks = handle.hooks_dict_ref()
        if handle_copy is handle or hooks is None:
            continue
        handle_copy.hooks_dict_ref = weakref.ref(copier.get_copy(hooks))
        handle_copy.extra_dict_ref = tuple(
            weakref.ref(copier.get_copy(reference())) for reference in handle.extra_dict_ref
        )


def _finalize_lazy_module(module: Any) -> None:
    """Turn a lazy layer whose weights are loaded into an ordinary one, as its first forward pass would.

    Otherwise that pass would run on a replica, and remove the hooks of this module and not the replica's.
    """
    remove_lazy_hooks(module)
    if isinstance(module, nn.Linear):
        module.in_features = module.weight.shape[1]
    elif hasattr(module, "in_channels") and hasattr(module, "transposed"):
        weight_shape = module.weight.shape
        module.in_channels = weight_shape[0] if module.transposed else weight_shape[1] * module.groups
    elif hasattr(module, "num_features"):
        channel_vectors = [tensor for tensor in module.state_dict().values() if tensor.ndim == 1]
        module.num_features = len(channel_vectors[0]) if channel_vectors else 0
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become
