"""Computing what is drawn for an input: its attributions, anomaly map, masks and caption."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_noisegrad.attribution.noisegrad import NoiseGradConfig, compute_attributions
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.modalities import MAX_TABLE_WIDTH, MODALITIES, infer_modality
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.tensor_tree import get_named_tensors
from lightning_noisegrad.detection.anomaly_map import compute_anomaly_maps
from lightning_noisegrad.errors import UnsupportedError
from lightning_noisegrad.evaluation.config import HeatmapConfig
from lightning_noisegrad.evaluation.evaluation_data import EvaluationData
from lightning_noisegrad.evaluation.heatmap_data import HeatmapEntry, HeatmapStyle
from lightning_noisegrad.evaluation.heatmap_selection import SelectedInput
from lightning_noisegrad.tasks.task_runner import TaskRunner

_VALUE_RANGE_SAMPLE_COUNT = 256


def compute_heatmap_entries(
    runner: TaskRunner,
    config: HeatmapConfig,
    data: EvaluationData,
    selection: Sequence[SelectedInput],
    needs_anomaly_maps: bool = True,
) -> list[HeatmapEntry]:
    """Return an entry for each input of `selection`. Inputs of one shape share their noise draws."""
    style = build_heatmap_style(config, data)
    tensor_indices = _select_drawn_tensors(selection[0].inputs, config)
    if len(tensor_indices) > 1:
        feature_names = _list_feature_names(config, selection[0].inputs, tensor_indices)
        style = replace(style, modality="table", feature_names=feature_names)
    if not MODALITIES[style.modality].has_heatmaps:
        raise UnsupportedError(f"Inputs of the kind {style.modality!r} cannot be drawn.")

    sample = Sample.from_batches([selected.inputs for selected in selection])
    is_image = style.modality == "image"
    anomaly_maps = None
    if is_image and needs_anomaly_maps and data.in_dist_sample.main_tensors[0].ndim > 2:
        anomaly_maps = compute_anomaly_maps(runner, data.in_dist_sample, sample)
    entries = {}
    for indices, inputs in sample.groups:
        group_logits = runner.predict_in_chunks(inputs).cpu()
        attributions = _compute_attributions_by_method(runner, inputs, config.noisegrad, is_image)
        for row, index in enumerate(indices.tolist()):
            selected = selection[index]
            logits = group_logits[row : row + 1]
            masks = runner.task.build_masks(logits, selected.label)
            entries[index] = HeatmapEntry(
                x=_extract_drawn_values(selected.inputs.tensors, 0, selected.inputs, tensor_indices),
                attributions={
                    method: _extract_drawn_values(tensors, row, selected.inputs, tensor_indices)
                    for method, tensors in attributions.items()
                },
                caption=runner.task.build_captions(logits, selected.label, style.class_names)[0],
                style=style,
                unusualness=selected.unusualness,
                masks={heading: mask for heading, mask in masks.items() if is_image and mask.ndim > 1},
                anomaly_map=anomaly_maps[index] if anomaly_maps else None,
                origin=selected.origin,
            )
    return [entries[index] for index in range(len(selection))]


def build_heatmap_style(config: HeatmapConfig, data: EvaluationData) -> HeatmapStyle:
    """Return how to draw the inputs of `data`: their modality, value range and names."""
    sample = data.in_dist_sample
    if config.kind:
        modality = config.kind
    elif config.feature_names is not None and sample.main_tensors[0].ndim < 3:
        modality = "table"
    else:
        modality = infer_modality(sample.first_group)
    class_names = [str(name) for name in data.class_names or range(data.task.class_count)]
    low, high = sample[:_VALUE_RANGE_SAMPLE_COUNT].compute_channel_range()
    return HeatmapStyle(modality, low, high, config.feature_names, config.decode or data.decode, class_names)


def draws_token_ids(config: HeatmapConfig, data: EvaluationData) -> bool:
    """Return whether the heatmaps of `data` are of texts, and have no function that maps ids to words."""
    style = build_heatmap_style(config, data)
    is_mixed_table = len(_select_drawn_tensors(data.in_dist_sample.first_group[:1], config)) > 1
    return style.modality == "text" and style.decode is None and not is_mixed_table


def _compute_attributions_by_method(
    runner: TaskRunner, inputs: Inputs, config: NoiseGradConfig, is_image: bool
) -> dict[str, list[Tensor]]:
    """Return the saliency and Grad-CAM of images, or else the explainer without noise and with it."""
    explainer = config.explainer
    needs_gradcam = is_image and explainer == "saliency"
    noisy = [values.cpu() for values in compute_attributions(runner, inputs, None, config, needs_gradcam)]
    tensor_count = len(inputs.tensors)
    if len(noisy) > tensor_count:
        return {"saliency": noisy[:tensor_count], "Grad-CAM": noisy[tensor_count:]}
    clean_config = replace(config, sigma=0.0, input_sigma=0.0)
    clean = [values.cpu() for values in compute_attributions(runner, inputs, None, clean_config)]
    explainer_name = explainer if isinstance(explainer, str) else getattr(explainer, "__name__", "explainer")
    method_name = "NoiseGrad++" if config.input_sigma else "NoiseGrad"
    return {explainer_name.replace("_", " "): clean, method_name: noisy}


def _select_drawn_tensors(example: Inputs, config: HeatmapConfig) -> list[int]:
    """Return the indices of all tensors of a table with numbers and categories, or else of the main one."""
    names = _list_tensor_names(example)
    indices = [index for index, name in enumerate(names) if name not in LABEL_NAMES and "mask" not in name]
    tensors = [example.tensors[index] for index in indices]
    if config.kind:
        is_table = config.kind == "table"
    else:
        is_narrow = config.feature_names is not None or sum(map(Tensor.numel, tensors)) <= MAX_TABLE_WIDTH
        is_table = is_narrow and not config.decode and any(map(torch.is_floating_point, tensors))
    is_flat = example.padding_mask is None and all(tensor.ndim < 3 for tensor in tensors)
    return indices if is_table and is_flat and len(indices) > 1 else [example.main_index]


def _list_feature_names(config: HeatmapConfig, example: Inputs, tensor_indices: list[int]) -> Sequence[str]:
    """Return a name for each value. The user's `feature_names` may cover all, or only the main tensor."""
    tensor_names = _list_tensor_names(example)
    names_by_tensor: dict[int, Sequence[str]] = {}
    for index in tensor_indices:
        tensor, name_prefix = example.tensors[index], tensor_names[index]
        if name_prefix.isdigit():
            name_prefix = "feature" if tensor.is_floating_point() else "category"
        names_by_tensor[index] = [f"{name_prefix} {position}" for position in range(tensor.numel())]
    if config.feature_names:
        if len(config.feature_names) != len(names_by_tensor.get(example.main_index, ())):
            return config.feature_names
        names_by_tensor[example.main_index] = config.feature_names
    return [name for names in names_by_tensor.values() for name in names]


def _list_tensor_names(inputs: Inputs) -> list[str]:
    return [path.rpartition(".")[2] for path in get_named_tensors(inputs.value)]


def _extract_drawn_values(
    tensors: Sequence[Tensor], row: int, example: Inputs, tensor_indices: list[int]
) -> Tensor:
    """Return one `row` of the drawn tensors, joined if there are several, and without `example`'s padding."""
    if len(tensor_indices) > 1:
        return torch.cat([tensors[index][row].flatten().double() for index in tensor_indices])
    values = tensors[tensor_indices[0]][row]
    is_token = example.padding_mask
    return values if is_token is None else values[is_token[0]]
