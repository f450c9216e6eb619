"""What the default early stop costs and saves, on full training runs that it did not stop.

Each recipe trains once for each schedule, under two monitors that score 64 and 200 inputs of each set. The
stop rule and the verdict are then replayed on their histories. Regret is the mean balanced accuracy of the
full run's last three epochs, minus that of the weights that the verdict recommends after the stop.
"""

import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping

from benchmarks.shared.classifier import create_quiet_trainer
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.data import DeviceLoader
from benchmarks.shared.results import load_or_compute_json
from benchmarks.shared.tables import print_table
from benchmarks.stopping.recipes import BATCH_SIZE, HELD_OUT_RECIPES, RECIPES, SCHEDULES, RecipeModule
from lightning_noisegrad import FisherAUCMonitor
from lightning_noisegrad.callbacks.learning_rate_schedule import is_decay_pending, widen_learning_rate_ranges
from lightning_noisegrad.detection.records import compute_mean_auc
from lightning_noisegrad.reporting.verdict_text import Verdict
from lightning_noisegrad.selection.early_stopping import StopRule
from lightning_noisegrad.selection.history import get_metric_above_chance

SAMPLE_COUNTS = (64, 200)
MIN_SATURATING_AUC_DROP = 0.10
MAX_HEALTHY_AUC_DROP = 0.02
MAX_ACCEPTED_REGRET_POINTS = 2


class EpochRecorder(Callback):
    """Records what a stop rule needs besides the monitor's history."""

    def __init__(self):
        self.validation_losses = []
        self.pending_decays = []
        self.learning_rate_ranges = []

    def on_train_start(self, trainer, module):
        self.learning_rate_ranges = widen_learning_rate_ranges(trainer, [])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.learning_rate_ranges = widen_learning_rate_ranges(trainer, self.learning_rate_ranges)
            self.pending_decays.append(is_decay_pending(trainer, self.learning_rate_ranges))
            self.validation_losses.append(float(trainer.callback_metrics["val_loss"]))


def record_run(data_directory, recipe_name, schedule, seed):
    """Train to the end, and return what the replays need as a JSON value."""
    torch.manual_seed(seed)
    recipe = RECIPES[recipe_name]
    scenario = recipe.build_scenario(data_directory, seed)
    options = {"scores": ["fisher", "novelty"], "page": False}
    monitors = {
        str(count): FisherAUCMonitor(scenario.ood_sets, max_samples=count, prefix=str(count), **options)
        for count in SAMPLE_COUNTS
    }
    recorder = EpochRecorder()
    with tempfile.TemporaryDirectory() as output_directory:
        callbacks = [*monitors.values(), recorder]
        trainer = create_quiet_trainer(
            max_epochs=recipe.epoch_count, callbacks=callbacks, default_root_dir=output_directory
        )
        train_loader = DeviceLoader(*scenario.train_data, BATCH_SIZE, shuffle=True)
        validation_loader = DeviceLoader(*scenario.validation_data, 500)
        trainer.fit(RecipeModule(scenario.model, recipe, schedule), train_loader, validation_loader)
    return {
        "recipe": recipe_name,
        "schedule": schedule,
        "histories": {count: monitor.history for count, monitor in monitors.items()},
        "pending_decays": recorder.pending_decays,
        "validation_losses": recorder.validation_losses,
    }


def compute_auc_drop(run):
    """Return how far the Fisher AUC, smoothed over five epochs, ends below its peak on the worst set.

    The peak is taken over the epochs with at least 80% of the final metric above chance.
    """

    def smooth_values(values):
        return np.array([fmean(values[max(0, index - 2) : index + 3]) for index in range(len(values))])

    history = run["histories"][str(max(SAMPLE_COUNTS))]
    metrics = smooth_values([get_metric_above_chance(record) for record in history])
    curves = [
        smooth_values([compute_mean_auc(record, "fisher", name) for record in history])
        for name in history[0]["sets"]
    ]
    return max(aucs[metrics >= 0.8 * metrics[-1]].max() - aucs[-1] for aucs in curves)


@dataclass(frozen=True)
class Outcome:
    """The result of replaying a stop rule on one run. The defaults mean that it did not stop the run."""

    is_reported: bool = False
    saved_epoch_fraction: float = 0.0
    regret_points: float = 0.0


def build_stop_outcome(history, epoch_count, kept_record, is_reported):
    """Return the outcome of stopping after `epoch_count` epochs, and keeping the weights of `kept_record`."""
    final_accuracy = fmean(record["accuracy"] for record in history[-3:])
    regret_points = 100 * (final_accuracy - kept_record["accuracy"])
    return Outcome(is_reported, 1 - epoch_count / len(history), regret_points)


def replay_stop_rule(rule, sample_count, run):
    """Replay `rule` on the history of the monitor that scored `sample_count` inputs of each set."""
    full_history = run["histories"][str(sample_count)]
    is_reported = False
    for epoch_count in range(1, len(full_history)):
        history = full_history[:epoch_count]
        degradations = rule.find_sustained_degradations(history)
        is_reported |= bool(degradations)
        is_pending = partial(bool, run["pending_decays"][epoch_count - 1])
        if degradations and rule.find_continue_reason(history, degradations[0], is_pending) is None:
            best = rule.select_best(history, degradations[0].set_name)
            verdict = Verdict(history, rule, best, history[-1], "best.ckpt", stop=degradations[0])
            return build_stop_outcome(full_history, epoch_count, verdict.kept, is_reported)
    return Outcome(is_reported)


def replay_loss_early_stopping(run):
    """Replay `EarlyStopping("val_loss")`, and keep the epoch with the lowest loss."""
    stopper = EarlyStopping("val_loss")
    losses = run["validation_losses"]
    history = run["histories"][str(max(SAMPLE_COUNTS))]
    for epoch_count, loss in enumerate(losses[:-1], 1):
        if stopper._evaluate_stopping_criteria(torch.tensor(loss))[0]:
            return build_stop_outcome(history, epoch_count, history[np.argmin(losses[:epoch_count])], False)
    return Outcome()


def summarize_outcomes(runs, replay):
    """Return the table cells of the rule that `replay(run)` applies."""

    def format_count(flags):
        return f"{sum(flags)} of {len(flags)}"

    outcomes = [(run, compute_auc_drop(run), replay(run)) for run in runs]
    regrets = [outcome.regret_points for *_, outcome in outcomes]
    saturating = [
        (run, outcome) for run, auc_drop, outcome in outcomes if auc_drop >= MIN_SATURATING_AUC_DROP
    ]
    scheduled = [outcome for run, outcome in saturating if run["schedule"] != "constant"]
    return [
        format_count([regret > MAX_ACCEPTED_REGRET_POINTS for regret in regrets]),
        f"{max(regrets):.1f}",
        format_count([outcome.saved_epoch_fraction > 0 for _, outcome in saturating]),
        format_count([outcome.saved_epoch_fraction > 0 for outcome in scheduled]),
        f"{fmean(outcome.saved_epoch_fraction for _, outcome in saturating):.0%}",
        format_count([outcome.is_reported for _, outcome in saturating]),
        format_count(
            [outcome.is_reported for _, auc_drop, outcome in outcomes if auc_drop <= MAX_HEALTHY_AUC_DROP]
        ),
    ]


def print_summary(runs):
    replays = {
        f"Default, {count} inputs": partial(replay_stop_rule, StopRule(), count) for count in SAMPLE_COUNTS
    }
    replays["`accuracy_weight=0`, 200 inputs"] = partial(replay_stop_rule, StopRule(accuracy_weight=0), 200)
    replays['`EarlyStopping("val_loss")`'] = replay_loss_early_stopping
    header = (
        "Rule",
        "Regret over 2 points",
        "Worst regret",
        "Saturating, stopped",
        "Those with a schedule",
        "Their epochs saved",
        "Saturating, reported",
        "Healthy, reported",
    )
    print_table(header, [[name, *summarize_outcomes(runs, replay)] for name, replay in replays.items()])


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--first-seed", type=int, default=0, help="seeds from 100 on were used to choose the rule"
    )
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    options = parser.parse_args()
    runs = []
    for (seed, schedule), name in product(enumerate(SCHEDULES, options.first_seed), options.recipes):
        record = partial(record_run, options.data, name, schedule, seed)
        runs.append(load_or_compute_json(f"stopping/{name}-{schedule}-{seed}", record))
    print_summary(runs)
    print("\nOn the held-out recipes alone:")
    print_summary([run for run in runs if run["recipe"] in HELD_OUT_RECIPES])


if __name__ == "__main__":
    main()
