"""Listing, reading and loading Lightning checkpoints and plain state dicts."""

import os
import posixpath
import re
import warnings
from collections import UserDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import fsspec
from fsspec.core import url_to_fs
from torch import nn

from lightning_noisegrad.data.file_io import list_files
from lightning_noisegrad.errors import NoiseGradWarning, SetupError, require
from lightning_noisegrad.model.compiled_names import translate_state_dict
from lightning_noisegrad.model.safe_loading import Placeholders, load_with_placeholders

_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")  # in order of preference


def read_checkpoint(path: str | os.PathLike, device: str = "cpu") -> dict[str, Any]:
    """Return the checkpoint or state dict at `path` as a dict with the weights under "state_dict".

    No code from the file runs. Objects of classes that are not known to be safe become placeholders, and
    reading an entry that contains one gives a `NoiseGradWarning`.
    """
    try:
        with fsspec.open(os.fspath(path), "rb", expand=False) as file:
            content, placeholders = load_with_placeholders(file, device)
    except Exception as error:
        raise SetupError(
            f"{path} cannot be read as a checkpoint or a state dict. If it holds objects of your own, allow "
            f"them with `torch.serialization.add_safe_globals`. {type(error).__name__}: {error}"
        ) from error
    require(
        isinstance(content, dict),
        f"{path} cannot be read as a checkpoint or a state dict, because it holds no dict. Save the model "
        "with `torch.save(model.state_dict(), path)`.",
    )
    checkpoint = content if "state_dict" in content else {"state_dict": content}
    if not any(placeholders.find_names(entry) for entry in checkpoint.values()):
        return checkpoint
    return cast(dict[str, Any], _CheckpointWithPlaceholders(checkpoint, placeholders, path))


class _CheckpointWithPlaceholders(UserDict):
    """A checkpoint that warns when an entry with a placeholder is read.

    Most `on_load_checkpoint` hooks never read the entries that hold objects, and so need no warning.
    """

    def __init__(self, entries: dict[str, Any], placeholders: Placeholders, path: str | os.PathLike) -> None:
        super().__init__(entries)
        self._placeholders = placeholders
        self._path = path

    def __getitem__(self, key: str) -> Any:
        entry = super().__getitem__(key)
        replaced_names = self._placeholders.find_names(entry)
        if replaced_names:
            warnings.warn(
                f"The entry {key!r} of {self._path} has placeholders for {sorted(replaced_names)}, because "
                "restoring those could run code from the file. Save tensors, NumPy arrays and plain values "
                "instead, or allow the classes with `torch.serialization.add_safe_globals`.",
                NoiseGradWarning,
                stacklevel=2,
            )
        return entry


def load_checkpoint_into_model(model: nn.Module, path: str) -> None:
    """Read the checkpoint at `path`, pass it to the model's `on_load_checkpoint`, and load its weights."""
    checkpoint = read_checkpoint(path)
    load_hook = getattr(model, "on_load_checkpoint", None)
    if load_hook is not None and "global_step" in checkpoint:
        load_hook(checkpoint)
    load_model_state(model, checkpoint["state_dict"])


def load_model_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load `state` into `model`, following its `strict_loading`. Either may come from a compiled model."""
    try:
        is_strict = getattr(model, "strict_loading", True)
        model.load_state_dict(translate_state_dict(state, model), strict=is_strict)
    except RuntimeError as error:
        raise SetupError(
            f"The checkpoint is not one of this model. Pass the model that it was saved from. {error}"
        ) from error


def list_checkpoints_by_step(
    checkpoints: str | os.PathLike | Iterable[str | os.PathLike],
) -> list[tuple[str, int, int]]:
    """Return `(path, epoch, step)` for each checkpoint, in order of step.

    Args:
        checkpoints: One run's directory, a file, or a list of files; each a local path or an fsspec URL.
            The epoch and step of a plain state dict are the last number in its file name.
    """
    if isinstance(checkpoints, str | os.PathLike):
        paths = _find_checkpoint_files(os.fspath(checkpoints))
        _check_single_run(paths)
    else:
        paths = [os.fspath(path) for path in checkpoints]
    require(
        paths,
        f"Found no checkpoints. Give a list of files, or a directory with {_CHECKPOINT_SUFFIXES} files.",
    )
    entries = []
    for path, default_step in zip(paths, _infer_steps_from_names(paths), strict=True):
        checkpoint = _read_metadata(path)
        epoch = checkpoint.get("epoch", default_step)
        step = checkpoint.get("global_step", default_step)
        entries.append((path, epoch, step))
    return sorted(entries, key=lambda entry: entry[2])


def _read_metadata(path: str) -> dict[str, Any]:
    """Return the checkpoint at `path`, if possible without the data of its tensors."""
    try:
        return read_checkpoint(path, "meta")
    except SetupError:  # PyTorch validates the indices of sparse tensors, which needs their data.
        return read_checkpoint(path)


def _find_checkpoint_files(location: str) -> list[str]:
    """Return the files under `location` with the first suffix that occurs, or `location` if it is a file."""
    file_system, root = url_to_fs(location, expand=False)
    if not file_system.isdir(root):
        return [location]
    relative_paths = list_files(location)
    for suffix in _CHECKPOINT_SUFFIXES:
        paths = [posixpath.join(location, path) for path in relative_paths if path.endswith(suffix)]
        if paths:
            return [path.removeprefix("./") for path in paths]
    return []


def _check_single_run(paths: list[str]) -> None:
    run_directories = sorted({_get_run_directory(path) for path in paths})
    require(
        len(run_directories) < 2,
        f"These checkpoints are of {len(run_directories)} runs, such as {run_directories[:2]}. Audit each "
        "run's directory, and pass the results to `compare`. For the parts of one resumed run, give a list "
        "of the files.",
    )


def _get_run_directory(path: str) -> str:
    """Return `path` up to `version_N` or `checkpoints`, by which Lightning separates runs, or else ""."""
    match = re.match(r".*\bversion_\d+|.*\bcheckpoints(?=[/\\])", path)
    return match[0] if match else ""


def _infer_steps_from_names(paths: list[str]) -> list[int]:
    """Return the last number in each file name, or the indices of `paths` unless each has a distinct one."""
    numbers_by_file = [re.findall(r"\d+", Path(path).stem) for path in paths]
    steps = [int(numbers[-1]) for numbers in numbers_by_file if numbers]
    return steps if len(set(steps)) == len(paths) else list(range(len(paths)))
