"""The loss of the training steps' own logits, which shows how well the model fits its training data.

The value that `training_step` returns may be scaled, summed or of another kind, so it is not used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.adapter.batch_unpacking import get_batch_tensors
from lightning_noisegrad.adapter.call_interception import intercept_calls
from lightning_noisegrad.adapter.gradient_tracer import should_trace_step
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.step_tracer import extract_candidate_outputs
from lightning_noisegrad.data.tensor_ops import clone_as_base_tensor
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.model.logit_extraction import INVERSE_ACTIVATIONS

# Every step is sampled until this many rows are counted. After that, only those of `should_trace_step` are.
_MIN_ROW_COUNT = 256
_MAX_VALUES_PER_STEP = 2**18


class TrainingLossMeter:
    """Copies the logits and labels of a few training steps, on their device, between two evaluations."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._samples: list[tuple[Tensor, Tensor]] = []
        self._row_count = 0

    def should_sample(self, adapter: ModelAdapter, step_count: int) -> bool:
        """`step_count` is the number of the coming step since the last evaluation, from 1."""
        source = adapter.logit_source
        if source is None or source.activation is None or adapter.output_spec.label_key is None:
            return False
        if self._row_count >= _MIN_ROW_COUNT and not should_trace_step(step_count):
            return False
        return lightning_internals.can_intercept_calls(self._module, source.module_name)

    @contextmanager
    def sample_step(self, adapter: ModelAdapter, batch: Any) -> Iterator[None]:
        """Record the model's first output in the training step that runs inside this block."""
        source = adapter.logit_source
        assert source is not None
        labels = get_batch_tensors(batch).get(adapter.output_spec.label_key or "")
        expected_sample_count = len(self._samples) + 1
        self._row_count += _MIN_ROW_COUNT if labels is None else len(labels)

        def record_output(name: str, result: Any) -> None:
            outputs = extract_candidate_outputs(result).get(source.output_key)
            if labels is None or outputs is None or len(self._samples) == expected_sample_count:
                return
            if 0 < len(outputs) == len(labels):
                row_count = max(1, _MAX_VALUES_PER_STEP // max(1, outputs[0].numel()))
                self._samples.append(
                    (clone_as_base_tensor(outputs[:row_count]), clone_as_base_tensor(labels[:row_count]))
                )

        modules = {source.module_name: self._module.get_submodule(source.module_name)}
        with intercept_calls(modules, lambda name, arguments: None, record_output):
            yield

    def clear_samples(self) -> None:
        """Discard the steps that have been sampled."""
        self._samples = []
        self._row_count = 0

    def compute_loss_totals(self, adapter: ModelAdapter | None) -> Tensor:
        """Return the sum of the losses and the number of labels of the steps that `adapter` has sampled."""
        totals = torch.zeros(2, dtype=torch.float64)
        if (
            adapter is None
            or not adapter.task.is_prediction
            or adapter.logit_source is None
            or adapter.logit_source.activation is None
        ):
            return totals
        invert_activation = INVERSE_ACTIVATIONS[adapter.logit_source.activation]
        try:
            for outputs, labels in self._samples:
                logits = adapter.task.to_logits(invert_activation(outputs.cpu().float()), len(outputs), None)
                totals += adapter.task.sum_losses(logits, adapter.output_spec.convert_labels(labels.cpu()))
        except (ValueError, RuntimeError, IndexError) as error:  # training has other outputs or labels
            log_fallback("The fit to the training data is unknown", error)
            return torch.zeros_like(totals)
        return totals
