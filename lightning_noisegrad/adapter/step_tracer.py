"""Tracing of one step of the user's module: its module calls, their arguments and outputs, and its losses."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_noisegrad.adapter.call_interception import intercept_calls
from lightning_noisegrad.adapter.loss_tracer import (
    CAST_OPERATIONS,
    TensorProvenance,
    TracedLoss,
    trace_operation,
)
from lightning_noisegrad.adapter.output_usage import OutputUsageTracker
from lightning_noisegrad.data.tensor_ops import clone_as_base_tensor
from lightning_noisegrad.data.tensor_tree import get_named_tensors, map_tensors, to_tensor_tree
from lightning_noisegrad.model.function_modes import collect_tensors
from lightning_noisegrad.model.logit_extraction import find_output_tensor
from lightning_noisegrad.torch_internals import disable_function_modes, tree_leaves, tree_map_only

_VALUE_PRESERVING_OPERATIONS = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "__get__"),
    *CAST_OPERATIONS,
}
_VALUE_PRESERVING_INDICES = (repr(None), repr(Ellipsis), repr(slice(None)))


@dataclass
class ModuleCall:
    """One traced call of a module."""

    name: str  # the module's qualified name, or "" for the root module
    is_outermost: bool  # whether no other traced call encloses it
    input_operations: frozenset[str]  # the names of the operations that produced its arguments
    # Only a call that may be the model's has `arguments` and `outputs`.
    arguments: Any = None  # (args, kwargs); with `copies_arguments`, a copy from before the call
    outputs: dict[str, Tensor] = field(default_factory=dict)  # copies, from `extract_candidate_outputs`


CallOutput = tuple[ModuleCall, str]  # a call, and the key of one of its outputs


def extract_candidate_outputs(result: Any) -> dict[str, Tensor]:
    """Return each tensor of `result` that could be logits, by path. Unambiguous logits have the key ""."""
    tensors = {key: tensor for key, tensor in get_named_tensors(result).items() if tensor.is_floating_point()}
    logits = find_output_tensor(result)
    if logits is None:
        return tensors
    # Another tensor of the same shape may be another head. Others, such as hidden states, are omitted.
    heads = {key: tensor for key, tensor in tensors.items() if tensor.shape == logits.shape}
    if isinstance(result, tuple | list) and len(heads) > 1:
        return heads
    if logits.ndim == 0 or not logits.is_floating_point():
        return {}
    other_heads = {key: tensor for key, tensor in heads.items() if len(heads) > 1 and tensor is not logits}
    return {"": logits, **other_heads}


def find_parameterized_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that contain parameters, by name, except script modules, which cannot be traced."""
    return {
        name: module
        for name, module in root.named_modules()
        if next(module.parameters(), None) is not None and not isinstance(module, torch.jit.ScriptModule)
    }


def count_module_parameters(module: nn.Module) -> int:
    """Return the number of elements in the initialized parameters of `module` and its submodules."""
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


class StepTracer(TorchFunctionMode):
    """Traces one step, from construction until `close`. Calls inside a compiled graph are not traced.

    Args:
        root: The module whose step is traced.
        module_names: The modules whose calls to record. None gives a full trace: of all modules with
            parameters and of all tensor operations.
        is_active: Returns whether a module call belongs to the step. Other calls are ignored.
        traces_losses: With `module_names`, whether to trace the tensor operations after the first call.
        copies_arguments: Whether to copy the arguments of a call, which the module may edit.
    """

    def __init__(
        self,
        root: nn.Module,
        module_names: Collection[str] | None,
        is_active: Callable[[], bool],
        traces_losses: bool = True,
        copies_arguments: bool = True,
    ) -> None:
        super().__init__()
        if module_names is None:
            modules = find_parameterized_modules(root)
            self.parameter_counts = {
                name: count_module_parameters(module) for name, module in modules.items()
            }
        else:
            modules = {name: root.get_submodule(name) for name in module_names}
            self.parameter_counts = dict.fromkeys(modules, 1)  # equal counts make every call a candidate
        self.calls: list[ModuleCall] = []
        self.losses: list[TracedLoss] = []
        self.output_usage = OutputUsageTracker()  # only a full trace records operations in it
        self._is_active = is_active
        self._copies_arguments = copies_arguments
        self._is_full_trace = module_names is None
        self._starts_tracing_after_call = traces_losses and not self._is_full_trace
        self._call_stack: list[int] = []  # the indices in `calls` of the calls that have not returned
        self._operations_by_tensor = WeakIdKeyDictionary()  # the names of the operations that produced it
        self._provenances = WeakIdKeyDictionary()
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(intercept_calls(modules, self._record_call, self._record_return))
        if self._is_full_trace:
            self._exit_stack.enter_context(self)

    def close(self) -> None:
        """Stop tracing. The recorded calls and losses remain available."""
        self._exit_stack.close()

    def exclude_batch_operations(self, batch: Any) -> None:
        """Remove the operations that loaded `batch` from all calls, for a step that fetches its own batch."""
        for call in self.calls:
            call.input_operations -= self._collect_operations(*tree_leaves(batch))

    @property
    def candidate_calls(self) -> list[ModuleCall]:
        """The calls that may be the model's: the outermost, or inner ones if those return only a loss."""
        outermost_calls = [call for call in self.calls if call.is_outermost]
        if any(call.outputs for call in outermost_calls):
            return outermost_calls
        return [call for call in self.calls if call.outputs]

    def find_losses(self, call: ModuleCall, output_key: str) -> list[TracedLoss]:
        """Return the losses whose prediction is the output `output_key` of `call`."""
        return [
            loss
            for loss in self.losses
            if loss.provenance
            and self.calls[loss.provenance.call_index] is call
            and loss.provenance.output_key == output_key
        ]

    @property
    def signature(self) -> str:
        """A data-independent summary of the trace. An adapter stays valid while this is unchanged."""
        calls = [
            (call.name, sorted(call.input_operations), _summarize_arguments(call.arguments))
            for call in self.candidate_calls
        ]
        losses = [(loss.family, bool(loss.provenance), loss.ignore_index) for loss in self.losses]
        return repr((calls, losses))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        with disable_function_modes():
            loss = trace_operation(self._provenances, func, args, kwargs, result) if args else None
            if loss:
                self.losses.append(loss)
            if self._is_full_trace:
                if not self._call_stack:
                    self.output_usage.record_operation(func, args, kwargs, result, loss)
                self._propagate_operations(func, args, kwargs, result)
        return result

    def _propagate_operations(self, func: Any, args: tuple, kwargs: dict, result: Any) -> None:
        """Assign the operations of all operands, and `func` if it changes values, to the written tensors."""
        written_tensors = collect_tensors(args[:1] if func is Tensor.__setitem__ else result)
        if not written_tensors:
            return
        operations = self._collect_operations(*args, *kwargs.values())
        if not _is_value_preserving(func, args):
            operations |= {func.__name__}
        for tensor in written_tensors:
            self._operations_by_tensor[tensor] = operations

    def _collect_operations(self, *values: Any) -> frozenset[str]:
        """Return the names of the operations that produced any tensor in `values`."""
        tensors = collect_tensors(*values)
        return frozenset().union(*(self._operations_by_tensor.get(tensor, ()) for tensor in tensors))

    def _record_call(self, name: str, arguments: Any) -> None:
        if not self._is_active():
            return
        call = ModuleCall(
            name,
            is_outermost=not self._call_stack,
            input_operations=self._collect_operations(*tree_leaves(arguments)),
        )
        has_most_parameters = 2 * self.parameter_counts[name] > self.parameter_counts.get("", 0)
        if call.is_outermost or has_most_parameters:
            call.arguments = arguments
            if self._copies_arguments:
                with disable_function_modes():
                    call.arguments = map_tensors(clone_as_base_tensor, arguments)
        self._call_stack.append(len(self.calls))
        self.calls.append(call)

    def _record_return(self, name: str, result: Any) -> None:
        if not self._is_active():
            return
        call_index = self._call_stack.pop()
        call = self.calls[call_index]
        if call.arguments is None:
            return
        with disable_function_modes():
            for key, output in extract_candidate_outputs(result).items():
                call.outputs[key] = clone_as_base_tensor(output)
                self._provenances[output] = TensorProvenance(call_index, key, output.shape)
                if call.is_outermost:
                    self.output_usage.register_output(output, (call.name, key))
        if self._starts_tracing_after_call:
            self._starts_tracing_after_call = False
            self._exit_stack.enter_context(self)


def _summarize_arguments(arguments: Any) -> list[Any]:
    """Return the rank of each batched tensor, the sum of each other tensor, and each scalar argument."""
    leaves = tree_leaves(to_tensor_tree(arguments))
    batch_size = next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), None)
    summary: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            leading_size = len(leaf) if leaf.ndim else None
            summary.append(leaf.ndim if leading_size == batch_size else leaf.float().sum().item())
        elif isinstance(leaf, int | float | str | None):
            summary.append(leaf)
    return summary


def _is_value_preserving(func: Any, args: tuple) -> bool:
    """Return whether `func(*args)` only changes the shape, dtype or device of `args[0]`."""
    if func is Tensor.__getitem__:  # true for `x[:, None]`, but not for `x[:, :512]`
        indices = tree_map_only(Tensor, id, tree_leaves(args[1]))  # avoids the `repr` of tensors
        return all(repr(index) in _VALUE_PRESERVING_INDICES for index in indices)
    return func.__name__ in _VALUE_PRESERVING_OPERATIONS
