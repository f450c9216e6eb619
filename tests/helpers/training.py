"""Run a Trainer without console output, and read what it logged."""

import pytorch_lightning as pl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_noisegrad import detection_auc, log_fisher_form
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs

_TRAINER_DEFAULTS = {
    "max_epochs": 2,
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class MetricsRecorder(pl.Callback):
    """Records `trainer.callback_metrics` after each validation, except for the sanity check."""

    def __init__(self):
        self.recorded_metrics = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.recorded_metrics.append(
                {key: float(value) for key, value in trainer.callback_metrics.items()}
            )


def build_trainer(*callbacks, namespace=pl, **options):
    """Return a `namespace.Trainer` for two epochs on the CPU. `options` override the defaults."""
    return namespace.Trainer(callbacks=list(callbacks), **(_TRAINER_DEFAULTS | options))


def run_fit(*callbacks, module=None, train=None, val=None, ckpt_path=None, **options):
    """Fit `module` on the loaders `train` and `val`, and return the Trainer.

    The defaults are a `ClassifierModule` and `make_blobs` data. `options` go to `build_trainer`.
    """
    trainer = build_trainer(*callbacks, **options)
    if train is None:
        train = build_loader(192, seed=2, shuffle=True)
    if module is None:
        module = ClassifierModule()
    if val is None:
        val = build_loader()
    trainer.fit(module, train, val, ckpt_path=ckpt_path)
    return trainer


def train_small_mlp(**options):
    """Return the network of a `ClassifierModule` after `run_fit(**options)`."""
    module = ClassifierModule()
    run_fit(module=module, **options)
    return module.net


def load_tensorboard_events(logger):
    """Return an `EventAccumulator` with all images and histograms that `logger` has written."""
    return EventAccumulator(logger.log_dir, size_guidance={"images": 0, "histograms": 0}).Reload()


def get_logged_metric(trainer, key="fisher/auc"):
    """Return the latest value of `key` in `trainer.callback_metrics`."""
    return float(trainer.callback_metrics[key])


def compute_expected_auc(model, in_dist_inputs=None, ood_inputs=None, **options):
    """Return the Fisher form's AUC, computed without the callbacks. `options` go to `log_fisher_form`.

    The default inputs are those of `build_loader()` and `make_ood_inputs()`.
    """
    if in_dist_inputs is None:
        in_dist_inputs = make_blobs(120, 1)[0]
    if ood_inputs is None:
        ood_inputs = make_ood_inputs()
    in_dist_scores = log_fisher_form(model, in_dist_inputs, **options)
    ood_scores = log_fisher_form(model, ood_inputs, **options)
    return detection_auc(in_dist_scores, ood_scores)
