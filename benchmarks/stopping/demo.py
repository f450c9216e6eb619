"""The demo's recommended checkpoint against the end of the same run without the stop, for several seeds."""

import tempfile
from functools import partial

import torch

import benchmarks.shared.environment  # noqa: F401  (silences the libraries' logs)
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.results import load_or_compute_json
from benchmarks.shared.tables import print_table
from lightning_noisegrad.demo.__main__ import run_demo

METRIC_KEYS = ("saturation/accuracy", "fisher/auc")


def compare_with_full_run(seed):
    """Run the demo with early stopping and without, and return the seed's table row."""
    options = {"accelerator": "cpu", "enable_checkpointing": True}
    with tempfile.TemporaryDirectory() as log_directory:
        stopped_report = run_demo(seed, log_directory, early_stop=True, **options).report
        kept_step = torch.load(stopped_report.checkpoint_path)["global_step"]
        full_report = run_demo(seed, log_directory, early_stop=False, **options).report
    kept_epoch = [row["step"] for row in stopped_report.rows].index(kept_step)
    compared_rows = stopped_report.rows[kept_epoch], full_report.rows[-1]
    metrics = [f"{row[key]:.3f}" for row in compared_rows for key in METRIC_KEYS]
    return [seed, len(stopped_report.rows) - 1, kept_epoch, *metrics]


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    header = (
        "Seed",
        "Stops at epoch",
        "Keeps epoch",
        "Its accuracy",
        "Its Fisher AUC",
        "Full run's accuracy",
        "Its Fisher AUC",
    )
    rows = [
        load_or_compute_json(f"stopping/demo-{seed}", partial(compare_with_full_run, seed))
        for seed in parser.parse_args().seeds
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
