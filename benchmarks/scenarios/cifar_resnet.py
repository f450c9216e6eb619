"""He et al.'s ResNet for CIFAR-10, with Yerlan Idelbayev's weights, whose keys fix the attribute names."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class BasicBlock(nn.Module):
    """A residual block whose shortcut subsamples and zero-pads where the channel count doubles."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, x):
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        channel_padding = (residual.shape[1] - x.shape[1]) // 2
        if channel_padding > 0:
            x = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, channel_padding, channel_padding))
        return (x + residual).relu()


def _build_stage(in_channels, out_channels, block_count):
    first_block = BasicBlock(in_channels, out_channels)
    return nn.Sequential(
        first_block, *(BasicBlock(out_channels, out_channels) for _ in range(block_count - 1))
    )


class CifarResNet(nn.Module):
    """Classifies images in [0, 1], which it normalizes itself."""

    stage_names = ("bn1", "layer1", "layer2", "layer3")

    def __init__(self, blocks_per_stage):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _build_stage(16, 16, blocks_per_stage)
        self.layer2 = _build_stage(16, 32, blocks_per_stage)
        self.layer3 = _build_stage(32, 64, blocks_per_stage)
        self.linear = nn.Linear(64, 10)

    @property
    def head(self):
        return self.linear

    def forward(self, images):
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x = self.bn1(self.conv1((images - mean) / std)).relu()
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def load_cifar_resnet(data_directory, depth):
    """Return the public ResNet of that `depth`, 20 or 32, which was trained on all of CIFAR-10."""
    network = CifarResNet((depth - 2) // 6)
    arrays = np.load(Path(data_directory, f"cifar_resnet{depth}.npz"))
    network.load_state_dict(
        {key.removeprefix("module."): torch.from_numpy(array) for key, array in arrays.items()}
    )
    return network
