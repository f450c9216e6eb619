"""The Fisher form against a per-input loop with the paper's finite difference, and against torch.func."""

import copy
import statistics
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cost.reference_fisher import compute_reference_log_fisher_form
from benchmarks.cost.workloads import WORKLOADS, build_memory_format_variants, build_workload
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.environment import DEVICE
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import (
    compute_ratios,
    format_ratios,
    measure_interleaved,
    measure_matmul_fraction,
    measure_peak_megabytes,
    select_fastest,
)
from lightning_noisegrad import log_fisher_form

FINITE_DIFFERENCE_STEP = 1e-3
LOOP_INPUT_COUNT = 6
CHECKED_INPUT_COUNT = 8  # compared with the float64 reference
CPU_CHUNK_SIZES = (4, 16, 64, 256, 2048)
VMAP_CHUNK_SIZES = (32, 128, 512, 4096) if DEVICE.type == "cuda" else CPU_CHUNK_SIZES
MAX_VMAP_GRADIENT_BYTES = 2**33 if DEVICE.type == "cuda" else 2**28


def compute_entropy(logits):
    log_probabilities = logits.log_softmax(-1)
    return -(log_probabilities.exp() * log_probabilities).sum()


def compute_softmax_variance(logits, values):
    """Return the variance of `values` over the classes, under `softmax(logits)`."""
    probabilities = logits.softmax(-1)
    mean = (probabilities * values).sum(-1, keepdim=True)
    return (probabilities * (values - mean) ** 2).sum(-1)


def compute_with_loop(model, perturbed_model, inputs):
    """Return the log Fisher form by finite differences. The weights of `perturbed_model` are overwritten."""
    weights = list(model.parameters())
    perturbed_weights = list(perturbed_model.parameters())
    forms = []
    for sample in inputs.split(1):
        logits = model(sample)
        gradients = torch.autograd.grad(compute_entropy(logits), weights)
        with torch.no_grad():
            for weight, gradient, perturbed_weight in zip(weights, gradients, perturbed_weights, strict=True):
                torch.add(weight, gradient, alpha=-FINITE_DIFFERENCE_STEP, out=perturbed_weight)
            derivative = (perturbed_model(sample) - logits) / FINITE_DIFFERENCE_STEP
            forms.append(compute_softmax_variance(logits, derivative))
    return torch.cat(forms).log()


@contextmanager
def disable_attention_fast_path():
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def compute_with_vmap(model, inputs):
    """Return the log Fisher form by `vmap` over `grad` and `jvp`."""
    model_weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def compute_form(sample):
        def compute_logits(weights):
            return functional_call(model, weights, (sample[None],))[0]

        gradients = grad(lambda weights: compute_entropy(compute_logits(weights)))(model_weights)
        return compute_softmax_variance(*jvp(compute_logits, (model_weights,), (gradients,)))

    # Fused attention, and the fast path of `nn.TransformerEncoderLayer`, have no forward-mode derivative.
    with sdpa_kernel(SDPBackend.MATH), disable_attention_fast_path():
        return vmap(compute_form)(inputs).log()


@dataclass(frozen=True)
class Baseline:
    """A baseline with one chunk of inputs. All chunks cost the same, so its time is scaled to all inputs."""

    function: Callable
    inputs: torch.Tensor

    def __call__(self):
        return self.function(self.inputs)


def build_baselines(model, inputs):
    """Return both baselines by label, in each memory format, and `vmap` at each chunk size that fits."""
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    baselines = {}
    for suffix, (variant_model, variant_inputs) in build_memory_format_variants(model, inputs).items():
        model_copy = copy.deepcopy(variant_model)
        perturbed_model = copy.deepcopy(variant_model)
        for module in (*model_copy.modules(), *perturbed_model.modules()):
            if isinstance(module, torch.nn.RNNBase):  # cuDNN differentiates these only in train mode
                module.train().flatten_parameters()
        baselines[f"loop{suffix}"] = Baseline(
            partial(compute_with_loop, model_copy, perturbed_model), variant_inputs[:LOOP_INPUT_COUNT]
        )
        for chunk_size in VMAP_CHUNK_SIZES:
            if chunk_size <= len(inputs) and chunk_size * weight_bytes < MAX_VMAP_GRADIENT_BYTES:
                baselines[f"vmap {chunk_size}{suffix}"] = Baseline(
                    partial(compute_with_vmap, model_copy), variant_inputs[:chunk_size]
                )
    return baselines


@torch.no_grad()
def run_forward(model, inputs, chunk_size):
    return [model(chunk) for chunk in inputs.split(chunk_size)]


def select_fastest_forward(model, inputs):
    """Return a function that runs the model on all `inputs` in its fastest memory format and chunk size."""
    variants = build_memory_format_variants(model, inputs)
    chunk_sizes = (128, 512, len(inputs)) if DEVICE.type == "cuda" else CPU_CHUNK_SIZES
    candidates = {
        (suffix, chunk_size): partial(run_forward, variant_model, variant_inputs[:chunk_size], chunk_size)
        for suffix, (variant_model, variant_inputs) in variants.items()
        for chunk_size in chunk_sizes
        if chunk_size <= len(inputs)
    }
    suffix, chunk_size = select_fastest(candidates, input_counts={key: key[1] for key in candidates})
    return partial(run_forward, *variants[suffix], chunk_size)


def measure_single_input_speedups(model, inputs, baselines):
    loops = {
        label: replace(baseline, inputs=baseline.inputs[:1])
        for label, baseline in baselines.items()
        if label.startswith("loop")
    }
    times = measure_interleaved(
        {"package": partial(log_fisher_form, model, inputs[:1]), "baseline": loops[select_fastest(loops)]}
    )
    return compute_ratios(times["baseline"], times["package"])


def compute_absolute_errors(model, inputs):
    """Return the errors of the log Fisher form on the first inputs, against the float64 reference."""
    float64_model = copy.deepcopy(model).double().cpu()
    samples = inputs[:CHECKED_INPUT_COUNT].cpu()
    if samples.is_floating_point():
        samples = samples.double()
    with disable_attention_fast_path():  # which has no forward derivative
        expected = [compute_reference_log_fisher_form(float64_model, sample) for sample in samples.split(1)]
    actual = log_fisher_form(model, inputs)[:CHECKED_INPUT_COUNT]
    return (actual - torch.tensor(expected, dtype=torch.float64)).abs()


def measure_workload(name):
    """Return the median speed-up over the fastest baseline, and the workload's table row."""
    model, inputs = build_workload(name)
    baselines = build_baselines(model, inputs)
    input_counts = {label: len(baseline.inputs) for label, baseline in baselines.items()}
    baseline_label = select_fastest(baselines, input_counts)
    baseline = baselines[baseline_label]
    run_package = partial(log_fisher_form, model, inputs)
    times = measure_interleaved(
        {"package": run_package, "baseline": baseline, "forward": select_fastest_forward(model, inputs)}
    )
    baseline_times = [seconds * len(inputs) / len(baseline.inputs) for seconds in times["baseline"]]
    speedups = compute_ratios(baseline_times, times["package"])
    forward_pass_count = statistics.median(compute_ratios(times["package"], times["forward"]))
    single_input_speedups = measure_single_input_speedups(model, inputs, baselines)
    errors = compute_absolute_errors(model, inputs)
    matmul_fraction = measure_matmul_fraction(run_package, statistics.median(times["package"]))
    row = [
        name,
        len(inputs),
        baseline_label,
        format_ratios(speedups),
        f"{forward_pass_count:.1f}",
        f"{matmul_fraction:.0%}",
        format_ratios(single_input_speedups),
        f"{errors.median():.0e}, {errors.max():.0e}",
        f"{measure_peak_megabytes(run_package):.0f}",
        f"{measure_peak_megabytes(baseline):.0f}",
    ]
    return statistics.median(speedups), row


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("models", nargs="*", help="substrings of the models' names; all models by default")
    names = filter_names(WORKLOADS, parser.parse_args().models)
    torch.backends.cudnn.allow_tf32 = False  # so that all implementations have the same precision
    speedups, rows = zip(*map(measure_workload, names), strict=True)
    header = (
        "Model",
        "Inputs",
        "Fastest baseline",
        "Speed-up",
        "Forward passes",
        "Time in matmuls",
        "Speed-up on one input",
        "Median and largest error",
        "Peak MB",
        "Baseline's peak MB",
    )
    print_table(header, rows)
    print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}x")


if __name__ == "__main__":
    main()
