"""The NoiseGrad paper's metrics of attribution quality, as torchmetrics metrics.

Each is a mean over inputs, and uses the absolute attributions summed over any channels. An input for which a
metric is undefined (an empty mask, a constant map) is excluded.
"""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from scipy.stats import kendalltau
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_noisegrad.attribution.noisegrad import NoiseGradConfig, build_targets, compute_attributions
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.spatial_ops import infer_channel_dim
from lightning_noisegrad.detection.auc import detection_auc
from lightning_noisegrad.errors import require, require_positive
from lightning_noisegrad.model.input_noise import add_input_noise
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.tasks.task_runner import TaskRunner

_ROBUSTNESS_NOISE = 0.05  # relative to the inputs' standard deviation
_PATCHES_PER_SIDE = 8
_MAX_TABULAR_FEATURES = 64  # in a longer vector, neighboring values are grouped into patches


def compute_magnitudes(attributions: Tensor) -> Tensor:
    """Return the absolute `attributions`, with an image's channels summed."""
    magnitudes = attributions.detach().abs()
    return magnitudes.sum(infer_channel_dim(magnitudes)) if magnitudes.ndim > 3 else magnitudes


class _MeanOverInputs(MeanMetric):
    """The mean of one value per input, ignoring NaN."""

    higher_is_better: Any = True

    def __init__(self, **options: Any) -> None:
        super().__init__(nan_strategy="ignore", **options)

    def _add_values(self, values: Tensor) -> None:
        MeanMetric.update(self, values.to(self.weight))


class Localisation(_MeanOverInputs):
    """The ROC AUC of the attributions against a mask of the object."""

    def update(self, attributions: Tensor, masks: Tensor) -> None:  # type: ignore[override]
        """Add a batch. `masks` has the shape of `attributions` without channels, and is > 0 on the object."""
        self._add_values(self.compute_per_input(attributions, masks))

    @staticmethod
    def compute_per_input(attributions: Tensor, masks: Tensor) -> Tensor:
        """Return each input's AUC, or NaN if its mask is empty or full."""
        magnitudes = compute_magnitudes(attributions)
        require(
            masks.squeeze().shape == magnitudes.squeeze().shape,
            f"The masks have shape {tuple(masks.shape)}, and the attributions need "
            f"{tuple(magnitudes.shape)}.",
        )
        return compute_row_aucs(magnitudes.flatten(1), masks.reshape(len(magnitudes), -1) > 0)


class Robustness(_MeanOverInputs):
    """Kendall's τ between the attributions of inputs and those of slightly perturbed copies."""

    def update(self, attributions: Tensor, perturbed: Tensor) -> None:  # type: ignore[override]
        """Add a batch. `perturbed` holds the attributions of the perturbed inputs."""
        self._add_values(self.compute_per_input(attributions, perturbed))

    @staticmethod
    def compute_per_input(attributions: Tensor, perturbed: Tensor) -> Tensor:
        """Return each input's τ, or NaN if one of its maps is constant."""
        require(
            attributions.shape == perturbed.shape,
            f"`attributions` and `perturbed` must have the same shape, not {tuple(attributions.shape)} and "
            f"{tuple(perturbed.shape)}.",
        )
        return compute_kendall_tau(
            compute_magnitudes(attributions).flatten(1), compute_magnitudes(perturbed).flatten(1)
        )


class Faithfulness(_MeanOverInputs):
    """Kendall's τ between each patch's attribution and the decrease of the target logit when it is occluded.

    Args:
        patch: The side of a patch. By default an eighth of the longest side, or one feature of a table.
        baseline: The value that an occluded patch is filled with.
    """

    def __init__(self, patch: int | None = None, baseline: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        require_positive(patch=patch or 1)
        self.patch = patch
        self.baseline = baseline

    def update(  # type: ignore[override]
        self,
        model: nn.Module,
        inputs: Any,
        attributions: Tensor,
        target: Any = None,
        forward: Forward | None = None,
        task: str | None = None,
    ) -> None:
        """Add a batch. `attributions` are those of the main tensor of `inputs`.

        The other arguments are as for `noisegrad`.
        """
        batch = Inputs.from_value(inputs)
        with TaskRunner.open(model, batch, forward, task=task) as runner:
            self._add_values(self.compute_per_input(runner, batch, attributions, target))

    def compute_per_input(
        self, runner: TaskRunner, inputs: Inputs, attributions: Tensor, target: Any
    ) -> Tensor:
        """Return each input's τ over its patches, or NaN if it is undefined."""
        magnitudes = compute_magnitudes(attributions)
        input_shape = inputs.main_tensor.shape
        require(
            input_shape == attributions.shape,
            f"The attributions must be shaped like the input, {tuple(input_shape)}, not "
            f"{tuple(attributions.shape)}.",
        )
        patch_ids = self._assign_patch_ids(magnitudes.shape[1:]).to(inputs.main_tensor.device)
        logit_decreases = self._compute_logit_decreases(runner, inputs, target, patch_ids)
        patch_totals = logit_decreases.new_zeros(logit_decreases.shape)
        flat_patch_ids = patch_ids.flatten().to(patch_totals.device)
        patch_totals.index_add_(1, flat_patch_ids, magnitudes.flatten(1).to(patch_totals))
        return compute_kendall_tau(patch_totals, logit_decreases)

    def _compute_logit_decreases(
        self, runner: TaskRunner, inputs: Inputs, target: Any, patch_ids: Tensor
    ) -> Tensor:
        """Return the decrease of the target logit when each patch is occluded, shaped (inputs, patches)."""
        main_tensor = inputs.main_tensor
        input_count = len(main_tensor)
        patch_masks = F.one_hot(patch_ids).movedim(-1, 0).bool()
        if main_tensor.ndim > 3:
            patch_masks = patch_masks.unsqueeze(infer_channel_dim(main_tensor) or 1)
        classes, predictions, _ = build_targets(runner, inputs, target).tensors

        def compute_target_logits(copies: Inputs) -> Tensor:
            repeated_predictions = torch.cat([predictions] * (len(copies) // input_count))
            logits = runner.task.compute_target_logits(runner.predict_in_chunks(copies), repeated_predictions)
            return logits.unflatten(0, (-1, input_count))[:, torch.arange(input_count), classes]

        patches_per_chunk = max(1, runner.compute_chunk_size(inputs, 1) // input_count)
        occluded_logits = []
        for masks in patch_masks.split(patches_per_chunk):
            occluded = main_tensor.masked_fill(masks[:, None], self.baseline).flatten(0, 1)
            occluded_logits.append(
                compute_target_logits(inputs.tile(len(masks)).replace_main_tensor(occluded))
            )
        return (compute_target_logits(inputs) - torch.cat(occluded_logits)).T

    def _assign_patch_ids(self, shape: torch.Size) -> Tensor:
        """Return a tensor of `shape` with the row-major index of the patch that contains each position."""
        if self.patch:
            side = self.patch
        elif len(shape) == 1 and shape[0] <= _MAX_TABULAR_FEATURES:
            side = 1
        else:
            side = math.ceil(max(shape) / _PATCHES_PER_SIDE)
        patch_ids = torch.zeros((), dtype=torch.long)
        for size in shape:
            patch_ids = patch_ids[..., None] * math.ceil(size / side) + torch.arange(size) // side
        return patch_ids


def compute_row_aucs(scores: Tensor, is_positive: Tensor) -> Tensor:
    """Return the ROC AUC of each row of `scores`, or NaN for a row without both classes."""
    aucs = []
    for row, mask in zip(scores.cpu(), is_positive.cpu(), strict=True):
        has_both_classes = mask.any() and not mask.all()
        aucs.append(detection_auc(row[~mask], row[mask]) if has_both_classes else torch.nan)
    return torch.tensor(aucs, dtype=torch.float64)


def compute_kendall_tau(x: Tensor, y: Tensor) -> Tensor:
    """Return Kendall's τ-b between the corresponding rows of `x` and `y`, or NaN where it is undefined."""
    row_pairs = zip(x.detach().cpu().double().numpy(), y.detach().cpu().double().numpy(), strict=True)
    taus = [kendalltau(x_row, y_row).statistic if len(x_row) > 1 else torch.nan for x_row, y_row in row_pairs]
    return torch.tensor(taus, dtype=torch.float64)


def compute_quality_metrics(
    runner: TaskRunner, sample: Sample, config: NoiseGradConfig, masks: Tensor | None
) -> dict[str, float]:
    """Return, by name, the mean over `sample` of each metric that is defined for its NoiseGrad attributions.

    `robustness` needs floating-point inputs, and `localisation` needs `masks`.
    """
    values: dict[str, list[Tensor]] = defaultdict(list)
    for rows, group in sample.groups:
        inputs = runner.prepare_inputs(group)
        target = runner.task.select_target(runner.predict_in_chunks(inputs))
        maps = compute_attributions(runner, inputs, target, config)[inputs.main_index]
        values["faithfulness"].append(Faithfulness().compute_per_input(runner, inputs, maps, target))
        if inputs.main_tensor.is_floating_point():
            noise_std = _ROBUSTNESS_NOISE * float(inputs.main_tensor.std())
            perturbed = add_input_noise(inputs, noise_std, draw=0)
            perturbed_maps = compute_attributions(runner, perturbed, target, config)[inputs.main_index]
            values["robustness"].append(Robustness.compute_per_input(maps, perturbed_maps))
        if masks is not None:
            values["localisation"].append(Localisation.compute_per_input(maps, masks[rows]))
    means = {name: torch.cat(parts).nanmean() for name, parts in values.items()}
    return {name: float(mean) for name, mean in means.items() if not mean.isnan()}
