"""The callback that stops training on a sustained degradation of the AUC."""

from typing import ClassVar

from lightning_noisegrad.callbacks.base import BaseCallback
from lightning_noisegrad.callbacks.component import Component
from lightning_noisegrad.errors import require, require_positive
from lightning_noisegrad.selection.early_stopping import StopRule


class AUCEarlyStopping(Component, BaseCallback):
    """Stops on a lasting decline of the AUC, once the accuracy is unlikely to improve further.

    That is when the accuracy has plateaued, and either no decay of the learning rate is pending or the
    training data is fitted. It needs a `FisherAUCMonitor` with the same prefix.

    Args:
        patience: How many epochs in a row must show the decline. A long one counts every 500 steps.
        min_delta: The smallest fall in AUC that counts.
        restore_best_weights: Loads the best checkpoint's weights into the module at the end of `fit`.
        score: Which of the monitor's scores to watch. Without a classifier, "novelty" stands in for "fisher".
        accuracy_weight: The best epoch has the highest `AUC + accuracy_weight * accuracy`, among those
            within `0.02 / accuracy_weight` of the highest accuracy. With 0, any decline stops the run.
        prefix: Goes before every key. Callbacks with one prefix work together.
    """

    name = "stopping"
    state_fields: ClassVar = {
        "best_path": "best_path",
        "checkpoints": "checkpoints",
        "message": "stop_message",
    }

    def __init__(
        self,
        *,
        patience: int = StopRule.patience,
        min_delta: float = StopRule.min_delta,
        restore_best_weights: bool = False,
        score: str = StopRule.score,
        accuracy_weight: float = StopRule.accuracy_weight,
        prefix: str = "",
    ) -> None:
        require_positive(patience=patience)
        require(min(min_delta, accuracy_weight) >= 0, "`min_delta` and `accuracy_weight` cannot be negative.")
        self.restore_best_weights = restore_best_weights
        super().__init__(StopRule(score, patience, min_delta, accuracy_weight), prefix)

    @property
    def best_model_path(self) -> str:
        """The best validation's checkpoint, or "" where there is none."""
        return self.state.best_path if self.store.wait_for_file(self.state.best_path) else ""

    @property
    def checkpoints(self) -> dict[int, str]:
        """By step, the paths of the best overall and for each set."""
        return {step: path for step, path in self.state.checkpoints.items() if self.store.wait_for_file(path)}

    @property
    def message(self) -> str:
        """What happened, once training has been stopped."""
        return self.state.stop_message
