"""Acting on a sustained degradation: stop the Trainer, or report why it goes on."""

from collections.abc import Sequence
from functools import partial

from pytorch_lightning import Trainer

from lightning_noisegrad.callbacks.learning_rate_schedule import is_decay_pending
from lightning_noisegrad.engine.engine import MonitorEngine
from lightning_noisegrad.reporting.degradation_text import describe_continuation, describe_stop
from lightning_noisegrad.selection.degradation import Degradation
from lightning_noisegrad.selection.early_stopping import ContinueReason


class StopController:
    """Adds to the stop rule what only the Trainer knows: its schedule, and its minimum and maximum length.

    Attributes:
        stop: The degradation that has stopped this fit, if one has.
    """

    def __init__(self, trainer: Trainer, engine: MonitorEngine) -> None:
        self.stop: Degradation | None = None
        self._trainer = trainer
        self._engine = engine

    def handle_degradations(self, degradations: Sequence[Degradation]) -> None:
        """Stop on the first of the `degradations` if the rule allows it, or else report each once."""
        trainer = self._trainer
        is_last_epoch = self._count_finished_epochs() == trainer.max_epochs
        if is_last_epoch or trainer.global_step == trainer.max_steps:
            return
        for index, degradation in enumerate(degradations):
            is_reported = degradation.set_name in self._engine.state.reported_degradations
            if index > 0 and is_reported:
                continue
            reason = self._find_continue_reason(degradation)
            if reason is None:
                trainer.should_stop = True
                self.stop = degradation
                self._engine.update_state(stop_message=describe_stop(degradation))
                return
            if not is_reported:
                self._report_degradation(degradation, reason)

    def _find_continue_reason(self, degradation: Degradation) -> ContinueReason | None:
        trainer, engine = self._trainer, self._engine
        if engine.stop_rule is None:
            return ContinueReason.STOPPING_DISABLED
        check_schedule = partial(is_decay_pending, trainer, engine.state.learning_rate_ranges)
        check_schedule_once = partial(engine.collective.broadcast_from_rank_zero, check_schedule)
        reason = engine.stop_rule.find_continue_reason(engine.state.history, degradation, check_schedule_once)
        # `should_stop` latches, so setting it early would stop the run at `min_epochs` even after a recovery.
        has_min_epochs = self._count_finished_epochs() >= (trainer.min_epochs or 0)
        has_min_steps = trainer.global_step >= (trainer.min_steps or 0)
        if reason is None and not (has_min_epochs and has_min_steps):
            return ContinueReason.MINIMUM_NOT_REACHED
        return reason

    def _report_degradation(self, degradation: Degradation, reason: ContinueReason) -> None:
        engine, state = self._engine, self._engine.state
        saved = [record for record in state.history if record["step"] in state.checkpoints]
        earlier = engine.degradation_rule.select_checkpoint_before(degradation, saved)
        earlier_step = earlier["step"] if earlier else None
        engine.update_state(
            reported_degradations={**state.reported_degradations, degradation.set_name: earlier_step}
        )
        checkpoint_path = state.checkpoints[earlier["step"]] if earlier else ""
        text = describe_continuation(degradation, reason, earlier, checkpoint_path)
        engine.print_once(text)
        engine.artifact_logger.log_text("detection/decline", text)

    def _count_finished_epochs(self) -> int:
        return self._trainer.current_epoch + self._trainer.is_last_batch
