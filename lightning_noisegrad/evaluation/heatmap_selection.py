"""Which inputs the heatmaps show, and how they are grouped."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import get_class_indices
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.auc import compute_quantile_ranks
from lightning_noisegrad.detection.score_table import DetectionScores
from lightning_noisegrad.evaluation.config import HeatmapConfig
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_data import HeatmapEntry

CANDIDATE_COUNT = 64  # the first inputs of a sample, among which a variety of classes is selected
MAX_SECTION_SIZE = 8
_SECTION_SIZE = 4  # of the validation inputs, and of all OOD sets together
_MIN_OOD_SECTION_SIZE = 2


@dataclass(frozen=True)
class SelectedInput:
    """A batch of one input.

    Attributes:
        unusualness: The fraction of validation inputs with a lower score.
        origin: Its file name, and the corruption that made it if its set is a mix.
    """

    inputs: Inputs
    label: Tensor | None = None
    unusualness: float | None = None
    origin: str = ""


@dataclass(frozen=True)
class HeatmapSet:
    """The heatmaps of one evaluation, as data for a renderer.

    Attributes:
        subtitle: The epoch and the noise levels.
        is_preview: Whether the maps have few draws, and only their grid is logged.
        has_user_inputs: Whether `primary` holds the user's `inputs`, or else validation inputs.
        ood: Some inputs of each OOD set, by its name.
        missed: The inputs of each OOD set that have the lowest scores, if there are scores.
    """

    subtitle: str
    is_preview: bool
    has_user_inputs: bool
    primary: Sequence[HeatmapEntry]
    ood: dict[str, list[HeatmapEntry]]
    missed: dict[str, list[HeatmapEntry]]


def select_primary_inputs(
    config: HeatmapConfig, data: EvaluationData, detection: DetectionScores | None, sample_count: int
) -> list[SelectedInput]:
    """Return the user's own `inputs`, or else a few of the first `sample_count` validation inputs."""
    if config.inputs is not None:
        sample = Sample.from_batches([Inputs.from_value(config.inputs).map_tensors(Tensor.cpu)])
        return [SelectedInput(inputs) for inputs in sample.split_rows()]
    indices = _order_candidates(data, detection, None, sample_count)[:_SECTION_SIZE]
    return _describe_inputs(data, detection, None, indices)


def select_ood_inputs(
    data: EvaluationData, detection: DetectionScores | None, sample_count: int
) -> dict[str, list[SelectedInput]]:
    """Return a few of the first `sample_count` inputs of each OOD set."""
    selection = {}
    for set_name in data.ood_samples:
        indices = _order_candidates(data, detection, set_name, sample_count)[: _get_ood_section_size(data)]
        selection[set_name] = _describe_inputs(data, detection, set_name, indices)
    return selection


def select_set_inputs(
    data: EvaluationData, detection: DetectionScores, set_name: str, sample_count: int
) -> list[SelectedInput]:
    """Return the inputs of one OOD set that `select_ood_inputs` would if it were the only set."""
    indices = _order_candidates(data, detection, set_name, sample_count)[:_SECTION_SIZE]
    return _describe_inputs(data, None, set_name, indices)


def select_missed_inputs(data: EvaluationData, detection: DetectionScores) -> dict[str, list[SelectedInput]]:
    """Return the inputs of each OOD set that have the lowest scores."""
    selection = {}
    for set_name, table in detection.ood_tables.items():
        lowest_rows = table[detection.ranking_score].argsort()[: _get_ood_section_size(data)]
        selection[set_name] = _describe_inputs(data, detection, set_name, table["_row"][lowest_rows])
    return selection


def _get_ood_section_size(data: EvaluationData) -> int:
    return max(_MIN_OOD_SECTION_SIZE, _SECTION_SIZE // len(data.ood_samples))


def _order_candidates(
    data: EvaluationData, detection: DetectionScores | None, set_name: str | None, sample_count: int
) -> Tensor:
    """Return the indices of the first inputs, with each class once before any twice.

    A mix is varied already. The order depends only on the data and on the run's `sample_count`, so all its
    images show the same inputs, except for one whose scores are NaN.
    """
    sample = _get_sample(data, set_name)
    indices = _get_table(detection, set_name)["_row"] if detection else torch.arange(len(sample))
    indices = indices[indices < min(CANDIDATE_COUNT, sample_count)]
    labels = None if set_name in data.corruption_mixes else sample[indices].labels
    classes = get_class_indices(labels, len(indices))
    occurrence_counts = [classes[:position].count(value) for position, value in enumerate(classes)]
    return indices[torch.tensor(occurrence_counts).argsort(stable=True)]


def _describe_inputs(
    data: EvaluationData, detection: DetectionScores | None, set_name: str | None, indices: Tensor
) -> list[SelectedInput]:
    ranks: Sequence[float | None] = [None] * len(indices)
    if detection:
        table, score = _get_table(detection, set_name), detection.ranking_score
        scores = table[score][torch.searchsorted(table["_row"], indices)]
        ranks = compute_quantile_ranks(scores, detection.in_dist_table[score].sort().values).tolist()
    corruptions = () if set_name is None else data.corruption_mixes.get(set_name, ())
    selection = []
    for index, rank in zip(indices.tolist(), ranks, strict=True):
        source = data.sources[set_name][index]
        origin = []
        if isinstance(source, str) and os.path.isfile(source):
            origin.append(os.path.basename(source))
        if corruptions:
            origin.append(corruptions[index % len(corruptions)])
        row = _get_sample(data, set_name)[index : index + 1]
        selection.append(SelectedInput(row.first_group, row.labels, rank, ", ".join(origin)))
    return selection


def _get_sample(data: EvaluationData, set_name: str | None) -> Sample:
    """As in `EvaluationData.sources`, None names the validation data, since any string may name a set."""
    return data.in_dist_sample if set_name is None else data.ood_samples[set_name]


def _get_table(detection: DetectionScores, set_name: str | None) -> dict[str, Tensor]:
    return detection.in_dist_table if set_name is None else detection.ood_tables[set_name]
