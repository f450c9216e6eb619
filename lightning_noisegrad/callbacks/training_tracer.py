"""What we observe of the training steps: their number, their loss, and the gradient at the model's output."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.adapter.batch_unpacking import get_batch_tensors
from lightning_noisegrad.adapter.gradient_tracer import (
    OutputGradient,
    record_output_gradients,
    should_trace_step,
)
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.callbacks.training_loss import TrainingLossMeter
from lightning_noisegrad.data.tensor_tree import infer_batch_size
from lightning_noisegrad.evaluation.validation_accumulator import compute_mean_loss
from lightning_noisegrad.model.distributed import Collective


class TrainingTracer:
    """Traces a few steps between two evaluations, and changes nothing in them.

    Attributes:
        gradients: Those of the latest traced steps, from which the task can be inferred.
    """

    def __init__(self, module: nn.Module, has_explicit_task: bool) -> None:
        self.gradients: list[list[OutputGradient]] = []
        self._module = module
        self._has_explicit_task = has_explicit_task
        self._loss_meter = TrainingLossMeter(module)
        self._tracing = ExitStack()
        self._step_count = 0  # since the last evaluation
        self._batch_size = 0
        self._get_totals_by_rank: Callable[[], list[tuple[int, Tensor]]] = list

    def start_step(self, batch: Any, adapter: ModelAdapter | None) -> None:
        """Trace the coming step if it is due. `adapter` is the latest one, if a validation has run."""
        step_number = self._step_count + 1
        if adapter and self._loss_meter.should_sample(adapter, step_number):
            self._tracing.enter_context(self._loss_meter.sample_step(adapter, batch))
        is_task_known = self._has_explicit_task or (adapter is not None and adapter.is_final)
        if is_task_known or not should_trace_step(step_number):
            return
        if get_batch_tensors(batch) and not lightning_internals.is_compiled(self._module):
            self._tracing.enter_context(record_output_gradients(self._module, batch, self.gradients))

    def stop_tracing(self) -> None:
        """End the trace of the current step, if there is one."""
        self._tracing.close()

    def count_step(self, batch: Any) -> None:
        """Count a finished step. The first batch after an evaluation gives the size of all."""
        if self._step_count == 0:
            self._batch_size = infer_batch_size(batch)
        self._step_count += 1

    def send_totals(self, adapter: ModelAdapter | None, collective: Collective) -> None:
        """Send this rank's totals with the next operation of `collective`, for `pop_totals`."""
        totals = self._step_count * self._batch_size, self._loss_meter.compute_loss_totals(adapter)
        self._get_totals_by_rank = collective.defer_all_gather(totals)

    def pop_totals(self) -> tuple[int, float | None]:
        """Return the inputs that all ranks trained on since the last call, and their mean loss if known.

        `send_totals` must come first.
        """
        totals_by_rank = self._get_totals_by_rank()
        self._step_count = 0
        self._loss_meter.clear_samples()
        input_counts, loss_totals = zip(*totals_by_rank, strict=True)
        return sum(input_counts), compute_mean_loss(loss_totals)
