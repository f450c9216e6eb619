"""Returning a value from the processes that `ddp_spawn` starts to a callback in the main process."""

import os
import pickle
import tempfile
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakValueDictionary

from pytorch_lightning import Trainer

from lightning_noisegrad import lightning_internals

_INSTANCES: WeakValueDictionary[int, SpawnTransferable] = WeakValueDictionary()  # by id


class SpawnTransferable:
    """An object whose pickled copies remember the id of their original."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        _INSTANCES[id(self)] = self
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_original_id": id(self)}

    def register_transfer(self, trainer: Trainer, build_payload: Callable[[], Any]) -> None:
        """In a spawned process, pass `build_payload()` to the original's `receive_transfer` at its end."""

        def build_result(is_forked: bool) -> _SpawnResult:
            # Through a file, since Lightning reads its pipe only after the processes have ended.
            with tempfile.NamedTemporaryFile(delete=False) as file:
                pickle.dump(build_payload(), file)
            original_id = id(self) if is_forked else vars(self).get("_original_id", 0)
            return _SpawnResult(original_id, file.name)

        lightning_internals.send_to_main_process(trainer, build_result)

    def receive_transfer(self, payload: Any) -> None:
        """Handle the payload in the main process."""
        raise NotImplementedError


class _SpawnResult:
    """Unpickling it passes the payload in `path` to the object with `receiver_id`."""

    def __init__(self, receiver_id: int, path: str) -> None:
        self._arguments = receiver_id, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _dispatch_payload, self._arguments


def _dispatch_payload(receiver_id: int, path: str) -> None:
    with open(path, "rb") as file:
        if receiver_id in _INSTANCES:  # a callback from `configure_callbacks` has no original
            _INSTANCES[receiver_id].receive_transfer(pickle.load(file))
    os.remove(path)
