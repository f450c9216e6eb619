"""Drawing primitives on Pillow images: text and colormaps. All sizes are in pixels."""

from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

TEXT_COLOR = "#1c1c1c"
SECONDARY_TEXT_COLOR = "#6b6b6b"
GRID_COLOR = "#e3e3e3"
BACKGROUND_COLOR = "#ffffff"
# The palette of Okabe and Ito, which color-blind readers can tell apart.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY_BLUE = "#56b4e9"
AMBER = "#e69f00"

_DEFAULT_FONT_SIZE = 13
_LINE_HEIGHT_RATIO = 1.35  # to the font size
_MAX_TEXT_LENGTH = 200  # characters

# "unsigned_overlay", "signed_overlay" and "anomaly" are blended over an image. "diverging" is white at 0.
ColormapName = Literal["unsigned_overlay", "signed_overlay", "diverging", "anomaly"]
_create_colormap = partial(LinearSegmentedColormap.from_list, "")
_COLORMAPS = {
    "unsigned_overlay": _create_colormap(["#b0004a", "#f02800", "#ff9a00", "#fff44f"]),
    "signed_overlay": _create_colormap(["#00f0ff", "#0050ff", "#0050ff", "#f02800", "#f02800", "#ffd000"]),
    "diverging": matplotlib.colormaps["RdBu_r"],
    "anomaly": _create_colormap(["#3020e0", "#0078ff", "#00f0ff"]),
}


@cache
def load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Return the DejaVu Sans font that matplotlib ships, so that images are the same on every machine."""
    file_name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", file_name)
    return ImageFont.truetype(str(path), size, layout_engine=ImageFont.Layout.BASIC)


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that the font lacks by its code point, since all would look the same."""
    code_points = _load_font_code_points()
    return "".join(
        char if ord(char) in code_points or char.isspace() else f"‹{ord(char):X}›" for char in text
    )


@cache
def _load_font_code_points() -> frozenset[int]:
    return frozenset(FT2Font(str(load_font(_DEFAULT_FONT_SIZE).path)).get_charmap())


def create_blank_image(width: int, height: int) -> Image.Image:
    """Return an RGB image in the background color."""
    return Image.new("RGB", (width, height), BACKGROUND_COLOR)


@lru_cache(maxsize=256)
def render_text(
    text: str,
    size: int = _DEFAULT_FONT_SIZE,
    color: str = TEXT_COLOR,
    bold: bool = False,
    width: int | None = None,
) -> Image.Image:
    """Return an image of `text` on one line. The text is drawn literally, and never read as markup.

    If `width` is given, the image has that width, and a text that does not fit ends in an ellipsis.
    """
    font = load_font(size, bold)
    text = escape_missing_glyphs(" ".join(text.splitlines())[:_MAX_TEXT_LENGTH])
    while width is not None and font.getlength(text) > width and len(text) > 1:
        text = text[:-2] + "…"
    image = create_blank_image(width or int(font.getlength(text)) + 1, round(size * _LINE_HEIGHT_RATIO))
    ImageDraw.Draw(image).text((0, 0), text, color, font)
    return image


def apply_colormap(values: np.ndarray, name: ColormapName) -> np.ndarray:
    """Return RGB in [0, 1] for `values` in [0, 1], or in [-1, 1] for "diverging" and "signed_overlay"."""
    if name in ("diverging", "signed_overlay"):
        values = (values + 1) / 2
    return _COLORMAPS[name](values)[..., :3]


def get_class_colors(class_indices: np.ndarray) -> np.ndarray:
    """Return RGB in [0, 1] for each class index. The colors repeat after 20 classes."""
    # "tab20" alternates dark and light shades. Classes 0 to 9 get the dark ones.
    color_indices = class_indices * 2 % 20 + class_indices // 10 % 2
    return np.asarray(matplotlib.colormaps["tab20"](color_indices))[..., :3]


def to_image(values: np.ndarray) -> Image.Image:
    """Return the image of `values` in [0, 1]: RGB for (height, width, 3), and gray for (height, width)."""
    return Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))
