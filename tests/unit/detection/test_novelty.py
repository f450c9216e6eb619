"""The `novelty` score: its Mahalanobis distance and what it detects."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import logsumexp
from torch import nn
from torch.utils._pytree import tree_map

from lightning_noisegrad import UnusualInputDetector, detection_auc
from lightning_noisegrad.detection.novelty import NoveltyScore
from tests.helpers.detectors import compute_flag_rate, compute_scores_unbatched, fit_detector
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, make_blobs


def build_score_table(features):
    """Return the columns that `NoveltyScore` reads, for one layer with these pooled `features`."""
    return {
        "_mean:a": features,
        "_size:a": features[:, :2],
        "_centered_energy": -1 - torch.rand(len(features)),
        "_content": torch.arange(len(features)),
    }


def get_log_distances(novelty, columns):
    """Undo the standardization of the first component score, the log squared Mahalanobis distance."""
    return columns["_novelty_features"][:, 0] * novelty.feature_scale[1, 0] + novelty.feature_scale[0, 0]


@pytest.mark.parametrize("group_size", [1, 3])
def test_leave_one_group_out_distance_matches_refit(group_size):
    torch.manual_seed(0)
    duplicates = torch.randn(150, 30).repeat_interleave(group_size, 0)
    features = F.normalize(duplicates + 0.01 * torch.randn(150 * group_size, 30))
    x = features.double().numpy()
    ridge = np.eye(30) * np.cov(x.T).trace() * (len(x) - 1) / 30 * (0.005 + 0.02 * 30 / len(x))
    expected = []
    for index in range(len(x)):
        other_groups = x[np.arange(len(x)) // group_size != index // group_size]
        residual = x[index] - other_groups.mean(0)
        scatter = (len(other_groups) - 1) * np.cov(other_groups.T)
        expected.append(residual @ np.linalg.solve(scatter + ridge, residual))
    novelty, (columns,) = NoveltyScore.fit(build_score_table(features), {})
    np.testing.assert_allclose(get_log_distances(novelty, columns), np.log(expected), atol=1e-3)


@pytest.mark.parametrize("sample_count", [10, 100])  # fewer and more than the 40 features
def test_distance_uses_shrunk_scatter_matrix(sample_count):
    torch.manual_seed(0)
    x = F.normalize(torch.randn(sample_count, 40) * torch.logspace(0, -2, 40))
    new_features = F.normalize(torch.randn(5, 40) * torch.logspace(0, -2, 40))
    novelty, _ = NoveltyScore.fit(build_score_table(x), {})
    scatter = (sample_count - 1) * np.cov(x.T)
    shrunk_scatter = scatter + np.eye(40) * scatter.trace() / 40 * (0.005 + 0.02 * 40 / sample_count)
    residuals = (new_features - x.mean(0)).numpy()
    expected = np.log((residuals * np.linalg.solve(shrunk_scatter, residuals.T).T).sum(1))
    actual = get_log_distances(novelty, novelty(build_score_table(new_features)))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def compute_refitted_distances(x, fit_count, standardize=False):
    """Return the squared distance of each row of `x` from the first `fit_count` rows other than itself."""
    feature_count = x.shape[1]
    if standardize:
        std = x[:fit_count].std(0)
        x = x / (std + 0.1 * std.mean() + 1e-3)
    ridge = fit_count * x[:fit_count].var(0).mean() * (0.005 + 0.02 * feature_count / fit_count)
    distances = []
    for index, row in enumerate(x):
        others = x[:fit_count][np.arange(fit_count) != index]
        scatter = (len(others) - 1) * np.cov(others.T) + ridge * np.eye(feature_count)
        distances.append((row - others.mean(0)) @ np.linalg.solve(scatter, row - others.mean(0)))
    return np.array(distances)


@pytest.mark.parametrize("has_texture", [False, True])
def test_score_matches_its_definition(has_texture):
    torch.manual_seed(0)
    fit_count = 60
    means = {"a": torch.randn(70, 12) + 1, "b": torch.randn(70, 15) + 1}
    table = {"_centered_energy": -1 - 5 * torch.rand(70), "_content": torch.arange(70)}
    for name, mean in means.items():
        table[f"_mean:{name}"] = F.normalize(mean)
        table[f"_size:{name}"] = torch.cat([mean.square().sum(1, keepdim=True).log(), torch.randn(70, 1)], 1)
    if has_texture:
        table["_texture"] = torch.randn(70, 2)

    def compute_z_scores(values):
        return (values - values[:fit_count].mean()) / values[:fit_count].std()

    def compute_distances(features, standardize=False):
        return compute_refitted_distances(features.double().numpy(), fit_count, standardize)

    logit_energy = table["_centered_energy"].numpy()
    log_ratio = np.log(np.sqrt(compute_distances(means["b"])) / (1 - logit_energy))
    content = compute_z_scores(compute_z_scores(log_ratio) + compute_z_scores(logit_energy))
    distances = []
    for mean in means.values():
        distance = compute_distances(F.normalize(mean))
        distances += [distance, distance * mean.square().sum(1).numpy()]
    shifts = [logsumexp([compute_z_scores(np.log(values)) for values in distances], 0)]
    sizes = [table["_size:a"], table["_size:b"]]
    if has_texture:
        sizes.append(table["_texture"][:, 1:])
        shifts.append(np.cbrt(compute_distances(table["_texture"], standardize=True)))
    shifts.append(np.cbrt(compute_distances(torch.cat(sizes, 1), standardize=True)))
    inverse_shift_p_values = [np.exp(compute_z_scores(shift)) for shift in shifts]
    inverse_p_values = 0.75 * np.exp(content) + 0.25 * np.mean(inverse_shift_p_values, 0)

    novelty, (columns,) = NoveltyScore.fit({key: value[:fit_count] for key, value in table.items()}, {})
    new_scores = novelty({key: value[fit_count:] for key, value in table.items()})["novelty"]
    actual = torch.cat([columns["novelty"], new_scores])
    np.testing.assert_allclose(actual, compute_z_scores(np.log(inverse_p_values)), atol=1e-3)


@pytest.mark.parametrize("name", MODEL_ZOO)
def test_novelty_is_independent_of_batch(name):
    model, inputs = MODEL_ZOO[name]()
    detector = fit_detector(model, inputs)
    new_inputs = tree_map(lambda x: 1.3 * x if x.is_floating_point() else x, inputs)
    unbatched_scores = compute_scores_unbatched(detector, new_inputs)
    torch.testing.assert_close(unbatched_scores, detector.raw_scores(new_inputs), atol=0.05, rtol=0.02)


def test_detector_flags_uniform_noise():
    torch.manual_seed(0)
    patterns = torch.rand(8, 300) ** 4
    model = nn.Sequential(nn.Linear(300, 32), nn.ReLU(), nn.Linear(32, 8))
    in_dist_inputs = torch.rand(400, 8) ** 3 @ patterns + 0.02 * torch.randn(400, 300)
    detector = UnusualInputDetector.fit(model, [in_dist_inputs])
    assert compute_flag_rate(detector, torch.rand(200, 300)) > 0.95


def test_detector_flags_outliers_with_1000_classes_and_no_labels():
    torch.manual_seed(0)
    model = nn.Sequential(build_small_cnn()[:-1], nn.Linear(72, 1000))
    x, _ = make_blobs(400, 1, IMAGE_SHAPE)
    detector = fit_detector(model, x[:300])
    assert detector.flag(255 * x[300:]).all()
    assert detector.flag(x[300:] / 20).all()
    assert detection_auc(detector(x[300:]), detector(x[300:].flip(3))) > 0.8


def test_fpr_holds_with_subsampling_and_more_features_than_samples(monkeypatch):
    monkeypatch.setattr("lightning_noisegrad.serving.fitting.MAX_FIT_ROWS", 150)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 300), nn.ReLU(), nn.Linear(300, 3))
    detectors = [UnusualInputDetector.fit(model, torch.randn(500, 200).split(50)) for _ in range(8)]
    assert {len(detector.reference) for detector in detectors} == {150}
    rates = [compute_flag_rate(detector, torch.randn(1000, 200)) for detector in detectors]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.02)
