"""Pooled features exclude padding and never mix the samples of a batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.tasks.task_runner import TaskRunner
from tests.helpers.detectors import build_text_case, compute_scores_unbatched, fit_detector
from tests.helpers.models import FunctionModel, build_packed_node_model


@pytest.mark.parametrize("has_mask", [True, False])
def test_padding_does_not_change_scores(has_mask):
    model, fit_inputs, new_inputs = build_text_case()
    if not has_mask:
        model = FunctionModel(lambda wrapper, ids: wrapper.net(ids, ids > 0), net=model)
        fit_inputs = fit_inputs["input_ids"]
        new_inputs = new_inputs["input_ids"]
    detector = fit_detector(model, fit_inputs)
    padded_inputs = tree_map(lambda x: F.pad(x, (0, 5)), new_inputs)
    torch.testing.assert_close(
        detector.raw_scores(padded_inputs), detector.raw_scores(new_inputs), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("mask_format", ["attention mask", "padding mask", "lengths"])
def test_padding_is_excluded_for_every_mask_format(mask_format):
    def forward(model, ids, mask_argument):
        is_token = {
            "attention mask": mask_argument,
            "padding mask": mask_argument == 0,
            "lengths": torch.arange(ids.shape[1]) < mask_argument.view(-1, 1)[: len(ids)],
        }[mask_format]
        features = model.mix(model.words(ids)).tanh() * is_token[..., None]
        return model.head(features.sum(1) / is_token.sum(1, keepdim=True))

    def make_inputs(padded_length):
        is_token = (torch.arange(32) < lengths[:, None])[:, :padded_length]
        mask_arguments = {"attention mask": is_token.long(), "padding mask": ~is_token, "lengths": lengths}
        return ids[:, :padded_length] * is_token, mask_arguments[mask_format]

    torch.manual_seed(0)
    model = FunctionModel(forward, words=nn.Embedding(50, 8), mix=nn.Linear(8, 8), head=nn.Linear(8, 2))
    ids = torch.randint(3, 50, (200, 32))
    lengths = torch.randint(5, 17, (200,))
    detector = fit_detector(model, make_inputs(32))
    torch.testing.assert_close(
        detector.raw_scores(make_inputs(16)), detector.raw_scores(make_inputs(32)), atol=1e-3, rtol=0
    )
    served_scores = detector.for_serving()(*make_inputs(16))[1]
    torch.testing.assert_close(served_scores.double(), detector(make_inputs(32)), atol=0.011, rtol=0)


def test_packed_nodes_are_not_split_evenly_between_samples():
    model = build_packed_node_model()
    detector = fit_detector(model, (torch.randn(40, 9, 3), (torch.arange(9) < 5).expand(40, 9)))
    new_inputs = torch.randn(4, 9, 3), torch.arange(9) < torch.tensor([3, 4, 6, 7])[:, None]
    expected = compute_scores_unbatched(detector, new_inputs)
    torch.testing.assert_close(detector.raw_scores(new_inputs), expected, atol=1e-3, rtol=0)


def compute_pooled_table(convolution_class, x):
    model = nn.Sequential(convolution_class(2, 4, 1), nn.Flatten(), nn.Linear(4 * x[0, 0].numel(), 3))
    inputs = Inputs.from_value(x)
    with TaskRunner.open(model, inputs) as runner:
        return Scorer(["novelty"]).compute_table(runner, inputs)


@pytest.mark.parametrize(
    ("convolution_class", "size"), [(nn.Conv2d, (5, 7)), (nn.Conv2d, (1, 7)), (nn.Conv3d, (3, 4, 5))]
)
def test_texture_holds_log_variance_and_log_roughness(convolution_class, size):
    torch.manual_seed(0)
    x = torch.rand(6, 2, *size)
    expected = []
    for image in x.double().numpy():
        pixels = image.reshape(2, -1)
        variance = pixels.var(1).sum() + 1e-3 * (pixels.mean(1) ** 2).sum()
        squared_differences = sum((np.diff(image, axis=axis) ** 2).sum() for axis in range(1, image.ndim))
        expected.append([variance, (squared_differences + 1e-4 * (pixels**2).sum()) / pixels.shape[1]])
    actual = compute_pooled_table(convolution_class, x)["_texture"]
    np.testing.assert_allclose(actual, np.log(expected), atol=1e-4)


def test_sequences_have_no_texture():
    assert "_texture" not in compute_pooled_table(nn.Conv1d, torch.rand(6, 2, 9))
