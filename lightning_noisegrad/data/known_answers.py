"""Statistics of a pipeline's output for synthetic probes, and their comparison with stored ones.

The statistics do not depend on where a crop falls. Their range over several draws covers other randomness.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.data.image_format import ImageFormat
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import LABEL_NAMES
from lightning_noisegrad.data.spatial_ops import to_channels_first
from lightning_noisegrad.data.synthetic_values import draw_uniform_noise
from lightning_noisegrad.data.tensor_tree import get_named_tensors

PROBE_TEXT = "The Quick brown fox, aged 12, jumps over a lazy dog."
BLACK_STATISTIC = "the value of black in each channel"
WHITE_STATISTIC = "the value of white in each channel"

_DEFAULT_IMAGE_SIZE = (320, 240)
_PROBE_COLOR = (0.8, 0.5, 0.2)  # shows the order of the channels
_RECORDED_DRAW_COUNT = 5
_MAX_CHECKED_DRAW_COUNT = 20
_MAX_CHANNEL_COUNT = 256
_MAX_SHOWN_VALUES = 6
_VALUE_TOLERANCE = 0.02  # relative; bfloat16 rounds by 0.004
_COVERAGE_TOLERANCE = 0.04  # as a fraction of the image's side
_DETAIL_TOLERANCE = 0.4  # relative; bilinear and bicubic interpolation differ by less, and nearest by more
_MIN_TOLERANCE = 1e-4

# By the name of a statistic: the lists "low", "high" and "tolerance".
KnownAnswer = dict[str, dict[str, list[float]]]


class Statistic(NamedTuple):
    """A vector, and by how much each element may differ in an equivalent pipeline."""

    values: Tensor
    tolerance: Tensor | float


Summary = Mapping[str, Statistic]


def record_known_answer(summarize: Callable[[], Summary]) -> KnownAnswer:
    """Return the range of each statistic over several calls of `summarize`, which may be random."""
    summaries = [summarize() for _ in range(_RECORDED_DRAW_COUNT)]
    answer = {}
    for name, statistic in summaries[0].items():
        low, high = torch.stack([summary[name].values.double() for summary in summaries]).aminmax(dim=0)
        tolerance = high - low + statistic.tolerance + _MIN_TOLERANCE
        answer[name] = {"low": low.tolist(), "high": high.tolist(), "tolerance": tolerance.tolist()}
    return answer


def describe_difference(answer: KnownAnswer, summarize: Callable[[], Summary]) -> str:
    """Return the first statistic for which no call of `summarize` comes near `answer`, or "" if all do."""
    draws: dict[str, list[Tensor]] = {name: [] for name in answer}
    for _ in range(_MAX_CHECKED_DRAW_COUNT):
        summary = summarize()
        for name in answer:
            draws[name].append(summary[name].values.double() if name in summary else torch.empty(0))
        differing_name = next(
            (name for name in answer if not _overlaps_known_range(answer[name], draws[name])), ""
        )
        if not differing_name:
            return ""
    expected = _format_values(answer[differing_name]["low"])
    return f"{differing_name} was {expected}, and is now {_format_values(draws[differing_name][0].tolist())}"


def build_probe_images(image_format: ImageFormat) -> list[np.ndarray]:
    """Return black, white, a colour, a horizontal and a vertical ramp, and noise, as 8-bit arrays."""
    width, height = image_format.size or _DEFAULT_IMAGE_SIZE
    channel_count = image_format.channel_count or 1
    patterns = [
        np.zeros(()),
        np.ones(()),
        np.resize(_PROBE_COLOR, channel_count),
        np.linspace(0, 1, width)[:, None],
        np.linspace(0, 1, height)[:, None, None],
        draw_uniform_noise(height, width, 1),
    ]
    shape = (height, width, channel_count)
    return [np.broadcast_to((255 * pattern).round().astype(np.uint8), shape).copy() for pattern in patterns]


def summarize_images(inputs: Inputs) -> Summary:
    """Summarize the model's inputs for the result of `build_probe_images`."""
    tensor = inputs.main_tensor.cpu().double().nan_to_num(0, 0, 0)
    images = to_channels_first(tensor) if tensor.ndim in (3, 4) else tensor.flatten(1)[:, None, None]
    images = images if images.ndim == 4 else images[:, None]
    black, white, color = images[:3, :_MAX_CHANNEL_COUNT].flatten(2).median(2).values
    value_tolerance = _VALUE_TOLERANCE * float((white - black).abs().max())
    contrast = float((white - black).abs().mean()) + _MIN_TOLERANCE
    horizontal_ramp, vertical_ramp, noise = images[3:].mean(1) / contrast
    detail = _crop_center(noise).std(correction=0)[None]
    coverage = torch.stack([_measure_ramp(horizontal_ramp), _measure_ramp(vertical_ramp.T)])
    return {
        "the shape": Statistic(torch.tensor(tensor.shape[1:]), 0.0),
        BLACK_STATISTIC: Statistic(black, value_tolerance),
        WHITE_STATISTIC: Statistic(white, value_tolerance),
        "the value of orange in each channel": Statistic(color, value_tolerance),
        "the fraction of the width and height that the resize and crop keep": Statistic(
            coverage, _COVERAGE_TOLERANCE
        ),
        "the detail that the resize keeps": Statistic(detail, _DETAIL_TOLERANCE * detail),
    }


def summarize_inputs(inputs: Inputs) -> Summary:
    """Summarize any inputs: token ids without their padding, and other tensors by channel or column."""
    if inputs.is_text:
        token_ids = inputs.main_tensor[0].cpu()
        is_token = token_ids != 0 if inputs.padding_mask is None else inputs.padding_mask[0].cpu()
        return {"the sequence of token ids": Statistic(token_ids[is_token], 0.0)}
    summary = {}
    for name, tensor in get_named_tensors(inputs.tensor_tree).items():
        if name.rpartition(".")[2] in LABEL_NAMES:
            continue
        subject = f"input {name!r}" if len(inputs.tensors) > 1 else "the input"
        values = tensor.cpu().double().nan_to_num(0, 0, 0)
        channels = to_channels_first(values).transpose(0, 1).flatten(1) if values.ndim > 1 else values[None]
        std, mean = torch.std_mean(channels[:_MAX_CHANNEL_COUNT], 1, correction=0)
        tolerance = _VALUE_TOLERANCE * (mean.abs() + std)
        summary[f"the shape of {subject}"] = Statistic(torch.tensor(tensor.shape[1:]), 0.0)
        summary[f"the mean of {subject}"] = Statistic(mean, tolerance)
        summary[f"the standard deviation of {subject}"] = Statistic(std, tolerance)
    return summary


def _crop_center(image: Tensor) -> Tensor:
    """Return the central half of each side of a 2-D `image`, which excludes the padding of a random crop."""
    height, width = image.shape
    return image[height // 4 : height - height // 4, width // 4 : width - width // 4]


def _measure_ramp(ramp: Tensor) -> Tensor:
    """Return the rise of a 2-D `ramp` along its rows. The median ignores padding at its edges."""
    width = ramp.shape[1]
    distance = max(1, width // 2)
    if width == 1:
        return ramp.new_zeros(())
    return (ramp[:, distance:] - ramp[:, :-distance]).abs().median() * width / distance


def _overlaps_known_range(expected: Mapping[str, Any], draws: list[Tensor]) -> bool:
    low, high, tolerance = (
        torch.tensor(expected[key], dtype=torch.float64) for key in ("low", "high", "tolerance")
    )
    comparable_draws = [draw for draw in draws if draw.shape == low.shape]
    if not comparable_draws:
        return False
    actual_low, actual_high = torch.stack(comparable_draws).aminmax(dim=0)
    return bool(((actual_high >= low - tolerance) & (actual_low <= high + tolerance)).all())


def _format_values(values: list[float]) -> str:
    texts = [f"{value:.0f}" if float(value).is_integer() else f"{value:.3g}" for value in values]
    if len(texts) > _MAX_SHOWN_VALUES:
        texts = [*texts[:_MAX_SHOWN_VALUES], "..."]
    return f"[{', '.join(texts)}]"
