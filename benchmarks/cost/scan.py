"""The time of `scan`, against `flag` on a table and a DataLoader loop on JPEG files. It needs torchvision."""

import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18

from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import compute_ratios, format_ratios, measure_seconds
from lightning_noisegrad import UnusualInputDetector

ROW_COUNT = 100_000
REFERENCE_ROW_COUNT = 1000
REFERENCE_IMAGE_COUNT = 32
JPEG_SIZE = (500, 375)
BATCH_SIZE = 32
ROUND_COUNT = 3


def build_mlp(*widths):
    layers = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def build_small_cnn():
    features = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32, 10))


def write_jpeg_files(directory, count):
    """Write smooth random images into one class directory, and return `directory`."""
    (directory / "class").mkdir(parents=True)
    for index in range(count):
        pixels = torch.randint(256, (24, 32, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).resize(JPEG_SIZE).save(directory / "class" / f"{index}.jpg")
    return directory


def prepare_table(directory, *widths):
    """Return `scan` of a DataFrame, and `flag` of the same rows as a tensor."""
    reference_batches = [torch.randn(REFERENCE_ROW_COUNT, widths[0])]
    detector = UnusualInputDetector.fit(build_mlp(*widths).eval(), reference_batches)
    rows = torch.randn(ROW_COUNT, widths[0])
    frame = pd.DataFrame(rows.numpy().astype(np.float64)).add_prefix("feature_")
    return partial(detector.scan, frame), partial(detector.flag, rows)


def prepare_images(directory, build_model, image_size, image_count):
    """Return `scan` of a directory, and a loop of the model over an `ImageFolder` of it."""
    transform = transforms.Compose([transforms.Resize((image_size, image_size)), transforms.ToTensor()])
    model = build_model().eval()
    reference = ImageFolder(write_jpeg_files(directory / "reference", REFERENCE_IMAGE_COUNT), transform)
    detector = UnusualInputDetector.fit(model, DataLoader(reference, BATCH_SIZE))
    image_directory = write_jpeg_files(directory / "scanned", image_count)

    @torch.no_grad()
    def run_loader_loop():
        for images, _ in DataLoader(ImageFolder(image_directory, transform), BATCH_SIZE):
            model(images)

    return partial(detector.scan, image_directory), run_loader_loop


CASES = {
    "100,000 rows, MLP 30-256-256-2": (prepare_table, 30, 256, 256, 2),
    "100,000 rows, MLP 6-16-2": (prepare_table, 6, 16, 2),
    "256 JPEG files, small CNN, 64x64": (prepare_images, build_small_cnn, 64, 256),
    "64 JPEG files, ResNet-18, 128x128": (prepare_images, resnet18, 128, 64),
}


def measure_wall_and_cpu_seconds(function):
    cpu_start = time.process_time()
    wall_seconds = measure_seconds(function)
    return wall_seconds, time.process_time() - cpu_start


def measure_case(prepare, *arguments):
    """Return the median seconds of `scan` and of its baseline, and their ratios in wall and CPU time."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        functions = prepare(Path(directory), *arguments)
        rounds = [list(map(measure_wall_and_cpu_seconds, functions)) for _ in range(1 + ROUND_COUNT)]
    wall_seconds, cpu_seconds = np.array(rounds[1:]).transpose()  # The first round is a warm-up.
    ratios = [format_ratios(compute_ratios(*seconds)) for seconds in (wall_seconds, cpu_seconds)]
    return [*np.median(wall_seconds, 1).tolist(), *ratios]


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("cases", nargs="*", help="run only the cases whose name contains one of these")
    names = filter_names(CASES, parser.parse_args().cases)
    header = ("Case", "`scan`, s", "Baseline, s", "Wall time ratio", "CPU time ratio")
    print_table(header, ([name, *measure_case(*CASES[name])] for name in names))


if __name__ == "__main__":
    main()
