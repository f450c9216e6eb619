"""The attribution maps that an evaluation passes to the heatmap grid."""

import torch

from lightning_noisegrad import NoiseGradHeatmaps, NoiseGradMonitor, noisegrad
from lightning_noisegrad.reporting.heatmap_grid import get_panels
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_ood_inputs
from tests.helpers.training import run_fit


def test_saliency_and_gradcam_panels_use_the_same_draws(rendered_grids):
    module = ClassifierModule(build_small_cnn)
    sigma = 0.07
    heatmaps = NoiseGradHeatmaps(sigma=sigma)
    run_fit(
        NoiseGradMonitor(make_ood_inputs(shape=IMAGE_SHAPE), every_n_validations=1, heatmaps=heatmaps),
        module=module,
        train=build_loader(96, 2, IMAGE_SHAPE),
        val=build_loader(shape=IMAGE_SHAPE),
        max_epochs=1,
        logger=True,
    )
    entry = rendered_grids[0].sections[0].entries[0]
    panels = get_panels(entry)
    assert list(panels) == ["input", "saliency", "Grad-CAM", "where it is unusual"]
    assert {panel.size for panel in panels.values()} == {(224, 224)}
    for heading, explainer in (("saliency", "saliency"), ("Grad-CAM", "gradcam")):
        expected = noisegrad(module, entry.x[None], sigma=sigma, explainer=explainer)[0]
        torch.testing.assert_close(entry.attributions[heading], expected)
