"""The registered OOD scores against their definitions."""

import pytest
import torch
from torch import nn

from lightning_noisegrad import FisherAUCMonitor, detection_auc
from tests.helpers.detectors import compute_raw_scores
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import ClassifierModule
from tests.helpers.reference_math import compute_reference_entropy
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import build_trainer, get_logged_metric, run_fit


def test_logit_scores_match_definitions():
    model, x = MODEL_ZOO["mlp"]()
    logits = model.eval()(x).detach().double()
    expected_scores = {
        "entropy": compute_reference_entropy(logits).log(),
        "error_probability": (1 - logits.softmax(1).amax(1)).log(),
        "energy": -logits.logsumexp(1),
    }
    for score, expected in expected_scores.items():
        torch.testing.assert_close(compute_raw_scores(model, x, score), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("score", ["entropy", "error_probability", "profile"])
def test_large_margins_give_distinct_scores(score):
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    scores = compute_raw_scores(model, torch.linspace(20, 1000, 30)[:, None], score)
    assert scores.isfinite().all()
    assert len(scores.unique()) == 30


def test_gain_is_squared_vjp_norm_of_unit_entropy_gradient():
    model, x = MODEL_ZOO["mlp"]()
    expected = []
    for sample in x:
        logits = model.eval()(sample)
        entropy = -(logits.softmax(0) * logits.log_softmax(0)).sum()
        (direction,) = torch.autograd.grad(entropy, logits, retain_graph=True)
        gradients = torch.autograd.grad(logits, model.parameters(), direction / direction.norm())
        expected.append(sum(gradient.square().sum() for gradient in gradients).log())
    actual = compute_raw_scores(model, x, "gain").float()
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=0)


def test_default_scores_share_one_forward_pass():
    def record_scoring_batch_sizes(**options):
        batch_sizes = []

        def forward(module, x):
            batch_sizes.append(len(x))
            return module(x)

        monitor = FisherAUCMonitor(make_ood_inputs(), forward=forward, **options)
        build_trainer(monitor).validate(ClassifierModule(), build_loader(), verbose=False)
        return [size for size in batch_sizes if size > 32]  # larger than a validation batch

    assert record_scoring_batch_sizes() == record_scoring_batch_sizes(scores=["fisher"]) == [120 + 40]


def test_custom_score_is_logged_under_its_function_name():
    def compute_norm(module, x):
        return x.norm(dim=1)

    trainer = run_fit(FisherAUCMonitor(make_ood_inputs(), scores=["energy", compute_norm]))
    expected = detection_auc(make_blobs(120, 1)[0].norm(dim=1), make_ood_inputs().norm(dim=1))
    assert get_logged_metric(trainer, "compute_norm/auc") == pytest.approx(expected)
    assert "energy/interval_low" in trainer.callback_metrics
