"""The `CheckpointStore` of a fit, through which the engine's finalization reaches the Trainer."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytorch_lightning import Trainer

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.callbacks.checkpoint_files import read_checkpoint_weights, write_checkpoint
from lightning_noisegrad.callbacks.directories import create_unique_path
from lightning_noisegrad.data.file_io import file_exists
from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.engine.engine import MonitorEngine
from lightning_noisegrad.engine.replica_validation import run_load_hook
from lightning_noisegrad.model.fsdp import shard_state_dict
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.selection.checkpoint_selection import UserSelection


@dataclass(frozen=True)
class TrainerCheckpointStore:
    """All ranks call its methods in the same order.

    Attributes:
        last_weights: Their model is the LightningModule or, under FSDP, a gathered copy of it.
        restores_best_weights: Whether the user has asked for `restore_best_weights`.
        allows_collectives: False after a signal in a run with several ranks. Each rank may have been
            interrupted at a different point, so a collective could deadlock.
    """

    trainer: Trainer
    engine: MonitorEngine
    last_weights: WeightSource
    restores_best_weights: bool
    allows_collectives: bool

    def get_path(self, record: Record) -> str:
        """Return the checkpoint that was saved at the validation of `record`, or ""."""
        return self.engine.state.checkpoints.get(record["step"], "")

    def read_weights(self, path: str) -> Mapping[str, Any]:
        """Return the state dict in `path`. The module's load hook runs on a replica."""
        model = self.last_weights.model
        return read_checkpoint_weights(self.trainer, path, model, partial(run_load_hook, model))

    def restore_weights(self, path: str) -> bool:
        """Load `path` into the module, and into its gathered copy, if the user has asked for that."""
        if not self.restores_best_weights:
            return False
        module, collective = self.trainer.lightning_module, self.engine.collective
        read_weights = partial(read_checkpoint_weights, self.trainer, path, module, module.on_load_checkpoint)
        with collective.propagate_errors():
            weights = collective.broadcast_from_rank_zero(read_weights)
        self.trainer.strategy.barrier()
        module.load_state_dict(shard_state_dict(weights, module.state_dict()), strict=module.strict_loading)
        if self.last_weights.model is not module:
            self.last_weights.model.load_state_dict(weights, strict=module.strict_loading)
        return True

    def ensure_recommended_checkpoint(self, existing_path: str, needs_last_weights: bool) -> str:
        """Return `existing_path`, or a new checkpoint of the last weights if the first rank needs one."""
        trainer, collective = self.trainer, self.engine.collective
        if not self.allows_collectives or not trainer.checkpoint_callback or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return existing_path
        with self.engine.failures.warn_and_continue("the last weights' checkpoint"):
            with collective.propagate_errors():
                path, needs_new_file = collective.broadcast_from_rank_zero(
                    lambda: (existing_path, needs_last_weights)
                )
                if needs_new_file:
                    path = self._write_last_weights()
            return path
        return existing_path

    def find_user_selection(self, history: Sequence[Record]) -> UserSelection | None:
        """Return the record of the best file of the first `ModelCheckpoint` that monitors a key."""
        for callback in self.trainer.checkpoint_callbacks:
            monitored_key = getattr(callback, "monitor", None)
            path = getattr(callback, "best_model_path", "")
            if monitored_key and file_exists(path) and not os.path.isdir(path):  # a directory holds shards
                step = lightning_internals.load_checkpoint(self.trainer, path)["global_step"]
                record = next((record for record in history if record["step"] == step), None)
                return UserSelection(record, monitored_key) if record else None
        return None

    def _write_last_weights(self) -> str:
        trainer, source = self.trainer, self.last_weights
        # `fit(ckpt_path="last")` would take a file whose name starts with "last".
        name = f"final-weights-step={trainer.global_step}"
        path = f"{create_unique_path(trainer, self.engine.collective, name)}.ckpt"
        if source.model is trainer.lightning_module:
            write_checkpoint(trainer, path, source.state_dict or source.model.state_dict())
        else:  # the sharded optimizers have left their devices
            write_checkpoint(trainer, path, {}, is_weights_only=True)
        return path
