"""The attribution quality metrics and their rank statistics."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kendalltau, mannwhitneyu

from lightning_noisegrad import (
    Faithfulness,
    Localisation,
    NoiseGradHeatmaps,
    Robustness,
    SetupError,
    noisegrad,
)
from lightning_noisegrad.attribution.quality import compute_kendall_tau, compute_row_aucs
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs
from tests.helpers.training import get_logged_metric, run_fit


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 1200), st.sampled_from([2, 7, 10**6]), st.sampled_from([torch.float32, torch.float64]))
def test_rank_statistics_match_scipy(length, level_count, dtype):
    generator = torch.Generator().manual_seed(length)
    signs = torch.randn(2, 3, length, generator=generator, dtype=dtype).sign()  # also produces negative zeros
    x, y = torch.randint(level_count, signs.shape, generator=generator) * signs
    expected_taus = [kendalltau(x_row, y_row).statistic for x_row, y_row in zip(x, y, strict=True)]
    np.testing.assert_allclose(compute_kendall_tau(x, y), expected_taus, atol=1e-12)

    masks = (torch.arange(length) % 3 == 0).expand(3, -1)
    expected_aucs = [
        mannwhitneyu(row[mask], row[~mask]).statistic / int(mask.sum() * (~mask).sum())
        for row, mask in zip(x, masks, strict=True)
    ]
    np.testing.assert_allclose(compute_row_aucs(x, masks), expected_aucs, atol=1e-12)


def test_kendall_tau_preserves_row_order_for_large_maps():
    torch.manual_seed(0)
    x = torch.rand(5, 70_001)
    y = x + torch.arange(5)[:, None] * torch.rand_like(x)
    expected = [kendalltau(x_row, y_row).statistic for x_row, y_row in zip(x, y, strict=True)]
    np.testing.assert_allclose(compute_kendall_tau(x, y), expected)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 1)])
def test_rank_statistics_are_nan_for_fewer_than_two_values(shape):
    x = torch.zeros(shape)
    for statistic in (compute_kendall_tau(x, x), compute_row_aucs(x, x > 0)):
        assert statistic.isnan().tolist() == [True] * shape[0]


def test_faithfulness_matches_loop_over_patches():
    model, x = MODEL_ZOO["vgg_with_view"]()
    maps = noisegrad(model.eval(), x, 1, sigma=0, explainer="input_x_gradient")
    patches = [np.s_[:, top : top + 3, left : left + 3] for top in range(0, 8, 3) for left in range(0, 9, 3)]
    correlations = []
    for image, attribution in zip(x, maps, strict=True):
        patch_attributions = []
        logit_drops = []
        for patch in patches:
            occluded = image.clone()
            occluded[patch] = 0.5
            patch_attributions.append(float(attribution[patch].abs().sum()))
            logit_drops.append(float(model(torch.stack([occluded, image]))[:, 1].diff().detach()))
        correlations.append(kendalltau(patch_attributions, logit_drops).statistic)
    actual = Faithfulness(patch=3, baseline=0.5)(model, x, maps, 1)
    assert actual == pytest.approx(np.mean(correlations), abs=1e-6)


def test_metrics_average_over_batches_and_skip_undefined_samples():
    maps = torch.randn(6, 3, 4, 4)
    masks = torch.zeros(6, 1, 4, 4)
    masks[:3, :, :2] = 1
    masks[3:5, :, 2:] = 1  # the last mask stays empty
    maps[:, :, :2] = -100
    metric = Localisation()
    metric.update(maps[:2], masks[:2])
    metric.update(maps[2:], masks[2:])
    assert metric.compute() == pytest.approx(3 / 5)
    assert Robustness()(maps, -2 * maps) == 1
    with pytest.raises(SetupError, match="masks have shape"):
        metric.update(maps, masks[:, :, :2])


def test_logged_quality_matches_metric_classes():
    x, _ = make_blobs(10, 3, IMAGE_SHAPE)
    masks = torch.rand(10, 8, 8) > 0.5
    module = ClassifierModule(build_small_cnn)
    trainer = run_fit(
        NoiseGradHeatmaps(sigma=0.1, inputs=x, masks=masks),
        module=module,
        train=build_loader(shape=IMAGE_SHAPE),
        val=build_loader(shape=IMAGE_SHAPE),
    )
    maps = noisegrad(module, x, sigma=0.1)
    assert get_logged_metric(trainer, "noisegrad/localisation") == pytest.approx(Localisation()(maps, masks))
    assert get_logged_metric(trainer, "noisegrad/faithfulness") == pytest.approx(
        Faithfulness()(module, x, maps)
    )
    assert 0.5 < get_logged_metric(trainer, "noisegrad/robustness") < 1
