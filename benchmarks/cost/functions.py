"""Each public function's time on one input and on many, for a small and a large untrained model.

Times are in milliseconds, and in brackets in forward passes on the same inputs. `calibrate_sigma`, `fit` and
`audit` need a data set, so they run only on many inputs, and are timed once.
"""

import contextlib
import io
import statistics
import tempfile
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.cost.workloads import build_workload
from benchmarks.shared.classifier import ClassifierModule
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import measure_interleaved, measure_seconds
from lightning_noisegrad import UnusualInputDetector, audit, calibrate_sigma, log_fisher_form, noisegrad

WORKLOAD_NAMES = ("MLP", "ResNet-18, ImageNet stem, 32x32")
INPUT_COUNT = 64
NOISE_DRAWS = 24
SIGMA = 0.1


def run_audit(model, loader, ood_inputs):
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        audit(ClassifierModule(model), loader, ood_inputs, log_dir=directory)


def measure_workload(name):
    """Return `{input count: {function name: seconds}}`. The labels are the model's own predictions."""
    model, inputs = build_workload(name, INPUT_COUNT)
    forward = torch.no_grad()(model.forward)
    ood_inputs = inputs.flip(1) + 1
    loader = DataLoader(TensorDataset(inputs, forward(inputs).argmax(1)), INPUT_COUNT)
    fit_detector = partial(UnusualInputDetector.fit, model, loader, unusual=ood_inputs)
    detector = fit_detector()
    functions = {
        "forward": forward,
        "log_fisher_form": partial(log_fisher_form, model),
        "noisegrad": partial(noisegrad, model, sigma=SIGMA, draws=NOISE_DRAWS),
        "flag": detector.flag,
        "scan": detector.scan,
        "for_serving()": torch.no_grad()(detector.for_serving().forward),
    }
    seconds = {}
    for count in (1, INPUT_COUNT):
        calls = {name: partial(function, inputs[:count]) for name, function in functions.items()}
        times = measure_interleaved(calls, round_count=3)
        seconds[count] = {name: statistics.median(values) for name, values in times.items()}
    seconds[INPUT_COUNT] |= {
        "calibrate_sigma": measure_seconds(partial(calibrate_sigma, model, loader)),
        "fit": measure_seconds(fit_detector),
        "audit": measure_seconds(partial(run_audit, model, loader, ood_inputs)),
    }
    return seconds


def format_cell(seconds, function_name):
    if function_name not in seconds:
        return ""
    milliseconds = 1000 * seconds[function_name]
    decimal_count = 2 if milliseconds < 10 else 0
    return f"{milliseconds:,.{decimal_count}f} ({seconds[function_name] / seconds['forward']:,.1f})"


def main():
    create_argument_parser(__doc__, needs_data=False).parse_args()
    columns = {
        f"{name}: {count}": seconds
        for name in WORKLOAD_NAMES
        for count, seconds in measure_workload(name).items()
    }
    function_names = max(columns.values(), key=len)
    rows = [
        [f"`{name}`", *(format_cell(seconds, name) for seconds in columns.values())]
        for name in function_names
    ]
    print_table(("Function", *columns), rows)


if __name__ == "__main__":
    main()
