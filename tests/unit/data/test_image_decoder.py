"""An image decodes to the same sample in every file format, or else an error states the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset

from lightning_noisegrad import NoiseGradMonitor, SetupError, UnusualInputDetector
from lightning_noisegrad.data.image_decoder import ImageDecoder
from tests.helpers.image_files import read_rgb_image
from tests.helpers.image_formats import GRAY_PIXELS, IMAGE_WRITERS, build_scaling_transform, write_gray_image
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.training import run_fit


class FileListDataset(Dataset):
    """Writes `filenames`, and keeps their paths in a `container` and `read_file` in `reader_attribute`."""

    def __init__(self, filenames, read_file, transform, reader_attribute="read", container=list):
        paths = [write_gray_image(filename, f"val{index}") for index, filename in enumerate(filenames)]
        self.files = container(paths)
        self.transform = transform
        self.reader_attribute = reader_attribute
        setattr(self, reader_attribute, read_file)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        read_file = getattr(self, self.reader_attribute)
        return self.transform(read_file(self.files[index])), index % 3


@pytest.mark.parametrize("has_transform", [False, True])
@pytest.mark.parametrize(
    ("filename", "read_file", "max_value", "reader_attribute"),
    [
        ("plain.png", read_rgb_image, 255, "read"),
        ("plain.png", read_rgb_image, 255, "loader"),
        ("plain.png", lambda path: np.array(Image.open(path)), 255, "read"),
        ("16 bits.png", Image.open, 65535, "read"),
        ("16 bits.png", lambda path: np.array(Image.open(path)), 65535, "read"),
    ],
)
def test_loaded_image_is_independent_of_file_format(
    filename, read_file, max_value, reader_attribute, has_transform
):
    dataset = FileListDataset([filename] * 3, read_file, build_scaling_transform(max_value), reader_attribute)
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    if has_transform:
        decoder = ImageDecoder.from_transform(build_scaling_transform(max_value), dataset[0], dataset=dataset)
    for other_filename in IMAGE_WRITERS:
        actual = decoder(write_gray_image(other_filename))
        torch.testing.assert_close(actual, dataset[0][0], atol=1e-6, rtol=0, msg=other_filename)


@pytest.mark.parametrize("applies_exif", [True, False])
def test_exif_orientation_is_applied_only_if_dataset_applies_it(applies_exif):
    def read_file(path):
        image = Image.open(path)
        if applies_exif:
            image = ImageOps.exif_transpose(image)
        return image.convert("RGB")

    dataset = FileListDataset(
        ["plain.png"] * 7 + ["rotated.png", "rgba.png"], read_file, build_scaling_transform(255)
    )
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    assert torch.equal(decoder(write_gray_image("rotated.png")), dataset[7][0])
    assert torch.equal(dataset[7][0], dataset[0][0]) == applies_exif


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_dataset_with_per_file_preprocessing_is_rejected(container):
    def read_file(path):
        image = read_rgb_image(path)
        return ImageOps.mirror(image) if "rgba" in str(path) else image

    filenames = ["plain.png"] * 5 + ["rgba.png"] * 5
    dataset = FileListDataset(filenames, read_file, build_scaling_transform(255), container=container)
    assert ImageDecoder.from_dataset(dataset, dataset[0]) is None


def test_scan_score_is_independent_of_file_format():
    torch.manual_seed(0)
    detector = UnusualInputDetector.fit(build_small_cnn(), [torch.rand(200, 1, 8, 8).expand(-1, 3, -1, -1)])
    transform = build_scaling_transform(255)
    rows = detector.scan([write_gray_image(filename) for filename in IMAGE_WRITERS], transform).rows
    expected = float(detector(transform(GRAY_PIXELS).expand(1, 3, 8, 8)))
    assert {row["unusualness"] for row in rows} == {expected}


def test_csv_path_error_suggests_pandas():
    Path("ood.csv").write_text("a,b\n1,2\n")
    val = DataLoader([(torch.randn(6), index % 3) for index in range(9)], 3)
    with pytest.raises(SetupError, match=r"pandas\.read_csv"):
        run_fit(NoiseGradMonitor("ood.csv"), module=ClassifierModule(), val=val)
