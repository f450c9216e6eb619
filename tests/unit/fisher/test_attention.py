"""The Fisher pass through `scaled_dot_product_attention`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.shared.timing import measure_peak_megabytes
from lightning_noisegrad import log_fisher_form
from tests.helpers.assertions import assert_scores_close
from tests.helpers.models import FunctionModel
from tests.helpers.reference_math import compute_reference_fisher_form


def build_causal_attention_model():
    def forward(model, x):
        heads = model.project(x).unflatten(2, (2, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return model.head(attended.mean(2).flatten(1))

    torch.manual_seed(0)
    return FunctionModel(forward, project=nn.Linear(3, 8), head=nn.Linear(8, 3))


def test_long_sequence_does_not_materialize_attention_matrix(monkeypatch):
    peak_megabytes = measure_peak_megabytes(
        lambda: log_fisher_form(build_causal_attention_model(), torch.randn(1, 4096, 3))
    )
    assert peak_megabytes < 100  # the attention matrix of both heads takes 128 MB

    monkeypatch.setattr("lightning_noisegrad.model.chunking._CPU_BUDGET", 2**17)
    x = torch.randn(3, 50, 3)
    scores = log_fisher_form(build_causal_attention_model(), x)
    assert_scores_close(scores, compute_reference_fisher_form(build_causal_attention_model(), x))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("has_bias", [True, False])
def test_self_attention_with_padding_mask_matches_reference(mask_dtype, has_bias):
    def forward(model, x):
        mask = (x[..., 0] > 0).index_fill(1, torch.tensor(0), False).to(mask_dtype)
        attended, _ = model.attention(x, x, x, key_padding_mask=mask, need_weights=False)
        return model.head(attended.flatten(1))

    torch.manual_seed(0)
    attention = nn.MultiheadAttention(6, 2, dropout=0.5, bias=has_bias, batch_first=True)
    model = FunctionModel(forward, attention=attention, head=nn.Linear(24, 3)).eval()
    x = torch.randn(5, 4, 6)
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(model, x))


def test_fully_masked_query_matches_reference():
    def forward(model, x):
        x = model.project(x)
        mask = torch.ones(4, 4).tril(-1).bool()  # the first query attends to no key
        return model.head(F.scaled_dot_product_attention(x, x, x, mask).mean(1))

    torch.manual_seed(0)
    model = FunctionModel(forward, project=nn.Linear(3, 6), head=nn.Linear(6, 3))
    x = torch.randn(5, 4, 3)
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(model, x))
