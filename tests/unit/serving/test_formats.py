"""Detector files: round trips, contents, and the formats of earlier releases."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_noisegrad import UnusualInputDetector, log_fisher_form
from tests.helpers.gradient_barriers import GRADIENT_BARRIERS, build_frozen_backbone_model
from tests.helpers.models import build_small_mlp
from tests.helpers.paths import STORED_DIRECTORY
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import train_small_mlp


@pytest.fixture(scope="module")
def model():
    return train_small_mlp()


@pytest.mark.parametrize("score", ["novelty", "fisher", "profile"])
def test_save_load_and_cast_preserve_scores(model, score):
    detector = UnusualInputDetector.fit(model, build_loader(), score=score)
    detector.save("detector.pt")
    from_state_dict = UnusualInputDetector(model, score=score)
    from_state_dict.load_state_dict(detector.state_dict())
    for restored in (UnusualInputDetector.load("detector.pt", model), from_state_dict.half()):
        assert torch.equal(restored(make_ood_inputs()), detector(make_ood_inputs()))


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_stored_format_reproduces_its_scores(version):
    model = build_small_mlp()
    stored = torch.load(STORED_DIRECTORY / f"detector-format-{version}-context.pt")
    model.load_state_dict(stored["weights"])
    detector = UnusualInputDetector.load(STORED_DIRECTORY / f"detector-format-{version}.pt", model)
    torch.testing.assert_close(
        detector.raw_scores(stored["inputs"]), stored["raw_scores"], atol=0.01, rtol=0.01
    )
    torch.testing.assert_close(detector(stored["inputs"]), stored["normalised"], atol=0.01, rtol=0)
    scanned = torch.tensor([row["unusualness"] for row in detector.scan(stored["inputs"]).rows])
    torch.testing.assert_close(scanned, stored["normalised"].float(), atol=0.01, rtol=0)
    if "is_accepted" in stored:
        assert torch.equal(detector.accept(stored["inputs"], 0.2), stored["is_accepted"])


@pytest.mark.parametrize("barrier", ["no_grad", "reentrant checkpoint"])
def test_format_1_excludes_backbone_behind_gradient_barrier(barrier):
    stored = torch.load(STORED_DIRECTORY / "probe-format-1.pt")[barrier]
    model, _ = build_frozen_backbone_model(GRADIENT_BARRIERS[barrier])
    model.load_state_dict(stored["weights"])
    torch.save(stored["detector"], "format-1.pt")
    UnusualInputDetector.load("format-1.pt", model).save("resaved.pt")
    with warnings.catch_warnings(action="ignore"):  # format 1's definition needs the per-sample fallback
        for path in ("format-1.pt", "resaved.pt"):
            scores = UnusualInputDetector.load(path, model).raw_scores(stored["inputs"])
            torch.testing.assert_close(scores, stored["raw_scores"], atol=1e-3, rtol=0)
    assert (log_fisher_form(model, stored["inputs"]) - scores).abs().min() > 0.05


def test_file_stores_only_hashes_and_scores_per_sample():
    x = 10 * torch.rand(301, 6)
    UnusualInputDetector.fit(nn.Linear(6, 2), [x], unusual=x[:77] + 5).save("detector.pt")
    sample_counts = {77, 301, 77 + 301}
    per_sample_tensors = [
        leaf
        for leaf in tree_leaves(torch.load("detector.pt"))
        if isinstance(leaf, torch.Tensor) and sample_counts & set(leaf.shape)
    ]
    assert [tensor[0].numel() for tensor in per_sample_tensors] == [1, 1, 1, 1]
