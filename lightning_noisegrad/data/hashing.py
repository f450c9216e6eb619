"""Content hashes that identify an input regardless of its batch, its order or its trailing padding."""

from functools import lru_cache, reduce

import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator


def hash_rows(inputs: Inputs) -> Tensor:
    """Return one int64 hash for each row: a weighted sum of its values' bit patterns, modulo 2^64.

    Zeros contribute nothing, so trailing padding does not change the hash.
    """
    mask = inputs.padding_mask
    device = inputs.main_tensor.device
    tensor_hashes = []
    for tensor_index, tensor in enumerate(inputs.tensors):
        if mask is not None and tensor.shape == mask.shape:
            tensor = tensor * mask
        bits = tensor.float().view(torch.int32) if tensor.is_floating_point() else tensor
        row_size = bits.shape[1:].numel()
        bits = bits.reshape(len(inputs), row_size)
        if bits.dtype != torch.int32:  # which the product promotes without a copy
            bits = bits.long()
        # Rounding the count up to a power of two lets rows of similar size share a cache entry.
        coefficients = _get_hash_coefficients(tensor_index, 1 << row_size.bit_length(), bits.device)
        tensor_hashes.append((bits * coefficients[:row_size]).sum(1).to(device))
    return reduce(torch.add, tensor_hashes)


def find_hash_indices(hashes: Tensor, known_hashes: Tensor) -> Tensor:
    """Return the index of each of `hashes` in `known_hashes`, or -1 where it is absent."""
    sorted_hashes, sort_indices = known_hashes.sort()
    indices = torch.searchsorted(sorted_hashes, hashes).clamp_max(len(sorted_hashes) - 1)
    return sort_indices[indices].masked_fill(sorted_hashes[indices] != hashes, -1)


@lru_cache(maxsize=8)
def _get_hash_coefficients(tensor_index: int, count: int, device: torch.device) -> Tensor:
    """Return `count` pseudorandom odd int64 values, which are the same on every device."""
    generator = create_generator("cpu", tensor_index)
    return (torch.randint(2**62, (count,), generator=generator) * 2 + 1).to(device)
