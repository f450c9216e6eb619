"""The `detector` score: `novelty` combined with one ridge head for each of the user's OOD sets.

The score is the maximum of `novelty` and the heads, each a z-score on in-distribution inputs. Each head has
an offset subtracted that is as large as its true positive rate allows. That leaves the rest of the false
positive rate to `novelty`, which detects the kinds of OOD input that have no head.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.auc import compute_null_standard_error, detection_auc
from lightning_noisegrad.detection.fitted_module import FittedModule
from lightning_noisegrad.detection.grouped_ridge import fit_grouped_ridge
from lightning_noisegrad.detection.novelty import get_feature_blocks, list_pooled_layers

# Larger penalties often minimize the error of a few examples, but detect less.
_RIDGE_PENALTIES = (1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
_MAX_IN_DIST_ROWS = 1000
_MAX_OOD_ROWS = 1000  # divided equally among the sets
_MIN_ROW_LIMIT_PER_SET = 25
_MIN_BLOCK_ENERGY = 1e-2
_MIN_OUTPUT_STD = 1e-3

_CANDIDATE_OFFSETS = torch.arange(4, -1.6, -0.25)
_DISABLED_OFFSET = 1e9
_MIN_AUC_STANDARD_ERRORS = 2.5  # above 0.5, for a head to be enabled
_THRESHOLD_QUANTILE = 0.95
_SOFT_TPR_SLOPE = 4  # of the sigmoid that smooths the true positive rate
_NOVELTY_FPR_WEIGHT = 0.25  # the value of the FPR that is left to `novelty`, relative to the head's TPR
_RESEMBLANCE_Z_SCORE = 1.645  # 5% of in-distribution inputs exceed it


class OutlierExposureHead(FittedModule):
    """Maps a table with the columns of `NoveltyScore` to two new columns. `names` are the OOD sets.

    `detector` is the score. `_resemblance` holds the z-scores of the heads, shaped (rows, sets).
    """

    centre: Tensor  # (features,): the in-distribution mean
    unit: Tensor  # (features,): the divisor that standardizes each feature
    weights: Tensor  # (features + 1, sets); the last row is the bias
    handicaps: Tensor  # (sets,): the offset that is subtracted from each head's z-score

    @classmethod
    def fit(cls, in_dist_table: Table, ood_tables: Mapping[str, Table]) -> tuple[Self, list[Table]]:
        """Fit one head for each OOD set. Return the module and each table's leave-one-group-out columns.

        The columns of `in_dist_table` come first.
        """
        tables = [in_dist_table, *ood_tables.values()]
        blocks = _get_head_feature_blocks(in_dist_table)
        block_stds = [block.std(0, correction=0) for block in blocks]
        feature_mean = torch.cat(blocks, 1).mean(0)
        # The added terms keep nearly constant features from being amplified.
        feature_scale = torch.cat([std + 0.3 * std.mean() + 1e-4 for std in block_stds])
        designs = [_build_design_matrix(table, feature_mean, feature_scale) for table in tables]

        column_weights = _compute_column_weights(designs[0], [len(std) for std in block_stds])
        weighted_designs = [design * column_weights for design in designs]
        weights, outputs = _fit_ridge_heads(weighted_designs, tables)

        # Fold the column weights and the standardization of the outputs into the stored weights.
        output_std, output_mean = torch.std_mean(outputs[0], 0, correction=0)
        output_std = output_std.clamp_min(_MIN_OUTPUT_STD)
        weights = weights * column_weights[:, None]
        weights[-1] -= output_mean
        z_scores = [(output - output_mean) / output_std for output in outputs]

        offsets = [
            _select_head_offset(
                z_scores[0][:, head], z_scores[head + 1][:, head], in_dist_table["novelty"], table["novelty"]
            )
            for head, table in enumerate(ood_tables.values())
        ]
        tensors = {
            "centre": feature_mean,
            "unit": feature_scale,
            "weights": weights / output_std,
            "handicaps": torch.tensor(offsets),
        }
        module = cls(list(ood_tables), tensors)
        return module, list(map(module._compute_columns, tables, z_scores))

    def forward(self, table: Table) -> Table:
        """Return the columns `detector` and `_resemblance` for inputs that were not in the fit."""
        z_scores = _build_design_matrix(table, self.centre, self.unit) @ self.weights
        return self._compute_columns(table, z_scores)

    def find_resembled_sets(self, table: Table) -> list[str | None]:
        """Return for each row the set whose enabled head is highest, or None if its z-score is small."""
        is_disabled = self.handicaps > _CANDIDATE_OFFSETS[0]
        z_scores, heads = table["_resemblance"].masked_fill(is_disabled, -torch.inf).max(1)
        return [
            self.names[head] if z_score > _RESEMBLANCE_Z_SCORE else None
            for z_score, head in zip(z_scores, heads, strict=True)
        ]

    def _compute_columns(self, table: Table, z_scores: Tensor) -> Table:
        head_score = (z_scores - self.handicaps).amax(1)
        return {"detector": torch.maximum(table["novelty"].float(), head_score), "_resemblance": z_scores}


def compute_ood_row_limit(set_count: int) -> int:
    """Return the most rows of each of `set_count` OOD sets that the heads are fitted on."""
    return max(_MIN_ROW_LIMIT_PER_SET, _MAX_OOD_ROWS // set_count)


def _get_head_feature_blocks(table: Table) -> list[Tensor]:
    return [*get_feature_blocks(table, sorted(list_pooled_layers(table))), table["_novelty_features"]]


def _build_design_matrix(table: Table, feature_mean: Tensor, feature_scale: Tensor) -> Tensor:
    """Return asinh of the standardized features, which limits outliers, with a last column of ones."""
    z = (torch.cat(_get_head_feature_blocks(table), 1) - feature_mean) / feature_scale
    asinh = z.sign() * (z.abs() + (z.square() + 1).sqrt()).log()
    return F.pad(asinh, (0, 1), value=1.0)


def _compute_column_weights(in_dist_design: Tensor, block_widths: list[int]) -> Tensor:
    """Return a factor for each column that gives every feature block the same total mean square."""
    mean_squares = in_dist_design[:, :-1].square().mean(0).split(block_widths)
    block_weights = [
        (block.sum() * len(block_widths)).clamp_min(_MIN_BLOCK_ENERGY).rsqrt().expand_as(block)
        for block in mean_squares
    ]
    return torch.cat([*block_weights, torch.ones(1)])


def _fit_ridge_heads(designs: Sequence[Tensor], tables: Sequence[Table]) -> tuple[Tensor, Sequence[Tensor]]:
    """Fit a one-versus-rest ridge regression for each of the OOD sets `designs[1:]`.

    The in-distribution rows, `designs[0]`, have half of the total sample weight.

    Returns:
        The weights, shaped (columns, sets), and each design matrix's leave-one-group-out outputs, shaped
        (rows, sets).
    """
    in_dist_table, *ood_tables = tables
    set_count = len(ood_tables)
    ood_row_limit = compute_ood_row_limit(set_count)
    sample_weights = [_compute_sample_weights(in_dist_table, _MAX_IN_DIST_ROWS) / 2]
    sample_weights += [
        _compute_sample_weights(table, ood_row_limit) / (2 * set_count) for table in ood_tables
    ]

    row_counts = [len(design) for design in designs]
    table_indices = torch.arange(len(designs)).repeat_interleave(torch.tensor(row_counts))
    targets = 2 * F.one_hot(table_indices)[:, 1:].float() - 1
    group_ids = torch.cat([table["_group"] for table in tables])
    fit = fit_grouped_ridge(
        torch.cat(list(designs)), targets, torch.cat(sample_weights), group_ids, _RIDGE_PENALTIES
    )
    return fit.weights, fit.held_out_outputs.split(row_counts)


def _compute_sample_weights(table: Table, max_row_count: int) -> Tensor:
    """Return equal weights with a sum of 1 on up to `max_row_count` rows, and 0 on the others.

    The rows with the lowest content hashes are selected, so that the order of `table` does not matter.
    """
    rows = table["_content"].argsort()[:max_row_count]
    return torch.zeros(len(table["_content"])).index_fill(0, rows, 1 / len(rows))


def _select_head_offset(
    in_dist_z_scores: Tensor, ood_z_scores: Tensor, in_dist_novelty: Tensor, ood_novelty: Tensor
) -> float:
    """Return the offset to subtract from one head's z-score.

    It maximizes the smoothed true positive rate on the head's set plus the weighted false positive rate that
    remains for `novelty`. A head whose AUC is not significantly above 0.5 gets `_DISABLED_OFFSET`.
    """
    standard_error = compute_null_standard_error(len(in_dist_z_scores), len(ood_z_scores))
    if detection_auc(in_dist_z_scores, ood_z_scores) < 0.5 + _MIN_AUC_STANDARD_ERRORS * standard_error:
        return _DISABLED_OFFSET

    offsets = _CANDIDATE_OFFSETS[:, None]
    in_dist_scores = torch.maximum(in_dist_z_scores - offsets, in_dist_novelty)
    ood_scores = torch.maximum(ood_z_scores - offsets, ood_novelty)
    thresholds = in_dist_scores.quantile(_THRESHOLD_QUANTILE, 1, keepdim=True)
    soft_tprs = (_SOFT_TPR_SLOPE * (ood_scores - thresholds)).sigmoid().mean(1)
    novelty_fprs = (in_dist_novelty > thresholds).float().mean(1)
    return float(_CANDIDATE_OFFSETS[(soft_tprs + _NOVELTY_FPR_WEIGHT * novelty_fprs).argmax()])
