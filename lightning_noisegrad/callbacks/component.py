"""What the four single-purpose callbacks share: their options, and a view of the run's state."""

import pickle
from collections.abc import Sequence
from typing import Any, ClassVar

from pytorch_lightning import Trainer

from lightning_noisegrad.callbacks.spawn_transfer import SpawnTransferable
from lightning_noisegrad.engine.config import EngineConfig
from lightning_noisegrad.engine.state import RunState, RunStore
from lightning_noisegrad.errors import require
from lightning_noisegrad.tasks.registry import check_task_name


class Component(SpawnTransferable):
    """One part of an `EngineConfig`.

    Attributes:
        name: Its field in the `EngineConfig`.
        state_fields: Its keys in a checkpoint, each with the `RunState` field that it stores.
        is_optional: Whether it is only on by default, and so may be left out where it cannot work.
        shared_options: The options on the data and the model, which all components of a prefix share.
    """

    name: ClassVar[str]
    state_fields: ClassVar[dict[str, str]]
    is_optional = False

    def __init__(self, config: Any, prefix: str, **shared_options: Any) -> None:
        require(isinstance(prefix, str), f"`prefix` must be a string, not {prefix!r}.")
        require(
            isinstance(shared_options.get("val_loader"), int | None),
            "`val_loader` is the index of one of the Trainer's validation loaders, not a loader.",
        )
        check_task_name(shared_options.get("task"))
        self.config = config
        self.prefix = prefix
        self.shared_options = shared_options
        self.store = RunStore()
        self._ignores_checkpoint_state = False

    @property
    def state(self) -> RunState:
        """The run's state."""
        return self.store.state

    def attach_store(self, store: RunStore, is_fitting: bool) -> None:
        """Use `store` from now on, which the other components of this prefix use too."""
        self.store = store
        # `test(ckpt_path=...)` restores callbacks too, and an older state would name files that are gone.
        self._ignores_checkpoint_state = not is_fitting and store.state != RunState()

    def state_dict(self) -> dict[str, Any]:
        """Return this component's fields of the run's state, as plain values."""
        return self.state.to_stored(self.state_fields)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add the fields in `state_dict`, which may have any released format, to the run's state."""
        description = f"The checkpoint's {type(self).__name__} state"
        state = self.state.merge_stored(state_dict, self.state_fields, description)
        if not self._ignores_checkpoint_state:
            self.store.state = state

    def send_results_to_main_process(self, trainer: Trainer) -> None:
        """Under `ddp_spawn`, give the main process's copy of this callback the state and the result."""
        self.register_transfer(trainer, self._export_store)

    def receive_transfer(self, payload: Any) -> None:
        """Take over the state and the result from a spawned process."""
        self.store = RunStore(*payload)

    def _export_store(self) -> Any:
        result = self.store.result
        for file in (result.last_detector_file, result.best_detector_file):
            file.ensure_path()  # the main process has no data to fit a detector on
        try:
            pickle.dumps(result.detector)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            result = result.drop_detector(f"The model cannot be pickled for the main process ({error}).")
        return self.state, result


def build_engine_config(components: Sequence[Component]) -> EngineConfig:
    """Return the configuration that the `components` of one prefix make up."""
    configs = {component.name: component.config for component in components}
    require(
        len(configs) == len(components),
        f"Two of {[type(component).__name__ for component in components]} would log the same keys "
        "(NoiseGradMonitor contains all four callbacks). Remove one, or give it a `prefix`.",
    )
    optional = [component.name for component in components if component.is_optional]
    detection = configs.pop("monitor", None)  # the component's name is a key of its stored state
    return EngineConfig(detection, **configs, optional=optional, prefix=components[0].prefix)


def merge_shared_options(components: Sequence[Component]) -> dict[str, Any]:
    """Return the shared options that any of the `components` was given. Two must not disagree."""
    options: dict[str, Any] = {}
    for component in components:
        for name, value in component.shared_options.items():
            if value is None:
                continue
            first_value = options.setdefault(name, value)
            require(
                value is first_value or (isinstance(value, int | str) and value == first_value),
                f"Callbacks with one prefix share `{name}`, but were given different ones. Give it to only "
                "one of them, or give them different prefixes.",
            )
    return options
