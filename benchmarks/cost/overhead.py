"""The cost of `NoiseGradMonitor` with all its defaults, in whole runs of 10 epochs.

Every step is run, with TensorBoard and Lightning's checkpoints on. The overhead is the time inside the
callback's hooks, from `setup` to `teardown`, divided by the rest. Each validation waits for its images to be
rendered, so they count in full. To show any slowdown outside the hooks, the last column compares the median
training step after the first validation with that before it. The inputs are synthetic. The pretrained network
needs timm.
"""

import contextlib
import io
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.cost.hooks import wrap_callback_hooks
from benchmarks.scenarios.pretrained import RESNET, BackboneClassifier
from benchmarks.shared import networks
from benchmarks.shared.classifier import ClassifierModule, create_quiet_trainer
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.environment import DEVICE
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import read_synchronized_clock
from lightning_noisegrad import AUCEarlyStopping, NoiseGradMonitor
from lightning_noisegrad.callbacks.trainer_driver import TrainerDriver

EPOCH_COUNT = 10


@dataclass(frozen=True)
class Case:
    build_network: Callable
    image_size: int
    train_count: int
    batch_size: int


_build_cnn = partial(networks.build_cnn, 32, 10, has_batch_norm=True)
_build_narrow_vgg11 = partial(networks.build_vgg11, width=16)
_build_resnet50 = partial(networks.build_resnet, 50, has_imagenet_stem=True)

CPU_CASES = {
    "Small CNN, 50,000 images": Case(_build_cnn, 32, 50_000, 128),
    "Narrow VGG-11, 50,000 images": Case(_build_narrow_vgg11, 32, 50_000, 64),
    "Small CNN, 5,000 images": Case(_build_cnn, 32, 5_000, 128),
    "Narrow ResNet-9, 5,000 images": Case(partial(networks.build_resnet9, width=16), 32, 5_000, 64),
    "Narrow VGG-11, 5,000 images": Case(_build_narrow_vgg11, 32, 5_000, 64),
    "Pretrained ResNet-18, 700 images of 64x64": Case(partial(BackboneClassifier, RESNET, 10), 64, 700, 35),
    # It has almost no arithmetic, so it shows the host's time, which is what a fast GPU leaves.
    "Host-bound ResNet-50, 5,000 images of 16x16": Case(partial(_build_resnet50, width=4), 16, 5_000, 64),
    "Narrow ResNet-18, 700 images": Case(partial(networks.build_resnet, width=24), 32, 700, 35),
}
GPU_CASES = {
    "ResNet-18, 50,000 images": Case(networks.build_resnet, 32, 50_000, 256),
    "ResNet-50, 5,000 images of 224x224": Case(_build_resnet50, 224, 5_000, 64),
    "ResNet-50, 700 images of 224x224": Case(_build_resnet50, 224, 700, 35),
}


def generate_dataset(sample_count, image_size):
    """Return images of ten classes, each of which is a fixed pattern in noise."""
    patterns = torch.randn(10, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (sample_count,))
    images = F.interpolate(patterns[labels] + 2 * torch.randn(sample_count, 3, 4, 4), image_size)
    return TensorDataset(images.add_(torch.randn(1, 3, image_size, image_size), alpha=0.3), labels)


def patch_blocking_image_logging():
    """Return a context manager under which each validation waits for the thread that renders its images."""
    original_method = TrainerDriver.save_best_and_check_stop

    def call_and_wait(driver):
        original_method(driver)
        driver.engine.artifact_logger.wait_for_images()

    return mock.patch.object(TrainerDriver, original_method.__name__, call_and_wait)


def measure_case(case, precision):
    """Return the case's table row, without its name."""
    hook_seconds = Counter()
    step_start_times = []

    @contextlib.contextmanager
    def measure_hook(hook_name):
        # A device sync at every training batch would slow training itself.
        read_clock = time.perf_counter if "train_batch" in hook_name else read_synchronized_clock
        start = read_clock()
        if hook_name == "on_train_batch_start":
            step_start_times.append(start)
        yield
        hook_seconds[hook_name] += read_clock() - start

    torch.manual_seed(0)
    train_data = generate_dataset(case.train_count, case.image_size)
    validation_data = generate_dataset(max(300, case.train_count // 10), case.image_size)
    module = ClassifierModule(case.build_network())
    ood_images = generate_dataset(200, case.image_size).tensors[0].flip(1)
    monitor_class = wrap_callback_hooks(NoiseGradMonitor, measure_hook)
    monitor = monitor_class(ood_images, early_stopping=AUCEarlyStopping(patience=99))
    with (
        tempfile.TemporaryDirectory() as log_directory,
        patch_blocking_image_logging(),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
    ):
        trainer = create_quiet_trainer(
            max_epochs=EPOCH_COUNT,
            callbacks=[monitor],
            logger=TensorBoardLogger(log_directory),
            enable_checkpointing=True,
            precision=precision,
        )
        start = read_synchronized_clock()
        trainer.fit(
            module, DataLoader(train_data, case.batch_size), DataLoader(validation_data, case.batch_size)
        )
        training_seconds = read_synchronized_clock() - start - hook_seconds.total()

    rows = monitor.report.rows
    assert monitor.report.html_path
    assert sum("noisegrad/sigma" in row for row in rows) >= EPOCH_COUNT - 2
    stage_keys = ("seconds/monitor", "seconds/calibration", "seconds/heatmaps")
    stage_seconds = [sum(row.get(key, 0) for row in rows) for key in stage_keys]
    stage_seconds.append(hook_seconds["on_fit_end"] + hook_seconds["teardown"])
    breakdown = ", ".join(f"{seconds:.1f}" for seconds in stage_seconds)
    announcement = re.search(r"about (\d+%)", stdout.getvalue())
    step_seconds = [end - start for start, end in pairwise(step_start_times)]
    first_epoch_step_count = len(step_start_times) // EPOCH_COUNT
    early_step_seconds = statistics.median(step_seconds[:first_epoch_step_count])
    later_step_seconds = statistics.median(step_seconds[first_epoch_step_count:])
    return [
        f"{training_seconds:.0f}",
        f"{hook_seconds.total():.1f} ({breakdown})",
        f"{hook_seconds.total() / training_seconds:.1%}",
        announcement[1] if announcement else "",
        f"{later_step_seconds / early_step_seconds - 1:+.0%}",
    ]


def main():
    is_cuda = DEVICE.type == "cuda"
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("names", nargs="*", help="substrings of the runs' names; all runs by default")
    parser.add_argument("--precision", default="bf16-mixed" if is_cuda else "32-true")
    options = parser.parse_args()
    cases = GPU_CASES if is_cuda else CPU_CASES
    names = filter_names(cases, options.names)
    header = (
        "Run",
        "Without, s",
        "Added, s (scores, σ, heatmaps, end)",
        "Overhead",
        "Announced",
        "Later steps",
    )
    print_table(header, ([name, *measure_case(cases[name], options.precision)] for name in names))


if __name__ == "__main__":
    main()
