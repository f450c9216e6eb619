"""Counting, on a CPU, the kernel launches and host syncs that a computation would have on a GPU."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_SYNCING_METHODS = {
    *("cpu", "item", "tolist", "numpy", "nonzero", "unique", "equal"),
    *("__bool__", "__float__", "__int__"),
}


class DeviceWorkCounter:
    """The marked tensors, and all that is computed from them while counting, are "on the device".

    Attributes:
        counts: The number of "launches", of "host syncs", and of calls of the counted functions.
    """

    def __init__(self):
        self.counts = Counter()
        self.device_storages = WeakIdKeyDictionary()  # used as a set
        self._exit_stack = ExitStack()

    def mark_on_device(self, values):
        """Treat the tensors in the nested `values` as device tensors."""
        self.device_storages.update(dict.fromkeys(_list_storages(values), True))

    def is_on_device(self, values):
        """Return whether any tensor in the nested `values` is a device tensor."""
        return any(storage in self.device_storages for storage in _list_storages(values))

    def start_counting(self, functions):
        """Count until `stop_counting`, also the calls of `functions`: pairs of owner and name, by key."""
        for key, (owner, name) in functions.items():
            self._exit_stack.enter_context(
                mock.patch.object(owner, name, self._wrap_function(key, owner, name))
            )
        self._exit_stack.enter_context(_LaunchMode(self))
        self._exit_stack.enter_context(_HostSyncMode(self))

    def stop_counting(self):
        """End the counting, if it has started."""
        self._exit_stack.close()

    @contextmanager
    def pause_counting(self):
        """Leave the work of the block out of `counts`. Its outputs are still device tensors."""
        counts_before = Counter(self.counts)
        yield
        self.counts = counts_before

    def _wrap_function(self, key, owner, name):
        function = getattr(owner, name)

        def count_call(*args, **kwargs):
            self.counts[key] += 1
            return function(*args, **kwargs)

        return count_call


class _LaunchMode(TorchDispatchMode):
    def __init__(self, counter):
        super().__init__()
        self._counter = counter

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if self._counter.is_on_device((args, kwargs)):
            self._counter.mark_on_device(output)
            if not func.is_view:
                self._counter.counts["launches"] += 1
        return output


class _HostSyncMode(TorchFunctionMode):
    def __init__(self, counter):
        super().__init__()
        self._counter = counter

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        is_download = func.__name__ == "to" and "cpu" in args[1:] and "non_blocking" not in kwargs
        if (func.__name__ in _SYNCING_METHODS or is_download) and self._counter.is_on_device(args[0]):
            self._counter.counts["host syncs"] += 1
            if func.__name__ in ("cpu", "to"):  # on a CPU these return their input, which stays marked
                output = output.clone()
                del self._counter.device_storages[_get_storage(output)]
        return output


def _list_storages(values):
    return [_get_storage(leaf) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _get_storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()
