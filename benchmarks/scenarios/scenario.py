"""The result of every scenario builder.

A builder takes `data_directory` and `seed`, and initializes its network from the global generator.
"""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class Scenario:
    model: nn.Module
    train_data: tuple[Tensor, Tensor]  # inputs and labels
    validation_data: tuple[Tensor, Tensor]  # in-distribution inputs and labels
    ood_sets: dict[str, Tensor]
