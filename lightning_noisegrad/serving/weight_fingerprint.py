"""Checking that a model has the weights that a detector was fitted on."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from itertools import count, islice

import torch
from torch import Tensor, nn

from lightning_noisegrad.model.compiled_names import strip_compile_wrappers
from lightning_noisegrad.torch_internals import get_tensor_version

_CHUNK_BYTES = 2**20
_MAX_CHUNK_COUNT = 64
_MAX_UNSPLIT_BYTES = 2**12  # A tensor up to this size is part of every chunk.
_IGNORED_BUFFER = "num_batches"  # BatchNorm's counter does not affect the outputs.


def list_weight_tensors(model: nn.Module) -> list[Tensor]:
    """Return the parameters and the buffers of `model`, including non-persistent ones."""
    buffers = (buffer for name, buffer in model.named_buffers() if _IGNORED_BUFFER not in name)
    return [*model.parameters(), *buffers]


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a SHA-256 of the values, which does not depend on their device, layout or precision."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_to_comparable(tensor).contiguous().numpy().data)
    return digest.hexdigest()


def compute_weight_fingerprint(*states: Mapping[str, object]) -> str:
    """Return the hash of the tensors in the state dicts `states`, in the order of their keys.

    Later states override earlier ones, as a checkpoint without its frozen layers does a model's weights.
    """
    return hash_tensors(_merge_states(*states).values())


def are_weights_equal(
    model_state: Mapping[str, object], first: Mapping[str, object], second: Mapping[str, object]
) -> bool:
    """Return whether two state dicts have equal tensors. `model_state` supplies those that one lacks."""
    first_tensors = _merge_states(model_state, first)
    second_tensors = _merge_states(model_state, second)
    return first_tensors.keys() == second_tensors.keys() and all(
        torch.equal(_to_comparable(tensor), _to_comparable(second_tensors[key]))
        for key, tensor in first_tensors.items()
    )


def has_fingerprint(fingerprint: str | list[int], model: nn.Module) -> bool:
    """Return whether the weights of `model` have the `fingerprint` of a saved detector of any format."""
    if not isinstance(fingerprint, str):
        return fingerprint == _compute_format_1_fingerprint(model)
    if fingerprint == compute_weight_fingerprint(model.state_dict()):
        return True
    return fingerprint == hash_tensors(list_weight_tensors(model))  # formats 2 and 3


def _merge_states(*states: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the tensors that affect the outputs, by sorted key. Later states override earlier ones."""
    merged = {strip_compile_wrappers(key): value for state in states for key, value in state.items()}
    items = ((key, merged[key]) for key in sorted(merged) if _IGNORED_BUFFER not in key)
    return {key: value for key, value in items if isinstance(value, Tensor)}


def _to_comparable(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.float32 if tensor.is_floating_point() else torch.int64)


def _compute_format_1_fingerprint(model: nn.Module) -> list[int]:
    """Return a position-weighted sum of the bit patterns of each floating-point tensor."""
    sums = []
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.numel():
            rows = torch.atleast_1d(tensor.detach().float()).view(torch.int32).unsqueeze(1).flatten(1)
            row_sums = rows.sum(1) + 3 * rows[:, ::7].sum(1)
            row_weights = torch.arange(1, len(rows) + 1, device=rows.device)
            sums.append(int((row_sums * row_weights).sum()))
    return sums


class WeightChecksum:
    """A cheap check that tensors have not changed since it was created.

    PyTorch's version counters detect all in-place edits but those through `.data`. For those, the bytes are
    divided into chunks of about 1 MiB, each with a slice of every tensor. Each scored input verifies the
    CRC-32 of the next chunk.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._metadata = _get_tensor_metadata(tensors)
        dense_tensors = [tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel()]
        byte_views = [_view_as_bytes(tensor) for tensor in dense_tensors]
        chunk_count = min(_MAX_CHUNK_COUNT, 1 + sum(map(len, byte_views)) // _CHUNK_BYTES)
        slices_by_tensor = [
            view.tensor_split(chunk_count) if len(view) > _MAX_UNSPLIT_BYTES else [view] * chunk_count
            for view in byte_views
        ]
        self._chunks = list(zip(*slices_by_tensor, strict=True))
        self._checksums = [_compute_crc32(chunk) for chunk in self._chunks]
        self._check_counter = count()

    def is_unchanged(self, tensors: list[Tensor], input_count: int) -> bool:
        """Return whether the metadata of `tensors` and the next `input_count` chunks are unchanged."""
        if _get_tensor_metadata(tensors) != self._metadata:
            return False
        chunk_count = len(self._chunks)
        check_numbers = islice(self._check_counter, min(input_count, chunk_count))
        indices = (number % chunk_count for number in check_numbers)
        return all(_compute_crc32(self._chunks[index]) == self._checksums[index] for index in indices)


def _get_tensor_metadata(tensors: list[Tensor]) -> list[tuple]:
    metadata = []
    for tensor in tensors:
        if tensor.layout == torch.strided:
            version = None if tensor.is_inference() else get_tensor_version(tensor)
            metadata.append((tensor.data_ptr(), tensor.stride(), tensor.shape, tensor.dtype, version))
    return metadata


def _view_as_bytes(tensor: Tensor) -> Tensor:
    """Return a uint8 view of the memory from the first element of `tensor` to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)


def _compute_crc32(byte_slices: tuple[Tensor, ...]) -> int:
    device = byte_slices[0].device
    return zlib.crc32(torch.cat([byte_slice.to(device) for byte_slice in byte_slices]).cpu().numpy())
