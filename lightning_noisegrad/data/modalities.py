"""The input modalities: how to recognize each, and which corruptions are its default OOD data."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_noisegrad.data.corruptions import is_continuous
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.spatial_ops import to_channels_first

MAX_TABLE_WIDTH = 64  # a flat input with more values is a signal


@dataclass(frozen=True)
class Modality:
    """One type of input, such as images or texts.

    Attributes:
        matches: Returns whether a batch has this modality.
        list_corruptions: Returns the names of the mild corruptions that make up the OOD set "mix", which is
            the default if the user passes no `unusual=`.
        has_heatmaps: Whether its attributions can be rendered.
    """

    matches: Callable[[Inputs], bool]
    list_corruptions: Callable[[Sample], list[str]]
    has_heatmaps: bool = True


def _list_tensor_corruptions(sample: Sample) -> list[str]:
    if not is_continuous(sample):
        if sample.first_group.padding_mask is None:
            return ["swap_few", "swap_values"]
        return ["swap_few", "swap_values", "shuffle"]
    main_tensor = sample.main_tensors[0]
    if main_tensor.ndim < 3:
        return ["jitter", "outlier", "swap_values"]
    is_2d_image = to_channels_first(main_tensor).ndim == 4
    return ["blur", "darkness", "compression" if is_2d_image else "jitter", "occlusion"]


def _list_graph_corruptions(sample: Sample) -> list[str]:
    node_corruption = "jitter" if sample.main_tensors[0].is_floating_point() else "swap_few"
    layout = sample.first_group.graph_layout
    if layout and layout.has_edges:
        return ["rewire", node_corruption]
    return [node_corruption]


def _is_image(inputs: Inputs) -> bool:
    return to_channels_first(inputs.main_tensor).ndim > 3


def _is_table(inputs: Inputs) -> bool:
    return inputs.main_tensor.ndim < 3 and inputs.main_tensor[0].numel() <= MAX_TABLE_WIDTH


MODALITIES = {  # in order of precedence
    "graph": Modality(lambda inputs: bool(inputs.graph_layout), _list_graph_corruptions, has_heatmaps=False),
    "image": Modality(_is_image, _list_tensor_corruptions),
    "text": Modality(lambda inputs: inputs.is_text, _list_tensor_corruptions),
    "table": Modality(_is_table, _list_tensor_corruptions),
    "signal": Modality(lambda inputs: True, _list_tensor_corruptions),
}


def infer_modality(inputs: Inputs) -> str:
    """Return the first key in `MODALITIES` whose modality matches `inputs`."""
    return next(name for name, modality in MODALITIES.items() if modality.matches(inputs))
