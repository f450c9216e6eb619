"""A model and its detector as one plain module, which can be exported, compiled or cast."""

import os
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lightning_noisegrad.detection.acceptance import ACCEPTANCE_FPR, compute_log_odds
from lightning_noisegrad.detection.feature_pooling import FeaturePooling
from lightning_noisegrad.detection.fitted_module import FittedModule
from lightning_noisegrad.detection.scores import SCORES
from lightning_noisegrad.detection.selective_risk import Certificate
from lightning_noisegrad.errors import FailureLog
from lightning_noisegrad.model.default_forward import call_model
from lightning_noisegrad.model.function_modes import InterceptMode, call_with_upcast
from lightning_noisegrad.model.logit_extraction import LogitExtractor
from lightning_noisegrad.model.precision import disable_autocast
from lightning_noisegrad.serving.fitted_score import FittedScore
from lightning_noisegrad.serving.model_copy import copy_model_for_inference
from lightning_noisegrad.serving.onnx_export import compute_threshold, export_onnx
from lightning_noisegrad.serving.shape_checks import (
    check_batch_dimension,
    describe_size_mismatch,
    get_row_shapes,
)
from lightning_noisegrad.tasks.task import Task
from lightning_noisegrad.torch_internals import tree_map

_HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
_ONNX_DTYPES = frozenset({torch.float16, torch.float32})  # onnxruntime lacks most kernels for the others.


class ServingModule(nn.Module):
    """Maps inputs to `(logits, unusualness)` in one forward pass. A `certificate` adds `is_accepted`.

    It has its own copy of the weights, and always stays in eval mode. Half-precision weights are upcast to
    float32, in which the reference scores were computed. Floating-point inputs are cast to the weights'
    dtype, also after a later cast such as `half()`.
    """

    def __init__(
        self, fitted: FittedScore, reference_scores: Tensor, certificate: Certificate | None
    ) -> None:
        super().__init__()
        self.model, self._forward = copy_model_for_inference(fitted.model, fitted.forward or call_model)
        self._is_upcast = bool(_get_weight_dtypes(self.model) & _HALF_DTYPES)
        if self._is_upcast:
            self.model.float()
        self._metadata = {key: fitted.metadata.get(key) for key in ("inputs", "class_names")}
        self._metadata["preprocessing"] = fitted.stored_preprocessing.describe_for_export()
        self._failure_log = FailureLog()
        self._checked_row_shapes: Any = None
        self._logit_extractor = LogitExtractor(fitted.metadata["output"]["ending"])
        self._task = cast(Task, fitted.task)
        self._score_name = fitted.name
        self._certificate = certificate
        self._flag_threshold = compute_threshold(len(reference_scores), ACCEPTANCE_FPR)
        self._pooling = fitted.scorer.pooling or FeaturePooling({}, None)
        self.fits = nn.ModuleList(map(deepcopy, fitted.fits.values()))
        self.reference = FittedModule([], {"scores": reference_scores.float()})
        for module in self.modules():
            module.training = False
            if isinstance(module, nn.TransformerEncoder):  # The pooling hooks cannot read nested tensors.
                module.use_nested_tensor = False
        for name in self._pooling.layers:
            hook = partial(self._pooling.record_layer_input, name)
            self.model.get_submodule(name).register_forward_pre_hook(hook)

    def forward(self, inputs: Any = None, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Return the model's logits, each input's unusualness in [0, 1] and, if certified, `is_accepted`.

        The model's arguments are given as they are, or as one tuple or dict.
        """
        if inputs is None:
            inputs = kwargs
        elif args:
            inputs = (inputs, *args)
        elif not isinstance(inputs, (Tensor, tuple, list, dict)):
            inputs = dict(inputs)  # such as a tokenizer's output
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            self._check_shapes(inputs)
        dtype = next(weight.dtype for weight in self.model.parameters() if weight.is_floating_point())
        cast_leaf = partial(_cast_float_tensor, dtype)
        inputs = cast_leaf(inputs) if isinstance(inputs, Tensor) else tree_map(cast_leaf, inputs)
        table: dict[str, Tensor] = {}
        batch_size = self._pooling.start_pass(inputs, table)
        # A model that was trained in half precision may cast to that dtype in its `forward`.
        with InterceptMode(partial(call_with_upcast, dtype)) if self._is_upcast else nullcontext():
            outputs = self._logit_extractor(lambda: self._forward(self.model, inputs))
        logits = self._task.to_logits(outputs, batch_size, inputs).float()
        with disable_autocast(logits.device):
            unusualness = self._compute_quantile_ranks(self._compute_scores(logits, table))
            if self._certificate is None:
                return outputs, unusualness
            is_accepted = compute_log_odds(logits) > self._certificate.threshold
        if self._flag_threshold is not None:
            is_accepted = is_accepted & (unusualness <= self._flag_threshold)
        return outputs, unusualness, is_accepted

    def to_onnx(self, path: str | os.PathLike, example: Any) -> list[str]:
        """Export to ONNX with the outputs of `forward`, and return the written paths.

        The batch size, the length of token sequences and each dimension that varied in the reference are
        dynamic. Floating-point inputs are float32. The weights are float16 after `half()`, and else float32.

        Args:
            path: A local path or an fsspec URL. Weights above 2 GB go to a second file, `<path>.data`.
            example: A batch of one or more inputs: a tensor, a tuple, or a dict such as a tokenizer's.
        """
        module = self
        if not _get_weight_dtypes(self.model) <= _ONNX_DTYPES:
            module, _ = copy_model_for_inference(self, None)
            module.model.float()
        reference_count = len(cast(Tensor, self.reference.scores))
        return export_onnx(module, path, example, self._metadata, reference_count, self._certificate)

    def half(self) -> Self:
        """Cast the weights to float16. A LightningModule updates its `dtype` only in its own `half`."""
        self.model.half()
        return self

    def train(self, mode: bool = True) -> Self:
        """Do nothing, since the reference scores apply only in eval mode."""
        return self

    def _check_shapes(self, inputs: Any) -> None:
        """Check the shapes of `inputs`, unless its rows have the shapes that the latest check accepted."""
        row_shapes = get_row_shapes(inputs)
        if row_shapes is not None and row_shapes == self._checked_row_shapes:
            return
        check_batch_dimension(self._metadata["inputs"], inputs)
        message = describe_size_mismatch(self._metadata["inputs"], inputs)
        if message:
            self._failure_log.warn_once(message, message)
        self._checked_row_shapes = row_shapes

    def _compute_scores(self, logits: Tensor, table: dict[str, Tensor]) -> Tensor:
        """Return the OOD scores, from the `logits` and the pooled features in `table`."""
        score_function = SCORES[self._score_name].function
        if score_function:
            return score_function(self._task.build_distribution(logits)).to(logits)
        table["_centered_energy"] = self._task.compute_centered_energy(logits)
        for fit in self.fits:
            table.update(fit(table))
        return table[self._score_name]

    def _compute_quantile_ranks(self, scores: Tensor) -> Tensor:
        """Return the fraction of reference scores below each score, and 1 for NaN."""
        return 1 - (cast(Tensor, self.reference.scores) >= scores[:, None]).float().mean(1)


def _get_weight_dtypes(model: nn.Module) -> set[torch.dtype]:
    return {weight.dtype for weight in model.parameters() if weight.is_floating_point()}


def _cast_float_tensor(dtype: torch.dtype, leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype != dtype:
        return leaf.to(dtype)
    return leaf
