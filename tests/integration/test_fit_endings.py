"""Each way in which a `fit` ends gives a verdict and a detector, or one line with the reason."""

import io
import json
import re
import signal
import sys
from ast import literal_eval
from copy import deepcopy
from operator import itemgetter
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, Logger
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import NoiseGradMonitor, SetupError, UnusualInputDetector, audit
from tests.helpers.models import ClassifierModule
from tests.helpers.run_checks import assert_identical, assert_same_weights
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import compute_expected_auc, run_fit

OOD_INPUTS = make_ood_inputs()
NEW_INPUTS = torch.cat([make_blobs(10, seed=5)[0], OOD_INPUTS[:10] + 0.5])
RUN_DIRECTORY = Path("lightning_logs/version_0")
STEPS_PER_EPOCH = 6
EMA_DECAY = 0.8
MONITOR_OPTIONS = {"heatmaps": False, "calibration": False, "page": False, "max_samples": 200}


class MetricsOnlyLogger(Logger):
    """Has no `log_dir`, so a run's files go to `RUN_DIRECTORY`."""

    name = "lightning_logs"
    version = 0

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


class SwappingEMA(pl.Callback):
    """Swaps a moving average of the weights in for each validation, without Lightning's `WeightAveraging`."""

    def on_fit_start(self, trainer, module):
        self.inactive_weights = [parameter.detach().clone() for parameter in module.parameters()]

    def on_train_batch_end(self, trainer, module, *args):
        for average, parameter in zip(self.inactive_weights, module.parameters(), strict=True):
            average.lerp_(parameter.detach(), 1 - EMA_DECAY)

    def swap_weights(self, trainer, module):
        for index, parameter in enumerate(module.parameters()):
            parameter.data, self.inactive_weights[index] = self.inactive_weights[index], parameter.data

    on_validation_start = on_validation_end = swap_weights


class SnapshotModule(ClassifierModule):
    """Keeps the state dict that each validation saw, by global step."""

    def __init__(self):
        super().__init__()
        self.validated_weights = {}

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=0):
        self.validated_weights[self.global_step] = deepcopy(self.state_dict())


class ProcessKilled(BaseException):
    """Stands for SIGKILL: the package catches it nowhere, so it writes no further file."""


@pytest.fixture(autouse=True)
def skip_images_unless_requested(request, monkeypatch):
    """Charts take most of a tiny run's time, so only tests with `rendered_grids` have an image logger."""
    if "rendered_grids" not in request.fixturenames:
        monkeypatch.setattr("lightning_noisegrad.callbacks.trainer_driver.list_image_loggers", lambda *_: [])


def build_monitor(ood_inputs=OOD_INPUTS, **options):
    return NoiseGradMonitor(ood_inputs, **(MONITOR_OPTIONS | options))


def run_logged_fit(*callbacks, **options):
    return run_fit(*callbacks, **({"logger": MetricsOnlyLogger(), "enable_checkpointing": True} | options))


def build_trigger(hook_name, step, action):
    """Return a callback that calls `action()` in the hook `hook_name`, at the global step `step`."""

    def call_action_at_step(trainer, *args):
        if trainer.global_step == step:
            action()

    return LambdaCallback(**{hook_name: call_action_at_step})


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def load_verdict(path=RUN_DIRECTORY / "verdict.json"):
    return json.loads(Path(path).read_text())


def load_module(checkpoint_path):
    module = ClassifierModule()
    module.load_state_dict(torch.load(checkpoint_path)["state_dict"])
    return module


def assert_verdict_describes_checkpoint(location=RUN_DIRECTORY / "verdict.json", ood_inputs=OOD_INPUTS):
    """Assert that a verdict's AUC and detector are those of the checkpoint that it names, and return that.

    The expected values come from a new module and a new detector, which share no state with the run.
    """
    verdict = load_verdict(location)
    module = load_module(re.search("^Checkpoint: (.*)", verdict["text"], re.MULTILINE)[1])
    (set_record,) = verdict["kept"]["sets"].values()
    assert set_record["auc"]["fisher"] == pytest.approx(compute_expected_auc(module, ood_inputs=ood_inputs))

    printed_location = literal_eval(re.search(r"from_run\((.*), model\)", verdict["text"])[1])
    detector = UnusualInputDetector.from_run(printed_location, ClassifierModule())
    expected_detector = UnusualInputDetector.fit(module, build_loader(), ood_inputs)
    assert_same_weights(detector.model, module)
    torch.testing.assert_close(
        detector.raw_scores(NEW_INPUTS), expected_detector.raw_scores(NEW_INPUTS), atol=1e-3, rtol=0
    )
    return module


def assert_only_reason_is_reported(monitor, output, reason):
    (line,) = [line for line in output.splitlines() if not line.startswith("Each validation scores")]
    assert line.startswith("Verdict: none. ")
    assert reason in line
    assert str(monitor.report) == line
    with pytest.raises(SetupError, match=re.escape(reason)):
        monitor.detector(NEW_INPUTS)
    assert not list(Path().rglob("*.json"))


def test_sigterm_writes_verdict_and_detector_without_computing_images(rendered_grids):
    monitor = build_monitor(heatmaps=True, page=True)
    terminator = build_trigger("on_train_batch_start", 28, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        # With 25 steps in an epoch, only the first epoch has a preview.
        run_logged_fit(monitor, terminator, train=build_loader(200, seed=2, batch_size=8), max_epochs=9)
    assert load_verdict()["last"]["step"] == 29
    assert_same_weights(monitor.detector.model, assert_verdict_describes_checkpoint())
    assert all("preview at epoch 0" in grid.title for grid in rendered_grids)
    assert all(path.name.endswith("-step=24.png") for path in Path().rglob("*.png"))


@pytest.mark.parametrize(
    ("hook_name", "step"), [("on_train_batch_start", 9), ("on_validation_batch_end", 2 * STEPS_PER_EPOCH)]
)
def test_interrupt_under_weight_averaging_names_the_average(hook_name, step):
    expected_module = run_fit(EMAWeightAveraging(decay=EMA_DECAY), max_steps=step).lightning_module
    interrupter = build_trigger(hook_name, step, raise_keyboard_interrupt)
    with pytest.raises(SystemExit):
        run_logged_fit(build_monitor(), EMAWeightAveraging(decay=EMA_DECAY), interrupter)
    assert load_verdict()["kept"]["step"] == step
    assert_same_weights(assert_verdict_describes_checkpoint(), expected_module)


@pytest.mark.parametrize(
    ("hook_name", "step"),
    [
        ("on_train_epoch_start", STEPS_PER_EPOCH),
        ("on_train_batch_start", 9),
        ("on_validation_batch_end", 2 * STEPS_PER_EPOCH),
    ],
)
def test_interrupt_under_swapping_callback_names_validated_weights(hook_name, step):
    module = SnapshotModule()
    interrupter = build_trigger(hook_name, step, raise_keyboard_interrupt)
    with pytest.raises(SystemExit):
        run_logged_fit(SwappingEMA(), build_monitor(), interrupter, module=module)
    expected_weights = module.validated_weights[load_verdict()["kept"]["step"]]
    assert_identical(assert_verdict_describes_checkpoint().state_dict(), expected_weights)


@pytest.mark.parametrize(
    ("monitor_options", "trainer_options", "reason"),
    [
        ({"every_n_validations": 3}, {}, "`every_n_validations=3` skipped all its validations"),
        ({}, {"check_val_every_n_epoch": 3}, "it ran no validation"),
    ],
)
def test_fit_without_evaluation_prints_the_reason(monitor_options, trainer_options, reason, capsys):
    monitor = build_monitor(**monitor_options)
    run_logged_fit(monitor, **trainer_options)
    assert_only_reason_is_reported(monitor, capsys.readouterr().out, reason)


def test_interrupt_before_first_evaluation_prints_the_reason(capsys):
    monitor = build_monitor()
    with pytest.raises(SystemExit):
        run_logged_fit(monitor, build_trigger("on_train_batch_start", 2, raise_keyboard_interrupt))
    assert_only_reason_is_reported(monitor, capsys.readouterr().out, "before its first evaluation")


@pytest.mark.parametrize("step", [2, 8], ids=["before the first evaluation", "after it"])
def test_fit_that_raises_prints_the_reason(step, capsys):
    monitor = build_monitor()
    with pytest.raises(ZeroDivisionError):
        run_logged_fit(monitor, build_trigger("on_train_batch_start", step, lambda: 1 / 0))
    assert_only_reason_is_reported(monitor, capsys.readouterr().out, "ended with ZeroDivisionError")


@pytest.mark.parametrize(
    ("killed_function", "has_averaging"),
    [
        ("serving.detector.write_file_atomically", False),
        ("engine.run_files.write_text_atomically", True),
    ],
    ids=["while saving the detector", "while saving the verdict of averaged weights"],
)
def test_resume_after_kill_in_final_writes_completes_them(killed_function, has_averaging):
    def build_averaging():
        return [EMAWeightAveraging(decay=EMA_DECAY)] if has_averaging else []

    killed_module = ClassifierModule()
    with (
        mock.patch(f"lightning_noisegrad.{killed_function}", side_effect=ProcessKilled),
        pytest.raises(ProcessKilled),
    ):
        run_logged_fit(build_monitor(), *build_averaging(), module=killed_module)
    assert not list(Path().rglob("*.json"))

    monitor = build_monitor()
    (checkpoint_path,) = RUN_DIRECTORY.glob("checkpoints/epoch=1-*.ckpt")
    run_logged_fit(monitor, *build_averaging(), ckpt_path=checkpoint_path)
    last_record = load_verdict()["last"]
    assert (last_record["epoch"], last_record["step"]) == (1, 2 * STEPS_PER_EPOCH)
    assert last_record["sets"]["unusual"]["auc"]["fisher"] == pytest.approx(
        compute_expected_auc(killed_module)
    )
    assert [row["step"] for row in monitor.report.rows] == [STEPS_PER_EPOCH, 2 * STEPS_PER_EPOCH]
    assert_same_weights(monitor.detector.model, assert_verdict_describes_checkpoint())


def test_logger_without_log_dir_gets_page_and_heatmaps(rendered_grids):
    monitor = build_monitor(heatmaps=True, page=True)
    run_logged_fit(monitor, max_epochs=1)
    assert Path(monitor.report.html_path).resolve() == (RUN_DIRECTORY / "report.html").resolve()
    page = Path(monitor.report.html_path).read_text(encoding="utf-8")
    assert str(monitor.report).splitlines()[0] in page
    assert rendered_grids
    assert "data:image" in page
    assert list(RUN_DIRECTORY.glob("pictures/*heatmap*.png"))


@pytest.mark.parametrize("is_closed", [False, True], ids=["cp1252", "closed"])
def test_unusable_stdout_costs_no_file(is_closed, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    if is_closed:
        stream.close()
    monitor = build_monitor({"夜": OOD_INPUTS}, page=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        run_logged_fit(monitor, max_epochs=1)
    assert_verdict_describes_checkpoint()
    assert "夜" in load_verdict()["text"]
    assert "夜" in (RUN_DIRECTORY / "report.html").read_text(encoding="utf-8")
    assert (RUN_DIRECTORY / "inputs.csv").read_text(encoding="utf-8").count("夜") == len(OOD_INPUTS)
    if not is_closed:
        assert rb"\u591c" in stream.buffer.getvalue()


def test_audit_without_early_stopping_selects_by_the_detector_like_the_monitor():
    # With half the noise the accuracy is constant, so the AUC alone decides.
    inputs, labels = make_blobs(120, seed=1)
    class_means = inputs.view(-1, 3, 6).mean(0)
    validation = DataLoader(TensorDataset(inputs.lerp(class_means[labels], 0.5), labels), 60)
    options = {"early_stopping": False, **MONITOR_OPTIONS}
    monitor = NoiseGradMonitor(OOD_INPUTS, **options)
    # Only epochs 0 and 3 are validated, between which the two AUCs move in opposite directions.
    schedule = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: setattr(trainer, "check_val_every_n_epoch", 4)
    )
    checkpointing = ModelCheckpoint("epochs", save_top_k=-1, save_on_train_epoch_end=False)
    run_logged_fit(monitor, schedule, checkpointing, val=validation, max_epochs=4)
    checkpoint_paths = list(Path("epochs").glob("epoch=*"))
    report = audit(ClassifierModule(), validation, OOD_INPUTS, checkpoints=checkpoint_paths, **options)

    assert len({row["saturation/accuracy"] for row in report.rows}) == 1
    expected_step = max(report.rows, key=itemgetter("detector/auc"))["step"]
    assert expected_step != max(report.rows, key=itemgetter("fisher/auc"))["step"]
    assert torch.load(report.best_model_path)["global_step"] == expected_step
    assert torch.load(monitor.best_model_path)["global_step"] == expected_step
    assert_same_weights(load_module(report.checkpoint_path), monitor.detector.model)


@pytest.mark.parametrize("has_logger", [True, False])
def test_each_prefixed_monitor_prints_a_call_that_loads_its_own_detector(has_logger, capsys):
    ood_inputs_by_prefix = {"near/day": OOD_INPUTS, "far": OOD_INPUTS + 2}
    monitors = [build_monitor(inputs, prefix=prefix) for prefix, inputs in ood_inputs_by_prefix.items()]
    logger = CSVLogger("it's a run") if has_logger else False
    run_logged_fit(*monitors, logger=logger, max_epochs=1)
    printed_locations = re.findall(r"UnusualInputDetector\.from_run\((.*), model\)", capsys.readouterr().out)
    for location, ood_inputs in zip(printed_locations, ood_inputs_by_prefix.values(), strict=True):
        assert_verdict_describes_checkpoint(literal_eval(location), ood_inputs)
