"""The interpretation of a model's output: its task, and where to find its labels."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_noisegrad.adapter.loss_tracer import LossFamily
from lightning_noisegrad.tasks.task import Task

FEATURES_TASK = Task(0)


@dataclass(frozen=True)
class OutputSpec:
    """A task and the source of its labels.

    `label_source` is "loss" for the target of a traced loss, "batch" for the batch tensor `label_key`, and
    "unpack" for the labels that `unpack` returns.
    """

    task: Task
    label_source: Literal["loss", "batch", "unpack"] = "unpack"
    label_key: str | None = None  # the batch tensor that equals the labels, if there is one
    loss_family: LossFamily | None = None  # set if `label_source` is "loss"
    class_dim: int = 1  # of the model output
    has_signed_labels: bool = False  # whether binary labels are {-1, 1} instead of {0, 1}

    def convert_labels(self, labels: Any) -> Tensor:
        """Convert a batch's `labels` to the task's label layout."""
        labels = torch.as_tensor(labels).as_subclass(Tensor)
        if self.has_signed_labels:
            labels = labels.clamp_min(0)
        return self.task.convert_labels(labels)


def unflatten_labels(labels: Tensor, batch_size: int) -> Tensor:
    """Restore the batch dimension of `labels` if the model has merged it with the positions for its loss."""
    return labels if len(labels) == batch_size else labels.reshape(batch_size, -1)
