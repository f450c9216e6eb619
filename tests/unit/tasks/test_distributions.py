"""The Fisher form of tasks with several softmax decisions per sample: labels, pixels or tokens."""

import copy
import math

import mpmath
import pytest
import torch
from torch import nn

from lightning_noisegrad import log_fisher_form
from tests.helpers.reference_math import compute_reference_task_fisher_form, split_decisions
from tests.helpers.task_problems import CLASSIFICATION_PROBLEM_NAMES, PROBLEMS, get_trained_network


@pytest.mark.parametrize("name", CLASSIFICATION_PROBLEM_NAMES)
def test_batched_fisher_form_matches_reference(name):
    problem = PROBLEMS[name]
    model = copy.deepcopy(get_trained_network(name))
    x, _ = problem.make_data(5, 3)
    float32_scores = log_fisher_form(model, x, task=problem.task)
    expected = compute_reference_task_fisher_form(model, x, problem.task)  # converts `model` to float64
    torch.testing.assert_close(float32_scores, expected, atol=1e-3, rtol=0)
    task = "multilabel" if problem.task == "multilabel" else None  # the others are inferred from the shape
    torch.testing.assert_close(log_fisher_form(model, x, task=task), expected, atol=1e-9, rtol=0)


class BiasOnlyModel(nn.Module):
    """Adds a bias to each input element, so that the Jacobian of the logits is the identity."""

    def __init__(self, shape):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(shape, dtype=torch.float64))

    def forward(self, x):
        return x + self.bias


def compute_high_precision_fisher_form(sample, task):
    """Return the log Fisher form of `BiasOnlyModel` for one sample, computed with 2000 digits."""
    logits, decision_weight = split_decisions(sample, task, torch.ones(4))
    with mpmath.workdps(2000):
        total = 0
        for decision_logits in logits.tolist():
            exponentials = [mpmath.exp(z) for z in decision_logits]
            normalizer = mpmath.fsum(exponentials)
            log_normalizer = mpmath.log(normalizer)
            p = [exponential / normalizer for exponential in exponentials]
            log_p = [z - log_normalizer for z in decision_logits]
            entropy = -mpmath.fdot(p, log_p)
            jvp = [decision_weight * p_y * (log_p_y + entropy) for p_y, log_p_y in zip(p, log_p, strict=True)]
            if len(jvp) == 2:
                jvp[0] = 0  # the first logit of a binary decision is the constant 0
            mean = mpmath.fdot(p, jvp)
            total += decision_weight * mpmath.fdot(p, [(value - mean) ** 2 for value in jvp])
        return float(mpmath.log(total))


@pytest.mark.parametrize(
    ("task", "shape", "class_factors"),
    [
        ("multilabel", (4,), 1),
        ("segmentation", (3, 2, 2), torch.arange(3).view(-1, 1, 1)),
        ("segmentation", (1, 2, 2), 1),
        ("tokens", (4, 3), torch.arange(3)),
    ],
    ids=["multilabel", "segmentation", "binary segmentation", "tokens"],
)
def test_large_margins_match_high_precision_reference(task, shape, class_factors):
    element_factors = 1 + 0.01 * torch.arange(math.prod(shape), dtype=torch.float64).view(shape)
    margins = torch.tensor([20, 100, 400, 999, 1000]).view(-1, *[1] * len(shape))
    x = margins * class_factors * element_factors
    expected = [compute_high_precision_fisher_form(sample, task) for sample in x]
    scores = log_fisher_form(BiasOnlyModel(shape), x, task=task)
    assert scores.tolist() == pytest.approx(expected, abs=1e-6)
    assert (scores.diff() < -1).all()
