"""The tasks by name, and the default task of an output's shape."""

from typing import Any

from lightning_noisegrad.errors import require
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.multilabel import Multilabel
from lightning_noisegrad.tasks.regression import Regression
from lightning_noisegrad.tasks.segmentation import Segmentation, Tokens
from lightning_noisegrad.tasks.task import Task, TaskExample

TASKS: dict[str, type[Task]] = {
    task_type.name: task_type
    for task_type in (Multiclass, Multilabel, Segmentation, Tokens, Regression, Task)
}


def check_task_name(name: Any) -> None:
    """Raise `SetupError` unless `name` is None or a key of `TASKS`."""
    require(name is None or name in TASKS, f"Unknown `task` {name!r}. Choose one of {list(TASKS)}.")


def infer_classification_task(example: TaskExample) -> str:
    """Return the task of a softmax over `example.outputs`, whose classes may come first or last."""
    outputs, inputs, is_text = example.outputs, example.inputs.main_tensor, example.inputs.is_text
    are_tokens_flattened = is_text and outputs.ndim == 2 and len(outputs) == inputs.numel() > len(inputs)
    if are_tokens_flattened:
        return "tokens"
    if len(example.squeezed_shape) < 2:
        return "multiclass"
    size = inputs.shape[1:] if example.labels is None else example.labels.shape[1:]
    fits_classes_last = outputs.shape[1:-1] == size[: outputs.ndim - 2]
    fits_classes_first = outputs.shape[2:] == size[2 - outputs.ndim :]
    rules_out_segmentation = not fits_classes_first and (inputs.ndim < 4 or size == outputs.shape[1:-1])
    if fits_classes_last and (is_text or rules_out_segmentation):
        return "tokens"
    require(
        outputs.ndim > 3 or inputs.ndim > 3 or (fits_classes_first and not fits_classes_last),
        f"The model returned shape {tuple(outputs.shape)}, which may have classes in dimension 1 or last. "
        "Pass `task='segmentation'` or `task='tokens'`, or select other logits with `forward=`.",
    )
    return "segmentation"
