"""A model as a function from inputs to logits, with replaceable weights."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.errors import SetupError, log_fallback, require
from lightning_noisegrad.model import probes
from lightning_noisegrad.model.backend_flags import (
    disable_activation_checkpointing,
    disable_cudnn,
    disable_determinism,
    force_eager,
)
from lightning_noisegrad.model.chunking import (
    compute_max_chunk_size,
    get_default_memory_budget,
    is_out_of_memory,
    map_chunks,
)
from lightning_noisegrad.model.default_forward import call_model
from lightning_noisegrad.model.function_modes import (
    GradientBarrierBypass,
    InterceptMode,
    call_with_substitution,
    call_with_upcast,
)
from lightning_noisegrad.model.introspection import get_model_device, is_recurrent
from lightning_noisegrad.model.logit_extraction import LogitExtractor
from lightning_noisegrad.model.precision import FULL_PRECISION, Precision, disable_autocast, disable_tf32
from lightning_noisegrad.model.replica import Forward, Replica, use_replica
from lightning_noisegrad.torch_internals import override_attribute

PassHook = Callable[[Inputs], AbstractContextManager[Any]]

BATCH_STATISTICS_MESSAGE = (
    "In eval mode the model's logits depend on the rest of the batch, as with BatchNorm under "
    "`track_running_stats=False`, so an input has no score of its own. Track them, or use GroupNorm. "
    "If its output has time before the batch, pass a `forward=` that swaps the two."
)


@dataclass(frozen=True)
class WeightSource:
    """The weights that a runner computes with, and how it may compute.

    Attributes:
        state_dict: Weights to use in place of the model's own.
        device: Where to run, if not where the model is.
        memory_budget_bytes: What one chunk of inputs may use on that device.
    """

    model: nn.Module
    state_dict: Mapping[str, Any] | None = None
    device: torch.device | None = None
    precision: Precision = FULL_PRECISION
    memory_budget_bytes: int | None = None

    @property
    def target_device(self) -> torch.device:
        """The device on which the passes run."""
        return self.device or get_model_device(self.model)


class ModelRunner:
    """Runs `forward` on a replica of a model: in eval mode, uncompiled, with gradients off but available.

    A runner and its replica can last for a whole fit. Passes are valid inside `sync_weights` or `activate`.

    Args:
        forward: Maps a model and inputs to the model's output. By default it is `call_model`.
        bypass_barriers: Whether weights that `forward` cuts off from the gradient count like any others.
    """

    def __init__(
        self,
        forward: Forward | None = None,
        *,
        bypass_barriers: bool = True,
        logit_extractor: LogitExtractor | None = None,
    ) -> None:
        self.user_forward = forward
        self.logit_extractor = logit_extractor or LogitExtractor()
        self.replica = self._persistent_replica = Replica()  # they differ while a model is used in place
        self.on_pass: Callable[[int], object] = lambda row_count: None
        self._bypass_barriers = bypass_barriers
        self._weight_overrides: Mapping[str, Tensor] = {}
        self._traced_value_count = self._traced_bytes = 0  # of the largest row that has been traced
        self._autocast_memory_fraction: float | None = None

    @classmethod
    @contextmanager
    def open(
        cls, source: nn.Module | WeightSource, example: Inputs, forward: Forward | None = None, **options: Any
    ) -> Iterator[Self]:
        """Yield a new runner inside `sync_weights`. `options` are passed to the constructor."""
        weight_source = source if isinstance(source, WeightSource) else WeightSource(source)
        with cls(forward, **options).sync_weights(weight_source, example) as runner:
            yield runner

    @contextmanager
    def sync_weights(self, source: WeightSource, example: Inputs) -> Iterator[Self]:
        """Take over the weights and attributes of `source`, and probe the model on one row of `example`.

        The probes run each time, because a schedule may have changed which layers are frozen or cached.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))

            def probe_replica(replica: Replica) -> None:
                stack.enter_context(_configure_backends(replica, self._bypass_barriers))
                self._attach_replica(replica, source)
                self._probe_model(example[:1])

            forward, replica = self.user_forward or call_model, self._persistent_replica
            use_replica(stack, source.model, forward, probe_replica, device=source.device, replica=replica)
            if source.state_dict is not None:
                self.replica.load_state(source.state_dict)
            self.replica.weights = {name: self._apply_layout(weight) for name, weight in self.weights.items()}
            self.precision = (
                replace(source.precision, is_mixed=True) if self.needs_autocast else source.precision
            )
            yield self

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Allow passes again on the weights of the latest sync. It requires `has_weights`."""
        with (
            torch.inference_mode(False),
            force_eager,
            _configure_backends(self.replica, self._bypass_barriers),
        ):
            yield self

    def release_weights(self) -> None:
        """Drop the replica's tensors until the next sync."""
        self._persistent_replica.release()

    @property
    def has_weights(self) -> bool:
        """Whether `activate` is possible. A model that is used in place needs a sync each time."""
        return bool(self.weights)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The clean weights, by parameter name."""
        return self.replica.weights

    def report_passes(self, callback: Callable[[int], object]) -> AbstractContextManager[None]:
        """Call `callback` with the row count of each forward pass."""
        return override_attribute(self, "on_pass", callback)

    @contextmanager
    def use_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Compute with `weights`, and with the clean ones where none is given."""
        with override_attribute(self, "_weight_overrides", weights):
            self.replica.reset(weights)
            yield

    def select_weights(self, layers: Sequence[str] | None) -> dict[str, Tensor]:
        """Return the weights of `layers`, which are module or parameter names and may hold wildcards."""
        if layers is None:
            return self.weights
        selected_names: set[str] = set()
        for layer in [layers] if isinstance(layers, str) else layers:
            matches = {
                name for name in self.weights if fnmatchcase(name, layer) or fnmatchcase(name, f"{layer}.*")
            }
            require(matches, f"`layers` has {layer!r}, which matches none of {list(self.weights)[:8]}, ...")
            selected_names |= matches
        require(selected_names, "`layers` is empty. Leave it out to use every layer.")
        return {name: weight for name, weight in self.weights.items() if name in selected_names}

    def prepare_inputs(self, inputs: Inputs) -> Inputs:
        """Return `inputs` on the model's device and in its dtype."""
        return inputs.to(self.device, self.dtype)

    def use_autocast(self) -> AbstractContextManager[Any]:
        """Autocast to bfloat16 if `precision` is mixed."""
        if not self.precision.is_mixed:
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def use_full_precision(self, is_needed: bool = True) -> AbstractContextManager[None]:
        """Override `precision` if `is_needed`, unless the model only runs under autocast."""
        precision = FULL_PRECISION if is_needed and not self.needs_autocast else self.precision
        return override_attribute(self, "precision", precision)

    def disable_tf32(self) -> AbstractContextManager[Any]:
        """Disable TF32 kernels unless `precision` allows them."""
        return nullcontext() if self.precision.allows_tf32 else disable_tf32(self.model, self.device)

    def move_to_device_if_fits(self, inputs: Inputs) -> Inputs:
        """Transfer `inputs` at once if they are small, since each further transfer makes the host wait."""
        is_small = 4 * sum(tensor.nbytes for tensor in inputs.tensors) < self.memory_budget_bytes
        return self.prepare_inputs(inputs) if is_small else inputs

    @contextmanager
    def enter_forward_pass(self, *outer_modes: AbstractContextManager[Any]) -> Iterator[None]:
        """Reset the replica, and enter the modes that one call of `model` needs."""
        self.replica.reset(self._weight_overrides)
        with ExitStack() as stack:
            stack.enter_context(self.use_autocast())
            for mode in outer_modes:
                stack.enter_context(mode)
            if self._needs_upcast:
                stack.enter_context(InterceptMode(partial(call_with_upcast, self.dtype)))
            if self.replica.pinned_weight_names:
                stack.enter_context(InterceptMode(partial(call_with_substitution, self._substitute_weight)))
            if self.bypassed_barriers and torch.is_grad_enabled():
                stack.enter_context(GradientBarrierBypass(self.bypassed_barriers))
            yield

    def compute_logits(self, inputs: Inputs, *hooks: PassHook) -> Tensor:
        """Run a forward pass on copies of `inputs`, which the model may edit, inside each `hook(copies)`."""
        copies = self.prepare_inputs(inputs).map_tensors(lambda tensor: self._apply_layout(tensor, copy=True))
        value = copies.value
        self.on_pass(len(inputs))
        with self.enter_forward_pass(*(hook(copies) for hook in hooks)):
            outputs = self.logit_extractor(lambda: self.forward(self.model, value))
        outputs = outputs.to(self.dtype) if outputs.itemsize < 4 else outputs
        outputs = outputs if type(outputs) is Tensor else outputs.as_subclass(Tensor)
        return self._convert_to_logits(inputs.remove_padding_rows(outputs), inputs)

    def predict_in_chunks(
        self, inputs: Inputs, *hooks: PassHook, reduce: Callable[[Tensor], Tensor] = lambda logits: logits
    ) -> Tensor:
        """Return the logits of any number of inputs, with `reduce` applied to each chunk's."""
        return torch.cat(
            self.map_input_chunks(lambda chunk, _: reduce(self.compute_logits(chunk, *hooks)), inputs)
        )

    def map_input_chunks[T](self, function: Callable[[Inputs, slice], T], inputs: Inputs) -> list[T]:
        """Call `function(chunk, rows)` on as many rows at a time as one forward pass may take."""
        chunk_size = self.compute_chunk_size(inputs, 1)
        inputs = self.move_to_device_if_fits(inputs)
        return map_chunks(lambda rows: function(inputs[rows], rows), len(inputs), chunk_size)

    def compute_chunk_size(self, inputs: Inputs, activation_copies: float, cpu_chunk_size: int = 48) -> int:
        """Return how many rows fit the budget, if each holds `activation_copies` of its activations."""
        row_bytes = activation_copies * self.estimate_activation_bytes(inputs)
        return compute_max_chunk_size(row_bytes, self.memory_budget_bytes, self.device, cpu_chunk_size)

    def estimate_activation_bytes(self, inputs: Inputs) -> int:
        """Return the bytes that a backward pass keeps for one row of `inputs`."""
        if inputs.values_per_row > self._traced_value_count:  # attention grows faster than its input
            with self.use_full_precision():
                self._traced_bytes = self._trace_pass(inputs[:1], self.bypassed_barriers).saved_bytes
            self._traced_value_count = inputs.values_per_row
        return max(1, self._traced_bytes * inputs.values_per_row // max(1, self._traced_value_count))

    def get_autocast_memory_fraction(self, inputs: Inputs) -> float:
        """Return the factor by which `precision` shrinks the result of `estimate_activation_bytes`."""
        if not self.precision.is_mixed or self.needs_autocast:
            return 1.0
        if self._autocast_memory_fraction is None:
            self._autocast_memory_fraction = probes.measure_memory_fraction(
                lambda rows: self._trace_pass(rows, self.bypassed_barriers),
                inputs[:1],
                self.estimate_activation_bytes(inputs[:1]),
            )
        return self._autocast_memory_fraction

    def _convert_to_logits(self, outputs: Tensor, inputs: Inputs) -> Tensor:
        return outputs

    def _attach_replica(self, replica: Replica, source: WeightSource) -> None:
        self.replica, self.model, self.forward = replica, replica.model, replica.forward
        self.source_model = source.model
        first_weight = next(iter(replica.weights.values()))
        self.device, self.dtype = first_weight.device, first_weight.dtype
        self.memory_budget_bytes = source.memory_budget_bytes or get_default_memory_budget(self.device)

    def _probe_model(self, row: Inputs) -> None:
        self.bypassed_barriers: Collection[Hashable] = ()
        trace = self._select_execution_mode(row)
        if probes.clear_weight_caches(self.replica, trace.logits, lambda: self._trace_pass(row).logits):
            trace = self._trace_pass(row)
        if self._bypass_barriers:
            self.bypassed_barriers = probes.select_barriers_to_bypass(trace, partial(self._trace_pass, row))
        if self.bypassed_barriers:
            trace = self._trace_pass(row, self.bypassed_barriers)
        self._traced_value_count, self._traced_bytes = row.values_per_row, trace.saved_bytes

    def _select_execution_mode(self, row: Inputs) -> probes.ForwardTrace:
        """Keep the first layout and precision in which the model runs, and return that pass's trace.

        `view` refuses channels-last tensors, a model that casts to half precision itself needs upcasting,
        and some kernels only run under autocast.
        """
        has_images = any(t.ndim == 4 for t in row.tensors) and any(w.ndim == 4 for w in self.weights.values())
        first_error: Exception | None = None
        for self._needs_upcast, self.needs_autocast in ((False, False), (True, False), (False, True)):
            self.precision = replace(FULL_PRECISION, is_mixed=self.needs_autocast)
            for self._is_channels_last in (True, False) if has_images else (False,):
                try:
                    return self._trace_pass(row, (), lambda _: self.replica.access_guard)
                except (RuntimeError, AssertionError, ValueError) as error:
                    require("more than 1 value per channel" not in str(error), BATCH_STATISTICS_MESSAGE)
                    if isinstance(error, SetupError) or is_out_of_memory(error):
                        raise
                    log_fallback("Trying the model in another layout or precision", error)
                    first_error = first_error or (None if self._is_channels_last else error)
        assert first_error
        raise first_error

    def _trace_pass(
        self, row: Inputs, barriers: Collection[Hashable] = (), *hooks: PassHook
    ) -> probes.ForwardTrace:
        def run_pass(weights: dict[str, Tensor], inputs: Inputs, bypass: GradientBarrierBypass) -> Tensor:
            with self.use_weights(weights), override_attribute(self, "bypassed_barriers", ()):
                return self.compute_logits(inputs, *hooks, lambda _: bypass)

        return probes.trace_forward_pass(run_pass, self.weights, self.prepare_inputs(row), barriers)

    def _substitute_weight(self, tensor: Tensor) -> Tensor:
        name = self.replica.pinned_weight_names.get(id(tensor))
        return tensor if name is None else self._weight_overrides.get(name, self.weights[name])

    def _apply_layout(self, tensor: Tensor, copy: bool = False) -> Tensor:
        if not (self._is_channels_last and tensor.ndim == 4):
            return tensor.clone() if copy else tensor
        if copy:  # by permutation, because `vmap` refuses `torch.channels_last`
            return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        return tensor.to(memory_format=torch.channels_last)


@contextmanager
def _configure_backends(replica: Replica, bypass_barriers: bool) -> Iterator[None]:
    device = next(iter(replica.weights.values())).device
    with ExitStack() as stack, torch.no_grad(), disable_autocast(device):
        if bypass_barriers:
            stack.enter_context(disable_activation_checkpointing)
        if device.type != "cpu":
            stack.enter_context(disable_determinism)
            # Handing each derivative that is written in Python to autograd's thread would only cost time.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if device.type != "cpu" and is_recurrent(replica.model):
            stack.enter_context(disable_cudnn)
        yield
