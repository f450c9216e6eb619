"""Copies of a run's held inputs that stay on its accelerator, so that no evaluation uploads them again."""

from dataclasses import replace

import torch

from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.model.chunking import compute_resident_budget
from lightning_noisegrad.model.runner import ModelRunner


class DeviceSampleCache:
    """Holds the device copies of the samples of one `EvaluationData`. Labels and hashes stay on the CPU."""

    def __init__(self) -> None:
        self._originals: list[Sample] = []  # `held_sample`, and then each OOD set
        self._placement: tuple[torch.device, torch.dtype] | None = None
        self._samples: list[Sample] = []

    def move_samples(self, data: EvaluationData, runner: ModelRunner) -> EvaluationData:
        """Return `data` with its samples on the device of `runner`, if they fit `compute_resident_budget`."""
        if runner.device.type == "cpu":
            return data
        placement = runner.device, runner.dtype
        originals = [data.held_sample, *data.ood_samples.values()]
        if list(map(id, originals)) != list(map(id, self._originals)) or placement != self._placement:
            self.clear()
            self._samples = _upload_samples(originals, runner)
            self._originals = originals
            self._placement = placement
        held_sample, *ood_samples = self._samples
        return replace(
            data,
            held_sample=held_sample,
            in_dist_sample=held_sample[: len(data.in_dist_sample)],
            ood_samples=dict(zip(data.ood_samples, ood_samples, strict=True)),
        )

    def clear(self) -> None:
        """Free the copies."""
        self._originals = []
        self._samples = []


def _upload_samples(samples: list[Sample], runner: ModelRunner) -> list[Sample]:
    """Upload all of `samples` or none, since samples that share their passes must be on one device."""
    value_count = sum(len(inputs) * inputs.values_per_row for each in samples for _, inputs in each.groups)
    max_item_bytes = max(
        runner.dtype.itemsize, *(tensor.itemsize for tensor in samples[0].first_group.tensors)
    )
    if value_count * max_item_bytes > compute_resident_budget(runner.memory_budget_bytes, runner.device):
        return samples
    return [sample.map_inputs(runner.prepare_inputs) for sample in samples]
