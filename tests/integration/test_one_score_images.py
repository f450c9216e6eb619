"""An image has one model input and one score, however it reaches the detector."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_noisegrad import NoiseGradMonitor, UnusualInputDetector
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.training import build_trainer

TRANSFORM = transforms.Compose([transforms.Resize(10), transforms.CenterCrop(8), transforms.ToTensor()])
FILE_FORMATS = [("jpg", "RGB"), ("jpg", "L"), ("jpg", "CMYK"), ("png", "RGBA"), ("png", "P"), ("png", "RGB")]
IMAGE_SPECS = st.tuples(
    st.integers(100, 2**16),  # the seed, above those of the reference images
    st.tuples(st.integers(6, 40), st.integers(6, 40)),
    st.sampled_from(FILE_FORMATS),
    st.integers(1, 8),  # the EXIF orientation
)
RECORDED_INPUTS = []  # global, since the detector runs copies of the module


class RecordingModule(ClassifierModule):
    def __init__(self):
        super().__init__(build_small_cnn)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [(batch[0] - 0.5) / 0.25, batch[1]]

    def forward(self, x):
        if not torch.compiler.is_compiling():
            RECORDED_INPUTS.extend(x.detach().clone())
        return super().forward(x)


def write_image(directory, seed, size, file_format, orientation):
    extension, mode = file_format
    generator = np.random.default_rng(seed)
    pixels = generator.integers(0, generator.integers(128, 256), (*size, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = Path(directory, f"{seed}.{extension}")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path, exif=exif)
    return path


def call_and_assert_input(expected_input, function, *args):
    """Return `function(*args)`, which must pass `expected_input` to the model."""
    RECORDED_INPUTS.clear()
    result = function(*args)
    assert any(torch.equal(expected_input, recorded) for recorded in RECORDED_INPUTS)
    return result


def test_image_has_same_model_input_and_score_on_every_path():
    for seed in range(30):
        write_image(f"val/{seed % 3}", seed, (12, 16), FILE_FORMATS[0], 1 + seed % 8)
    loader = DataLoader(ImageFolder("val", TRANSFORM), 15)
    module = RecordingModule()
    monitor = NoiseGradMonitor()
    build_trainer(monitor, max_epochs=1).fit(module, loader, loader)
    detector = monitor.detector
    loaded = UnusualInputDetector.load(monitor.detector_path, module)
    served = detector.for_serving()
    served.to_onnx("detector.onnx", torch.zeros(2, 3, 8, 8))
    session = onnxruntime.InferenceSession("detector.onnx")
    validator = build_trainer()

    @settings(max_examples=6, derandomize=True, deadline=None, database=None)
    @given(IMAGE_SPECS)
    def check_image(spec):
        directory = mkdtemp(dir=".")
        path = write_image(Path(directory, "0"), *spec)
        expected_input = (TRANSFORM(Image.open(path).convert("RGB")) - 0.5) / 0.25
        image_loader = DataLoader(ImageFolder(directory, TRANSFORM))
        call_and_assert_input(expected_input, validator.validate, module, image_loader, None, False)
        call_and_assert_input(expected_input, UnusualInputDetector.fit, module, loader, directory)
        scans = [
            call_and_assert_input(expected_input, detector.scan, directory),
            call_and_assert_input(expected_input, loaded.scan, directory, TRANSFORM),
            call_and_assert_input(expected_input, loaded.scan, image_loader),
        ]

        batch = expected_input[None]
        expected = (detector(batch).item(), detector.flag(batch).item())
        for scan in scans:
            assert [(row["unusualness"], row["is_flagged"]) for row in scan.rows] == [expected]
        (exported_score,) = session.run(["unusualness"], {session.get_inputs()[0].name: batch.numpy()})
        assert [served(batch)[1].item(), exported_score.item()] == pytest.approx([expected[0]] * 2, abs=1e-6)

    check_image()
