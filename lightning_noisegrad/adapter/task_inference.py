"""Inference of the `OutputSpec` from the most reliable information: a loss, gradients, or the labels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_noisegrad.adapter.batch_unpacking import get_batch_tensors
from lightning_noisegrad.adapter.call_inference import has_downstream_layers
from lightning_noisegrad.adapter.call_spec import has_same_values
from lightning_noisegrad.adapter.gradient_checks import select_output_gradients, verify_output_spec
from lightning_noisegrad.adapter.gradient_tracer import OutputGradient
from lightning_noisegrad.adapter.label_inference import find_label_key
from lightning_noisegrad.adapter.loss_tracer import TracedLoss
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.adapter.output_selection import check_is_whole_prediction
from lightning_noisegrad.adapter.output_spec import FEATURES_TASK, OutputSpec
from lightning_noisegrad.adapter.spec_candidates import (
    infer_spec_from_loss,
    is_unscaled_regression,
    list_candidate_specs,
    select_output_spec,
)
from lightning_noisegrad.adapter.step_tracer import CallOutput, StepTracer
from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.tasks.task import TaskExample


@dataclass(frozen=True)
class TaskInferenceContext:
    """The observations of one batch from which the task is inferred."""

    example: TaskExample  # the first inputs of the batch, with all the labels that `unpack` returns
    batch: Any
    batch_size: int
    has_final_activation: bool  # whether the model ends in a softmax or a sigmoid
    has_prepared_inputs: bool  # whether the step computes the model's inputs itself
    step: StepTracer | None
    traced_output: CallOutput | None  # the output in `step` that matches the example's
    gradient_history: Sequence[Sequence[OutputGradient]]

    def infer_output_spec(self, options: AdapterOptions) -> tuple[OutputSpec, bool]:
        """Return the spec, and whether it is final, so that more training gradients cannot change it.

        A loss on the output decides, or else `options.task`, or else the training gradients, or else the
        labels. Raise a `SetupError` with the reason if the output cannot be confirmed as a prediction.
        """
        if options.task == "features":
            return OutputSpec(FEATURES_TASK), True
        batch_tensors = get_batch_tensors(self.batch)
        if self.step and self.traced_output and not options.forward:
            check_is_whole_prediction(self.step, self.traced_output)

        loss = self._find_prediction_loss()
        if loss and not options.unpack:
            loss_spec = infer_spec_from_loss(
                self.example, loss, batch_tensors, self.has_final_activation, self.batch_size, options.task
            )
            return loss_spec, True

        example, template = self._find_default_labels(batch_tensors)
        if options.task:
            return list_candidate_specs(example, template, options.task)[0], True

        is_user_specified = bool(options.unpack or options.forward)
        spec = self._infer_from_gradients(example, template, batch_tensors, is_user_specified)
        if spec:
            # For a regression, rescaled labels may become apparent only later in training.
            return spec, spec.task.has_distribution

        specs = list_candidate_specs(example, template, None)
        require(
            is_user_specified or not self._has_downstream_layers(),
            "The step applies further layers to this output. Pass a `forward=` that includes them.",
        )
        losses = self.step.losses if self.step else []
        return select_output_spec(specs, example, losses, is_user_specified), False

    def _find_prediction_loss(self) -> TracedLoss | None:
        """Return a loss on the whole output, or None."""
        if not (self.step and self.traced_output):
            return None
        losses = [loss for loss in self.step.find_losses(*self.traced_output) if loss.find_class_dim()]
        # Prefer a classification loss, because a classifier may also log a squared error.
        return min(losses, key=lambda loss: loss.family == "regression", default=None)

    def _has_downstream_layers(self) -> bool:
        if not (self.step and self.traced_output):
            return False
        return has_downstream_layers(self.traced_output[0], self.step, self.batch)

    def _find_default_labels(self, batch_tensors: Mapping[str, Tensor]) -> tuple[TaskExample, OutputSpec]:
        """Return the example with the most likely labels, and a spec template that locates them."""
        if self.has_prepared_inputs:  # then `unpack` does not see the batch, and returns no labels
            later_items = list(batch_tensors.items())[1:]
            candidates = {key: tensor for key, tensor in later_items if len(tensor) == self.batch_size}
            label_key = find_label_key(candidates, self.example.outputs)
            example = replace(self.example, labels=batch_tensors.get(label_key or ""))
            return example, OutputSpec(FEATURES_TASK, "batch", label_key)
        labels = self.example.labels
        matching_keys = (
            key
            for key, tensor in batch_tensors.items()
            if labels is not None and has_same_values(tensor, labels)
        )
        return self.example, OutputSpec(FEATURES_TASK, "unpack", next(matching_keys, None))

    def _infer_from_gradients(
        self,
        example: TaskExample,
        template: OutputSpec,
        batch_tensors: Mapping[str, Tensor],
        is_user_specified: bool,
    ) -> OutputSpec | None:
        """Return the first spec that the training gradients verify, or None if they are inconclusive.

        Raise a `SetupError` if they contradict every spec, unless the user passed `unpack=` or `forward=`.
        """
        module_name = self.traced_output[0].name if self.traced_output else ""
        gradients = select_output_gradients(module_name, example.outputs, self.gradient_history)
        if not gradients:
            return None
        alternative_labels = {} if is_user_specified else batch_tensors
        is_inconclusive = False
        for spec, spec_example in self._iter_candidates(example, template, alternative_labels, gradients):
            is_verified = verify_output_spec(spec, gradients)
            if is_verified or (spec.task.name == "regression" and is_unscaled_regression(spec_example)):
                return spec
            is_inconclusive |= is_verified is None
        require(
            is_user_specified or is_inconclusive,
            "The training gradients at the output do not match any labels in the batch.",
        )
        return None

    def _iter_candidates(
        self,
        example: TaskExample,
        template: OutputSpec,
        alternative_labels: Mapping[str, Tensor],
        gradients: Sequence[OutputGradient],
    ) -> Iterator[tuple[OutputSpec, TaskExample]]:
        """Yield each candidate spec with its labelled example.

        The default labels come first, if there are any. `alternative_labels`, such as an autoencoder's input,
        follow.
        """
        label_choices = [
            (replace(example, labels=tensor), OutputSpec(FEATURES_TASK, "batch", key))
            for key, tensor in alternative_labels.items()
            if key != template.label_key and len(tensor) == self.batch_size and tensor.numel()
        ]
        if example.labels is None:
            label_choices.append((example, template))
        else:
            label_choices.insert(0, (example, template))
        prefers_softmax = self.has_final_activation or all(record.is_softmax_gradient for record in gradients)
        for labelled_example, label_template in label_choices:
            with suppress(SetupError):  # no task accepts these labels
                specs = list_candidate_specs(labelled_example, label_template, None)
                if not prefers_softmax:  # multilabel data with one tag for each input looks one-hot
                    specs.sort(key=lambda spec: spec.task.name != "multilabel")
                for spec in specs:
                    yield spec, labelled_example
