"""Loading the `.npz` datasets, and batching them on the device."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.shared.environment import DEVICE


class DatasetSplits(NamedTuple):
    train_inputs: Tensor
    train_labels: Tensor
    test_inputs: Tensor
    test_labels: Tensor


@cache
def load_dataset(data_directory, name):
    """Return the splits of `<data_directory>/<name>.npz`. Images are floats in [0, 1], channels first."""
    arrays = np.load(Path(data_directory, f"{name}.npz"))
    tensors = []
    for split in ("train", "test"):
        inputs = torch.from_numpy(arrays[f"x_{split}"])
        if inputs.dtype == torch.uint8:
            inputs = inputs.reshape(*inputs.shape[:3], -1).permute(0, 3, 1, 2).contiguous() / 255
        tensors += [inputs, torch.from_numpy(arrays[f"y_{split}"]).long()]
    return DatasetSplits(*tensors)


class DeviceLoader:
    """A loader over tensors that are already on the device, so that loading takes no measurable time."""

    def __init__(self, inputs, labels, batch_size, shuffle=False):
        self.inputs = inputs.to(DEVICE)
        self.labels = labels.to(DEVICE)
        self.batch_size = batch_size
        self.shuffle = shuffle

    def __len__(self):
        return math.ceil(len(self.inputs) / self.batch_size)

    def __iter__(self):
        sample_count = len(self.inputs)
        order = torch.randperm(sample_count) if self.shuffle else torch.arange(sample_count)
        batches = order.to(DEVICE).split(self.batch_size)
        return ([self.inputs[indices], self.labels[indices]] for indices in batches)
