"""The detector reports inputs that differ in form or preprocessing from those that it was fitted on."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_noisegrad import NoiseGradWarning, SetupError, UnusualInputDetector
from tests.helpers.detectors import compute_flag_rate
from tests.helpers.image_files import ImageDirectoryDataset, normalize_image, write_random_images
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs


def test_wrong_shape_path_and_inner_network_are_reported():
    module = ClassifierModule(build_small_cnn)
    detector = UnusualInputDetector.fit(module, build_loader(shape=IMAGE_SHAPE))
    with pytest.warns(NoiseGradWarning, match=r"\[3, 8, 8\], and these have \[3, 12, 12\]"):
        detector.flag(torch.rand(2, 3, 12, 12))
    with pytest.raises(SetupError, match="call `scan`"):
        detector.flag(".")
    detector.save("detector.pt")
    with pytest.raises(SetupError, match="network inside it"):
        UnusualInputDetector.load("detector.pt", module.net)


def test_format_4_warns_about_inputs_that_skip_transfer_hooks():
    class PreprocessingModule(ClassifierModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [(batch[0] - 3) / 4, batch[1]]

    module = PreprocessingModule()
    raw_inputs = make_blobs(900, 8)[0]
    preprocessed_inputs = (raw_inputs - 3) / 4
    detector = UnusualInputDetector.fit(module, build_loader())
    with warnings.catch_warnings(action="error", category=NoiseGradWarning):
        assert np.isclose(compute_flag_rate(detector, preprocessed_inputs), 0.05, atol=0.04)
        detector.for_serving()

    raw_statistics, statistics = (
        list(map(float, torch.std_mean(x))) for x in (raw_inputs, preprocessed_inputs)
    )
    save_as_format_4(detector, raw=raw_statistics, level=statistics)
    stored_detector = UnusualInputDetector.load("detector.pt", module)
    with warnings.catch_warnings(action="error", category=NoiseGradWarning):
        rows = stored_detector.scan(preprocessed_inputs).rows
    assert [row["unusualness"] for row in rows] == detector(preprocessed_inputs).tolist()
    for call in (lambda: stored_detector(raw_inputs), stored_detector.for_serving):
        with pytest.warns(NoiseGradWarning, match="transfer hooks"):
            call()


def test_format_4_warns_about_image_normalization_and_size():
    write_random_images("photos/a", 20, 5)
    detector = UnusualInputDetector.fit(build_small_cnn(), DataLoader(ImageDirectoryDataset("photos"), 20))
    save_as_format_4(detector, raw=None)
    stored_detector = UnusualInputDetector.load("detector.pt", detector.model)
    assert stored_detector.scan("photos", normalize_image).rows == detector.scan("photos").rows
    with pytest.warns(NoiseGradWarning, match="Normalize as in training"):
        stored_detector.scan("photos", lambda image: (normalize_image(image) + 1) / 4)
    with pytest.warns(NoiseGradWarning, match=r"these have \[3, 12, 12\]"):
        stored_detector.scan("photos", lambda image: normalize_image(image.resize((12, 12))))


def save_as_format_4(detector, **input_statistics):
    """Write "detector.pt" with the `input_statistics` of format 4, and without known answers."""
    state_dict = detector.state_dict()
    state = state_dict["_extra_state"]
    del state["pipeline"], state["model_answer"]
    state.update(format=4, inputs={**state["inputs"], **input_statistics})
    torch.save(state_dict, "detector.pt")
