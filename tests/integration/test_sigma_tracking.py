"""The rounds that a monitored fit spends on σ, and the σ of its heatmaps."""

import pytest
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from lightning_noisegrad import NoiseGradMonitor, SigmaCalibrator
from lightning_noisegrad.calibration.noise_evaluator import (
    ROUGH_ROUND_EVALUATIONS,
    ROUND_EVALUATIONS,
    NoiseEvaluator,
)
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import run_fit


@pytest.fixture
def round_sizes(monkeypatch):
    """Return a list that receives the `evaluation_count` of each round."""
    sizes = []
    run_round = NoiseEvaluator.run_round

    def record_and_run(self, sigma, input_sigma, factor, evaluation_count):
        sizes.append(evaluation_count)
        return run_round(self, sigma, input_sigma, factor, evaluation_count)

    monkeypatch.setattr(NoiseEvaluator, "run_round", record_and_run)
    return sizes


def test_monitored_fit_runs_rough_rounds_and_resumes_with_the_same_sigma(round_sizes, rendered_grids):
    def fit_and_get_estimates(*callbacks, **options):
        monitor = NoiseGradMonitor(make_ood_inputs())
        train = build_loader(192, seed=2)
        module = ClassifierModule(lambda: nn.Linear(6, 3))  # no dropout, whose draws differ after resuming
        run_fit(
            monitor, *callbacks, module=module, train=train, logger=CSVLogger("."), max_epochs=3, **options
        )
        return monitor.calibrator.state_dict()["estimates"]

    checkpoint = ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)
    expected_estimates = fit_and_get_estimates(checkpoint, enable_checkpointing=True)
    expected_title = rendered_grids[-1].title
    assert [estimate["step"] for estimate in expected_estimates][-2:] == [12, 18]
    assert round_sizes.count(ROUGH_ROUND_EVALUATIONS) >= len(expected_estimates)
    assert ROUND_EVALUATIONS not in round_sizes
    assert "(calibrated during training)" in expected_title

    rendered_grids.clear()
    assert fit_and_get_estimates(ckpt_path="checkpoints/epoch=1.ckpt") == expected_estimates
    assert rendered_grids[-1].title == expected_title


def test_stand_alone_calibrator_searches_accurately(round_sizes):
    run_fit(SigmaCalibrator(), max_epochs=1)
    assert round_sizes[0] == ROUND_EVALUATIONS
    assert ROUGH_ROUND_EVALUATIONS not in round_sizes
