"""Measuring the run time and the peak memory of functions that take no arguments."""

import os
import statistics
import time
from contextlib import suppress

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.shared.environment import DEVICE

MIN_ROUND_SECONDS = 0.03  # a faster function is repeated within a round
MAX_REPEATS_PER_ROUND = 50
MATMUL_OPERATOR_SUBSTRINGS = ("mm", "convolution", "rnn", "attention")

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise the profiler logs every start and stop
# Freeing one large block makes glibc keep its heap, as it does in any process that has trained a model.
torch.empty(31 * 2**20, dtype=torch.uint8)


def read_synchronized_clock():
    """Wait for the device's queued work, and return `time.perf_counter()`."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function):
    start = read_synchronized_clock()
    function()
    return read_synchronized_clock() - start


def measure_interleaved(functions, round_count=5):
    """Return `{name: seconds in each round}`. After one warm-up call, each round times all `functions`."""
    repeat_counts = {
        name: max(1, min(MAX_REPEATS_PER_ROUND, int(MIN_ROUND_SECONDS / measure_seconds(function))))
        for name, function in functions.items()
    }
    times = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            times[name].append(
                statistics.median(measure_seconds(function) for _ in range(repeat_counts[name]))
            )
    return times


def select_fastest(functions, input_counts=None):
    """Return the key of the fastest of `functions`, per input if `input_counts` is given.

    Each is repeated for about a second, at most 8 times, and its minimum counts.
    """
    times = {}
    for key, function in functions.items():
        with suppress(RuntimeError):  # vmap does not support every model
            first_seconds = measure_seconds(function)
            repeat_count = min(8, int(1 / first_seconds))
            min_seconds = min([first_seconds, *(measure_seconds(function) for _ in range(repeat_count))])
            times[key] = min_seconds / (input_counts[key] if input_counts else 1)
    return min(times, key=times.get)


def compute_ratios(numerators, denominators):
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def format_ratios(ratios):
    """Format the median and the range, as in "3.2x (2.9 to 3.4)"."""
    return f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"


class _MatmulTimer(TorchDispatchMode):
    """Accumulates the time in matrix products, convolutions, RNN kernels and attention kernels."""

    seconds = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        start = read_synchronized_clock()
        output = func(*args, **kwargs or {})
        elapsed = read_synchronized_clock() - start
        if any(substring in func.__name__ for substring in MATMUL_OPERATOR_SUBSTRINGS):
            self.seconds += elapsed
        return output


def measure_matmul_fraction(function, total_seconds):
    """Return the fraction of `total_seconds` that `function` spends in matrix products and convolutions."""
    times = []
    for _ in range(1 if total_seconds > 3 else 2):
        with _MatmulTimer() as timer:
            function()
        times.append(timer.seconds)
    return min(times) / total_seconds


def measure_peak_megabytes(function):
    """Return the peak of the tensor memory that `function` allocates, in MiB."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    allocated_bytes = torch.tensor([event.nbytes() for event in events]).cumsum(0)
    return int(allocated_bytes.max()) / 2**20
