"""Checking that an OOD set is preprocessed in the same way as the validation data."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.errors import NoiseGradWarning, SetupError, require

_MAX_SCALE_RATIO = 20
_MIN_UNIT_RANGE_PEAK = 0.5  # images in [0, 1] have a maximum above this
_MAX_STANDARDIZED_MINIMUM = -0.4  # images with the mean subtracted have a minimum below this


def check_ood_preprocessing(
    name: str, ood_sample: Sample, in_dist_sample: Sample, has_nan_output: Callable[[Inputs], Tensor]
) -> None:
    """Raise a `SetupError` if the OOD set `name` has the wrong shape or dtype, or the model fails on it.

    A difference in scale raises for raw pixels, and otherwise warns. `has_nan_output` runs the model, and
    returns one bool for each input.
    """
    ood_tensor = ood_sample.main_tensors[0]
    in_dist_tensor = in_dist_sample.main_tensors[0]
    message = (
        f"The unusual set {name!r} has inputs of {_describe_inputs(ood_sample.first_group)}, and the "
        f"validation data has {_describe_inputs(in_dist_sample.first_group)}. "
        "Preprocess both in the same way."
    )
    if in_dist_tensor.is_floating_point():
        scale_message = f"{message} With such a mismatch of scale, the AUC measures preprocessing."
        _check_scale(ood_tensor, in_dist_tensor, scale_message)
    require(ood_tensor.ndim == in_dist_tensor.ndim, message)
    require(ood_tensor.is_floating_point() == in_dist_tensor.is_floating_point(), message)
    has_fixed_image_size = in_dist_tensor.ndim > 3 and len(in_dist_sample.groups) == 1
    if has_fixed_image_size:
        require(ood_tensor.shape[1:] == in_dist_tensor.shape[1:], message)
    try:
        has_nan = ood_sample[_find_extreme_rows(ood_sample)].map_groups(has_nan_output).any()
    except (RuntimeError, ValueError, IndexError) as error:
        raise SetupError(f"{message} The model fails on it: {error}") from error
    if has_nan:  # the OOD set is not the cause if in-distribution inputs give NaN too
        require(
            in_dist_sample[:2].map_groups(has_nan_output).any(),
            f"The model returns NaN for some inputs of the unusual set {name!r}. Remove or impute the inputs "
            "with missing or infinite values.",
        )


def has_normalization_mismatch(*ranges: Sequence[Any]) -> bool:
    """Return whether one set of images is in [0, 1] and another is standardized, given each's (min, max)."""
    has_unit_range = any(minimum >= 0 and _MIN_UNIT_RANGE_PEAK < maximum <= 1 for minimum, maximum in ranges)
    return has_unit_range and any(minimum < _MAX_STANDARDIZED_MINIMUM for minimum, _ in ranges)


def _describe_inputs(inputs: Inputs) -> str:
    return " and ".join(
        f"shape {tuple(tensor.shape[1:])}, {tensor.dtype} in [{tensor.min():.4g}, {tensor.max():.4g}]"
        for tensor in inputs.tensors
        if tensor.numel()
    )


def _find_extreme_rows(sample: Sample) -> Tensor:
    """Return the indices of the rows that the model is most likely to fail on.

    These are one row of the largest shape, and the rows with each tensor's minimum and maximum. A NaN counts
    as both.
    """
    largest_group_indices, _ = max(sample.groups, key=lambda group: group[1].values_per_row)
    extreme_indices = {int(largest_group_indices[0])}
    for indices, inputs in sample.groups:
        for tensor in filter(Tensor.numel, inputs.tensors):
            minima, maxima = tensor.reshape(len(tensor), -1).aminmax(dim=1)
            extreme_indices.add(int(indices[minima.float().argmin()]))
            extreme_indices.add(int(indices[maxima.float().argmax()]))
    return torch.tensor(sorted(extreme_indices))


def _check_scale(ood_tensor: Tensor, in_dist_tensor: Tensor, message: str) -> None:
    ratio = _compute_median_peak(ood_tensor) / (_compute_median_peak(in_dist_tensor) or 1.0)
    is_too_large = ratio > _MAX_SCALE_RATIO
    is_too_small = 0 < ratio < 1 / _MAX_SCALE_RATIO  # all-zero inputs are a valid OOD set
    # Unscaled pixels are certainly an error. Other differences, such as outliers in a table, may be intended.
    if is_too_large and ood_tensor.ndim > 2 and ood_tensor.min() >= 0 and ood_tensor.max() <= 255:
        raise SetupError(message)
    is_image = ood_tensor.ndim > 3
    is_mismatched = is_image and has_normalization_mismatch(ood_tensor.aminmax(), in_dist_tensor.aminmax())
    if is_mismatched or is_too_large or is_too_small:
        warnings.warn(message, NoiseGradWarning, stacklevel=2)


def _compute_median_peak(batch: Tensor) -> float:
    """Return the median, over the rows of `batch`, of the largest absolute value in a row."""
    return float(batch.float().reshape(len(batch), -1).abs().amax(1).median())
