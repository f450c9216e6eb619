"""Upper bounds on the work of a warm validation, and what it must still observe of its batches."""

from collections import Counter
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, NoiseGradWarning
from lightning_noisegrad.callbacks import trainer_driver, validation_collector
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.replica import Replica
from tests.helpers.device_work import DeviceWorkCounter
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import run_fit

WARM_EPOCH = 2  # the third validation, at which no images are due
BATCH_COUNT = 4
COUNTER = DeviceWorkCounter()  # not an attribute of the module, which a replica would copy


class TrainerCollective(Collective):
    """The collective of a Trainer's ranks. One process makes the same calls as each of several."""


COUNTED_FUNCTIONS = {
    "collectives": (TrainerCollective, "_gather_objects"),
    "new replicas": (Replica, "__init__"),
    "replica syncs": (Replica, "sync"),
    "batch copies": (validation_collector, "clone_tensors"),
}


class CountingModule(ClassifierModule):
    """Counts the work in the validation of `WARM_EPOCH`, except for its own forward passes.

    Lightning calls a module's hooks after those of the callbacks.
    """

    def __init__(self):
        super().__init__()
        self.counts_after_batches = []

    def on_validation_model_eval(self):
        super().on_validation_model_eval()
        if self.current_epoch == WARM_EPOCH:
            COUNTER.mark_on_device([*self.parameters(), *self.buffers()])
            COUNTER.start_counting(COUNTED_FUNCTIONS)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        COUNTER.mark_on_device(batch)
        return batch

    def forward(self, x):
        is_own_step = self is self.trainer.lightning_module  # a replica's passes count
        with COUNTER.pause_counting() if is_own_step else nullcontext():
            return super().forward(x)

    def on_validation_batch_end(self, *args):
        if self.current_epoch == WARM_EPOCH:
            self.counts_after_batches.append(Counter(COUNTER.counts))

    def on_validation_end(self):
        COUNTER.stop_counting()


def test_warm_validation_stays_within_its_counts(monkeypatch):
    monkeypatch.setattr(trainer_driver, "Collective", TrainerCollective)
    module = CountingModule()
    monitor = NoiseGradMonitor(make_ood_inputs(), max_samples=30)
    try:
        run_fit(monitor, module=module, val=build_loader(32 * BATCH_COUNT), max_epochs=WARM_EPOCH + 2)
    finally:
        COUNTER.stop_counting()
    assert monitor.report.rows[WARM_EPOCH]["noisegrad/sigma"] > 0
    counts = COUNTER.counts
    assert counts["new replicas"] == 0
    assert counts["replica syncs"] == 1
    assert counts["batch copies"] == 1  # of the first batch, on which the adapter is checked
    assert 0 < counts["collectives"] <= 5  # one of them for a new best checkpoint
    assert 0 < counts["host syncs"] <= 30
    assert 0 < counts["launches"] <= 800

    assert len(module.counts_after_batches) == BATCH_COUNT
    for before, after in pairwise(module.counts_after_batches):
        assert after["host syncs"] == before["host syncs"]
        assert 0 < after["launches"] - before["launches"] <= 8


class BatchEditingModule(ClassifierModule):
    """Overwrites the inputs and the labels of each validation batch after its use."""

    def validation_step(self, batch, batch_idx):
        self.compute_loss(batch)
        batch[0].normal_()
        batch[1].zero_()


def list_results(monitor):
    return [(record["epoch"], record["accuracy"], record["sets"]) for record in monitor.history]


def test_step_that_edits_its_batch_gets_the_same_results():
    def run_monitor(module_class):
        monitor = FisherAUCMonitor(make_ood_inputs())
        module = module_class(lambda: torch.nn.Linear(6, 3))
        run_fit(monitor, module=module, train=build_loader(64, seed=2), max_epochs=4)
        return list_results(monitor)

    expected = run_monitor(ClassifierModule)
    assert len(expected) == 4
    assert run_monitor(BatchEditingModule) == expected


def test_change_of_one_value_in_the_last_batch_is_noticed():
    class ValueChangingModule(ClassifierModule):
        def on_train_epoch_start(self):
            val.dataset.tensors[0][-1, -1] += self.current_epoch == 2

    val = build_loader()
    monitor = FisherAUCMonitor(make_ood_inputs())
    with pytest.warns(NoiseGradWarning, match="has changed"):
        run_fit(monitor, module=ValueChangingModule(), val=val, max_epochs=4)
    assert [record["epoch"] for record in monitor.history] == [3]


def test_edited_inputs_never_reach_the_replica():
    class LateSplittingModule(ClassifierModule):
        """From epoch 1 on, calls the model twice on later batches, so that the trace has no logits."""

        def validation_step(self, batch, batch_idx):
            if self.current_epoch > 0 and batch_idx > 0:
                self(batch[0])
            F.cross_entropy(self(batch[0]), batch[1])
            batch[0].zero_()

    module = LateSplittingModule()
    monitor = FisherAUCMonitor(make_ood_inputs())
    with pytest.warns(NoiseGradWarning, match="edited its inputs in place"):
        run_fit(monitor, module=module, max_epochs=3)
    assert [record["epoch"] for record in monitor.history] == [0, 2]
    x, y = build_loader().dataset.tensors
    expected_accuracy = (module.eval()(x).argmax(1) == y).float().mean()
    assert monitor.history[-1]["accuracy"] == pytest.approx(float(expected_accuracy))
