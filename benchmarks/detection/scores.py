"""`novelty`, with no OOD examples, against pytorch-ood's detectors. It needs that, timm and transformers.

`novelty` is fitted on up to 500 validation inputs. Each baseline is fitted on those and on the training set,
and is reported with the fit that gives it the higher mean AUC. All are tested on other validation inputs.
"earlier novelty" is the score of format-4 detectors. `--no-baselines` compares with that alone.
"""

from typing import NamedTuple

import numpy as np
import torch

from benchmarks.detection.earlier_novelty import EarlierNovelty
from benchmarks.detection.feature_tables import create_case_parser, load_feature_tables, select_cases
from benchmarks.scenarios.cases import (
    has_new_classes,
    is_other_dataset,
    load_trained_scenario,
    split_validation_data,
)
from benchmarks.shared.results import load_or_compute_json
from benchmarks.shared.tables import print_table
from lightning_noisegrad import detection_auc
from lightning_noisegrad.detection.auc import compute_tpr_at_fpr
from lightning_noisegrad.detection.novelty import NoveltyScore

FIT_SPLITS = ("training", "validation")
NOVELTY_CLASSES = {"novelty": NoveltyScore, "earlier novelty": EarlierNovelty}


class SetResult(NamedTuple):
    """The results on one OOD set. `aucs` and `tprs` are indexed by method, and then by fit split."""

    case_name: str
    set_name: str
    aucs: dict[str, dict[str, float]]
    tprs: dict[str, dict[str, float]]  # at a false positive rate of 5% on the in-distribution test inputs


def load_baseline_scores(case_name, data_directory):
    """Return `result[baseline name][fit split]`: the in-distribution scores, then those of each OOD set."""

    def compute_scores():
        from benchmarks.detection.baselines import compute_baseline_scores

        scenario = load_trained_scenario(case_name, data_directory)
        fit_data, test_inputs = split_validation_data(scenario)
        scored_sets = [test_inputs, *scenario.ood_sets.values()]
        return compute_baseline_scores(scenario.model, scenario.train_data, fit_data, scored_sets)

    return load_or_compute_json(f"detection/{case_name}, baselines", compute_scores)


def measure_case(case_name, data_directory, include_baselines):
    """Return a `SetResult` for each OOD set, and novelty's FPR at a nominal 5%."""
    fit_table, test_table, ood_tables = load_feature_tables(case_name, data_directory)
    scores_by_method = {}
    fprs = {}
    for method, novelty_class in NOVELTY_CLASSES.items():
        novelty, (fit_columns,) = novelty_class.fit(fit_table, {})
        scores = [novelty(table)["novelty"] for table in (test_table, *ood_tables.values())]
        scores_by_method[method] = {"validation": scores}
        fprs[method] = compute_tpr_at_fpr(fit_columns["novelty"], scores[0])
    if include_baselines:
        scores_by_method |= load_baseline_scores(case_name, data_directory)

    def measure_set(compute_metric, set_index):
        return {
            method: {
                split: compute_metric(torch.as_tensor(scores[0]), torch.as_tensor(scores[set_index]))
                for split, scores in fits.items()
            }
            for method, fits in scores_by_method.items()
        }

    results = [
        SetResult(case_name, name, measure_set(detection_auc, index), measure_set(compute_tpr_at_fpr, index))
        for index, name in enumerate(ood_tables, 1)
    ]
    return results, fprs["novelty"]


def compute_mean_auc(method, results):
    """Return the method's mean AUC over the sets, with the fit split that maximizes it.

    Where a split lacks a class and so has no fit, the other split's AUC is used, or 0.5 if neither has one.
    """

    def get_auc(result, split):
        aucs_by_split = result.aucs.get(method, {})
        return aucs_by_split.get(split, max(aucs_by_split.values(), default=0.5))

    return max(np.mean([get_auc(result, split) for result in results]) for split in FIT_SPLITS)


def find_best_baseline(result):
    """Return the highest TPR of any baseline and fit split on the set, and the name of that baseline."""
    return max(
        (max(tprs.values()), method) for method, tprs in result.tprs.items() if method not in NOVELTY_CLASSES
    )


def group_results(results):
    """Return the results of all sets and of each kind of set, without the kinds that have none."""
    groups = {
        "All": results,
        "New classes": [result for result in results if has_new_classes(result.set_name)],
        "Another dataset": [result for result in results if is_other_dataset(result.set_name)],
        "Blur": [result for result in results if "blurred" in result.set_name],
    }
    return {f"{name} ({len(group)} sets)": group for name, group in groups.items() if group}


def print_mean_aucs(results):
    groups = group_results(results)
    methods = dict.fromkeys(method for result in results for method in result.aucs)
    rows = [
        [method, *(f"{compute_mean_auc(method, group):.3f}" for group in groups.values())]
        for method in methods
    ]
    print_table(("Mean AUC", *groups), rows)


def print_worst_gaps(results):
    """Print by how many points of TPR each version of `novelty` trails a set's best baseline, at most."""

    def format_worst_gap(method, group):
        gaps = [find_best_baseline(result)[0] - result.tprs[method]["validation"] for result in group]
        return f"{100 * max(gaps):.1f}"

    groups = group_results(results)
    rows = [
        [method, *(format_worst_gap(method, group) for group in groups.values())]
        for method in NOVELTY_CLASSES
    ]
    print_table(("Worst gap in TPR to the best baseline", *groups), rows)


def print_set_results(results, include_baselines):
    def format_row(result):
        row = [result.case_name, result.set_name]
        for method in NOVELTY_CLASSES:
            row.append(f"{result.aucs[method]['validation']:.3f}, {result.tprs[method]['validation']:.0%}")
        if include_baselines:
            tpr, method = find_best_baseline(result)
            row.append(f"{tpr:.0%} ({method})")
        return row

    header = ["Network", "OOD set", *(f"{method}: AUC, TPR" for method in NOVELTY_CLASSES)]
    if include_baselines:
        header.append("Best baseline: TPR")
    print_table(header, map(format_row, results))


def main():
    parser = create_case_parser(__doc__)
    parser.add_argument("--no-baselines", dest="baselines", action="store_false", help="skip pytorch-ood")
    options = parser.parse_args()
    results = []
    fprs = []
    for case_name in select_cases(options):
        case_results, fpr = measure_case(case_name, options.data, options.baselines)
        results += case_results
        fprs.append(fpr)
    print_set_results(results, options.baselines)
    print_mean_aucs(results)
    if options.baselines:
        print_worst_gaps(results)
    print(f"\nFPR at a nominal 5%: {np.mean(fprs):.1%} ({min(fprs):.1%} to {max(fprs):.1%} by network)")


if __name__ == "__main__":
    main()
