"""Thread-safe overrides of PyTorch's process-wide settings.

Each decorated name is a reusable context manager: write `with force_eager:`, without a call.
"""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from lightning_noisegrad.torch_internals import bypass_activation_checkpointing, override_attribute


class RefCountedContext:
    """A reentrant context manager that all threads share.

    The first `__enter__` enters `create_context()`, and the last `__exit__` exits it.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._create_context = create_context
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._depth_by_thread: Counter[int] = Counter()

    @property
    def is_entered(self) -> bool:
        """Whether the current thread is inside the context."""
        return self._depth_by_thread[threading.get_ident()] > 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth_by_thread:
                self._exit_stack.enter_context(self._create_context())
            self._depth_by_thread[threading.get_ident()] += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth_by_thread -= Counter([threading.get_ident()])  # also drops a count of zero
            if not self._depth_by_thread:
                self._exit_stack.close()


@RefCountedContext
def force_eager() -> AbstractContextManager[Any]:
    """Bypass `torch.compile`, under which hooks do not run and second derivatives raise."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and importing it takes a second
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@RefCountedContext
def disable_cudnn() -> AbstractContextManager[Any]:
    """Disable cuDNN, which does not support the backward pass of a recurrent layer in eval mode."""
    return override_attribute(torch.backends.cudnn, "enabled", False)


@RefCountedContext
@contextmanager
def disable_determinism() -> Iterator[None]:
    """Allow nondeterministic algorithms.

    Evaluations differentiate layers that training may not, and some have no deterministic GPU gradient.
    """
    with ExitStack() as stack:
        if torch.are_deterministic_algorithms_enabled():
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(False)
        yield


@RefCountedContext
@contextmanager
def suppress_vmap_warnings() -> Iterator[None]:
    """Ignore the warning that `vmap` gives when it loops over an operation without a batching rule."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


@RefCountedContext
def disable_activation_checkpointing() -> AbstractContextManager[None]:
    """Run checkpointed blocks directly, in the threads that enter this context.

    Recomputation in the backward pass would use other weights and would not be recorded. Chunking bounds the
    memory instead.
    """
    return bypass_activation_checkpointing(lambda: disable_activation_checkpointing.is_entered)
