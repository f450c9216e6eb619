"""Representing any inputs as floating-point features that an explainer can differentiate."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from lightning_noisegrad.attribution.embedding_lookups import EmbeddingLookupMode, LookupsComplete
from lightning_noisegrad.attribution.explainers import Explainer, ExplainerInput
from lightning_noisegrad.attribution.gradcam import SpatialLayout, select_default_layer
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.spatial_ops import infer_channel_dim, to_channels_first
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.errors import UnsupportedError
from lightning_noisegrad.model.spatial_layers import SpatialLayer, find_spatial_layers
from lightning_noisegrad.tasks.task_runner import TaskRunner

_FLOAT_CAST_TOLERANCE = 1e-4


class DifferentiableInputs:
    """Maps inputs that are structured like `inputs` to features, and attributions of the features back.

    The features are, in this order: the floating-point tensors and the uint8 images cast to floats; and the
    embeddings of the integer ids, one tensor for each lookup.
    """

    def __init__(self, runner: TaskRunner, inputs: Inputs) -> None:
        self.runner = runner
        self.inputs = inputs
        lookups = EmbeddingLookupMode()
        if not all(tensor.is_floating_point() for tensor in inputs.tensors):
            runner.compute_logits(inputs[:1], lookups.track_inputs)
        # For each feature, the index of its tensor in `inputs`.
        self._embedded_indices = lookups.input_indices
        self._float_indices = [index for index in range(len(inputs.tensors)) if self._can_be_float(index)]
        if not (self._float_indices or self._embedded_indices):
            raise UnsupportedError(
                "There is nothing to attribute: the inputs are integers that reach no embedding. Convert "
                "them to floats before the model."
            )

    @cached_property
    def spatial_layout(self) -> SpatialLayout:
        """The layout of the main input tensor's feature or, if it has none, of the first feature."""
        input_indices = [*self._float_indices, *self._embedded_indices]
        main_index = self.inputs.main_index
        feature_index = input_indices.index(main_index) if main_index in input_indices else 0
        tensor = self.inputs.tensors[input_indices[feature_index]]
        if feature_index >= len(self._float_indices):
            return SpatialLayout(feature_index, -1, tuple(tensor.shape[1:]), is_embedding=True)
        if tensor.ndim < 3:  # a vector may be a signal without a channel dimension
            return SpatialLayout(feature_index, None, tuple(tensor.shape[1:]), is_embedding=False)
        size = tuple(to_channels_first(tensor).shape[2:])
        return SpatialLayout(feature_index, infer_channel_dim(tensor), size, is_embedding=False)

    @cached_property
    def spatial_layers(self) -> list[SpatialLayer]:
        """The layers whose outputs have positions that correspond to those of the input."""
        return find_spatial_layers(self.runner, self.inputs[:1], self.spatial_layout.size)

    @property
    def default_layer(self) -> SpatialLayer | None:
        """The layer that Grad-CAM uses, or None if no layer has a spatial output."""
        return select_default_layer(self.spatial_layers, self.runner)

    @property
    def has_embeddings(self) -> bool:
        """Whether any input tensor is attributed through its embeddings."""
        return bool(self._embedded_indices)

    def attribute_inputs(
        self,
        explainer: Explainer,
        compute_logits: Callable[..., Tensor],
        inputs: Inputs,
        targets: Inputs,
        path_offsets: Tensor | None,
        max_copies: int,
    ) -> list[Tensor]:
        """Return one attribution for each tensor of `inputs`, summed over the width of its embeddings.

        If `explainer` returns several sets of attributions, the results are concatenated in its order.

        Args:
            compute_logits: Maps `(inputs, *hooks)` to logits, under the noisy weights.
            targets: The result of `build_targets` for the rows of `inputs`.
            path_offsets: See `ExplainerInput`.
            max_copies: See `ExplainerInput`.
        """
        float_count = len(self._float_indices)

        def compute_class_scores(features: Sequence[Tensor], rows: Tensor | None) -> Tensor:
            if rows is None:
                copy_count = len(features[0]) // len(inputs)
                row_inputs = inputs.tile(copy_count)
                row_targets = targets.tile(copy_count)
            else:
                row_inputs = inputs[rows]
                row_targets = targets[rows]
            tensors = list(row_inputs.tensors)
            for index, feature in zip(self._float_indices, features, strict=False):
                tensors[index] = feature
            hooks = [EmbeddingLookupMode(features[float_count:]).track_inputs] if self.has_embeddings else []
            logits = compute_logits(inputs.replace_tensors(tensors), *hooks)
            _, clean_predictions, _ = row_targets.tensors
            return self.runner.task.compute_target_logits(logits, clean_predictions)

        float_features = [inputs.tensors[index].to(self.runner.dtype) for index in self._float_indices]
        features = (*float_features, *self._record_embeddings(compute_logits, inputs))
        target_classes, _, input_rows = targets.tensors
        explainer_input = ExplainerInput(
            compute_class_scores, features, target_classes, path_offsets, max_copies, input_rows
        )
        with torch.enable_grad():
            feature_attributions = [attribution.detach() for attribution in explainer(explainer_input)]

        attributions = []
        for start in range(0, len(feature_attributions), len(features)):
            one_set = feature_attributions[start : start + len(features)]
            attributions += self._map_to_input_tensors(one_set, inputs)
        return attributions

    def _map_to_input_tensors(self, feature_attributions: list[Tensor], inputs: Inputs) -> list[Tensor]:
        """Return an attribution for each tensor of `inputs`. A tensor without a feature gets zeros."""
        by_index = dict(zip(self._float_indices, feature_attributions, strict=False))
        embedding_attributions = feature_attributions[len(self._float_indices) :]
        for index, attribution in zip(self._embedded_indices, embedding_attributions, strict=True):
            by_index[index] = by_index.get(index, 0) + attribution.sum(-1)
        return [
            by_index[index] if index in by_index else tensor.new_zeros(tensor.shape, dtype=self.runner.dtype)
            for index, tensor in enumerate(inputs.tensors)
        ]

    def _record_embeddings(self, compute_logits: Callable[..., Tensor], inputs: Inputs) -> list[Tensor]:
        if not self.has_embeddings:
            return []
        lookups = EmbeddingLookupMode(expected_count=len(self._embedded_indices))
        with suppress(LookupsComplete):
            compute_logits(inputs, lookups.track_inputs)
        return lookups.embeddings

    def _can_be_float(self, index: int) -> bool:
        """Return whether the input tensor `index` is a float, or a uint8 image that can be cast to one."""
        tensor = self.inputs.tensors[index]
        if tensor.is_floating_point():
            return True
        if index in self._embedded_indices or tensor.dtype != torch.uint8 or tensor.ndim < 3:
            return False
        row = self.inputs[:1]
        tensors = list(row.tensors)
        tensors[index] = tensors[index].float()
        float_logits = self.runner.compute_logits(row.replace_tensors(tensors))
        return is_close(float_logits, self.runner.compute_logits(row), _FLOAT_CAST_TOLERANCE)
