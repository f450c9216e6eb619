"""Composing panels and captions into the heatmap grid, with a row for each input, and single images.

All sizes are in pixels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from weakref import WeakKeyDictionary

import numpy as np
import torch
from matplotlib.colors import to_hex
from PIL import Image

from lightning_noisegrad.evaluation.heatmap_data import HeatmapEntry
from lightning_noisegrad.reporting import canvas, panels
from lightning_noisegrad.reporting.canvas import ORANGE, SECONDARY_TEXT_COLOR, TEXT_COLOR
from lightning_noisegrad.reporting.layout import Layout, stack_horizontally, stack_vertically

_TextSpan = tuple[str, str]  # (text, color)

_MAX_GRID_WIDTH = 2000
_MIN_TITLE_WIDTH = 1150
_MIN_SECTION_WIDTH = 760
_MIN_CAPTION_WIDTH_RATIO = 28  # to the font size
_IMAGE_PANEL_GAP = 6
_OTHER_PANEL_GAP = 24
_MAX_SINGLE_INPUT_PANELS = 3
_MAX_LEGEND_CLASSES = 4
_ANOMALY_HEADING = "where it is unusual"


def render_attribution_panels(
    render_panel: Callable[..., Image.Image], entry: HeatmapEntry
) -> dict[str, Image.Image]:
    """Return a panel for each attribution method, by `render_panel(x, attribution, is_signed, style)`."""
    return {
        method: render_panel(entry.x, attribution, entry.is_signed, entry.style)
        for method, attribution in entry.attributions.items()
    }


def render_image_panels(entry: HeatmapEntry) -> dict[str, Image.Image]:
    """Return the panels of an image by their headings: the input, masks, attributions and anomaly map."""
    image = panels.render_input_image(entry.x, entry.style)
    result = {"input": image}
    for name, mask in entry.masks.items():
        result[f"{name} mask"] = panels.render_class_mask(image, mask)
    for method, attribution in entry.attributions.items():
        result[method] = panels.render_attribution_overlay(image, attribution, entry.is_signed)
    if entry.anomaly_map is not None:
        result[_ANOMALY_HEADING] = panels.render_anomaly_map(image, entry.anomaly_map)
    return result


PANEL_RENDERERS: dict[str, Callable[[HeatmapEntry], dict[str, Image.Image]]] = {  # by modality
    "image": render_image_panels,
    "text": partial(render_attribution_panels, panels.render_tokens),
    "table": partial(render_attribution_panels, panels.render_feature_bars),
    "signal": partial(render_attribution_panels, panels.render_signal),
}
_PANEL_CACHE: WeakKeyDictionary[HeatmapEntry, dict[str, Image.Image]] = WeakKeyDictionary()


def get_panels(entry: HeatmapEntry) -> dict[str, Image.Image]:
    """Return the panels of `entry` by their headings. The grid and the single image share them."""
    if entry not in _PANEL_CACHE:
        _PANEL_CACHE[entry] = PANEL_RENDERERS[entry.style.modality](entry)
    return _PANEL_CACHE[entry]


def render_heatmap_grid(title: str, sections: Sequence[tuple[str, Sequence[HeatmapEntry]]]) -> Image.Image:
    """Return one image of all `sections`, which are (heading, entries) pairs, with a color legend."""
    all_entries = [entry for _, entries in sections for entry in entries]
    blocks = [_render_section(heading, entries) for heading, entries in sections]
    column_count = max(1, _MAX_GRID_WIDTH // max(block.width for block in blocks))
    rows = [stack_horizontally(row, gap=40) for row in batched(blocks, column_count, strict=False)]
    body = stack_vertically(rows, gap=28)
    title_image = canvas.render_text(title, size=20, bold=True, width=max(body.width, _MIN_TITLE_WIDTH))
    layout = stack_vertically([title_image, body, _render_legend(all_entries)], gap=14)
    return _finalize_image(layout, all_entries[0], margin=18)


def render_single_input(entry: HeatmapEntry) -> Image.Image:
    """Return a wide image of one input with large text, since TensorBoard shrinks it to about 380 x 215."""
    entry_panels = get_panels(entry)
    body: Image.Image | Layout
    if entry.style.modality == "image":
        columns = []
        for heading in _select_image_headings(entry):
            panel = entry_panels[heading]
            columns.append(stack_vertically([_render_heading(heading, panel, font_size=20), panel]))
        body = stack_horizontally(columns, _IMAGE_PANEL_GAP)
        font_size = 22
    else:
        body = list(entry_panels.values())[-1]
        font_size = 13
    width = max(body.width, _MIN_CAPTION_WIDTH_RATIO * font_size)
    caption_lines = (_describe_prediction(entry), _describe_origin(entry))
    caption_images = [_render_spans(spans, font_size, width) for spans in caption_lines]
    return _finalize_image(stack_vertically([*caption_images, body], gap=2), entry, margin=4)


def _select_image_headings(entry: HeatmapEntry) -> list[str]:
    """Return the headings of the panels that a single image shows. The input is the first to be dropped."""
    entry_panels = get_panels(entry)
    map_headings = [heading for heading in ("predicted mask", *entry.attributions) if heading in entry_panels]
    headings = [
        heading for heading in ("input", *map_headings[:2], _ANOMALY_HEADING) if heading in entry_panels
    ]
    return headings[-_MAX_SINGLE_INPUT_PANELS:]


def _render_section(heading: str, entries: Sequence[HeatmapEntry]) -> Layout:
    is_image = entries[0].style.modality == "image"
    font_size = 16 if is_image else 14
    gap = _IMAGE_PANEL_GAP if is_image else _OTHER_PANEL_GAP
    panel_rows = [stack_horizontally(list(get_panels(entry).values()), gap) for entry in entries]
    width = max(_MIN_SECTION_WIDTH, *(row.width for row in panel_rows))
    captioned_rows = []
    for entry, row in zip(entries, panel_rows, strict=True):
        caption = _render_spans(_describe_prediction(entry) + _describe_origin(entry), font_size, width)
        captioned_rows.append(stack_vertically([row, caption], gap=3))
    column_headings = [
        _render_heading(name, panel, font_size) for name, panel in get_panels(entries[0]).items()
    ]
    parts: list[Image.Image | Layout] = [
        canvas.render_text(heading, size=18, bold=True, width=width),
        stack_horizontally(column_headings, gap),
        stack_vertically(captioned_rows, gap=12),
    ]
    return stack_vertically(parts, gap=4)


def _render_heading(text: str, panel: Image.Image, font_size: int) -> Image.Image:
    return canvas.render_text(text, font_size, SECONDARY_TEXT_COLOR, width=panel.width)


def _describe_prediction(entry: HeatmapEntry) -> list[_TextSpan]:
    caption = entry.caption
    spans = []
    if caption.predicted_label:
        confidence = "" if caption.confidence is None else f" ({caption.confidence:.0%})"
        color = ORANGE if caption.is_wrong else TEXT_COLOR
        spans.append((f"predicted: {caption.predicted_label}{confidence}", color))
    if caption.true_label:
        spans.append((f"true: {caption.true_label}", TEXT_COLOR))
    if caption.explained_class:
        spans.append((f"explained: {caption.explained_class}", TEXT_COLOR))
    if entry.masks:
        spans += _describe_largest_classes(entry)
    return spans


def _describe_largest_classes(entry: HeatmapEntry) -> list[_TextSpan]:
    """Return the names of the classes with the largest areas in the masks, each in its color."""
    areas = torch.cat([mask[mask >= 0].long() for mask in entry.masks.values()]).bincount()
    class_count = min(_MAX_LEGEND_CLASSES, int(areas.count_nonzero()))
    class_indices = areas.argsort(descending=True)[:class_count].numpy()
    return [
        (f"■ {entry.style.class_names[index]}", to_hex(tuple(canvas.get_class_colors(index))))
        for index in class_indices
    ]


def _describe_origin(entry: HeatmapEntry) -> list[_TextSpan]:
    texts = [entry.origin]
    if entry.unusualness is not None:
        texts.append(f"more unusual than {int(100 * entry.unusualness)}% of validation data")
    return [(text, SECONDARY_TEXT_COLOR) for text in texts if text]


def _render_spans(spans: Sequence[_TextSpan], font_size: int, width: int) -> Layout:
    """Return `spans` on one line of `width`. If they do not fit, the longest are truncated."""
    gap = font_size
    text_widths = [canvas.render_text(text, font_size).width for text, _ in spans]
    max_width = max(text_widths, default=0)
    while sum(min(text_width, max_width) + gap for text_width in text_widths) > width + gap:
        max_width -= 4
    images = [
        canvas.render_text(text, font_size, color, width=min(text_width, max_width))
        for (text, color), text_width in zip(spans, text_widths, strict=True)
    ]
    line = stack_horizontally(images or [canvas.render_text(" ", font_size)], gap)
    return stack_vertically([line, Layout(width, 0)])


def _render_legend(entries: Sequence[HeatmapEntry]) -> Image.Image | Layout:
    is_signed = any(entry.is_signed for entry in entries)
    if entries[0].style.modality != "image":
        text = "Red is for the prediction, and blue against it." if is_signed else "More red, more influence."
        return canvas.render_text(f"{text} Each panel has its own scale.", 14, SECONDARY_TEXT_COLOR)
    if is_signed:
        colorbars = [_render_colorbar("against the prediction", "for it", "signed_overlay")]
    else:
        colorbars = [_render_colorbar("some influence", "most influence", "unsigned_overlay")]
    if entries[0].anomaly_map is not None:
        colorbars.append(_render_colorbar("a little unusual", "most unusual", "anomaly"))
    return stack_horizontally(colorbars, gap=48)


def _render_colorbar(low_label: str, high_label: str, colormap: canvas.ColormapName) -> Layout:
    min_value = -1 if colormap == "signed_overlay" else 0.15  # Smaller values are nearly transparent.
    values = np.linspace(min_value, 1, 128)[None].repeat(19, 0)
    parts = [
        canvas.render_text(low_label, 15, SECONDARY_TEXT_COLOR),
        canvas.to_image(canvas.apply_colormap(values, colormap)),
        canvas.render_text(high_label, 15, SECONDARY_TEXT_COLOR),
    ]
    return stack_horizontally(parts, gap=8)


def _finalize_image(layout: Layout, entry: HeatmapEntry, margin: int) -> Image.Image:
    """Add a margin, and set the format for TensorBoard: photographs as PNG would make the log too large."""
    image = layout.render_image(margin)
    image.format = "JPEG" if entry.style.modality == "image" else "PNG"
    return image
