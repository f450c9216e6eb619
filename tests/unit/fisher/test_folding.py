"""The Fisher pass through a batch norm that is folded into the preceding convolution."""

import pytest
import torch
from torch import nn

from lightning_noisegrad import log_fisher_form
from lightning_noisegrad.fisher import folding
from tests.helpers.assertions import assert_scores_close
from tests.helpers.models import FunctionModel
from tests.helpers.reference_math import compute_reference_fisher_form


def apply_separable_block(model, x):
    return model.norm(model.pointwise(model.norm(model.depthwise(x)).relu_()))


def reuse_convolution_output(model, x):
    output = model.depthwise(x)
    return model.norm(output) * output


def modify_convolution_output(model, x):
    return model.norm(model.depthwise(x).relu_())


def build_model(apply_block):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return FunctionModel(
        lambda model, x: model.head(apply_block(model, model.stem(x)).mean((2, 3))),
        stem=nn.Conv2d(2, 4, 1),
        depthwise=nn.Conv2d(4, 4, 3, padding=1, groups=4),
        pointwise=nn.Conv2d(4, 4, 1, bias=False),
        norm=norm,
        head=nn.Linear(4, 3),
    ).eval()


@pytest.fixture
def fold_calls(monkeypatch):
    """Enable folding for small outputs, and return a list with one item for each folded batch norm."""
    calls = []
    fold_batch_norm = folding.FoldableConvolution.fold_batch_norm

    def record_call(*args):
        calls.append(args)
        return fold_batch_norm(*args)

    monkeypatch.setattr(folding, "_MIN_OUTPUT_ELEMENTS", 0)
    monkeypatch.setattr(folding.FoldableConvolution, "fold_batch_norm", record_call)
    return calls


@pytest.mark.parametrize(
    ("apply_block", "fold_count"),
    [(apply_separable_block, 2), (reuse_convolution_output, 1), (modify_convolution_output, 0)],
)
def test_folded_batch_norm_matches_reference(apply_block, fold_count, fold_calls):
    model = build_model(apply_block)
    x = torch.randn(5, 2, 7, 7)
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(model, x))
    assert len(fold_calls) == fold_count


@pytest.mark.parametrize("layer", ["norm", "norm.bias", "depthwise", "stem", "head"])
def test_folding_respects_layers_option(layer, fold_calls):
    model = build_model(apply_separable_block)
    x = torch.randn(4, 2, 7, 7)  # the batch size equals the kernels' channel count
    scores = log_fisher_form(model, x, layers=[layer])
    assert len(fold_calls) == 2
    unfolded_scores = [log_fisher_form(model, row, layers=[layer]) for row in x.split(1)]
    assert_scores_close(scores, torch.cat(unfolded_scores))
