"""Wrappers around every private PyTorch name that the package uses.

Except for `pytree`, each name is looked up at call time, so that a rename in PyTorch breaks only the
features that need it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import flop_registry

__all__ = ["tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_map", "tree_map_only"]

# The attribute in which the wrapper that `torch.compile(module)` returns holds `module`.
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"

# The generator behind `checkpoint(use_reentrant=False)`. Which names exist depends on the PyTorch version.
_CHECKPOINT_GENERATOR_NAMES = (
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",
)
_HOOK_DICT_NAMES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)
_LAZY_HOOK_HANDLES = ("_initialize_hook", "_load_hook")  # attributes of `LazyModuleMixin`


class FixedDtypeModule(nn.Module):
    """A module whose tensors follow moves between devices, but keep their dtype under casts like `half()`."""

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        def move_tensor(tensor: Tensor) -> Tensor:
            target_device = fn(tensor.new_empty(0)).device
            return tensor.to(target_device)

        return super()._apply(move_tensor, recurse)


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value` inside the block, and assign the previous value on exit."""
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


@contextmanager
def override_class_attribute(owner: type, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value` inside the block. An inherited attribute is inherited again afterwards."""
    with ExitStack() as stack:
        if name in vars(owner):
            stack.callback(setattr, owner, name, vars(owner)[name])
        else:
            stack.callback(delattr, owner, name)
        setattr(owner, name, value)
        yield


def disable_function_modes() -> AbstractContextManager[None]:
    """Return a context manager in which no `TorchFunctionMode` intercepts operations."""
    return torch._C.DisableTorchFunction()


def is_set_grad_enabled(func: Any) -> bool:
    """Return whether `func`, as passed to a `TorchFunctionMode`, implements `no_grad` and `enable_grad`."""
    return func.__name__ == "_set_grad_enabled"


def get_tensor_version(tensor: Tensor) -> int:
    """Return the version counter of `tensor`, which every in-place operation increments."""
    return tensor._version


def compute_softmax_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    """Return the gradient with respect to the input of a softmax over the last dimension."""
    return torch._softmax_backward_data(grad_output, output, -1, output.dtype)


def copy_tensors_in_place(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into the corresponding tensor of `targets`, in one kernel launch."""
    torch._foreach_copy_(targets, sources)


@contextmanager
def bypass_activation_checkpointing(is_bypassed: Callable[[], bool]) -> Iterator[None]:
    """Patch `checkpoint(function, x)` to call `function(x)` directly whenever `is_bypassed()` is true."""
    original_apply = checkpoint.CheckpointFunction.apply

    def apply_reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if is_bypassed():
            return function(*args)
        return original_apply(function, preserve_rng_state, *args)

    def run_non_reentrant(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[None]:
        if is_bypassed():
            yield  # `checkpoint` calls the function between the generator's first and second step
        else:
            yield from original(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(override_attribute(checkpoint.CheckpointFunction, "apply", apply_reentrant))
        for name in _CHECKPOINT_GENERATOR_NAMES:
            if hasattr(checkpoint, name):
                replacement = partial(run_non_reentrant, getattr(checkpoint, name))
                stack.enter_context(override_attribute(checkpoint, name, replacement))
        yield


def get_parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dict of the parameters registered directly on `module`."""
    return module._parameters


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dict of the buffers registered directly on `module`."""
    return module._buffers


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Return the names of the direct buffers of `module` that its `state_dict` omits."""
    return getattr(module, "_non_persistent_buffers_set", set())


def get_hook_dicts(module: nn.Module) -> list[dict[int, Any]]:
    """Return the mutable dicts, keyed by handle id, of the forward and state-dict hooks of `module`."""
    return [getattr(module, name) for name in _HOOK_DICT_NAMES]


def remove_lazy_hooks(module: nn.Module) -> None:
    """Remove the hooks that initialize the lazy layer `module`, and their handles, if it still has them."""
    for name in _LAZY_HOOK_HANDLES:
        if name in vars(module):
            vars(module).pop(name).remove()


def get_state_dict_metadata(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return each module's version, by name, which `load_state_dict` uses to migrate entries of `state`."""
    return getattr(state, "_metadata", {})


def set_state_dict_metadata(state: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Attach `metadata` to the `OrderedDict` `state`, as `Module.state_dict` does."""
    vars(state)["_metadata"] = metadata


def is_compiled_in_place(module: nn.Module) -> bool:
    """Return whether `module.compile()` has been called."""
    return getattr(module, "_compiled_call_impl", None) is not None


def uncompile_module(module: nn.Module) -> None:
    """Undo `module.compile()`, if it has been called."""
    vars(module).pop("_compiled_call_impl", None)


def get_uncompiled_callable(function: Any) -> Callable[..., Any] | None:
    """Return the callable that `torch.compile` wrapped as `function`, or None if it is not such a wrapper."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Write a `Summary` protocol buffer at `step` through the TensorBoard `SummaryWriter` `writer`."""
    writer._get_file_writer().add_summary(summary, step)


def is_blocked_pickle_module(module_name: str) -> bool:
    """Return whether `torch.load(weights_only=True)` rejects every global of this module."""
    return module_name in torch._weights_only_unpickler._blocklisted_modules


class OperationCounter(TorchDispatchMode):
    """Counts the kernel launches, which are the operations other than views, and the FLOPs in its block."""

    def __init__(self) -> None:
        super().__init__()
        self.launch_count = 0
        self.flop_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        self.launch_count += not func.is_view
        count_flops = flop_registry.get(func.overloadpacket)
        if count_flops:
            self.flop_count += count_flops(*args, **kwargs, out_val=output)
        return output
