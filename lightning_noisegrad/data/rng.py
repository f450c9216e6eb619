"""Seeded random number generation that leaves the state of the global generators unchanged."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

_GLOBAL_RNG_LOCK = threading.RLock()


def create_generator(device: torch.device | str, *keys: int) -> torch.Generator:
    """Return a new generator on `device`, seeded from `keys`. Different tuples give independent streams."""
    seed = np.random.SeedSequence([len(keys), *(key % 2**64 for key in keys)]).generate_state(1)
    return torch.Generator(device).manual_seed(int(seed[0]))


@contextmanager
def use_global_seed(seed: int, device: torch.device, draws_on_device: bool = False) -> Iterator[None]:
    """Seed the global Python, NumPy and PyTorch generators inside the block, and restore them on exit.

    This is for user code, which takes no generator argument. The default generator of a CUDA `device` is
    always seeded. That of another accelerator is seeded only if `draws_on_device` is true.
    """
    with _GLOBAL_RNG_LOCK, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            # After any `set_rng_state`, cuDNN reseeds recurrent dropout, which would change training.
            device_index = torch.empty(0, device=device).device.index
            cuda_generator = torch.cuda.default_generators[device_index]
            stack.callback(cuda_generator.graphsafe_set_state, cuda_generator.graphsafe_get_state())
            cuda_generator.graphsafe_set_state(create_generator(device, seed))
        elif device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(_restore_state_if_changed, backend, device, backend.get_rng_state(device))
            if draws_on_device:
                backend.set_rng_state(create_generator(device, seed).get_state(), device)
        yield


def _restore_state_if_changed(backend: Any, device: torch.device, state: torch.Tensor) -> None:
    if not torch.equal(backend.get_rng_state(device), state):
        backend.set_rng_state(state, device)
