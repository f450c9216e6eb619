"""An `unpack` for a validation step that uses sliding-window inference on large images."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.adapter.label_inference import find_label_key
from lightning_noisegrad.data.tensor_tree import get_named_tensors


@dataclass(frozen=True)
class CenterWindowUnpack:
    """An `unpack` that crops the central window from each image and from its mask."""

    image_key: str
    label_key: str | None
    window_size: tuple[int, ...]

    @classmethod
    def from_first_windows(cls, windows: Tensor, batch_tensors: dict[str, Tensor]) -> Self | None:
        """Return the `unpack`, or None unless `windows[0]` is the corner of a first image in the batch.

        `windows` is the input of the step's first model call, with shape (batch, channels, *window_size).
        """
        window_size = tuple(windows.shape[2:])
        for image_key, images in batch_tensors.items():
            if images.ndim <= 3 or images.ndim != windows.ndim or images.shape[2:] == window_size:
                continue
            corner = _crop_or_pad(images[:1], window_size, is_centered=False)
            if torch.equal(corner.to(windows), windows[:1]):
                label_candidates = {key: tensor for key, tensor in batch_tensors.items() if key != image_key}
                return cls(image_key, find_label_key(label_candidates, windows), window_size)
        return None

    def __call__(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        tensors = get_named_tensors(batch)
        labels = None if self.label_key is None else _crop_or_pad(tensors[self.label_key], self.window_size)
        return _crop_or_pad(tensors[self.image_key], self.window_size), labels


def _crop_or_pad(images: Tensor, size: tuple[int, ...], is_centered: bool = True) -> Tensor:
    """Crop the last dimensions to `size`, at the center or the origin. Zero padding is always symmetric."""
    padding = []  # negative values crop
    for new_length, old_length in zip(size[::-1], images.shape[::-1], strict=False):
        difference = new_length - old_length
        leading = difference // 2 if is_centered or difference > 0 else 0
        padding += [leading, difference - leading]
    return F.pad(images, padding)
