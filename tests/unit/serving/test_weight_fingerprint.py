"""A detector rejects weights other than those that it was fitted to."""

import zlib

import pytest
import torch
from torch import nn

from lightning_noisegrad import SetupError, UnusualInputDetector
from tests.helpers.models import build_small_mlp
from tests.helpers.synthetic_data import build_loader, make_ood_inputs


@pytest.mark.parametrize(
    "modify_weights",
    [
        lambda net: net[0].weight.data[3, 2:3].add_(1e-4),
        lambda net: net[0].weight.data.copy_(net[0].weight[:, [0, 2, 1, 3, 4, 5]]),
        lambda net: net[1].running_mean.add_(0.1),
        lambda net: net[-1].weight.data.neg_(),
        lambda net: net[-1].weight.data.copy_(net[-1].weight.flip(0)),
    ],
    ids=["one element", "swapped columns", "buffer", "negated", "reversed rows"],
)
def test_modified_weights_are_rejected(modify_weights):
    net = build_small_mlp()
    detector = UnusualInputDetector.fit(net, build_loader())
    detector.save("detector.pt")
    detector(make_ood_inputs())
    modify_weights(net)
    for call in (lambda: detector(make_ood_inputs()), lambda: UnusualInputDetector.load("detector.pt", net)):
        with pytest.raises(SetupError, match="not those that this detector was fitted to"):
            call()


def test_partial_checksum_of_large_model_detects_edits(monkeypatch):
    net = nn.Sequential(nn.Linear(6, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 3))
    detector = UnusualInputDetector.fit(net, build_loader(), score="entropy")
    detector(make_ood_inputs())
    byte_counts = []
    original_crc32 = zlib.crc32

    def record_crc32(data):
        byte_counts.append(len(data))
        return original_crc32(data)

    monkeypatch.setattr(zlib, "crc32", record_crc32)
    detector(make_ood_inputs(1))
    assert 0 < sum(byte_counts) < 2**21

    original_weight = net[1].weight.detach().clone()
    for edit_weight, batch_size in (
        (lambda weight: weight.detach()[7, 7].add_(1e-6), 1),
        (lambda weight: weight.data.mul_(1.001), 1),
        (lambda weight: weight.data[7, 7].add_(1e-6), 9),
    ):
        edit_weight(net[1].weight)
        with pytest.raises(SetupError, match="not those"):
            detector(make_ood_inputs(batch_size))
        net[1].weight.data.copy_(original_weight)
        detector(make_ood_inputs(1))


def test_fingerprint_ignores_non_persistent_buffers():
    model = build_small_mlp()
    model.register_buffer("table", torch.ones(3), persistent=False)
    detector = UnusualInputDetector.fit(model, build_loader())
    detector.save("detector.pt")
    expected = detector(make_ood_inputs())
    model.table = torch.zeros(5)
    assert torch.equal(UnusualInputDetector.load("detector.pt", model)(make_ood_inputs()), expected)
