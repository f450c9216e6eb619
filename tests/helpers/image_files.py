"""Random image files, and a dataset that reads them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset


def write_random_images(directory, count, seed, name="{}.png", mode="RGB", size=8):
    """Write `count` square noise images to `directory`. A larger `seed` also gives brighter images.

    `name` is formatted with each image's index, and `mode` is a Pillow mode.
    """
    Path(directory).mkdir(parents=True, exist_ok=True)
    images = np.random.default_rng(seed).integers(0, 100 + 30 * seed, (count, size, size, 3), np.uint8)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).convert(mode).save(Path(directory, name.format(index)))


def normalize_image(image):
    """Convert an RGB image to a float tensor of shape (3, height, width) with values in [-1, 3)."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 64 - 1


def read_rgb_image(path):
    """Return the file at `path` as an RGB Pillow image."""
    return Image.open(path).convert("RGB")


class ImageDirectoryDataset(Dataset):
    """The images in `root/<class name>/`, as in torchvision's `ImageFolder`."""

    def __init__(self, root, transform=normalize_image):
        self.classes = sorted(path.name for path in Path(root).iterdir())
        self.transform = transform
        self.files = sorted(Path(root).glob("*/*"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path = self.files[index]
        return self.load_image(path), self.classes.index(path.parent.name)

    def load_image(self, path):
        """Read the image at `path` and apply the transform, if there is one."""
        image = read_rgb_image(path)
        return self.transform(image) if self.transform else image
