"""The extension points of `CONTRIBUTING.md`: each needs only a definition and a registry entry."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from PIL import Image
from pytorch_lightning.loggers import CSVLogger

from lightning_noisegrad import NoiseGradMonitor, UnusualInputDetector, detection_auc
from lightning_noisegrad.data.modalities import MODALITIES, Modality
from lightning_noisegrad.detection.scores import SCORES, ScoreSpec
from lightning_noisegrad.reporting.heatmap_grid import PANEL_RENDERERS
from lightning_noisegrad.reporting.image_loggers import IMAGE_LOG_FUNCTIONS
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.registry import TASKS
from tests.helpers.models import ClassifierModule
from tests.helpers.run_checks import assert_saved_detector_matches
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import get_logged_metric, run_fit


def test_registered_score_is_logged_saved_and_served(monkeypatch):
    def compute_negative_margins(inputs):
        return module.eval()(inputs).detach().topk(2).values.diff()[:, 0]

    monkeypatch.setitem(SCORES, "closeness", ScoreSpec("logits", lambda distribution: -distribution.margin))
    monitor = NoiseGradMonitor(make_ood_inputs(), scores=["fisher", "closeness"])
    module = ClassifierModule()
    trainer = run_fit(monitor, module=module)
    in_dist_scores = compute_negative_margins(make_blobs(120, 1)[0])
    ood_scores = compute_negative_margins(make_ood_inputs())
    expected_auc = detection_auc(in_dist_scores, ood_scores)
    assert get_logged_metric(trainer, "closeness/auc") == pytest.approx(expected_auc)

    UnusualInputDetector.fit(module, build_loader(), score="closeness").save("detector.pt")
    _, quantile_ranks = UnusualInputDetector.load("detector.pt", module).for_serving()(make_ood_inputs())
    torch.testing.assert_close(quantile_ranks, (in_dist_scores < ood_scores[:, None]).float().mean(1))


def test_registered_task_is_evaluated_calibrated_and_saved(monkeypatch):
    @dataclass(frozen=True)
    class CostTask(Multiclass):
        name = "costs"

        def to_logits(self, outputs, batch_size, inputs):
            return -outputs

    class CostModule(ClassifierModule):
        def compute_loss(self, batch):
            return (-self(batch[0])).log_softmax(1).gather(1, batch[1][:, None]).neg().mean()

    monkeypatch.setitem(TASKS, "costs", CostTask)
    monitor = NoiseGradMonitor(task="costs")
    module = CostModule()
    trainer = run_fit(monitor, module=module, logger=True)
    assert get_logged_metric(trainer, "saturation/accuracy") > 0.8
    assert get_logged_metric(trainer, "noisegrad/sigma") > 0
    ood_inputs = make_ood_inputs()
    assert_saved_detector_matches(monitor, module, ood_inputs)
    scan = UnusualInputDetector.load(monitor.detector_path, module).scan(ood_inputs)
    assert [row["prediction"] for row in scan.rows] == module.eval()(ood_inputs).argmin(1).tolist()


def test_registered_modality_is_rendered_to_registered_logger(monkeypatch, capsys):
    class CustomLogger(CSVLogger):
        pass

    def log_image(logger, key, image, step):
        logged_images[key] = image

    logged_images = {}
    magenta_panel = Image.new("RGB", (50, 50), "#ff00ff")
    modality = Modality(lambda inputs: inputs.main_tensor.shape[1:] == (6,), lambda sample: ["outlier"])
    monkeypatch.setitem(PANEL_RENDERERS, "six_features", lambda entry: {"magenta": magenta_panel})
    monkeypatch.setitem(IMAGE_LOG_FUNCTIONS, "CustomLogger", log_image)
    # The first modality that matches is used, so the new one must precede the built-in ones.
    with mock.patch.dict(MODALITIES, {"six_features": modality, **MODALITIES}, clear=True):
        run_fit(NoiseGradMonitor(), logger=CustomLogger("."))
    assert "stands in: outlier." in capsys.readouterr().out
    assert (50 * 50, (255, 0, 255)) in logged_images["inputs/usual_1"].getcolors(9999)
