"""The detector with outlier exposure, against a baseline and logistic regressions on the same examples.

One regression takes the last layer's features, and the other all of pytorch-ood's scores. Each is reported
with the L2 penalty that is best on average. Each OOD set in turn provides the examples: up to 200 of its
inputs, and at most half. The true positive rates (TPR) are those on its remaining inputs and on the network's
other OOD sets, at a false positive rate (FPR) of 5% on unseen in-distribution inputs.
"""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.detection.earlier_novelty import EarlierNovelty
from benchmarks.detection.feature_tables import create_case_parser, load_feature_tables, select_cases
from benchmarks.scenarios.cases import load_trained_scenario, split_validation_data
from benchmarks.shared.results import load_or_compute_tensors
from benchmarks.shared.tables import print_table
from lightning_noisegrad import detection_auc
from lightning_noisegrad.data.columns import concatenate_tables, select_rows
from lightning_noisegrad.detection import outlier_exposure
from lightning_noisegrad.detection.auc import compute_tpr_at_fpr
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.evaluation.plan import MIN_SAMPLE_COUNT, count_detector_inputs
from lightning_noisegrad.tasks.task import Task

EXAMPLE_COUNTS = (200, 20)
L2_PENALTIES = (1, 10, 100, 1000)
DETECTOR = "The detector"
BASELINE = "Fixed penalty, earlier novelty"
# With these and `EarlierNovelty`, the detector is that of release 0.2.0.
EARLIER_HEAD_CONSTANTS = {
    "_RIDGE_PENALTIES": (1e-3,),
    "_CANDIDATE_OFFSETS": torch.arange(4, -0.6, -0.25),
    "_NOVELTY_FPR_WEIGHT": 2,
}


@dataclass(frozen=True)
class SetResult:
    """The result of taking the examples from one OOD set. The keys are `(method, L2 penalty or None)`."""

    same_set_tprs: dict[tuple, float]
    other_set_tprs: dict[tuple, list[float]]
    auc_bias: float  # the detector's reported AUC minus its AUC on unseen inputs
    fpr: float


def load_regression_features(case_name, data_directory):
    """Return `{feature name: matrices}`, for the inputs to fit on, those to test on, and each OOD set."""

    def compute_features():
        from benchmarks.detection.baselines import compute_baseline_scores, record_activations

        scenario = load_trained_scenario(case_name, data_directory)
        fit_data, test_inputs = split_validation_data(scenario)
        input_sets = [fit_data[0], test_inputs, *scenario.ood_sets.values()]
        baselines = compute_baseline_scores(scenario.model, scenario.train_data, fit_data, input_sets)
        scores_by_baseline = [fits["training"] for fits in baselines.values() if "training" in fits]
        scores_by_set = zip(*scores_by_baseline, strict=True)
        return {
            "the last layer": [record_activations(scenario.model, inputs)[1] for inputs in input_sets],
            "pytorch-ood's scores": [torch.tensor(scores).T.asinh() for scores in scores_by_set],
        }

    return load_or_compute_tensors(f"detection/{case_name}, features", compute_features)


def fit_detector(in_dist_table, example_table):
    """Return the `DetectionScores` of a detector with outlier exposure to `example_table`."""
    ood_tables = {"set": dict(example_table)}
    return DetectionScores.from_tables(Task(0), Scorer(["detector"]), dict(in_dist_table), ood_tables, True)


def compute_regression_scores(in_dist_features, example_features, penalty, scored_features):
    """Fit a logistic regression, and return its scores for each matrix in `scored_features`."""
    regression = LogisticRegression(alpha=penalty, class_weight="balanced", max_iter=500)
    labels = [0] * len(in_dist_features) + [1] * len(example_features)
    pipeline = make_pipeline(StandardScaler(), regression)
    pipeline.fit(torch.cat([in_dist_features, example_features]), labels)
    return [torch.tensor(pipeline.decision_function(features)) for features in scored_features]


def fit_earlier_detector(in_dist_table, example_table):
    """Return the `novelty` and the head of the baseline detector."""
    novelty, (in_dist_columns, example_columns) = EarlierNovelty.fit(in_dist_table, {"set": example_table})
    with patch.multiple(outlier_exposure, **EARLIER_HEAD_CONSTANTS):
        head, _ = outlier_exposure.OutlierExposureHead.fit(
            in_dist_table | in_dist_columns, {"set": example_table | example_columns}
        )
    return novelty, head


def compute_detector_scores(novelty, head, tables):
    return [head(table | novelty(table))["detector"].double() for table in tables]


def measure_case(case_name, data_directory, example_count, has_regressions):
    """Yield a `SetResult` for each OOD set of the case."""
    fit_table, test_table, ood_tables = load_feature_tables(case_name, data_directory)
    regression_features = load_regression_features(case_name, data_directory) if has_regressions else {}
    tables = [test_table, *ood_tables.values()]  # each list of scores below has this order
    for set_index, ood_table in enumerate(ood_tables.values(), 1):
        row_count = len(ood_table["_content"])
        order = torch.randperm(row_count, generator=torch.Generator().manual_seed(set_index))
        example_rows = order[: min(example_count, row_count // 2)]
        unseen_rows = order[min(max(EXAMPLE_COUNTS), row_count // 2) :]

        example_table = select_rows(ood_table, example_rows)
        detection = fit_detector(fit_table, example_table)
        novelty = detection.fits["novelty"]
        detector_scores = compute_detector_scores(novelty, detection.fits["detector"], tables)
        earlier_scores = compute_detector_scores(*fit_earlier_detector(fit_table, example_table), tables)
        scores_by_method = {
            (DETECTOR, None): detector_scores,
            (BASELINE, None): earlier_scores,
            ("Without examples", None): [novelty(table)["novelty"] for table in tables],
        }
        for feature_name, (fit_features, *scored_features) in regression_features.items():
            example_features = scored_features[set_index][example_rows]
            for penalty in L2_PENALTIES:
                scores_by_method[f"Regression on {feature_name}", penalty] = compute_regression_scores(
                    fit_features, example_features, penalty, scored_features
                )

        other_indices = [index for index in range(1, len(tables)) if index != set_index]
        unseen_auc = detection_auc(detector_scores[0], detector_scores[set_index][unseen_rows])
        yield SetResult(
            same_set_tprs={
                key: compute_tpr_at_fpr(scores[0], scores[set_index][unseen_rows])
                for key, scores in scores_by_method.items()
            },
            other_set_tprs={
                key: [compute_tpr_at_fpr(scores[0], scores[index]) for index in other_indices]
                for key, scores in scores_by_method.items()
            },
            auc_bias=detection.compute_auc("detector").value - unseen_auc,
            fpr=compute_tpr_at_fpr(detection.in_dist_table["detector"], detector_scores[0]),
        )


def print_results(results, example_count):
    best_tprs = {}  # by method, at the penalty with the highest TPR on the examples' set
    for key in results[0].same_set_tprs:
        method, _ = key
        mean_tprs = (
            np.mean([result.same_set_tprs[key] for result in results]),
            np.mean([tpr for result in results for tpr in result.other_set_tprs[key]]),
        )
        best_tprs[method] = max(mean_tprs, best_tprs.get(method, mean_tprs))
    header = (f"{example_count} examples, {len(results)} sets", "TPR on the same set", "TPR on other sets")
    print_table(header, [[method, *(f"{tpr:.1%}" for tpr in tprs)] for method, tprs in best_tprs.items()])
    miss_reduction = 1 - (1 - best_tprs[DETECTOR][0]) / (1 - best_tprs[BASELINE][0])
    print(f"\nReduction of misses on the same set, relative to the baseline: {miss_reduction:.1%}")
    print(f"Bias of the verdict's AUC: {np.mean([result.auc_bias for result in results]):+.3f}")
    print(f"FPR at a nominal 5%: {np.mean([result.fpr for result in results]):.1%}")


def measure_logged_auc_biases(case_name, data_directory):
    """Yield for each OOD set the bias of a validation's AUC, and its bias if 64 inputs were fitted on.

    The reference is fitted on all the inputs of the case, as the saved detector is. It is evaluated
    by its held-out scores on the same inputs as the smaller fit.
    """
    fit_table, test_table, ood_tables = load_feature_tables(case_name, data_directory)
    in_dist_table = concatenate_tables([fit_table, test_table])
    generator = torch.Generator().manual_seed(0)
    for ood_table in ood_tables.values():
        tables = [in_dist_table, ood_table]
        set_sizes = [len(table["_content"]) for table in tables]
        orders = [torch.randperm(size, generator=generator) for size in set_sizes]
        saved = fit_detector(*tables)
        biases = []
        for counts in (count_detector_inputs(set_sizes, MIN_SAMPLE_COUNT), [MIN_SAMPLE_COUNT] * 2):
            in_dist_rows, ood_rows = (order[:count] for order, count in zip(orders, counts, strict=True))
            logged = fit_detector(select_rows(in_dist_table, in_dist_rows), select_rows(ood_table, ood_rows))
            saved_auc = detection_auc(
                saved.in_dist_table["detector"][in_dist_rows], saved.ood_tables["set"]["detector"][ood_rows]
            )
            biases.append(logged.compute_auc("detector").value - saved_auc)
        yield biases


def main():
    parser = create_case_parser(__doc__)
    parser.add_argument("--no-regressions", action="store_true", help="skip the logistic regressions")
    options = parser.parse_args()
    case_names = select_cases(options)
    for example_count in EXAMPLE_COUNTS:
        results = [
            result
            for name in case_names
            for result in measure_case(name, options.data, example_count, not options.no_regressions)
        ]
        print_results(results, example_count)
    biases = np.array([each for name in case_names for each in measure_logged_auc_biases(name, options.data)])
    logged_bias, small_sample_bias = biases.mean(0)
    print(
        f"\nLogged AUC less the saved detector's: {logged_bias:+.3f}, and {biases[:, 0].min():+.3f} at worst."
    )
    print(f"The same if fitted on {MIN_SAMPLE_COUNT} inputs of each set: {small_sample_bias:+.3f}")


if __name__ == "__main__":
    main()
