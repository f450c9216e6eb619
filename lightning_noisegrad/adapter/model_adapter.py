"""The `ModelAdapter`, through which the package reads the user's batches and calls the user's model."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_noisegrad.adapter.batch_unpacking import Unpack, get_batch_tensors
from lightning_noisegrad.adapter.label_inference import to_label_tensor
from lightning_noisegrad.adapter.loss_tracer import TracedLoss
from lightning_noisegrad.adapter.output_spec import FEATURES_TASK, OutputSpec, unflatten_labels
from lightning_noisegrad.adapter.step_tracer import ModuleCall, StepTracer
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.logit_extraction import INVERSE_ACTIVATIONS
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.tasks.task import Task
from lightning_noisegrad.tasks.task_runner import TaskRunner

_FEATURES_SPEC = OutputSpec(FEATURES_TASK)


@dataclass(frozen=True)
class LogitSource:
    """The location of the logits in a trace of `validation_step`, which saves a second forward pass."""

    module_name: str
    call_index: int  # among the step's calls of that module
    call_count: int  # the number of those calls
    output_key: str
    # The key in `INVERSE_ACTIVATIONS` that maps the output to logits, or None if none gives the right logits.
    activation: str | None

    def find_call(self, step: StepTracer | None) -> ModuleCall | None:
        """Return the call that produced the logits, or None if `step` has a different structure."""
        calls = _find_module_calls(step, self.module_name)
        if len(calls) == self.call_count and self.output_key in calls[self.call_index].outputs:
            return calls[self.call_index]
        return None


@dataclass(frozen=True)
class ModelAdapter:
    """How to unpack a batch, call the model and interpret its output. `infer_adapter` builds one."""

    unpack: Unpack
    forward: Forward
    # If the step computes the inputs itself: the module whose arguments `unpack` takes instead of the batch.
    input_module_name: str | None
    output_spec: OutputSpec = _FEATURES_SPEC
    logit_source: LogitSource | None = None
    step_signature: str = ""  # the `StepTracer.signature` from which this adapter was inferred
    is_final: bool = True  # False while more training gradients could change `output_spec`
    fallback_reason: str = ""  # why the task is "features", unless the user asked for that
    has_user_unpack: bool = False  # whether `unpack` is the user's, which may compute the inputs

    @property
    def task(self) -> Task:
        """The task of `output_spec`."""
        return self.output_spec.task

    @property
    def traced_module_names(self) -> set[str]:
        """The modules whose calls `read_batch` and `get_recorded_logits` look up in a trace."""
        names = set()
        if self.logit_source is not None:
            names.add(self.logit_source.module_name)
        if self.input_module_name is not None:
            names.add(self.input_module_name)
        return names

    @property
    def needs_step_trace(self) -> bool:
        """Whether the step computes the inputs or the labels, so that the batch alone does not give them."""
        has_computed_labels = self.output_spec.label_source == "loss" and self.output_spec.label_key is None
        return self.input_module_name is not None or has_computed_labels

    def open_runner(self, model: nn.Module, example: Inputs) -> AbstractContextManager[TaskRunner]:
        """Call `TaskRunner.open` with this adapter's `forward` and `task`."""
        return TaskRunner.open(model, example, self.forward, task=self.task)

    def read_batch(self, batch: Any, step: StepTracer | None = None) -> tuple[Inputs, Tensor | None]:
        """Return the inputs of `batch`, and its labels before `OutputSpec.convert_labels`.

        `step` is the trace of `validation_step` on `batch`. Without it, labels that the step computes are
        None, and inputs that it computes raise a `SetupError`.
        """
        if self.input_module_name is None:
            value, labels = self.unpack(batch)
        else:
            calls = _find_module_calls(step, self.input_module_name)
            require(calls, "`validation_step` has not called the model on this batch. Pass `forward=`.")
            value, labels = self.unpack(calls[0].arguments)
        inputs = Inputs.from_value(value)
        spec = self.output_spec
        if spec.label_source != "unpack":
            labels = get_batch_tensors(batch).get(spec.label_key or "")
        loss_labels = self.find_loss_labels(step, len(inputs))
        return inputs, to_label_tensor(labels) if loss_labels is None else loss_labels

    def find_loss_labels(self, step: StepTracer | None, row_count: int) -> Tensor | None:
        """Return the target of the loss in `step`, if the labels come from there, and otherwise None."""
        spec = self.output_spec
        loss = self._find_label_loss(step) if spec.label_source == "loss" else None
        if loss is None:
            return None
        return to_label_tensor(unflatten_labels(loss.recover_labels(spec.class_dim), row_count))

    def get_recorded_logits(self, inputs: Inputs, step: StepTracer | None) -> Tensor | None:
        """Return the logits that `step` computed for `inputs`, in the task's layout, or None."""
        source = self.logit_source
        if source is None or source.activation is None:
            return None
        call = source.find_call(step)
        if call is None:
            return None
        model_output = INVERSE_ACTIVATIONS[source.activation](call.outputs[source.output_key].float())
        return self.task.to_logits(model_output, len(inputs), inputs.tensor_tree)

    def _find_label_loss(self, step: StepTracer | None) -> TracedLoss | None:
        """Return the loss in `step` whose target is the labels, or None."""
        if step is None or self.logit_source is None:
            return None
        call = self.logit_source.find_call(step)
        if call is None:
            return None
        losses = step.find_losses(call, self.logit_source.output_key)
        return next((loss for loss in losses if loss.family == self.output_spec.loss_family), None)


def _find_module_calls(step: StepTracer | None, module_name: str) -> list[ModuleCall]:
    if step is None:
        return []
    return [call for call in step.calls if call.name == module_name]
