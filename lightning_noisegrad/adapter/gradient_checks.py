"""Verification of a candidate `OutputSpec` against the gradients that training sent into the output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_noisegrad.adapter.gradient_tracer import OutputGradient
from lightning_noisegrad.adapter.output_spec import OutputSpec
from lightning_noisegrad.errors import SetupError

_MIN_STEP_COUNT = 2
_MIN_LABEL_COUNT = 16
# A wrong spec matches at most half of the labels. With mixup, a correct one does not match all.
_MIN_CLASSIFICATION_MATCH_RATE = 0.8
_MIN_REGRESSION_MATCH_RATE = 0.7
# Each class that has enough labels must reach this match rate. It detects a lookup that swaps two classes.
_MIN_CLASS_MATCH_RATE = 0.25
_MIN_CLASS_LABEL_COUNT = 4
# Under mixup, a whole step's gradients may mismatch its labels. So with enough steps and labels,
# only the half with the highest match rates counts.
_MIN_STEP_COUNT_FOR_TRIMMING = 4
_MIN_LABELS_PER_STEP_FOR_TRIMMING = 8


def select_output_gradients(
    module_name: str, model_output: Tensor, history: Sequence[Sequence[OutputGradient]]
) -> list[OutputGradient]:
    """Return one gradient for each step in `history` that has an output shaped like `model_output`.

    Prefer the gradient at `module_name`, and else the one nearest the loss. With too few steps, return none.
    """
    selected = []
    for step_gradients in history:
        compatible = [
            record for record in step_gradients if _has_compatible_shape(record.output, model_output)
        ]
        if compatible:
            selected.append(min(compatible, key=lambda record: record.module_name != module_name))
    return selected if len(selected) >= _MIN_STEP_COUNT else []


def verify_output_spec(spec: OutputSpec, gradients: Sequence[OutputGradient]) -> bool | None:
    """Return whether `gradients` are those of a loss for `spec`, or None if there are too few labels.

    If the training batches lack `spec.label_key`, any of their tensors may be the labels.
    """
    candidate_keys = gradients[0].label_candidates.keys()
    if spec.label_key is not None and spec.label_key in candidate_keys:
        return _verify_label_key(spec, spec.label_key, gradients)
    results = [_verify_label_key(spec, key, gradients) for key in candidate_keys]
    # A softmax gradient suffices, because distillation needs no labels.
    is_softmax = spec.task.has_distribution and all(record.is_softmax_gradient for record in gradients)
    if is_softmax or any(results):
        return True
    return None if None in results else False


def _verify_label_key(spec: OutputSpec, label_key: str, gradients: Sequence[OutputGradient]) -> bool | None:
    task = spec.task
    step_results = []  # (matches, class indices) for each step
    try:
        for record in gradients:
            labels = spec.convert_labels(record.label_candidates[label_key])
            step_results.append(task.check_gradient_matches_labels(record.output, record.gradient, labels))
    except SetupError, RuntimeError, IndexError, KeyError:  # the tensor is not valid labels for this task
        return False
    if task.has_distribution:
        step_results = _trim_worst_steps(step_results)
    matches, class_indices = (torch.cat(column) for column in zip(*step_results, strict=True))
    if len(matches) < _MIN_LABEL_COUNT:
        return None
    label_counts = class_indices.bincount()
    match_counts = class_indices.bincount(matches.float())
    is_class_mismatched = (label_counts >= _MIN_CLASS_LABEL_COUNT) & (
        match_counts < _MIN_CLASS_MATCH_RATE * label_counts
    )
    min_match_rate = _MIN_CLASSIFICATION_MATCH_RATE if task.has_distribution else _MIN_REGRESSION_MATCH_RATE
    return bool(matches.float().mean() >= min_match_rate and not is_class_mismatched.any())


def _trim_worst_steps(step_results: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Return the half of `step_results` with the higher match rates, or all if there is too little data."""
    if len(step_results) < _MIN_STEP_COUNT_FOR_TRIMMING:
        return step_results
    if min(len(matches) for matches, _ in step_results) < _MIN_LABELS_PER_STEP_FOR_TRIMMING:
        return step_results
    by_match_rate = sorted(step_results, key=lambda result: float(result[0].float().mean()))
    return by_match_rate[len(step_results) // 2 :]


def _has_compatible_shape(training_output: Tensor, validation_output: Tensor) -> bool:
    """Return whether both can come from one module. Image sizes and sequence lengths may differ."""
    training_shape = training_output.shape
    validation_shape = validation_output.shape
    if training_shape[1:].numel() == validation_shape[1:].numel():
        return True
    are_dense = len(training_shape) == len(validation_shape) > 2
    return are_dense and any(training_shape[dim] == validation_shape[dim] for dim in (1, -1))
