"""Coverage and mean width of the 95% intervals of the AUC and the catch rate, against the analytic values.

Run: python -m benchmarks.detection.intervals
"""

from itertools import product

import numpy as np
import torch
from scipy.stats import norm

from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.tables import print_table
from lightning_noisegrad.detection.auc import compute_grouped_auc, compute_tpr_at_fpr
from lightning_noisegrad.detection.intervals import compute_tpr_interval

FPR = 0.05
AUCS = (0.6, 0.8, 0.95, 0.99)
# The numbers of in-distribution groups and of OOD groups, and the rows in each group.
SAMPLE_SIZES = (
    (300, 5, 1),
    (300, 10, 1),
    (300, 20, 1),
    (20, 20, 1),
    (30, 300, 1),
    (500, 500, 1),
    (15, 3, 20),
)
WITHIN_GROUP_STD = 0.1


def build_binormal(auc, std):
    """Return the distribution of normal OOD scores. Here and below, in-distribution scores are N(0, 1)."""
    mean = norm.ppf(auc) * np.hypot(1, std)
    return (lambda z: mean + std * z), norm.sf(norm.isf(FPR), mean, std)


def build_exponential(auc):
    """Return the distribution that is exponential on a scale where the in-distribution scores are too."""
    rate = (1 - auc) / auc
    return (lambda z: norm.isf(np.exp(norm.logsf(z) / rate))), FPR**rate


def build_mixture(auc):
    """Return the distribution in which some OOD scores are in-distribution, and the others far above."""
    overlap = 2 * (1 - auc)
    cutoff = norm.ppf(overlap)
    return (lambda z: np.where(z < cutoff, norm.ppf(norm.cdf(z) / overlap), 100)), 1 - overlap * (1 - FPR)


# Each maps an AUC to a function from N(0, 1) values to OOD scores, and the true positive rate at `FPR`.
DISTRIBUTIONS = {
    "normal": lambda auc: build_binormal(auc, 1),
    "normal, std 3": lambda auc: build_binormal(auc, 3),
    "normal, std 1/3": lambda auc: build_binormal(auc, 1 / 3),
    "exponential": build_exponential,
    "mixture": build_mixture,
}


def sample_groups(rng, group_count, group_size):
    """Return N(0, 1) values that are strongly correlated within each group, and their group ids."""
    ids = np.arange(group_count).repeat(group_size)
    values = rng.normal(size=group_count)[ids] + WITHIN_GROUP_STD * rng.normal(size=len(ids))
    return values / np.hypot(1, WITHIN_GROUP_STD), torch.from_numpy(ids)


def measure_coverage(distribution, true_auc, sample_size, trial_count):
    """Return the coverage and the mean width of the AUC's interval, and then those of the catch rate's."""
    rng = np.random.default_rng(0)
    to_ood_scores, true_tpr = DISTRIBUTIONS[distribution](true_auc)
    in_dist_count, ood_count, group_size = sample_size
    results = []
    for _ in range(trial_count):
        in_dist_values, in_dist_ids = sample_groups(rng, in_dist_count, group_size)
        ood_values, ood_ids = sample_groups(rng, ood_count, group_size)
        in_dist_scores = torch.from_numpy(in_dist_values)
        ood_scores = torch.from_numpy(to_ood_scores(ood_values))
        group_ids = [in_dist_ids, ood_ids]
        auc = compute_grouped_auc(in_dist_scores, [ood_scores], group_ids)
        tpr = compute_tpr_at_fpr(in_dist_scores, ood_scores, FPR)
        low, high = compute_tpr_interval(tpr, in_dist_scores, ood_scores, FPR, group_ids)
        results.append(
            [auc.low <= true_auc <= auc.high, auc.high - auc.low, low <= true_tpr <= high, high - low]
        )
    return np.mean(results, 0).tolist()


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("--trials", type=int, default=1000, help="simulated samples for each row")
    trial_count = parser.parse_args().trials
    header = ["Scores", "AUC", "Validation groups", "OOD groups", "Group size"]
    header += ["AUC coverage", "AUC width", "Catch rate coverage", "Catch rate width"]
    rows = (
        [name, auc, *size, *(f"{value:.3f}" for value in measure_coverage(name, auc, size, trial_count))]
        for name, auc, size in product(DISTRIBUTIONS, AUCS, SAMPLE_SIZES)
    )
    print_table(header, rows)


if __name__ == "__main__":
    main()
