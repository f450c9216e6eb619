"""Early stopping in a Trainer, driven by a score with a scripted AUC."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn

import lightning_noisegrad
from lightning_noisegrad import AUCEarlyStopping, FisherAUCMonitor, NoiseGradMonitor
from tests.helpers.models import ClassifierModule
from tests.helpers.run_checks import assert_identical, assert_same_weights
from tests.helpers.scripted_scores import (
    DEGRADING_AUCS,
    FAR_OOD_INPUTS,
    ScriptedScore,
    build_scripted_monitor,
    get_scripted_stop_epoch,
)
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import load_tensorboard_events, run_fit

STEPS_PER_EPOCH = 6


def test_degradation_stops_run_and_message_loads_best_weights(capsys):
    module = ClassifierModule()
    monitor = build_scripted_monitor(calibration=True)
    trainer = run_fit(monitor, module=module, max_epochs=30)
    assert 6 < trainer.current_epoch < 14
    message = monitor.stopper.message
    assert capsys.readouterr().out.count(message) == 1

    peak_match = re.search(r"Stopped early: the scripted AUC fell from ([\d.]+) at epoch (\d+)", message)
    peak_auc = float(peak_match[1])
    peak_epoch = int(peak_match[2])
    assert peak_auc == pytest.approx(monitor.report.rows[peak_epoch]["scripted/auc"], abs=5e-3)
    assert peak_auc > 0.8

    best_epoch = int(re.match(r"Verdict: keep the weights of epoch (\d+)", message)[1])
    load_expression = re.search(r"UnusualInputDetector.from_run.*", message)[0]
    detector = eval(load_expression, {**vars(lightning_noisegrad), "model": module})
    assert_same_weights(detector.model, run_fit(max_epochs=best_epoch + 1).lightning_module)
    assert list(Path().rglob("*.ckpt")) == [Path(monitor.best_model_path).relative_to(Path.cwd())]


def test_restore_best_weights_loads_best_checkpoint():
    module = ClassifierModule()
    monitor = build_scripted_monitor(stopping_options={"restore_best_weights": True})
    run_fit(monitor, module=module, max_epochs=30)
    assert_identical(module.state_dict(), torch.load(monitor.best_model_path)["state_dict"])


def test_resuming_finished_run_restores_best_weights_again():
    def fit_module(ckpt_path):
        module = ClassifierModule()
        aucs = [0.95] * 3 + [0.1] * 3
        monitor = build_scripted_monitor(aucs, stopping_options={"restore_best_weights": True})
        saver = ModelCheckpoint("checkpoints", save_last=True)
        run_fit(monitor, saver, module=module, max_epochs=6, enable_checkpointing=True, ckpt_path=ckpt_path)
        return module

    original = fit_module(None)
    last_weights = torch.load("checkpoints/last.ckpt")["state_dict"]
    assert not torch.equal(original.net[0].weight, last_weights["net.0.weight"])
    assert_identical(fit_module("checkpoints/last.ckpt").state_dict(), original.state_dict())


@pytest.mark.parametrize(("every_n_validations", "expected_epoch_count"), [(1, 15), (2, 16), (5, 25)])
def test_patience_counts_epochs_and_requires_two_low_evaluations(every_n_validations, expected_epoch_count):
    monitor = build_scripted_monitor(
        [0.95] * 10 + [0.1] * 30,
        stopping_options={"accuracy_weight": 0},  # so that only `patience` delays the stop
        every_n_validations=every_n_validations,
    )
    assert run_fit(monitor, max_epochs=40).current_epoch == expected_epoch_count


def test_degradation_in_last_epoch_is_not_reported_as_early_stop():
    stop_epoch = get_scripted_stop_epoch()
    monitor = build_scripted_monitor()
    run_fit(monitor, max_epochs=stop_epoch)
    assert monitor.stopper.message == ""
    assert "Stopped early" not in str(monitor.report)


def test_resumed_run_stops_at_same_epoch_as_uninterrupted_run():
    uninterrupted_monitor = build_scripted_monitor()
    stop_epoch = run_fit(uninterrupted_monitor, max_epochs=30).current_epoch
    run_fit(build_scripted_monitor(), max_epochs=stop_epoch - 2).save_checkpoint("middle.ckpt")
    resumed_monitor = build_scripted_monitor()
    assert run_fit(resumed_monitor, max_epochs=30, ckpt_path="middle.ckpt").current_epoch == stop_epoch
    expected_line = uninterrupted_monitor.stopper.message.splitlines()[1]
    assert resumed_monitor.stopper.message.splitlines()[1] == expected_line
    assert Path(resumed_monitor.best_model_path).exists()

    # The checkpoint must load where the package is not installed.
    script = "import sys, torch; sys.modules['lightning_noisegrad'] = None; torch.load('middle.ckpt')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_degradation_that_ends_before_min_epochs_does_not_stop_run():
    recovering_monitor = build_scripted_monitor(DEGRADING_AUCS[:12] + [0.95] * 20)
    assert run_fit(recovering_monitor, min_epochs=18, max_epochs=20).current_epoch == 20
    assert run_fit(build_scripted_monitor(), min_epochs=18, max_epochs=20).current_epoch == 18


def test_mid_epoch_validation_does_not_stop_before_min_epochs_end():
    monitor = build_scripted_monitor()
    trainer = run_fit(monitor, min_epochs=14, max_epochs=20, val_check_interval=2)
    assert trainer.global_step == 14 * STEPS_PER_EPOCH
    assert monitor.monitor.history[-1]["step"] == 14 * STEPS_PER_EPOCH
    assert monitor.stopper.message


class LateDecayModule(ClassifierModule):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [18])]


def test_degradation_is_reported_once_and_stop_waits_for_learning_rate_decay(capsys):
    def fit_with_late_decay(monitor, **options):
        return run_fit(monitor, module=LateDecayModule(), max_epochs=30, **options)

    interrupted_trainer = fit_with_late_decay(build_scripted_monitor(), max_steps=13 * STEPS_PER_EPOCH)
    interrupted_trainer.save_checkpoint("middle.ckpt")
    capsys.readouterr()

    monitor = build_scripted_monitor()
    logger = TensorBoardLogger(".")
    trainer = fit_with_late_decay(monitor, logger=logger)
    output = capsys.readouterr().out
    assert 18 <= trainer.current_epoch < 30
    assert output.count("Detection has declined: the scripted AUC fell from") == 1
    assert "The run goes on, because the" in output
    assert len(load_tensorboard_events(logger).Tensors("detection/decline/text_summary")) == 1

    peak_match = re.search(r"From before the decline \(epoch (\d+), AUC (\S+), .*\): (.*)", output)
    peak_epoch, peak_auc, peak_path = peak_match.groups()
    assert float(peak_auc) == pytest.approx(max(row["scripted/auc"] for row in monitor.report.rows), abs=5e-3)
    expected_module = run_fit(module=LateDecayModule(), max_epochs=int(peak_epoch) + 1).lightning_module
    assert_identical(torch.load(peak_path)["state_dict"], expected_module.state_dict())

    resumed_trainer = fit_with_late_decay(build_scripted_monitor(), ckpt_path="middle.ckpt")
    assert resumed_trainer.current_epoch == trainer.current_epoch


def test_degradation_is_not_reported_again_after_resume(capsys):
    def build_monitor():
        return NoiseGradMonitor(
            FAR_OOD_INPUTS,
            scores={"fisher_like": ScriptedScore()},
            early_stopping=AUCEarlyStopping(score="fisher_like"),
            max_samples=200,
            heatmaps=False,
            calibration=False,
        )

    run_fit(build_monitor(), max_epochs=12, min_epochs=12).save_checkpoint("middle.ckpt")
    assert capsys.readouterr().out.count("Detection has declined") == 1
    run_fit(build_monitor(), max_epochs=16, min_epochs=16, ckpt_path="middle.ckpt")
    assert "Detection has declined" not in capsys.readouterr().out


def test_recorded_losses_are_computed_from_logits():
    class ScaledLossModule(ClassifierModule):
        def compute_loss(self, batch):
            return 1e-3 * F.cross_entropy(self(batch[0]), batch[1], reduction="sum")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    monitor = FisherAUCMonitor(make_ood_inputs())
    module = ScaledLossModule(lambda: nn.Linear(6, 3))
    run_fit(monitor, module=module, train=build_loader(192, seed=2))
    data_by_key = {"training_loss": make_blobs(192, 2), "validation_loss": make_blobs(120, 1)}
    for key, (inputs, labels) in data_by_key.items():
        expected_loss = F.cross_entropy(module(inputs), labels).item()
        assert monitor.history[-1][key] == pytest.approx(expected_loss, rel=1e-5)
