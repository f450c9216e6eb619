"""Reading and writing, through a Trainer, checkpoints that hold exactly the weights that were scored."""

import io
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.data.file_io import write_file_atomically
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.model.host_copies import copy_to_host
from lightning_noisegrad.torch_internals import override_attribute


class _WeightSetter(LambdaCallback):
    """Replaces the weights in a checkpoint."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        super().__init__(on_save_checkpoint=partial(_set_checkpoint_weights, weights))


class _BackgroundCheckpointIO:
    """Stands in for a `TorchCheckpointIO` during one save, and writes the same file in a thread.

    The thread cannot call that plugin. It opens a transaction on fsspec's shared instance, which would defer
    or discard the files that the training thread writes meanwhile.
    """

    def __init__(self, checkpoint_io: Any, host_weights: Mapping[str, Any]) -> None:
        self.pending_write: Future[None] | None = None
        self._checkpoint_io = checkpoint_io
        self._host_weights = host_weights

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            snapshot = copy_to_host(checkpoint, self._host_weights)
        except Exception as error:
            log_fallback("The best checkpoint is written on the training thread", error)
            self._checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
            return
        executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="lightning_noisegrad_checkpoint")
        self.pending_write = executor.submit(_serialize_and_write, snapshot, path)
        executor.shutdown(wait=False)


def write_checkpoint(
    trainer: Trainer, path: str, weights: Mapping[str, Any], is_weights_only: bool = False
) -> None:
    """Save a checkpoint with `weights` in place of the module's.

    The write is synchronous, so the file is complete on return. If it raises, the partial file is removed.
    All ranks must call it.
    """
    _save_with_plugin(trainer, _get_synchronous_plugin(trainer), path, weights, is_weights_only)


def start_checkpoint_write(
    trainer: Trainer, path: str, host_weights: Mapping[str, Any]
) -> Future[None] | None:
    """Like `write_checkpoint`, but return the pending write, or None if this rank has none.

    `path` exists only once it is complete. A custom plugin need not be thread-safe or atomic, so it writes
    synchronously. `host_weights` is a result of `copy_to_host`.
    """
    checkpoint_io = _get_synchronous_plugin(trainer)
    # By name, since each of Lightning's two namespaces has this class.
    if getattr(checkpoint_io.save_checkpoint, "__qualname__", "") != "TorchCheckpointIO.save_checkpoint":
        write_checkpoint(trainer, path, host_weights)
        return None
    background_io = _BackgroundCheckpointIO(checkpoint_io, host_weights)
    _save_with_plugin(trainer, background_io, path, host_weights, is_weights_only=False)
    return background_io.pending_write


def is_saving_own_checkpoint(trainer: Trainer) -> bool:
    """In `on_save_checkpoint`, return whether this module has started the save."""
    return isinstance(trainer.callbacks[-1], _WeightSetter)  # type: ignore[attr-defined]


def read_checkpoint_weights(
    trainer: Trainer, path: str, model: nn.Module, run_load_hook: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """Return the state dict for `model`, read by the Trainer's plugin and passed through `run_load_hook`."""
    checkpoint = lightning_internals.load_checkpoint(trainer, path)
    run_load_hook(checkpoint)
    return _match_pruning(checkpoint["state_dict"], model.state_dict())


def _get_synchronous_plugin(trainer: Trainer) -> Any:
    checkpoint_io: Any = trainer.strategy.checkpoint_io
    if lightning_internals.is_instance_by_name(checkpoint_io, "AsyncCheckpointIO"):
        return checkpoint_io.checkpoint_io
    return checkpoint_io


def _save_with_plugin(
    trainer: Trainer, checkpoint_io: Any, path: str, weights: Mapping[str, Any], is_weights_only: bool
) -> None:
    # The setter goes last, since other callbacks may prune or swap the weights in the checkpoint.
    callbacks = [*trainer.callbacks, _WeightSetter(weights)]  # type: ignore[attr-defined]
    try:
        with (
            override_attribute(trainer.strategy, "checkpoint_io", checkpoint_io),
            lightning_internals.disable_sharded_checkpoints(trainer),
            override_attribute(trainer, "callbacks", callbacks),
        ):
            trainer.save_checkpoint(path, weights_only=is_weights_only)
    except Exception:
        trainer.strategy.barrier()  # the other ranks are waiting in the one that ends `save_checkpoint`
        with suppress(OSError):
            trainer.strategy.remove_checkpoint(path)
        raise


def _serialize_and_write(checkpoint: dict[str, Any], path: Any) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_file_atomically(path, buffer.getvalue())


def _set_checkpoint_weights(
    weights: Mapping[str, Any], trainer: Trainer, module: Any, checkpoint: dict[str, Any]
) -> None:
    state_dict = checkpoint["state_dict"]
    state_dict |= {
        key: weight for key, weight in _match_pruning(weights, state_dict).items() if key in state_dict
    }


def _match_pruning(weights: Mapping[str, Any], template: Mapping[str, Any]) -> dict[str, Any]:
    """Return `weights` with each pruned one as in `template`: `_orig` and `_mask`, or multiplied out."""
    weights = dict(weights)
    for key in template.keys() - weights.keys():
        unpruned_key = key.removesuffix("_orig")
        if f"{key}_orig" in weights and f"{key}_mask" in weights:
            weights[key] = weights.pop(f"{key}_orig") * weights.pop(f"{key}_mask")
        elif unpruned_key in weights and f"{unpruned_key}_mask" in template:
            weights[key] = weights.pop(unpruned_key)
            weights[f"{unpruned_key}_mask"] = torch.ones_like(weights[key])
    return weights
