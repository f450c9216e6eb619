"""`audit` evaluates a model or its checkpoints without a Trainer."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn

from lightning_noisegrad import NoiseGradMonitor, SetupError, SigmaCalibrator, audit
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.global_references import wrap_with_global_reference
from tests.helpers.image_tags import IMAGE_TAGS
from tests.helpers.models import ClassifierModule, build_small_mlp
from tests.helpers.run_checks import assert_identical
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import MetricsRecorder, compute_expected_auc, load_tensorboard_events, run_fit


def select_deterministic_metrics(row):
    return {key: value for key, value in row.items() if "/" in key and "seconds" not in key}


def test_audit_of_checkpoints_reproduces_metrics_images_and_best_step():
    def build_module():
        return build_custom_module(
            ClassifierModule.compute_loss,
            on_after_batch_transfer=lambda m, batch, _: [2 * batch[0], batch[1]],
        )

    monitor = NoiseGradMonitor(make_ood_inputs(), every_n_validations=1)
    metrics = MetricsRecorder()
    # A monitored fit only tracks σ. An audit searches for it, as a calibrator on its own does.
    callbacks = monitor, SigmaCalibrator(prefix="alone"), metrics, ModelCheckpoint("run", save_top_k=-1)
    run_fit(*callbacks, module=build_module(), max_epochs=5, enable_checkpointing=True, logger=True)
    best_path = monitor.best_model_path
    Path(best_path).unlink()
    model = build_module()
    rng_state = torch.get_rng_state()
    initial_weights = copy.deepcopy(model.state_dict())

    report = audit(
        model, build_loader(shuffle=True), make_ood_inputs(), checkpoints="run", log_dir="board/version_0"
    )

    expected_rows = []
    for row in map(select_deterministic_metrics, metrics.recorded_metrics):
        searched = {key.removeprefix("alone/"): row.pop(key) for key in list(row) if key.startswith("alone/")}
        assert searched.keys() == {"noisegrad/sigma", "noisegrad/accuracy_drop"}
        expected_rows.append(pytest.approx(row | searched))
    assert [select_deterministic_metrics(row) for row in report.rows] == expected_rows
    assert [row["step"] for row in report.rows] == list(range(6, 31, 6))
    assert Path(report.best_model_path).stem in best_path
    events = load_tensorboard_events(TensorBoardLogger("board", "", 0))
    assert set(events.Tags()["images"]) == IMAGE_TAGS
    logged_aucs = [event.value for event in events.Scalars("fisher/auc")]
    assert logged_aucs == pytest.approx([row["fisher/auc"] for row in report.rows])
    assert_identical(model.state_dict(), initial_weights)
    assert model.training
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("wrap_model", [lambda net: nn.Sequential(net), wrap_with_global_reference])
def test_state_dict_files_are_ordered_by_number_in_file_name(wrap_model):
    expected_aucs = []
    for step in (2, 10):
        saved_model = wrap_model(build_small_mlp())
        torch.save(saved_model.state_dict(), f"step{step}.pt")
        expected_aucs.append(compute_expected_auc(saved_model))
    paths = ["step10.pt", Path("step2.pt")]
    report = audit(wrap_model(build_small_mlp()), build_loader(), make_ood_inputs(), checkpoints=paths)
    assert [(row["step"], row["checkpoint"]) for row in report.rows] == [(2, "step2.pt"), (10, "step10.pt")]
    assert [row["fisher/auc"] for row in report.rows] == pytest.approx(expected_aucs)


def test_checkpoints_of_same_step_are_deduplicated_by_weights():
    trained = ClassifierModule()
    run_fit(module=trained)
    for name, module in (("a", trained), ("copy", trained), ("z", ClassifierModule())):
        checkpoint = {
            "state_dict": module.state_dict(),
            "global_step": 5,
            "hyper_parameters": {"root": Path()},
        }
        torch.save(checkpoint, f"{name}.ckpt")
    report = audit(ClassifierModule(), build_loader(), make_ood_inputs(), checkpoints=".")
    assert [row["checkpoint"] for row in report.rows] == ["a.ckpt", "z.ckpt"]
    assert report.best_model_path == "a.ckpt"


def test_audit_of_current_weights_accepts_monitor_options():
    module = ClassifierModule()
    run_fit(module=module)
    report = audit(
        module.net,
        build_loader(),
        make_ood_inputs(),
        scores=["fisher"],
        prefix="test",
        calibration=SigmaCalibrator(drop=0.3),
    )
    (row,) = report.rows
    assert row["test/fisher/auc"] == pytest.approx(compute_expected_auc(module))
    assert row["test/noisegrad/accuracy_drop"] == pytest.approx(0.3, abs=0.1)
    assert f"with balanced accuracy {row['test/saturation/accuracy']:.3f}" in str(report)


def test_invalid_arguments_raise_setup_error_with_cause():
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    Path("empty").mkdir()
    Path("truncated.ckpt").write_bytes(b"PK")
    normalizing_module = build_custom_module(lambda m, batch: F.cross_entropy(m(batch[0] / 2), batch[1]))
    with pytest.raises(SetupError, match="not one of this model"):
        audit(ClassifierModule(), build_loader(), checkpoints="other.pt")
    with pytest.raises(SetupError, match="no checkpoints"):
        audit(ClassifierModule(), build_loader(), checkpoints="empty")
    with pytest.raises(SetupError, match=r"truncated\.ckpt cannot be read"):
        audit(ClassifierModule(), build_loader(), checkpoints=["truncated.ckpt"])
    with pytest.raises(SetupError, match="in a DataLoader"):
        audit(ClassifierModule(), build_loader().dataset)
    with pytest.raises(SetupError, match="forward="):
        audit(normalizing_module, build_loader(), make_ood_inputs())


def test_audit_rejects_checkpoints_of_several_runs():
    for _ in range(2):
        run_fit(logger=True, enable_checkpointing=True)
    with pytest.raises(SetupError, match="of 2 runs"):
        audit(ClassifierModule(), build_loader(), checkpoints="lightning_logs")


@pytest.mark.parametrize(("early_stopping", "has_stopper"), [(None, False), (True, True), (False, False)])
def test_features_task_has_stopper_only_on_request_in_audit_and_fit(early_stopping, has_stopper):
    options = {"task": "features", "early_stopping": early_stopping}
    monitor = NoiseGradMonitor(make_ood_inputs(), **options)
    run_fit(monitor, max_epochs=1)
    report = audit(ClassifierModule(), build_loader(), make_ood_inputs(), **options)
    assert ("seconds/stopping" in monitor.report.rows[0]) == has_stopper
    assert ("seconds/stopping" in report.rows[0]) == has_stopper


def test_audit_uses_the_modules_unusual_dataloader():
    class ModuleWithOODData(ClassifierModule):
        def unusual_dataloader(self):
            return make_ood_inputs()

    module = ModuleWithOODData()
    options = {"calibration": False, "heatmaps": False}
    (row,) = audit(module, build_loader(), **options).rows
    (expected_row,) = audit(module, build_loader(), make_ood_inputs(), **options).rows
    assert row["fisher/auc"] == expected_row["fisher/auc"]
