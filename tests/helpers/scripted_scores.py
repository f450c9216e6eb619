"""An OOD score whose AUC follows a predefined curve, for tests of early stopping."""

from functools import cache
from tempfile import TemporaryDirectory

import torch

from lightning_noisegrad import AUCEarlyStopping, NoiseGradMonitor
from tests.helpers.synthetic_data import make_ood_inputs
from tests.helpers.training import run_fit

DEGRADING_AUCS = [0.7, 0.9, 0.95, 0.9, 0.8, 0.6, 0.5] + [0.4] * 30
# Far from every cluster, so that `ScriptedScore` matches no in-distribution input with them.
FAR_OOD_INPUTS = make_ood_inputs(100).sign() * 6


class ScriptedScore:
    """Scores in-distribution inputs 0, a fraction `aucs[epoch]` of the OOD inputs 1, and the others -1."""

    def __init__(self, aucs=DEGRADING_AUCS):
        self.aucs = aucs

    def __call__(self, module, x):
        ood_inputs = torch.cat([FAR_OOD_INPUTS, make_ood_inputs()])
        is_ood = torch.cdist(x, ood_inputs).min(1).values < 0.01
        uniform_hash = (x * torch.arange(1, 7).sqrt()).sum(1).remainder(0.01) * 100
        ood_scores = torch.where(uniform_hash < self.aucs[module.current_epoch], 1, -1)
        return torch.where(is_ood, ood_scores, 0)


def build_scripted_monitor(aucs=DEGRADING_AUCS, stopping_options=None, calibration=False, **monitor_options):
    """Return a monitor whose early stopping watches a `ScriptedScore`, logged as `scripted/auc`."""
    return NoiseGradMonitor(
        FAR_OOD_INPUTS,
        scores={"scripted": ScriptedScore(aucs)},
        early_stopping=AUCEarlyStopping(score="scripted", **(stopping_options or {})),
        calibration=calibration,
        heatmaps=False,
        max_samples=200,
        **monitor_options,
    )


@cache
def get_scripted_stop_epoch():
    """Return the number of epochs after which `build_scripted_monitor()` stops the default run."""
    with TemporaryDirectory() as output_directory:
        trainer = run_fit(build_scripted_monitor(), max_epochs=30, default_root_dir=output_directory)
    return trainer.current_epoch
