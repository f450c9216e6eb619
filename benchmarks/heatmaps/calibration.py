"""How well σ tracks a real run: the true accuracy drop at the accurate σ and at the heatmaps' pooled σ.

Each epoch's weights are kept, and calibrated in order as the callback does it. The true drop comes from a
plain loop with many draws, which are new at each epoch. The pretrained case needs timm.
"""

import copy
import math
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.scenarios import from_scratch
from benchmarks.scenarios.scenario import Scenario
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.results import load_or_compute_json
from benchmarks.shared.tables import print_table
from benchmarks.shared.training import load_or_train_snapshots
from benchmarks.stopping.recipes import build_normalized_cnn, build_open_set, load_images
from lightning_noisegrad.calibration.drop_estimators import CleanBaseline
from lightning_noisegrad.calibration.noise_evaluator import CalibrationConfig
from lightning_noisegrad.calibration.sigma_pooling import SigmaEstimate, refine_heatmap_sigma
from lightning_noisegrad.calibration.sigma_search import calibrate_noise_levels
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.tasks.task_runner import TaskRunner

VALIDATION_COUNT = 600
SIGMA_FACTORS = (0.6, 1.0, 1.5, 2.3)  # the true drop is measured at these multiples of a calibrated σ
TRUE_CURVE_SEED = 999
ANTITHETIC_PAIR_COUNT = 160
SHARD_COUNT = 4  # the drop varies far more between draws than between inputs, so each draw sees one shard
MIN_ACCEPTED_DROP = 0.03
MAX_ACCEPTED_DROP = 0.07
MAX_ACCEPTED_HEATMAP_DROP = 0.12
EPOCHS_AFTER_BEST = 3
BATCH_SIZE = 64


def build_pretrained_scenario(data_directory, seed):
    """An ImageNet ResNet-18 on five classes of scenes at 32x32."""
    import timm

    def select_known(images, labels, count):
        return (images[labels < 5][:count] - 0.45) / 0.225, labels[labels < 5][:count]

    train_images, train_labels, test_images, test_labels = load_images(data_directory, "intel_scenes", 32)
    return Scenario(
        model=timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5),
        train_data=select_known(train_images, train_labels, 640),
        validation_data=select_known(test_images, test_labels, 300),
        ood_sets={},
    )


_build_small_images = partial(build_open_set, build_network=build_normalized_cnn)

CASES = {  # name: (scenario builder, epoch count)
    "new digits": (partial(from_scratch.build_digits, train_count=2000), 8),
    "CIFAR": (partial(_build_small_images, dataset_name="cifar10", class_count=6), 8),
    "scenes": (partial(_build_small_images, dataset_name="intel_scenes", class_count=5), 8),
    "other cards": (from_scratch.build_credit_cards, 8),
    "ResNet-18": (build_pretrained_scenario, 5),
}


@torch.no_grad()
def measure_true_drops(model, inputs, labels, sigmas, pair_count):
    """Return the fraction of the balanced accuracy above chance that is lost at each of `sigmas`."""
    logits = model(inputs)
    noisy_model = copy.deepcopy(model)
    sample_weights = 1 / labels.bincount()[labels] / len(labels.unique())
    clean_correct = (logits.argmax(1) == labels).float()
    accuracy_losses = torch.zeros(len(sigmas))
    for pair_index in range(pair_count):
        rows = slice(pair_index % SHARD_COUNT, None, SHARD_COUNT)
        noises = [torch.randn_like(weight) * weight for weight in model.parameters()]
        for (sigma_index, sigma), sign in product(enumerate(sigmas), (1, -1)):
            for noisy, clean, noise in zip(noisy_model.parameters(), model.parameters(), noises, strict=True):
                torch.add(clean, noise, alpha=sign * sigma, out=noisy)
            noisy_correct = (noisy_model(inputs[rows]).argmax(1) == labels[rows]).float()
            accuracy_losses[sigma_index] += sample_weights[rows] @ (clean_correct[rows] - noisy_correct)
    mean_losses = accuracy_losses * SHARD_COUNT / (2 * pair_count)
    accuracy_above_chance = sample_weights @ clean_correct - 1 / logits.shape[1]
    return (mean_losses / accuracy_above_chance).tolist()


@contextmanager
def open_calibrator(model, tensor, labels):
    """Yield `calibrate(seed, start, ...)`, which has the clean logits, as from a validation."""
    inputs = Inputs.from_value(tensor)
    sample_hashes = torch.arange(len(labels))
    sample = replace(Sample.from_batches([inputs], labels), sample_hashes=sample_hashes)
    with TaskRunner.open(model, inputs) as runner:
        baseline = compute_baseline(runner, inputs, labels, sample_hashes)

        def calibrate(seed, start, round_scale=1, is_rough=True):
            config = CalibrationConfig(seed=seed)
            return calibrate_noise_levels(
                runner, sample, config, start, Collective(), baseline, is_rough, round_scale
            )

        yield calibrate


def compute_baseline(runner, inputs, labels, sample_hashes):
    task = runner.task
    logits = runner.predict_in_chunks(inputs)
    metric = task.compute_metric(task.compute_metric_state(task.compute_outcomes(logits, labels)))
    columns = {"margin": task.compute_margins(logits, labels), "label": labels, "content": sample_hashes}
    return CleanBaseline(metric, columns)


def calibrate_snapshots(snapshots, inputs, labels, seeds, is_rough):
    """Return, for each seed, each epoch's `Calibration`, which starts from the previous one."""
    runs = {seed: [] for seed in seeds}
    for epoch, model in snapshots.items():
        with open_calibrator(model, inputs, labels) as calibrate:
            for seed, run in runs.items():
                previous = run[-1] if run else None
                run.append(calibrate(100 * seed + epoch, previous, is_rough=is_rough))
    return list(runs.values())


def pool_tracked_runs(snapshots, inputs, labels, runs, steps_per_epoch):
    """Return `(kept epoch index, whether it is the last, heatmaps' σ, added evaluations)` for each ending.

    Each of the tracked `runs` ends at each epoch in turn. It keeps that epoch's weights, or else those of
    `EPOCHS_AFTER_BEST` epochs earlier.
    """
    endings = []
    for (kept_index, epoch), is_last in product(enumerate(snapshots), (True, False)):
        epoch_count = epoch if is_last else epoch + EPOCHS_AFTER_BEST
        if epoch_count > len(snapshots):
            continue
        with open_calibrator(snapshots[epoch], inputs, labels) as calibrate:
            for run_index, run in enumerate(runs):
                estimates = [
                    SigmaEstimate.from_calibration(calibration, tracked_epoch * steps_per_epoch)
                    for tracked_epoch, calibration in enumerate(run[:epoch_count], 1)
                ]
                seed = -(100 * run_index + epoch)
                outcome = refine_and_count(partial(calibrate, seed), estimates, epoch * steps_per_epoch)
                endings.append((kept_index, is_last, *outcome))
    return endings


def refine_and_count(calibrate, estimates, step):
    """Return the heatmaps' σ at `step`, and the number of evaluations that it added."""
    added = []

    def calibrate_and_record(start, round_scale):
        added.append(calibrate(start, round_scale))
        return added[-1]

    pooled = refine_heatmap_sigma(calibrate_and_record, estimates, step, CalibrationConfig().drop)
    return pooled.sigma, sum(calibration.evaluations for calibration in added)


def measure_true_curves(snapshots, inputs, labels, pair_count):
    """Return `(sigmas, true drops)` for each epoch."""
    (calibrations,) = calibrate_snapshots(snapshots, inputs, labels, [TRUE_CURVE_SEED], is_rough=False)
    curves = []
    for model, calibration in zip(snapshots.values(), calibrations, strict=True):
        sigmas = [factor * calibration.sigma for factor in SIGMA_FACTORS]
        curves.append((sigmas, measure_true_drops(model, inputs, labels, sigmas, pair_count)))
    return curves


def interpolate_drop(curve, sigma):
    """Interpolate linearly in σ². Beyond the curve's ends return NaN, which no range accepts."""
    sigmas, drops = curve
    return np.interp(sigma**2, np.square(sigmas), drops, left=np.nan, right=np.nan)


def format_accepted_count(true_drops, max_drop):
    true_drops = np.asarray(true_drops)
    is_accepted = (true_drops >= MIN_ACCEPTED_DROP) & (true_drops <= max_drop)
    return f"{is_accepted.sum()} of {is_accepted.size}"


def interpolate_run_drops(curves, runs):
    """Return the true drop of each `Calibration` in `runs`, shaped (seed, epoch)."""
    sigmas = [[calibration.sigma for calibration in run] for run in runs]
    return np.array([list(map(interpolate_drop, curves, run_sigmas)) for run_sigmas in sigmas])


@dataclass
class Case:
    """A run's weights by epoch, its validation data, and each epoch's `(sigmas, true drops)`."""

    snapshots: dict
    inputs: torch.Tensor
    labels: torch.Tensor
    curves: list
    steps_per_epoch: int


def load_case(name, data_directory, pair_count):
    build_scenario, epoch_count = CASES[name]
    torch.manual_seed(0)
    scenario = build_scenario(data_directory, 0)
    epochs = range(1, epoch_count + 1)
    snapshots = load_or_train_snapshots(
        f"calibration-{name}", scenario.model, *scenario.train_data, epochs, BATCH_SIZE
    )
    inputs, labels = (tensor[:VALIDATION_COUNT] for tensor in scenario.validation_data)
    torch.manual_seed(0)
    curves = load_or_compute_json(
        f"true drops/{name}, {pair_count} pairs",
        partial(measure_true_curves, snapshots, inputs, labels, pair_count),
    )
    return Case(snapshots, inputs, labels, curves, math.ceil(len(scenario.train_data[1]) / BATCH_SIZE))


def measure_accurate_search(case, seeds):
    """Return the cells of the search that `calibrate_sigma` runs, by column name."""
    runs = calibrate_snapshots(case.snapshots, case.inputs, case.labels, seeds, is_rough=False)
    # Each array has shape (seed, epoch).
    true_drops = interpolate_run_drops(case.curves, runs)
    logged_drops = np.array([[calibration.drop for calibration in run] for run in runs])
    evaluation_counts = np.array([[calibration.evaluations for calibration in run] for run in runs])
    error_points = 100 * (logged_drops - true_drops)
    return {
        "True drop within 3 to 7%": format_accepted_count(true_drops, MAX_ACCEPTED_DROP),
        "Its mean": f"{np.nanmean(true_drops):.1%}",
        "Logged minus true, in points": f"{np.nanmean(error_points):+.1f} ± {np.nanstd(error_points):.1f}",
        "Evaluations, cold start": f"{evaluation_counts[:, 0].mean():.0f}",
        "Warm start": f"{evaluation_counts[:, 1:].mean():.0f}",
    }


def measure_pooled_sigma(case, seeds):
    """Return the cells of the last heatmaps' σ in a monitored fit, by column name."""
    runs = calibrate_snapshots(case.snapshots, case.inputs, case.labels, seeds, is_rough=True)
    endings = pool_tracked_runs(case.snapshots, case.inputs, case.labels, runs, case.steps_per_epoch)
    kept_indices, is_last, sigmas, added_counts = map(np.array, zip(*endings, strict=True))
    true_drops = np.array(list(map(interpolate_drop, [case.curves[index] for index in kept_indices], sigmas)))
    format_count = partial(format_accepted_count, max_drop=MAX_ACCEPTED_HEATMAP_DROP)
    return {
        "Within 3 to 12%, last weights": format_count(true_drops[is_last]),
        "Earlier weights": format_count(true_drops[~is_last]),
        "One-epoch runs": format_count(true_drops[is_last & (kept_indices == 0)]),
        "Median drop": f"{np.nanmedian(true_drops):.1%}",
        "Added evaluations": f"{added_counts.mean():.0f}",
        "Logged σ, without pooling": format_count(interpolate_run_drops(case.curves, runs)),
    }


MEASUREMENTS = {"accurate": measure_accurate_search, "pooled": measure_pooled_sigma}


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--cases", nargs="+", default=[], help="substrings of the cases' names")
    parser.add_argument("--searches", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--pairs", type=int, default=ANTITHETIC_PAIR_COUNT, help="of draws for a true drop")
    options = parser.parse_args()
    cases = {
        name: load_case(name, options.data, options.pairs) for name in filter_names(CASES, options.cases)
    }
    for search in options.searches:
        rows = [{"Run": name} | MEASUREMENTS[search](case, options.seeds) for name, case in cases.items()]
        print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
