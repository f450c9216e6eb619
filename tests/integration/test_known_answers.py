"""A detector refuses preprocessing or a model that differs from training, and accepts equivalent ones."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import ViTImageProcessor

from lightning_noisegrad import NoiseGradMonitor, SetupError, UnusualInputDetector
from tests.helpers.image_files import (
    ImageDirectoryDataset,
    normalize_image,
    read_rgb_image,
    write_random_images,
)
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs
from tests.helpers.training import build_trainer

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
SIZE = (16, 16)
FILE_SIZE = 40
NORMALIZE = v1.Normalize(MEAN, STD)


def compose(*geometric_transforms):
    return v1.Compose([*geometric_transforms, v1.ToTensor(), NORMALIZE])


PLAIN_RESIZE = compose(v1.Resize(SIZE))
CENTER_CROP = compose(v1.Resize(20), v1.CenterCrop(SIZE))
RANDOM_CROP = compose(v1.Resize(20), v1.RandomCrop(SIZE), v1.RandomHorizontalFlip())
PROCESSOR = ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=MEAN, image_std=STD)

CHANGED_TRANSFORMS = {
    "size": (compose(v1.Resize(20)), r"shape was \[3, 16, 16\], and is now \[3, 20, 20\]"),
    "nearest": (compose(v1.Resize(SIZE, v1.InterpolationMode.NEAREST)), "detail"),
    "crop": (CENTER_CROP, "fraction of the width and height"),
    "no normalization": (v1.Compose([v1.Resize(SIZE), v1.ToTensor()]), r"black .* is now \[0, 0, 0\]"),
    "other normalization": (
        v1.Compose([v1.Resize(SIZE), v1.ToTensor(), v1.Normalize(0.5, 0.5)]),
        r"black .* is now \[-1, -1, -1\]",
    ),
    "BGR": (v1.Compose([v1.Resize(SIZE), v1.ToTensor(), lambda x: x.flip(0), NORMALIZE]), "orange"),
}
EQUIVALENT_TRANSFORMS = {
    "v2": v2.Compose(
        [v2.ToImage(), v2.Resize(SIZE), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    ),
    "tensor": v1.Compose([v1.Resize(SIZE), v1.ConvertImageDtype(torch.float32), NORMALIZE]),
    "keyword": lambda *, image: {"image": PLAIN_RESIZE(v1.ToPILImage()(image))},
    "processor": PROCESSOR,
}


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for seed in range(3):
        write_random_images(root / "val" / str(seed), 8, seed, size=FILE_SIZE)
    write_random_images(root / "new" / "0", 6, 4, size=FILE_SIZE)
    return root


@pytest.fixture(scope="module")
def detectors(image_root):
    """A run's own detector for `PLAIN_RESIZE`, and the one that `from_run` loads."""
    module = ClassifierModule(build_small_cnn)
    loader = DataLoader(ImageFolder(image_root / "val", PLAIN_RESIZE), 12)
    monitor = run_monitor(module, loader, loader, default_root_dir=image_root)
    return monitor.detector, UnusualInputDetector.load(monitor.detector_path, module)


def run_monitor(module, *loaders, datamodule=None, **options):
    monitor = NoiseGradMonitor()
    build_trainer(monitor, max_epochs=1, **options).fit(module, *loaders, datamodule=datamodule)
    return monitor


def fit_on_images(image_root, transform, **loader_options):
    loader = DataLoader(ImageFolder(image_root / "val", transform), 12, **loader_options)
    return UnusualInputDetector.fit(ClassifierModule(build_small_cnn).eval(), loader)


def reload_detector(detector, model=None, **options):
    detector.save("detector.pt")
    return UnusualInputDetector.load("detector.pt", model or detector.model, **options)


def read_new_inputs(image_root):
    return torch.stack([PLAIN_RESIZE(read_rgb_image(path)) for path in sorted(image_root.glob("new/0/*"))])


def assert_scan_matches(detector, scan, inputs, tolerance=1e-5):
    """Assert that `scan` has the confidences and the scores of the model inputs `inputs`."""
    with torch.no_grad():
        confidences = copy.deepcopy(detector.model).eval()(inputs).float().softmax(1).amax(1)
    assert [row["confidence"] for row in scan.rows] == pytest.approx(confidences.tolist(), abs=tolerance)
    assert [row["unusualness"] for row in scan.rows] == detector(inputs).tolist()


def test_own_detector_scans_with_transform_of_run(detectors, image_root):
    own, loaded = detectors
    assert_scan_matches(own, own.scan(image_root / "new"), read_new_inputs(image_root))
    with pytest.raises(SetupError, match="Pass `transform=`"):
        loaded.scan(image_root / "new")


@pytest.mark.parametrize("name", CHANGED_TRANSFORMS)
def test_changed_transform_raises(detectors, image_root, name):
    transform, message = CHANGED_TRANSFORMS[name]
    dataset = ImageFolder(image_root / "new", transform)
    for detector in detectors:
        with pytest.raises(SetupError, match=message):
            detector.scan(image_root / "new", transform)
        for source in (dataset, DataLoader(dataset, 4), DataLoader(dataset, 4, collate_fn=collate_reversed)):
            with pytest.raises(SetupError, match=message):
                detector.scan(source)


def collate_reversed(samples):
    return default_collate(samples[::-1])


@pytest.mark.parametrize("name", EQUIVALENT_TRANSFORMS)
def test_equivalent_transform_passes(detectors, image_root, name):
    for detector in detectors:
        scan = detector.scan(image_root / "new", EQUIVALENT_TRANSFORMS[name])
        assert_scan_matches(detector, scan, read_new_inputs(image_root), tolerance=0.01)


@pytest.mark.parametrize(
    ("fitted", "scanned"),
    [
        (CENTER_CROP, RANDOM_CROP),
        (RANDOM_CROP, CENTER_CROP),
        (RANDOM_CROP, RANDOM_CROP),
        (PLAIN_RESIZE, compose(v1.Resize(SIZE, v1.InterpolationMode.BICUBIC), v1.RandomVerticalFlip())),
        (compose(v1.RandomResizedCrop(SIZE)),) * 2,
        (compose(v1.Resize(SIZE), v1.RandomCrop(SIZE, 2)), PLAIN_RESIZE),
        (PLAIN_RESIZE, compose(v1.Resize(SIZE), v1.RandomCrop(SIZE, 2))),
    ],
)
def test_random_crop_and_flip_pass(image_root, fitted, scanned):
    rows = reload_detector(fit_on_images(image_root, fitted)).scan(image_root / "new", scanned).rows
    assert [row["error"] for row in rows] == [None] * 6


def collate_with_processor(samples, **options):
    images, labels = zip(*samples, strict=True)
    return PROCESSOR(list(images), return_tensors="pt", **options)["pixel_values"], torch.tensor(labels)


def test_collate_with_image_processor(image_root):
    detector = fit_on_images(image_root, None, collate_fn=collate_with_processor)
    loaded = reload_detector(detector)
    loader = DataLoader(ImageFolder(image_root / "new"), 4, collate_fn=collate_with_processor)
    inputs = torch.cat([batch[0] for batch in loader])
    for scan in (
        detector.scan(image_root / "new"),
        loaded.scan(image_root / "new", PROCESSOR),
        loaded.scan(loader),
    ):
        assert_scan_matches(detector, scan, inputs)
    with pytest.raises(SetupError, match="black"):
        loaded.scan(image_root / "new", CHANGED_TRANSFORMS["no normalization"][0])
    unnormalized_loader = DataLoader(
        loader.dataset, 4, collate_fn=partial(collate_with_processor, do_normalize=False)
    )
    with pytest.raises(SetupError, match="black"):
        loaded.scan(unnormalized_loader)


def collate_normalized(samples, mean=3):
    inputs, labels = default_collate(samples)
    return (inputs - mean) / 4, labels


def test_missing_or_changed_collate_raises():
    loader = build_loader(40, collate_fn=collate_normalized)
    detector = UnusualInputDetector.fit(ClassifierModule().eval(), loader)
    loaded = reload_detector(detector)
    inputs, _ = make_blobs(10, 7)
    for scan in (detector.scan(inputs), loaded.scan(build_loader(10, 7, collate_fn=collate_normalized))):
        assert_scan_matches(detector, scan, (inputs - 3) / 4)
    for source in (
        inputs,
        build_loader(10, 7),
        build_loader(10, 7, collate_fn=partial(collate_normalized, mean=0)),
    ):
        with pytest.raises(SetupError, match=r"The batching .* the mean of the input"):
            loaded.scan(source)


def test_collate_of_source_is_checked_after_image_transform(image_root):
    detector = fit_on_images(image_root, PLAIN_RESIZE, collate_fn=collate_normalized)
    loaded = reload_detector(detector)
    loader = DataLoader(ImageFolder(image_root / "new", PLAIN_RESIZE), 4, collate_fn=collate_normalized)
    for scan in (detector.scan(image_root / "new"), loaded.scan(loader)):
        assert_scan_matches(detector, scan, (read_new_inputs(image_root) - 3) / 4)
    with pytest.raises(SetupError, match="collate_fn"):
        loaded.scan(image_root / "new", PLAIN_RESIZE)


class NormalizingHook:
    """Normalizes uint8 dict batches, and adds noise wherever it observes training mode."""

    mean = 0.5

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images = (batch["image"] / 255 - self.mean) / 0.25
        if self.trainer.training or getattr(self, "training", False):
            images = images + torch.randn_like(images)
        return {**batch, "image": images.to(self.trainer.lightning_module.dtype)}


class DictModule(ClassifierModule):
    def __init__(self):
        super().__init__(build_small_cnn)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch["image"]), batch["label"])


class HookModule(NormalizingHook, DictModule):
    pass


class PixelDataModule(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(
            [{"image": image, "label": index % 3} for index, image in enumerate(make_pixels(24, 0))], 12
        )

    val_dataloader = train_dataloader


class HookDataModule(NormalizingHook, PixelDataModule):
    pass


def make_pixels(count, seed):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, (count, *IMAGE_SHAPE), np.uint8))


def assert_hook_is_applied(detector):
    pixels = make_pixels(6, 1)
    for source in (pixels, [{"image": image} for image in pixels]):
        assert_scan_matches(detector, detector.scan(source), (pixels / 255 - 0.5) / 0.25)


def test_module_hook_is_applied_and_checked():
    module = HookModule()
    monitor = run_monitor(module, datamodule=PixelDataModule(), enable_checkpointing=True)
    loaded = UnusualInputDetector.from_run(Path(monitor.detector_path).parent, HookModule())
    fitted = UnusualInputDetector.fit(HookModule(), PixelDataModule().val_dataloader())
    for detector in (
        monitor.detector,
        loaded,
        fitted,
        copy.deepcopy(fitted),
        pickle.loads(pickle.dumps(loaded)),
    ):
        assert_hook_is_applied(detector)
    changed_module = HookModule()
    changed_module.mean = 0.4
    for other_module in (changed_module, DictModule()):
        with pytest.raises(SetupError, match=r"The transfer hooks .* the mean of the input was"):
            reload_detector(fitted, other_module).scan(make_pixels(6, 1))


def test_datamodule_hook_is_applied_and_checked():
    datamodule = HookDataModule()
    detector = run_monitor(DictModule(), datamodule=datamodule).detector
    fitted = UnusualInputDetector.fit(DictModule(), datamodule.val_dataloader(), datamodule=datamodule)
    loaded = reload_detector(detector, datamodule=HookDataModule())
    for each in (detector, fitted, loaded, copy.deepcopy(detector), pickle.loads(pickle.dumps(detector))):
        assert_hook_is_applied(each)
    with pytest.raises(SetupError, match="`datamodule=`"):
        reload_detector(detector).scan(make_pixels(6, 1))
    datamodule.mean = 0.4
    with pytest.raises(SetupError, match="The transfer hooks"):
        reload_detector(detector, datamodule=datamodule).scan(make_pixels(6, 1))


class DataModuleReader(DictModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "image": (batch["image"] / 255 - self.trainer.datamodule.mean) / 0.25}


def test_module_hook_reads_datamodule_and_detector_pickles_without_trainer():
    datamodule = PixelDataModule()
    datamodule.mean = 0.5
    detector = run_monitor(DataModuleReader(), datamodule=datamodule).detector
    datamodule.trainer.unpicklable_attribute = lambda: None
    assert_hook_is_applied(pickle.loads(pickle.dumps(detector)))
    with pytest.raises(SetupError, match="`datamodule=`"):
        reload_detector(detector).scan(make_pixels(6, 1))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_half_precision_run_passes(image_root, precision):
    module = ClassifierModule(build_small_cnn)
    loader = DataLoader(ImageFolder(image_root / "val", PLAIN_RESIZE), 12)
    monitor = run_monitor(module, loader, loader, precision=precision, enable_checkpointing=True)
    loaded = UnusualInputDetector.from_run(
        Path(monitor.detector_path).parent, ClassifierModule(build_small_cnn)
    )
    for detector in (monitor.detector, loaded):
        rows = detector.scan(image_root / "new", PLAIN_RESIZE).rows
        assert [row["unusualness"] for row in rows] == detector(read_new_inputs(image_root)).tolist()


class ScaledModule(ClassifierModule):
    def __init__(self, input_scale):
        super().__init__()
        self.input_scale = input_scale

    def forward(self, x):
        return self.net(self.input_scale * x)


def test_changed_model_attribute_is_named():
    detector = UnusualInputDetector.fit(ScaledModule(2.0), build_loader(40))
    reload_detector(detector, ScaledModule(2.0))
    with pytest.raises(SetupError, match=r"`input_scale` was 2\.0, and is now 1\.0"):
        reload_detector(detector, ScaledModule(1.0))


def test_saved_file_holds_no_user_data():
    samples = [
        {"image": image, "label": 0, "name": "private name", "patient_id": 987654321 + index}
        for index, image in enumerate(make_pixels(24, 0))
    ]
    for collate in (default_collate, collate_reversed):
        detector = UnusualInputDetector.fit(HookModule(), DataLoader(samples, 12, collate_fn=collate))
        detector.save("detector.pt")
        state = torch.load("detector.pt")["_extra_state"]
        assert "private name" not in repr(state)
        assert "9876543" not in repr(state)


def test_export_describes_the_image_format_and_the_normalization():
    write_random_images("photos/a", 30, 0)
    detector = UnusualInputDetector.fit(build_small_cnn(), DataLoader(ImageDirectoryDataset("photos"), 15))
    image = json.loads(json.dumps(detector.fitted.stored_preprocessing.describe_for_export()))["image"]
    assert (image["mode"], image["size"]) == ("RGB", [8, 8])
    for name in ("black", "white"):
        expected = normalize_image(Image.new("RGB", (8, 8), name))[:, 0, 0]
        assert image[name] == pytest.approx(expected.tolist())
