"""Estimates of what training and each stage cost, in forward passes of one input.

The unit is work and not time, so that the same run always gets the same plan.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.fisher.fisher_pass import ACTIVATION_COPIES, compute_fisher_chunk_size
from lightning_noisegrad.model.chunking import get_default_memory_budget
from lightning_noisegrad.model.runner import ModelRunner
from lightning_noisegrad.torch_internals import OperationCounter, override_attribute

TRAINING_PASSES = 3  # forward passes that one training input costs
_FISHER_PASSES = 4.5  # forward passes that one input's Fisher form costs

# Multiples of the launches of one forward pass.
_SCORING_MODEL_CALLS = 30  # for syncing and probing the replica, and for a first chunk
_FISHER_CALLS_PER_CHUNK = 12

_INPUTS_PER_CALIBRATION_DRAW = 8
_NOISE_POOL_DRAWS = 6  # sampling the pool of normal variates costs as much as so many draws
_POOLING_EVALUATIONS = 192  # that the pooled σ of full heatmaps typically adds
_HEATMAP_INPUTS = 12
_HEATMAP_DRAWS = 24
_PREVIEW_INPUTS = 8
_PREVIEW_DRAWS = 4

# The host's time, on a small CPU. As for the devices' rates, only the ratios matter.
_SECONDS_PER_LAUNCH = 2.5e-5  # of one operation, with the Python that leads to it
_SECONDS_PER_TRAINER_STEP = 0.0015
_SECONDS_PER_SCORE_FIT = 0.03
_SECONDS_PER_FITTED_ROW = 3e-4
_SECONDS_PER_IMAGE_SET = 0.5  # of rendering the charts and the grids
_SECONDS_PER_PREVIEW_CHART = 0.01
_SECONDS_PER_PREVIEW_GRID = 0.15
_SECONDS_PER_PAGE = 0.5

_SCORING_SYNCS = 4
_CALIBRATION_SYNCS = 2
_NOISE_BYTES_PER_WEIGHT_BYTE = 4  # that one draw reads and writes


class _DeviceRates(NamedTuple):
    """What one FLOP, one byte of memory traffic and one host sync cost, in seconds."""

    flop_seconds: float
    byte_seconds: float
    sync_seconds: float


_CPU_RATES = _DeviceRates(1e-11, 5e-10, 0.0)
# Nominal rates, about a third of the data sheets' peaks: of a data-center GPU, and of Apple's.
_CUDA_MIXED_RATES = _DeviceRates(1e-14, 2e-12, 1e-4)
_CUDA_RATES = _DeviceRates(5e-14, 2e-12, 1e-4)
_OTHER_ACCELERATOR_RATES = _DeviceRates(5e-13, 2e-11, 5e-4)


@dataclass(frozen=True)
class CostModel:
    """Unit costs of one model on one device.

    Attributes:
        cost_per_second: Of one second of the host's time.
        call_cost: Of launching the operations of one forward pass, whatever the batch size.
        draw_cost: Of one draw of noise on every weight.
        has_heatmaps: Whether the images include heatmaps.
        sync_cost: Of one host sync.
        is_asynchronous: Whether the device computes while the host launches, so that the slower one counts.
        chunk_size: The inputs in one chunk of the Fisher pass, if training frees no memory for it.
        uses_training_memory: Whether a chunk may take the memory of a training step.
    """

    cost_per_second: float
    call_cost: float
    draw_cost: float
    has_heatmaps: bool
    sync_cost: float = 0.0
    is_asynchronous: bool = False
    chunk_size: float = math.inf
    uses_training_memory: bool = False

    @classmethod
    def from_runner(cls, runner: ModelRunner, example: Inputs, has_heatmaps: bool) -> Self:
        """Count the launches, FLOPs and bytes of a forward pass on `example`, a batch of one input."""
        with OperationCounter() as counter:
            runner.compute_logits(example)
        rates = _select_rates(runner.device, runner.precision.is_mixed)
        activation_bytes = runner.estimate_activation_bytes(example)
        pass_seconds = counter.flop_count * rates.flop_seconds + activation_bytes * rates.byte_seconds
        weight_bytes = sum(weight.nbytes for weight in runner.weights.values())
        budget_bytes = get_default_memory_budget(torch.device("cpu"))  # the runner's may differ between ranks
        with override_attribute(runner, "memory_budget_bytes", budget_bytes):
            chunk_size = compute_fisher_chunk_size(runner, example)
        return cls(
            cost_per_second=1 / pass_seconds,
            call_cost=counter.launch_count * _SECONDS_PER_LAUNCH / pass_seconds,
            draw_cost=_NOISE_BYTES_PER_WEIGHT_BYTE * weight_bytes * rates.byte_seconds / pass_seconds,
            has_heatmaps=has_heatmaps,
            sync_cost=rates.sync_seconds / pass_seconds,
            is_asynchronous=runner.device.type != "cpu",
            chunk_size=chunk_size,
            uses_training_memory=runner.device.type == "cuda",
        )

    def adjust_to_training_batch(self, batch_size: float) -> Self:
        """Return the costs in a run whose training steps take `batch_size` inputs."""
        if not self.uses_training_memory:
            return self
        return replace(self, chunk_size=max(self.chunk_size, batch_size / ACTIVATION_COPIES))

    @property
    def fisher_cost(self) -> float:
        """The cost of one more input in the Fisher pass, with its share of its chunk's launches."""
        return self.combine_costs(_FISHER_PASSES, _FISHER_CALLS_PER_CHUNK * self.call_cost / self.chunk_size)

    def combine_costs(self, device_cost: float, host_cost: float, sync_count: int = 0) -> float:
        """Return the cost of work that the host launches, and then waits for `sync_count` times."""
        work_cost = max(device_cost, host_cost) if self.is_asynchronous else device_cost + host_cost
        return work_cost + sync_count * self.sync_cost

    def estimate_training(self, input_count: int, step_count: int) -> float:
        """Return the cost of training on `input_count` inputs in `step_count` optimizer steps."""
        host_cost = TRAINING_PASSES * self.call_cost + _SECONDS_PER_TRAINER_STEP * self.cost_per_second
        device_cost = TRAINING_PASSES * max(1, input_count) + step_count * self.draw_cost
        return self.combine_costs(device_cost, step_count * host_cost)

    def estimate_scoring(self, input_count: int) -> float:
        """Return the cost of the detection stage on `input_count` inputs in all."""
        fixed_cost = self.combine_costs(
            2 * self.draw_cost, _SCORING_MODEL_CALLS * self.call_cost, _SCORING_SYNCS
        )
        return fixed_cost + input_count * self.fisher_cost + _SECONDS_PER_SCORE_FIT * self.cost_per_second

    def estimate_features(self, input_count: int) -> float:
        """Return the cost of a forward pass on `input_count` more inputs, and of fitting on them."""
        if not input_count:
            return 0.0
        fit_cost = input_count * _SECONDS_PER_FITTED_ROW * self.cost_per_second
        return self.combine_costs(input_count, self.call_cost, sync_count=1) + fit_cost

    def estimate_calibration(self, noisy_input_count: int) -> float:
        """Return the cost of a calibration that runs `noisy_input_count` inputs under noise."""
        draw_count = noisy_input_count / _INPUTS_PER_CALIBRATION_DRAW
        device_cost = noisy_input_count + (draw_count + _NOISE_POOL_DRAWS) * self.draw_cost
        return self.combine_costs(device_cost, draw_count * self.call_cost, _CALIBRATION_SYNCS)

    def estimate_images(self) -> float:
        """Return the cost of the charts, and of the full heatmaps with their σ."""
        rendering_cost = _SECONDS_PER_IMAGE_SET * self.cost_per_second
        if not self.has_heatmaps:
            return rendering_cost
        device_cost = _HEATMAP_DRAWS * (2 * _HEATMAP_INPUTS + self.draw_cost)
        heatmap_cost = self.combine_costs(device_cost, 2 * _HEATMAP_DRAWS * self.call_cost)
        return heatmap_cost + self.estimate_calibration(_POOLING_EVALUATIONS) + rendering_cost

    def estimate_preview(self) -> float:
        """Return the cost of the overview chart, and of one heatmap grid with few draws."""
        chart_cost = _SECONDS_PER_PREVIEW_CHART * self.cost_per_second
        if not self.has_heatmaps:
            return chart_cost
        device_cost = _PREVIEW_DRAWS * (2 * _PREVIEW_INPUTS + self.draw_cost)
        device_cost += _NOISE_POOL_DRAWS * self.draw_cost
        model_cost = self.combine_costs(device_cost, 2 * _PREVIEW_DRAWS * self.call_cost)
        return model_cost + _SECONDS_PER_PREVIEW_GRID * self.cost_per_second + chart_cost

    def estimate_finalization(self, held_input_count: int) -> float:
        """Return the cost of the detector on `held_input_count` inputs, the last images and the page."""
        page_cost = _SECONDS_PER_PAGE * self.cost_per_second
        return self.estimate_features(held_input_count) + self.estimate_images() + page_cost


def _select_rates(device: torch.device, is_mixed: bool) -> _DeviceRates:
    if device.type == "cuda":
        return _CUDA_MIXED_RATES if is_mixed else _CUDA_RATES
    return _CPU_RATES if device.type == "cpu" else _OTHER_ACCELERATOR_RATES
