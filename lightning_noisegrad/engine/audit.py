"""Evaluating a finished model, or a finished run's checkpoints, without a Trainer."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, cast

from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from lightning_noisegrad.adapter.adapter_inference import check_batches
from lightning_noisegrad.adapter.batch_transfer import build_transfer
from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.calibration.noise_evaluator import CalibrationConfig
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.ood_loading import OODSources
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.engine.config import EngineConfig
from lightning_noisegrad.engine.engine import MonitorEngine
from lightning_noisegrad.engine.finalization import FinalizationRequest
from lightning_noisegrad.engine.replica_validation import ReplicaValidation, run_load_hook
from lightning_noisegrad.engine.results import Report
from lightning_noisegrad.engine.run_files import OutputLocations
from lightning_noisegrad.engine.state import RunStore
from lightning_noisegrad.errors import FailureLog, require
from lightning_noisegrad.evaluation.config import DetectionConfig, HeatmapConfig
from lightning_noisegrad.evaluation.evaluation_data import EvaluationDataBuilder
from lightning_noisegrad.evaluation.plan import BudgetState, EvaluationContext
from lightning_noisegrad.model.checkpoint_io import list_checkpoints_by_step, read_checkpoint
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.introspection import get_model_device
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.reporting.artifact_logger import ArtifactLogger
from lightning_noisegrad.reporting.console import show_input_counter
from lightning_noisegrad.reporting.image_loggers import log_image_to_tensorboard
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.serving.weight_fingerprint import compute_weight_fingerprint


def audit(
    model: nn.Module,
    usual: Iterable[Any],
    unusual: OODSources | None = None,
    *,
    checkpoints: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    log_dir: str | os.PathLike | None = None,
    early_stopping: Any = None,
    calibration: Any = True,
    heatmaps: Any = True,
    class_names: Sequence[str] | None = None,
    unpack: Unpack | None = None,
    forward: Forward | None = None,
    task: str | None = None,
    transform: Transform | None = None,
    prefix: str = "",
    **options: Any,
) -> Report:
    """Return what `NoiseGradMonitor` would report, for the model as it is or for each of `checkpoints`.

    Args:
        model: It runs on the device where it is, and is left as it was.
        usual: A DataLoader of validation or test data.
        unusual: The OOD sets. The default is the model's `unusual_dataloader()`, or else corruptions.
        checkpoints: A directory, its fsspec URL, or a list of files: Lightning checkpoints or state dicts.
        log_dir: Where to write the page, the detector, and the dashboard for TensorBoard.
        early_stopping: An `AUCEarlyStopping`, whose rule picks the best checkpoint, or False to pick it
            by the detector. The default is as in the monitor.
        options: `scores`, `max_samples`, `ensemble`, `layers` or `page`. All these are the monitor's.
    """
    check_batches(usual, "usual")
    if unusual is None and hasattr(model, "unusual_dataloader"):
        with use_global_seed(0, get_model_device(model)):
            unusual = cast(Any, model).unusual_dataloader()
    loader = list(usual) if isinstance(usual, Iterator) else usual
    config = _build_config(
        DetectionConfig(**options),
        calibration,
        heatmaps,
        early_stopping,
        prefix,
        has_ood_data=unusual is not None,
    )
    if class_names is None and config.heatmaps:
        class_names = config.heatmaps.class_names
    log_directory = None if log_dir is None else os.fspath(log_dir)
    with ExitStack() as stack:
        writers = [] if log_directory is None else [stack.enter_context(SummaryWriter(log_directory))]
        image_loggers = [partial(log_image_to_tensorboard, writer) for writer in writers]
        logger = ArtifactLogger(prefix, FailureLog(), writers, list(image_loggers))
        stack.callback(logger.wait_for_images)
        engine = MonitorEngine(config, RunStore(), Collective(), logger, show_input_counter)
        transfer = build_transfer(model)
        validation = ReplicaValidation(
            engine.executor, loader, transfer, AdapterOptions(unpack, forward, task)
        )
        builder = EvaluationDataBuilder(
            Collective(), lambda: unusual, transform, engine.ood_capacity, class_names
        )
        store = _AuditedCheckpoints(model)
        data, rows = None, []
        for weights in _iter_weights(model, checkpoints):
            accumulator = validation.run_pass(weights.source, 0 if data else engine.in_dist_capacity)
            fingerprint, baseline = accumulator.compute_summary(Collective())
            if data is None:
                data = builder.build_data(model, accumulator, fingerprint, loader, transfer)
                engine.check_setup(weights.source, data)
                engine.update_state(budget=BudgetState(weights.sample_count))
            evaluation = engine.evaluate(weights.source, replace(data, baseline=baseline), weights.context)
            store.add_checkpoint(weights.path or "", evaluation.result.record)
            rows.append({**engine.state.rows[-1], "checkpoint": weights.path})
            for writer, (key, value) in product(writers, evaluation.scalars.items()):
                writer.add_scalar(key, value, weights.context.step)
            engine.log_artifacts(evaluation, weights.context.step)
        require(engine.state.history, "No weights could be scored. The warning above says why.")
        locations = OutputLocations(log_directory, key_prefix=prefix)
        request = FinalizationRequest(
            weights.source, weights.context, locations, getattr(model, "hparams", {})
        )
        return replace(engine.finalize(request, store).report, rows=rows)


@dataclass(frozen=True)
class _AuditedWeights:
    """`sample_count` is how many inputs of each set the run's own monitor scored, if it had one."""

    source: WeightSource
    context: EvaluationContext
    path: str | None = None
    sample_count: int | None = None


class _AuditedCheckpoints:
    """The `CheckpointStore` of an audit, which only reads."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._scored_files: list[tuple[Record, str]] = []  # not by step, which two files may share
        self._last_path = ""

    def add_checkpoint(self, path: str, record: Record | None) -> None:
        """Register the next checkpoint, with its record if it could be scored."""
        self._last_path = path
        if record is not None:
            self._scored_files.append((record, path))

    def get_path(self, record: Record) -> str:
        """Return the file that `record` was measured on."""
        return next((path for scored_record, path in self._scored_files if scored_record is record), "")

    def read_weights(self, path: str) -> Mapping[str, Any]:
        """Return the state dict in `path`."""
        return _read_checkpoint_for_model(self._model, path)["state_dict"]

    def restore_weights(self, path: str) -> bool:
        """Return False, since an audit leaves the model as it was."""
        return False

    def ensure_recommended_checkpoint(self, existing_path: str, needs_last_weights: bool) -> str:
        """Return the file to recommend, as an absolute path if it is local."""
        path = self._last_path if needs_last_weights else existing_path
        return os.path.abspath(path) if os.path.exists(path) else path

    def find_user_selection(self, history: Sequence[Record]) -> None:
        """Return None, since an audit has no `ModelCheckpoint`."""


def _iter_weights(model: nn.Module, checkpoints: Any) -> Iterator[_AuditedWeights]:
    """Yield the model's own weights, or else those of each checkpoint that is no copy of another."""
    if checkpoints is None:
        yield _AuditedWeights(WeightSource(model), EvaluationContext(epoch=0, step=0))
        return
    seen = set()
    for path, epoch, step in tqdm(
        list_checkpoints_by_step(checkpoints), "audit", unit=" checkpoints", leave=False
    ):
        checkpoint = _read_checkpoint_for_model(model, path)
        identity = step, compute_weight_fingerprint(checkpoint["state_dict"])
        if identity not in seen:
            seen.add(identity)
            source = WeightSource(model, checkpoint["state_dict"])
            yield _AuditedWeights(
                source, EvaluationContext(epoch, step), path, _find_sample_count(checkpoint)
            )


def _find_sample_count(checkpoint: Mapping[str, Any]) -> int | None:
    for callback_state in checkpoint.get("callbacks", {}).values():
        monitor_state = (
            callback_state.get("monitor", callback_state) if isinstance(callback_state, dict) else None
        )
        if isinstance(monitor_state, dict) and "pictured_step" in monitor_state:
            return monitor_state["samples"]
    return None


def _read_checkpoint_for_model(model: nn.Module, path: str) -> dict[str, Any]:
    checkpoint = read_checkpoint(path)
    if hasattr(model, "on_load_checkpoint") and "global_step" in checkpoint:
        run_load_hook(model, checkpoint)
    return checkpoint


def _build_config(
    detection: DetectionConfig,
    calibration: Any,
    heatmaps: Any,
    early_stopping: Any,
    prefix: str,
    has_ood_data: bool,
) -> EngineConfig:
    """Return the engine's options. As in `NoiseGradMonitor`, a component is optional at its default value."""
    choices = {"calibration": calibration, "heatmaps": heatmaps}
    optional = [name for name, choice in choices.items() if choice is True]
    if early_stopping is None:
        early_stopping = has_ood_data
        optional.append("stopping")
    scores = Scorer(detection.scores, detection.ensemble).scores
    default_score = next(name for name in ("fisher", "novelty", *scores) if name in scores)
    return EngineConfig(
        detection,
        _resolve_component("calibration", "SigmaCalibrator", calibration, CalibrationConfig()),
        _resolve_component("heatmaps", "NoiseGradHeatmaps", heatmaps, HeatmapConfig()),
        _resolve_component("early_stopping", "AUCEarlyStopping", early_stopping, StopRule(default_score)),
        optional=optional,
        prefix=prefix,
    )


def _resolve_component[Config](
    parameter_name: str, class_name: str, choice: Any, default: Config
) -> Config | None:
    """Return `default` for True, None for False, and a callback's own options for that callback."""
    if isinstance(choice, bool):
        return default if choice else None
    config: Any = getattr(choice, "config", None)
    require(
        isinstance(config, type(default)),
        f"`{parameter_name}` must be a bool or an instance of {class_name}, not {choice!r}.",
    )
    return config
