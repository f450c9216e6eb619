"""The speed of the quality metrics against Quantus, where their definitions agree. The values must too."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import quantus
import torch
from quantus.functions.similarity_func import correlation_kendall_tau

from benchmarks.cost.workloads import build_workload
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import compute_ratios, format_ratios, measure_interleaved
from lightning_noisegrad import Faithfulness, Localisation, Robustness

QUANTUS_OPTIONS = {"normalise": False, "abs": True, "disable_warnings": True}


@dataclass(frozen=True)
class Comparison:
    name: str
    run_package: Callable
    run_quantus: Callable


def build_map_comparisons(map_count, size):
    """Return the comparisons of localisation and robustness, on random maps of `size` by `size`."""
    torch.manual_seed(0)
    maps = torch.rand(map_count, 1, size, size)
    masks = torch.rand(map_count, 1, size, size) > 0.7
    perturbed_maps = maps + 0.3 * torch.rand_like(maps)
    arrays = {
        "x_batch": maps.numpy(),
        "y_batch": np.zeros(map_count, int),
        "a_batch": maps.numpy(),
        "s_batch": masks.numpy(),
    }
    localisation = Comparison(
        f"Localisation, {map_count} maps of {size}x{size}",
        lambda: Localisation()(maps, masks),
        lambda: quantus.AUC(**QUANTUS_OPTIONS)(model=None, **arrays, channel_first=True),
    )
    robustness = Comparison(
        f"Robustness, {map_count} maps of {size}x{size}",
        lambda: Robustness()(maps, perturbed_maps),
        lambda: correlation_kendall_tau(
            maps.flatten(1).numpy(), perturbed_maps.flatten(1).numpy(), batched=True
        ),
    )
    return [localisation, robustness]


def build_faithfulness_comparison(workload_name, input_count):
    """The patches are single features, since Quantus groups features by rank and not by position."""
    model, inputs = build_workload(workload_name, input_count)
    model = model.cpu()
    inputs = inputs.cpu()
    if inputs.ndim == 2:  # Quantus needs a channel dimension
        model = torch.nn.Sequential(torch.nn.Flatten(), model).eval()
        inputs = inputs[:, None]
    maps = torch.rand_like(inputs)
    labels = torch.zeros(input_count, dtype=torch.long)
    quantus_metric = quantus.FaithfulnessEstimate(
        similarity_func=correlation_kendall_tau, perturb_baseline=0.0, **QUANTUS_OPTIONS
    )
    arrays = {"x_batch": inputs.numpy(), "y_batch": labels.numpy(), "a_batch": maps.numpy()}
    return Comparison(
        f"Faithfulness, {workload_name}, {input_count} inputs",
        lambda: Faithfulness(patch=1)(model, inputs, maps, labels),
        lambda: quantus_metric(model, **arrays, channel_first=True, softmax=False, batch_size=input_count),
    )


def main():
    comparisons = [
        *build_map_comparisons(256, 32),
        *build_map_comparisons(16, 224),
        build_faithfulness_comparison("MLP", 256),
        build_faithfulness_comparison("LeNet", 16),
    ]
    rows = []
    median_speedups = []
    for comparison in comparisons:
        actual = float(comparison.run_package())
        np.testing.assert_allclose(actual, np.mean(comparison.run_quantus()), atol=2e-3)
        times = measure_interleaved({"quantus": comparison.run_quantus, "package": comparison.run_package})
        speedups = compute_ratios(times["quantus"], times["package"])
        rows.append([comparison.name, format_ratios(speedups)])
        median_speedups.append(statistics.median(speedups))
    print_table(("Metric", "Speed-up over Quantus"), rows)
    print(f"\nGeometric mean: {statistics.geometric_mean(median_speedups):.1f}x")


if __name__ == "__main__":
    main()
