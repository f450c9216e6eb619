"""NoiseGrad on 8 inputs of trained networks, against a Captum loop that reloads and perturbs the weights.

The squared error of a Monte Carlo mean is inversely proportional to the time spent on it, so the speed-up at
equal error is the ratio of error times seconds. Each implementation's error is its variance over seeds.
"Bias" checks that there is no other error: it is the squared distance between the two mean maps, divided by
what their variances explain, and should be near 1.
"""

import copy
import statistics
from dataclasses import dataclass
from functools import partial

import torch
from captum.attr import IntegratedGradients, NoiseTunnel, Saliency
from torch import nn

from benchmarks.cost.workloads import build_memory_format_variants
from benchmarks.scenarios.cases import load_trained_scenario
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.environment import DEVICE
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import (
    compute_ratios,
    format_ratios,
    measure_interleaved,
    measure_seconds,
    select_fastest,
)
from lightning_noisegrad import calibrate_sigma, noisegrad

CASE_NAMES = (
    "MLP on credit cards",
    "LeNet on digits",
    "CNN on CIFAR",
    "Narrow ResNet-18 on animals",
    "ResNet-18 fine-tuned on scenes",
    "DINOv2 fine-tuned on scenes",
    "MiniLM fine-tuned on docstrings",
)
INPUT_COUNT = 8
WEIGHT_DRAW_COUNTS = {"NoiseGrad": 24, "NoiseGrad++": 10, "Integrated Gradients": 8}
INPUT_DRAW_COUNTS = (1, 3, 10)  # for each weight draw of NoiseGrad++; each implementation uses its best
CAPTUM_BATCH_SIZES = {"NoiseGrad": (8,), "NoiseGrad++": (8, 80), "Integrated Gradients": (8, 80, 400)}
MIN_SEED_COUNT = 3
MAX_SEED_COUNT = 200
FIRST_TUNING_SEED = 1000  # tuning has separate seeds, so that its selection bias is not in the result


class CaptumLoop:
    """The baseline: for each draw, restore the weights, multiply them by noise, and call Captum."""

    def __init__(self, model, inputs, target, method, sigma, batch_size):
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.clean_state_dict = copy.deepcopy(model.state_dict())
        self.inputs = inputs
        self.target = target
        self.method = method
        self.sigma = sigma
        self.batch_size = batch_size
        self.embedding = None
        if not inputs.is_floating_point():
            self.embedding = next(layer for layer in self.model.modules() if isinstance(layer, nn.Embedding))

    def __call__(self, draws, seed, input_sigma=0.0, input_draws=1):
        torch.manual_seed(seed)
        total = 0
        for _ in range(draws):
            self.model.load_state_dict(self.clean_state_dict)
            for weight in self.model.parameters():
                noise = torch.empty_like(weight, memory_format=torch.contiguous_format).normal_(1, self.sigma)
                weight.mul_(noise)
            total = total + self._explain_inputs(input_sigma, input_draws).detach()
        return total / draws

    def _explain_inputs(self, input_sigma, input_draws):
        if self.embedding is None:
            return self._call_captum(self.model, self.inputs, input_sigma, input_draws)
        embeddings = self.embedding(self.inputs)
        return self._call_captum(self._run_on_embeddings, embeddings, input_sigma, input_draws).sum(-1)

    def _call_captum(self, forward, inputs, input_sigma, input_draws):
        inputs = inputs.detach().requires_grad_()
        if self.method == "NoiseGrad":
            return Saliency(forward).attribute(inputs, self.target)
        if self.method == "NoiseGrad++":
            return NoiseTunnel(Saliency(forward)).attribute(
                inputs,
                target=self.target,
                nt_samples=input_draws,
                nt_samples_batch_size=self.batch_size // INPUT_COUNT,
                stdevs=input_sigma,
            )
        return IntegratedGradients(forward).attribute(
            inputs, target=self.target, internal_batch_size=self.batch_size
        )

    def _run_on_embeddings(self, embeddings):
        with self.embedding.register_forward_hook(lambda *_: embeddings):
            return self.model(self.inputs.repeat(len(embeddings) // len(self.inputs), 1))


@dataclass(frozen=True)
class MapStatistics:
    mean: torch.Tensor
    variance: float  # over seeds, summed over all elements
    seed_count: int
    seconds_per_seed: float


def compute_map_statistics(explain, budget_seconds, first_seed=0):
    """Call `explain(seed=...)` with as many seeds as fit in `budget_seconds`."""
    maps = []
    total_seconds = 0.0
    while len(maps) < MIN_SEED_COUNT or (total_seconds < budget_seconds and len(maps) < MAX_SEED_COUNT):
        total_seconds += measure_seconds(lambda: maps.append(explain(seed=first_seed + len(maps)).double()))
    stacked = torch.stack(maps)
    return MapStatistics(stacked.mean(0), float(stacked.var(0).sum()), len(maps), total_seconds / len(maps))


def bind_best_input_draws(explain, budget_seconds):
    """Return `explain` with the `input_draws` that minimizes variance times seconds."""

    def compute_cost(input_draws):
        candidate = partial(explain, draws=4, input_draws=input_draws)
        result = compute_map_statistics(candidate, budget_seconds / 4, FIRST_TUNING_SEED)
        return result.variance * result.seconds_per_seed

    return partial(explain, input_draws=min(INPUT_DRAW_COUNTS, key=compute_cost))


def select_fastest_loop(model, inputs, target, method, sigma, noise_options):
    loops = {
        (suffix, batch_size): CaptumLoop(*variant, target, method, sigma, batch_size)
        for suffix, variant in build_memory_format_variants(model, inputs).items()
        for batch_size in CAPTUM_BATCH_SIZES[method]
    }
    single_draws = {key: partial(loop, 1, 0, **noise_options, input_draws=10) for key, loop in loops.items()}
    return loops[select_fastest(single_draws)]


def measure_case(case_name, method, data_directory, budget_seconds):
    """Return the median speed-up at equal error, and the case's table row."""
    scenario = load_trained_scenario(case_name, data_directory)
    model = scenario.model.to(DEVICE)
    validation_inputs, validation_labels = scenario.validation_data
    inputs = validation_inputs[:INPUT_COUNT].to(DEVICE)
    sigma = calibrate_sigma(model, [[validation_inputs[:300], validation_labels[:300]]]).sigma
    target = model(inputs).argmax(1)
    noise_options = {"input_sigma": 0.4 * float(inputs.std())} if method == "NoiseGrad++" else {}
    explainer = "integrated_gradients" if method == "Integrated Gradients" else "saliency"

    loop = select_fastest_loop(model, inputs, target, method, sigma, noise_options)
    run_package = partial(noisegrad, model, inputs, target, sigma=sigma, explainer=explainer, **noise_options)
    run_baseline = partial(loop, **noise_options)
    if method == "NoiseGrad++":
        run_package = bind_best_input_draws(run_package, budget_seconds)
        run_baseline = bind_best_input_draws(run_baseline, budget_seconds)
    run_package = partial(run_package, draws=WEIGHT_DRAW_COUNTS[method])
    run_baseline = partial(run_baseline, draws=WEIGHT_DRAW_COUNTS[method])

    package = compute_map_statistics(run_package, budget_seconds)
    baseline = compute_map_statistics(run_baseline, budget_seconds)
    expected_distance = package.variance / package.seed_count + baseline.variance / baseline.seed_count
    bias = float((package.mean - baseline.mean).square().sum()) / expected_distance

    times = measure_interleaved(
        {"package": partial(run_package, seed=0), "baseline": partial(run_baseline, seed=0)}, round_count=3
    )
    time_ratios = compute_ratios(times["baseline"], times["package"])
    speedups = [ratio * baseline.variance / package.variance for ratio in time_ratios]
    draw_ratio = run_package.keywords.get("input_draws", 1) / run_baseline.keywords.get("input_draws", 1)
    speedup_per_draw = statistics.median(time_ratios) * draw_ratio
    row = [case_name, f"{sigma:.2g}", f"{speedup_per_draw:.1f}x", format_ratios(speedups), bias]
    return statistics.median(speedups), row


def main():
    methods = list(WEIGHT_DRAW_COUNTS)
    parser = create_argument_parser(__doc__)
    parser.add_argument("networks", nargs="*", help="substrings of the networks' names; all by default")
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods)
    parser.add_argument("--seconds", type=float, default=3, help="the time for each estimate of an error")
    options = parser.parse_args()
    for method in options.methods:
        case_names = filter_names(CASE_NAMES, options.networks)
        if method == "NoiseGrad++":  # token ids get no input noise
            case_names = [name for name in case_names if "MiniLM" not in name]
        results = [measure_case(name, method, options.data, options.seconds) for name in case_names]
        speedups, rows = zip(*results, strict=True)
        print_table((method, "σ", "Speed-up per draw", "At equal error", "Bias"), rows)
        print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}x")


if __name__ == "__main__":
    main()
