"""Keeping the checkpoints that a run may recommend or name, while it trains."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytorch_lightning import Trainer
from torch import nn

from lightning_noisegrad.callbacks.checkpoint_files import start_checkpoint_write
from lightning_noisegrad.callbacks.directories import UniquePaths
from lightning_noisegrad.data.file_io import file_exists
from lightning_noisegrad.engine.engine import MonitorEngine
from lightning_noisegrad.engine.state import RunState, RunStore
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.host_copies import copy_to_host
from lightning_noisegrad.selection.checkpoint_selection import select_saved_best


@dataclass(frozen=True)
class _PendingCheckpoint:
    """A file whose write has started, and the steps whose files are not needed once it is complete."""

    path: str
    epoch: int
    superseded_steps: set[int]


@dataclass(frozen=True)
class _FileStatus:
    """The listed checkpoints that exist, and the paths for a new one."""

    complete_paths: set[str]
    new_paths: UniquePaths


class BestCheckpoints:
    """Keeps the best validation's checkpoint, overall and for each OOD set, and each set's peak's.

    A write is pending from its validation until the next one, or until the end of the fit. Meanwhile the
    state lists both the new file and those that it supersedes, so a killed run finds at least one of them.
    """

    def __init__(self, trainer: Trainer, engine: MonitorEngine, store: RunStore) -> None:
        self._trainer = trainer
        self._engine = engine
        self._store = store
        # Only these are removed, since an earlier fit's checkpoints refer to that fit's files.
        self._written_paths: set[str] = set()
        self._snapshot: dict[str, Any] | None = None
        self._pending: _PendingCheckpoint | None = None
        self._stored_state = RunState()  # as in the user's latest checkpoint
        self._get_file_status: Callable[[], _FileStatus] = self._read_file_status

    def record_stored_state(self) -> None:
        """Keep the best checkpoint that the state now names, until the user stores another state."""
        self._stored_state = self._engine.state

    def send_file_status(self) -> None:
        """Send what only the first rank knows of the files, or its error, with the next collective."""
        collective = self._engine.collective
        get_broadcast = collective.defer_call(partial(collective.defer_broadcast, self._read_file_status))
        self._get_file_status = lambda: get_broadcast()()

    def snapshot_if_selected(self, model: nn.Module) -> None:
        """Copy the scored weights if they are to be kept, before another callback swaps them.

        `send_file_status` must come first.
        """
        engine = self._engine
        complete_paths = self._get_file_status().complete_paths
        checkpoints = engine.state.checkpoints  # which the evaluation may have cleared
        self._update_checkpoints({step: path for step, path in checkpoints.items() if path in complete_paths})
        step = engine.state.history[-1]["step"]
        is_selected = step in self._select_steps({*engine.state.checkpoints, step})
        self._snapshot = None
        if is_selected and not self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._snapshot = copy_to_host(model.state_dict())

    def save_snapshot(self) -> None:
        """Remove the checkpoints that are superseded, and start to write the snapshot if there is one."""
        weights, self._snapshot = self._snapshot, None
        previous_checkpoints = self._engine.state.checkpoints
        self._set_checkpoints(previous_checkpoints)
        self._remove_unlisted_files()
        try:
            if weights is not None:
                self._write_snapshot(weights)
        except Exception:
            self._set_checkpoints(previous_checkpoints)
            raise

    def finish_pending_write(self, collective: Collective) -> None:
        """Wait for the pending write, and remove what it supersedes. The ranks of `collective` agree."""
        if self._pending is None:
            return
        with collective.propagate_errors():
            checkpoints = collective.broadcast_from_rank_zero(self._list_complete_checkpoints)
        self._update_checkpoints(checkpoints)
        self._engine.update_state(best_path=self._select_best_path(self._engine.state.checkpoints))
        self._remove_unlisted_files()

    def remove_peak_checkpoints(self) -> None:
        """Once the run has ended, remove the files that were kept only in case of a later degradation."""
        checkpoints = self._engine.state.checkpoints
        self._engine.update_state(
            checkpoints={
                step: checkpoints[step] for step in sorted(self._select_best_and_reported_steps(checkpoints))
            }
        )
        self._remove_unlisted_files()

    def recover_from_killed_write(self) -> dict[str, Any]:
        """Return the state's fields to update, if the run was killed while it wrote its best checkpoint.

        That validation's record is dropped, so that the previous best checkpoint is the best again.
        """
        engine, state = self._engine, self._engine.state
        if not state.history or state.checkpoints.get(state.history[-1]["step"]) != state.best_path:
            return {}
        history = state.history[:-1]
        checkpoints = self._list_complete_checkpoints()
        if not history or state.best_path in checkpoints.values():
            return {}
        best = engine.selection_rule.select_best(history, engine.degraded_set_name)
        if best is None or best["step"] not in checkpoints:
            return {}
        return {"history": history, "checkpoints": checkpoints, "best_path": checkpoints[best["step"]]}

    def _write_snapshot(self, weights: dict[str, Any]) -> None:
        engine = self._engine
        record = engine.state.history[-1]
        with engine.collective.propagate_errors():
            name = f"best-detection-epoch={record['epoch']}-step={record['step']}"
            path = f"{self._get_file_status().new_paths.get_path(name)}.ckpt"
            paths = {**engine.state.checkpoints, record["step"]: path}
            # The state lists the file before it is written, so that a run resumed from it knows of it.
            self._set_checkpoints(paths)
            self._store.pending_write = start_checkpoint_write(self._trainer, path, weights)
        self._pending = _PendingCheckpoint(path, record["epoch"], paths.keys() - self._select_steps(paths))

    def _read_file_status(self) -> _FileStatus:
        complete_paths = set(self._list_complete_checkpoints().values())
        return _FileStatus(complete_paths, UniquePaths.from_trainer(self._trainer))

    def _list_complete_checkpoints(self) -> dict[int, str]:
        """Wait for this rank's pending write, and return the state's checkpoints that exist."""
        if self._pending and self._store.pending_write:
            with self._engine.failures.warn_and_continue("the best checkpoint", self._pending.epoch):
                self._store.pending_write.result()
            self._store.pending_write = None
        return {step: path for step, path in self._engine.state.checkpoints.items() if file_exists(path)}

    def _update_checkpoints(self, complete_checkpoints: dict[int, str]) -> None:
        """List the `complete_checkpoints`, without those that the pending one supersedes if it is one."""
        pending, self._pending = self._pending, None
        removed_steps = set()
        if pending and pending.path in complete_checkpoints.values():
            removed_steps = pending.superseded_steps - set(self._engine.state.reported_degradations.values())
        if pending and file_exists(pending.path):
            self._written_paths.add(pending.path)
        kept_steps = sorted(complete_checkpoints.keys() - removed_steps)
        self._engine.update_state(checkpoints={step: complete_checkpoints[step] for step in kept_steps})

    def _set_checkpoints(self, checkpoints: dict[int, str]) -> None:
        best_path = self._select_best_path(checkpoints)
        self._engine.update_state(checkpoints=checkpoints, best_path=best_path, stop_message="")

    def _select_best_path(self, checkpoints: dict[int, str]) -> str:
        if not checkpoints:
            return ""
        best_step = self._select_best_step(self._engine.degraded_set_name, checkpoints)
        return "" if best_step is None else checkpoints[best_step]

    def _remove_unlisted_files(self) -> None:
        kept_paths = set(self._engine.state.checkpoints.values())
        if self._stored_state.best_path in self._written_paths:
            kept_paths.add(self._stored_state.best_path)
        else:  # its write has failed, for example
            kept_paths.update(self._stored_state.checkpoints.values())
        for path in sorted(self._written_paths - kept_paths):
            self._trainer.strategy.remove_checkpoint(path)
        self._written_paths &= kept_paths

    def _select_steps(self, available_steps: Collection[int]) -> set[int]:
        """Return the best and reported steps, and the peak of each set whose degradation is unreported."""
        state = self._engine.state
        records = [record for record in state.history if record["step"] in available_steps]
        unreported_sets = state.history[-1]["sets"].keys() - state.reported_degradations.keys()
        peaks = (self._engine.degradation_rule.select_peak(records, set_name) for set_name in unreported_sets)
        return self._select_best_and_reported_steps(available_steps) | {
            peak["step"] for peak in peaks if peak
        }

    def _select_best_and_reported_steps(self, available_steps: Collection[int]) -> set[int]:
        """Return the best steps, overall and for each set, and those that a report has named."""
        state = self._engine.state
        best_steps = [
            self._select_best_step(name, available_steps) for name in (None, *state.history[-1]["sets"])
        ]
        return set(available_steps) & {*best_steps, *state.reported_degradations.values()}

    def _select_best_step(self, set_name: str | None, available_steps: Collection[int]) -> int | None:
        engine = self._engine
        best = select_saved_best(
            engine.selection_rule,
            engine.state.history,
            set_name,
            lambda record: record["step"] in available_steps,
        )
        return best["step"] if best and best["step"] in available_steps else None
