"""Finding the weights that a validation would see, in a fit that ends without `on_train_end`."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_noisegrad.lightning_internals import is_instance_by_name
from lightning_noisegrad.model.fsdp import is_shard

_PROBE_SIZE = 256  # values of one weight


def read_averaged_weights(trainer: Trainer) -> Mapping[str, Any] | None:
    """Return the state dict that Lightning's `WeightAveraging` would save, or None without that callback."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if is_instance_by_name(callback, "WeightAveraging"):
            checkpoint = {"state_dict": trainer.lightning_module.state_dict()}
            callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
            return checkpoint["state_dict"]
    return None


class WeightSwapDetector:
    """Detects any callback that validates other weights than those that training goes on with.

    Attributes:
        has_seen_swap: Whether the weights differed between the last validation and the step after it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.has_seen_swap = False
        self._module = module
        self._validated_values: Tensor | None = None

    def record_validated_weights(self) -> None:
        """Copy a few values of the weights under validation."""
        self._validated_values = self._copy_probe_values()

    def compare_training_weights(self) -> None:
        """Compare those values with the present ones. Call it before the step that follows a validation."""
        validated_values, self._validated_values = self._validated_values, None
        if validated_values is not None:
            values = self._copy_probe_values()
            self.has_seen_swap = values is not None and not torch.equal(values, validated_values)

    def _copy_probe_values(self) -> Tensor | None:
        for weight in reversed(list(self._module.parameters())):
            if weight.requires_grad and not nn.parameter.is_lazy(weight) and not is_shard(weight):
                return weight.detach().flatten()[:_PROBE_SIZE].nan_to_num()
        return None
