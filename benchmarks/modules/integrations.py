"""Third-party models and LightningModules, fitted with `NoiseGradMonitor()` and no options.

The first table has the logged values, each `NoiseGradWarning`, and the Fisher form's cost in forward passes.
The second checks 16 public modules: each should end with a detector that loads, the weights of a run without
the monitor, and no wrong accuracy or R². The inputs are synthetic. The `bench` extra has the libraries.
"""

import tempfile
import warnings
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial

import lightning as L
import torch

from benchmarks.modules import library_modules, public_modules, third_party_models
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.results import RESULTS_DIRECTORY
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import compute_ratios, format_ratios, measure_interleaved
from lightning_noisegrad import NoiseGradMonitor, NoiseGradWarning, UnusualInputDetector
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.fisher.fisher_pass import FisherPass
from lightning_noisegrad.tasks.task_runner import TaskRunner

QUIET_OPTIONS = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
PUBLIC_CASES = public_modules.CASES | library_modules.CASES
METRIC_KEYS = ("saturation/accuracy", "saturation/r2")
METRIC_TOLERANCE = 1e-4
TIMED_INPUT_COUNT = 24


@contextmanager
def record_package_warnings():
    """Yield a list that, after the block, holds the message of each `NoiseGradWarning` raised in it."""
    messages = []
    with warnings.catch_warnings(record=True, category=NoiseGradWarning, action="always") as records:
        yield messages
    messages += [str(record.message) for record in records if record.category is NoiseGradWarning]


def describe_error(error):
    if isinstance(error, ModuleNotFoundError):
        return f"Needs {error.name}, which is not installed"
    return " ".join(f"{type(error).__name__}: {error}".split())


def measure_fisher_cost(module, batch, task_name):
    """Return the time of the Fisher form in forward passes, formatted."""
    inputs = Inputs.from_value(batch)
    if not inputs.is_packed:
        inputs = inputs[:TIMED_INPUT_COUNT]
    with TaskRunner.open(module, inputs, task=task_name) as runner:
        functions = {
            "fisher": partial(FisherPass(runner), inputs),
            "forward": partial(runner.predict_in_chunks, inputs),
        }
        times = measure_interleaved(functions, round_count=3)
    return format_ratios(compute_ratios(times["fisher"], times["forward"]))


def measure_third_party_model(name):
    """Fit the case for one epoch, and return its table row."""
    torch.manual_seed(0)
    try:
        module, train_loader, validation_loader, batch = third_party_models.CASES[name]()
    except ModuleNotFoundError as error:
        return [name, *[""] * 6, describe_error(error)]
    logger = L.pytorch.loggers.CSVLogger(RESULTS_DIRECTORY / "integrations", name, 0)
    with record_package_warnings() as warning_messages:
        monitor = NoiseGradMonitor()
        trainer = L.Trainer(max_epochs=1, callbacks=[monitor], logger=logger, **QUIET_OPTIONS)
        trainer.fit(module, train_loader, validation_loader)
    UnusualInputDetector.load(monitor.detector_path, module)
    row = monitor.report.rows[-1]
    record = monitor.monitor.history[-1]
    cost = measure_fisher_cost(module, batch, record["task"]) if "fisher/auc" in row else ""
    logged_values = [row.get(key, "") for key in ("fisher/auc", "novelty/auc", "noisegrad/sigma")]
    return [name, record["task"], record["accuracy"], *logged_values, cost, "; ".join(warning_messages)]


def fit_seeded(fit_case, output_directory, callbacks):
    L.seed_everything(0, verbose=False)
    trainer_options = {
        "callbacks": callbacks,
        "default_root_dir": output_directory,
        "logger": False,
        "accelerator": "cpu",
    }
    return fit_case(trainer_options | QUIET_OPTIONS)


def are_weights_equal(first_module, second_module):
    first = first_module.state_dict()
    second = second_module.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def check_logged_metric(row, expected_metrics):
    """Return whether the accuracy or R² in `row` is correct, and a description. Logging none is correct."""
    for key in METRIC_KEYS:
        if key not in row:
            continue
        if key not in expected_metrics:
            return False, f"{key} {row[key]:.4f}, but none should be logged"
        is_correct = abs(row[key] - expected_metrics[key]) < METRIC_TOLERANCE
        return is_correct, f"{key} {row[key]:.4f} {'=' if is_correct else '≠'} {expected_metrics[key]:.4f}"
    return True, "none logged" + "".join(
        f" ({key} is {value:.4f})" for key, value in expected_metrics.items()
    )


def find_detector_error(monitor, module):
    """Return why the saved detector does not load, or None if it does."""
    if not monitor.detector_path:
        return "No detector was saved"
    try:
        UnusualInputDetector.load(monitor.detector_path, module)
    except Exception as error:
        return describe_error(error)
    return None


@dataclass(frozen=True)
class CheckResult:
    """A table row. The cells that a failed fit cannot fill stay empty."""

    has_passed: bool
    task_name: str = ""
    warning_count: int | str = ""
    has_detector: bool | str = ""
    has_equal_weights: bool | str = ""
    metric_description: str = ""
    messages: str = ""


def check_public_module(fit_case):
    """Fit the case without the monitor and with it, and compare the two."""
    monitor = NoiseGradMonitor()
    with tempfile.TemporaryDirectory() as output_directory, record_package_warnings() as warning_messages:
        try:
            unmonitored = fit_seeded(fit_case, output_directory, [])
            monitored = fit_seeded(fit_case, output_directory, [monitor])
        except Exception as error:
            return CheckResult(has_passed=False, messages=describe_error(error))
        if monitored.callbacks:
            monitor = monitored.callbacks[0]
        detector_error = find_detector_error(monitor, monitored.module)
    history = monitor.monitor.history
    last_row = monitor.report.rows[-1] if monitor.report.rows else {}
    has_equal_weights = are_weights_equal(unmonitored.module, monitored.module)
    is_metric_correct, metric_description = check_logged_metric(last_row, unmonitored.expected_metrics)
    return CheckResult(
        has_passed=detector_error is None and has_equal_weights and is_metric_correct,
        task_name=history[-1]["task"] if history else "",
        warning_count=len(warning_messages),
        has_detector=detector_error is None,
        has_equal_weights=has_equal_weights,
        metric_description=metric_description,
        messages="; ".join(filter(None, [detector_error, *warning_messages])),
    )


def print_cost_table(names):
    header = (
        "Case",
        "Task",
        "Accuracy or R²",
        "Fisher AUC",
        "Novelty AUC",
        "σ",
        "Fisher form in forward passes",
        "Warnings",
    )
    print_table(header, map(measure_third_party_model, names))


def print_check_table(names):
    results = {name: check_public_module(PUBLIC_CASES[name]) for name in names}
    header = (
        "Case",
        "Passes",
        "Task",
        "Warnings",
        "Detector",
        "Same weights",
        "Logged and expected metric",
        "Error or warnings",
    )
    print_table(header, [[name, *astuple(result)] for name, result in results.items()])
    print(f"\n{sum(result.has_passed for result in results.values())} of {len(results)} public modules pass.")


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("names", nargs="*", help="substrings of the cases' names; all cases by default")
    parser.add_argument("--public", action="store_true", help="only the 16 public modules")
    options = parser.parse_args()
    model_names = filter_names(third_party_models.CASES, options.names)
    public_names = filter_names(PUBLIC_CASES, options.names)
    if model_names and not options.public:
        print_cost_table(model_names)
    if public_names:
        print_check_table(public_names)


if __name__ == "__main__":
    main()
