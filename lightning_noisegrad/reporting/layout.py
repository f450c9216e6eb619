"""Arranging images in rows and columns, so that each is copied only once. All sizes are in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from lightning_noisegrad.reporting.canvas import create_blank_image


@dataclass(frozen=True)
class Layout:
    """A rectangle with `children`, each of which is an image or a layout with its left and top offset."""

    width: int
    height: int
    children: Sequence[tuple[Image.Image | Layout, int, int]] = ()

    def render_image(self, margin: int = 0) -> Image.Image:
        """Return the image of all children, with a blank `margin` on all sides."""
        image = create_blank_image(self.width + 2 * margin, self.height + 2 * margin)
        self._paste_children(image, margin, margin)
        return image

    def _paste_children(self, image: Image.Image, left: int, top: int) -> None:
        for child, child_left, child_top in self.children:
            if isinstance(child, Layout):
                child._paste_children(image, left + child_left, top + child_top)
            else:
                image.paste(child, (left + child_left, top + child_top))


def stack_horizontally(items: Sequence[Image.Image | Layout], gap: int = 0) -> Layout:
    """Return `items` from left to right, aligned at the top."""
    children = []
    left = 0
    for item in items:
        children.append((item, left, 0))
        left += item.width + gap
    return Layout(left - gap, max(item.height for item in items), children)


def stack_vertically(items: Sequence[Image.Image | Layout], gap: int = 0) -> Layout:
    """Return `items` from top to bottom, aligned at the left."""
    children = []
    top = 0
    for item in items:
        children.append((item, 0, top))
        top += item.height + gap
    return Layout(max(item.width for item in items), top - gap, children)
