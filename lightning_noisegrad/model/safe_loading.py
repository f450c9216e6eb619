"""Loading any file of `torch.save` with `weights_only=True`, so that no code from the file runs.

NumPy values, paths and a few plain containers are restored. Every other class or function that PyTorch
would reject is replaced by a placeholder, so that objects among the hyper-parameters do not prevent loading
the weights.
"""

import io
import os
import pickle
import pickletools
import threading
import zipfile
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, cast

import numpy as np
import torch

from lightning_noisegrad.torch_internals import is_blocked_pickle_module

# PyTorch's allowlist is global to the process.
_ALLOWLIST_LOCK = threading.Lock()
_NESTED_CLASS = "a nested class"
# Listing the common container classes here saves reading the file again. See `Placeholders.adapt_to_error`.
_CONTAINER_TYPES: dict[str, type] = {"collections.defaultdict": OrderedDict, "collections.deque": list}


class Placeholders:
    """The placeholders of one file: a class for each rejected global, and the instances of those classes.

    PyTorch's unpickler adds items only to plain dicts and lists. So an instance of a subclass of either is
    replaced by an `OrderedDict` or a list with the same items.
    """

    def __init__(self, global_names: Iterable[str]) -> None:
        self._container_types = dict(_CONTAINER_TYPES)
        # The placeholder is stored too, so that no other object can get its id.
        self._created_by_id: dict[int, tuple[Any, str]] = {}
        self._classes = {name: self._create_class(name) for name in (*global_names, _NESTED_CLASS)}

    def get_globals(self) -> dict[str, Any]:
        """Return the replacement for each rejected global, by its full name."""
        # Pickle protocol 2 stores the class `Outer.Inner` as `getattr(Outer, "Inner")`.
        if "builtins.getattr" in self._classes:
            return {**self._classes, "builtins.getattr": lambda *_: self._classes[_NESTED_CLASS]}
        return dict(self._classes)

    def adapt_to_error(self, error: pickle.UnpicklingError) -> bool:
        """If `error` says that a placeholder cannot take items, make it a container and return True."""
        message = str(error)
        for name, placeholder_class in self._classes.items():
            if name not in self._container_types and f"but got {placeholder_class}" in message:
                self._container_types[name] = OrderedDict if "SETITEM" in message else list
                self._created_by_id = {id(cls): (cls, key) for key, cls in self._classes.items()}
                return True
        return False

    def find_names(self, value: Any) -> set[str]:
        """Return the names of the globals that were replaced in `value`, or in anything that it contains."""
        names = set()
        visited_ids = set()
        pending = [value]
        while pending:
            item = pending.pop()
            if id(item) in visited_ids:
                continue
            visited_ids.add(id(item))
            if id(item) in self._created_by_id:
                names.add(self._created_by_id[id(item)][1])
            else:
                pending.extend(_list_children(item))
        return names

    def _create_class(self, name: str) -> type:
        def create_instance(cls: type, *args: Any) -> Any:
            container_type = self._container_types.get(name)
            instance: Any = container_type() if container_type else object.__new__(cls)
            self._created_by_id[id(instance)] = instance, name
            return instance

        methods = {"__new__": create_instance, "__setstate__": lambda instance, state: None}
        placeholder_class = type(f"Placeholder[{name}]", (), methods)
        self._created_by_id[id(placeholder_class)] = placeholder_class, name
        return placeholder_class


def load_with_placeholders(file: IO[bytes], device: str) -> tuple[Any, Placeholders]:
    """Return the object in the seekable `file`, with its tensors on `device`, and the placeholders in it."""
    with _ALLOWLIST_LOCK:
        rejected_names = _list_rejected_globals(file)
        if any(is_blocked_pickle_module(name.rpartition(".")[0]) for name in rejected_names):
            file = _rename_blocked_globals(file)
            rejected_names = _list_rejected_globals(file)
        restorable_globals = _get_restorable_globals()
        placeholders = Placeholders((rejected_names | _CONTAINER_TYPES.keys()) - restorable_globals.keys())
        with _use_allowlist(placeholders.get_globals() | restorable_globals):
            while True:
                file.seek(0)
                try:
                    return torch.load(file, map_location=device, weights_only=True), placeholders
                except pickle.UnpicklingError as error:
                    if not placeholders.adapt_to_error(error):
                        raise


@contextmanager
def _use_allowlist(replacements: Mapping[str, Any]) -> Iterator[None]:
    """Allow `replacements` under their names, and restore PyTorch's allowlist afterwards."""
    original_entries = torch.serialization.get_safe_globals()
    # A library may have allowed these classes, but the unpickler cannot add items to their instances.
    kept_entries = [entry for entry in original_entries if entry not in (defaultdict, deque)]
    _set_allowlist([*kept_entries, *((value, name) for name, value in replacements.items())])
    try:
        yield
    finally:
        _set_allowlist(original_entries)


def _set_allowlist(entries: list[Any]) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(entries)


def _rename_blocked_globals(file: IO[bytes]) -> IO[bytes]:
    """Return a copy of the archive `file` in which globals of modules such as `os` can have placeholders.

    PyTorch rejects those modules by name, before it consults the allowlist. Nothing is imported from them.
    """
    renamed_file = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(renamed_file, "w") as destination:
        for member_name in source.namelist():
            content = bytearray(source.read(member_name))
            operations = list(pickletools.genops(bytes(content))) if member_name.endswith("/data.pkl") else []
            for opcode, argument, offset in reversed(operations):
                if opcode.name == "GLOBAL" and is_blocked_pickle_module(str(argument).split()[0]):
                    name_offset = cast(int, offset) + 1
                    content[name_offset:name_offset] = b"blocked."
            destination.writestr(member_name, content)
    return renamed_file


def _list_rejected_globals(file: IO[bytes]) -> set[str]:
    if not zipfile.is_zipfile(file):  # `torch.load` then reads the format from before 1.6, or says why not.
        return set()
    file.seek(0)
    return set(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def _get_restorable_globals() -> dict[str, Any]:
    """Return the classes and functions that only construct data, by the names under which they are saved."""
    dtype_classes = [getattr(np.dtypes, name) for name in np.dtypes.__all__]
    classes = [bytes, frozenset, Namespace, SimpleNamespace, np.ndarray, np.dtype, *dtype_classes]
    restorable: dict[str, Any] = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and NumPy 2
        restorable[f"{module}._reconstruct"] = _create_empty_array
        restorable[f"{module}.scalar"] = np.float64().__reduce__()[0]
    for module in ("pathlib", "pathlib._local"):  # The second is that of Python 3.13.
        # The concrete path class of another operating system cannot be instantiated.
        restorable[f"{module}.PosixPath"] = Path if os.name == "posix" else PurePosixPath
        restorable[f"{module}.WindowsPath"] = Path if os.name == "nt" else PureWindowsPath
        restorable[f"{module}.PurePosixPath"] = PurePosixPath
        restorable[f"{module}.PureWindowsPath"] = PureWindowsPath
    return restorable


def _create_empty_array(*_: Any) -> np.ndarray:
    """Return the array that `__setstate__` then fills. A subclass, such as `np.matrix`, becomes an array."""
    return np.empty(0)


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(value.flat)
    return list(getattr(value, "__dict__", {}).values()) if not isinstance(value, type) else []
