"""The `profile` score, which is fitted to per-layer gradient norms."""

from statistics import median

import pytest
import torch
from torch import nn

from lightning_noisegrad import FisherAUCMonitor
from tests.helpers.assertions import ALLOW_UNBATCHED_FISHER
from tests.helpers.detectors import compute_scores_unbatched, fit_detector
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import build_trainer


def validate_random_network(seed):
    torch.manual_seed(seed)
    layers = [layer for _ in range(30) for layer in (nn.Linear(6, 6), nn.LayerNorm(6))]
    model = nn.Sequential(*layers, nn.Linear(6, 3))
    ood_sets = {"same": make_blobs(300, 7)[0], "scaled": make_ood_inputs(300) / 20}
    monitor = FisherAUCMonitor(ood_sets, max_samples=300, scores=["profile"])
    (metrics,) = build_trainer(monitor).validate(
        ClassifierModule(lambda: model), build_loader(300), verbose=False
    )
    return metrics


def test_profile_detects_shift_and_gives_chance_auc_in_distribution():
    # The AUC of an untrained network varies with its initialization, from 0.89 to 1.0.
    runs = [validate_random_network(seed) for seed in range(5)]
    assert [metrics["profile/auc_same"] for metrics in runs] == pytest.approx([0.5] * 5, abs=0.07)
    assert median(metrics["profile/auc_scaled"] for metrics in runs) > 0.95


@pytest.mark.parametrize(
    "name",
    ["parametrised", "vit_with_class_token", "packed_lstm", "no_second_derivative", "mixture_of_experts"],
)
@ALLOW_UNBATCHED_FISHER
def test_profile_is_independent_of_batch(name):
    model, inputs = MODEL_ZOO[name]()
    detector = fit_detector(model, inputs, score="profile")
    unbatched_scores = compute_scores_unbatched(detector, inputs)
    torch.testing.assert_close(unbatched_scores, detector.raw_scores(inputs), atol=0.01, rtol=0.02)
