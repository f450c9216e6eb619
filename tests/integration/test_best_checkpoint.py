"""`best_model_path` names a file that exists and holds the weights that were scored."""

import gzip
import shutil
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint, ModelPruning
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_noisegrad import AUCEarlyStopping, NoiseGradMonitor, NoiseGradWarning
from lightning_noisegrad.callbacks import best_checkpoints, checkpoint_files
from lightning_noisegrad.data.file_io import file_exists, write_file_atomically
from tests.helpers.models import ClassifierModule
from tests.helpers.run_checks import assert_identical, assert_same_weights, count_noisegrad_warnings
from tests.helpers.scripted_scores import build_scripted_monitor
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import MetricsRecorder, run_fit

INCREASING_AUCS = [0.1 * index for index in range(1, 11)]
WRITE_TIMEOUT_SECONDS = 30


class LogitRecordingModule(ClassifierModule):
    """Records its logits for the OOD inputs during each validation, by global step."""

    test_step = ClassifierModule.validation_step

    def __init__(self):
        super().__init__()
        self.logits_by_step = {}

    def on_validation_batch_end(self, *_):
        self.logits_by_step = {**self.logits_by_step, self.global_step: self(make_ood_inputs())}


class KeyRenamingModule(LogitRecordingModule):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["weights"] = checkpoint.pop("state_dict")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = checkpoint.pop("weights")


class MovingAverageSwap(pl.Callback):
    """Replaces the weights by their moving average for the duration of each validation."""

    def on_fit_start(self, trainer, module):
        self.inactive_weights = [weight.detach().clone() for weight in module.parameters()]

    def on_validation_start(self, trainer, module):
        for index, weight in enumerate(module.parameters()):
            weight.data, self.inactive_weights[index] = self.inactive_weights[index], weight.data

    on_validation_end = on_validation_start

    def on_train_batch_end(self, trainer, module, *_):
        for average, weight in zip(self.inactive_weights, module.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.5)


class GzipCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path)
        Path(path).write_bytes(gzip.compress(Path(path).read_bytes()))

    def load_checkpoint(self, path, map_location=None):
        with gzip.open(path) as file:
            return torch.load(file)


def build_pruning_callback(**options):
    return ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2, **options)


@pytest.mark.parametrize(
    ("module_class", "callbacks", "plugins"),
    [
        (LogitRecordingModule, [MovingAverageSwap()], []),
        (LogitRecordingModule, [build_pruning_callback(prune_on_train_epoch_end=False)], []),
        (LogitRecordingModule, [build_pruning_callback(make_pruning_permanent=False)], []),
        (LogitRecordingModule, [], [GzipCheckpointIO()]),
        (KeyRenamingModule, [], []),
    ],
    ids=["moving average", "pruning after validation", "pruning masks", "custom plugin", "custom hooks"],
)
def test_restored_weights_equal_validated_weights(module_class, callbacks, plugins):
    module = module_class()
    monitor = NoiseGradMonitor(make_ood_inputs(), early_stopping=AUCEarlyStopping(restore_best_weights=True))
    run_fit(*callbacks, monitor, module=module, plugins=plugins, max_epochs=3)
    (best_step,) = monitor.state_dict()["stopping"]["checkpoints"]
    torch.testing.assert_close(module.eval()(make_ood_inputs()), module.logits_by_step[best_step])


def test_async_checkpoint_io_leaves_only_best_checkpoint():
    class SlowCheckpointIO(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.2)
            super().save_checkpoint(*args, **kwargs)

    monitor = build_scripted_monitor(INCREASING_AUCS)
    run_fit(monitor, plugins=[AsyncCheckpointIO(SlowCheckpointIO())], max_epochs=4)
    assert [str(path) for path in Path.cwd().rglob("*.ckpt")] == [monitor.best_model_path]


def test_evaluating_earlier_checkpoint_keeps_best_model_path():
    module = LogitRecordingModule()
    monitor = build_scripted_monitor(INCREASING_AUCS)
    trainer = run_fit(
        monitor, ModelCheckpoint(save_top_k=-1), module=module, max_epochs=5, enable_checkpointing=True
    )
    best_path = monitor.best_model_path
    (first_epoch_path,) = Path().rglob("epoch=0*.ckpt")
    trainer.test(module, build_loader(), ckpt_path=first_epoch_path, verbose=False)
    trainer.validate(module, build_loader(), ckpt_path=first_epoch_path, verbose=False)
    assert best_path
    assert monitor.best_model_path == best_path

    # The best checkpoint that the first epoch's state names has since been deleted.
    resumed_monitor = build_scripted_monitor([0.0] * 9)
    run_fit(resumed_monitor, ckpt_path=first_epoch_path, max_epochs=2)
    assert torch.load(resumed_monitor.best_model_path)["epoch"] == 1


def test_later_checkpoint_becomes_best_after_one_failed_write():
    class FailingOnceModule(ClassifierModule):
        def on_save_checkpoint(self, checkpoint):
            if self.current_epoch == 2:
                raise OSError("No space left on device")

    monitor = build_scripted_monitor([0.1, 0.3, 0.99, 0.8, 0.4])
    with pytest.warns(NoiseGradWarning, match="No space"):
        run_fit(monitor, module=FailingOnceModule(), max_epochs=5)
    assert torch.load(monitor.best_model_path)["epoch"] == 3


def test_full_disk_warns_once_and_clears_best_model_path():
    class FullDiskModule(ClassifierModule):
        def on_save_checkpoint(self, checkpoint):
            if self.current_epoch > 0:
                raise OSError("No space left on device")

    monitor = build_scripted_monitor(stopping_options={"restore_best_weights": True})
    module = FullDiskModule()
    with pytest.warns(NoiseGradWarning, match="No space") as recorded_warnings:
        trainer = run_fit(monitor, module=module, max_epochs=30)
    assert count_noisegrad_warnings(recorded_warnings) == 1
    assert trainer.current_epoch < 30
    assert monitor.best_model_path == ""
    assert_same_weights(module, run_fit(max_epochs=trainer.current_epoch).lightning_module)
    assert "there is no checkpoint of them" in monitor.stopper.message


def test_two_runs_in_one_directory_keep_separate_checkpoints():
    monitors = build_scripted_monitor(), build_scripted_monitor()
    for monitor in monitors:
        run_fit(monitor, max_epochs=4)
    first_path, second_path = (Path(monitor.best_model_path) for monitor in monitors)
    assert first_path != second_path
    assert first_path.is_file()
    assert second_path.is_file()


@pytest.fixture
def write_gate(monkeypatch):
    """An event that each background write waits for, and then clears."""
    event = threading.Event()

    def write_when_set(path, content):
        assert event.wait(WRITE_TIMEOUT_SECONDS)
        event.clear()
        write_file_atomically(path, content)

    monkeypatch.setattr(checkpoint_files, "write_file_atomically", write_when_set)
    return event


def test_background_write_has_weights_and_optimizer_state_of_its_validation(write_gate):
    monitor = build_scripted_monitor([0.9, 0.1])
    paths = []

    def open_gate_after_next_step(trainer, *_):
        if trainer.current_epoch == 1 and not paths:
            assert not list(Path().rglob("best-detection*"))
            write_gate.set()
            paths.append(monitor.best_model_path)
            Path("best.ckpt").write_bytes(Path(paths[0]).read_bytes())
            write_gate.set()

    gate_opener = LambdaCallback(on_train_batch_end=open_gate_after_next_step)
    user_checkpoints = ModelCheckpoint("user", save_top_k=-1)
    run_fit(monitor, gate_opener, user_checkpoints, max_epochs=2, enable_checkpointing=True)
    actual = torch.load("best.ckpt")
    expected = torch.load(next(Path("user").glob("epoch=0*")))
    assert actual.keys() == expected.keys()
    assert_identical(actual["state_dict"], expected["state_dict"])
    assert_identical(actual["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])


def test_run_killed_during_write_resumes_with_previous_best(write_gate, monkeypatch):
    def copy_files_as_a_kill_leaves_them(trainer, _):
        if trainer.current_epoch == 2:
            shutil.copytree("run", "killed")
        if trainer.current_epoch > 0:
            write_gate.set()

    callback = LambdaCallback(
        on_train_epoch_start=copy_files_as_a_kill_leaves_them, on_train_end=lambda *_: write_gate.set()
    )
    user_checkpoints = ModelCheckpoint("run", save_last=True)
    build_monitor = partial(build_scripted_monitor, [0.6, 0.99, 0.1], {"accuracy_weight": 0})
    run_fit(build_monitor(), callback, user_checkpoints, max_epochs=3, enable_checkpointing=True)
    shutil.rmtree("run")
    monkeypatch.setattr(checkpoint_files, "write_file_atomically", write_file_atomically)
    (previous_best_path,) = Path("killed").glob("best-detection*")
    assert (
        "epoch=1" in torch.load("killed/last.ckpt")["callbacks"]["NoiseGradMonitor"]["monitor"]["best_path"]
    )

    monitor = build_monitor()
    run_fit(monitor, ckpt_path="killed/last.ckpt", max_epochs=3)
    assert Path(monitor.best_model_path).samefile(previous_best_path)
    assert torch.load(previous_best_path)["epoch"] == 0


def test_best_checkpoint_of_latest_stored_state_outlives_later_ones():
    user_checkpoints = ModelCheckpoint("run", every_n_epochs=3)
    run_fit(
        build_scripted_monitor(INCREASING_AUCS, {"accuracy_weight": 0}),
        user_checkpoints,
        max_epochs=5,
        enable_checkpointing=True,
    )
    state = torch.load(user_checkpoints.best_model_path)["callbacks"]["NoiseGradMonitor"]["monitor"]
    assert torch.load(state["best_path"])["epoch"] == 2
    assert sorted(torch.load(path)["epoch"] for path in Path("run").glob("best-detection*")) == [2, 4]


def test_failed_background_writes_warn_once_and_keep_previous_file(monkeypatch):
    def write_only_first_epoch(path, content):
        if "epoch=0" not in path:
            raise OSError("No space left on device")
        write_file_atomically(path, content)

    monkeypatch.setattr(checkpoint_files, "write_file_atomically", write_only_first_epoch)
    monitor = build_scripted_monitor(INCREASING_AUCS)
    paths = []
    recorder = LambdaCallback(on_train_end=lambda *_: paths.extend(monitor.stopper.checkpoints.values()))
    with pytest.warns(NoiseGradWarning, match="epoch 1.*No space") as recorded_warnings:
        run_fit(monitor, recorder, max_epochs=3)
    assert count_noisegrad_warnings(recorded_warnings) == 1
    assert ["epoch=0" in path for path in paths] == [True]
    assert monitor.best_model_path == ""


def test_failure_to_list_checkpoints_keeps_the_validation_scores(monkeypatch):
    def raise_os_error(path):
        raise OSError("the bucket is unreachable")

    class OutageCallback(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            function = raise_os_error if trainer.current_epoch == 1 else file_exists
            monkeypatch.setattr(best_checkpoints, "file_exists", function)

    monitor = NoiseGradMonitor(make_ood_inputs(), heatmaps=False, calibration=False)
    recorder = MetricsRecorder()
    with pytest.warns(NoiseGradWarning, match="the bucket is unreachable"):
        run_fit(monitor, OutageCallback(), recorder, max_epochs=3, enable_checkpointing=True)
    assert [0 <= row["fisher/auc"] <= 1 for row in recorder.recorded_metrics] == [True] * 3
