"""Finding the names of a model's classes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_noisegrad.data.datasets import find_class_names
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.introspection import get_label_names
from lightning_noisegrad.tasks.task import Task


def resolve_class_names(
    user_names: Sequence[str] | None, loader: Any, model: nn.Module, task: Task
) -> list[str] | None:
    """Return one name for each class of `task`, or None if there are none.

    `user_names` take precedence, and raise a `SetupError` if their count is wrong. The fallbacks are the
    names in `loader`'s dataset, and then those in `model`'s configuration.
    """
    if user_names is None or not task.is_prediction:
        candidates = find_class_names(getattr(loader, "dataset", None)), get_label_names(model)
        return next((names for names in candidates if names and len(names) == task.class_count), None)
    require(
        len(user_names) == task.class_count,
        f"There are {len(user_names)} `class_names` for {task.class_count} classes.",
    )
    return list(map(str, user_names))
