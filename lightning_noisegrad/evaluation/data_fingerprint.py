"""Fingerprints of datasets, which show whether two evaluations or two runs have used the same data."""

from typing import Any, cast

import numpy as np
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample

# Plain values that identify one dataset. Checkpoints store these keys:
#   "shape": the result of `describe_shape`.
#   "length": the number of inputs, or None for a stream.
#   "content": the sum of the inputs' hashes, which does not depend on their order.
#   "repeats": whether two passes gave the same "content", so that there is no random transform.
#   "levels" (OOD sets): the L1 norm of each of the first inputs.
#   "label_hash" (multiclass validation data in a fixed order): a hash of the labels.
Fingerprint = dict[str, Any]

_NORM_ROW_COUNT = 64
# The median change in the L1 norms that a random transform may cause, relative to their statistics.
_NORM_STD_TOLERANCE = 0.5
_NORM_MEAN_TOLERANCE = 0.001


def build_fingerprint(shape: str, length: int | None, hashes: Tensor) -> Fingerprint:
    """Return the fingerprint of a dataset, given its inputs' `hashes` or partial sums of them."""
    return {"shape": shape, "length": length, "content": int(hashes.sum()), "repeats": False}


def compute_sample_fingerprint(sample: Sample) -> Fingerprint:
    """Return the fingerprint of `sample`, with the L1 norms, which a random transform changes only little."""
    norms = sample[:_NORM_ROW_COUNT].map_groups(_compute_l1_norms)
    hashes = cast(Tensor, sample.sample_hashes)
    fingerprint = build_fingerprint(describe_shape(sample.first_group), len(sample), hashes)
    return {**fingerprint, "levels": norms.tolist()}


def describe_shape(inputs: Inputs) -> str:
    """Return the shape of each image tensor, and only the `ndim` of others, whose lengths may vary."""
    return str([tuple(tensor.shape[1:]) if tensor.ndim > 3 else tensor.ndim for tensor in inputs.tensors])


def is_same_dataset(earlier: Fingerprint, later: Fingerprint) -> bool:
    """Return whether two fingerprints are of the same dataset, up to its order and any random transform."""
    if (earlier["shape"], earlier["length"]) != (later["shape"], later["length"]):
        return False
    if earlier["content"] == later["content"]:
        return True
    if earlier["repeats"]:
        return False
    if "levels" in earlier and "levels" in later:
        earlier_norms = np.array(earlier["levels"])
        later_norms = np.array(later["levels"])
        tolerance = (
            _NORM_STD_TOLERANCE * earlier_norms.std() + _NORM_MEAN_TOLERANCE * abs(earlier_norms).mean()
        )
        return bool(np.median(abs(earlier_norms - later_norms)) <= tolerance)
    return "label_hash" not in earlier or earlier["label_hash"] == later.get("label_hash")


def is_same_data(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Return whether two values of `EvaluationData.fingerprint` have the same validation and OOD datasets."""
    earlier_sets = {None: earlier["usual"], **earlier["unusual"]}
    later_sets = {None: later["usual"], **later["unusual"]}
    if earlier_sets.keys() != later_sets.keys():
        return False
    return all(is_same_dataset(earlier_sets[name], later_sets[name]) for name in later_sets)


def _compute_l1_norms(inputs: Inputs) -> Tensor:
    values = inputs.main_tensor.reshape(len(inputs), -1).float()
    return values.nan_to_num(0, 0, 0).abs().sum(1)
