"""Copying weights and checkpoints to host memory, so that training cannot change them."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor


def copy_to_host[T](value: T, immutable_tensors: Any = ()) -> T:
    """Return a deep copy of `value`, with the dense tensors of its mappings, lists and tuples on the CPU.

    Tied tensors stay tied. It waits for each CUDA device only once.

    Args:
        value: A state dict or a checkpoint.
        immutable_tensors: An earlier result of this function, whose tensors are shared and not copied.
    """
    memo: dict[int, Any] = {id(tensor): tensor for tensor in _iter_dense_tensors(immutable_tensors)}
    copies: dict[Any, Tensor] = {}
    cuda_devices = set()
    for tensor in _iter_dense_tensors(value):
        if id(tensor) in memo:
            continue
        key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
        memo[id(tensor)] = copies[key]
        if tensor.is_cuda:
            cuda_devices.add(tensor.device)
    for device in cuda_devices:
        torch.cuda.current_stream(device).synchronize()
    return deepcopy(value, memo)


def _iter_dense_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_dense_tensors(item)
