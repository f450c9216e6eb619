"""A transform receives each source in the format that it takes, and a dataset's loader its own files."""

import json
import struct
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import ViTImageProcessor

from lightning_noisegrad.data.image_decoder import ImageDecoder
from lightning_noisegrad.data.image_format import ImageFormat
from lightning_noisegrad.errors import SetupError, UnreadableError
from tests.helpers.image_files import read_rgb_image
from tests.helpers.image_formats import build_scaling_transform

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
PIXELS_16_BIT = np.random.default_rng(1).integers(0, 65536, (8, 12, 5), np.uint16)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255
scale_8_bit = build_scaling_transform(255)
scale_16_bit = build_scaling_transform(65535)


class LoaderDataset:
    def __init__(self, paths, loader, transform):
        self.paths = paths
        self.loader = loader
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(self.loader(self.paths[index])), 0


class InlineDataset:
    """Has neither a `loader` nor a `transform` attribute."""

    def __init__(self, paths, applies_exif):
        self.paths = paths
        self.applies_exif = applies_exif

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return scale_8_bit(ImageOps.exif_transpose(image) if self.applies_exif else image), 0


def write_image(name, pixels=PIXELS, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **options)
    return Path(name)


def restore_format(decoder):
    return ImageFormat(**json.loads(json.dumps(asdict(decoder.format))))


def transform_by_keyword(*, image):
    return {"image": torch.from_numpy(image).permute(2, 0, 1) / 255}


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]), TENSOR),
        (lambda array: torch.from_numpy(array).permute(2, 0, 1) / 255, TENSOR),
        (transform_by_keyword, TENSOR),
        (lambda tensor: tensor / 255, TENSOR),
        (v2.ToDtype(torch.float32, scale=True), TENSOR),
        (v2.Normalize([0.5] * 3, [0.25] * 3, inplace=True), (TENSOR - 0.5) / 0.25),
        (scale_16_bit, TENSOR),
    ],
)
def test_every_source_gives_same_sample_for_every_transform_format(transform, expected):
    decoder = ImageDecoder.from_transform(transform, (expected.flip(-1), 0))
    arrays = [PIXELS, PIXELS.astype(np.uint16) * 257, PIXELS / 255]
    tensors = [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]
    for source in [write_image("a.png"), Image.fromarray(PIXELS), *arrays, *tensors, TENSOR, TENSOR]:
        torch.testing.assert_close(decoder(source), expected)
    assert restore_format(decoder) == decoder.format


def test_float_pixels_are_not_quantized_for_tensor_transform():
    pixels = torch.rand(3, 8, 12, generator=torch.Generator().manual_seed(0))
    decoder = ImageDecoder.from_transform(v2.Normalize([0.5] * 3, [0.5] * 3), 2 * TENSOR - 1)
    assert torch.equal(decoder(pixels), (pixels - 0.5) / 0.5)


def test_image_processor_output_has_no_batch_dimension():
    processor = ViTImageProcessor(size={"height": 6, "width": 6})
    expected = processor(Image.fromarray(PIXELS), return_tensors="pt")["pixel_values"][0]
    sample = ImageDecoder.from_transform(processor, {"pixel_values": expected})(write_image("a.png"))
    assert list(sample) == ["pixel_values"]
    assert torch.equal(sample["pixel_values"], expected)


def test_transform_that_always_raises_is_reported_with_its_error():
    with pytest.raises(SetupError, match="ZeroDivisionError"):
        ImageDecoder.from_transform(lambda image: 1 / 0, TENSOR)


def test_dataset_without_images_has_no_decoder():
    rows = LoaderDataset([np.ones(4)], np.copy, torch.from_numpy)
    for dataset in (None, TensorDataset(torch.ones(3, 4)), rows):
        assert ImageDecoder.from_dataset(dataset, torch.ones(4)) is None


@pytest.mark.parametrize("transform", [scale_8_bit, transform_by_keyword])
def test_image_is_cropped_only_if_transform_does_not_resize(transform):
    stored_format = ImageFormat(size=(8, 8))
    decoder = ImageDecoder.from_transform(transform, TENSOR[..., :8], stored_format=stored_format)
    assert torch.equal(decoder(write_image("a.png")), TENSOR[..., 2:10])
    resizing = ImageDecoder.from_transform(
        lambda image: scale_8_bit(image.resize((5, 5))), TENSOR[..., :8], stored_format=stored_format
    )
    assert resizing(PIXELS).shape == (3, 5, 5)


def test_images_of_dataset_with_variable_shapes_and_modes_are_unchanged():
    paths = [write_image("a.png", PIXELS[:, :8, 0]), write_image("b.png"), write_image("c.png", PIXELS[:7])]
    dataset = LoaderDataset(paths, Image.open, lambda image: scale_8_bit(image.convert("RGB")))
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    assert decoder.format.size == (12, 7)
    for index, path in enumerate(paths):
        assert torch.equal(decoder(path), dataset[index][0])


def test_image_folder_file_is_opened_once_and_keeps_ignored_orientation():
    path = write_image("images/cat/a.jpg", orientation=6)
    dataset = ImageFolder("images", scale_8_bit)
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    with patch.object(Image, "open", wraps=Image.open) as open_image:
        sample = decoder(path)
    assert open_image.call_count == 1
    assert torch.equal(sample, dataset[0][0])
    restored = ImageDecoder.from_transform(scale_8_bit, dataset[0], stored_format=restore_format(decoder))
    assert torch.equal(restored(path), sample)


@pytest.mark.parametrize("applies_exif", [True, False])
def test_orientation_is_observed_without_transform_attribute(applies_exif):
    dataset = InlineDataset([write_image("a.png"), write_image("b.png", orientation=3)], applies_exif)
    decoder = ImageDecoder.from_transform(scale_8_bit, dataset[0], dataset=dataset)
    assert decoder.format.applies_exif_orientation == applies_exif
    assert torch.equal(decoder(dataset.paths[1]), dataset[1][0])


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_every_orientation_matches_pillow(suffix):
    decoder = ImageDecoder.from_transform(scale_8_bit, TENSOR)
    for orientation in range(1, 9):
        path = write_image(f"{orientation}.{suffix}", orientation=orientation)
        with Image.open(path) as image:
            assert torch.equal(decoder(path), scale_8_bit(ImageOps.exif_transpose(image)))


def test_damaged_exif_does_not_stop_file():
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 3)
    ascii_resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + ascii_resolution + bytes(4)
    dataset = LoaderDataset(
        [write_image("a.png", exif=b"Exif\0\0invalid header")], read_rgb_image, scale_8_bit
    )
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    assert torch.equal(decoder(dataset.paths[0]), TENSOR)
    assert torch.equal(decoder(write_image("b.png", exif=mistyped)), TENSOR.flip(1, 2))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_pixel_leaves_other_pixels_unchanged(value):
    pixels = PIXELS[..., 0] / np.float32(255)
    pixels[0, 0] = value
    path = write_image("a.tif", pixels)
    expected = TENSOR[:1].clone()
    expected[0, 0, 0] = 0
    assert torch.equal(ImageDecoder.from_transform(scale_8_bit, TENSOR[:1])(path), expected)
    dataset = LoaderDataset(
        [path], tifffile.imread, lambda array: torch.from_numpy(array).nan_to_num(0, 0)[None]
    )
    assert torch.equal(ImageDecoder.from_dataset(dataset, dataset[0])(path), expected)


@pytest.mark.parametrize(("band_count", "photometric"), [(3, "rgb"), (5, "minisblack")])
def test_file_that_pillow_reads_badly_needs_loader(band_count, photometric):
    pixels = PIXELS_16_BIT[..., :band_count]
    for name, image in (("val.tif", pixels[::-1]), ("new.tif", pixels)):
        tifffile.imwrite(name, image, photometric=photometric, planarconfig="contig")
    dataset = LoaderDataset(["val.tif"], tifffile.imread, scale_16_bit)
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    expected = scale_16_bit(pixels)
    assert torch.equal(decoder(Path("new.tif")), expected)
    with_dataset = ImageDecoder.from_transform(scale_16_bit, dataset[0], dataset=dataset)
    assert torch.equal(with_dataset(Path("new.tif")), expected)
    restored = ImageDecoder.from_transform(scale_16_bit, dataset[0], stored_format=restore_format(decoder))
    assert torch.equal(restored(pixels), expected)
    with pytest.raises(UnreadableError, match="Scan a `Dataset`"):
        restored(Path("new.tif"))


def test_channel_swap_of_loader_is_applied_once():
    def read_bgr(path):
        return np.array(read_rgb_image(path))[..., ::-1]

    path = write_image("a.png")
    dataset = LoaderDataset([path], read_bgr, scale_8_bit)
    decoder = ImageDecoder.from_dataset(dataset, dataset[0])
    swapping = ImageDecoder.from_transform(lambda image: scale_8_bit(image).flip(0), TENSOR, dataset=dataset)
    for sample in (decoder(path), decoder(Image.fromarray(PIXELS)), swapping(path)):
        assert torch.equal(sample, TENSOR.flip(0))


def test_unreadable_files_name_their_cause():
    decoder = ImageDecoder.from_transform(scale_8_bit, TENSOR)
    for name, message in (("a.csv", "holds no image that Pillow can open"), ("a.png", "Repair or remove it")):
        Path(name).write_text("a,b")
        with pytest.raises(UnreadableError, match=message):
            decoder(Path(name))
