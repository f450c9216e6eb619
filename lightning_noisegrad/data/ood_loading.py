"""Validating the option `unusual=`, whose forms `scan` takes too."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_noisegrad.data.corruptions import is_corruption_name
from lightning_noisegrad.data.item_source import is_tokenizer_output
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.errors import SetupError, UnreadableError, require

OODSource = Dataset | DataLoader | Tensor | str | Path | Sequence[str] | Iterator[Any]
OODSources = OODSource | Mapping[str, OODSource]


def to_named_ood_sources(unusual: Any) -> dict[str, Any]:
    """Return the option `unusual=` as a dict from set name to source. Raise a `SetupError` if it is invalid.

    A single set is named "unusual", and each of a sequence of corruptions has its own name.
    """
    if isinstance(unusual, Sequence) and unusual and all(map(is_corruption_name, unusual)):
        sources = {name: name for name in unusual}
    elif isinstance(unusual, Mapping) and not is_tokenizer_output(unusual):
        sources = dict(unusual.items())
    else:
        sources = {"unusual": unusual}
    require(sources, "`unusual` is an empty mapping. Pass at least one set.")
    for name, source in sources.items():
        remedy = _find_remedy_for_invalid_source(source)
        if remedy:
            raise SetupError(f"The unusual set {name!r}, a {type(source).__name__}, cannot be used. {remedy}")
    return {str(name): source for name, source in sources.items()}


@contextmanager
def wrap_ood_errors(name: str, device: torch.device) -> Iterator[None]:
    """Run user code that loads the OOD set `name`, and re-raise its errors as a `SetupError` with that name.

    Inside the block, the global generators are seeded, and gradients and inference mode are disabled.
    """
    try:
        with use_global_seed(0, device), torch.inference_mode(False), torch.no_grad():
            yield
    except UnreadableError as error:
        raise SetupError(f"In the unusual set {name!r}: {error}") from error
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"The unusual set {name!r} cannot be batched like the validation data "
            f"({type(error).__name__}: {error}). Its samples must have the same structure and transform as "
            "the validation dataset's. Omit labels that are not among the model's classes."
        ) from error


def _find_remedy_for_invalid_source(source: Any) -> str | None:
    """Return what to pass instead of `source`, or None if its type is supported."""
    if isinstance(source, os.PathLike | Iterator) or is_tokenizer_output(source):
        return None
    if isinstance(source, tuple | list) and any(isinstance(item, Dataset | DataLoader) for item in source):
        return "Pass several sets as a mapping from their names."
    if isinstance(source, tuple) and all(isinstance(item, Tensor) for item in source):
        return "Pass a single tensor, or `TensorDataset(*tensors)`."
    if isinstance(source, Mapping) or not (hasattr(source, "__getitem__") or isinstance(source, DataLoader)):
        return (
            "Pass a folder, a Dataset, a DataLoader, a list, an iterator, a tensor, a DataFrame or a shift's "
            "name."
        )
    return None
