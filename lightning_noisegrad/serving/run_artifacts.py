"""Finding the files of a finished run, also after its directory has moved to another file system or OS."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from fsspec.core import split_protocol, url_to_fs

from lightning_noisegrad.data.file_io import file_exists, list_files
from lightning_noisegrad.errors import SetupError, require

_VERDICT_NAME = "verdict.json"
# In order of preference. The last matches the copy beside the detector, which a run without a logger has.
_VERDICT_PATTERNS = ("*verdict.json", "**/*verdict.json", "**/detector-*.json")
_MAX_PARENT_LEVELS = 2  # above the verdict's directory, in which a moved file is searched
_MAX_SUFFIX_PARTS = 6  # trailing components of a recorded path that may have moved with it


def find_verdict_paths(location: str | os.PathLike, pattern: str) -> list[str]:
    """Return the files under `location` that match the glob `pattern`, or `location` if it is a file."""
    location = os.fspath(location)
    file_system, root = url_to_fs(location, expand=False)
    if file_system.isfile(root):
        return [location]
    relative_paths = list_files(location, recursive="/" in pattern)
    matches = (path for path in relative_paths if PurePosixPath(path).full_match(pattern))
    return [posixpath.join(location, path) for path in matches]


def read_verdict(path: str) -> dict[str, Any]:
    """Return the content of a verdict file. Raise `SetupError` if it is not a JSON object."""
    file_system, file_path = url_to_fs(path, expand=False)
    message = f"{path} is damaged, or is not a verdict file. Copy it again."
    try:
        verdict = json.loads(file_system.cat_file(file_path))
    except ValueError as error:
        raise SetupError(message) from error
    require(isinstance(verdict, dict), message)
    return verdict


def find_run_artifacts(location: str | os.PathLike) -> tuple[str, str]:
    """Return the current paths of the detector and the weights that a run's verdict recommends.

    `location` is the run's directory or its verdict file. The second path is "" if no weights were saved.
    """
    verdict_path = _select_verdict_path(location)
    verdict = read_verdict(verdict_path)
    try:
        recorded_paths = _get_recorded_paths(verdict)
    except (KeyError, TypeError) as error:
        raise SetupError(f"{verdict_path} is damaged, or is not a verdict file. Copy it again.") from error
    require(recorded_paths["detector"], f"That run saved no detector. {verdict.get('text', '')}")
    current_paths = {kind: resolve_moved_path(path, verdict_path) for kind, path in recorded_paths.items()}
    for kind, path in recorded_paths.items():
        require(
            current_paths[kind] or not path, f"The run's {kind} file {path} is gone. Copy it into {location}."
        )
    return current_paths["detector"], current_paths["weights"]


def _select_verdict_path(location: str | os.PathLike) -> str:
    paths: list[str] = []
    for pattern in _VERDICT_PATTERNS:
        paths = paths or find_verdict_paths(location, pattern)
    require(paths, f"There is no verdict.json in {location}. Give the log directory of a finished `fit`.")
    # Monitors with a prefix write `<prefix>_verdict.json` into the same directory.
    unprefixed_paths = [path for path in paths if posixpath.basename(path) == _VERDICT_NAME]
    if unprefixed_paths and len({posixpath.dirname(path) for path in paths}) == 1:
        return unprefixed_paths[0]
    require(len(paths) == 1, f"{location} has {len(paths)} verdicts. Give one of them: {paths[:4]}.")
    return paths[0]


def _get_recorded_paths(verdict: dict[str, Any]) -> dict[str, str]:
    if "files" in verdict:
        return {kind: verdict["files"][kind] for kind in ("detector", "weights")}
    # Verdicts up to format 3 have no "files".
    if verdict["keep"] == "last":
        return {"detector": verdict["detector_path"], "weights": ""}
    return {"detector": verdict["best_detector_path"], "weights": verdict["best_model_path"]}


def resolve_moved_path(recorded_path: str, anchor_path: str) -> str:
    """Return the current path of a file that may have moved together with the file `anchor_path`, or "".

    `recorded_path` is the path or URL at which the file was written, on any operating system.
    """
    if not recorded_path:
        return ""
    candidates = list(_iter_paths_near_anchor(recorded_path, anchor_path))
    is_same_protocol = split_protocol(recorded_path)[0] == split_protocol(anchor_path)[0]
    # A file of that name beside the anchor comes first. A run that has left its original file system
    # contacts that only as a last resort, since its client or credentials may be missing.
    candidates.insert(1 if is_same_protocol else len(candidates), recorded_path)
    return next(filter(file_exists, candidates), "")


def _iter_paths_near_anchor(recorded_path: str, anchor_path: str) -> Iterator[str]:
    """Yield the trailing components of `recorded_path`, joined to the directories around `anchor_path`."""
    # "", "C:" and "s3:" are the roots of absolute paths and URLs.
    parts = [part for part in re.split(r"[/\\]", recorded_path) if part and not part.endswith(":")]
    anchor_paths = [anchor_path]
    if os.path.exists(anchor_path):  # Through a link, the parent directories are different ones.
        anchor_paths.append(os.path.realpath(anchor_path))
    for anchor in anchor_paths:
        posix_anchor = anchor.replace(os.sep, "/")
        for level in range(1, _MAX_PARENT_LEVELS + 2):
            directory = posix_anchor.rsplit("/", level)[0] if posix_anchor.count("/") >= level else "."
            for part_count in range(1, min(len(parts), _MAX_SUFFIX_PARTS) + 1):
                yield posixpath.join(directory, *parts[-part_count:])
