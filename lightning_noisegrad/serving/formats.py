"""Reading the saved state of a detector. One of an earlier format keeps the scores that it had."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.novelty import (
    MIN_SQUARED_DISTANCE,
    NoveltyScore,
    get_feature_blocks,
    standardize,
)
from lightning_noisegrad.detection.scores import SCORES
from lightning_noisegrad.errors import check_format_version
from lightning_noisegrad.model.compiled_names import build_name_translator, list_module_names

FORMAT = 5

_NEIGHBOR_COUNT = 5

# Format 4 attenuates its direction and norm components, and gives them an extra slope above a z-score.
_SHIFT_WEIGHT = 0.6
_SHIFT_OFFSET_PER_COLLAPSE = 2
_SHIFT_HINGE_Z_SCORE = 3
_SHIFT_HINGE_SLOPE = 2


def upgrade_detector_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the extra state of a detector of any format, with all the entries of the current format."""
    check_format_version(state, FORMAT, "This detector")
    defaults = dict.fromkeys(
        ("output", "pooling", "task", "inputs", "known", "class_names", "pipeline", "model_answer")
    )
    # In format 1, weights behind a gradient barrier did not contribute to the reference scores.
    state = {"reconnect": False, "acceptance": None, **defaults, **state}
    if state["output"] and not state["task"]:  # Format 2 supported only this task.
        state["task"] = "multiclass", {"outputs": state["output"]["outputs"]}
    return state


def translate_module_names(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return the upgraded `state` with the module names of `model`, whichever of the two was compiled."""
    translate_name = build_name_translator(list_module_names(model))
    state = dict(state)
    if state["pooling"]:
        layers = {translate_name(name): batch_dim for name, batch_dim in state["pooling"]["layers"].items()}
        state["pooling"] = {**state["pooling"], "layers": layers}
    if state.get("novelty"):
        layer_names = [translate_name(name) for name in state["novelty"]["columns"]]
        state["novelty"] = {**state["novelty"], "columns": layer_names}
    call = (state["output"] or {}).get("call")
    if isinstance(call, dict) and "path" in call:
        call = {**call, "path": tuple(translate_name(name) for name in call["path"])}
        state["output"] = {**state["output"], "call": call}
    return state


def restore_fitted_score(name: str, saved: Mapping[str, Any]) -> Any:
    """Return the fitted module of the score `name` from its `saved` dict."""
    tensor_names = saved.get("tensors", ())
    if "bank" in tensor_names:
        return _NoveltyWithBank.from_dict(saved)
    if "collapse" in tensor_names:
        return NoveltyWithCollapse.from_dict(saved)
    return SCORES[name].fitted_class.from_dict(saved)


class NoveltyWithCollapse(NoveltyScore):
    """The `novelty` of format 4, with the `_novelty_features` that the heads of that format read.

    It is the log-sum-exp of three standardized components. Content interpolates between the last layer's
    distance and the logit energy. Direction and norm are attenuated.
    """

    collapse: Tensor  # the weight of the logit energy in the content component
    # Each is a stack of the in-distribution mean and standard deviation.
    sign_scale: Tensor  # of the log distances and the logit energy
    alarm_scale: Tensor  # of the three components

    def forward(self, table: Table) -> Table:
        return self._compute_columns(table, self.compute_distances(get_feature_blocks(table, self.names)))

    def _compute_columns(self, table: Table, squared_distances: Tensor) -> Table:
        features = standardize(self._compute_distance_features(table, squared_distances), self.sign_scale)
        components = standardize(self._compute_components(features), self.alarm_scale)
        novelty = standardize(self._combine_components(components), self.scale)
        return {"novelty": novelty, "_novelty_features": torch.cat([features, novelty[:, None]], 1)}

    def _compute_distance_features(self, table: Table, squared_distances: Tensor) -> Tensor:
        """Return the inputs of the components, from `squared_distances` shaped (rows, feature blocks).

        The columns are: each layer's log distance; the same plus the log energy of that layer's mean; the
        log distance of the energies; and the logit energy.
        """
        log_distances = squared_distances.clamp_min(MIN_SQUARED_DISTANCE).log()
        layer_distances = log_distances[:, : max(1, len(self.names))]
        unnormalized_distances = [
            log_distances[:, index, None] + table[f"_size:{name}"][:, :1]
            for index, name in enumerate(self.names)
        ]
        logit_energy = table["_centered_energy"][:, None].float()
        return torch.cat([layer_distances, *unnormalized_distances, log_distances[:, -1:], logit_energy], 1)

    def _compute_components(self, features: Tensor) -> Tensor:
        """Return the content, direction and norm components of standardized `features`, shaped (rows, 3)."""
        last_layer_index = max(0, len(self.names) - 1)
        content = torch.lerp(features[:, last_layer_index], features[:, -1], self.collapse)
        direction = features[:, :-2].logsumexp(1)
        norm = features[:, -2]
        return torch.stack([content, direction, norm], 1)

    def _combine_components(self, components: Tensor) -> Tensor:
        content = components[:, :1]
        shift_components = components[:, 1:]
        attenuated = _SHIFT_WEIGHT * (shift_components - _SHIFT_OFFSET_PER_COLLAPSE * self.collapse)
        hinge = _SHIFT_HINGE_SLOPE * (shift_components - _SHIFT_HINGE_Z_SCORE).relu()
        return torch.cat([content, attenuated + hinge], 1).logsumexp(1)


class _NoveltyWithBank(NoveltyScore):
    """The `novelty` of formats 2 and 3, which stored a bank of the last layer's features.

    It is the log-sum-exp of four standardized components: the Mahalanobis distances of the features'
    directions and of their norms, the distance to the nearest neighbors in the bank, and the energy.
    """

    bank: Tensor
    # Row 0 has the means of the components, and row 1 their standard deviations.
    layer_scale: Tensor
    alarm_scale: Tensor

    def forward(self, table: Table) -> Table:
        layer_count = max(1, len(self.names))
        blocks = get_feature_blocks(table, self.names)
        neighbor_distance = self._compute_neighbor_distance(blocks[layer_count - 1])
        distances = torch.cat([self.compute_distances(blocks), neighbor_distance[:, None]], 1)
        log_distances = distances.clamp_min(MIN_SQUARED_DISTANCE).log()
        layer_scores = (log_distances[:, :layer_count] - self.layer_scale[0]) / self.layer_scale[1]
        energy = table["_centered_energy"][:, None].float()
        components = torch.cat([layer_scores.logsumexp(1, keepdim=True), log_distances[:, -2:], energy], 1)
        return {"novelty": ((components - self.alarm_scale[0]) / self.alarm_scale[1]).logsumexp(1)}

    def _compute_neighbor_distance(self, features: Tensor) -> Tensor:
        """Return the mean cosine distance from each unit row of `features` to its neighbors in the bank."""
        neighbor_count = max(1, min(_NEIGHBOR_COUNT, len(self.bank) - 1))
        if not self.names:
            distances = (1 - features * self.bank.T).topk(neighbor_count, largest=False).values
            return distances.clamp_max(2).mean(1)
        # Under TF32 a matrix product is too imprecise for the distances, so it only selects the neighbors.
        center = self.bank.mean(0)
        rounded_features = (features - center).half().float()
        rounded_bank = (self.bank - center).half().float()
        approximate_distances = rounded_bank.square().sum(1) - 2 * rounded_features @ rounded_bank.T
        indices = approximate_distances.topk(neighbor_count, largest=False).indices
        distances = (features[:, None] - self.bank[indices]).square().sum(2) / 2
        return distances.clamp_max(2).mean(1)
