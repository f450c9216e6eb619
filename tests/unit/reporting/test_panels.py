"""The pixels of the panels that show one input and its attribution."""

import numpy as np
import pytest
import torch

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.evaluation.heatmap_data import HeatmapStyle
from lightning_noisegrad.reporting import panels
from tests.helpers.synthetic_data import make_blobs

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def compute_redness(panel):
    """Return red minus blue for each pixel, with shape (height, width)."""
    pixels = np.asarray(panel, int)
    return pixels[..., 0] - pixels[..., 2]


@pytest.mark.parametrize(
    "preprocess",
    [
        pytest.param(lambda x: (x - IMAGENET_MEAN) / IMAGENET_STD, id="normalized"),
        pytest.param(lambda x: (255 * x).round().byte(), id="uint8"),
        pytest.param(lambda x: x.movedim(1, -1), id="channels last"),
        pytest.param(lambda x: torch.cat([x, 9 * x[:, :2]], 1), id="five channels"),
    ],
)
def test_input_image_panel_inverts_preprocessing(preprocess):
    images = torch.rand(200, 3, 8, 16, generator=torch.Generator().manual_seed(0))
    sample = Sample.from_batches([Inputs.from_value(preprocess(images))])
    style = HeatmapStyle("image", *sample.compute_channel_range())
    pixels = np.asarray(panels.render_input_image(preprocess(images)[0], style), float)
    assert pixels.shape == (112, 224, 3)
    assert abs(pixels[::14, ::14] - 255 * images[0].movedim(0, -1).numpy()).max() < 2


def test_signed_colormap_is_centered_on_zero():
    images = make_blobs(1, 0, (1, 8, 8))[0]
    attribution = torch.zeros(1, 8, 8)
    attribution[0, 0] = 5
    attribution[0, 4] = -2
    style = HeatmapStyle("image", images.min().view(1, 1, 1, 1), images.max().view(1, 1, 1, 1))
    image = panels.render_input_image(images[0], style)
    redness = compute_redness(panels.render_attribution_overlay(image, attribution, True))
    positive, negative, zero = redness[[0, 126, 223], 0]
    assert positive > 30
    assert negative < -10
    assert abs(zero) <= 2


@pytest.mark.parametrize(
    ("render_panel", "x"),
    [
        pytest.param(panels.render_signal, torch.arange(20 * 60.0).view(20, 60), id="many channels"),
        pytest.param(panels.render_tokens, torch.arange(600), id="long text"),
    ],
)
def test_oversized_input_is_cropped_to_strongest_attribution(render_panel, x):
    def render_with_peak_at(index):
        attribution = torch.zeros(x.shape)
        attribution[index] = 1
        return render_panel(x, attribution, False, HeatmapStyle("signal", x.min(), x.max()))

    first_panel = render_with_peak_at(0)
    last_panel = render_with_peak_at(-1)
    first_row_redness = compute_redness(first_panel).max(1)
    last_row_redness = compute_redness(last_panel).max(1)
    assert first_panel.size == last_panel.size
    assert min(first_row_redness.max(), last_row_redness.max()) > 100
    assert first_row_redness.argmax() < 30 < last_panel.height - 60 < last_row_redness.argmax()


def test_word_pieces_are_rendered_without_gap():
    def measure_text_width(*tokens):
        style = HeatmapStyle("text", torch.zeros(1), torch.ones(1), decode=tokens.__getitem__)
        panel = panels.render_tokens(torch.arange(len(tokens)), torch.zeros(len(tokens)), False, style)
        dark_columns = np.flatnonzero((np.asarray(panel) < 128).any((0, 2)))
        return dark_columns[-1]

    assert abs(measure_text_width("seam", "##less") - measure_text_width("seamless")) <= 2
