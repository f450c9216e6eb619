"""Driving one prefix's engine from a Trainer's `fit` or `validate`."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pytorch_lightning import Trainer

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.callbacks.best_checkpoints import BestCheckpoints
from lightning_noisegrad.callbacks.checkpoint_store import TrainerCheckpointStore
from lightning_noisegrad.callbacks.component import Component, build_engine_config, merge_shared_options
from lightning_noisegrad.callbacks.directories import create_unique_path, get_log_directory
from lightning_noisegrad.callbacks.learning_rate_schedule import widen_learning_rate_ranges
from lightning_noisegrad.callbacks.resumed_run import load_earlier_result, resolve_state_paths
from lightning_noisegrad.callbacks.stop_controller import StopController
from lightning_noisegrad.callbacks.training_tracer import TrainingTracer
from lightning_noisegrad.callbacks.validation_collector import ValidationCollector
from lightning_noisegrad.callbacks.weight_averaging import WeightSwapDetector, read_averaged_weights
from lightning_noisegrad.data.file_io import file_exists
from lightning_noisegrad.engine.engine import Evaluation, MonitorEngine
from lightning_noisegrad.engine.finalization import FinalizationRequest
from lightning_noisegrad.engine.results import RunResult
from lightning_noisegrad.engine.run_files import OutputLocations
from lightning_noisegrad.engine.state import RunState, RunStore
from lightning_noisegrad.errors import FailureLog, UndefinedError
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.plan import BudgetState, EvaluationContext
from lightning_noisegrad.model.chunking import MemoryBudgetTracker
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.fsdp import gather_full_model, is_sharded
from lightning_noisegrad.model.precision import Precision
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.artifact_logger import ArtifactLogger
from lightning_noisegrad.reporting.console import show_progress
from lightning_noisegrad.reporting.image_loggers import filter_loggers_by_class, list_image_loggers
from lightning_noisegrad.reporting.log_keys import to_mlflow_key


class TrainerDriver:
    """Lasts for one call of `fit` or `validate`. The latter leaves the run's state as it was."""

    def __init__(self, trainer: Trainer, components: Sequence[Component]) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._is_fit = trainer.state.fn == "fit"
        self._run_store = components[0].store
        self._restores_best_weights = any(getattr(each, "restore_best_weights", False) for each in components)
        options = merge_shared_options(components)
        self.engine = _create_engine(trainer, components, self._run_store if self._is_fit else RunStore())
        self.collector = ValidationCollector(trainer, self.engine, options)
        self.training_tracer = TrainingTracer(self._module, has_explicit_task="task" in options)
        self._best_checkpoints = BestCheckpoints(trainer, self.engine, self._run_store)
        self._stop_controller = StopController(trainer, self.engine)
        self._swap_detector = WeightSwapDetector(self._module)
        self._memory_budget = MemoryBudgetTracker()
        self._model: Any = self._module  # under FSDP, a gathered copy during a validation and after training
        self._evaluation: Evaluation | None = None  # of the current validation
        self._is_evaluation_due = False
        self._has_validated_weights = False  # whether the module now holds the weights under validation
        self._has_trained = False

    def reset_state_for_resume(self) -> None:
        """Clear the state of a fit that is about to load a checkpoint's."""
        if self._is_fit:
            self._run_store.state = RunState()

    def resolve_moved_files(self) -> None:
        """Update the paths in a resumed run's state, since its directory may have moved."""
        if not self._trainer.ckpt_path:
            return
        checkpoint_path = os.fspath(self._trainer.ckpt_path)

        def resolve_state() -> RunState:
            self.engine.update_state(**resolve_state_paths(self.engine.state, checkpoint_path))
            return replace(self.engine.state, **self._best_checkpoints.recover_from_killed_write())

        with self._warn_on_all_ranks("looking for the run's files"):
            self._run_store.state = self.engine.collective.broadcast_from_rank_zero(resolve_state)

    def record_stored_state(self) -> None:
        """Note that the user is saving a checkpoint, whose state names our best one."""
        self._best_checkpoints.record_stored_state()

    def record_learning_rates(self) -> None:
        """Add the present learning rates to their ranges in the run's state."""
        ranges = widen_learning_rate_ranges(self._trainer, self.engine.state.learning_rate_ranges)
        self.engine.update_state(learning_rate_ranges=ranges)

    def start_training_step(self, batch: Any) -> None:
        """Observe the coming training step."""
        self._has_trained = True
        self._swap_detector.compare_training_weights()
        self.training_tracer.start_step(batch, self.collector.adapter)

    def stop_tracing(self) -> None:
        """End the trace of the current training or validation step."""
        self.collector.stop_tracing()
        self.training_tracer.stop_tracing()

    def start_validation(self) -> None:
        """Collect this validation if it is to be evaluated, or if the set-up is yet to be checked."""
        engine = self.engine
        self._has_validated_weights = True
        self._is_evaluation_due = not self._trainer.sanity_checking
        if not self._is_fit:
            engine.update_state(budget=BudgetState(self._run_store.state.budget.sample_count))
        elif self._is_evaluation_due:
            self.record_learning_rates()
            engine.update_state(validation_count=engine.state.validation_count + 1)
            period = engine.config.detection.every_n_validations if engine.config.detection else None
            self._is_evaluation_due = engine.state.validation_count % (period or 1) == 0
        if self._is_evaluation_due or self._trainer.sanity_checking or engine.checked_task is None:
            if is_sharded(self._module):
                with engine.collective.propagate_errors():
                    self._model = gather_full_model(self._module)
            gradients = self.training_tracer.gradients
            self.collector.start_validation(
                self._build_weight_source(), gradients, self._run_store.state.data_fingerprint
            )

    def evaluate_and_log(self) -> None:
        """Evaluate the validated weights, and log the scalars, which Lightning allows only in this hook."""
        if self.collector.is_collecting:
            self._evaluate_collected_data()
            if self._is_evaluation_due:
                self._log_scalars(
                    self._evaluation.scalars if self._evaluation else self.engine.get_undefined_scalars()
                )
        self._swap_detector.record_validated_weights()
        self._has_validated_weights = False

    def save_best_and_check_stop(self) -> None:
        """Log the images, write the best checkpoint, and act on a degradation."""
        engine, trainer = self.engine, self._trainer
        evaluation, self._evaluation = self._evaluation, None
        self._model = self._module
        self.collector.release_weights()
        self._memory_budget.record_evaluation_peak(self._module.device)
        if evaluation is None:
            return
        with engine.failures.warn_and_continue("the dashboard", trainer.current_epoch):
            engine.log_artifacts(evaluation, lightning_internals.get_logging_step(trainer))
            if filter_loggers_by_class(trainer.loggers, "CometLogger"):  # a late image would rewind its step
                engine.artifact_logger.wait_for_images()
        if not self._is_fit or evaluation.result.record is None:
            return
        if self._keeps_checkpoints:
            with engine.failures.warn_and_continue("the best checkpoint", trainer.current_epoch):
                self._best_checkpoints.save_snapshot()
        if evaluation.degradations:
            with self._warn_on_all_ranks("the early stop"):
                self._stop_controller.handle_degradations(evaluation.degradations)

    def gather_final_weights(self) -> None:
        """Under FSDP, gather the weights while they are still on their devices."""
        self._model = gather_full_model(self._module)

    def finalize_fit(self, is_interrupted: bool) -> None:
        """Store and print the run's result. After a signal no rank waits for another."""
        engine, trainer = self.engine, self._trainer
        self._finish_best_checkpoint(Collective() if is_interrupted else engine.collective)
        result = None
        with engine.failures.warn_and_continue("the verdict"), self.collector.preserve_user_generators():
            result = self._compute_result(is_interrupted)
        if result is None:
            result = RunResult.from_missing_verdict(
                f"It failed: {engine.failures.latest_errors['the verdict']}"
            )
        if engine.config.detection is None:
            return
        if trainer.world_size > 1 and not is_interrupted:
            trainer.strategy.barrier()  # after which the first rank has written what it could
        self._run_store.result = result
        engine.print_once(result.report.verdict)
        if self._stop_controller.stop:
            engine.update_state(stop_message=result.report.verdict)
            engine.artifact_logger.log_text("detection/early_stop", result.report.verdict)

    def report_failed_fit(self, exception: BaseException) -> None:
        """Say why a fit that has raised has no verdict, unless it raised before its first training step."""
        self._finish_best_checkpoint(Collective())
        if self.engine.config.detection and (self._has_trained or self.engine.has_evaluated):
            reason = f"The fit ended with {type(exception).__name__}. Resume it, or `audit` its checkpoints."
            self._run_store.result = RunResult.from_missing_verdict(reason)
            self.engine.print_once(self._run_store.result.report.verdict)

    @property
    def _keeps_checkpoints(self) -> bool:
        """True with a stopper. Without one, it requires a checkpoint callback and a task with a metric."""
        has_metric = self.engine.checked_task != "features"
        return self.engine.stop_rule is not None or (
            self._trainer.checkpoint_callback is not None and has_metric
        )

    def _finish_best_checkpoint(self, collective: Collective) -> None:
        with self.engine.failures.warn_and_continue("the best checkpoint"):
            self._best_checkpoints.finish_pending_write(collective)

    def _evaluate_collected_data(self) -> None:
        source = self._build_weight_source()
        data = None
        if self.engine.checked_task is None:
            data = self._check_first_data(source)
            if data is None:
                return
        with self._warn_on_all_ranks("the evaluation"):
            data = data or self._finish_and_check_data(source)
            if self._is_evaluation_due:
                self._evaluate_weights(source, data)

    def _check_first_data(self, source: WeightSource) -> EvaluationData | None:
        """Return the validation's data, or None after an `UndefinedError`. Any other error propagates."""
        with self._warn_on_all_ranks("the evaluation", only=UndefinedError):
            return self._finish_and_check_data(source)
        return None

    def _finish_and_check_data(self, source: WeightSource) -> EvaluationData:
        self.training_tracer.send_totals(self.collector.adapter, self.engine.collective)
        data = self.collector.finish_validation()
        if data.task.name != self.engine.checked_task:
            self.engine.check_setup(source, data)
        return data

    def _evaluate_weights(self, source: WeightSource, data: EvaluationData) -> None:
        engine, trainer = self.engine, self._trainer
        context = EvaluationContext(trainer.current_epoch, trainer.global_step)
        if not self._is_fit:
            self._evaluation = engine.evaluate(source, data, context)
            return
        if not engine.has_evaluated:
            self._assign_path_prefix()
        input_count, training_loss = self.training_tracer.pop_totals()
        previous_step = engine.state.rows[-1]["step"] if engine.state.rows else 0
        context = replace(
            context,
            is_training=True,
            trained_input_count=input_count,
            trained_step_count=max(0, trainer.global_step - previous_step),
            run_fraction=_compute_run_fraction(trainer),
            training_loss=training_loss,
        )
        self._best_checkpoints.send_file_status()
        self._evaluation = engine.evaluate(source, data, context)
        if self._evaluation.result.record and self._keeps_checkpoints:
            self._best_checkpoints.snapshot_if_selected(source.model)

    def _assign_path_prefix(self) -> None:
        """The ranks agree on it early, since after a signal they cannot."""
        if not self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.engine.update_state(
                path_prefix=create_unique_path(self._trainer, self.engine.collective, "detector")
            )

    def _log_scalars(self, scalars: Mapping[str, float]) -> None:
        if filter_loggers_by_class(self._trainer.loggers, "MLFlowLogger"):
            scalars = {to_mlflow_key(key): value for key, value in scalars.items()}
        # Only the `seconds/` values differ between ranks. Reducing by "max" keeps the other values exact,
        # whereas "mean" could round them.
        sync_dist = self._trainer.world_size > 1
        self._module.log_dict(
            scalars, reduce_fx="max", sync_dist=sync_dist, add_dataloader_idx=False, batch_size=1
        )

    def _compute_result(self, is_interrupted: bool) -> RunResult:
        engine, trainer = self.engine, self._trainer
        is_resumed_without_steps = bool(engine.state.history) and not self._has_trained and not is_interrupted
        if not engine.has_evaluated and not is_resumed_without_steps:
            return RunResult.from_missing_verdict(self._explain_missing_evaluation(is_interrupted))
        source, has_validation_weights = self._find_last_weights(
            has_train_end_run=self._has_trained and not is_interrupted
        )
        restores_best_weights = (
            self._restores_best_weights and engine.stop_rule is not None and not is_interrupted
        )
        allows_collectives = trainer.world_size == 1 or not is_interrupted
        store = TrainerCheckpointStore(trainer, engine, source, restores_best_weights, allows_collectives)
        verdict_path = f"{engine.state.path_prefix}.json"
        if not engine.has_evaluated and engine.state.path_prefix and file_exists(verdict_path):
            if engine.state.best_path:
                with engine.failures.warn_and_continue("restoring the best weights"):
                    store.restore_weights(engine.state.best_path)
            return load_earlier_result(verdict_path, self._module)

        data = None
        if not engine.has_evaluated:  # the earlier fit was killed between its last checkpoint and its verdict
            self._module.to(trainer.strategy.root_device)
            data = self.collector.collect_without_loop(source)
            engine.check_setup(source, data)
            self._assign_path_prefix()
        # Lightning has counted the last epoch as done, unless a signal ended it.
        last_epoch = trainer.current_epoch if is_interrupted else trainer.current_epoch - 1
        epoch = max(engine.state.history[-1]["epoch"] if engine.state.history else 0, last_epoch)
        log_directory = get_log_directory(trainer) if trainer.is_global_zero else None
        datamodule_hyperparameters = getattr(getattr(trainer, "datamodule", None), "hparams", {})
        request = FinalizationRequest(
            source,
            EvaluationContext(epoch, trainer.global_step),
            OutputLocations(
                log_directory, engine.state.path_prefix or None, engine.config.prefix, trainer.is_global_zero
            ),
            {**datamodule_hyperparameters, **self._module.hparams},
            has_validation_weights,
            is_interrupted,
            self._stop_controller.stop,
        )
        result = engine.finalize(request, store, data)  # whose page may show the heatmaps of a peak
        if engine.state.history and not is_interrupted:
            with engine.failures.warn_and_continue("removing the peak checkpoints"):
                self._best_checkpoints.remove_peak_checkpoints()
        return result

    def _explain_missing_evaluation(self, is_interrupted: bool) -> str:
        if "the evaluation" in self.engine.failures.latest_errors:
            return f"No validation could be evaluated. {self.engine.failures.latest_errors['the evaluation']}"
        if is_interrupted:
            return "The fit was interrupted before its first evaluation."
        detection = self.engine.config.detection
        if detection and detection.every_n_validations and self.engine.state.validation_count:
            cause = f"`every_n_validations={detection.every_n_validations}` skipped all its validations"
        else:
            cause = "it ran no validation"
        return f"This fit has no detector, since {cause}. `audit` makes one for the model or its checkpoints."

    def _find_last_weights(self, has_train_end_run: bool) -> tuple[WeightSource, bool]:
        """Return the last weights, and whether they are those that a validation would see.

        Weight averaging puts its average into the module in `on_train_end`. The module has left its device.
        """
        source = replace(self._build_weight_source(), device=self._trainer.strategy.root_device)
        if has_train_end_run or self._has_validated_weights:
            return source, True
        averaged_weights = read_averaged_weights(self._trainer)
        if averaged_weights is not None:
            return replace(source, state_dict=averaged_weights), True
        self._swap_detector.compare_training_weights()  # no training step may have followed the validation
        return source, not self._swap_detector.has_seen_swap

    def _build_weight_source(self) -> WeightSource:
        device = self._trainer.strategy.root_device
        precision = Precision.from_trainer_precision(self._trainer.precision, device)
        memory_budget_bytes = self._memory_budget.measure_budget(device) if self._is_fit else None
        return WeightSource(self._model, precision=precision, memory_budget_bytes=memory_budget_bytes)

    @contextmanager
    def _warn_on_all_ranks(self, description: str, only: type[Exception] = Exception) -> Iterator[None]:
        """If the block raises on any rank, all ranks leave it. For an error of type `only`, rank 0 warns."""
        with (
            self.engine.failures.warn_and_continue(description, self._trainer.current_epoch, only),
            self.engine.collective.propagate_errors(),
        ):
            yield


def _create_engine(trainer: Trainer, components: Sequence[Component], store: RunStore) -> MonitorEngine:
    """Only the first rank has loggers and a progress bar."""
    config = build_engine_config(components)
    writers, image_loggers, progress_bar = [], [], None
    if trainer.is_global_zero:
        writers = [
            logger.experiment for logger in filter_loggers_by_class(trainer.loggers, "TensorBoardLogger")
        ]
        image_loggers = list_image_loggers(trainer.loggers, get_log_directory(trainer))
        progress_bar = trainer.progress_bar_callback
    failures = FailureLog(is_silent=not trainer.is_global_zero)
    artifact_logger = ArtifactLogger(config.prefix, failures, writers, image_loggers)
    collective = Collective(trainer.global_rank, trainer.world_size)
    return MonitorEngine(config, store, collective, artifact_logger, partial(show_progress, progress_bar))


def _compute_run_fraction(trainer: Trainer) -> float:
    """Return the fraction of the run's steps that are done, or 0 if it has no set end."""
    fraction = trainer.global_step / trainer.max_steps if trainer.max_steps > 0 else 0.0
    batch_count = trainer.num_training_batches
    if trainer.max_epochs and trainer.max_epochs > 0 and 0 < batch_count < math.inf:
        # Epochs are counted in batches, since a batch may take several optimizer steps.
        epoch_count = trainer.current_epoch + (trainer.fit_loop.batch_idx + 1) / batch_count
        fraction = max(fraction, epoch_count / trainer.max_epochs)
    return min(1.0, fraction)
