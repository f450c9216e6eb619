"""The saved detector's AUC and true positive rates, as the verdict, the page and `verdict.json` give them."""

from typing import Any

from lightning_noisegrad.data.columns import Table, select_rows
from lightning_noisegrad.detection.auc import compute_grouped_auc, compute_threshold_rank, compute_tpr_at_fpr
from lightning_noisegrad.detection.intervals import compute_tpr_interval
from lightning_noisegrad.detection.near_duplicates import count_groups, get_group_ids
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData

FALSE_POSITIVE_RATES = (0.01, 0.05, 0.1)


def compute_detector_figures(detection: DetectionScores, data: EvaluationData) -> dict[str, dict[str, Any]]:
    """Return the figures of each OOD set, or of each corruption of a mix.

    They are the number of `inputs`, the number of near-duplicate `groups` among them, the same number for the
    in-distribution sample (`validation_groups`), the `auc`, and under `caught` the true positive rate at each
    false positive rate that the sample can resolve. Each rate and AUC is `[value, low, high]`, with a 95%
    interval.
    """
    tables = _split_mixes(detection, data)
    return {name: _compute_set_figures(detection.in_dist_table, table) for name, table in tables.items()}


def _split_mixes(detection: DetectionScores, data: EvaluationData) -> dict[str, Table]:
    tables = {}
    for set_name, table in detection.ood_tables.items():
        corruptions = data.corruption_mixes.get(set_name, ())
        if not corruptions:
            tables[set_name] = table
        name_prefix = f"{set_name}: " if len(detection.ood_tables) > 1 else ""
        for index, corruption in enumerate(corruptions):
            is_selected = table["_row"] % len(corruptions) == index
            if is_selected.any():
                tables[name_prefix + corruption] = select_rows(table, is_selected)
    return tables


def _compute_set_figures(in_dist_table: Table, ood_table: Table) -> dict[str, Any]:
    in_dist_scores = in_dist_table["detector"]
    ood_scores = ood_table["detector"]
    group_ids = [get_group_ids(in_dist_table), get_group_ids(ood_table)]
    auc = compute_grouped_auc(in_dist_scores, [ood_scores], group_ids)
    tprs = {}
    for fpr in FALSE_POSITIVE_RATES:
        if compute_threshold_rank(len(in_dist_scores), fpr) > 0:
            tpr = compute_tpr_at_fpr(in_dist_scores, ood_scores, fpr)
            tprs[f"{fpr:.0%}"] = [tpr, *compute_tpr_interval(tpr, in_dist_scores, ood_scores, fpr, group_ids)]
    return {
        "inputs": len(ood_scores),
        "groups": count_groups(ood_table),
        "validation_groups": count_groups(in_dist_table),
        "auc": [auc.value, auc.low, auc.high],
        "caught": tprs,
    }
