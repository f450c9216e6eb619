"""Whether the learning rate is still going to decay, found by stepping a copy of each scheduler."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import CellType
from typing import Any, NoReturn

import torch
from pytorch_lightning import Trainer

from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.rng_isolation import iter_reachable
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.lightning_internals import is_instance_by_name
from lightning_noisegrad.torch_internals import override_attribute, override_class_attribute

_DECAY_RATIO = 0.5  # a decay takes the learning rate below this fraction of an earlier value
_DECAYED_RATIO = 0.05  # below this fraction of its peak, a rate has little left to gain from more decay
_MAX_SIMULATED_STEPS = 200_000  # a few seconds
_OPEN_ENDED_EPOCH_COUNT = 1000  # how far to look ahead in a run without `max_epochs` or `max_steps`


class UnpredictableScheduleError(Exception):
    """The future learning rates do not follow from the scheduler's state."""


def widen_learning_rate_ranges(trainer: Trainer, ranges: Sequence[Sequence[float]]) -> list[list[float]]:
    """Return `ranges`, each optimizer's `[lowest, highest]` learning rate so far, with the present rates."""
    rates = [max(_get_group_rates(optimizer)) for optimizer in trainer.optimizers]
    if len(ranges) != len(rates):
        return [[rate, rate] for rate in rates]
    return [[min(rate, low), max(rate, high)] for rate, (low, high) in zip(rates, ranges, strict=True)]


def is_decay_pending(trainer: Trainer, ranges: Sequence[Sequence[float]]) -> bool:
    """Return whether a learning rate that has not yet decayed will halve before the run ends, or may.

    `ranges` come from `widen_learning_rate_ranges`. Without a scheduler, a rate that has not changed counts
    as constant.
    """
    try:
        _check_schedule_is_predictable(trainer, any(low != high for low, high in ranges))
        peak_rates = {id(each): high for each, (_, high) in zip(trainer.optimizers, ranges, strict=True)}
        return any(
            _simulate_decay(trainer, config, peak_rates[id(config.scheduler.optimizer)])
            for config in trainer.lr_scheduler_configs
        )
    except Exception as error:  # the scheduler is the user's code
        log_fallback("A decay of the learning rate is assumed to be pending", error)
        return True


def _check_schedule_is_predictable(trainer: Any, has_learning_rate_changed: bool) -> None:
    module = trainer.lightning_module
    if any(is_instance_by_name(callback, "StochasticWeightAveraging") for callback in trainer.callbacks):
        raise UnpredictableScheduleError("StochasticWeightAveraging replaces the scheduler and the weights")
    if not trainer.lr_scheduler_configs:
        if has_learning_rate_changed:
            raise UnpredictableScheduleError("the learning rate changes without a scheduler")
    elif not module.automatic_optimization:
        raise UnpredictableScheduleError("the module steps its schedulers itself")
    elif module.lr_scheduler_step.__qualname__ != "LightningModule.lr_scheduler_step":
        raise UnpredictableScheduleError("the module overrides `lr_scheduler_step`")


def _simulate_decay(trainer: Trainer, config: Any, peak_rate: float) -> bool:
    """Step a copy of `config.scheduler` to the end of the run. `ReduceLROnPlateau` sees no improvement."""
    step_count = _count_remaining_scheduler_steps(trainer, config)
    with _isolate_simulation(trainer), _copy_scheduler(trainer, config.scheduler) as scheduler:
        arguments = [math.nan] if config.reduce_on_plateau else []
        highest_rate = max(_get_group_rates(scheduler.optimizer))
        for _ in range(min(step_count, _MAX_SIMULATED_STEPS)):
            scheduler.step(*arguments)
            rate = max(_get_group_rates(scheduler.optimizer))
            highest_rate = max(highest_rate, rate)
            if rate < _DECAY_RATIO * highest_rate and highest_rate >= _DECAYED_RATIO * peak_rate:
                return True
    if step_count > _MAX_SIMULATED_STEPS:
        raise UnpredictableScheduleError(f"{step_count} scheduler steps remain, too many to simulate")
    return False


def _count_remaining_scheduler_steps(trainer: Trainer, config: Any) -> int:
    """Count the steps after which some training is still to come."""
    max_epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
    max_steps = trainer.max_steps if trainer.max_steps > 0 else math.inf
    if max_epochs == max_steps == math.inf:
        max_epochs = trainer.current_epoch + _OPEN_ENDED_EPOCH_COUNT
    # A stream has no length, so the run so far gives the length of an epoch.
    steps_per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    if steps_per_epoch == math.inf:
        steps_per_epoch = trainer.global_step / (trainer.current_epoch + 1)
    steps_per_epoch = max(1, math.ceil(steps_per_epoch))
    remaining_steps = min(max_steps, max_epochs * steps_per_epoch) - trainer.global_step
    if config.interval == "step":
        return math.ceil((remaining_steps - 1) / config.frequency)
    remaining_epochs = math.ceil(remaining_steps / steps_per_epoch)
    # Lightning steps an epoch's scheduler before that epoch's last validation, but `ReduceLROnPlateau` after.
    return math.ceil((remaining_epochs - (not config.reduce_on_plateau)) / config.frequency)


@contextmanager
def _copy_scheduler(trainer: Trainer, scheduler: Any) -> Iterator[Any]:
    """Yield a deep copy whose optimizer has its own learning rates, and no parameters or state."""
    shared = [trainer, trainer.lightning_module, getattr(trainer, "datamodule", None)]
    memo = {id(value): value for value in shared}
    optimizer = scheduler.optimizer
    memo[id(optimizer)] = optimizer_copy = object.__new__(type(optimizer))
    vars(optimizer_copy).update(vars(optimizer), state={})
    optimizer_copy.param_groups = [deepcopy({**group, "params": []}) for group in optimizer.param_groups]
    with ExitStack() as stack:
        # `deepcopy` shares functions, whose closures may hold state, such as a step counter.
        for value in list(
            iter_reachable(vars(scheduler).values(), [*shared, optimizer], follows_classes=False)
        ):
            if type(value) is CellType:
                stack.enter_context(
                    override_attribute(value, "cell_contents", deepcopy(value.cell_contents, memo))
                )
        yield deepcopy(scheduler, memo)


@contextmanager
def _isolate_simulation(trainer: Trainer) -> Iterator[None]:
    """A schedule that reads the Trainer's progress would look constant, so such a read raises."""

    def reject_progress_read(_: Trainer) -> NoReturn:
        raise UnpredictableScheduleError("the schedule reads the Trainer's `global_step` or `current_epoch`")

    with ExitStack() as stack:
        stack.enter_context(use_global_seed(0, torch.device("cpu")))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # on the order of `step` calls
        for name in ("global_step", "current_epoch"):
            stack.enter_context(override_class_attribute(type(trainer), name, property(reject_progress_read)))
        yield


def _get_group_rates(optimizer: Any) -> list[float]:
    """An optimizer that sets its own step size, as Adafactor may, has no "lr"."""
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]
