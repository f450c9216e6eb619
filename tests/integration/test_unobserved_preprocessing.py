"""Where a detector could not observe its preprocessing, `scan` says why, unless there was none to observe."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_noisegrad import NoiseGradWarning, SetupError, UnusualInputDetector
from tests.helpers.image_files import normalize_image, write_random_images
from tests.helpers.iterable_datasets import OnePassDataset
from tests.helpers.models import build_small_cnn, build_small_mlp
from tests.helpers.synthetic_data import IMAGE_SHAPE, make_blobs, make_ood_inputs


class ClosingDataset(TensorDataset):
    """Raises once its last sample has been read."""

    is_closed = False

    def __getitem__(self, index):
        if self.is_closed:
            raise OSError("The archive is closed")
        self.is_closed = index == len(self) - 1
        return super().__getitem__(index)


def collate_doubled(samples):
    inputs, labels = default_collate(samples)
    return 2 * inputs, labels


def build_one_pass_loader(shape=(6,), **options):
    return DataLoader(OnePassDataset(TensorDataset(*make_blobs(40, shape=shape))), 20, **options)


def get_unusualness(scan):
    return [row["unusualness"] for row in scan.rows]


def test_one_pass_loader_of_model_inputs_is_scanned_and_checked():
    torch.manual_seed(0)
    detector = UnusualInputDetector.fit(build_small_cnn(), build_one_pass_loader(IMAGE_SHAPE))
    inputs = make_ood_inputs(5, IMAGE_SHAPE)
    assert get_unusualness(detector.scan(inputs)) == detector(inputs).tolist()
    with pytest.raises(SetupError, match="12"):
        detector.scan(make_ood_inputs(5, (3, 12, 12)))
    write_random_images("new", 2, 0)
    with pytest.raises(SetupError, match="Normalize as in training"):
        detector.scan("new", lambda image: (normalize_image(image) + 1) / 4)


@pytest.mark.parametrize(
    ("build_loader", "unpack", "expected_cause"),
    [
        (lambda: build_one_pass_loader(collate_fn=collate_doubled), None, "cannot be read again"),
        (build_one_pass_loader, lambda batch: (2 * batch[0], batch[1]), "cannot be read again"),
        (lambda: DataLoader(ClosingDataset(*make_blobs(40)), 20), None, "OSError: The archive is closed"),
    ],
    ids=["collate_fn", "unpack", "error"],
)
def test_scan_raises_with_cause_of_unobserved_preprocessing(build_loader, unpack, expected_cause):
    torch.manual_seed(0)
    detector = UnusualInputDetector.fit(build_small_mlp(), build_loader(), unpack=unpack)
    with pytest.raises(SetupError, match=f"(?s){expected_cause}.*Call `flag`"):
        detector.scan(make_ood_inputs())


def test_scan_warns_once_if_transform_has_no_known_answer():
    def encode_row(row):
        return torch.full((6,), {"day": 0.0, "night": 1.0}[row["time"]] + row["value"])

    torch.manual_seed(0)
    rows = [{"time": "night", "value": index / 20} for index in range(20)]
    model = build_small_mlp()
    detector = UnusualInputDetector.fit(model, [make_blobs(40)], rows, transform=encode_row)
    expected = get_unusualness(detector.scan(rows))  # The run's own transform needs no check.
    detector.save("detector.pt")
    loaded = UnusualInputDetector.load("detector.pt", model)
    with pytest.warns(
        NoiseGradWarning, match=r"row transform cannot be checked.*KeyError.*same `transform=`"
    ):
        loaded.scan(rows, encode_row)
    assert get_unusualness(loaded.scan(rows, encode_row)) == expected
