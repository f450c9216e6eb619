"""The directories in which a fit's files go."""

import os
import uuid
from dataclasses import dataclass
from functools import partial
from typing import Self

from pytorch_lightning import Trainer

from lightning_noisegrad.model.distributed import Collective


def get_log_directory(trainer: Trainer) -> str | None:
    """Return the first logger's `log_dir`, or else where Lightning keeps that logger's checkpoints."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return logger.log_dir
    if trainer.logger is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    logger = trainer.logger
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(logger.save_dir or trainer.default_root_dir, str(logger.name), version)


def get_checkpoint_directory(trainer: Trainer) -> str:
    """Return the directory of the Trainer's own checkpoints, or where they would be."""
    directory = getattr(trainer.checkpoint_callback, "dirpath", None)
    if directory:
        return str(directory)
    log_directory = trainer.logger.log_dir if trainer.logger else None
    return os.path.join(log_directory or trainer.default_root_dir, "checkpoints")


@dataclass(frozen=True)
class UniquePaths:
    """New paths in the checkpoint `directory`, which end in a random `identifier`."""

    directory: str
    identifier: str

    @classmethod
    def from_trainer(cls, trainer: Trainer) -> Self:
        """Draw a new identifier."""
        return cls(get_checkpoint_directory(trainer), uuid.uuid4().hex[:8])

    def get_path(self, name: str) -> str:
        """Return the path that starts with `name`, without a suffix."""
        return os.path.join(self.directory, f"{name}-{self.identifier}")


def create_unique_path(trainer: Trainer, collective: Collective, name: str) -> str:
    """Return a new path without a suffix in the checkpoint directory, which is the same on all ranks."""
    return collective.broadcast_from_rank_zero(partial(UniquePaths.from_trainer, trainer)).get_path(name)
