"""`UnusualInputDetector`: its quantile ranks, false positive rate and error messages."""

from pathlib import Path

import pytest
import torch

from lightning_noisegrad import SetupError, UnusualInputDetector, log_fisher_form
from tests.helpers.detectors import compute_flag_rate
from tests.helpers.models import build_small_mlp
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import train_small_mlp


@pytest.fixture(scope="module")
def model():
    return train_small_mlp()


def test_output_is_fraction_of_strictly_lower_reference_scores(model):
    detector = UnusualInputDetector.fit(model, build_loader(batch_size=120), score="fisher")
    reference_inputs, _ = make_blobs(120, 1)
    reference_scores = log_fisher_form(model, reference_inputs)
    x = make_ood_inputs()
    assert torch.equal(detector(x), (reference_scores < log_fisher_form(model, x)[:, None]).double().mean(1))
    assert detector(reference_inputs).aminmax() == (0, 119 / 120)


@pytest.mark.parametrize("score", ["novelty", "fisher", "entropy", "gain", "profile", "dropout_entropy"])
def test_fpr_is_five_percent_on_held_out_data(model, score):
    held_out_inputs, _ = make_blobs(3000, 99)
    rates = [
        compute_flag_rate(
            UnusualInputDetector.fit(model, [make_blobs(300, seed)], score=score), held_out_inputs
        )
        for seed in range(1, 11)
    ]
    assert sum(rates) / 10 == pytest.approx(0.05, abs=0.012)


def test_nan_sample_is_flagged_without_affecting_its_batch():
    detector = UnusualInputDetector.fit(build_small_mlp(), build_loader(), unusual=make_ood_inputs())
    x, _ = make_blobs(9, 5)
    expected = detector(x)
    x[3, 0] = torch.nan
    expected[3] = 1
    assert torch.equal(detector(x), expected)
    assert detector.for_serving()(x)[1][3] == 1


def test_usage_errors_state_the_remedy(model):
    detector = UnusualInputDetector.fit(model, build_loader(), score=lambda _, x: x.sum(1))
    detector.save("custom.pt")
    Path("truncated.pt").write_bytes(Path("custom.pt").read_bytes()[:500])
    calls_by_message = {
        "fit on more inputs": lambda: detector.flag(make_ood_inputs(), false_alarm_rate=0.001),
        "Pass that callable": lambda: UnusualInputDetector.load("custom.pt", model),
        "is damaged": lambda: UnusualInputDetector.load("truncated.pt", model),
        "Use the same": lambda: UnusualInputDetector(model).load_state_dict(detector.state_dict()),
        "`fit` or `load`": lambda: UnusualInputDetector(model)(make_ood_inputs()),
        "in a list": lambda: UnusualInputDetector.fit(model, make_ood_inputs()),
        "is empty": lambda: UnusualInputDetector.fit(model, []),
    }
    for message, invalid_call in calls_by_message.items():
        with pytest.raises(SetupError, match=message):
            invalid_call()
