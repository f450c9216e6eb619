"""What a run remembers from one evaluation to the next, and its form in checkpoints."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Self

from lightning_noisegrad.data.file_io import file_exists
from lightning_noisegrad.detection.records import Record, list_score_names
from lightning_noisegrad.engine.results import RunResult
from lightning_noisegrad.errors import check_format_version
from lightning_noisegrad.evaluation.plan import BudgetState

FORMAT = 6

_FIRST_FORMAT_OF_CURRENT_NOVELTY = 6


@dataclass(frozen=True)
class RunState:
    """Plain values only, because checkpoints must load with `weights_only=True`.

    Attributes:
        history: The records that the stop rule and the verdict read: those comparable with the latest one.
            It is cleared when the scored data changes, and a failed detection stage adds nothing.
        rows: The logged scalars of every evaluation, each with its `step`. They become `Report.rows`, and
            are kept when `history` is cleared.
        data_fingerprint: That of the data on which `history` was measured.
        calibration: The fields of the latest `Calibration`.
        sigma_estimates: The fields of each tracked `SigmaEstimate`.
        checkpoints: The paths of our checkpoints, by step.
        reported_degradations: For each set whose degradation has been reported, the step of the checkpoint
            that the report named.
        learning_rate_ranges: Each optimizer's lowest and highest learning rate so far.
        path_prefix: The path, without a suffix, of the detectors and of the verdict's copy, such as
            "checkpoints/detector-1a2b3c4d". It is unrelated to the callbacks' `prefix`.
        stop_message: Why the run was stopped, or "".
    """

    history: list[Record] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    validation_count: int = 0
    data_fingerprint: dict[str, Any] | None = None
    budget: BudgetState = field(default_factory=BudgetState)
    calibration: dict[str, Any] | None = None
    calibrated_epoch: int = -1
    sigma_estimates: list[dict[str, Any]] = field(default_factory=list)
    checkpoints: dict[int, str] = field(default_factory=dict)
    reported_degradations: dict[str, int | None] = field(default_factory=dict)
    learning_rate_ranges: list[list[float]] = field(default_factory=list)
    best_path: str = ""
    path_prefix: str = ""
    stop_message: str = ""

    def to_stored(self, field_paths: Mapping[str, str]) -> dict[str, Any]:
        """Return a callback's state dict. `field_paths` maps keys to fields, as "budget.chart_step"."""
        return {"format": FORMAT} | {
            key: deepcopy(attrgetter(path)(self)) for key, path in field_paths.items()
        }

    def merge_stored(
        self, stored: Mapping[str, Any], field_paths: Mapping[str, str], description: str
    ) -> Self:
        """Return a copy with the values of one callback's state dict, of any format.

        Two callbacks may store one field, and in earlier formats only one of them filled it in. So a stored
        default does not overwrite a value.
        """
        stored = _upgrade_stored_state(stored, description)
        defaults = RunState()
        state = self
        for key, path in field_paths.items():
            if key in stored and stored[key] != attrgetter(path)(defaults):
                state = _replace_field(state, path, stored[key])
        return state


@dataclass
class RunStore:
    """The only copy of a run's state and result, which the callbacks of one prefix and their engine share."""

    state: RunState = field(default_factory=RunState)
    result: RunResult = field(default_factory=RunResult)
    pending_write: Future[None] | None = None  # of the newest file in `state.checkpoints`

    def wait_for_file(self, path: str) -> bool:
        """Wait for the pending write of a checkpoint, and return whether `path` exists."""
        if self.pending_write:
            wait([self.pending_write])
        return file_exists(path)

    def __getstate__(self) -> dict[str, Any]:
        # The detector holds a copy of the user's model, which need not pickle.
        return {
            "state": self.state,
            "result": self.result.drop_detector("A copy of the callback has no detector."),
        }


def _replace_field(instance: Any, path: str, value: Any) -> Any:
    name, _, inner_path = path.partition(".")
    if inner_path:
        value = _replace_field(getattr(instance, name), inner_path, value)
    return replace(instance, **{name: value})


def _upgrade_stored_state(stored: Mapping[str, Any], description: str) -> dict[str, Any]:
    upgraded = deepcopy(dict(stored))
    check_format_version(upgraded, FORMAT, description)
    if "best_model_path" in upgraded:  # format 1
        upgraded["best_path"] = upgraded.pop("best_model_path")
    # Format 1 had no chance level or sample sizes, 2 no task or corruption mix, and 4 no losses.
    record_defaults = {"task": "multiclass", "chance": 0.0, "validation_loss": None, "training_loss": None}
    has_earlier_novelty = upgraded.get("format", 1) < _FIRST_FORMAT_OF_CURRENT_NOVELTY
    for record in upgraded.get("history", ()):
        if has_earlier_novelty:  # Version 2 came with `detector`, in format 4.
            record["novelty_version"] = 2 if "detector" in list_score_names(record) else 1
        record |= {**record_defaults, "mistakes": {}, **record}
        for set_record in record["sets"].values():
            set_record |= {
                "null_error": max(set_record["error"].values()),
                "caught": {},
                "parts": {},
                **set_record,
            }
    return upgraded
