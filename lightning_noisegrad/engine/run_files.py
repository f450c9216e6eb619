"""Where a finished run's files go, and writing `verdict.json`, `inputs.csv` and `report.html`."""

import json
import platform
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from typing import Any

from lightning_noisegrad.adapter.batch_transfer import has_transfer_hooks
from lightning_noisegrad.data.file_io import write_text_atomically
from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.engine.detector_fitting import FittedDetector
from lightning_noisegrad.engine.results import DetectorFile
from lightning_noisegrad.errors import FailureLog
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_data import HeatmapStyle
from lightning_noisegrad.reporting.artifact_logger import ImageRenderer
from lightning_noisegrad.reporting.html_report import render_run_report
from lightning_noisegrad.reporting.hyperparameters import filter_hyperparameters
from lightning_noisegrad.reporting.log_keys import add_key_prefix, to_file_name
from lightning_noisegrad.reporting.prediction_table import PredictionTable
from lightning_noisegrad.reporting.verdict_text import Verdict

_VERSIONED_PACKAGES = ("lightning_noisegrad", "torch", "pytorch-lightning")
_RECORD_NOTE = (
    "`kept` and `detector` have the saved detector's figures. In `best` and `last`, 'detector' and 'novelty' "
    "are the monitored ones, fitted on that validation's sample. 'accuracy' is balanced accuracy, or R²."
)


@dataclass(frozen=True)
class OutputLocations:
    """The output paths of a run. `log_directory` and `path_prefix` are each optional.

    Attributes:
        log_directory: For the verdict and the page.
        path_prefix: A path in a fit's checkpoint directory. Appending ".pt", "-best.pt" and ".json" gives the
            detectors of the last and the best weights, and a copy of the verdict. Without it, only the
            recommended detector is saved, in `log_directory`.
        key_prefix: The callbacks' `prefix` option, which goes before the file names in `log_directory`.
        is_writer: Whether this rank writes.
    """

    log_directory: str | None
    path_prefix: str | None = None
    key_prefix: str = ""
    is_writer: bool = True

    def get_log_path(self, name: str, suffix: str) -> str:
        """Return the path of a file in `log_directory`, or "" if there is no such directory."""
        if self.log_directory is None:
            return ""
        return f"{self.log_directory}/{to_file_name(add_key_prefix(self.key_prefix, name))}.{suffix}"

    def get_detector_paths(self, keeps_best: bool) -> tuple[str, str]:
        """Return the detector paths of the last and the best weights, with "" for one not to save."""
        if self.path_prefix:
            return f"{self.path_prefix}.pt", f"{self.path_prefix}-best.pt"
        kept_path = self.get_log_path("detector", "pt")
        return ("", kept_path) if keeps_best else (kept_path, "")

    @property
    def verdict_paths(self) -> list[str]:
        """The verdict in `log_directory`, and its copy beside the detectors."""
        paths = [self.get_log_path("verdict", "json"), f"{self.path_prefix}.json" if self.path_prefix else ""]
        return list(filter(None, paths))


@dataclass(frozen=True)
class RunFiles:
    """The paths of the recommended `checkpoint` and `detector`, or "", and both candidates' detectors."""

    checkpoint: str
    detector: str
    last_detector: DetectorFile
    best_detector: DetectorFile


class RunFileWriter:
    """Writes the files that describe a run. If one fails, it warns and still writes the others."""

    def __init__(
        self, locations: OutputLocations, files: RunFiles, data: EvaluationData, failures: FailureLog
    ) -> None:
        self._locations = locations
        self._files = files
        self._data = data
        self._failures = failures

    def list_file_lines(self) -> list[str]:
        """Return the verdict's last lines, which say how to load the checkpoint and the detector."""
        lines = []
        if self._files.checkpoint:
            lines.append(f"Checkpoint: {self._files.checkpoint}")
        if self._files.detector:
            label = (
                "Load it with its detector" if self._files.checkpoint else "For a model with these weights"
            )
            lines.append(f"{label}: {self._format_load_call()}")
        return lines

    def build_summary(
        self, verdict: Verdict, kept: FittedDetector | None, hyperparameters: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the content of `verdict.json`, without its text and the page's path."""
        shown_hyperparameters = {}
        with self._failures.warn_and_continue("the hyper-parameters"):
            shown_hyperparameters = filter_hyperparameters(hyperparameters)
        has_both_detectors = bool(self._locations.path_prefix)
        return {
            "keep": "best" if verdict.keeps_best else "last",
            "kept": self._build_kept_record(verdict.kept, kept),
            "best": verdict.best,
            "last": verdict.last,
            "note": _RECORD_NOTE,
            "declined_since_epoch": verdict.find_peak_epochs(),
            "detector": verdict.detector_metrics,
            "detector_auc": asdict(kept.detection.compute_auc("detector")) if kept else None,
            "confidence_baseline": verdict.baseline_metrics,
            "acceptance": verdict.acceptance,
            "class_false_alarms": None,  # until all validation inputs have been scored
            "best_model_path": verdict.best_path,
            "detector_path": self._files.last_detector.path if has_both_detectors else "",
            "best_detector_path": self._files.best_detector.path if has_both_detectors else "",
            "files": {"detector": self._files.detector, "weights": self._files.checkpoint},
            "data": {**self._data.fingerprint, "rows": self._data.validation_size},
            "hyper_parameters": shown_hyperparameters,
            "versions": _get_versions(),
        }

    def write_summary(self, summary: Mapping[str, Any], text: str, html_path: str) -> None:
        """Write `verdict.json` and its copy."""
        if not self._locations.is_writer:
            return
        for path in self._locations.verdict_paths:
            with self._failures.warn_and_continue("the verdict's file"):
                write_text_atomically(
                    path, json.dumps({**summary, "html_path": html_path, "text": text}, indent=2)
                )

    def write_page(
        self,
        verdict: Verdict,
        summary: Mapping[str, Any],
        heatmaps: Mapping[str, ImageRenderer],
        table: PredictionTable | None,
        style: HeatmapStyle,
    ) -> str:
        """Write `inputs.csv` and `report.html`. Return the page's path, or "" if it was not written."""
        if self._locations.log_directory is None or not self._locations.is_writer:
            return ""
        with self._failures.warn_and_continue("the page"):
            if table:
                write_text_atomically(self._locations.get_log_path("inputs", "csv"), table.to_csv())
            load_call = self._format_load_call() if self._files.detector else ""
            html = render_run_report(verdict, summary, load_call, heatmaps, table, style, self._data.task)
            html_path = self._locations.get_log_path("report", "html")
            write_text_atomically(html_path, html)
            return html_path
        return ""

    def _build_kept_record(self, record: Record | None, kept: FittedDetector | None) -> Record | None:
        """Return `record` with the saved detector's figures instead of the monitored detector's."""
        if record is None or kept is None:
            return record
        mixes = self._data.corruption_mixes
        saved = kept.detection.build_record(record["epoch"], record["step"], None, mixes)
        merged = deepcopy(record)
        merged["mistakes"] = {
            score: auc for score, auc in record["mistakes"].items() if score not in kept.detection.score_names
        }
        merged["mistakes"].update(saved["mistakes"])
        for name in merged["sets"].keys() & saved["sets"].keys():
            _update_score_figures(merged["sets"][name], saved["sets"][name])
        return merged

    def _format_load_call(self) -> str:
        """A directory names the run only for the monitor without a prefix."""
        locations = self._locations
        is_directory_enough = locations.log_directory is not None and not locations.key_prefix
        run_path = locations.log_directory if is_directory_enough else locations.verdict_paths[0]
        option = ", datamodule=datamodule" if has_transfer_hooks(self._data.setup.datamodule) else ""
        return f"UnusualInputDetector.from_run({run_path!r}, model{option})"


def _update_score_figures(target: Mapping[str, Any], source: Mapping[str, Any]) -> None:
    """Overwrite the figures of each score that `source` has. Both are a `SetRecord`."""
    for key in target.keys() & {"auc", "error", "interval", "caught"}:
        target[key].update(source[key])
    for corruption, tprs in source["parts"].items():
        target["parts"].setdefault(corruption, {}).update(tprs)


def _get_versions() -> dict[str, str]:
    versions = {name: package.version for name in _VERSIONED_PACKAGES for package in distributions(name=name)}
    return {**versions, "Python": platform.python_version()}
