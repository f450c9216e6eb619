"""The plain data from which a heatmap is rendered, without access to the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_noisegrad.detection.records import Record
from lightning_noisegrad.tasks.task import Caption


@dataclass(frozen=True)
class HeatmapStyle:
    """How to draw the inputs of one run.

    Attributes:
        modality: One of "image", "table", "signal" or "text".
        low: The minimum of each channel over the in-distribution inputs, with a batch dimension of 1.
        high: The maximum. Rescaling from [low, high] undoes any normalization of an image.
        feature_names: The names of a table's columns or a signal's channels.
        decode: Maps a token id to its text.
        class_names: The names of the classes in masks.
    """

    modality: str
    low: Tensor
    high: Tensor
    feature_names: Sequence[str] | None = None
    decode: Callable[[int], str] | None = None
    class_names: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class HeatmapEntry:
    """One input with everything that is drawn for it. Its tensors are on the CPU, with no batch dimension.

    Attributes:
        x: The input.
        attributions: Its attribution maps, by the name of their method.
        caption: Its label and the model's prediction.
        style: How to draw it.
        unusualness: The quantile rank of its OOD score, if it has one.
        masks: The "true" and the "predicted" class index at each position; negative where there is none.
        anomaly_map: The OOD z-score of each position, if the model has spatial layers.
        origin: A text that says where the input comes from, or "".
    """

    x: Tensor
    attributions: Mapping[str, Tensor]
    caption: Caption
    style: HeatmapStyle
    unusualness: float | None
    masks: Mapping[str, Tensor]
    anomaly_map: Tensor | None
    origin: str

    @property
    def is_signed(self) -> bool:
        """Whether any attribution has a negative value."""
        return any(bool((attribution < 0).any()) for attribution in self.attributions.values())


@dataclass(frozen=True)
class DeclineExamples:
    """The same inputs of one OOD set, explained before a decline of its Fisher AUC and after it.

    Attributes:
        before_record, after_record: The records of the two sets of weights.
        pairs: The entries of each input, as (before, after).
    """

    set_name: str
    before_record: Record
    after_record: Record
    pairs: Sequence[tuple[HeatmapEntry, HeatmapEntry]]
