"""Accepting a multiclass prediction if its input is not flagged and its log-odds pass a certified threshold.

The log-odds are log(p / (1 - p)) for the top probability p. Unlike p, they do not saturate. Where even a
float64 p is too close to 1 to give them, their upper bound, the logit margin, is used.
"""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.auc import compute_quantile_ranks, is_flagged
from lightning_noisegrad.detection.near_duplicates import get_group_ids
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.tasks.classification import Multiclass

DEFAULT_MAX_ERROR_RATE = 0.05
ACCEPTANCE_FPR = 0.05  # an input that is flagged at this false positive rate is rejected

_MAX_RESOLVED_LOG_ODDS = 20  # up to here, a float64 probability gives the log-odds to 1e-7
_MAX_LOG_ODDS = 1e9  # keeps thresholds finite if all classes but one are masked


class CertificationSample(TypedDict):
    """The labelled in-distribution inputs that are not flagged. It is stored in detector files."""

    confidences: Tensor  # the float64 log-odds
    is_error: Tensor


def build_certification_sample(detection: DetectionScores, score_name: str) -> CertificationSample | None:
    """Return the inputs on which thresholds are certified, or None unless the task has multiclass labels.

    The binomial test needs independent inputs, so each group of near-duplicates gives only its first
    labelled row. The flags are those of the leave-one-out scores in the column `score_name`.
    """
    table = detection.in_dist_table
    if not isinstance(detection.task, Multiclass) or "_outcomes" not in table:
        return None
    errors = detection.task.compute_errors(table["_outcomes"])
    rows = (~errors.isnan()).nonzero().flatten()
    if len(rows) == 0:
        return None
    _, first_indices = np.unique(get_group_ids(table)[rows].numpy(), return_index=True)
    rows = rows[torch.from_numpy(first_indices)]
    scores = table[score_name].double()
    confidences = compute_gated_log_odds(table, scores, scores.sort().values)
    rows = rows[confidences[rows] > -torch.inf]
    return CertificationSample(confidences=confidences[rows], is_error=errors[rows] > 0)


def compute_gated_log_odds(table: Table, scores: Tensor, sorted_reference: Tensor) -> Tensor:
    """Return the log-odds of each row of `table`, or -inf, which passes no threshold, if it is flagged.

    Args:
        table: The columns of a `Scorer`.
        scores: The OOD score of each row.
        sorted_reference: The OOD scores of the reference inputs.
    """
    quantile_ranks = compute_quantile_ranks(scores, sorted_reference)
    flags = is_flagged(quantile_ranks, len(sorted_reference), ACCEPTANCE_FPR)
    log_odds = _replace_unresolved_log_odds(table["_confidence"].logit(), table["_margin"])
    return log_odds.masked_fill(flags, -torch.inf)


def compute_log_odds(logits: Tensor) -> Tensor:
    """Return the log-odds for (batch, classes) `logits`, in their dtype and by exportable operations."""
    max_logits, top_classes = logits.max(1, keepdim=True)
    is_top_class = torch.arange(logits.shape[1], device=logits.device) == top_classes
    gaps = (logits - max_logits).clamp_min(-_MAX_LOG_ODDS).masked_fill(is_top_class, -torch.inf)
    margins = -gaps.amax(1)
    log_odds = margins - (gaps + margins[:, None]).exp().sum(1).log()
    return _replace_unresolved_log_odds(log_odds, margins)


def _replace_unresolved_log_odds(log_odds: Tensor, margins: Tensor) -> Tensor:
    return torch.where(log_odds > _MAX_RESOLVED_LOG_ODDS, margins.clamp_max(_MAX_LOG_ODDS), log_odds)
