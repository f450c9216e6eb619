"""Search for an `unpack` and a `forward` that reproduce the output of `validation_step` on a replica."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_noisegrad.adapter.batch_unpacking import Unpack, list_unpack_candidates
from lightning_noisegrad.adapter.call_spec import (
    CallSpec,
    build_attribute_call_spec,
    build_call_spec,
    build_prepared_call_spec,
)
from lightning_noisegrad.adapter.output_selection import (
    compute_output_priority,
    has_higher_priority_head,
    list_outputs,
)
from lightning_noisegrad.adapter.sliding_window import CenterWindowUnpack
from lightning_noisegrad.adapter.step_tracer import CallOutput, ModuleCall, StepTracer
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.data.tensor_tree import clone_tensors, get_named_tensors
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.default_forward import call_model
from lightning_noisegrad.model.logit_extraction import find_output_tensor
from lightning_noisegrad.model.replica import Forward, Replica, use_replica
from lightning_noisegrad.model.runner import ModelRunner
from lightning_noisegrad.tasks.task_runner import RANDOM_MODEL_MESSAGE

StepContext = Callable[[], AbstractContextManager[Any]]  # returns the step's precision context

_REPLAY_TOLERANCE = 1e-4  # relative to the largest output value
_MODE_DEPENDENT_LAYER_PATTERN = re.compile("Dropout|DropPath|StochasticDepth|BatchNorm")


class CallStrategy(NamedTuple):
    """How to get the model's inputs and how to call it."""

    unpack: Unpack
    forward: Forward
    input_module_name: str | None = None  # if set, `unpack` takes this module's arguments, not the batch


class _CallTarget(NamedTuple):
    """The modules to call in sequence, and the output to select. The default is the root's whole result."""

    module_names: tuple[str, ...] = ("",)
    output_key: str = ""

    def bind_forward(self, spec: CallSpec) -> Forward:
        """Return a `forward` that passes the arguments of `spec` to this target."""
        return replace(spec, module_names=self.module_names, output_key=self.output_key).forward


def trace_on_replica(
    replica: Replica,
    run: Callable[[nn.Module], Any],
    module_names: Collection[str] | None = None,
    seed: int = 0,
) -> tuple[StepTracer, Any]:
    """Call `run(replica.model)`, seeded and without gradients, and return its trace and its result.

    `only` names the modules to trace. None gives a full trace.
    """
    replica.reset({})
    device = next(iter(replica.weights.values())).device
    with (
        use_global_seed(seed, device, draws_on_device=seed > 0),
        torch.no_grad(),
        replica.access_guard,
        closing(StepTracer(replica.model, module_names, is_active=lambda: True)) as step,
    ):
        return step, run(replica.model)


def infer_call_strategy(
    model: nn.Module, batch: Any, step: StepTracer, unpack: Unpack | None, precision: StepContext
) -> CallStrategy:
    """Return the first strategy that reproduces the prediction in `step`, the trace for `batch`.

    If none does, return the first that reproduces any traced output, such as features, or else raise a
    `SetupError`. With the user's `unpack`, only the default `forward` is tried.
    """

    def search_strategies(replica: Replica) -> CallStrategy:
        first_error = None
        fallback = None
        strategies = [CallStrategy(unpack, call_model)] if unpack else _iter_strategies(model, batch, step)
        for strategy in strategies:
            try:
                with precision():
                    output = _replay_strategy(replica, strategy, batch, step)
            except Exception as error:
                require(str(error) != RANDOM_MODEL_MESSAGE, RANDOM_MODEL_MESSAGE)
                first_error = first_error or error
                continue
            if output is None:
                continue
            if _is_prediction(output, step, batch):
                return strategy
            if fallback is None:
                fallback = strategy
        if fallback is None:
            raise SetupError(_describe_search_failure(model, first_error)) from first_error
        return fallback

    with ExitStack() as stack:
        return use_replica(stack, model, call_model, search_strategies, keep_dtype=True)


def infer_unpack(model: nn.Module, forward: Forward | None, batch: Any) -> Unpack:
    """Return the first conventional `unpack` for `batch` whose inputs `model` accepts. Needs no trace."""
    first_error: Exception | None = None
    for unpack in list_unpack_candidates(batch, model):
        try:
            with ModelRunner.open(model, Inputs.from_value(unpack(batch)[0]), forward):
                return unpack
        except (TypeError, KeyError, IndexError, AttributeError, RuntimeError, ValueError) as error:
            first_error = first_error or error
    raise SetupError(
        f"The model does not run on this batch ({first_error or 'it holds no tensor'}). Pass `unpack=`, "
        "which maps a batch to `(inputs, labels)`, or `forward=`, which maps `(module, inputs)` to logits."
    ) from first_error


def has_downstream_layers(call: ModuleCall, step: StepTracer, batch: Any) -> bool:
    """Return whether a module after `call` takes a tensor that is not in `batch`, as a head does."""
    calls = step.candidate_calls
    call_index = [id(other) for other in calls].index(id(call))
    later_calls = [
        other for other in calls[call_index + 1 :] if other.is_outermost and other.name != call.name
    ]
    return any(build_call_spec(other.arguments, get_named_tensors(batch)) is None for other in later_calls)


def find_matching_output(step: StepTracer, model_output: Tensor, tolerance: float) -> CallOutput | None:
    """Return the first traced output that starts with `model_output`, also after a softmax or a sigmoid.

    `tolerance` is relative to the largest value, and is raised to the precision of the traced dtype.
    """
    expected = model_output.flatten()
    for call in step.candidate_calls:
        for key, output in call.outputs.items():
            output_tolerance = max(tolerance, 2 * torch.finfo(output.dtype).eps)
            for variant in _list_activated_variants(output.float()):
                if is_close(variant.flatten()[: len(expected)], expected, output_tolerance):
                    return call, key
    return None


def _list_activated_variants(logits: Tensor) -> list[Tensor]:
    """Return `logits`, their sigmoid, and their softmax and log-softmax over dimension 1 and the last."""
    class_dims = {-1, min(1, logits.ndim - 1)}
    softmaxes = [logits.softmax(dim) for dim in class_dims]
    log_softmaxes = [logits.log_softmax(dim) for dim in class_dims]
    return [logits, logits.sigmoid(), *softmaxes, *log_softmaxes]


def _is_prediction(output: CallOutput, step: StepTracer, batch: Any) -> bool:
    """Return whether `output` is neither intermediate features nor an auxiliary head."""
    is_intermediate = not step.find_losses(*output) and has_downstream_layers(output[0], step, batch)
    return not is_intermediate and not has_higher_priority_head(step, output)


def _iter_strategies(model: nn.Module, batch: Any, step: StepTracer) -> Iterator[CallStrategy]:
    """Yield the simplest first: the root module before submodules, and the batch before prepared inputs."""
    calls = step.candidate_calls
    if _has_forward(model):
        for call in sorted(calls, key=lambda call: call.name != ""):
            yield from _iter_batch_strategies(model, batch, call, _CallTarget())
        for unpack in list_unpack_candidates(batch, model):
            yield CallStrategy(unpack, call_model)
    for call, target in _iter_submodule_targets(step):
        yield from _iter_batch_strategies(model, batch, call, target)
    if calls:
        yield from _iter_prepared_input_strategies(batch, step)


def _iter_batch_strategies(
    model: nn.Module, batch: Any, call: ModuleCall, target: _CallTarget
) -> Iterator[CallStrategy]:
    """Yield strategies that take the arguments of `call` from `batch` and pass them to `target`."""
    attribute_spec = build_attribute_call_spec(call.arguments, batch)
    if attribute_spec:
        yield CallStrategy(list_unpack_candidates(batch, model)[0], target.bind_forward(attribute_spec))
    args, kwargs = call.arguments
    # First try without label arguments, which OOD inputs do not have.
    unlabelled_kwargs = {name: value for name, value in kwargs.items() if name not in LABEL_NAMES}
    kwargs_variants = [unlabelled_kwargs, kwargs] if len(unlabelled_kwargs) < len(kwargs) else [kwargs]
    batch_tensors = get_named_tensors(batch)
    for variant in kwargs_variants:
        spec = build_call_spec((args, variant), batch_tensors, call.outputs.get(""))
        if spec:
            yield CallStrategy(spec.unpack, target.bind_forward(spec))


def _iter_prepared_input_strategies(batch: Any, step: StepTracer) -> Iterator[CallStrategy]:
    """Yield strategies for a first call whose inputs are sliding windows, or are computed by the step."""
    first_call = step.candidate_calls[0]
    input_tensors = list(get_named_tensors(first_call.arguments).values())
    if len(input_tensors) == 1:
        window_unpack = CenterWindowUnpack.from_first_windows(input_tensors[0], get_named_tensors(batch))
        if window_unpack:
            yield CallStrategy(window_unpack, call_model)
    spec = build_prepared_call_spec(first_call.arguments)
    if spec:
        submodule_targets = [target for call, target in _iter_submodule_targets(step) if call is first_call]
        for target in (_CallTarget(), *submodule_targets):
            yield CallStrategy(spec.unpack, target.bind_forward(spec), first_call.name)


def _iter_submodule_targets(step: StepTracer) -> Iterator[tuple[ModuleCall, _CallTarget]]:
    """Yield up to three targets, each with the call that supplies its arguments.

    They are all candidate calls in sequence, the output with the highest priority, and the first output of
    the module with the most parameters.
    """
    calls = step.candidate_calls
    if len(calls) > 1:
        yield calls[0], _CallTarget(tuple(call.name for call in calls))
    outputs = list_outputs(step)
    used_outputs = [output for output in outputs if any(compute_output_priority(step, output))]
    if used_outputs:
        call, key = max(used_outputs, key=lambda output: compute_output_priority(step, output))
        yield call, _CallTarget((call.name,), key)
    if outputs:
        call, key = max(outputs, key=lambda output: step.parameter_counts[output[0].name])
        yield call, _CallTarget((call.name,), key)


def _replay_strategy(
    replica: Replica, strategy: CallStrategy, batch: Any, step: StepTracer
) -> CallOutput | None:
    """Run `strategy`, and return the output in `step` that it reproduces, or None.

    Equal values do not suffice: an averaged copy of the model gives the same logits before training starts,
    and a clamp may leave one batch unchanged. So the layers and the input operations must agree too.
    """
    inputs = _get_replay_inputs(strategy, batch, step)

    def run_forward(model: nn.Module) -> Tensor:
        result = strategy.forward(model, inputs.map_tensors(torch.clone).value)
        output_tensor = find_output_tensor(result)
        if output_tensor is None:
            raise SetupError("its output has no unambiguous logits")
        return inputs.remove_padding_rows(output_tensor)

    replay, replayed_output = trace_on_replica(replica, run_forward)
    output = find_matching_output(step, replayed_output, _REPLAY_TOLERANCE)
    if output is None:
        _, reseeded_output = trace_on_replica(replica, run_forward, seed=1)
        require(is_close(reseeded_output, replayed_output, _REPLAY_TOLERANCE), RANDOM_MODEL_MESSAGE)
        return None

    call, key = output
    replayed_operations = {other.name: other.input_operations for other in replay.calls}
    uses_traced_inputs = (
        isinstance(strategy.unpack, CenterWindowUnpack) or strategy.input_module_name is not None
    )
    has_same_operations = call.input_operations <= replayed_operations.get(call.name, frozenset())
    has_same_layers = _find_leaf_names(replayed_operations) <= {other.name for other in step.calls}
    has_same_size = call.outputs[key].numel() == replayed_output.numel()
    is_reproduced = has_same_size and has_same_layers and (uses_traced_inputs or has_same_operations)
    return output if is_reproduced else None


def _get_replay_inputs(strategy: CallStrategy, batch: Any, step: StepTracer) -> Inputs:
    """Return the inputs on which `strategy.forward` must reproduce the traced output."""
    if strategy.input_module_name is not None:
        value = strategy.unpack(step.candidate_calls[0].arguments)[0]
    elif isinstance(strategy.unpack, CenterWindowUnpack):  # the step's first windows, not the central ones
        value = step.candidate_calls[0].arguments[0]
    else:
        value = strategy.unpack(clone_tensors(batch))[0]
    return Inputs.from_value(value)


def _find_leaf_names(module_names: Collection[str]) -> set[str]:
    """Return the `module_names` that have no descendant among them, except the root's."""
    return {
        name
        for name in module_names
        if name and not any(other.startswith(f"{name}.") for other in module_names)
    }


def _has_forward(model: nn.Module) -> bool:
    """Return whether `model` overrides the `forward` of `LightningModule` or `nn.Module`."""
    qualified_name = getattr(model.forward, "__qualname__", "")
    return qualified_name not in ("LightningModule.forward", "_forward_unimplemented")


def _describe_search_failure(model: nn.Module, first_error: Exception | None) -> str:
    """Return the error message for a step that no strategy reproduces."""
    for name, layer in model.named_modules():
        if layer.training and _MODE_DEPENDENT_LAYER_PATTERN.search(type(layer).__name__):
            return (
                f"The layer {name!r} stays in training mode during validation, so that dropout or batch "
                "statistics make the validated logits random. To score the network in eval mode, pass "
                "`forward=lambda module, x: module(x)`."
            )
    reason = "gave other logits"
    if first_error:
        reason = f"failed with {type(first_error).__name__}: {first_error}"
    return (
        f"No call of {type(model).__name__} or of its submodules reproduces the output in its "
        f"`validation_step` (the first attempt {reason}). Pass `forward=`, which maps `(module, inputs)` to "
        "the validated logits, as in `forward=lambda module, x: module.net(normalise(x))`. If the batch has "
        "an uncommon layout, pass `unpack=` too, which maps it to `(inputs, labels)`."
    )
