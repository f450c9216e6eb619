"""Heuristics that derive candidate `OutputSpec`s from a loss, or from the shape and values of the labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from lightning_noisegrad.adapter.call_spec import has_same_values
from lightning_noisegrad.adapter.label_inference import find_label_key
from lightning_noisegrad.adapter.loss_tracer import TracedLoss
from lightning_noisegrad.adapter.output_spec import FEATURES_TASK, OutputSpec, unflatten_labels
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.tasks.classification import PROBABILITY_SUM_TOLERANCE, VOID_LABEL
from lightning_noisegrad.tasks.registry import TASKS, infer_classification_task
from lightning_noisegrad.tasks.task import Task, TaskExample

# A task's name, or a function that infers it and raises a `SetupError` if the example is ambiguous.
_TaskCandidate = str | Callable[[TaskExample], str]

_BINARY_LABEL_VALUES = (0, 1, -1, -100, VOID_LABEL)  # the last three conventionally mean "ignore"
_RECONSTRUCTION_TOLERANCE = 1e-2  # relative; a target this close to the input indicates an autoencoder
_MIN_R2_SAMPLE_COUNT = 16
_MIN_UNSCALED_R2 = 0.5
_MAX_R2_GAIN_FROM_RESCALING = 0.05


def infer_spec_from_loss(
    example: TaskExample,
    loss: TracedLoss,
    batch_tensors: Mapping[str, Tensor],
    has_final_activation: bool,
    batch_size: int,
    task_name: str | None,
) -> OutputSpec:
    """Return the spec whose labels are the target of `loss`, a loss on the model's output.

    `has_final_activation` is whether the model ends in a softmax or a sigmoid. `batch_size` is that of the
    traced batch, which may exceed the example's. `task_name` is the user's `task=`.
    """
    class_dim = loss.find_class_dim() or 1
    labels = unflatten_labels(loss.recover_labels(class_dim), batch_size)
    example = replace(example, labels=labels, ignore_index=loss.ignore_index, activation=loss.activation)
    label_key = next((key for key, tensor in batch_tensors.items() if has_same_values(tensor, labels)), None)
    template = OutputSpec(FEATURES_TASK, "loss", label_key, loss.family, class_dim)
    if task_name:
        return _build_spec(task_name, example, template)

    has_probability_output = has_final_activation or loss.activation == "sigmoid"
    if loss.family == "softmax":
        task_name = _infer_softmax_task(example, class_dim)
    elif _is_reconstruction_target(labels, example.inputs.main_tensor):
        task_name = "regression"
    elif (
        loss.family == "sigmoid"
        and label_key is None
        and len(example.squeezed_shape) == 1
        and _has_class_indices(batch_tensors, batch_size)
    ):
        require(
            _is_distribution(labels.round()),
            "The loss's target encodes one class label in several outputs, as in ordinal regression.",
        )
        task_name = "multiclass"
    elif loss.family == "sigmoid" or (_is_binary(labels) and has_probability_output):
        task_name = _infer_sigmoid_task(example)
    elif labels.ndim == 2 and _is_binary(labels) and _is_distribution(labels):
        task_name = "multiclass"
    else:
        task_name = "regression"
    return _build_spec(task_name, example, template)


def list_candidate_specs(
    example: TaskExample, template: OutputSpec, task_name: str | None
) -> list[OutputSpec]:
    """Return `template` with each task that accepts the example's labels, the most likely first.

    With a `task_name`, only that task is tried. Raise the first `SetupError` if no task accepts the labels.
    """
    labels = example.labels
    candidates: list[_TaskCandidate]
    if labels is None:
        candidates = [infer_classification_task, _infer_sigmoid_task, "regression"]
    elif labels[0].numel() != example.outputs.numel() // len(example.inputs):
        candidates = [infer_classification_task]
    else:
        candidates = _list_elementwise_tasks(labels)
        template = replace(template, has_signed_labels=labels.unique().tolist() == [-1, 1])
    if task_name:
        candidates = [task_name]

    specs = []
    first_error = None
    for candidate in candidates:
        try:
            name = candidate if isinstance(candidate, str) else candidate(example)
            has_signed_labels = template.has_signed_labels and name != "regression"
            specs.append(_build_spec(name, example, replace(template, has_signed_labels=has_signed_labels)))
        except SetupError as error:
            first_error = first_error or error
    if first_error and not specs:
        raise first_error
    return specs


def select_output_spec(
    specs: Sequence[OutputSpec], example: TaskExample, losses: Sequence[TracedLoss], is_user_specified: bool
) -> OutputSpec:
    """Return the most likely of `specs`, for an output that neither a loss nor a gradient has verified.

    `losses` are all those of the step, on any tensor. `is_user_specified` is whether the user passed
    `unpack=` or `forward=`. Raise a `SetupError` if the choice is ambiguous or contradicts a loss.
    """
    labels = example.labels
    default_spec = specs[0]
    if labels is None:
        return default_spec
    label_losses = [loss for loss in losses if has_same_values(labels.flatten(), loss.target.flatten())]
    label_losses.sort(key=lambda loss: loss.family == "regression")
    for loss, spec in product(label_losses, specs):
        if _is_loss_compatible(loss, spec.task):
            return spec
    is_classifier = default_spec.task.has_distribution
    has_loss_of_same_kind = any((loss.family != "regression") == is_classifier for loss in losses)
    require(
        is_user_specified or not has_loss_of_same_kind,
        "The step transforms the output or the labels before its loss.",
    )
    task_options = " or ".join(f"`task={spec.task.name!r}`" for spec in specs)
    require(
        len(specs) == 1 or _is_binary(labels) or _is_distribution(labels),
        f"The labels are valid for {task_options}, and the step has no loss that distinguishes these.",
    )
    return default_spec


def is_unscaled_regression(example: TaskExample) -> bool:
    """Return whether the output predicts the labels with a high R² that no affine map would improve much."""
    if example.labels is None:
        return False
    predictions = example.outputs.detach().cpu().flatten().double()
    labels = example.labels.cpu().flatten()[: len(predictions)].double()
    r2 = 1 - (predictions - labels).square().mean() / labels.var()
    rescaled_r2 = float(torch.corrcoef(torch.stack([predictions, labels]))[0, 1] ** 2)
    min_r2 = max(_MIN_UNSCALED_R2, rescaled_r2 - _MAX_R2_GAIN_FROM_RESCALING)
    return len(predictions) >= _MIN_R2_SAMPLE_COUNT and bool(r2 > min_r2)


def _build_spec(task_name: str, example: TaskExample, template: OutputSpec) -> OutputSpec:
    """Return `template` with the named task. Raise a `SetupError` if that task rejects the example."""
    task = TASKS[task_name].from_example(example)
    if example.labels is None:
        return replace(template, task=task)
    spec = replace(template, task=task.update_from_labels(example.labels))
    if task.is_prediction:
        spec.convert_labels(example.labels)  # validates them
    return spec


def _list_elementwise_tasks(labels: Tensor) -> list[_TaskCandidate]:
    """Return the candidates for `labels` that have one value for each element of the output."""
    values = labels.nan_to_num(0)
    are_probabilities = values.min() >= 0 and values.max() <= 1
    candidates: list[_TaskCandidate] = []
    if are_probabilities and _is_distribution(labels):
        candidates.append(infer_classification_task)
    if are_probabilities or _is_binary(labels):
        candidates.append(_infer_sigmoid_task)
    return [*candidates, "regression"]


def _infer_softmax_task(example: TaskExample, class_dim: int) -> str:
    """Return the name of the task for a softmax over `class_dim` of the example's output."""
    if example.outputs.ndim > 2 and len(example.squeezed_shape) > 1:
        return "tokens" if class_dim == example.outputs.ndim - 1 else "segmentation"
    return infer_classification_task(example)


def _infer_sigmoid_task(example: TaskExample) -> str:
    """Return the name of the task for an elementwise sigmoid of the example's output."""
    output_shape = example.squeezed_shape
    input_shape = example.inputs.main_tensor.shape
    if len(output_shape) > 1:
        is_single_mask = output_shape == [size for size in input_shape[2:] if size > 1]
        if is_single_mask or example.inputs.is_text:
            return infer_classification_task(example)
        return "multilabel"
    require(
        not (example.inputs.is_text and output_shape == [input_shape[1]]),
        "The model has as many outputs as this text has tokens. Pass `task='tokens'` or `task='multilabel'`.",
    )
    return "multilabel" if output_shape else "multiclass"


def _is_loss_compatible(loss: TracedLoss, task: Task) -> bool:
    if loss.family == "softmax":
        has_same_class_count = task.outputs in loss.prediction_shape[1:2]
        return task.has_distribution and task.name != "multilabel" and has_same_class_count
    if loss.family == "sigmoid":
        return task.name == "multilabel" or (task.has_distribution and task.outputs == 1)
    return task.name == "regression"


def _is_reconstruction_target(labels: Tensor, inputs: Tensor) -> bool:
    """Return whether the first `labels` equal `inputs`, as an autoencoder's do."""
    if labels[0].numel() <= 1:
        return False
    return is_close(labels[: len(inputs)].flatten(), inputs.flatten(), _RECONSTRUCTION_TOLERANCE)


def _is_binary(labels: Tensor) -> bool:
    values = labels.cpu().float().nan_to_num(0)
    return bool(torch.isin(values, values.new_tensor(_BINARY_LABEL_VALUES)).all())


def _is_distribution(labels: Tensor) -> bool:
    """Return whether `labels` sum to 1 along dimension 1 or the last, as one-hot and soft labels do."""
    class_dims = [dim for dim in (1, -1) if labels.ndim > 1 and labels.shape[dim] > 1]
    return any(((labels.float().sum(dim) - 1).abs() < PROBABILITY_SUM_TOLERANCE).all() for dim in class_dims)


def _has_class_indices(batch_tensors: Mapping[str, Tensor], batch_size: int) -> bool:
    """Return whether the batch's labels are one integer for each input."""
    label_key = find_label_key({key: tensor for key, tensor in batch_tensors.items() if key != "0"})
    labels = batch_tensors.get(label_key or "")
    return labels is not None and labels.numel() == batch_size and not labels.is_floating_point()
