"""`TorchFunctionMode`s that observe or modify a forward pass. A mode affects only the entering thread."""

import inspect
import operator
import os
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_noisegrad.torch_internals import is_set_grad_enabled, tree_map_only

# Names of the operations that only select or rearrange a tensor's elements.
REARRANGING_OPS = {
    "__get__",  # the properties `T` and `mT`
    "__getitem__",
    "flatten",
    "flip",
    "masked_select",
    "movedim",
    "narrow",
    "permute",
    "reshape",
    "reshape_as",
    "select",
    "squeeze",
    "t",
    "transpose",
    "unsqueeze",
    "view",
    "view_as",
}
# PyTorch's directory and this file's, with trailing separators. Their stack frames are not user code.
_LIBRARY_DIRECTORIES = tuple(os.path.join(os.path.dirname(file), "") for file in (torch.__file__, __file__))
_DETACH_OPS = (Tensor.detach, torch.detach, Tensor.detach_, Tensor.data.__get__)  # type: ignore[attr-defined]


def collect_tensors(*values: Any) -> list[Tensor]:
    """Return the tensors among `values`, including those nested one level deep in tuples and lists."""
    items = [item for value in values for item in (value if isinstance(value, tuple | list) else (value,))]
    return [item for item in items if isinstance(item, Tensor)]


class OriginalTensorAccess(BaseException):
    """The replica tried to compute with a tensor of the original model.

    It derives from `BaseException` so that an `except Exception` in the model cannot suppress it.
    """


class InterceptMode(TorchFunctionMode):
    """Calls `handler(func, *args, **kwargs)` in place of each PyTorch function `func`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, *args, **(kwargs or {}))


def call_with_access_check(
    forbidden_ids: Collection[int], accessed_ids: set[int], func: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `func`, and add the `id` of each tensor argument to `accessed_ids`.

    Raises:
        OriginalTensorAccess: If the `id` of an argument is in `forbidden_ids`.
    """
    for tensor in collect_tensors(*args, *kwargs.values()):
        if id(tensor) in forbidden_ids:
            raise OriginalTensorAccess
        accessed_ids.add(id(tensor))
    return func(*args, **kwargs)


def call_with_substitution(
    substitute: Callable[[Tensor], Tensor], func: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `func` with each tensor argument replaced by `substitute(tensor)`."""
    args, kwargs = tree_map_only(Tensor, substitute, (args, kwargs))
    return func(*args, **kwargs)


def call_with_upcast(dtype: torch.dtype, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `func`, and cast a narrower floating-point result to `dtype`.

    This supports models that rely on autocast or on a default dtype to make their dtypes match.
    """
    output = func(*args, **kwargs)
    is_float = isinstance(output, Tensor) and output.is_floating_point()
    return output.to(dtype) if is_float and output.itemsize < dtype.itemsize else output


class GradientBarrierBypass(TorchFunctionMode):
    """Lets gradients pass the `bypassed_barriers`, and records every barrier that the forward pass reaches.

    A barrier is identified by the call site of a `detach` or `no_grad` in user code, or by "inference_mode".

    Attributes:
        observed_barriers: An ordered set of the barriers reached, whether bypassed or not.
    """

    def __init__(self, bypassed_barriers: Collection[Hashable]) -> None:
        super().__init__()
        self._bypassed_barriers = bypassed_barriers
        self.observed_barriers: dict[Hashable, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_set_grad_enabled(func):
            disables_grad = not args[0]
            if disables_grad and self._visit_barrier(_get_user_call_site()):
                return None
            return func(*args)
        if func in _DETACH_OPS and args[0].is_floating_point() and self._visit_barrier(_get_user_call_site()):
            func = torch.ops.aten.alias
        elif self._bypassed_barriers and args and _needs_detached_operand(func, args[0]):
            args = (args[0].detach(), *args[1:])
        if torch.is_inference_mode_enabled() and self._visit_barrier("inference_mode"):
            with torch.inference_mode(False), torch.enable_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _visit_barrier(self, barrier: Hashable) -> bool:
        """Record `barrier`, and return whether to bypass it."""
        self.observed_barriers[barrier] = None
        return barrier in self._bypassed_barriers


def _needs_detached_operand(func: Any, operand: Any) -> bool:
    """Return whether `func` would reject `operand` once a bypassed barrier leaves it requiring a gradient."""
    if not isinstance(operand, Tensor):
        return False
    name = func.__name__
    is_in_place = name.endswith("_") and not name.endswith("__")
    modifies_weight = is_in_place and operand.is_leaf and operand.requires_grad
    return modifies_weight or name in ("numpy", "__array__")


def _get_user_call_site() -> Hashable:
    """Return the code object and bytecode offset of the innermost frame outside `_LIBRARY_DIRECTORIES`."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES) and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def disable_fast_paths(_: Any) -> InterceptMode:
    """Return a no-op function mode. Under any mode, attention uses no fused layer and no nested tensors."""
    return InterceptMode(operator.call)
