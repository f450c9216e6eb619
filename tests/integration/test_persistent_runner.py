"""One runner lasts for a whole `fit`, and follows each change of the model between validations."""

import weakref
from copy import deepcopy
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback, ModelPruning
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor
from lightning_noisegrad.evaluation import detection_stage
from lightning_noisegrad.model.replica import Replica
from tests.helpers.assertions import assert_scores_close
from tests.helpers.models import ClassifierModule
from tests.helpers.reference_math import compute_reference_fisher_form
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import MetricsRecorder, run_fit

SAMPLE_COUNT = 12  # of each set; the reference takes seven backward passes for each input
IN_DIST_INPUTS = make_blobs(SAMPLE_COUNT, seed=1)[0]
OOD_INPUTS = make_ood_inputs(SAMPLE_COUNT)


class ScheduledNetwork(nn.Module):
    """Has the plain attributes `temperature` and `is_frozen`, which a schedule may change."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.temperature = 1.0
        self.is_frozen = False

    def forward(self, x):
        if self.is_frozen:
            with torch.no_grad():
                features = self.backbone(x)
        else:
            features = self.backbone(x)
        return self.head(features) / self.temperature


class SnapshotModule(ClassifierModule):
    """Keeps a deep copy of the network that each validation ran."""

    def __init__(self):
        super().__init__(ScheduledNetwork)
        self.snapshots = []

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        if batch_idx == 0 and not self.trainer.sanity_checking:
            self.snapshots.append(deepcopy(self.net))


def build_schedule(update_network):
    """Return a callback that calls `update_network(network, epoch)` before each training epoch."""
    return LambdaCallback(
        on_train_epoch_start=lambda trainer, module: update_network(module.net, trainer.current_epoch)
    )


def prune_and_remove_mask(network, epoch):
    if epoch == 1:
        prune.l1_unstructured(network.head, "weight", amount=0.5)
    elif epoch == 2:
        prune.remove(network.head, "weight")


def lower_temperature(network, epoch):
    network.temperature = 2.0 ** (1 - epoch)


def unfreeze_and_freeze_backbone(network, epoch):
    network.is_frozen = epoch != 1


def replace_layers(network, epoch):
    if epoch == 1:
        network.backbone[1] = nn.Softplus()
    elif epoch == 2:
        network.head = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))


def parametrize_layers(network, epoch):
    if epoch == 1:
        parametrizations.weight_norm(network.head)
    elif epoch == 2:
        parametrizations.spectral_norm(network.backbone[0])


CALLBACK_BUILDERS = {
    "ModelPruning": lambda: ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.3),
    "pruning mask added and removed": lambda: build_schedule(prune_and_remove_mask),
    "weight averaging": lambda: EMAWeightAveraging(decay=0.8),
    "temperature": lambda: build_schedule(lower_temperature),
    "no_grad backbone": lambda: build_schedule(unfreeze_and_freeze_backbone),
    "replaced layers": lambda: build_schedule(replace_layers),
    "parametrized layers": lambda: build_schedule(parametrize_layers),
}


def run_short_fit(*callbacks, **options):
    return run_fit(*callbacks, train=build_loader(64, seed=2), val=build_loader(SAMPLE_COUNT), **options)


def test_replica_count_does_not_grow_with_the_number_of_epochs():
    def count_replicas(max_epochs):
        monitor = NoiseGradMonitor(OOD_INPUTS, early_stopping=False)
        with mock.patch.object(Replica, "__init__", autospec=True, side_effect=Replica.__init__) as spy:
            run_short_fit(monitor, max_epochs=max_epochs)
        assert len(monitor.report.rows) == max_epochs
        return spy.call_count

    assert 0 < count_replicas(3) == count_replicas(6)


def test_one_replica_serves_each_validation_and_holds_no_tensors_in_between():
    replica_models = []
    tensor_references = []
    live_tensor_counts = []

    def record_replica(model, inputs):
        replica_models.append(model)
        tensor_references.extend(map(weakref.ref, [*model.parameters(), *model.buffers()]))
        return model(inputs).logsumexp(1)

    def count_live_tensors(trainer, module):
        assert tensor_references
        live_tensor_counts.append(sum(reference() is not None for reference in tensor_references))

    monitor = NoiseGradMonitor(OOD_INPUTS, scores=["fisher", record_replica])
    trainer = run_short_fit(monitor, LambdaCallback(on_train_epoch_start=count_live_tensors), max_epochs=3)
    assert live_tensor_counts == [0, 0, 0]
    assert len(set(replica_models)) == 1
    assert replica_models[0] is not trainer.lightning_module


@pytest.mark.parametrize("name", CALLBACK_BUILDERS)
def test_each_validation_scores_the_model_as_it_then_is(name, monkeypatch):
    detections = []
    compute_scalars = detection_stage.compute_detection_scalars

    def record_detection(detection, record):
        detections.append(detection)
        return compute_scalars(detection, record)

    monkeypatch.setattr(detection_stage, "compute_detection_scalars", record_detection)
    module = SnapshotModule()
    metrics = MetricsRecorder()
    monitor = FisherAUCMonitor(OOD_INPUTS, scores=["fisher"])
    run_short_fit(CALLBACK_BUILDERS[name](), monitor, metrics, module=module, max_epochs=3)

    assert len(module.snapshots) == 3
    # The end of the fit may score the last weights once more.
    for network, detection, logged in zip(
        module.snapshots, detections[:3], metrics.recorded_metrics, strict=True
    ):
        network.is_frozen = False  # the Fisher form includes the weights that `no_grad` cuts off
        expected = compute_reference_fisher_form(network, torch.cat([IN_DIST_INPUTS, OOD_INPUTS]))
        tables = detection.in_dist_table, detection.ood_tables["unusual"]
        for table, expected_scores in zip(tables, expected.split(SAMPLE_COUNT), strict=True):
            assert_scores_close(table["fisher"].double().sort().values, expected_scores.sort().values)
        expected_auc = roc_auc_score([0] * SAMPLE_COUNT + [1] * SAMPLE_COUNT, expected.detach())
        assert logged["fisher/auc"] == pytest.approx(expected_auc)
