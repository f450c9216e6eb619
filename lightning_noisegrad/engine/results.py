"""What a finished run returns to the user."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lightning_noisegrad.data.file_io import file_exists
from lightning_noisegrad.serving.detector import UnusualInputDetector


@dataclass(frozen=True)
class Report:
    """The results of a `fit` or an `audit`. `str(report)` is the verdict.

    Attributes:
        rows: One flat dict for each evaluation, with the logged keys, `step` and, in an audit, `checkpoint`.
        best_model_path: The best validation's checkpoint, or "" where there is none.
        inputs: One dict for each validation and OOD input, on the recommended weights.
        html_path: The page, or "" where none was written.
        checkpoint_path: The checkpoint that the verdict recommends, or "" where its weights were not saved.
    """

    rows: Sequence[Mapping[str, Any]] = ()
    best_model_path: str = ""
    verdict: str = field(default="", repr=False)
    inputs: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    html_path: str = ""
    checkpoint_path: str = ""

    def __str__(self) -> str:
        return self.verdict


@dataclass
class DetectorFile:
    """A saved detector, or one that is fitted and saved when its path is first asked for.

    Attributes:
        path: Where it has been saved, or "".
        create_file: Fits and saves it, and returns its path or "". A copy of this object lacks it, since it
            holds the run's model and data.
    """

    path: str = ""
    create_file: Callable[[], str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "create_file": None}

    def ensure_path(self) -> str:
        """Create the file if that was deferred, and return its path, or "" if it does not exist."""
        if self.create_file:
            self.path = self.create_file()
            self.create_file = None
        return self.path if file_exists(self.path) else ""


@dataclass(frozen=True)
class RunResult:
    """The report, and the detectors.

    Attributes:
        last_detector_file, best_detector_file: The detectors of the last and the best weights.
        detector: The recommended one, on its own copy of the weights.
        missing_detector_reason: The error message for when `detector` is None.
    """

    report: Report = field(default_factory=Report)
    last_detector_file: DetectorFile = field(default_factory=DetectorFile)
    best_detector_file: DetectorFile = field(default_factory=DetectorFile)
    detector: UnusualInputDetector | None = None
    missing_detector_reason: str = "`monitor.detector` exists once `fit` has ended with a verdict."

    @classmethod
    def from_missing_verdict(cls, reason: str) -> Self:
        """Return the result of a run that has no verdict. `reason` is one sentence, or a few."""
        return cls(
            Report(verdict=f"Verdict: none. {reason}"),
            missing_detector_reason=f"There is no detector. {reason}",
        )

    def drop_detector(self, reason: str) -> Self:
        """Return a copy that has `reason` in place of its detector."""
        if self.detector is None:
            return self
        return replace(
            self, detector=None, missing_detector_reason=f"{reason} Use `UnusualInputDetector.from_run`."
        )
