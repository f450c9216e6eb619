"""A `ModelRunner` that returns the logits of a task."""

from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.logit_extraction import LogitExtractor
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.model.runner import BATCH_STATISTICS_MESSAGE, ModelRunner
from lightning_noisegrad.tasks.registry import TASKS, check_task_name, infer_classification_task
from lightning_noisegrad.tasks.task import Task, TaskExample

RANDOM_MODEL_MESSAGE = (
    "The model is random in eval mode: one input gives other logits each time, so it has no one score. "
    "Draw only while `self.training`, or pass a `forward=` that leaves the randomness out."
)


class TaskRunner(ModelRunner):
    """Converts the model's outputs to the logits of `task`.

    Args:
        task: A task or its name. Without one, the shape of the first output decides.
    """

    task: Task

    def __init__(
        self, forward: Forward | None = None, *, task: Task | str | None = None, bypass_barriers: bool = True
    ) -> None:
        if isinstance(task, Task):
            self.task = task
        self._task_name = task.name if isinstance(task, Task) else task
        check_task_name(self._task_name)
        # Only a classifier's final softmax or sigmoid is no part of its prediction.
        is_classifier = self._task_name is None or TASKS[self._task_name].has_distribution
        logit_extractor = LogitExtractor(None if is_classifier else "logits")
        super().__init__(forward, bypass_barriers=bypass_barriers, logit_extractor=logit_extractor)

    def find_nan_outputs(self, inputs: Inputs) -> Tensor:
        """Return a boolean for each input, which is true if any of its logits is NaN."""
        return self.predict_in_chunks(inputs, reduce=lambda logits: logits.flatten(1).isnan().any(1))

    def check_rows_are_independent(self, inputs: Inputs) -> Tensor:
        """Raise `SetupError` unless an input's logits depend on it alone. Return those of the first two."""
        logits, repeated_logits = (self.compute_logits(inputs[:2]) for _ in range(2))
        require(self.task.are_logits_close(logits, repeated_logits, 1e-3), RANDOM_MODEL_MESSAGE)
        if len(inputs) > 2:
            larger_batch_logits = self.compute_logits(inputs[:4])[:2]
            require(self.task.are_logits_close(larger_batch_logits, logits, 0.02), BATCH_STATISTICS_MESSAGE)
        return logits

    def _convert_to_logits(self, outputs: Tensor, inputs: Inputs) -> Tensor:
        if not hasattr(self, "task"):
            example = TaskExample(self.model, inputs, outputs.detach())
            self.task = TASKS[self._task_name or infer_classification_task(example)].from_example(example)
        return self.task.to_logits(outputs, len(inputs), inputs.tensor_tree)
