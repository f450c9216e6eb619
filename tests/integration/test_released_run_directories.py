"""Run directories that release 0.2.0 wrote give the values that it computed from them.

Both runs fitted a `ClassifierModule` under a `NoiseGradMonitor(make_ood_inputs())`. "last" keeps its last
weights. "best" trained on wrong labels from epoch 2 on, and keeps those of epoch 1. Each has its verdict, its
two detectors and its best checkpoint.
"""

from pathlib import Path

import pytest
import torch

from lightning_noisegrad import UnusualInputDetector, compare
from tests.helpers.models import ClassifierModule
from tests.helpers.paths import STORED_DIRECTORY
from tests.helpers.run_checks import assert_identical
from tests.helpers.synthetic_data import make_blobs

RUNS_DIRECTORY = STORED_DIRECTORY / "runs-0.2.0"
RELEASED_SCORES = {
    "last": [2.693061, 1.220300, 0.818837, 3.230912, 1.664570],
    "best": [2.292243, 0.930167, 0.737607, 2.309665, 1.777437],
}


@pytest.mark.parametrize("run_name", RELEASED_SCORES)
def test_from_run_gives_the_scores_of_the_release(run_name):
    detector = UnusualInputDetector.from_run(RUNS_DIRECTORY / run_name, ClassifierModule())
    (checkpoint_path,) = (RUNS_DIRECTORY / run_name).glob("checkpoints/*.ckpt")
    assert_identical(detector.model.state_dict(), torch.load(checkpoint_path)["state_dict"])
    scores = detector.raw_scores(2 * make_blobs(5, seed=7)[0])
    assert scores.tolist() == pytest.approx(RELEASED_SCORES[run_name], abs=1e-4)


def test_compare_gives_the_rows_of_the_release():
    comparison = compare(RUNS_DIRECTORY)
    columns = "run", "epoch", "accuracy", "detector_auc", "caught", "wrong_labels"
    released_rows = [("last", 2, 0.966667, 0.854167, 0.3, False), ("best", 1, 0.95, 0.844167, 0.35, True)]
    rows = [row | {"run": Path(row["run"]).name} for row in comparison.rows]
    assert rows == [pytest.approx(dict(zip(columns, row, strict=True)), abs=1e-6) for row in released_rows]
    (note,) = comparison.notes
    assert note.endswith("is within the noise.")
