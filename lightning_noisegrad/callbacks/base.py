"""Lightning's hooks. The first of our callbacks forwards them for all, so their order is irrelevant."""

import importlib
import importlib.util
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from pytorch_lightning import LightningModule, Trainer

from lightning_noisegrad.callbacks.checkpoint_files import is_saving_own_checkpoint
from lightning_noisegrad.callbacks.component import Component
from lightning_noisegrad.callbacks.trainer_checks import check_has_validation, check_strategy
from lightning_noisegrad.callbacks.trainer_driver import TrainerDriver
from lightning_noisegrad.engine.state import RunStore
from lightning_noisegrad.lightning_internals import is_instance_by_name
from lightning_noisegrad.model.fsdp import check_full_model_fits
from lightning_noisegrad.reporting.console import print_message

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    from pytorch_lightning import Callback as LightningCallback
else:
    _NAMESPACES = [importlib.import_module(name) for name in ("pytorch_lightning", "lightning.pytorch")]

    class LightningCallback(*(namespace.Callback for namespace in _NAMESPACES)):
        """Each namespace's Trainer and CLI accept only their own `Callback`, so this is both."""


class BaseCallback(LightningCallback):
    """The first of these in a Trainer has a `TrainerDriver` for each prefix, and the others have none."""

    prefix = ""
    _drivers: Sequence[TrainerDriver] = ()

    def list_components(self, trainer: Trainer) -> list[Component]:
        """Return the components that this callback adds to the run."""
        assert isinstance(self, Component)
        return [self]

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return f"{type(self).__qualname__}[{self.prefix}]" if self.prefix else type(self).__qualname__

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._drivers = ()
        callbacks = [callback for callback in trainer.callbacks if isinstance(callback, BaseCallback)]  # type: ignore[attr-defined]
        if self is not callbacks[0]:
            return
        is_driven = stage in ("fit", "validate")
        if is_driven:
            check_strategy(trainer)
            _move_before_weight_swaps(trainer, self)
        components_by_prefix = defaultdict(list)
        for callback in callbacks:
            for component in callback.list_components(trainer):
                components_by_prefix[component.prefix.rstrip("/")].append(component)
        for components in components_by_prefix.values():
            _share_run_store(components, is_fitting=stage == "fit", is_new_run=trainer.global_step == 0)
        if is_driven:
            self._drivers = [
                TrainerDriver(trainer, components) for components in components_by_prefix.values()
            ]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for driver in self._drivers:  # Lightning calls each callback's `load_state_dict` next
            driver.reset_state_for_resume()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not is_saving_own_checkpoint(trainer):
            for driver in self._drivers:
                driver.record_stored_state()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_full_model_fits(pl_module, trainer.strategy.root_device)
        for driver in self._drivers:
            driver.resolve_moved_files()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._drivers:  # not in `setup`, which the Tuner calls too, though it never validates with us
            check_has_validation(trainer)
        for driver in self._drivers:
            driver.record_learning_rates()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        for driver in self._drivers:
            driver.start_training_step(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stop_tracing()
        for driver in self._drivers:
            driver.training_tracer.count_step(batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_tracing()
        for driver in self._drivers:
            driver.start_validation()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for driver in self._drivers:
            driver.collector.start_batch(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._stop_tracing()
        for driver in self._drivers:
            driver.collector.finish_batch(batch, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for driver in self._drivers:
            driver.evaluate_and_log()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for driver in self._drivers:
            driver.save_best_and_check_stop()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_tracing()
        for driver in self._drivers:
            driver.gather_final_weights()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for driver in self._drivers:
            driver.finalize_fit(is_interrupted=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop_tracing()
        if trainer.state.fn == "fit":
            if isinstance(exception, KeyboardInterrupt) or is_instance_by_name(exception, "SIGTERMException"):
                self._finalize_after_signal()
            else:
                for driver in self._drivers:
                    driver.report_failed_fit(exception)
        self._close_drivers()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_tracing()
        self._close_drivers()
        if stage == "fit":
            for component in self.list_components(trainer):
                component.send_results_to_main_process(trainer)

    def _finalize_after_signal(self) -> None:
        try:
            with _allow_interrupt():
                for driver in self._drivers:
                    driver.finalize_fit(is_interrupted=True)
                    driver.engine.artifact_logger.wait_for_images()
        except KeyboardInterrupt:
            print_message("Interrupted again, so lightning_noisegrad skips the rest of its results.")
            for driver in self._drivers:
                driver.engine.artifact_logger.cancel_pending()

    def _stop_tracing(self) -> None:
        for driver in reversed(self._drivers):
            driver.stop_tracing()

    def _close_drivers(self) -> None:
        drivers, self._drivers = self._drivers, ()
        for driver in drivers:
            driver.engine.executor.device_samples.clear()
            driver.engine.artifact_logger.wait_for_images()


def _share_run_store(components: Sequence[Component], is_fitting: bool, is_new_run: bool) -> None:
    """Give the components of one prefix one store. Lightning loads a checkpoint's state after this."""
    store = next((each.store for each in components if each.name == "monitor"), components[0].store)
    if is_fitting:
        store = RunStore() if is_new_run else RunStore(store.state)
    for component in components:
        component.attach_store(store, is_fitting)


def _move_before_weight_swaps(trainer: Any, callback: BaseCallback) -> None:
    """Weight averaging swaps the validated weights out in `on_validation_epoch_end`, so ours runs first."""
    earlier_callbacks = trainer.callbacks[: trainer.callbacks.index(callback)]
    hook_owners = {
        type(other).on_validation_epoch_end.__qualname__.split(".")[0] for other in earlier_callbacks
    }
    if hook_owners - {"Callback", "RichProgressBar"}:
        # A new list, because Lightning is iterating over the old one.
        trainer.callbacks = [callback, *(other for other in trainer.callbacks if other is not callback)]


@contextmanager
def _allow_interrupt() -> Iterator[None]:
    """Let a second Ctrl-C leave the block. Lightning ignores SIGINT while it handles the first."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield
