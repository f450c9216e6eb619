"""The forecast of whether the learning rate will still decay."""

import itertools

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.optim import lr_scheduler

from lightning_noisegrad.callbacks.learning_rate_schedule import is_decay_pending, widen_learning_rate_ranges
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader
from tests.helpers.training import run_fit

EPOCH_COUNT = 12
STEPS_PER_EPOCH = 6
STEP_COUNT = EPOCH_COUNT * STEPS_PER_EPOCH


class ScheduledModule(ClassifierModule):
    def __init__(self, build_scheduler, **config):
        super().__init__(lambda: nn.Linear(6, 3))
        self.build_scheduler = build_scheduler
        self.config = config

    def validation_step(self, batch, batch_idx):
        self.log("constant", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": self.build_scheduler(optimizer), **self.config}]


class ScheduleRecorder(Callback):
    """Records the learning rate of each step, and `is_decay_pending` after each validation."""

    def __init__(self, is_forecasting=True):
        self.is_forecasting = is_forecasting
        self.ranges = []
        self.rates = []
        self.forecasts = []

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.ranges = widen_learning_rate_ranges(trainer, self.ranges)

    def on_validation_end(self, trainer, module):
        if self.is_forecasting and not trainer.sanity_checking:
            self.forecasts.append(is_decay_pending(trainer, self.ranges))


def record_schedule(module, is_forecasting=True, **options):
    recorder = ScheduleRecorder(is_forecasting)
    loaders = {"train": build_loader(2 * STEPS_PER_EPOCH, batch_size=2), "val": build_loader(2)}
    run_fit(recorder, module=module, **loaders, **{"max_epochs": EPOCH_COUNT, **options})
    return recorder


def build_counting_lambda(optimizer):
    call_count = 0

    def compute_factor(_):
        nonlocal call_count
        call_count += 1
        return 1.0 if call_count < 7 else 0.1

    return lr_scheduler.LambdaLR(optimizer, compute_factor)


def build_warm_up_then_cosine(optimizer):
    schedulers = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
    ]
    return lr_scheduler.SequentialLR(optimizer, schedulers, [3])


SCHEDULES = {
    "constant": (lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0), {}),
    "warm-up only": (
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.01, total_iters=20),
        {"interval": "step"},
    ),
    "steps": (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [4, 8]), {}),
    "step after the end": (lambda optimizer: lr_scheduler.StepLR(optimizer, EPOCH_COUNT), {}),
    "every other epoch": (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 7]), {"frequency": 2}),
    "slow exponential": (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), {}),
    "cosine": (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT), {"interval": "step"}),
    "restarts": (
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 24),
        {"interval": "step"},
    ),
    "one-cycle": (
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEP_COUNT),
        {"interval": "step"},
    ),
    "sequential": (build_warm_up_then_cosine, {}),
    "closure with state": (build_counting_lambda, {}),
    "plateau": (
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=3, min_lr=0.01),
        {"monitor": "constant"},
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_forecast_matches_later_rates_without_changing_them(name):
    build_scheduler, config = SCHEDULES[name]
    recorder = record_schedule(ScheduledModule(build_scheduler, **config))
    rates = record_schedule(ScheduledModule(build_scheduler, **config), is_forecasting=False).rates
    assert recorder.rates == rates

    def has_later_decay(step):
        # `ReduceLROnPlateau` steps after the validation, and the others before it.
        later_rates = rates[step - 1 :] if name == "plateau" else rates[step:]
        pairs = itertools.combinations(later_rates, 2)
        return any(after < before / 2 and before >= 0.05 * max(rates[:step]) for before, after in pairs)

    assert recorder.forecasts[:-1] == [
        has_later_decay(step) for step in range(6, STEP_COUNT, STEPS_PER_EPOCH)
    ]


def test_forecast_ends_at_max_steps():
    module = ScheduledModule(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20]), interval="step")
    assert record_schedule(module, max_epochs=-1, max_steps=18).forecasts == [False] * 3
    assert record_schedule(module, max_epochs=-1, max_steps=30).forecasts == [True] * 3 + [False] * 2


def test_decay_without_scheduler_is_pending_after_manual_change():
    class ManualDecayModule(ClassifierModule):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.03 if self.current_epoch < 2 else 0.02

    assert record_schedule(ManualDecayModule(), max_epochs=4).forecasts == [False, False, True, True]


def test_decay_is_pending_for_unpredictable_scheduler():
    class CustomSchedulerStepModule(ScheduledModule):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step()

    def build_scheduler(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda _: 1.0 if module.current_epoch < 2 else 0.1)

    module = ScheduledModule(build_scheduler)
    assert record_schedule(module, max_epochs=4).forecasts[:2] == [True, True]
    assert module.current_epoch == 4
    assert (
        record_schedule(CustomSchedulerStepModule(SCHEDULES["constant"][0]), max_epochs=3).forecasts
        == [True] * 3
    )
