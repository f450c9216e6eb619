"""Pins the logged rows, verdicts and stored files of a dozen small runs, through the public API alone.

Run it with `record` before a refactoring, and with `compare` after it on the same machine. That prints each
value that differs, and exits with 1 if any does.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import math
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import AUCEarlyStopping, NoiseGradMonitor, audit

RELATIVE_TOLERANCE = 1e-6


class Model(LightningModule):
    def __init__(self, build_network, compute_loss=F.cross_entropy):
        super().__init__()
        torch.manual_seed(0)
        self.network = build_network()
        self.compute_loss = compute_loss

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_index):
        return self.compute_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.compute_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def build_mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


def build_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 3))


def build_segmenter():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))


def build_text_classifier():
    return nn.Sequential(nn.Embedding(30, 8), nn.Flatten(), nn.Linear(48, 3))


def draw_inputs(count, seed, shape=(6,)):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))


def compute_classes(inputs):
    return inputs.flatten(1)[:, :3].argmax(1) if inputs.ndim == 2 else inputs.mean((2, 3)).argmax(1)


def build_loaders(shape=(6,), compute_labels=compute_classes, encode=torch.clone):
    splits = draw_inputs(256, 0, shape), draw_inputs(160, 1, shape)
    return [DataLoader(TensorDataset(encode(inputs), compute_labels(inputs)), 32) for inputs in splits]


def run_fit(monitor, model=None, loaders=None, callbacks=(), checkpoint_path=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {"max_epochs": 3, "logger": CSVLogger("logs"), **quiet, **options}
    trainer = Trainer(callbacks=[monitor, *callbacks], **options)
    trainer.fit(model or Model(build_mlp), *(loaders or build_loaders()), ckpt_path=checkpoint_path)
    return monitor.report


def run_resumed():
    run_fit(NoiseGradMonitor(OOD_ROWS), callbacks=[ModelCheckpoint("saved", save_last=True)], logger=False)
    return run_fit(NoiseGradMonitor(OOD_ROWS), checkpoint_path="saved/last.ckpt", max_epochs=5)


def run_audit():
    checkpoint = ModelCheckpoint("saved", save_top_k=-1)
    run_fit(NoiseGradMonitor(OOD_ROWS, heatmaps=False), callbacks=[checkpoint], logger=False)
    paths = sorted(Path("saved").glob("epoch=*"))
    return audit(Model(build_mlp), build_loaders()[1], OOD_ROWS, checkpoints=paths, log_dir="audit")


IMAGE_SHAPE = (3, 8, 8)
OOD_ROWS = 3 * draw_inputs(80, 2)
OOD_IMAGES = 2 * draw_inputs(40, 2, IMAGE_SHAPE)
RUNS = {
    "table": lambda: run_fit(NoiseGradMonitor({"wide": OOD_ROWS, "offset": OOD_ROWS / 3 + 2})),
    "corruptions": lambda: run_fit(NoiseGradMonitor()),
    "images": lambda: run_fit(NoiseGradMonitor(OOD_IMAGES), Model(build_cnn), build_loaders(IMAGE_SHAPE)),
    "early stop": lambda: run_fit(
        NoiseGradMonitor(OOD_ROWS, early_stopping=AUCEarlyStopping(accuracy_weight=0, patience=2)),
        max_epochs=20,
    ),
    "unvalidated end": lambda: run_fit(NoiseGradMonitor(OOD_ROWS), check_val_every_n_epoch=2),
    "weight averaging": lambda: run_fit(
        NoiseGradMonitor(OOD_ROWS), callbacks=[EMAWeightAveraging(decay=0.8)]
    ),
    "resumed": run_resumed,
    "regression": lambda: run_fit(
        NoiseGradMonitor(OOD_ROWS),
        Model(build_mlp, F.mse_loss),
        build_loaders(compute_labels=lambda x: x[:, :3]),
    ),
    "multilabel": lambda: run_fit(
        NoiseGradMonitor(OOD_ROWS),
        Model(build_mlp, F.binary_cross_entropy_with_logits),
        build_loaders(compute_labels=lambda x: (x[:, :3] > 0).float()),
    ),
    "segmentation": lambda: run_fit(
        NoiseGradMonitor(OOD_IMAGES),
        Model(build_segmenter),
        build_loaders(IMAGE_SHAPE, lambda x: x.argmax(1)),
    ),
    "token ids": lambda: run_fit(
        NoiseGradMonitor(),
        Model(build_text_classifier),
        build_loaders(encode=lambda x: (3 * x + 15).long() % 30),
    ),
    "audit": run_audit,
}


def normalize_text(text):
    """Remove the temporary directory and the random part of file names."""
    return re.sub(r"-[0-9a-f]{8}\b", "", text.replace(str(Path.cwd()), "."))


def flatten_values(value, path=""):
    """Yield `(path, number or string)` for each leaf. A tensor gives its sum and its absolute sum."""
    if isinstance(value, torch.Tensor):
        finite = value.double().nan_to_num(0, 0, 0)
        value = [float(finite.sum()), float(finite.abs().sum())]
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(key).startswith("seconds/"):
                yield from flatten_values(item, f"{path}/{key}")
    else:
        yield path, value if isinstance(value, int | float | None) else normalize_text(str(value))


def read_stored_file(path):
    match path.suffix:
        case ".json":
            return json.loads(path.read_text())
        case ".pt":
            return torch.load(path)
        case ".ckpt":
            return torch.load(path)["state_dict"]
        case ".png":
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return path.read_text() if path.name == "inputs.csv" else "present"


def record_outputs():
    outputs = {}
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            with contextlib.redirect_stdout(None):
                report = run()
            paths = [path for path in Path().rglob("*") if path.is_file() and "tfevents" not in path.name]
            files = {normalize_text(str(path)): read_stored_file(path) for path in sorted(paths)}
            outputs |= flatten_values({"rows": report.rows, "verdict": report.verdict, "files": files}, name)
    return outputs


def are_equal(expected, actual):
    if isinstance(expected, float) and isinstance(actual, float):
        return math.isclose(expected, actual, rel_tol=RELATIVE_TOLERANCE) or repr(expected) == repr(actual)
    return expected == actual


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("path", type=Path, help="the JSON file with the pinned outputs")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)
    actual = record_outputs()
    if options.command == "record":
        options.path.write_text(json.dumps(actual, indent=0))
        return
    expected = json.loads(options.path.read_text())
    pairs = {key: (expected.get(key, "absent"), actual.get(key, "absent")) for key in expected | actual}
    differences = {key: pair for key, pair in pairs.items() if not are_equal(*pair)}
    for key, (before, after) in differences.items():
        print(f"{key}: {before!r:.300} -> {after!r:.300}")
    print(f"{len(differences)} of {len(pairs)} values differ.")
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
