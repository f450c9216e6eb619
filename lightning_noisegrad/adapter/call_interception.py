"""Interception of the calls of a live module, without storing anything on it.

A hook or an instance attribute would be inherited by a `deepcopy` and would break `pickle`. So the method is
replaced on the module's class, and the replacement looks the instance up in a table of listeners.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import nn

from lightning_noisegrad.torch_internals import override_class_attribute


@dataclass(frozen=True)
class _Listener:
    module_name: str
    thread_id: int
    on_call: Callable[[str, Any], None]
    on_return: Callable[[str, Any], None]


_LOCK = threading.Lock()
_LISTENERS: dict[tuple[int, str], tuple[_Listener, ...]] = {}  # by module id and method name
_PATCHES: dict[tuple[type, str], ExitStack] = {}  # by class and method name
_PATCH_USER_COUNTS: Counter[tuple[type, str]] = Counter()


@contextmanager
def intercept_calls(
    modules: Mapping[str, nn.Module],
    on_call: Callable[[str, Any], None],
    on_return: Callable[[str, Any], None],
) -> Iterator[None]:
    """Run `on_call(name, (args, kwargs))` and `on_return(name, result)` around this thread's calls.

    `modules` maps names to modules, and the root module has the name "". If a call raises, its `result` is
    None. Calls inside a compiled graph are not reported.
    """
    with ExitStack() as stack:
        for name, module in modules.items():
            # Steps often call `self.forward(x)`, which bypasses `__call__`.
            is_root_forward = name == "" and "forward" not in vars(module)
            method_name = "forward" if is_root_forward else "__call__"
            listener = _Listener(name, threading.get_ident(), on_call, on_return)
            stack.enter_context(_register_listener(module, method_name, listener))
        yield


@contextmanager
def _register_listener(module: nn.Module, method_name: str, listener: _Listener) -> Iterator[None]:
    patch_key = type(module), method_name
    listener_key = id(module), method_name
    with _LOCK:
        if patch_key not in _PATCHES:
            _PATCHES[patch_key] = ExitStack()
            replacement = _build_interceptor(*patch_key)
            _PATCHES[patch_key].enter_context(override_class_attribute(*patch_key, replacement))
        _PATCH_USER_COUNTS[patch_key] += 1
        _LISTENERS[listener_key] = (*_LISTENERS.get(listener_key, ()), listener)
    try:
        yield
    finally:
        with _LOCK:
            remaining = tuple(other for other in _LISTENERS.pop(listener_key) if other is not listener)
            if remaining:
                _LISTENERS[listener_key] = remaining
            _PATCH_USER_COUNTS[patch_key] -= 1
            if not _PATCH_USER_COUNTS[patch_key]:
                del _PATCH_USER_COUNTS[patch_key]
                _PATCHES.pop(patch_key).close()


def _build_interceptor(module_class: type, method_name: str) -> Callable[..., Any]:
    original = getattr(module_class, method_name)

    @wraps(original, updated=())
    def intercept_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass has its own interceptor, so a call through `super()` must not be reported again.
        if torch.compiler.is_compiling() or type(module) is not module_class:
            return original(module, *args, **kwargs)
        registered = _LISTENERS.get((id(module), method_name), ())
        listeners = [listener for listener in registered if listener.thread_id == threading.get_ident()]
        for listener in listeners:
            listener.on_call(listener.module_name, (args, kwargs))
        result = None
        try:
            result = original(module, *args, **kwargs)
            return result
        finally:
            for listener in listeners:
                listener.on_return(listener.module_name, result)

    return intercept_call
