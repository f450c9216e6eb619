"""A source that can be read only once gives the same results as a list of its items."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_noisegrad import FisherAUCMonitor, SetupError, UnusualInputDetector
from tests.helpers.image_files import normalize_image, write_random_images
from tests.helpers.iterable_datasets import OnePassDataset
from tests.helpers.models import ClassifierModule, build_small_cnn, build_small_mlp
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import build_trainer, compute_expected_auc, get_logged_metric, run_fit

COLUMN_NAMES = list("abcdef")


def make_rows(inputs):
    return [dict(zip(COLUMN_NAMES, row, strict=True)) for row in inputs.tolist()]


def halve_row(row):
    return torch.tensor([row[name] for name in COLUMN_NAMES]) / 2


@pytest.mark.parametrize(
    ("build_stream", "transform", "sanity_step_count"),
    [(OnePassDataset, halve_row, 2), (iter, halve_row, 0), (iter, None, 2), (OnePassDataset, None, 0)],
)
def test_run_scores_and_records_one_pass_stream(build_stream, transform, sanity_step_count):
    ood_inputs = make_ood_inputs()
    rows = make_rows(2 * ood_inputs if transform else ood_inputs)
    monitor = FisherAUCMonitor(build_stream(rows), transform=transform, scores=["fisher"], max_samples=120)
    trainer = run_fit(monitor, max_epochs=1, num_sanity_val_steps=sanity_step_count)
    assert get_logged_metric(trainer) == pytest.approx(compute_expected_auc(trainer.lightning_module.net))

    new_inputs, _ = make_blobs(5, 7)
    new_rows = make_rows(2 * new_inputs if transform else new_inputs)
    scan = monitor.detector.scan([dict(reversed(row.items())) for row in new_rows])
    assert [row["unusualness"] for row in scan.rows] == monitor.detector(new_inputs).tolist()


def test_scan_of_generator_of_paths_equals_scan_of_list(tmp_path):
    write_random_images(tmp_path / "new", 3, 0)
    paths = sorted((tmp_path / "new").iterdir())
    torch.manual_seed(0)
    inputs = 2 * torch.rand(40, *IMAGE_SHAPE) - 1
    detector = UnusualInputDetector.fit(build_small_cnn(), [inputs])
    expected = detector.scan([None, *paths], normalize_image).rows
    assert [row["source"] for row in expected[1:]] == list(map(str, paths))
    for items in (paths, map(str, paths)):
        assert detector.scan((item for item in [None, *items]), normalize_image).rows == expected


def test_exhausted_streams_raise_with_cause():
    with pytest.raises(SetupError, match=r"read only once.*`list\("):
        UnusualInputDetector.fit(build_small_mlp(), build_loader(), iter([]))
    loader = DataLoader(OnePassDataset(build_loader().dataset), 32)
    with pytest.raises(SetupError, match="validation loader cannot be read again"):
        build_trainer(FisherAUCMonitor(make_ood_inputs())).validate(ClassifierModule(), loader)
