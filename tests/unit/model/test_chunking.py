"""Chunk sizes and the memory budget."""

import torch

from lightning_noisegrad import log_fisher_form
from lightning_noisegrad.model.chunking import MemoryBudgetTracker
from tests.helpers.assertions import assert_scores_close
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.reference_math import compute_reference_fisher_form

GIB = 2**30


def test_cpu_allocation_failure_reduces_chunk_size():
    def forward(model, x):
        torch.empty(2**50 * (len(x) > 6), dtype=torch.uint8)
        return model(x)

    model, _ = MODEL_ZOO["mlp"]()
    x = torch.randn(20, 4)
    assert_scores_close(log_fisher_form(model, x, forward=forward), compute_reference_fisher_form(model, x))


def test_memory_budget_excludes_evaluation_peak(monkeypatch):
    peaks = [5 * GIB]
    tracker = MemoryBudgetTracker()
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: peaks[-1])
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: GIB)
    assert tracker.measure_budget(gpu) == 4 * GIB
    peaks.append(7 * GIB)
    tracker.record_evaluation_peak(gpu)
    assert tracker.measure_budget(gpu) == 4 * GIB
    peaks.append(8 * GIB)  # training needs more memory, as when layers are unfrozen
    assert tracker.measure_budget(gpu) == 7 * GIB
