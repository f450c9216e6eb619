"""Rendering a line chart of values in [0, 1]. All sizes are in pixels.

It uses Pillow, since a matplotlib figure takes about ten times as long, and holds the GIL while training
goes on. The chart is small and its lines are thick, because TensorBoard shrinks images by dropping pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from PIL import Image, ImageColor, ImageDraw

from lightning_noisegrad.reporting import canvas
from lightning_noisegrad.reporting.layout import stack_horizontally, stack_vertically

DEFAULT_LINE_WIDTH = 2.0
UNIT_TICKS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)

_CHART_WIDTH = 500
_PLOT_WIDTH = 425
_PLOT_HEIGHT = 250
_PLOT_LEFT = 60
_PLOT_TOP = 40
_PLOT_PADDING = 6  # between the edges of the plot and the ends of each axis' range
_LEGEND_TOP = _PLOT_TOP + _PLOT_HEIGHT + 52
_LEGEND_MARGIN = 16
_LEGEND_SWATCH_SIZE = (24, 4)
_LEGEND_TEXT_WIDTH = 200
_TITLE_FONT_SIZE = 15
_LABEL_GAP = 4
_SUPERSAMPLING = 2  # Pillow's lines have no anti-aliasing.
_BAND_ALPHA = 51  # of 255
_MARKER_RADIUS = 4
_REFERENCE_SEGMENT_COUNT = 81  # of the dashed line, of which every second is drawn

type Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    """One curve of a chart. `band` has the lower and the upper bounds of its confidence interval."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    color: str
    width: float = DEFAULT_LINE_WIDTH
    band: tuple[Sequence[float], Sequence[float]] | None = None
    is_metric: bool = False  # whether it shows the task's metric, and not an AUC


@dataclass(frozen=True)
class Axes:
    """The axes of a chart.

    Attributes:
        x_range: The lowest and the highest x. If they are equal, that x is in the center.
        reference: The y of a dashed line at both ends of `x_range`.
    """

    x_range: tuple[float, float]
    x_ticks: Sequence[float]
    x_label: str
    y_label: str
    reference: tuple[float, float]

    def to_fraction(self, x: float) -> float:
        """Return the position of `x` along the axis, from 0 to 1."""
        low, high = self.x_range
        return (x - low) / (high - low) if high > low else 0.5


def render_line_chart(title: str, lines: Sequence[Line], axes: Axes) -> Image.Image:
    """Return the chart of `lines`, with a legend below it."""
    legend = _render_legend(lines)
    image = canvas.create_blank_image(_CHART_WIDTH, _LEGEND_TOP + legend.height + _LEGEND_MARGIN)
    title_image = canvas.render_text(title, _TITLE_FONT_SIZE, bold=True, width=_PLOT_WIDTH)
    image.paste(title_image, (_PLOT_LEFT, _PLOT_TOP - title_image.height - _LABEL_GAP))
    image.paste(_render_plot(lines, axes), (_PLOT_LEFT, _PLOT_TOP))
    image.paste(legend, (_LEGEND_MARGIN, _LEGEND_TOP))

    tick_top = _PLOT_TOP + _PLOT_HEIGHT + _LABEL_GAP
    for tick in axes.x_ticks:
        label = canvas.render_text(f"{tick:.10g}")
        x, _ = _to_pixel(axes.to_fraction(tick), 0)
        left = min(round(_PLOT_LEFT + x - label.width / 2), _CHART_WIDTH - label.width)
        image.paste(label, (left, tick_top))
    for tick in UNIT_TICKS:
        label = canvas.render_text(f"{tick:.1f}")
        _, y = _to_pixel(0, tick)
        image.paste(label, (_PLOT_LEFT - label.width - _LABEL_GAP, round(_PLOT_TOP + y - label.height / 2)))
    x_label = canvas.render_text(axes.x_label)
    image.paste(x_label, (_PLOT_LEFT + (_PLOT_WIDTH - x_label.width) // 2, tick_top + x_label.height))
    y_label = canvas.render_text(axes.y_label).transpose(Image.Transpose.ROTATE_90)
    image.paste(y_label, (2 * _LABEL_GAP, _PLOT_TOP + (_PLOT_HEIGHT - y_label.height) // 2))
    return image


def _render_plot(lines: Sequence[Line], axes: Axes) -> Image.Image:
    width = _SUPERSAMPLING * _PLOT_WIDTH
    height = _SUPERSAMPLING * _PLOT_HEIGHT
    image = canvas.create_blank_image(width, height)
    draw = ImageDraw.Draw(image, "RGBA")

    def to_points(x_values: Sequence[float], y_values: Sequence[float]) -> list[Point]:
        fractions = map(axes.to_fraction, x_values)
        return [_to_pixel(x, y, _SUPERSAMPLING) for x, y in zip(fractions, y_values, strict=True)]

    for tick in UNIT_TICKS:
        _, y = _to_pixel(0, tick, _SUPERSAMPLING)
        draw.line((0, y, width, y), canvas.GRID_COLOR, _SUPERSAMPLING)
    draw.line((0, 0, 0, height - 1, width, height - 1), canvas.TEXT_COLOR, 2 * _SUPERSAMPLING)
    for dash in batched(_list_reference_points(*axes.reference), 2, strict=True):
        draw.line(dash, canvas.SECONDARY_TEXT_COLOR, _SUPERSAMPLING)
    for line in lines:
        if line.band:
            lower_bounds, upper_bounds = line.band
            outline = to_points(line.x, lower_bounds) + to_points(line.x, upper_bounds)[::-1]
            band_color = (*ImageColor.getrgb(line.color), _BAND_ALPHA)
            if len(line.x) == 1:
                draw.line(outline, band_color, 2 * _SUPERSAMPLING * _MARKER_RADIUS)
            else:
                draw.polygon(outline, band_color)
        points = to_points(line.x, line.y)
        if len(points) == 1:
            draw.circle(points[0], _SUPERSAMPLING * _MARKER_RADIUS, line.color)
        else:
            draw.line(points, line.color, round(_SUPERSAMPLING * line.width), joint="curve")
    return image.reduce(_SUPERSAMPLING)


def _list_reference_points(start_y: float, end_y: float) -> list[Point]:
    fractions = [index / _REFERENCE_SEGMENT_COUNT for index in range(_REFERENCE_SEGMENT_COUNT + 1)]
    return [_to_pixel(x, start_y + x * (end_y - start_y), _SUPERSAMPLING) for x in fractions]


def _to_pixel(x_fraction: float, y: float, scale: int = 1) -> Point:
    """Return the position in the plot. A negative `y`, such as a poor R², is drawn at 0."""
    left = _PLOT_PADDING + x_fraction * (_PLOT_WIDTH - 2 * _PLOT_PADDING)
    top = _PLOT_PADDING + (1 - max(0.0, y)) * (_PLOT_HEIGHT - 2 * _PLOT_PADDING)
    return scale * left, scale * top


def _render_legend(lines: Sequence[Line]) -> Image.Image:
    items = []
    swatch_width, swatch_height = _LEGEND_SWATCH_SIZE
    for line in lines:
        name = canvas.render_text(line.name, width=_LEGEND_TEXT_WIDTH)
        swatch = canvas.create_blank_image(swatch_width, name.height)
        top = (name.height - swatch_height) // 2
        swatch.paste(line.color, (0, top, swatch_width, top + swatch_height))
        items.append(stack_horizontally([swatch, name], 2 * _LABEL_GAP))
    rows = [stack_horizontally(row, _LABEL_GAP) for row in batched(items, 2, strict=False)]
    return stack_vertically(rows, _LABEL_GAP).render_image()
