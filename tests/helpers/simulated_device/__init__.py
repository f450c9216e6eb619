"""A second device, "sim", that computes on the CPU and enforces an accelerator's restrictions.

Importing this package patches PyTorch permanently, so it needs a separate process: `pytest --simulate`. The
device reaches no branch that tests for "cuda" by name, has no cuDNN, streams or memory accounting, and has
only those limitations of Apple's MPS that `rules.py` lists.
"""

from tests.helpers.simulated_device.backend import DEVICE, install_hook, kernel_call_counts
from tests.helpers.simulated_device.rules import build_strategy, simulate_mps, simulate_tf32

__all__ = ["DEVICE", "build_strategy", "install_hook", "kernel_call_counts", "simulate_mps", "simulate_tf32"]
