"""What a user can watch during a run, and the page's examples of a decline."""

import re
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from lightning_noisegrad import AUCEarlyStopping, NoiseGradMonitor, noisegrad
from lightning_noisegrad.detection.scores import SCORES
from lightning_noisegrad.evaluation import calibration_stage
from lightning_noisegrad.reporting import html_report
from tests.helpers.models import ClassifierModule
from tests.helpers.scripted_scores import FAR_OOD_INPUTS, ScriptedScore
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import load_tensorboard_events, run_fit


def list_preview_epochs(grids):
    return [int(match[1]) for grid in grids if (match := re.search(r"preview at epoch (\d+)", grid.title))]


class WeightRecorder(Callback):
    """Keeps a copy of the module after each validation, by epoch."""

    def __init__(self):
        self.modules = {}

    def on_validation_end(self, trainer, module):
        with torch.random.fork_rng():
            copy = ClassifierModule().eval()
        copy.load_state_dict(module.state_dict())
        self.modules[trainer.current_epoch] = copy


def test_previews_show_the_final_inputs_and_continue_after_a_resume(rendered_grids):
    recorder = WeightRecorder()
    monitor = NoiseGradMonitor(make_ood_inputs(), max_samples=3)
    run_fit(monitor, recorder, max_epochs=3, logger=CSVLogger(".")).save_checkpoint("middle.ckpt")
    resumed_monitor = NoiseGradMonitor(make_ood_inputs(), max_samples=3)
    run_fit(resumed_monitor, max_epochs=6, logger=CSVLogger("."), ckpt_path="middle.ckpt")
    assert list_preview_epochs(rendered_grids) == [0, 1, 3]

    grids = [grid for grid in rendered_grids if grid.title.startswith("What the model looks at")]
    inputs = [torch.stack([entry.x for each in grid.sections for entry in each.entries]) for grid in grids]
    assert len(inputs) == 5
    assert all(torch.equal(each, inputs[0]) for each in inputs)

    sigma = 1.05 * monitor.report.rows[0]["noisegrad/sigma"]  # the pooled σ of a single estimate
    entry = grids[0].sections[0].entries[0]
    expected = noisegrad(recorder.modules[0], entry.x[None], sigma=sigma, draws=4)[0]
    torch.testing.assert_close(entry.attributions["NoiseGrad"], expected)


def test_decline_is_previewed_once_when_it_is_found(rendered_grids):
    monitor = NoiseGradMonitor(
        FAR_OOD_INPUTS,
        scores={"scripted": ScriptedScore([0.95] * 4 + [0.3] * 5)},
        early_stopping=AUCEarlyStopping(score="scripted", patience=1, accuracy_weight=0),
    )
    run_fit(monitor, max_epochs=9, min_epochs=9, logger=CSVLogger("."))
    # The median of three epochs is below the peak from the second low epoch on.
    assert list_preview_epochs(rendered_grids) == [0, 1, 3, 5, 7]


def test_page_shows_the_same_inputs_before_and_after_a_decline(monkeypatch):
    entries = []
    render_entry = html_report.render_single_input

    def record_and_render(entry):
        entries.append(entry)
        return render_entry(entry)

    monkeypatch.setattr(html_report, "render_single_input", record_and_render)
    recorder = WeightRecorder()
    stopper = AUCEarlyStopping(patience=1, accuracy_weight=0, restore_best_weights=True)
    monkeypatch.delitem(SCORES, "fisher")  # so that a scripted score can take its name
    scores = {"fisher": ScriptedScore([0.95, 0.95, 0.3, 0.3])}
    monitor = NoiseGradMonitor(make_ood_inputs(), scores=scores, early_stopping=stopper)
    run_fit(monitor, recorder, max_epochs=4, logger=CSVLogger("."))
    page = Path(monitor.report.html_path).read_text()
    before_epoch = int(re.search(r"Before: epoch (\d+)", page)[1])
    assert before_epoch < 2
    assert page.count("After: epoch 3") == 4

    for before, after in zip(entries[::2], entries[1::2], strict=True):
        assert torch.equal(before.x, after.x)
        assert (make_ood_inputs() == before.x).all(1).any()
        for entry, epoch in ((before, before_epoch), (after, 3)):
            expected = recorder.modules[epoch](entry.x[None]).softmax(1).max().item()
            assert entry.caption.confidence == pytest.approx(expected, abs=1e-5)


def test_scalar_layout_groups_the_keys_of_every_monitor():
    options = {"heatmaps": False, "calibration": False}
    monitors = [NoiseGradMonitor(make_ood_inputs(), prefix=prefix, **options) for prefix in ("", "night")]
    logger = TensorBoardLogger(".")
    run_fit(*monitors, max_epochs=1, logger=logger)
    events = load_tensorboard_events(logger)
    (layout,) = {event.tensor_proto.string_val[0] for event in events.Tensors("custom_scalars__config__")}
    patterns = Layout.FromString(layout).category[0].chart[0].multiline.tag
    matched_tags = {tag for tag in events.Tags()["scalars"] for each in patterns if re.match(each, tag)}
    keys = ("fisher/auc", "detector/auc", "saturation/accuracy")
    assert matched_tags == {f"{prefix}{key}" for prefix in ("", "night/") for key in keys}


def test_last_sigma_of_earlier_weights_starts_from_their_own_margins(monkeypatch):
    calibrate = mock.Mock(wraps=calibration_stage.calibrate_noise_levels)
    monkeypatch.setattr(calibration_stage, "calibrate_noise_levels", calibrate)
    recorder = WeightRecorder()
    stopper = AUCEarlyStopping(score="scripted", patience=1, accuracy_weight=0, restore_best_weights=True)
    scores = {"scripted": ScriptedScore([0.95, 0.95, 0.3, 0.3, 0.3])}
    monitor = NoiseGradMonitor(FAR_OOD_INPUTS, scores=scores, early_stopping=stopper)
    run_fit(monitor, recorder, max_epochs=5, logger=CSVLogger("."))
    best_epoch = torch.load(monitor.best_model_path)["epoch"]
    assert best_epoch < 2

    inputs, labels = build_loader().dataset.tensors
    logits = recorder.modules[best_epoch](inputs).detach()
    is_label = torch.nn.functional.one_hot(labels).bool()
    expected_margins = logits[is_label] - logits.masked_fill(is_label, -torch.inf).amax(1)
    baseline = calibrate.call_args.args[5]
    torch.testing.assert_close(baseline.rows["margin"].sort().values.float(), expected_margins.sort().values)


def test_rendering_thread_ends_while_training_goes_on():
    """An idle thread would keep its OpenMP workers, which slow down those of training."""

    class ThreadRecorder(Callback):
        def on_train_epoch_start(self, trainer, module):
            for thread in set(threading.enumerate()) - initial_threads:
                if thread.name.startswith("lightning_noisegrad"):
                    thread.join(timeout=20)
                    assert not thread.is_alive()

    initial_threads = set(threading.enumerate())
    run_fit(NoiseGradMonitor(make_ood_inputs()), ThreadRecorder(), logger=CSVLogger("."))
    assert list(Path().rglob("noisegrad_heatmaps-step=5.png"))  # the first validation's preview
