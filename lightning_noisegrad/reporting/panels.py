"""Rendering one input with one of its maps as a panel, for images, tables, signals and texts.

Tensors have no batch dimension, and sizes are in pixels. A panel's size depends only on the input, so that
the heatmap grid keeps its layout from epoch to epoch.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from lightning_noisegrad.data.spatial_ops import apply_gaussian_blur, to_channels_first
from lightning_noisegrad.errors import require
from lightning_noisegrad.evaluation.heatmap_data import HeatmapStyle
from lightning_noisegrad.reporting import canvas
from lightning_noisegrad.reporting.canvas import BLUE, GRID_COLOR, ORANGE, SECONDARY_TEXT_COLOR, TEXT_COLOR
from lightning_noisegrad.reporting.layout import stack_horizontally, stack_vertically

_IMAGE_SIZE = 224  # of the longer side
_MAX_INTERPOLATED_SCALE = 10  # An image that is enlarged more shows its pixels as squares.
# Gradients of single pixels are noisy, so attributions are blurred to show regions.
_BLUR_SIGMA_FRACTION = 0.015  # of the longer side
_MIN_BLUR_SIGMA = 0.7
# Values above these quantiles are clipped, so that a few outliers do not make the rest faint.
_OVERLAY_CLIP_QUANTILE = 0.997
_SIGNAL_CLIP_QUANTILE = 0.995
# An anomaly map is invisible if its largest z-score is below the first, and at full strength from the second.
_MIN_VISIBLE_Z_SCORE = 1.0
_FULL_STRENGTH_Z_SCORE = 2.5
_OVERLAY_OPACITY = 0.75
_DESATURATION_MATRIX = tuple(np.pad(0.2 * np.eye(3) + 0.7 / 3, ((0, 0), (0, 1))).flatten().tolist())  # affine
_OVERLAY_LEVELS = np.linspace(-1, 1, 256)
# The opacity of each level, from 0 to 255. It rises linearly between magnitudes of about 0.1 and 0.7.
_OPACITY_TABLE = (
    (255 * _OVERLAY_OPACITY * (1.6 * abs(_OVERLAY_LEVELS) - 0.15).clip(0, 1)).round().astype(np.uint8)
)
_QUANTILE_STRIDE = 2  # An overlay is smooth, so every second row and column gives the same quantiles.
_MAX_SHADE = 0.62  # of the diverging colormap's range; black text on a darker shade is unreadable

_NAME_FONT_SIZE = 11
_AXIS_FONT_SIZE = 10
_MAX_NAME_WIDTH = 260
_MAX_BAR_COUNT = 12
_BAR_WIDTH = 150
_BAR_HEIGHT = 15
_PANEL_WIDTH = 400  # of signals and texts
_MAX_CHANNEL_COUNT = 8
_MIN_CHANNEL_HEIGHT = 30
_MIN_SIGNAL_HEIGHT = 96  # of all channels together
_MIN_CHANNEL_LABEL_WIDTH = 116
_TOKEN_FONT_SIZE = 13
_TOKEN_PADDING = 5
_TEXT_WIDTH = _PANEL_WIDTH - 16  # The rest is for the ellipsis of a truncated text.
_LINE_HEIGHT = 21
_MAX_LINE_COUNT = 10


def render_input_image(x: Tensor, style: HeatmapStyle, size: int = _IMAGE_SIZE) -> Image.Image:
    """Return the input `x` as an RGB image without its normalization, with a longer side of `size`."""
    value_range = (style.high - style.low)[0].clamp_min(1e-12)
    channels = _to_channel_planes((x.float() - style.low[0]) / value_range)
    rgb = channels[:3] if len(channels) >= 3 else channels.mean(0).expand(3, -1, -1)
    image = canvas.to_image(rgb.nan_to_num().permute(1, 2, 0).numpy())
    scale = size / max(image.size)
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    resampling = Image.Resampling.NEAREST if scale > _MAX_INTERPOLATED_SCALE else Image.Resampling.BICUBIC
    return image.resize((width, height), resampling)


def render_attribution_overlay(image: Image.Image, attribution: Tensor, is_signed: bool) -> Image.Image:
    """Return the input's `image` under its `attribution`. An unsigned one is transparent below its median."""
    plane = _to_channel_planes(attribution).sum(0)
    blur_sigma = max(_MIN_BLUR_SIGMA, _BLUR_SIGMA_FRACTION * max(plane.shape))
    values = _resize_plane(apply_gaussian_blur(plane[None, None], blur_sigma)[0, 0], image)
    subsample = values[::_QUANTILE_STRIDE, ::_QUANTILE_STRIDE]
    baseline = 0 if is_signed else np.median(subsample)
    value_range = np.quantile(abs(subsample), _OVERLAY_CLIP_QUANTILE) - baseline
    values = (values - baseline) / (value_range or 1)
    if is_signed:
        return _blend_heatmap(image, values.clip(-1, 1), "signed_overlay")
    return _blend_heatmap(image, values.clip(0, 1), "unsigned_overlay")


def render_anomaly_map(image: Image.Image, z_scores: Tensor) -> Image.Image:
    """Return the input's `image` with its most anomalous region colored, more so for a larger z-score."""
    values = _resize_plane(_select_middle_slice(z_scores[None])[0], image)
    peak = values.max()
    threshold = (np.median(values) + peak) / 2
    strength = np.clip((peak - _MIN_VISIBLE_Z_SCORE) / (_FULL_STRENGTH_Z_SCORE - _MIN_VISIBLE_Z_SCORE), 0, 1)
    values = (values - threshold) / (peak - threshold or 1)
    return _blend_heatmap(image, strength * values.clip(0, 1), "anomaly")


def render_class_mask(image: Image.Image, class_indices: Tensor) -> Image.Image:
    """Return the input's `image` in gray, with a color for each class. Negative indices stay gray."""
    plane = _resize_plane(_select_middle_slice(class_indices[None])[0], image, "nearest").astype(int)
    gray = np.asarray(image, np.float32).mean(2, keepdims=True) / 255
    colored = (1 - _OVERLAY_OPACITY) * gray + _OVERLAY_OPACITY * canvas.get_class_colors(plane)
    return canvas.to_image(np.where(plane[..., None] < 0, gray, colored))


def _blend_heatmap(image: Image.Image, values: np.ndarray, colormap: canvas.ColormapName) -> Image.Image:
    """Blend `values` in [-1, 1] over the image, which is desaturated so that strong colors are the map's."""
    background = image.convert("RGB", _DESATURATION_MATRIX)
    heatmap = canvas.to_image((values + 1) / 2)
    opacity = Image.fromarray(_OPACITY_TABLE.take(np.asarray(heatmap)))
    heatmap.putpalette(_build_palette(colormap))
    background.paste(heatmap.convert("RGB"), mask=opacity)
    return background


@cache
def _build_palette(colormap: canvas.ColormapName) -> bytes:
    return canvas.to_image(canvas.apply_colormap(_OVERLAY_LEVELS, colormap)[None]).tobytes()


def _to_channel_planes(x: Tensor) -> Tensor:
    """Return an image or a volume with the shape (channels, height, width)."""
    require(x.ndim >= 2, f"An input of shape {tuple(x.shape)} is not an image. Choose another `kind`.")
    channels = x[None] if x.ndim == 2 else to_channels_first(x[None])[0]
    return _select_middle_slice(channels).float()


def _select_middle_slice(channels: Tensor) -> Tensor:
    """Reduce (channels, *size) to two spatial dimensions, by the middle slice along the shortest ones."""
    while channels.ndim > 3:
        dim = 1 + int(np.argmin(channels.shape[1:]))
        channels = channels.select(dim, channels.shape[dim] // 2)
    return channels


def _resize_plane(plane: Tensor, image: Image.Image, mode: str = "bilinear") -> np.ndarray:
    """Return `plane` at the height and width of `image`."""
    return F.interpolate(plane[None, None].float(), (image.height, image.width), mode=mode)[0, 0].numpy()


def render_feature_bars(x: Tensor, attribution: Tensor, is_signed: bool, style: HeatmapStyle) -> Image.Image:
    """Return a bar for each feature of the table row `x`, or for the strongest 12 in descending order."""
    values = x.flatten().tolist()
    lengths = _normalize_attribution(attribution.flatten())
    names, name_width = _get_feature_names(style, "feature", len(values))
    indices = np.arange(len(values))
    if len(values) > _MAX_BAR_COUNT:
        indices = np.argsort(-abs(lengths))[:_MAX_BAR_COUNT]
    rows = []
    for index in indices:
        name = canvas.render_text(names[index], _NAME_FONT_SIZE, width=name_width)
        value = canvas.render_text(f"{values[index]:.3g}", _NAME_FONT_SIZE, SECONDARY_TEXT_COLOR, width=58)
        rows.append(stack_horizontally([name, value, _render_bar(lengths[index], is_signed)], gap=4))
    return stack_vertically(rows).render_image()


def _render_bar(length: float, is_signed: bool) -> Image.Image:
    image = canvas.create_blank_image(_BAR_WIDTH, _BAR_HEIGHT)
    origin = _BAR_WIDTH // 2 if is_signed else 0
    left, right = sorted((origin, origin + length * (_BAR_WIDTH - 1 - origin)))
    draw = ImageDraw.Draw(image)
    draw.rectangle((left, 3, right, _BAR_HEIGHT - 3), ORANGE if length >= 0 else BLUE)
    draw.line((origin, 0, origin, _BAR_HEIGHT), SECONDARY_TEXT_COLOR)
    return image


def render_signal(x: Tensor, attribution: Tensor, is_signed: bool, style: HeatmapStyle) -> Image.Image:
    """Return a line plot of each channel of `x`, or of the strongest 8, shaded by its `attribution`."""
    channels = _to_signal_channels(x).double().numpy()
    shades = _normalize_attribution(_to_signal_channels(attribution), _SIGNAL_CLIP_QUANTILE)
    names, name_width = _get_feature_names(style, "channel", len(channels))
    indices = np.sort(np.argsort(-abs(shades).sum(1))[:_MAX_CHANNEL_COUNT])
    height = max(_MIN_CHANNEL_HEIGHT, _MIN_SIGNAL_HEIGHT // len(indices))
    label_width = max(name_width, _MIN_CHANNEL_LABEL_WIDTH)
    rows = []
    for index in indices:
        channel = channels[index]
        value_range = f"{_format_axis_value(channel.min())} to {_format_axis_value(channel.max())}"
        labels = [canvas.render_text(value_range, _AXIS_FONT_SIZE, SECONDARY_TEXT_COLOR, width=label_width)]
        if len(names) > 1 or style.feature_names:
            labels.insert(0, canvas.render_text(names[index], _NAME_FONT_SIZE, width=label_width))
        plot = _plot_channel(channel, shades[index], height)
        rows.append(stack_horizontally([plot, stack_vertically(labels)], gap=4))
    end = canvas.render_text(f"{channels.shape[1]} steps", _AXIS_FONT_SIZE, SECONDARY_TEXT_COLOR)
    start = canvas.render_text("0", _AXIS_FONT_SIZE, SECONDARY_TEXT_COLOR, width=_PANEL_WIDTH - end.width)
    return stack_vertically([*rows, stack_horizontally([start, end])], gap=2).render_image()


def _to_signal_channels(x: Tensor) -> Tensor:
    """Return a signal with the shape (channels, steps)."""
    return to_channels_first(x[None]).flatten(0, -2) if x.ndim > 1 else x[None]


def _plot_channel(values: np.ndarray, shades: np.ndarray, height: int) -> Image.Image:
    # It is drawn at twice the size and then reduced, because Pillow's lines have no anti-aliasing.
    full_width = 2 * _PANEL_WIDTH
    full_height = 2 * height
    padding = 6
    image = canvas.to_image(_get_shade_colors(shades)[None])
    image = image.resize((full_width, full_height), Image.Resampling.BOX)
    value_range = values.max() - values.min()
    x_positions = (np.arange(len(values)) + 0.5) / len(values) * full_width
    y_positions = (values.max() - values) / (value_range or 1) * (full_height - 2 * padding) + padding
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, full_width - 1, full_height - 1), outline=GRID_COLOR, width=2)
    draw.line(list(zip(x_positions.tolist(), y_positions.tolist(), strict=True)), TEXT_COLOR, width=3)
    return image.reduce(2)


class _TokenBox(NamedTuple):
    text: str
    left: int
    line_index: int
    width: int


def render_tokens(x: Tensor, attribution: Tensor, is_signed: bool, style: HeatmapStyle) -> Image.Image:
    """Return the text of the token ids `x`, or its strongest 10 lines, shaded by its `attribution`."""
    font = canvas.load_font(_TOKEN_FONT_SIZE)
    boxes = _compute_token_layout(x.flatten().tolist(), style)
    shades = _normalize_attribution(attribution.flatten())
    line_strengths = np.bincount([box.line_index for box in boxes], shades**2, minlength=1)
    line_count = min(len(line_strengths), _MAX_LINE_COUNT)
    first_line = int(np.convolve(line_strengths, np.ones(line_count), "valid").argmax())
    image = canvas.create_blank_image(_PANEL_WIDTH, _LINE_HEIGHT * line_count)
    draw = ImageDraw.Draw(image)
    colors = (_get_shade_colors(shades) * 255).astype(int).tolist()
    for box, color in zip(boxes, colors, strict=True):
        top = _LINE_HEIGHT * (box.line_index - first_line)
        draw.rectangle((box.left, top, box.left + box.width - 1, top + _LINE_HEIGHT - 3), tuple(color))
    # The texts come after all boxes, since the boxes of one word's pieces overlap.
    for box in boxes:
        draw.text(
            (box.left + 2, _LINE_HEIGHT * (box.line_index - first_line) + 1), box.text, TEXT_COLOR, font
        )
    if first_line > 0:
        draw.text((_TEXT_WIDTH + 2, 1), "…", TEXT_COLOR, font)
    if first_line + line_count < len(line_strengths):
        draw.text((_TEXT_WIDTH + 2, image.height - _LINE_HEIGHT + 1), "…", TEXT_COLOR, font)
    return image


def _compute_token_layout(token_ids: list[int], style: HeatmapStyle) -> list[_TokenBox]:
    """Decode each token, and wrap the tokens into lines."""
    font = canvas.load_font(_TOKEN_FONT_SIZE)
    decode = style.decode or str
    boxes = []
    left = 0
    line_index = 0
    for token_id in token_ids:
        text = canvas.escape_missing_glyphs(" ".join(str(decode(token_id)).split())) or "␣"
        is_continuation = text.startswith("##") and len(text) > 2  # WordPiece's mark for the rest of a word
        if is_continuation:
            text = text.removeprefix("##")
            if left > 0:
                left -= _TOKEN_PADDING
        if left and left + font.getlength(text) + _TOKEN_PADDING > _TEXT_WIDTH:
            left = 0
            line_index += 1
            if is_continuation:
                text = f"-{text}"
        width = min(int(font.getlength(text)) + _TOKEN_PADDING, _TEXT_WIDTH)
        boxes.append(_TokenBox(text, left, line_index, width))
        left += width + 1
    return boxes


def _get_feature_names(style: HeatmapStyle, noun: str, count: int) -> tuple[list[str], int]:
    """Return the names of `count` features or channels, and the width of a column that holds them."""
    names = [str(name) for name in style.feature_names or [f"{noun} {index}" for index in range(count)]]
    require(
        len(names) == count,
        f"There are {len(names)} `feature_names`, but the input that is drawn has {count} {noun}s.",
    )
    text_width = max(canvas.render_text(name, _NAME_FONT_SIZE).width for name in names)
    return names, min(_MAX_NAME_WIDTH, text_width + 4)


def _format_axis_value(value: float) -> str:
    return f"{value:.0f}" if 10 <= abs(value) < 1e4 else f"{value:.2g}"


def _normalize_attribution(attribution: Tensor, clip_quantile: float = 1.0) -> np.ndarray:
    """Divide by the `clip_quantile` of the magnitudes, and clip to [-1, 1]."""
    values = attribution.double().numpy()
    scale = np.quantile(abs(values), clip_quantile) or abs(values).max() or 1
    return (values / scale).clip(-1, 1)


def _get_shade_colors(values: np.ndarray) -> np.ndarray:
    """Return background colors for `values` in [-1, 1]: blue, white at 0, and red."""
    return canvas.apply_colormap(_MAX_SHADE * values, "diverging")
