"""Martin and Elster's Figure 7 through the callbacks: dogs vs. cats, with dark dogs left out of training.

Each seed is trained for 40 epochs, and then again with `AUCEarlyStopping`.
"""

import tempfile
from functools import partial

import torch
from matplotlib.figure import Figure

from benchmarks.scenarios.from_scratch import build_dark_dogs
from benchmarks.shared.classifier import ClassifierModule, create_quiet_trainer
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.data import DeviceLoader
from benchmarks.shared.environment import MEMORY_FORMAT
from benchmarks.shared.results import load_or_compute_json, save_figure
from benchmarks.shared.tables import print_table
from lightning_noisegrad import AUCEarlyStopping, FisherAUCMonitor
from lightning_noisegrad.detection.records import compute_mean_auc

EPOCH_COUNT = 40
SCORES = ("fisher", "entropy", "gain", "profile")


def record_history(data_directory, seed, extra_callbacks=()):
    """Train, and return the monitor's history."""
    torch.manual_seed(seed)
    scenario = build_dark_dogs(data_directory, seed)
    monitor = FisherAUCMonitor(scenario.ood_sets, max_samples=500, scores=list(SCORES))
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = create_quiet_trainer(
            max_epochs=EPOCH_COUNT, callbacks=[monitor, *extra_callbacks], default_root_dir=output_directory
        )
        trainer.fit(
            ClassifierModule(scenario.model.to(memory_format=MEMORY_FORMAT)),
            DeviceLoader(*scenario.train_data, 64, shuffle=True),
            DeviceLoader(*scenario.validation_data, 500),
        )
    return monitor.history


def plot_history(history, best_epoch, stop_epoch):
    """Save each score's AUC and the accuracy against the epoch, which counts from 1."""
    epochs = range(1, len(history) + 1)
    figure = Figure((9, 4))
    axes = figure.subplots()
    for score in SCORES:
        aucs = [compute_mean_auc(record, score) for record in history]
        axes.plot(epochs, aucs, label=f"{score} AUC", linewidth=3 if score == "fisher" else 1.2)
    axes.plot(epochs, [record["accuracy"] for record in history], "k--", label="balanced accuracy")
    axes.axvline(best_epoch, color="0.3", linestyle=":", label="best checkpoint")
    axes.axvline(stop_epoch, color="0.6", label="early stop")
    axes.set(xlabel="epoch", ylim=(0.1, 1), title="Detecting dark dogs while training without them")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    save_figure(figure, "saturation")


def format_record(record):
    return f"{compute_mean_auc(record, 'fisher'):.2f} / {record['accuracy']:.2f}"


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    torch.backends.cudnn.deterministic = True  # so that the stopped run is a prefix of the full one
    rows = []
    for seed in range(options.seeds):
        full_history = load_or_compute_json(f"saturation-{seed}", partial(record_history, options.data, seed))
        early_stopping = AUCEarlyStopping()
        stopped_history = record_history(options.data, seed, [early_stopping])
        best_record = early_stopping.config.select_best(stopped_history)
        best_epoch = best_record["epoch"] + 1
        cells = map(format_record, (full_history[0], best_record, full_history[-1]))
        rows.append([seed, len(stopped_history), best_epoch, *cells])
        if seed == 0:
            plot_history(full_history, best_epoch, len(stopped_history))
    header = (
        "Seed",
        "Stops after epoch",
        "Best epoch",
        "AUC / accuracy at epoch 1",
        "At the best",
        f"At epoch {EPOCH_COUNT}",
    )
    print_table(header, rows)


if __name__ == "__main__":
    main()
