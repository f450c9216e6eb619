"""Whether the error rate that `accept` certifies holds on fresh inputs, and how many inputs it accepts.

Each network runs once, and its pooled features and logit statistics are cached. Every refit draws 500
labelled rows (at most half), fits the near-duplicate groups, the flag's threshold and the certified threshold
on them, and is tested on the remaining rows. `--detector-fits` of the refits also fit `novelty` and the heads
on those rows and 200 OOD examples. The others reuse the latest scores, which are leave-one-group-out for the
rows of that fit.

In the mix, a fifth of the inputs are unseen OOD inputs, and each accepted one counts as an error. The
comparison of the AURC needs torch-uncertainty.
"""

from dataclasses import dataclass
from statistics import fmean

import torch

from benchmarks.scenarios.cases import MAX_FIT_COUNT, load_trained_scenario
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.results import load_or_compute_tensors
from benchmarks.shared.tables import print_table
from lightning_noisegrad.data.columns import concatenate_tables, select_rows
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.detection.acceptance import (
    DEFAULT_MAX_ERROR_RATE,
    build_certification_sample,
    compute_gated_log_odds,
)
from lightning_noisegrad.detection.near_duplicates import assign_duplicate_groups
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.detection.selective_risk import (
    certify_threshold,
    compute_aurc,
    compute_risk_coverage_curve,
)
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task_runner import TaskRunner

CASE_NAMES = (
    "Public ResNet-20 on CIFAR-10",
    "Public ResNet-32 on CIFAR-10",
    "LeNet on digits",
    "MLP on credit cards",
    "MiniLM frozen on Banking77",
    "ResNet-18 fine-tuned on scenes",
)
MAX_IN_DIST_COUNT = 2000
OOD_EXAMPLE_COUNT = 200  # divided equally among the sets
MIX_OOD_FRACTION = 0.2
SCORE_COLUMNS = ("detector", "_confidence", "_margin")


@dataclass(frozen=True)
class RefitResult:
    """One refit's results on fresh inputs. Without a certificate, it accepts none."""

    is_certified: bool
    is_rate_kept: bool
    coverage: float
    hindsight_coverage: float  # of the best threshold on the fresh inputs, with or without the flag
    mix_errors: tuple[float, ...]  # per input, at equal coverage: `accept`, the softmax, the detector


def load_tables(case_name, data_directory):
    """Return the task, the table of the labelled in-distribution inputs, and `{OOD set name: table}`."""

    def compute_tables():
        scenario = load_trained_scenario(case_name, data_directory)
        inputs, labels = (tensor[:MAX_IN_DIST_COUNT] for tensor in scenario.validation_data)
        scorer = Scorer(["detector"])
        with TaskRunner.open(scenario.model, Inputs.from_value(inputs), task="multiclass") as runner:

            def compute_table(tensor, labels=None):
                batch = Inputs.from_value(tensor)
                return {**scorer.compute_table(runner, batch, labels), "_content": hash_rows(batch)}

            ood_tables = {name: compute_table(tensor) for name, tensor in scenario.ood_sets.items()}
            return runner.task.outputs, compute_table(inputs, labels), ood_tables

    output_count, *tables = load_or_compute_tensors(f"acceptance/{case_name}", compute_tables)
    return Multiclass(output_count), *tables


def split_table(table, max_fit_count, generator):
    """Return random rows to fit on, which are at most half, and the remaining rows in random order."""
    order = torch.randperm(len(table["_content"]), generator=generator)
    fit_count = min(max_fit_count, len(order) // 2)
    return select_rows(table, order[:fit_count]), select_rows(table, order[fit_count:])


def compute_best_coverage(confidences, is_error):
    coverages, risks = compute_risk_coverage_curve(confidences, is_error)
    return float((coverages * (risks <= DEFAULT_MAX_ERROR_RATE)).max())


def score_rows(task, in_dist_table, ood_tables, generator):
    """Fit the detector on random rows. Return the scores of all in-distribution rows and of unseen OOD rows.

    The rows of the fit come first, with their leave-one-group-out scores.
    """
    fit_table, other_table = split_table(in_dist_table, MAX_FIT_COUNT, generator)
    example_count = OOD_EXAMPLE_COUNT // len(ood_tables)
    ood_splits = {name: split_table(table, example_count, generator) for name, table in ood_tables.items()}
    example_tables = {name: examples for name, (examples, _) in ood_splits.items()}
    detection = DetectionScores.from_tables(task, Scorer(["detector"]), fit_table, example_tables, True)
    unseen_table = concatenate_tables([unseen for _, unseen in ood_splits.values()])
    for table in (other_table, unseen_table):
        for fit in detection.fits.values():
            table |= fit(table)
        table["detector"] = table["detector"].double()
    return concatenate_tables([fit_table, other_table]), unseen_table


def measure_refit(task, fit_table, fresh_table, ood_table, generator):
    """Fit the groups and both thresholds on `fit_table`, and test them on the other two tables."""
    (group_ids,) = assign_duplicate_groups([fit_table])
    detection = DetectionScores(task, ["detector"], {**fit_table, "_group": group_ids}, {}, {})
    sample = build_certification_sample(detection, "detector")
    certificate = certify_threshold(**sample, max_error_rate=DEFAULT_MAX_ERROR_RATE)

    fresh_count = len(fresh_table["_content"])
    ood_count = round(fresh_count * MIX_OOD_FRACTION / (1 - MIX_OOD_FRACTION))
    ood_rows = torch.randperm(len(ood_table["_content"]), generator=generator)
    ood_rows = ood_rows[torch.arange(ood_count) % len(ood_rows)]  # Rows repeat if there are too few.
    mix_table = {name: torch.cat([fresh_table[name], ood_table[name][ood_rows]]) for name in SCORE_COLUMNS}
    ood_scores = mix_table["detector"]
    confidences = compute_gated_log_odds(mix_table, ood_scores, fit_table["detector"].sort().values)
    is_accepted = confidences > (certificate.threshold if certificate else torch.inf)
    is_fresh_error = task.compute_errors(fresh_table["_outcomes"]) > 0
    is_mix_error = torch.ones_like(is_accepted)
    is_mix_error[:fresh_count] = is_fresh_error
    is_fresh_accepted = is_accepted[:fresh_count]
    fresh_error_count = is_fresh_error[is_fresh_accepted].sum()
    rankings = (confidences, mix_table["_confidence"], -ood_scores)
    accepted_rows = [ranking.topk(int(is_accepted.sum())).indices for ranking in rankings]
    return RefitResult(
        is_certified=certificate is not None,
        is_rate_kept=bool(fresh_error_count <= DEFAULT_MAX_ERROR_RATE * is_fresh_accepted.sum()),
        coverage=float(is_fresh_accepted.double().mean()),
        hindsight_coverage=max(
            compute_best_coverage(ranking[:fresh_count], is_fresh_error) for ranking in rankings[:2]
        ),
        mix_errors=tuple(float(is_mix_error[rows].sum() / len(is_mix_error)) for rows in accepted_rows),
    )


def iter_refit_results(task, in_dist_table, ood_tables, refit_count, detector_fit_count):
    generator = torch.Generator().manual_seed(0)
    for refit_indices in torch.arange(refit_count).tensor_split(detector_fit_count):
        scored_table, ood_table = score_rows(task, in_dist_table, ood_tables, generator)
        fit_count = min(MAX_FIT_COUNT, len(scored_table["_content"]) // 2)
        splits = (
            select_rows(scored_table, slice(fit_count)),
            select_rows(scored_table, slice(fit_count, None)),
        )
        for _ in refit_indices:
            yield measure_refit(task, *splits, ood_table, generator)
            splits = split_table(scored_table, MAX_FIT_COUNT, generator)


def format_results(results):
    certified_results = [result for result in results if result.is_certified]
    fractions = [
        fmean(result.is_certified for result in results),
        fmean(result.is_rate_kept for result in certified_results) if certified_results else torch.nan,
        fmean(result.coverage for result in results),
        fmean(result.hindsight_coverage for result in results),
    ]
    mix_errors = map(fmean, zip(*(result.mix_errors for result in results), strict=True))
    return [*(f"{fraction:.1%}" for fraction in fractions), *(f"{error:.2%}" for error in mix_errors)]


def iter_result_rows(tables_by_case, refit_count, detector_fit_count):
    all_results = []
    for case_name, tables in tables_by_case.items():
        results = list(iter_refit_results(*tables, refit_count, detector_fit_count))
        all_results += results
        yield [case_name, *format_results(results)]
    yield ["All", *format_results(all_results)]


def compare_aurc(task, table):
    """Return our AURC of the logit margin, and torch-uncertainty's."""
    from torch_uncertainty.metrics import AURC

    margins = table["_margin"]
    is_error = task.compute_errors(table["_outcomes"]) > 0
    # Its metric ranks by each row's maximum, and counts an error where the argmax is not the target.
    expected = AURC()(torch.stack([margins, margins - 1], 1), is_error.long())
    return f"{compute_aurc(margins, is_error):.6f}", f"{expected:.6f}"


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--refits", type=int, default=200, help="the number of refits of each network")
    parser.add_argument("--detector-fits", type=int, default=40, help="how many of them refit the OOD score")
    parser.add_argument("names", nargs="*", help="use only the networks whose name contains one of these")
    options = parser.parse_args()
    tables_by_case = {
        name: load_tables(name, options.data) for name in filter_names(CASE_NAMES, options.names)
    }
    header = (
        f"{options.refits} refits",
        "Certified",
        "Rate kept, if certified",
        "Coverage",
        "In hindsight",
        "Errors on the mix",
        "With the softmax",
        "With the detector",
    )
    print_table(header, iter_result_rows(tables_by_case, options.refits, options.detector_fits))
    aurc_rows = ([name, *compare_aurc(task, table)] for name, (task, table, _) in tables_by_case.items())
    print_table(("AURC", "Ours", "torch-uncertainty"), aurc_rows)


if __name__ == "__main__":
    main()
