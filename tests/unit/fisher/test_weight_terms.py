"""Memory use and precision of the per-weight terms of the Fisher form."""

import pytest
import torch
from torch import nn

from benchmarks.shared.timing import measure_peak_megabytes
from lightning_noisegrad import log_fisher_form
from lightning_noisegrad.fisher.weight_terms import compute_squared_norms
from tests.helpers.assertions import assert_scores_close
from tests.helpers.models import FunctionModel
from tests.helpers.reference_math import compute_reference_fisher_form


def test_reused_embedding_does_not_materialize_dense_gradient():
    def forward(model, ids):
        return model.head((model.words(ids) * model.words(ids.roll(1, 1)).tanh()).mean(1))

    torch.manual_seed(0)
    model = FunctionModel(forward, words=nn.Embedding(50_000, 32), head=nn.Linear(32, 3))
    ids = torch.randint(9, (20, 6))
    assert measure_peak_megabytes(lambda: log_fisher_form(model, ids)) < 5
    assert_scores_close(log_fisher_form(model, ids)[:3], compute_reference_fisher_form(model, ids[:3]))


def test_squared_norm_of_large_gradient_matches_float64():
    gradient = torch.rand(1, 2048, 4096, generator=torch.Generator().manual_seed(0))
    expected = float(gradient.double().square().sum())
    assert float(compute_squared_norms(gradient)) == pytest.approx(expected, rel=1e-5)
