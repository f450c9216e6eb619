"""Locating the layer and the layout for Grad-CAM."""

import pytest
import torch
import torch.nn.functional as F
from captum import attr
from torch import nn

from lightning_noisegrad import Captum, SetupError, noisegrad
from tests.helpers.models import FunctionModel, build_small_mlp
from tests.helpers.spatial_models import build_channels_last_case, build_squeeze_excite_case, build_vit_case
from tests.helpers.synthetic_data import make_ood_inputs


@pytest.fixture(autouse=True)
def global_seed():
    torch.manual_seed(0)


def compute_reference_gradcam(model, layer, x, to_feature_map):
    """Return the Grad-CAM of class 0 at `layer`, before ReLU and upsampling."""
    activations = []
    with layer.register_forward_hook(lambda _, args, output: activations.append(output)):
        output = model.eval()(x)
    logits = getattr(output, "logits", output)
    gradient = to_feature_map(torch.autograd.grad(logits[:, 0].sum(), activations)[0])
    channel_weights = gradient.mean((2, 3), keepdim=True)
    return (channel_weights * to_feature_map(activations[0])).sum(1, keepdim=True).detach()


@pytest.mark.parametrize("build_case", [build_squeeze_excite_case, build_vit_case, build_channels_last_case])
def test_gradcam_infers_layer_and_layout(build_case):
    model, layer, to_feature_map = build_case()
    x = torch.randn(5, 3, 12, 16)
    signed_cam = compute_reference_gradcam(model, layer, x, to_feature_map)
    for explainer, cam in (
        ("gradcam", signed_cam.relu()),
        (attr.LayerGradCam, signed_cam),
        (Captum(attr.LayerGradCam, layer), signed_cam),
    ):
        expected = F.interpolate(cam, (12, 16), mode="bilinear").expand(x.shape)
        assert expected.std() > 0
        actual = noisegrad(model, x, 0, sigma=0, explainer=explainer)
        torch.testing.assert_close(actual, expected, atol=1e-3 * float(cam.max()), rtol=0)


def test_gradcam_attributes_tokens_and_requires_spatial_layer():
    model = FunctionModel(
        lambda model, ids: model.head(model.conv(model.embedding(ids).mT).amax(2)),
        embedding=nn.Embedding(30, 6),
        conv=nn.Conv1d(6, 6, 3, padding=1),
        head=nn.Linear(6, 3),
    )
    ids = torch.randint(30, (2, 6))
    expected = attr.LayerGradCam(model, model.conv).attribute(ids, target=0)[:, 0].detach()
    torch.testing.assert_close(noisegrad(model, ids, 0, sigma=0, explainer=attr.LayerGradCam), expected)
    with pytest.raises(SetupError, match="No layer"):
        noisegrad(build_small_mlp(), make_ood_inputs(), sigma=0, explainer="gradcam")
