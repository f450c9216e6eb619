"""The per-position OOD scores of an image."""

import pytest
import torch
import torch.nn.functional as F

from lightning_noisegrad import Localisation
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.anomaly_map import compute_anomaly_maps
from lightning_noisegrad.tasks.task_runner import TaskRunner
from tests.helpers.spatial_models import build_squeeze_excite_case, build_vit_case


@pytest.mark.parametrize("build_case", [build_squeeze_excite_case, build_vit_case])
def test_map_localizes_noise_patch_and_is_near_zero_in_distribution(build_case):
    torch.manual_seed(0)
    color_ramps = F.interpolate(torch.randn(90, 3, 1, 2), (12, 16), mode="bilinear")
    in_dist_images = color_ramps + 0.1 * torch.randn(90, 3, 12, 16)
    masks = torch.zeros(10, 12, 16)
    masks[:5, :4, 8:12] = 1
    masks[5:, 4:8, 4:8] = 1
    patched_images = in_dist_images[70:80] + masks[:, None] * torch.randn(10, 3, 12, 16)
    x = torch.cat([patched_images, in_dist_images[80:]])
    model, _, _ = build_case()
    with TaskRunner.open(model, Inputs.from_value(x)) as runner:
        reference_sample = Sample.from_batches([Inputs.from_value(in_dist_images[:70])])
        query_sample = Sample.from_batches([Inputs.from_value(x)])
        maps = torch.stack(compute_anomaly_maps(runner, reference_sample, query_sample))
    assert Localisation()(maps[:10] - maps.min(), masks) > 0.9
    assert abs(maps[10:].mean()) < 0.7
    assert maps[:10][masks > 0].mean() > 1
