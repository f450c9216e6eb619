"""Recording of the loss gradient at the model's outputs during the user's training steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_noisegrad.adapter.batch_unpacking import get_batch_tensors
from lightning_noisegrad.adapter.call_interception import intercept_calls
from lightning_noisegrad.adapter.step_tracer import (
    count_module_parameters,
    extract_candidate_outputs,
    find_parameterized_modules,
)
from lightning_noisegrad.tasks.classification import has_zero_sum

_MAX_STEP_COUNT = 6  # the number of recent traced steps that are kept
_MAX_SAMPLE_COUNT = 256  # for each output
_MAX_ELEMENT_COUNT = 2**18  # for each output, unless a single sample has more


@dataclass(frozen=True)
class OutputGradient:
    """One module output in one training step, with its gradient. Holds the first samples, on the CPU."""

    module_name: str
    output: Tensor
    gradient: Tensor
    label_candidates: dict[str, Tensor]  # the batch's tensors that have the output's batch size

    @property
    def is_softmax_gradient(self) -> bool:
        """Whether the gradient sums to zero along dimension 1 or the last, as it does before a softmax."""
        class_dims = {-1, min(1, self.gradient.ndim - 1)}
        return any(
            has_zero_sum(self.gradient, dim).all() and self.gradient.shape[dim] > 1 for dim in class_dims
        )


def should_trace_step(step_number: int) -> bool:
    """Return whether `step_number` is 2ᵏ or 3 · 2ᵏ: 1, 2, 3, 4, 6, 8, 12 and so on.

    With this geometric schedule the cost is negligible, and the last few steps span most of the training.
    """
    return bin(step_number).rstrip("0") in ("0b1", "0b11")


@contextmanager
def record_output_gradients(
    root: nn.Module, batch: Any, history: list[list[OutputGradient]]
) -> Iterator[None]:
    """Record the training step on `batch`, which runs inside the context, without changing its results.

    If any gradient was recorded, append the step's list to `history` and drop the oldest steps from it.
    """
    recorder = _GradientRecorder(root, batch)
    with intercept_calls(recorder.modules, recorder.record_call, recorder.record_return):
        yield
    if recorder.gradients:
        history.append(recorder.gradients)
        del history[:-_MAX_STEP_COUNT]


class _GradientRecorder:
    """Registers gradient hooks on the outputs of the calls that may be the model's."""

    def __init__(self, root: nn.Module, batch: Any) -> None:
        self.modules = find_parameterized_modules(root)
        self.gradients: list[OutputGradient] = []
        self._root = root
        self._batch_tensors = get_batch_tensors(batch)
        self._call_stack: list[str] = []

    def record_call(self, name: str, arguments: Any) -> None:
        """Push the call, unless it is the root's, so that the root's children count as outermost too."""
        if name:
            self._call_stack.append(name)

    def record_return(self, name: str, result: Any) -> None:
        """Hook the outputs of an outermost call, or of a module that has most of the parameters."""
        if self._call_stack:
            self._call_stack.pop()
        is_outermost = not self._call_stack
        if is_outermost or self._has_most_parameters(name):
            for output in extract_candidate_outputs(result).values():
                if output.requires_grad and len(output):
                    self._register_hook(name, output)

    def _has_most_parameters(self, name: str) -> bool:
        return 2 * count_module_parameters(self.modules[name]) > count_module_parameters(self._root)

    def _register_hook(self, name: str, output: Tensor) -> None:
        sample_count = max(1, min(_MAX_SAMPLE_COUNT, _MAX_ELEMENT_COUNT // output[0].numel()))
        label_candidates = {}
        for key, tensor in self._batch_tensors.items():
            if tensor.numel() == len(output):  # the output may be flattened over positions
                tensor = tensor.reshape(-1, 1)
            if len(tensor) == len(output):
                label_candidates[key] = _copy_first_samples(tensor, sample_count)
        output_copy = _copy_first_samples(output, sample_count).float()
        output.register_hook(partial(self._record_gradient, name, output_copy, label_candidates))

    def _record_gradient(
        self, name: str, output: Tensor, label_candidates: dict[str, Tensor], gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        gradient = _copy_first_samples(gradient, len(output)).float()
        if gradient.isfinite().all() and gradient.any():
            self.gradients.append(OutputGradient(name, output, gradient, label_candidates))


def _copy_first_samples(tensor: Tensor, sample_count: int) -> Tensor:
    return tensor.detach().as_subclass(Tensor)[:sample_count].to("cpu", copy=True)
