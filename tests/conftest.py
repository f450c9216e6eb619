"""The `--simulate` option and the fixtures that all tests share."""

import atexit
import gc
from contextlib import nullcontext
from typing import NamedTuple

import google_crc32c
import pytest
import torch
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel processes
# TensorBoard computes the same checksum in Python, which takes a quarter of a tiny run that logs images.
pywrap_tensorflow.crc32c = google_crc32c.value

SIMULATED_DEVICE_NAMES = ["simulated_cuda", "simulated_mps"]


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="run the device tests on a simulated device")


def pytest_configure(config):
    if config.getoption("simulate"):
        # The device must be registered before the first backward pass.
        import tests.helpers.simulated_device  # noqa: F401


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning the imported libraries, whose objects are never freed."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or else extension modules report leaks at exit


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_simulated.py" and not config.getoption("simulate"):
        return True
    return None  # False would override the other plugins


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    if metafunc.config.getoption("simulate"):
        device_names = SIMULATED_DEVICE_NAMES
    else:
        device_names = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]
    metafunc.parametrize("device", device_names, indirect=True)


@pytest.fixture
def device(request):
    """Yield each available accelerator, or the simulated device with CUDA's and then MPS's restrictions."""
    if request.param not in SIMULATED_DEVICE_NAMES:
        yield torch.device(request.param, 0)
        return
    from tests.helpers import simulated_device

    with simulated_device.simulate_mps() if request.param == "simulated_mps" else nullcontext():
        yield simulated_device.DEVICE


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Run each test in its own empty directory."""
    monkeypatch.chdir(tmp_path)


class GridSection(NamedTuple):
    """One titled part of a heatmap grid."""

    heading: str
    entries: list


class Grid(NamedTuple):
    """The arguments of one call of `render_heatmap_grid`."""

    title: str
    sections: list[GridSection]


@pytest.fixture
def rendered_grids(monkeypatch):
    """Return a list that receives a `Grid` for each heatmap grid that is rendered."""
    from lightning_noisegrad.reporting import heatmap_images

    grids = []
    render_grid = heatmap_images.render_heatmap_grid

    def record_and_render(title, sections):
        grids.append(Grid(title, [GridSection(*section) for section in sections]))
        return render_grid(title, sections)

    monkeypatch.setattr(heatmap_images, "render_heatmap_grid", record_and_render)
    return grids
