"""Writes the image directories for the heatmaps in the docs, from crops of scikit-image's free photographs.

Each class is one photograph. An OOD image is such a crop with a patch of another photograph pasted in.
"""

import random
from pathlib import Path

from PIL import Image
from skimage import data

from benchmarks.shared.cli import create_argument_parser

CLASS_LOADERS = {
    "astronaut": data.astronaut,
    "cat": data.chelsea,
    "coffee": data.coffee,
    "rocket": data.rocket,
}
PATCH_LOADERS = (data.hubble_deep_field, data.brick, data.gravel, data.retina)


def crop_randomly(load_pixels, min_scale):
    """Return a randomly mirrored square crop at 256x256, of at least `min_scale` times the photo's side."""
    photo = Image.fromarray(load_pixels()).convert("RGB")
    side = int(min(photo.size) * random.uniform(min_scale, 1))
    left, top = (int(random.triangular(0, size - side)) for size in photo.size)
    crop = photo.crop((left, top, left + side, top + side)).resize((256, 256), Image.Resampling.LANCZOS)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=92)


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    random.seed(0)
    for class_name, load_pixels in CLASS_LOADERS.items():
        for index in range(60):
            save_image(
                crop_randomly(load_pixels, 0.6), output_directory / "photos" / class_name / f"{index}.jpg"
            )
        for index in range(10):
            image = crop_randomly(load_pixels, 0.6)
            corner = random.randint(25, 170), random.randint(25, 170)
            patch = crop_randomly(random.choice(PATCH_LOADERS), 0.3).resize((60, 60))
            image.paste(patch, corner)
            save_image(image, output_directory / "tampered" / f"{class_name}-{index}.jpg")


if __name__ == "__main__":
    main()
