"""Copying the structure of a model: its modules, their containers and helper objects, and closures."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import partial
from operator import is_not
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.torch_internals import get_uncompiled_callable

CONTAINER_TYPES = {dict, OrderedDict, defaultdict, Counter, list, deque, set}
_PRIMITIVE_TYPES = {type(None), bool, int, float, str}


def get_container_values(container: Any) -> Iterable[Any]:
    """Return the values of a dict, or the elements of any other container."""
    return container.values() if isinstance(container, dict) else container


def replace_contents(container: Any, contents: Any) -> None:
    """Clear `container`, whose type is in `CONTAINER_TYPES`, and fill it in place from `contents`."""
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


class StructuralCopier:
    """Copies the modules, containers and tensors that a model references, preserving shared references.

    Other objects are copied only one level deep, which keeps whatever a Trainer or a logger references out
    of the copy.

    Args:
        copy_tensor: Returns the tensor that replaces an original in the copy.
        in_place: If True, each module, container and helper object is modified instead of copied.

    Attributes:
        containers: Each copied container, including `__dict__`s, with a snapshot of its original's contents.
        has_pinned_weights: Whether a tuple or a closure holds a parameter, where it cannot be reassigned.
    """

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor], in_place: bool) -> None:
        self._copy_tensor = copy_tensor
        self._in_place = in_place
        # Maps `id(original)` to `(original, copy)`. Holding the original prevents the reuse of its id.
        self._memo: dict[int, tuple[Any, Any]] = {}
        self.containers: list[tuple[Any, Any]] = []
        self.has_pinned_weights = False
        self._module_copies: dict[int, tuple[nn.Module, nn.Module]] = {}  # the part of `_memo` to reuse

    def copy_from(self, root: nn.Module) -> None:
        """Make the copy match `root`. A module that was copied before keeps its counterpart."""
        self.clear()
        # All copies are allocated before any is filled, because references may be cyclic.
        self._allocate_copies(root, copy_objects=True)
        for container, contents in self.containers:
            if not contents:  # most containers are a module's empty hook dicts
                continue
            if isinstance(contents, dict):
                items = {
                    key if type(key) is str else self.get_copy(key): self.get_copy(value)
                    for key, value in contents.items()
                }
                replace_contents(container, items)
            else:
                replace_contents(container, [self.get_copy(item) for item in contents])
        self._module_copies = {
            key: pair for key, pair in self._memo.items() if isinstance(pair[0], nn.Module)
        }

    def clear(self) -> None:
        """Drop every tensor of the copy, leaving empty modules. In place, restore the originals instead."""
        for container, contents in self.containers:
            if self._in_place:
                replace_contents(container, contents)
            else:
                container.clear()
        self._memo, self.containers, self.has_pinned_weights = {}, [], False

    def get_copy(self, value: Any) -> Any:
        """Return the counterpart of `value` in the copy, or `value` itself if it is shared.

        Tuples, methods, partials and closures are rebuilt to reference the copies.
        """
        if type(value) in _PRIMITIVE_TYPES:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)][1]
        if type(value) is tuple:
            self.has_pinned_weights |= any(isinstance(item, nn.Parameter) for item in value)
            items = tuple(map(self.get_copy, value))
            return items if any(map(is_not, items, value)) else value
        if isinstance(value, MethodType):
            return MethodType(self.get_copy(value.__func__), self.get_copy(value.__self__))
        if type(value) is partial:
            keywords = {name: self.get_copy(item) for name, item in value.keywords.items()}
            return partial(self.get_copy(value.func), *self.get_copy(value.args), **keywords)
        if isinstance(value, FunctionType):
            uncompiled = get_uncompiled_callable(value)
            return self._copy_function(value) if uncompiled is None else self.get_copy(uncompiled)
        return value

    def _allocate_copies(self, value: Any, copy_objects: bool) -> None:
        """Memoize unfilled copies of `value` and its contents; of helper objects only if `copy_objects`."""
        if type(value) in _PRIMITIVE_TYPES or id(value) in self._memo:
            return
        if isinstance(value, Tensor):
            self._memo[id(value)] = (value, self._copy_tensor(value))
        elif type(value) in CONTAINER_TYPES:
            self._register_container(value, value if self._in_place else value.copy(), copy_objects)
        elif type(value) is tuple:
            for item in value:
                self._allocate_copies(item, copy_objects)
        elif isinstance(value, torch.jit.ScriptModule):  # its state is in C++, not in `__dict__`
            self._memo[id(value)] = (value, deepcopy(value))
        elif isinstance(value, nn.Module) or (copy_objects and _is_plain_object(value)):
            with suppress(TypeError):  # `object.__new__` rejects types implemented in C
                copy = value if self._in_place else self._get_empty_instance(value)
                self._memo[id(value)] = (value, copy)
                self._register_container(vars(value), vars(copy), copy_objects=isinstance(value, nn.Module))

    def _get_empty_instance(self, original: Any) -> Any:
        _, copy = self._module_copies.get(id(original), (None, None))
        # A parametrization changes the class of its module.
        return copy if type(copy) is type(original) else object.__new__(type(original))

    def _register_container(self, original: Any, copy: Any, copy_objects: bool) -> None:
        contents = original.copy()  # an atomic snapshot, because another thread may be writing to it
        self._memo[id(original)] = (original, copy)
        self.containers.append((copy, contents))
        for item in get_container_values(contents):
            item_type = type(item)
            if item_type in _PRIMITIVE_TYPES:
                continue
            # The fast path is for a module's hook dicts, which are most of a model's containers.
            if item_type in (dict, OrderedDict) and not item and id(item) not in self._memo:
                item_copy = item if self._in_place else item_type()
                self._memo[id(item)] = (item, item_copy)
                self.containers.append((item_copy, ()))
            else:
                self._allocate_copies(item, copy_objects)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Return `function` with copies in its closure and defaults. Its other variables stay shared."""
        self._memo[id(function)] = (function, function)  # ends the recursion if it references itself
        original_cells = function.__closure__ or ()
        cells = tuple(map(self._copy_cell, original_cells))
        defaults = self.get_copy(function.__defaults__)
        if defaults is function.__defaults__ and not any(map(is_not, cells, original_cells)):
            return function
        copy = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__dict__ = function.__dict__
        self._memo[id(function)] = (function, copy)
        return copy

    def _copy_cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # the variable is not bound yet
            # Wrapped in a tuple, so that a parameter in a closure sets `has_pinned_weights`.
            (contents,) = self.get_copy((cell.cell_contents,))
            if contents is not cell.cell_contents:
                return CellType(contents)
        return cell


def _is_plain_object(value: Any) -> bool:
    """Return whether `value` is an instance that can be copied through its `__dict__` alone."""
    value_type = type(value)
    has_dict = value_type.__dictoffset__ != 0
    if not has_dict or isinstance(value, type | Enum | ModuleType):
        return False
    return not (hasattr(value_type, "__del__") or getattr(value_type, "__slots__", None))
