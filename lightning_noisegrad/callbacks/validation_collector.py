"""Turning the batches of a Trainer's validation loop into `EvaluationData`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.adapter.adapter_inference import infer_adapter
from lightning_noisegrad.adapter.call_spec import CallSpec
from lightning_noisegrad.adapter.gradient_tracer import OutputGradient
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.adapter.step_tracer import StepTracer
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.loader_order import LoaderOrder
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.rng_isolation import preserve_generators
from lightning_noisegrad.data.tensor_tree import clone_tensors
from lightning_noisegrad.engine.engine import MonitorEngine
from lightning_noisegrad.engine.replica_validation import ReplicaValidation
from lightning_noisegrad.errors import UndefinedError, require
from lightning_noisegrad.evaluation.data_fingerprint import (
    Fingerprint,
    describe_shape,
    is_same_data,
    is_same_dataset,
)
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData, EvaluationDataBuilder
from lightning_noisegrad.evaluation.validation_accumulator import BatchObservation, ValidationAccumulator
from lightning_noisegrad.model.backend_flags import force_eager
from lightning_noisegrad.model.runner import WeightSource


def find_ood_dataloader_hook(trainer: Trainer) -> Any:
    """Return the datamodule's or the module's `unusual_dataloader` method, or None if neither has one."""
    owners: Any = getattr(trainer, "datamodule", None), trainer.lightning_module
    return next((owner.unusual_dataloader for owner in owners if hasattr(owner, "unusual_dataloader")), None)


class ValidationCollector:
    """Accumulates the metric at each validation. It samples inputs at the first, and when the data changes.

    An error in a batch is raised by `finish_validation`, where all ranks learn of it.

    Attributes:
        is_collecting: Whether a validation is being collected.
        adapter: That of the latest validation, or None before the first.
    """

    def __init__(self, trainer: Trainer, engine: MonitorEngine, options: Mapping[str, Any]) -> None:
        self.is_collecting = False
        self.adapter: ModelAdapter | None = None
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._engine = engine
        self._collective = engine.collective
        self._options = options
        self._adapter_options = AdapterOptions(
            options.get("unpack"), options.get("forward"), options.get("task")
        )
        self._loader_index = options.get("val_loader", 0)
        heatmaps = engine.config.heatmaps
        class_names = options.get("class_names", heatmaps.class_names if heatmaps else None)
        self._data_builder = EvaluationDataBuilder(
            engine.collective,
            self._get_ood_sources,
            options.get("transform"),
            engine.ood_capacity,
            class_names,
            getattr(trainer, "datamodule", None),
        )
        # Across validations:
        self._held_data: EvaluationData | None = None
        self._sampled_loader: Any = None
        self._has_data_changed = False  # once it has, every validation is sampled
        self._needs_eager_steps = False  # whether compiled code has hidden the labels from the trace
        self._needs_batch_copies = False  # whether the replica has had to compute a batch's logits
        self._gradients: Sequence[Sequence[OutputGradient]] = ()  # those of the first rank
        self._are_adapters_final = False  # on all ranks, which then trace no more gradients
        # Within one validation:
        self._source = WeightSource(self._module)
        self._resumed_fingerprint: Mapping[str, Any] | None = None
        self._accumulator: ValidationAccumulator | None = None
        self._error: Exception | None = None
        # Within one batch:
        self._batch_copy: Any = None
        self._observation: BatchObservation | None = None  # in place of `_batch_copy`
        self._step: StepTracer | None = None
        self._tracing = ExitStack()

    def start_validation(
        self,
        source: WeightSource,
        gradients: Sequence[Sequence[OutputGradient]],
        resumed_fingerprint: Mapping[str, Any] | None,
    ) -> None:
        """Begin to collect a validation of the weights in `source`.

        `resumed_fingerprint` is that of the data in the run's state, which holds a resumed run's sample.
        """
        self.is_collecting = True
        self._source = source
        self._resumed_fingerprint = resumed_fingerprint
        if not self._are_adapters_final:
            self._gradients = self._collective.broadcast_from_rank_zero(lambda: gradients)

    def start_batch(self, batch: Any, loader_index: int) -> None:
        """Keep what is needed of `batch`, which the step may edit, and trace the step."""
        self._observation = None
        if not self._should_collect(loader_index):
            return
        try:
            self._observation = self._observe_batch(batch)
        except Exception as error:
            self._error = error
            return
        if self._observation is None:
            self._batch_copy = clone_tensors(batch)
        self._step = self._start_step_tracer()

    def stop_tracing(self) -> None:
        """End the trace of the current step, if there is one."""
        self._tracing.close()

    def finish_batch(self, batch: Any, loader_index: int) -> None:
        """Add the batch's inputs, labels and logits to the accumulator."""
        batch_copy, observation, step = self._batch_copy, self._observation, self._step
        self._batch_copy = self._observation = self._step = None
        if not self._should_collect(loader_index):
            return
        try:
            if observation is not None:
                self._accumulate_batch(observation, step)
                return
            if lightning_internals.is_batch_fetched_by_step(self._trainer):
                if step:
                    step.exclude_batch_operations(batch)
                batch_copy = self._transfer_batch(batch)
            batch_copy = lightning_internals.select_loader_batch(
                self._trainer, self._loader_index, batch_copy
            )
            if batch_copy is not None:
                self._accumulate_batch(batch_copy, step)
        except Exception as error:
            self._error = error

    def finish_validation(self) -> EvaluationData:
        """Return the held inputs, with this validation's adapter and metric.

        All ranks must call it, inside `Collective.propagate_errors`.
        """
        accumulator, error = self._accumulator, self._error
        self._accumulator = self._error = None
        self.is_collecting = False
        if error:
            raise error
        loader = lightning_internals.get_validation_loader(self._trainer, self._loader_index)
        local_summary = accumulator.build_rank_summary() if accumulator else None
        summaries = list(filter(None, self._collective.all_gather(local_summary)))
        if accumulator is None or len(summaries) < self._collective.world_size:
            accumulator = self._ensure_accumulator(accumulator, loader)
        fingerprint, baseline = accumulator.merge_summaries(summaries)
        self.adapter = accumulator.adapter
        self._are_adapters_final = all(summary.is_adapter_final for summary in summaries)
        if any(summary.has_misread_labels for summary in summaries):
            raise UndefinedError(
                "Later masks showed that 255 marks pixels to ignore, as it will from now on."
            )
        has_sample = all(summary.is_sampling for summary in summaries)
        data = self._select_data(accumulator, fingerprint, loader, has_sample)
        if data is self._held_data and data.fingerprint["usual"]["content"] == fingerprint["content"]:
            data = replace(data, fingerprint={**data.fingerprint, "usual": {**fingerprint, "repeats": True}})
        data = replace(data, adapter=accumulator.adapter, baseline=baseline)
        if not self._trainer.sanity_checking:  # whose sample is small, and which hooks may treat differently
            self._held_data = data
            self._data_builder.clear_ood_cache()
        return data

    def release_weights(self) -> None:
        """Drop the reference to the validated model, which under FSDP is a gathered copy."""
        self._source = WeightSource(self._module)
        self._engine.executor.release_weights()

    def collect_without_loop(self, source: WeightSource) -> EvaluationData:
        """Return the data from a pass on a replica, for a resumed fit that has no validation left."""
        loader = lightning_internals.set_up_validation_loader(self._trainer, self._loader_index)
        validation = ReplicaValidation(
            self._engine.executor, loader, self._transfer_batch, self._adapter_options
        )
        with self._collective.propagate_errors():
            accumulator = validation.run_pass(source, self._engine.in_dist_capacity)
            fingerprint, baseline = accumulator.compute_summary(self._collective)
            data = self._data_builder.build_data(
                source.model, accumulator, fingerprint, loader, self._transfer_batch
            )
        return replace(data, baseline=baseline)

    def preserve_user_generators(self) -> AbstractContextManager[None]:
        """Restore the random generators of the user's data objects after we have read from them."""
        trainer = self._trainer
        roots = [trainer.val_dataloaders, self._module, getattr(trainer, "datamodule", None), self._options]
        return preserve_generators(roots, ignored=[trainer])

    def _should_collect(self, loader_index: int) -> bool:
        if not self.is_collecting or self._error:
            return False
        return lightning_internals.is_from_loader(self._trainer, loader_index, self._loader_index)

    def _observe_batch(self, batch: Any) -> BatchObservation | None:
        """Return the hashes and labels of `batch`, or None if a copy of the whole batch is needed."""
        accumulator = self._accumulator
        if accumulator is None or accumulator.needs_input_values or self._needs_batch_copies:
            return None
        if lightning_internals.is_batch_fetched_by_step(self._trainer):
            return None
        batch = lightning_internals.select_loader_batch(self._trainer, self._loader_index, batch)
        return None if batch is None else accumulator.observe_batch(batch)

    def _start_step_tracer(self) -> StepTracer | None:
        """Trace a validation's first step in full, eagerly. Of later ones record as little as is needed."""
        module_names, traces_losses, is_eager = None, True, True
        copies_arguments = True
        if self._accumulator:
            adapter = self._accumulator.adapter
            module_names = adapter.traced_module_names
            copies_arguments = adapter.input_module_name is not None
            can_intercept = all(
                lightning_internals.can_intercept_calls(self._module, name) for name in module_names
            )
            is_eager = adapter.needs_step_trace and (self._needs_eager_steps or not can_intercept)
            if not (can_intercept or is_eager):
                return None  # the replica computes the logits again
            # A function mode would recompile later graphs, so a compiled model gets one only if it must.
            allows_function_mode = adapter.needs_step_trace or not lightning_internals.is_compiled(
                self._module
            )
            traces_losses = adapter.output_spec.label_source == "loss" and allows_function_mode
        if is_eager:
            self._tracing.enter_context(force_eager)
        is_in_step = partial(lightning_internals.is_in_validation_step, self._trainer)
        return self._tracing.enter_context(
            closing(StepTracer(self._module, module_names, is_in_step, traces_losses, copies_arguments))
        )

    def _accumulate_batch(self, batch: Any, step: StepTracer | None) -> None:
        if self._accumulator is None:
            self._accumulator = self._create_accumulator(batch, step)
        self._accumulator.add_batch(batch, step, partial(self._predict_logits, batch))
        if step and not step.losses and self._accumulator.adapter.output_spec.label_source == "loss":
            self._needs_eager_steps = True

    def _create_accumulator(self, batch: Any, step: StepTracer | None) -> ValidationAccumulator:
        """Infer the adapter from a validation's first batch, and decide whether to sample inputs."""
        step_context = self._trainer.precision_plugin.val_step_context
        with use_global_seed(0, self._module.device):
            adapter = infer_adapter(
                self._source.model,
                batch,
                self._adapter_options,
                step,
                self._gradients,
                self.adapter,
                step_context,
            )
        loader = lightning_internals.get_validation_loader(self._trainer, self._loader_index)
        held = self._held_data
        if held and loader is self._sampled_loader and not self._has_data_changed:
            is_compatible = _are_adapters_compatible(held.adapter, adapter)
            if is_compatible and held.fingerprint["usual"]["shape"] == describe_shape(
                adapter.read_batch(batch, step)[0]
            ):
                return ValidationAccumulator(adapter, self._adapter_options, loader, 0)
        capacity = self._engine.in_dist_capacity
        return ValidationAccumulator(
            adapter, self._adapter_options, loader, capacity, self._find_resumed_rows(loader)
        )

    def _find_resumed_rows(self, loader: Any) -> Mapping[int, int] | None:
        """Return the hash of each input that the run held before it was resumed, by dataset index."""
        fingerprint = self._resumed_fingerprint
        if fingerprint is None or self._held_data or self._trainer.sanity_checking:
            return None
        order = LoaderOrder.from_loader(loader)
        return (
            fingerprint["rows"] if order.is_fixed and fingerprint["usual"]["length"] == order.length else None
        )

    def _ensure_accumulator(
        self, accumulator: ValidationAccumulator | None, loader: Any
    ) -> ValidationAccumulator:
        """Give a rank that saw no batch an empty accumulator, with another rank's adapter."""
        # The user's own functions need not pickle, and each rank has them.
        user_functions: Any = {
            name: self._options[name] for name in ("unpack", "forward") if name in self._options
        }
        omitted_functions: Any = dict.fromkeys(user_functions)
        local_adapter = replace(accumulator.adapter, **omitted_functions) if accumulator else None
        adapters = list(filter(None, self._collective.all_gather(local_adapter)))
        require(adapters, "The validation loader gave no batch. Give it data, or choose a `val_loader`.")
        if accumulator:
            return accumulator
        adapter = replace(adapters[0], **user_functions)
        return ValidationAccumulator(adapter, self._adapter_options, loader, self._engine.in_dist_capacity)

    def _select_data(
        self, accumulator: ValidationAccumulator, fingerprint: Fingerprint, loader: Any, has_sample: bool
    ) -> EvaluationData:
        """Return the held data if it still matches the validation data, or else this validation's sample.

        The held data is discarded if the adapter or the dataset has changed. It is reused if the loader is
        the same object, or if this validation sampled no inputs. A reloaded loader is sampled again, and the
        held data is reused only if the fingerprints match, so that the AUCs stay comparable.

        Raises:
            SetupError: The held data is discarded, and this validation sampled no inputs to replace it.
        """
        if self._held_data:
            is_compatible = _are_adapters_compatible(self._held_data.adapter, accumulator.adapter)
            if not (is_compatible and is_same_dataset(self._held_data.fingerprint["usual"], fingerprint)):
                self._has_data_changed |= is_compatible
                self._held_data = None
        held = self._held_data
        if held and (loader is self._sampled_loader or not has_sample):
            return held
        require(has_sample, "The validation data has changed. It is sampled afresh next time.")
        if loader is not self._sampled_loader:
            self._data_builder.clear_ood_cache()
        self._sampled_loader = loader
        # All ranks must hold the same data, since it decides which collectives the next validation runs.
        with self._collective.propagate_errors(), self.preserve_user_generators():
            data = self._data_builder.build_data(
                self._source.model, accumulator, fingerprint, loader, self._transfer_batch
            )
        return held if held and is_same_data(held.fingerprint, data.fingerprint) else data

    def _transfer_batch(self, batch: Any) -> Any:
        return lightning_internals.transfer_validation_batch(self._trainer, self._loader_index, batch)

    def _predict_logits(self, batch: Any, inputs: Inputs) -> Tensor:
        assert self._accumulator is not None
        self._needs_batch_copies = True
        if isinstance(batch, BatchObservation) and not hash_rows(inputs).equal(batch.hashes):
            raise RuntimeError(
                "`validation_step` edited its inputs in place, and called the model differently than on "
                "earlier batches. Each batch is copied from now on."
            )
        return self._engine.executor.predict_logits(self._source, self._accumulator.adapter, inputs)

    def _get_ood_sources(self) -> Any:
        hook = find_ood_dataloader_hook(self._trainer)
        if "unusual" in self._options or hook is None:
            return self._options.get("unusual")
        with use_global_seed(0, self._module.device):
            return hook()


def _are_adapters_compatible(earlier: ModelAdapter, later: ModelAdapter) -> bool:
    """Return whether inputs and labels that `earlier` has read also suit `later`."""
    return _describe_batch_layout(earlier) == _describe_batch_layout(later)


def _describe_batch_layout(adapter: ModelAdapter) -> tuple[Any, ...]:
    call_spec = getattr(adapter.unpack, "__self__", None)
    input_keys = call_spec.source_keys if isinstance(call_spec, CallSpec) else None
    return adapter.task.name, adapter.output_spec.label_key, adapter.input_module_name, input_keys
