"""The verdict at the end of `fit`, and the checkpoint and detector that it names."""

import json
import os
import re
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.metrics import roc_auc_score, roc_curve
from torch import nn

from lightning_noisegrad import NoiseGradMonitor, SetupError, UnusualInputDetector, log_fisher_form
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.run_checks import assert_identical, assert_same_weights
from tests.helpers.scripted_scores import FAR_OOD_INPUTS, build_scripted_monitor
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import compute_expected_auc, load_tensorboard_events, run_fit

FIRST_RUN_DIRECTORY = "lightning_logs/version_0"
LOGGER_AND_CHECKPOINTS = {"logger": True, "enable_checkpointing": True}


class DegradingModule(ClassifierModule):
    """Trains on wrong labels from epoch 2 on. `failure` adds a "nan" loss or an "interrupt" in epoch 3."""

    failure = None

    def training_step(self, batch, batch_idx):
        if self.failure == "interrupt" and self.current_epoch == 3 and batch_idx == 2:
            raise KeyboardInterrupt
        inputs, labels = batch
        loss = self.compute_loss((inputs, labels * (self.current_epoch < 2)))
        if self.failure == "nan" and self.current_epoch >= 2:
            return loss * torch.nan
        return loss


def load_verdict_file(run_directory):
    return json.loads(Path(run_directory, "verdict.json").read_text())


def parse_checkpoint_path(report):
    return re.search("Checkpoint: (.*)", str(report))[1]


def assert_outputs_name_same_weights(monitor, expected_module):
    """Assert that the verdict, the HTML report, `detector` and `from_run` agree on the expected weights."""
    untrained_module = ClassifierModule()
    untrained_weights = deepcopy(untrained_module.state_dict())
    checkpoint_path = parse_checkpoint_path(monitor.report)
    assert monitor.report.checkpoint_path == checkpoint_path

    loaded_detector = UnusualInputDetector.from_run(FIRST_RUN_DIRECTORY, untrained_module)
    assert_identical(torch.load(checkpoint_path)["state_dict"], expected_module.state_dict())
    assert_same_weights(monitor.detector.model, expected_module)
    assert_same_weights(loaded_detector.model, expected_module)
    assert_identical(untrained_module.state_dict(), untrained_weights)
    assert torch.equal(monitor.detector(make_ood_inputs()), loaded_detector(make_ood_inputs()))

    verdict_lines = str(monitor.report).splitlines()
    assert verdict_lines[0] in Path(monitor.report.html_path).read_text()
    assert len(verdict_lines) <= 15


def test_verdict_is_printed_saved_and_matches_sklearn(capsys):
    module = ClassifierModule()
    ood_sets = {f"set\n{scale}": scale * make_ood_inputs() for scale in range(1, 8)}
    monitor = NoiseGradMonitor(ood_sets, max_samples=200)
    logger = TensorBoardLogger(".")
    run_fit(monitor, module=module, val=build_loader(180), logger=logger)
    text = str(monitor.report)
    saved_verdict = load_verdict_file(logger.log_dir)
    assert text in capsys.readouterr().out
    assert len(text.splitlines()) <= 15
    assert "on the 4 hardest of 7 sets" in text
    assert saved_verdict["text"] == text
    assert load_tensorboard_events(logger).Tensors("detection/verdict/text_summary")
    assert [row["step"] for row in monitor.report.rows] == [6, 12]

    inputs, labels = make_blobs(180, 1)
    in_dist_scores = log_fisher_form(module, inputs)
    all_scores = torch.cat([in_dist_scores, log_fisher_form(module, make_ood_inputs())])
    fprs, tprs, _ = roc_curve([0] * 180 + [1] * 40, all_scores, drop_intermediate=False)
    expected_tpr = tprs[fprs * 180 + 1 <= 0.05 * 181].max()  # the conformal threshold for an FPR of 5%
    last_record = saved_verdict["last"]
    assert last_record["sets"]["set\n1"]["caught"]["fisher"] == pytest.approx(expected_tpr)
    is_misclassified = module.eval()(inputs).argmax(1) != labels
    assert last_record["mistakes"]["fisher"] == pytest.approx(roc_auc_score(is_misclassified, in_dist_scores))


def test_last_and_best_detectors_match_refitted_ones():
    last_module = ClassifierModule()
    best_module = ClassifierModule()
    monitor = build_scripted_monitor()
    run_fit(monitor, module=last_module, max_epochs=30)
    best_module.load_state_dict(torch.load(monitor.report.best_model_path)["state_dict"])
    for module, path in ((last_module, monitor.detector_path), (best_module, monitor.best_detector_path)):
        _, actual = UnusualInputDetector.load(path, module).for_serving()(make_ood_inputs())
        expected = UnusualInputDetector.fit(module, build_loader(), FAR_OOD_INPUTS)(make_ood_inputs())
        torch.testing.assert_close(actual.double(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("preprocess", "module_forward", "forward_option"),
    [
        pytest.param(lambda x: x.view(-1, 2, 3), lambda m, x: m.net(x.flatten(1, 2)), None, id="reshape"),
        pytest.param(lambda x: 2 * x, lambda m, x: m.net(x), lambda m, x: m(2 * x), id="forward option"),
    ],
)
def test_saved_detector_keeps_calling_convention(preprocess, module_forward, forward_option):
    module = build_custom_module(
        lambda m, batch: F.cross_entropy(m(preprocess(batch[0])), batch[1]), module_forward
    )
    ood_inputs = make_ood_inputs()
    monitor = NoiseGradMonitor(ood_inputs, forward=forward_option)
    run_fit(monitor, module=module)
    if forward_option:
        with pytest.raises(SetupError, match="Pass the same one"):
            UnusualInputDetector.load(monitor.detector_path, module)
    loaded_detector = UnusualInputDetector.load(monitor.detector_path, module, forward=forward_option)
    refitted_detector = UnusualInputDetector.fit(
        module, build_loader(), ood_inputs, forward=lambda m, x: m(preprocess(x))
    )
    _, actual = loaded_detector.for_serving()(ood_inputs)
    torch.testing.assert_close(actual.double(), refitted_detector(ood_inputs), atol=0.01, rtol=0)


def test_unvalidated_last_weights_are_scored():
    module = ClassifierModule()
    monitor = NoiseGradMonitor(make_ood_inputs(), max_samples=200)
    trainer = run_fit(monitor, module=module, check_val_every_n_epoch=2, max_epochs=3, logger=True)
    last_record = load_verdict_file(trainer.logger.log_dir)["last"]
    assert last_record["epoch"] == 2
    assert last_record["sets"]["unusual"]["auc"]["fisher"] == pytest.approx(compute_expected_auc(module))


def test_accuracy_of_unvalidated_last_weights_uses_all_held_inputs():
    module = ClassifierModule()
    run_fit(NoiseGradMonitor(max_samples=20), module=module, max_steps=5, val_check_interval=3, logger=True)
    inputs, labels = make_blobs(120, 1)
    expected_accuracy = float((module.eval()(inputs).argmax(1) == labels).double().mean())
    assert load_verdict_file(FIRST_RUN_DIRECTORY)["last"]["accuracy"] == pytest.approx(expected_accuracy)


@pytest.mark.filterwarnings("ignore:Skipped.*NaN")
@pytest.mark.parametrize("failure", [None, "nan", "interrupt"])
def test_default_monitor_keeps_best_weights_of_failing_run(failure):
    monitor = NoiseGradMonitor()
    module = DegradingModule()
    module.failure = failure
    with pytest.raises(SystemExit) if failure == "interrupt" else nullcontext():
        run_fit(monitor, module=module, max_epochs=4, **LOGGER_AND_CHECKPOINTS)
    best_epoch = int(re.match(r"Verdict: keep the weights of epoch ([01])", str(monitor.report))[1])
    assert_outputs_name_same_weights(monitor, run_fit(max_epochs=best_epoch + 1).lightning_module)


def test_selected_last_weights_are_saved_and_load_after_directory_move():
    class ObjectSavingModule(ClassifierModule):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["other"] = partial(os.mkdir, "ran"), nn.ReLU(), Path("x")

    monitor = NoiseGradMonitor(make_ood_inputs())
    module = ClassifierModule()
    run_fit(monitor, module=module, max_steps=5, val_check_interval=3, **LOGGER_AND_CHECKPOINTS)
    assert str(monitor.report).startswith("Verdict: keep the last weights (epoch 0)")
    resumed_trainer = run_fit(max_epochs=9, max_steps=9, ckpt_path=parse_checkpoint_path(monitor.report))
    assert resumed_trainer.global_step == 9
    expected_module = deepcopy(module)
    nn.init.zeros_(module.net[0].weight)  # the detector must hold a copy of the weights
    assert_outputs_name_same_weights(monitor, expected_module)

    module = ObjectSavingModule()
    run_fit(NoiseGradMonitor(), module=module, **LOGGER_AND_CHECKPOINTS)
    Path("lightning_logs/version_1").rename("moved")
    detector = UnusualInputDetector.from_run("moved", ClassifierModule())
    torch.testing.assert_close(detector.model.state_dict(), module.state_dict())


def test_disabled_checkpointing_writes_and_names_no_checkpoint():
    monitor = NoiseGradMonitor()
    module = DegradingModule()
    run_fit(monitor, module=module, max_epochs=4, logger=True)
    assert list(Path().rglob("*.ckpt")) == []
    expected_pattern = r"Verdict: keep the last weights .* did better, but there is no checkpoint"
    assert re.match(expected_pattern, str(monitor.report))
    loaded_detector = UnusualInputDetector.from_run("lightning_logs", module)
    assert torch.equal(loaded_detector(make_ood_inputs()), monitor.detector(make_ood_inputs()))


def test_reported_tpr_interval_covers_tpr_on_new_data():
    monitor = NoiseGradMonitor(make_ood_inputs(300))
    run_fit(monitor, val=build_loader(600), logger=True)
    interval_match = re.search(r"catches \d+% \((\d+)% to (\d+)%", str(monitor.report))
    low, high = (int(percent) / 100 for percent in interval_match.groups())
    new_ood_inputs = 1.5 * torch.randn(3000, 6, generator=torch.Generator().manual_seed(1))
    actual_tpr = monitor.detector.flag(new_ood_inputs).double().mean()
    assert high - 0.25 < low < actual_tpr < high


def test_best_checkpoint_is_found_after_move_and_resume():
    trainer = run_fit(
        NoiseGradMonitor(), module=DegradingModule(), default_root_dir="original", **LOGGER_AND_CHECKPOINTS
    )
    trainer.save_checkpoint("original/last.ckpt")
    Path("original").rename("moved")
    monitor = NoiseGradMonitor()
    run_fit(
        monitor,
        module=DegradingModule(),
        max_epochs=4,
        default_root_dir="moved",
        ckpt_path="moved/last.ckpt",
        **LOGGER_AND_CHECKPOINTS,
    )
    assert "moved/lightning_logs/version_0" in monitor.best_model_path
    assert f"Checkpoint: {monitor.best_model_path}" in str(monitor.report)


def test_resuming_finished_run_reproduces_verdict_and_detector():
    original = NoiseGradMonitor(make_ood_inputs())
    run_fit(original).save_checkpoint("end.ckpt")
    resumed = NoiseGradMonitor(make_ood_inputs())
    run_fit(resumed, ckpt_path="end.ckpt")
    assert str(resumed.report) == str(original.report)
    assert resumed.best_model_path == original.best_model_path
    assert torch.equal(resumed.detector(make_ood_inputs()), original.detector(make_ood_inputs()))


def test_partial_checkpoint_loads_without_calling_hook_on_trained_module():
    class PartialCheckpointModule(DegradingModule):
        load_count = 0

        def __init__(self):
            super().__init__()
            self.strict_loading = False
            self.net[0].requires_grad_(False)

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["net.0.weight"]

        def on_load_checkpoint(self, checkpoint):
            self.load_count += 1

    monitor = NoiseGradMonitor(heatmaps=False, class_names=np.array(list("abc")))
    module = PartialCheckpointModule()
    run_fit(monitor, module=module, max_epochs=4, **LOGGER_AND_CHECKPOINTS)
    assert module.load_count == 0
    assert str(monitor.report).startswith("Verdict: keep the weights ")
    loaded_detector = UnusualInputDetector.from_run(FIRST_RUN_DIRECTORY, PartialCheckpointModule())
    assert torch.equal(loaded_detector(make_ood_inputs()), monitor.detector(make_ood_inputs()))
    assert {row["prediction"] for row in loaded_detector.scan(make_ood_inputs()).rows} == set("abc")


def test_verdict_compares_selected_epoch_with_model_checkpoint():
    class DistanceLoggingModule(ClassifierModule):
        def validation_step(self, batch, batch_idx):
            self.log("distance", abs(self.current_epoch - 7.0) + 0 * self.compute_loss(batch))

    def describe_epoch(epoch):
        row = monitor.report.rows[epoch]
        accuracy = row["saturation/accuracy"]
        return f"epoch {epoch} (balanced accuracy {accuracy:.3f}, scripted AUC {row['scripted/auc']:.2f})"

    monitor = build_scripted_monitor()
    run_fit(
        monitor,
        ModelCheckpoint(monitor="distance"),
        module=DistanceLoggingModule(),
        max_epochs=30,
        enable_checkpointing=True,
    )
    selected_epoch = torch.load(monitor.report.checkpoint_path)["epoch"]
    comparison = f"{describe_epoch(7)} to {describe_epoch(selected_epoch)}"
    assert f"By 'distance' your ModelCheckpoint prefers {comparison}." in str(monitor.report)
    assert monitor.report.checkpoint_path == monitor.best_model_path


def test_runs_detector_equals_a_fit_on_the_same_inputs():
    """The run reuses the features of its last evaluation, which must keep the order of their layers."""
    monitor = NoiseGradMonitor(heatmaps=False, calibration=False)
    val = build_loader(shape=IMAGE_SHAPE)
    module = ClassifierModule(build_small_cnn)
    run_fit(monitor, module=module, train=build_loader(96, 2, IMAGE_SHAPE), val=val, max_epochs=1)
    expected = UnusualInputDetector.fit(monitor.detector.model, val)
    assert monitor.detector.fitted.fits["novelty"].names == expected.fitted.fits["novelty"].names
    inputs = make_ood_inputs(shape=IMAGE_SHAPE)
    torch.testing.assert_close(
        monitor.detector.raw_scores(inputs), expected.raw_scores(inputs), atol=0.01, rtol=0.01
    )
