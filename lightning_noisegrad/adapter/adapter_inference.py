"""Construction of a `ModelAdapter`, for the callbacks, `audit` and the public functions alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from lightning_noisegrad.adapter.call_inference import (
    CallStrategy,
    StepContext,
    find_matching_output,
    infer_call_strategy,
    infer_unpack,
)
from lightning_noisegrad.adapter.gradient_tracer import OutputGradient
from lightning_noisegrad.adapter.model_adapter import LogitSource, ModelAdapter
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.adapter.sliding_window import CenterWindowUnpack
from lightning_noisegrad.adapter.step_tracer import CallOutput, StepTracer
from lightning_noisegrad.adapter.task_inference import TaskInferenceContext
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.tensor_tree import clone_tensors
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.default_forward import call_model
from lightning_noisegrad.model.logit_extraction import INVERSE_ACTIVATIONS, LogitExtractor, ensure_batch_dim
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.model.runner import ModelRunner
from lightning_noisegrad.tasks.registry import check_task_name
from lightning_noisegrad.tasks.task import TaskExample

# The number of inputs in a `TaskExample`, with and without a trace of `validation_step`.
_TRACED_EXAMPLE_SIZE = 64
_UNTRACED_EXAMPLE_SIZE = 4
_OUTPUT_MATCH_TOLERANCE = 0.05  # relative; the step may have run in 16-bit precision


def infer_adapter(
    model: nn.Module,
    batch: Any,
    options: AdapterOptions,
    step: StepTracer | None = None,
    gradients: Sequence[Sequence[OutputGradient]] = (),
    previous: ModelAdapter | None = None,
    precision: StepContext = nullcontext,
) -> ModelAdapter:
    """Return the adapter for `model`, or raise a `SetupError` if the model cannot be run on `batch`.

    If the output cannot be confirmed as a prediction, the adapter has the task "features" and a
    `fallback_reason`.

    Args:
        model: The user's module.
        batch: A validation batch on the model's device.
        options: The user's `unpack`, `forward` and `task`.
        step: The full trace of `validation_step` on `batch`, if there is one.
        gradients: The history that `record_output_gradients` has collected.
        previous: An earlier adapter, which is reused or refined if the step's signature is unchanged.
        precision: Returns the precision context in which the step ran.
    """
    check_task_name(options.task)
    signature = step.signature if step else ""
    if previous and previous.step_signature != signature:
        previous = None
    if previous and previous.is_final:
        return previous

    if previous:
        strategy = CallStrategy(previous.unpack, previous.forward, previous.input_module_name)
    elif step and not options.forward:
        strategy = infer_call_strategy(model, batch, step, options.unpack, precision)
    else:
        unpack = options.unpack or infer_unpack(model, options.forward, batch)
        strategy = CallStrategy(unpack, options.forward or call_model)
    adapter = ModelAdapter(*strategy, step_signature=signature, has_user_unpack=options.unpack is not None)

    inputs, labels = adapter.read_batch(clone_tensors(batch), step)
    example_inputs = inputs[: _TRACED_EXAMPLE_SIZE if step else _UNTRACED_EXAMPLE_SIZE]
    model_output, has_final_activation = _compute_raw_output(model, example_inputs, adapter.forward)
    traced_output = None
    if step and not isinstance(adapter.unpack, CenterWindowUnpack):
        traced_output = find_matching_output(step, model_output, _OUTPUT_MATCH_TOLERANCE)
    context = TaskInferenceContext(
        example=TaskExample(model, example_inputs, model_output, labels, _find_ignore_index(model, step)),
        batch=batch,
        batch_size=len(inputs),
        has_final_activation=has_final_activation,
        has_prepared_inputs=adapter.input_module_name is not None,
        step=step,
        traced_output=traced_output,
        gradient_history=gradients,
    )
    adapter = _attach_output_spec(adapter, context, options)
    if previous and _has_same_task_and_labels(adapter, previous):
        return replace(previous, is_final=adapter.is_final)

    with adapter.open_runner(model, inputs) as runner:
        reference_logits = runner.check_rows_are_independent(inputs)
    if step and traced_output:
        return _attach_logit_source(adapter, inputs, reference_logits, step, traced_output)
    return adapter


def infer_adapter_from_batches(
    model: nn.Module, batches: Iterable[Any], options: AdapterOptions
) -> tuple[ModelAdapter, Any, Iterator[Any]]:
    """Return the adapter for the first of `batches`, that batch, and an iterator over the remaining ones."""
    first_batch, remaining_batches = take_first_batch(batches)
    return infer_adapter(model, first_batch, options), first_batch, remaining_batches


def take_first_batch(batches: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """Return the first of `batches`, and an iterator over the remaining ones."""
    check_batches(batches)
    batch_iterator = iter(batches)
    first_batch = next(batch_iterator, None)
    require(first_batch is not None, "`batches` is empty. Pass at least one batch of in-distribution inputs.")
    return first_batch, batch_iterator


def check_batches(batches: Any, parameter_name: str = "batches") -> None:
    """Raise a `SetupError` that names `parameter_name` if `batches` is one batch or a map-style dataset."""
    is_tuple_batch = isinstance(batches, tuple) and len({getattr(item, "ndim", None) for item in batches}) > 1
    is_dataset = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
    require(
        not (is_tuple_batch or is_dataset or isinstance(batches, Tensor | Mapping)),
        f"`{parameter_name}` must be an iterable of batches. Put a Dataset in a DataLoader, or one batch in "
        "a list.",
    )


def _compute_raw_output(model: nn.Module, inputs: Inputs, forward: Forward) -> tuple[Tensor, bool]:
    """Return the unmodified output for `inputs`, and whether the model ends in a softmax or a sigmoid."""
    with ModelRunner.open(
        model, inputs, forward, logit_extractor=LogitExtractor("logits"), bypass_barriers=False
    ) as runner:
        model_output = runner.compute_logits(inputs)
        runner.logit_extractor = LogitExtractor()  # detects the final activation in its first pass
        runner.compute_logits(inputs[:1])
    return model_output, runner.logit_extractor.output_kind != "logits"


def _find_ignore_index(model: nn.Module, step: StepTracer | None) -> int | None:
    """Return the first non-negative `ignore_index` of a traced loss or of a submodule, or None."""
    losses = step.losses if step else []
    for owner in (*losses, *model.modules()):
        ignore_index = getattr(owner, "ignore_index", None)
        if type(ignore_index) is int and ignore_index >= 0:
            return ignore_index
    return None


def _attach_output_spec(
    adapter: ModelAdapter, context: TaskInferenceContext, options: AdapterOptions
) -> ModelAdapter:
    """Return `adapter` with the inferred spec. Unless the user named a task, fall back to "features"."""
    try:
        spec, is_final = context.infer_output_spec(options)
    except SetupError as error:
        if options.task:
            raise
        example = context.example
        if not example.inputs.is_text:  # a text model may have flattened its batch and positions
            ensure_batch_dim(example.outputs, len(example.inputs))
        return replace(adapter, is_final=False, fallback_reason=str(error))
    return replace(adapter, output_spec=spec, is_final=is_final)


def _has_same_task_and_labels(adapter: ModelAdapter, other: ModelAdapter) -> bool:
    has_same_task = adapter.task.name == other.task.name
    return has_same_task and adapter.output_spec.label_key == other.output_spec.label_key


def _attach_logit_source(
    adapter: ModelAdapter,
    inputs: Inputs,
    reference_logits: Tensor,
    step: StepTracer,
    traced_output: CallOutput,
) -> ModelAdapter:
    """Return `adapter` with the source whose inverse activation maps `traced_output` to the right logits.

    `reference_logits` are the replica's, for the first few `inputs`. If no inverse activation gives them,
    the source's `activation` is None.
    """
    call, output_key = traced_output
    call_ids = [id(other) for other in step.calls if other.name == call.name]
    source = LogitSource(call.name, call_ids.index(id(call)), len(call_ids), output_key, activation=None)
    for activation in INVERSE_ACTIVATIONS:
        candidate = replace(adapter, logit_source=replace(source, activation=activation))
        with suppress(SetupError, RuntimeError, IndexError):  # the traced output has a different shape
            logits = candidate.get_recorded_logits(inputs, step)
            if logits is None:
                continue
            if adapter.task.are_logits_close(logits[: len(reference_logits)], reference_logits):
                return candidate
    return replace(adapter, logit_source=source)
