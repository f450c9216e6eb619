"""The histograms and the scalar layout that the monitor logs for one evaluation."""

from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.reporting.artifact_logger import ArtifactLogger

# Regular expressions for the keys of each chart. TensorBoard reads one layout for each run, so the layout is
# the same for all monitors, and matches after any prefix of theirs ("name/") or of the logger ("name-").
_KEY_PATTERNS_BY_TITLE = {
    "Fisher AUC, detector AUC and accuracy": ("fisher/auc", "detector/auc", "saturation/(accuracy|r2)"),
    "Fisher AUC with its interval, and confidence": (
        "fisher/(auc|interval_low|interval_high)",
        "saturation/confidence",
    ),
    "AUC of every score": ("[^/]+/auc",),
}
_SCALAR_LAYOUT = {
    "Detection": {
        title: ["Multiline", [f"^(.*[/-])?{pattern}$" for pattern in patterns]]
        for title, patterns in _KEY_PATTERNS_BY_TITLE.items()
    }
}


def log_detection_summaries(artifact_logger: ArtifactLogger, detection: DetectionScores) -> None:
    """Log the first score's histogram on each set and, once, the layout of the scalars."""
    score = detection.score_names[0]
    artifact_logger.log_scalar_layout(_SCALAR_LAYOUT)
    artifact_logger.log_histogram(f"{score}_scores/usual", detection.in_dist_table[score])
    for set_name, table in detection.ood_tables.items():
        suffix = "" if set_name == "unusual" else f"_{set_name}"
        artifact_logger.log_histogram(f"{score}_scores/unusual{suffix}", table[score])
