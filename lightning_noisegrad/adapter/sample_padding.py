"""Padding a sample to fewer distinct shapes, which allows larger batches, if the model ignores padding."""

from torch import nn

from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.data.padding import pad_to_common_lengths
from lightning_noisegrad.data.sample import Sample

_PROBE_ROW_COUNT = 4
_LOGIT_TOLERANCE = 1e-3


def pad_if_logits_unchanged(model: nn.Module, adapter: ModelAdapter, sample: Sample) -> Sample:
    """Return `pad_to_common_lengths(sample)`, or `sample` if padding changes its shortest inputs' logits."""
    padded_sample = pad_to_common_lengths(sample)
    if padded_sample is sample:
        return sample
    shortest_indices, _ = min(sample.groups, key=lambda group: group[1].values_per_row)
    probe_indices = shortest_indices[:_PROBE_ROW_COUNT]
    with adapter.open_runner(model, sample.first_group) as runner:
        logits = sample[probe_indices].map_groups(runner.predict_in_chunks)
        padded_logits = padded_sample[probe_indices].map_groups(runner.predict_in_chunks)
    if runner.task.are_logits_close(padded_logits, logits, _LOGIT_TOLERANCE):
        return padded_sample
    return sample
