"""The entropy averaged over dropout masks or over an ensemble."""

import copy

import pytest
import torch
from torch import nn

from lightning_noisegrad import SetupError
from lightning_noisegrad.detection import mean_entropy
from tests.helpers.detectors import compute_raw_scores
from tests.helpers.models import ClassifierModule, FunctionModel
from tests.helpers.reference_math import compute_reference_entropy
from tests.helpers.synthetic_data import make_ood_inputs
from tests.helpers.training import run_fit


@pytest.mark.parametrize("score", ["dropout_entropy", "gaussian_dropout_entropy"])
def test_dropout_entropy_approximates_mean_over_masks_for_any_batch(score):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 200), nn.Dropout(0.5), nn.Linear(200, 3))
    x = 4 * make_ood_inputs(200)
    expected = torch.stack([compute_reference_entropy(model(x)) for _ in range(200)]).mean()
    scores = compute_raw_scores(model, x, score)
    assert scores.exp().mean() == pytest.approx(float(expected), rel=0.1)
    assert expected < 0.85 * compute_reference_entropy(model.eval()(x)).mean()
    torch.testing.assert_close(compute_raw_scores(model, x[7:8], score), scores[7:8], atol=1e-4, rtol=0)
    with pytest.raises(SetupError, match="with dropout"):
        compute_raw_scores(model[0], x, score)


@pytest.mark.parametrize(
    ("layer", "run_layer"),
    [
        (nn.LSTM(16, 16, 3, dropout=0.5, batch_first=True), lambda layer, x: 30 * layer(x)[0]),
        (nn.MultiheadAttention(16, 2, 0.5, batch_first=True), lambda layer, x: 4 * layer(x, x, x)[0]),
        (
            nn.MultiheadAttention(16, 2, 0.5, batch_first=True),
            lambda layer, x: 4 * layer(x, x, x, need_weights=False)[0],
        ),
        (nn.AlphaDropout(0.3), lambda layer, x: 3 * layer(x)),
    ],
    ids=["LSTM", "attention", "fused attention", "alpha"],
)
def test_dropout_entropy_matches_train_mode_for_each_layer_type(layer, run_layer, monkeypatch):
    monkeypatch.setattr(mean_entropy, "_DROPOUT_DRAWS", 200)
    torch.manual_seed(0)
    for weight in layer.parameters():
        nn.init.uniform_(weight, -0.3, 0.3)
    model = FunctionModel(
        lambda model, x: model.head(run_layer(model.layer, x)[:, -1]), layer=layer, head=nn.Linear(16, 3)
    )
    x = 2 * torch.randn(30, 4, 16)
    expected = torch.stack([compute_reference_entropy(model(x)) for _ in range(200)]).mean()
    scores = compute_raw_scores(model, x, "dropout_entropy")
    eval_mode_entropy = compute_reference_entropy(model.eval()(x)).mean()
    assert abs(scores.exp().mean() - expected) < 0.4 * abs(eval_mode_entropy - expected) + 0.005
    single_score = compute_raw_scores(model, x[7:8], "dropout_entropy")
    torch.testing.assert_close(single_score, scores[7:8], atol=1e-4, rtol=0)


def test_ensemble_entropy_accepts_models_and_checkpoints():
    members = [ClassifierModule(), ClassifierModule()]
    run_fit(module=members[1]).save_checkpoint("member.ckpt")
    module = ClassifierModule()
    x = make_ood_inputs()
    original_state = copy.deepcopy(module.state_dict())
    expected = torch.stack([compute_reference_entropy(member.eval()(x)) for member in members]).mean(0).log()
    for ensemble in (members, [members[0], "member.ckpt"]):
        actual = compute_raw_scores(module, x, "ensemble_entropy", ensemble=ensemble)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(module.state_dict(), original_state, atol=0, rtol=0)
