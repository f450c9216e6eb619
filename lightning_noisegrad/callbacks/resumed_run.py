"""Finding the files and the results that an earlier fit of a resumed run has left."""

from functools import partial
from typing import Any

from torch import nn

from lightning_noisegrad.engine.finalization import attach_detector
from lightning_noisegrad.engine.results import DetectorFile, Report, RunResult
from lightning_noisegrad.engine.run_files import OutputLocations
from lightning_noisegrad.engine.state import RunState
from lightning_noisegrad.serving.detector import UnusualInputDetector
from lightning_noisegrad.serving.run_artifacts import read_verdict, resolve_moved_path


def resolve_state_paths(state: RunState, checkpoint_path: str) -> dict[str, Any]:
    """Return the path fields of `state`, for a run whose directory may have moved with `checkpoint_path`.

    `path_prefix` becomes "" if the earlier fit wrote no verdict.
    """

    def resolve_path(path: str) -> str:
        return resolve_moved_path(path, checkpoint_path) or path

    verdict_path = (
        resolve_moved_path(f"{state.path_prefix}.json", checkpoint_path) if state.path_prefix else ""
    )
    return {
        "checkpoints": {step: resolve_path(path) for step, path in state.checkpoints.items()},
        "best_path": resolve_path(state.best_path),
        "path_prefix": verdict_path.removesuffix(".json"),
    }


def load_earlier_result(verdict_path: str, module: nn.Module) -> RunResult:
    """Return the result of the fit that wrote `verdict_path`, with its detector on a copy of `module`."""
    summary = read_verdict(verdict_path)
    checkpoint_path = summary.get("files", {}).get("weights", "")  # new in format 4
    report = Report(
        verdict=summary["text"],
        html_path=resolve_moved_path(summary["html_path"], verdict_path),
        checkpoint_path=resolve_moved_path(checkpoint_path, verdict_path),
    )
    # The verdict does not name a detector that was first asked for after the fit.
    locations = OutputLocations(log_directory=None, path_prefix=verdict_path.removesuffix(".json"))
    last_path, best_path = locations.get_detector_paths(keeps_best=summary["keep"] == "best")
    result = RunResult(
        report,
        DetectorFile(resolve_moved_path(summary["detector_path"], verdict_path) or last_path),
        DetectorFile(resolve_moved_path(summary["best_detector_path"], verdict_path) or best_path),
    )
    return attach_detector(result, partial(UnusualInputDetector.from_run, verdict_path, module))
