"""A validation pass without a Trainer, in which the user's hooks run on a replica of their module."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.adapter.adapter_inference import infer_adapter
from lightning_noisegrad.adapter.call_inference import trace_on_replica
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.adapter.step_tracer import StepTracer
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.tensor_tree import clone_tensors
from lightning_noisegrad.engine.stage_executor import StageExecutor
from lightning_noisegrad.errors import log_fallback, require
from lightning_noisegrad.evaluation.validation_accumulator import ValidationAccumulator
from lightning_noisegrad.model.default_forward import call_model
from lightning_noisegrad.model.replica import Replica, use_replica
from lightning_noisegrad.model.runner import WeightSource


class ReplicaValidation:
    """Passes over `loader` that show what a Trainer's validation loop would have shown.

    `transfer` takes one of the loader's batches to where `validation_step` gets it.
    """

    def __init__(
        self,
        executor: StageExecutor,
        loader: Iterable[Any],
        transfer: Callable[[Any], Any],
        options: AdapterOptions,
    ) -> None:
        self._executor = executor
        self._loader = loader
        self._transfer = transfer
        self._options = options
        self._adapter: ModelAdapter | None = None  # inferred in the first pass

    def run_pass(self, source: WeightSource, sample_capacity: int) -> ValidationAccumulator:
        """Validate the weights of `source`, and sample up to `sample_capacity` inputs."""
        with use_global_seed(0, source.target_device), torch.no_grad(), ExitStack() as stack:
            stack.callback(self._executor.release_weights)
            batches = map(self._transfer, self._loader)
            first_batch = next(batches, None)
            require(
                first_batch is not None,
                "`usual` gave no batch. Give a DataLoader of validation or test data.",
            )
            adapter = self._adapter or self._infer_adapter(source.model, first_batch)
            accumulator = ValidationAccumulator(adapter, self._options, self._loader, sample_capacity)
            accumulate = partial(self._accumulate_batches, accumulator, chain([first_batch], batches), source)
            _call_with_replica(
                source.model, accumulate, source.state_dict if adapter.traced_module_names else None
            )
        self._adapter = accumulator.adapter
        return self.run_pass(source, sample_capacity) if accumulator.has_misread_labels else accumulator

    def _infer_adapter(self, model: nn.Module, batch: Any) -> ModelAdapter:
        step = _call_with_replica(model, partial(_trace_validation_step, batch, None))
        return infer_adapter(model, batch, self._options, step)

    def _accumulate_batches(
        self,
        accumulator: ValidationAccumulator,
        batches: Iterable[Any],
        source: WeightSource,
        replica: Replica,
    ) -> None:
        module_names = accumulator.adapter.traced_module_names
        for batch in batches:
            step = _trace_validation_step(batch, module_names, replica) if module_names else None
            accumulator.add_batch(
                batch, step, lambda inputs: self._executor.predict_logits(source, accumulator.adapter, inputs)
            )


def run_load_hook(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Run the module's `on_load_checkpoint` so that it may edit `checkpoint`, but not the module."""
    hook_name = getattr(getattr(model, "on_load_checkpoint", None), "__qualname__", "")
    if hook_name == "CheckpointHooks.on_load_checkpoint":  # Lightning's default does nothing
        return
    call_hook = methodcaller("on_load_checkpoint", checkpoint)
    _call_with_replica(model, lambda replica: trace_on_replica(replica, call_hook, ()))


def _trace_validation_step(
    batch: Any, module_names: Collection[str] | None, replica: Replica
) -> StepTracer | None:
    """Trace `validation_step` as far as it gets without a Trainer. Return None if it calls no module."""

    def run_step(module: Any) -> None:
        try:
            module.validation_step(clone_tensors(batch), 0)
        except Exception as error:
            log_fallback("`validation_step` was not traced to its end", error)

    step, _ = trace_on_replica(replica, run_step, module_names)
    return step if step.candidate_calls else None


def _call_with_replica[T](
    model: nn.Module, function: Callable[[Replica], T], state_dict: Mapping[str, Any] | None = None
) -> T:
    """The replica has no Trainer, and its own weights, since the user's hooks may edit them."""

    def prepare_and_call(replica: Replica) -> T:
        replica.clone_weights()
        lightning_internals.detach_from_trainer(replica.model)
        if state_dict:
            replica.load_state(state_dict)
        else:
            replica.save_state()
        return function(replica)

    with ExitStack() as stack:
        return use_replica(stack, model, call_model, prepare_and_call, keep_dtype=True)
