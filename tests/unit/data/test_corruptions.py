"""The synthetic OOD transforms."""

import pytest
import torch
import torch.nn.functional as F

from lightning_noisegrad import SetupError
from lightning_noisegrad.data.corruptions import CORRUPTIONS, mix_corruptions
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.modalities import MODALITIES, infer_modality
from lightning_noisegrad.data.sample import Sample
from tests.helpers.synthetic_data import make_ood_inputs


def apply_corruption(name, value):
    """Return `value`, a tensor or a dict of tensors, after the corruption `name`."""
    return CORRUPTIONS[name](Sample.from_batches([Inputs.from_value(value)])).groups[0][1].value


def make_piecewise_constant_inputs(channel_count, *spatial_shape):
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(24, channel_count, *[4] * len(spatial_shape), generator=generator)
    return F.interpolate(coarse, spatial_shape)


def test_corruptions_stay_within_each_channel_range():
    x = torch.rand(50, 3, 8, 8) * torch.tensor([1.0, 10, 100]).view(3, 1, 1) - 5
    low = x.amin((0, 2, 3), keepdim=True)
    high = x.amax((0, 2, 3), keepdim=True)
    noisy = apply_corruption("gaussian_noise", x)
    inverted = apply_corruption("invert_channel", x)
    assert ((noisy >= low - 1e-4) & (noisy <= high + 1e-4)).all()
    assert (((noisy - x) / (high - low)).std((0, 2, 3)) > 0.1).all()
    torch.testing.assert_close(inverted[:, 1], (low + high - x)[:, 1])
    assert torch.equal(inverted[:, ::2], x[:, ::2])
    assert apply_corruption("gaussian_noise", (x + 5).byte()).dtype == torch.uint8


@pytest.mark.parametrize("has_mask", [True, False])
def test_swap_values_preserves_positions_and_padding(has_mask):
    mask = torch.arange(10) < torch.randint(3, 11, (60, 1), generator=torch.Generator().manual_seed(0))
    ids = (torch.arange(1, 61)[:, None] + 100 * torch.arange(10)) * mask  # id // 100 is the position
    inputs = {"input_ids": ids, "attention_mask": mask} if has_mask else {"input_ids": ids}
    swapped = apply_corruption("swap_values", inputs)["input_ids"]
    assert torch.equal(swapped > 0, mask)
    assert torch.equal(swapped // 100, ids // 100)
    assert 0.2 < (swapped != ids)[mask].float().mean() < 0.6
    with pytest.raises(SetupError, match="swap_values"):
        apply_corruption("gaussian_noise", ids)


@pytest.mark.parametrize(
    "x",
    [
        make_piecewise_constant_inputs(3, 16, 16) * 4 - 2,
        (255 * make_piecewise_constant_inputs(3, 16, 16)).byte().movedim(1, -1),
        make_piecewise_constant_inputs(1, 16, 16)[:, 0],
        make_piecewise_constant_inputs(2, 8, 8, 8),
        make_piecewise_constant_inputs(2, 40),
        make_ood_inputs(24),
    ],
    ids=["normalized", "uint8 channels last", "grayscale", "volume", "signal", "table"],
)
def test_default_mix_interleaves_mild_corruptions(x):
    sample = Sample.from_batches([Inputs.from_value(x)])
    names = MODALITIES[infer_modality(sample.first_group)].list_corruptions(sample)
    (mixed,) = mix_corruptions(names, sample).main_tensors
    assert (mixed.shape, mixed.dtype) == (x.shape, x.dtype)
    for index, name in enumerate(names):
        rows = slice(index, None, len(names))
        original = x[rows].float()
        assert torch.equal(mixed[rows], CORRUPTIONS[name](sample[rows]).main_tensors[0])
        assert 0.02 < (mixed[rows] - original).abs().mean() / original.std() < 1


def test_shuffle_preserves_boundary_tokens_and_padding():
    ids = torch.tensor([[1, 5, 6, 7, 8, 9, 2, 0], [1, 3, 4, 2, 0, 0, 0, 0]])
    sample = Sample.from_batches([Inputs.from_value({"input_ids": ids, "attention_mask": ids > 0})])
    (shuffled,) = CORRUPTIONS["shuffle"](sample).main_tensors
    assert torch.equal(shuffled[ids < 3], ids[ids < 3])
    assert torch.equal(shuffled.sort().values, ids.sort().values)
    assert not torch.equal(shuffled, ids)
