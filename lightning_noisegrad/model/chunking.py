"""Memory budgets, and splitting a computation into chunks that fit one."""

import math
import re
from collections.abc import Callable

import torch

# All in bytes.
_CPU_BUDGET = 384 * 2**20
_MAX_DEFAULT_GPU_BUDGET = 8 * 2**30
_MIN_TRAINING_GPU_BUDGET = 256 * 2**20
_CPU_CACHE_BYTES = 48 * 2**20

_GPU_MEMORY_DIVISOR = 4  # the default budget is at most a quarter of the GPU's memory
_RESIDENT_BUDGET_DIVISOR = 4  # resident tensors take at most a quarter of a chunk's budget
_RESIDENT_FREE_MEMORY_DIVISOR = 8  # and an eighth of the free memory, since training may need more later
# The CPU allocator, cuBLAS, cuDNN and MPS each raise a plain RuntimeError with a different message.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "DefaultCPUAllocator|bad_alloc|could not allocate|out of memory|ALLOC(ATION)?_FAILED|Invalid buffer size"
)


def compute_max_chunk_size(
    row_bytes: float, memory_budget_bytes: int, device: torch.device, min_cpu_chunk_size: int
) -> int:
    """Return how many rows of `row_bytes` each fit in `memory_budget_bytes`, and at least 1.

    On a CPU a chunk is also limited to the cache size, but not below `min_cpu_chunk_size`, which amortizes
    the fixed cost of a pass.
    """
    chunk_size = max(1, int(memory_budget_bytes / row_bytes))
    if device.type != "cpu":
        return chunk_size
    rows_in_cache = int(_CPU_CACHE_BYTES / row_bytes)
    return min(chunk_size, max(min_cpu_chunk_size, rows_in_cache))


def get_default_memory_budget(device: torch.device) -> int:
    """Return the bytes that one chunk may use on `device` if no training peak has been measured."""
    if device.type != "cuda":
        return _CPU_BUDGET
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return min(_MAX_DEFAULT_GPU_BUDGET, total_bytes // _GPU_MEMORY_DIVISOR)


def compute_resident_budget(memory_budget_bytes: int, device: torch.device) -> int:
    """Return the bytes that may stay on `device` between evaluations, where they add to training's peak."""
    budget_bytes = memory_budget_bytes // _RESIDENT_BUDGET_DIVISOR
    if device.type != "cuda":
        return budget_bytes
    free_bytes, _ = torch.cuda.mem_get_info(device)  # excludes what the allocator has reserved for training
    return min(budget_bytes, free_bytes // _RESIDENT_FREE_MEMORY_DIVISOR)


class MemoryBudgetTracker:
    """Measures the CUDA memory that a training step frees, which an evaluation can use.

    PyTorch has one peak counter, and evaluations raise it too. The tracker ignores a peak that they set.
    """

    def __init__(self) -> None:
        self._training_peak_bytes = 0
        self._peak_after_evaluation_bytes = 0

    def measure_budget(self, device: torch.device) -> int | None:
        """Return the training peak minus the bytes now allocated, or None if `device` is not a CUDA GPU."""
        if device.type != "cuda":
            return None
        peak_bytes = torch.cuda.max_memory_allocated(device)
        if peak_bytes != self._peak_after_evaluation_bytes:
            self._training_peak_bytes = peak_bytes
        return max(_MIN_TRAINING_GPU_BUDGET, self._training_peak_bytes - torch.cuda.memory_allocated(device))

    def record_evaluation_peak(self, device: torch.device) -> None:
        """Store the peak after an evaluation, so that `measure_budget` does not attribute it to training."""
        if device.type == "cuda":
            self._peak_after_evaluation_bytes = torch.cuda.max_memory_allocated(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on any backend."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return _OUT_OF_MEMORY_PATTERN.search(str(error)) is not None


def map_chunks[T](function: Callable[[slice], T], row_count: int, chunk_size: int) -> list[T]:
    """Call `function` on consecutive, evenly sized slices of `row_count` rows, and return the results.

    A slice has at most `chunk_size` rows. After an out-of-memory error it is retried at half its size.
    """
    results: list[T] = []
    start = 0
    while start < row_count:
        remaining_rows = row_count - start
        remaining_chunks = math.ceil(remaining_rows / chunk_size)
        size = math.ceil(remaining_rows / remaining_chunks)
        try:
            results.append(function(slice(start, start + size)))
            start += size
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            chunk_size = size // 2
    return results
