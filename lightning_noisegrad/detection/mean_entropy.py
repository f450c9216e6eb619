"""Scores that are the log of the mean entropy over dropout masks or over the members of an ensemble."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.detection.dropout_mode import DropoutMode
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.runner import PassHook, WeightSource
from lightning_noisegrad.tasks.task_runner import TaskRunner

_DROPOUT_DRAWS = 16


def compute_dropout_entropy(runner: TaskRunner, inputs: Inputs, gaussian: bool) -> Tensor:
    """Return each input's log mean entropy under Monte Carlo dropout with the model's own dropout rates.

    The masks are Bernoulli or, with `gaussian`, normal with the same mean and variance.
    """
    modes = [DropoutMode(draw, gaussian) for draw in range(_DROPOUT_DRAWS)]
    log_entropies = [
        _compute_log_entropy(runner, inputs, partial(mode.enable_dropout, runner.model)) for mode in modes
    ]
    require(
        modes[0].mask_count,
        "The dropout scores need a model with dropout, and this forward pass applies none. Add a dropout "
        "layer, or use another score.",
    )
    return _compute_log_mean_exp(log_entropies)


def compute_ensemble_entropy(members: Sequence[Any], runner: TaskRunner, inputs: Inputs) -> Tensor:
    """Return each input's log mean entropy over `members`: modules, or state dicts of the scored model."""
    log_entropies: list[Tensor] = []
    for member in members:
        model, state_dict = (member, None) if isinstance(member, nn.Module) else (runner.source_model, member)
        source = WeightSource(model, state_dict, memory_budget_bytes=runner.memory_budget_bytes)
        with TaskRunner.open(source, inputs, runner.user_forward, task=runner.task) as opened:
            log_entropies.append(_compute_log_entropy(opened, inputs))
    return _compute_log_mean_exp(log_entropies)


def _compute_log_entropy(runner: TaskRunner, inputs: Inputs, *hooks: PassHook) -> Tensor:
    def to_log_entropy(logits: Tensor) -> Tensor:
        return runner.task.build_distribution(logits).log_entropy

    return runner.predict_in_chunks(inputs, *hooks, reduce=to_log_entropy).cpu()


def _compute_log_mean_exp(log_values: list[Tensor]) -> Tensor:
    return torch.stack(log_values).logsumexp(0) - math.log(len(log_values))
