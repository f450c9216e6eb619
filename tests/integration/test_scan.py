"""`UnusualInputDetector.scan` on tensors, tables, datasets and image files."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from benchmarks.shared.timing import measure_peak_megabytes
from lightning_noisegrad import SetupError, UnusualInputDetector
from tests.helpers.image_files import ImageDirectoryDataset, normalize_image, write_random_images
from tests.helpers.models import build_small_cnn, build_small_mlp
from tests.helpers.paths import STORED_DIRECTORY
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    return UnusualInputDetector.fit(build_small_mlp(), build_loader())


def get_column(scan, name):
    return [row[name] for row in scan.rows]


def test_scan_gives_same_rows_for_all_source_types():
    detector = UnusualInputDetector.fit(build_small_mlp(), build_loader())
    x = make_ood_inputs(70)
    labelled_dataset = TensorDataset(x, torch.zeros(70))
    sources = (
        x,
        x.double().numpy(),
        labelled_dataset,
        DataLoader(labelled_dataset, 9),
        pd.DataFrame(x.numpy()),
        [{"label": 0, "features": row} for row in x],
        DataLoader(x, 9, collate_fn=torch.stack),
    )
    for source in sources:
        rows = detector.scan(source).rows
        assert [row["unusualness"] for row in rows] == detector(x).tolist()
        assert [row["source"] for row in rows] == list(range(70))
        assert [row["is_flagged"] for row in rows] == detector.flag(x).tolist()


def test_scan_skips_unreadable_file_and_uses_constant_memory():
    def measure_scan_memory(image_count):
        return measure_peak_megabytes(lambda: detector.scan(dataset[0][0].expand(image_count, -1, -1, -1)))

    write_random_images("photos/a", 40, 0)
    dataset = ImageDirectoryDataset("photos")
    detector = UnusualInputDetector.fit(build_small_cnn(), DataLoader(dataset, 20))
    Path("photos/a/2 corrupt.png").write_bytes(b"not an image")
    scan = detector.scan("photos", dataset.transform)
    assert [row["source"] for row in scan.rows if row["error"]] == ["photos/a/2 corrupt.png"]
    assert "of 40 inputs are flagged" in str(scan)
    assert "1 could not be read" in str(scan)
    assert detector.scan("photos").rows == scan.rows
    with pytest.raises(SetupError, match="the value of black"):
        detector.scan("photos", lambda image: (dataset.transform(image) + 1) / 2)
    small_scan_megabytes = measure_scan_memory(2800)  # A chunk has 1365 of these images.
    assert measure_scan_memory(8400) < 1.2 * small_scan_megabytes


def test_scan_p_value_is_calibrated_with_small_reference():
    torch.manual_seed(0)
    model = build_small_mlp()
    clean_p_values = []
    contaminated_p_values = []
    for seed in range(25):
        ood_inputs = make_blobs(60, 50 + seed)[0] + 2
        detector = UnusualInputDetector.fit(model, [make_blobs(100, seed)[0]], unusual=ood_inputs)
        in_dist_inputs = make_blobs(400, 100 + seed)[0]
        clean_p_values += [detector.scan(batch).p_value for batch in in_dist_inputs.split(200)]
        contaminated_batch = torch.cat([in_dist_inputs[:80], in_dist_inputs[80:100] + 2])
        contaminated_p_values.append(detector.scan(contaminated_batch).p_value)
    assert np.mean(np.array(clean_p_values) < 0.01) <= 0.02
    assert np.mean(np.array(contaminated_p_values) < 0.01) >= 0.9


def test_scan_takes_streams_and_lists_of_batches(detector):
    x, labels = make_blobs(20, 7)
    batches = list(zip(x.split(8), labels.split(8), strict=True))
    for source in (
        batches,
        list(x.split(8)),
        Stream(batches),
        Stream(x),
        DataLoader(Stream(batches), None),
        DataLoader(Stream(x), 8),
    ):
        scan = detector.scan(source)
        assert get_column(scan, "unusualness") == detector(x).tolist()
        assert get_column(scan, "source") == list(range(20))


def test_scan_applies_transform_to_arrays(detector):
    def transform(row):
        return torch.as_tensor(row) / 2

    x, labels = make_blobs(20, 7)
    dataset = TensorDataset(2 * x, labels)
    dict_samples = [{"label": 0, "features": row} for row in 2 * x]
    for source in (
        2 * x,
        2 * x.numpy(),
        dataset,
        DataLoader(dataset, 8),
        dict_samples,
        list((2 * x).split(8)),
        DataLoader(dataset, 8, collate_fn=lambda samples: default_collate(samples[::-1])),
    ):
        assert get_column(detector.scan(source, transform), "unusualness") == detector(x).tolist()


def test_scan_transforms_raw_pixels_and_refuses_preprocessed_images():
    write_random_images("val/a", 20, 0)
    write_random_images("new/a", 6, 1)
    detector = UnusualInputDetector.fit(build_small_cnn(), DataLoader(ImageDirectoryDataset("val"), 20))
    raw_dataset = ImageDirectoryDataset("new", None)
    pixels = np.stack([image for image, _ in raw_dataset])
    tensor = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    inputs = tensor / 64 - 1
    with torch.no_grad():
        expected = detector.model.eval()(inputs).softmax(1).amax(1).tolist()
    for source in (
        pixels,
        tensor,
        tensor / 255,
        raw_dataset,
        [{"image": image, "label": 0} for image in pixels],
    ):
        assert get_column(detector.scan(source, normalize_image), "confidence") == pytest.approx(expected)
    for source in (inputs, ImageDirectoryDataset("new")):
        with pytest.raises(SetupError, match="leave out `transform=`"):
            detector.scan(source, normalize_image)


def test_rows_keep_their_source_under_sorting_and_dropping_collate(detector):
    def collate(samples):
        return default_collate(sorted((s for s in samples if s[1] != 2), key=lambda sample: sample[0][0]))

    x, labels = make_blobs(20, 7)
    scan = detector.scan(DataLoader(TensorDataset(x, labels), 8, collate_fn=collate))
    expected = [
        None if label == 2 else score for score, label in zip(detector(x).tolist(), labels, strict=True)
    ]
    assert get_column(scan, "source") == list(range(20))
    assert get_column(scan, "unusualness") == expected
    assert all(row["is_flagged"] and "drops" in row["error"] for row in scan.rows[2::3])


def test_unreadable_and_missing_files_are_flagged_rows_of_saved_scan():
    write_random_images("val/a", 20, 0)
    detector = UnusualInputDetector.fit(build_small_cnn(), DataLoader(ImageDirectoryDataset("val"), 20))
    write_random_images("new/a", 2, 1)
    Path("new/a/0.png").write_bytes(b"not an image")
    assert [bool(error) for error in get_column(detector.scan(ImageDirectoryDataset("new")), "error")] == [
        True,
        False,
    ]
    paths = ["new/a/0 missing.png", "new/a/0.png", "new/a/1.png"]
    scan = detector.scan(paths)
    scan.save("scan.csv")
    with open("scan.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["source"] for row in rows] == paths
    assert [bool(row["error"]) for row in rows] == [True, True, False]
    assert [row["is_flagged"] for row in rows[:2]] == ["True", "True"]
    assert float(rows[2]["unusualness"]) == pytest.approx(scan.rows[2]["unusualness"])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_earlier_format_scans_with_its_stored_scores(version):
    model = build_small_mlp()
    stored = torch.load(STORED_DIRECTORY / f"detector-format-{version}-context.pt")
    model.load_state_dict(stored["weights"])
    detector = UnusualInputDetector.load(STORED_DIRECTORY / f"detector-format-{version}.pt", model)
    scan = detector.scan(stored["inputs"])
    assert get_column(scan, "unusualness") == pytest.approx(stored["normalised"].tolist(), abs=0.01)


def test_scan_keeps_the_order_of_a_list_of_files():
    write_random_images("photos/a", 30, 0)
    dataset = ImageDirectoryDataset("photos")
    detector = UnusualInputDetector.fit(build_small_cnn(), DataLoader(dataset, 15))
    paths = [str(path) for path in reversed(dataset.files)]
    assert [row["source"] for row in detector.scan(paths).rows] == paths
