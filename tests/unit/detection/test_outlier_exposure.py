"""The detector with OOD examples: its TPR, its FPR, and the AUCs that a run reports for it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import NoiseGradMonitor, UnusualInputDetector
from lightning_noisegrad.data.columns import select_rows
from lightning_noisegrad.detection import outlier_exposure
from lightning_noisegrad.detection.outlier_exposure import OutlierExposureHead, _select_head_offset
from tests.helpers.detectors import compute_flag_rate
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_blobs
from tests.helpers.training import run_fit

INPUT_SHAPE = (40,)


def build_wide_mlp():
    return nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3))


def make_inputs(count, seed, shifted_column=None):
    """Return in-distribution inputs, or inputs with a shift in one column that `novelty` mostly misses."""
    x, _ = make_blobs(count, seed, INPUT_SHAPE)
    if shifted_column is None:
        return x
    return 0.95 * x + 2.5 * F.one_hot(torch.tensor(shifted_column), 40)


def run_monitor(ood_data, val=None):
    """Train with a `NoiseGradMonitor(ood_data)`, and return the monitor."""
    monitor = NoiseGradMonitor(ood_data, heatmaps=False, calibration=False, max_samples=300)
    if val is None:
        val = build_loader(300, 1, INPUT_SHAPE)
    run_fit(
        monitor, module=ClassifierModule(build_wide_mlp), train=build_loader(192, 2, INPUT_SHAPE), val=val
    )
    return monitor


def test_ood_examples_raise_tpr_and_logged_auc_matches_held_out_auc():
    monitor = run_monitor(make_inputs(200, 3, 0))
    in_dist_inputs = make_inputs(2000, 4)
    ood_inputs = make_inputs(2000, 5, 0)
    scaled_inputs = 3 * in_dist_inputs
    detector = monitor.detector
    row = monitor.report.rows[-1]
    novelty_detector = UnusualInputDetector.fit(
        detector.model, [make_inputs(300, 1)], make_inputs(200, 3, 0), score="novelty"
    )
    assert compute_flag_rate(detector, ood_inputs) > compute_flag_rate(novelty_detector, ood_inputs) + 0.4
    assert compute_flag_rate(detector, in_dist_inputs) == pytest.approx(0.05, abs=0.025)
    assert (
        compute_flag_rate(detector, scaled_inputs) > compute_flag_rate(novelty_detector, scaled_inputs) - 0.05
    )
    for key, scorer in (("detector/auc", detector), ("novelty/auc", novelty_detector)):
        scores = torch.cat([scorer.raw_scores(in_dist_inputs), scorer.raw_scores(ood_inputs)])
        assert row[key] == pytest.approx(roc_auc_score([0] * 2000 + [1] * 2000, scores), abs=0.04)
    assert row["detector/auc_unusual"] == row["detector/auc"]
    served_scores = detector.for_serving()(ood_inputs)[1]
    torch.testing.assert_close(served_scores.double(), detector(ood_inputs), atol=0.011, rtol=0)


@pytest.mark.parametrize("source", ["held out", "validation", "near validation", "repeated"])
def test_in_distribution_examples_give_chance_auc(source):
    torch.manual_seed(0)
    examples = {
        "held out": make_inputs(200, 7),
        "validation": make_inputs(300, 1)[:200],
        "near validation": make_inputs(300, 1)[:200] + 0.01 * torch.randn(200, 40),
        "repeated": make_inputs(60, 7).repeat(5, 1) + 0.01 * torch.randn(300, 40),
    }[source]
    monitor = run_monitor(examples)
    assert monitor.report.rows[-1]["detector/auc"] == pytest.approx(0.5, abs=0.08)
    assert compute_flag_rate(monitor.detector, make_inputs(2000, 4)) == pytest.approx(0.05, abs=0.025)


def test_default_corruptions_do_not_train_a_head():
    monitor = run_monitor(None)
    row = monitor.report.rows[-1]
    assert monitor.detector.score == "novelty"
    assert row["detector/auc"] == row["novelty/auc"]


def test_fpr_holds_with_near_duplicates_in_validation_data():
    x, y = (tensor.repeat_interleave(6, 0) for tensor in make_blobs(150, 1, INPUT_SHAPE))
    near_duplicates = x + 0.02 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    monitor = run_monitor(make_inputs(200, 3, 0), DataLoader(TensorDataset(near_duplicates, y), 64))
    assert compute_flag_rate(monitor.detector, make_inputs(2000, 4)) == pytest.approx(0.05, abs=0.035)


def test_scan_names_most_similar_ood_set():
    torch.manual_seed(0)
    ood_sets = {"first": make_inputs(150, 3, 0), "second": make_inputs(150, 4, 1), "noisy": "jitter"}
    detector = UnusualInputDetector.fit(build_wide_mlp(), build_loader(400, 1, INPUT_SHAPE), unusual=ood_sets)
    for column, name in enumerate(("first", "second")):
        rows = detector.scan(make_inputs(200, 9, column)).rows
        set_names = [row["resembles"] for row in rows if row["is_flagged"]]
        assert set_names.count(name) > max(100, 0.9 * len(set_names))


def compute_reference_offset(ood_z_score):
    """Return the best offset if the head's z-score and `novelty` are independent standard normal variables.

    Every OOD input has the z-score `ood_z_score` and a `novelty` of 0.
    """

    def compute_objective(offset):
        threshold = brentq(lambda value: norm.cdf(value + offset) * norm.cdf(value) - 0.95, 0, 5)
        soft_tpr = expit(4 * (max(ood_z_score - offset, 0) - threshold))
        return soft_tpr + 0.25 * norm.sf(threshold)

    return max(np.arange(-1.5, 4.1, 0.25), key=compute_objective)


@pytest.mark.parametrize(("ood_z_score", "expected_offset"), [(2, -1.5), (3, -0.75), (4, 0.75)])
def test_head_offset_maximizes_objective_for_normal_scores(ood_z_score, expected_offset):
    normal_quantiles = torch.tensor(norm.ppf((np.arange(400) + 0.5) / 400), dtype=torch.float32)
    in_dist_z_scores, in_dist_novelty = torch.cartesian_prod(normal_quantiles, normal_quantiles).T
    ood_z_scores = torch.full((100,), float(ood_z_score))
    offset = _select_head_offset(in_dist_z_scores, ood_z_scores, in_dist_novelty, torch.zeros(100))
    assert offset == compute_reference_offset(ood_z_score) == expected_offset


@pytest.mark.parametrize("shift", [0, 10], ids=["disabled head", "separable examples"])
def test_head_offset_leaves_false_positives_to_novelty(shift):
    """With an offset of 0, the two detectors disagree on more than 50 of the 2000 inputs."""
    torch.manual_seed(0)
    model = build_wide_mlp()
    batches = [make_inputs(400, 1)]
    examples = make_inputs(200, 7) + shift * torch.eye(40)[0]
    detector = UnusualInputDetector.fit(model, batches, examples)
    novelty_detector = UnusualInputDetector.fit(model, batches, examples, score="novelty")
    in_dist_inputs = make_inputs(2000, 4)
    assert detector.score == "detector"
    novelty_flags = novelty_detector.flag(in_dist_inputs)
    assert novelty_flags.double().mean() == pytest.approx(0.05, abs=0.025)
    assert (detector.flag(in_dist_inputs) != novelty_flags).sum() <= 5


def make_feature_table(row_count, shift, generator):
    """Return a table with the columns of `NoveltyScore`, sorted by class, in which groups are pairs."""
    hashes = torch.randint(-(2**62), 2**62, (row_count,), generator=generator)
    classes = torch.arange(row_count) * 4 // row_count
    novelty = torch.randn(row_count, generator=generator)
    return {
        "_mean:layer": torch.randn(row_count, 8, generator=generator) + 3 * F.one_hot(classes, 8) + shift,
        "_size:layer": torch.randn(row_count, 1, generator=generator),
        "_novelty_features": novelty[:, None],
        "novelty": novelty,
        "_content": hashes,
        "_group": hashes[::2].repeat_interleave(2),
    }


@pytest.mark.parametrize("permuted_index", [0, 1], ids=["in-distribution", "OOD"])
def test_row_order_changes_no_score_above_the_row_limits(monkeypatch, permuted_index):
    monkeypatch.setattr(outlier_exposure, "_MAX_IN_DIST_ROWS", 100)
    monkeypatch.setattr(outlier_exposure, "_MAX_OOD_ROWS", 50)
    generator = torch.Generator().manual_seed(0)
    tables = [make_feature_table(400, 0, generator), make_feature_table(200, 1, generator)]
    head, columns = OutlierExposureHead.fit(tables[0], {"set": tables[1]})

    order = torch.randperm(len(tables[permuted_index]["_content"]), generator=generator)
    tables[permuted_index] = select_rows(tables[permuted_index], order)
    columns[permuted_index] = select_rows(columns[permuted_index], order)
    permuted_head, permuted_columns = OutlierExposureHead.fit(tables[0], {"set": tables[1]})

    unseen_table = make_feature_table(100, 0.5, generator)
    torch.testing.assert_close(permuted_columns, columns, atol=1e-4, rtol=0)
    torch.testing.assert_close(permuted_head(unseen_table), head(unseen_table), atol=1e-4, rtol=0)
