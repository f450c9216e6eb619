"""Finding the classes whose validation inputs the detector flags far more often than the nominal rate."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, TypedDict

import torch
from scipy.special import bdtrc

from lightning_noisegrad.detection.auc import is_flagged

NOMINAL_FPR = 0.05
_TOLERATED_FPR = 2 * NOMINAL_FPR
_FAMILYWISE_ERROR_RATE = 0.05  # the probability of naming any class, if none is above `_TOLERATED_FPR`


class ClassFalseAlarms(TypedDict):
    """Of the `inputs` validation inputs with this `label`, `flagged` are flagged: the share `rate`."""

    label: str | int
    inputs: int
    flagged: int
    rate: float


def find_overflagged_classes(
    validation_rows: Sequence[Mapping[str, Any]], reference_count: int
) -> list[ClassFalseAlarms]:
    """Return the classes whose false positive rate is significantly above twice the nominal, highest first.

    Each class gets a one-sided exact binomial test, with a Bonferroni correction for the number of classes.

    Args:
        validation_rows: Each has a "label", which is None if it is unknown, and an "unusualness".
        reference_count: The number of in-distribution scores among which "unusualness" is a quantile rank.
    """
    labelled_rows = [row for row in validation_rows if row["label"] is not None]
    labels = [row["label"] for row in labelled_rows]
    quantile_ranks = torch.tensor([row["unusualness"] for row in labelled_rows], dtype=torch.float64)
    flags = is_flagged(quantile_ranks, reference_count, NOMINAL_FPR)
    input_counts = Counter(labels)
    classes = []
    for label, flagged_count in Counter(compress(labels, flags.tolist())).items():
        input_count = input_counts[label]
        p_value = bdtrc(flagged_count - 1, input_count, _TOLERATED_FPR)  # of at least `flagged_count` flags
        if p_value * len(input_counts) <= _FAMILYWISE_ERROR_RATE:
            rate = flagged_count / input_count
            classes.append(
                ClassFalseAlarms(label=label, inputs=input_count, flagged=flagged_count, rate=rate)
            )
    return sorted(classes, key=lambda each: -each["rate"])
