"""The checkpoint reader runs no code from a file, and `from_run` takes any untrained module of the class."""

import enum
import os
from argparse import Namespace
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from pytorch_lightning.utilities import AttributeDict
from torch import nn

from lightning_noisegrad import NoiseGradMonitor, NoiseGradWarning, SetupError, UnusualInputDetector
from lightning_noisegrad.model.checkpoint_io import (
    list_checkpoints_by_step,
    load_checkpoint_into_model,
    read_checkpoint,
)
from tests.helpers.synthetic_data import build_loader, make_blobs
from tests.helpers.training import build_trainer

IMAGE_SHAPE = (2, 5, 5)
Point = namedtuple("Point", "x y")


@dataclass(slots=True)
class Statistics:
    mean: float

    class Mode(enum.Enum):
        RUNNING = 1


class LayerList(list):
    pass


class CallOnLoad:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class HookedLinear(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def on_load_checkpoint(self, checkpoint):
        self.extra = checkpoint.get("extra")


def save_and_load(**entries):
    saved, loaded = HookedLinear(), HookedLinear()
    torch.save({"state_dict": saved.state_dict(), "global_step": 1, **entries}, "model.ckpt")
    load_checkpoint_into_model(loaded, "model.ckpt")
    assert torch.equal(loaded.weight, saved.weight)
    return loaded


@pytest.mark.parametrize(
    "value",
    [
        Statistics(0.5),
        {Statistics.Mode.RUNNING: Point(1, 2)},
        partial(torch.optim.Adam, lr=0.1),
        nn.Sequential(nn.Linear(2, 2), nn.GELU()),
        nn.functional.relu,
        defaultdict(list, a=[1]),
        deque([1, 2]),
        [AttributeDict(a=1, b=2), LayerList([1, 2]), LayerList([3])],
        OmegaConf.create({"layers": [1, 2], "optimizer": {"rate": 0.1}}),
        np.random.default_rng(0),
        np.ma.masked_invalid([1.0, np.nan]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_objects_among_hyperparameters_neither_prevent_loading_nor_warn(value, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    allowlist = set(torch.serialization.get_safe_globals())
    assert save_and_load(hyper_parameters={"value": value}, extra=3).extra == 3
    assert set(torch.serialization.get_safe_globals()) == allowlist


def test_no_code_from_the_file_runs():
    save_and_load(hyper_parameters=CallOnLoad(Path.touch, Path("marker")))
    assert save_and_load(hyper_parameters=CallOnLoad(os.mkdir, "marker"), extra=3).extra == 3
    assert not Path("marker").exists()


def test_defaultdict_loads_where_a_library_has_allowed_its_class():
    with torch.serialization.safe_globals([defaultdict, list]):
        assert save_and_load(hyper_parameters=defaultdict(list, a=[1]), extra=3).extra == 3
        assert defaultdict in torch.serialization.get_safe_globals()


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.array(["cat", "dog"]),
        np.array(["cat", None], dtype=object),
        np.empty(0, dtype=bool),
        np.float32(0.5),
        Path("data"),
        PureWindowsPath("C:/data"),
        Namespace(rate=0.1),
    ],
    ids=repr,
)
def test_load_hook_gets_numpy_values_and_paths(value):
    assert repr(save_and_load(extra=value, hyper_parameters=Statistics(0.5)).extra) == repr(value)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (Statistics(0.5), "Statistics"),
        (Statistics, "Statistics"),
        ({"a": [Namespace(b=Statistics(0.5))]}, "Statistics"),
        (AttributeDict(a=1), "AttributeDict"),
    ],
)
def test_load_hook_that_reads_a_placeholder_warns(value, name):
    with pytest.warns(NoiseGradWarning, match=f"'extra' of model.ckpt has placeholders for .*{name}"):
        save_and_load(extra=value)


def test_class_that_the_user_allows_is_restored():
    with torch.serialization.safe_globals([Statistics]):
        assert save_and_load(extra=Statistics(0.5)).extra == Statistics(0.5)


def test_sparse_tensors_are_read():
    state = {"coo": torch.eye(3).to_sparse(), "csr": torch.eye(3).to_sparse_csr()}
    torch.save(state, "step-2.pt")
    torch.save(state, "step-10.pt")
    assert list_checkpoints_by_step(".") == [("step-2.pt", 2, 2), ("step-10.pt", 10, 10)]
    torch.testing.assert_close(read_checkpoint("step-2.pt")["state_dict"], state)


def build_network():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.5)
    return nn.Sequential(*layers, nn.Linear(36, 3))


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = build_network()

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


class Compiled(Plain):
    def __init__(self):
        super().__init__()
        self.network = torch.compile(self.network, backend="eager")


class CompiledLayer(Plain):
    def __init__(self):
        super().__init__()
        self.network[0] = torch.compile(self.network[0], backend="eager")


class CompiledInSetup(Plain):
    def setup(self, stage):
        self.network = torch.compile(self.network, backend="eager")


class BuiltInHook(Plain):
    def __init__(self):
        pl.LightningModule.__init__(self)

    def configure_model(self):
        self.network = build_network()


class ShardedInHook(Plain):
    def configure_model(self):
        raise RuntimeError("There is no process group.")


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.network[0] = nn.LazyConv2d(4, 3)
        self.network[1] = nn.LazyBatchNorm2d()
        self.network[5] = nn.LazyLinear(3)


@pytest.fixture(scope="module", params=[Plain, CompiledInSetup])
def finished_run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    monitor = NoiseGradMonitor(heatmaps=False, calibration=False)
    trainer = build_trainer(monitor, logger=True, enable_checkpointing=True, default_root_dir=root)
    loader = build_loader(96, 1, IMAGE_SHAPE)
    trainer.fit(request.param(), loader, loader)
    return trainer.log_dir, monitor.detector


@pytest.mark.parametrize(
    "module_class", [Plain, Compiled, CompiledLayer, CompiledInSetup, BuiltInHook, ShardedInHook, Lazy]
)
def test_from_run_gives_the_same_scores_for_any_untrained_module(module_class, finished_run):
    directory, expected_detector = finished_run
    inputs = make_blobs(20, 5, IMAGE_SHAPE)[0]
    detector = UnusualInputDetector.from_run(directory, module_class())
    for _ in range(2):  # A lazy layer's hook would fail at the second call.
        torch.testing.assert_close(detector.raw_scores(inputs), expected_detector.raw_scores(inputs))
    torch.testing.assert_close(detector.for_serving()(inputs), expected_detector.for_serving()(inputs))
    assert not any(module.training for module in detector.model.modules())


def test_from_run_leaves_a_lazy_module_lazy(finished_run):
    module = Lazy()
    detector = UnusualInputDetector.from_run(finished_run[0], module)
    assert repr(detector.model.network) == repr(build_network())
    assert module.network[0].has_uninitialized_params()
    assert module(torch.zeros(2, *IMAGE_SHAPE)).shape == (2, 3)


def test_from_run_rejects_another_architecture(finished_run):
    module = Plain()
    module.network[5] = nn.Linear(36, 4)
    with pytest.raises(SetupError, match="not one of this model"):
        UnusualInputDetector.from_run(finished_run[0], module)
