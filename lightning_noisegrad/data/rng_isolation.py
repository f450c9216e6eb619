"""Keeping the random generators that user objects own unchanged while we call those objects."""

import gc
import random
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_MAX_REFERENTS = 1024  # a container with more items holds data, so only its first items are searched
_LEAF_TYPES = (str, bytes, int, float, np.ndarray, torch.Tensor, ModuleType, CodeType)
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@contextmanager
def preserve_generators(roots: Iterable[Any], ignored: Iterable[Any] = ()) -> Iterator[None]:
    """Restore, on exit, each Python, NumPy and PyTorch generator that is reachable from `roots`.

    A dataset, transform, sampler or collate function may share one with the training data. The search does
    not enter the `ignored` objects.
    """
    with ExitStack() as stack:
        for value in iter_reachable(roots, ignored):
            value_type = type(value)  # `isinstance` would run the `__class__` property of a lazy proxy
            if issubclass(value_type, torch.Generator):
                stack.callback(_restore_torch_generator, value, value.get_state())
            elif issubclass(value_type, np.random.BitGenerator):
                stack.callback(setattr, value, "state", value.state)
            elif issubclass(value_type, np.random.RandomState):  # which also caches one normal variate
                stack.callback(value.set_state, value.get_state(legacy=False))
            elif issubclass(value_type, random.Random) and not issubclass(value_type, random.SystemRandom):
                stack.callback(value.setstate, value.getstate())
        yield


def iter_reachable(
    roots: Iterable[Any], ignored: Iterable[Any] = (), follows_classes: bool = True
) -> Iterator[Any]:
    """Yield each object that `roots` refer to, through attributes, containers, closures and user globals.

    With `follows_classes`, the attributes and methods of each object's class are searched too.
    """
    leaf_types = _LEAF_TYPES if follows_classes else (*_LEAF_TYPES, type)
    visited = {id(value): value for value in ignored}  # the references keep the ids unique
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in visited and not issubclass(type(value), leaf_types):
            visited[id(value)] = value
            yield value
            pending += _list_referents(value)[:_MAX_REFERENTS]


def _list_referents(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_list_used_globals(value)]
    if issubclass(type(value), type):
        return [*vars(value).values(), *value.__bases__]
    if type(value) in (list, tuple):
        return list(value[:_MAX_REFERENTS])
    return gc.get_referents(value)


def _list_used_globals(function: FunctionType) -> list[Any]:
    """Return the globals that a user's function names, also as attributes of a module (`utils.RNG`)."""
    if function.__code__.co_filename.startswith((*_LIBRARY_DIRECTORIES, "<frozen")):
        return []
    names = _collect_names(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    modules = [value for value in values if type(value) is ModuleType]
    return values + [vars(module).get(name) for module in modules for name in names]


def _collect_names(code: CodeType) -> set[str]:
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested_code))


def _restore_torch_generator(generator: torch.Generator, state: torch.Tensor) -> None:
    # Setting the state of CUDA's default generator makes cuDNN reseed recurrent dropout.
    if not torch.equal(generator.get_state(), state):
        generator.set_state(state)
