"""The four callbacks as one."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from pytorch_lightning import Trainer

from lightning_noisegrad.callbacks.auc_early_stopping import AUCEarlyStopping
from lightning_noisegrad.callbacks.base import BaseCallback
from lightning_noisegrad.callbacks.component import Component
from lightning_noisegrad.callbacks.fisher_auc_monitor import FisherAUCMonitor
from lightning_noisegrad.callbacks.noisegrad_heatmaps import NoiseGradHeatmaps
from lightning_noisegrad.callbacks.sigma_calibrator import SigmaCalibrator
from lightning_noisegrad.callbacks.validation_collector import find_ood_dataloader_hook
from lightning_noisegrad.data.ood_loading import OODSources
from lightning_noisegrad.engine.results import Report
from lightning_noisegrad.errors import require
from lightning_noisegrad.serving.detector import UnusualInputDetector

_COMPONENT_CLASSES = {
    "early_stopping": AUCEarlyStopping,
    "calibration": SigmaCalibrator,
    "heatmaps": NoiseGradHeatmaps,
}


class NoiseGradMonitor(BaseCallback):
    """Monitors detection, stops on its decline, calibrates sigma and draws heatmaps.

    Args:
        unusual: As in `FisherAUCMonitor`.
        early_stopping: True, False, or an `AUCEarlyStopping` with your settings. By default it is on
            where you chose the unusual data, here or in an `unusual_dataloader()`.
        calibration: True, False, or a `SigmaCalibrator` with your settings.
        heatmaps: True, False, or a `NoiseGradHeatmaps` with your settings.
        class_names: For captions, the page and scans.
        options: Any other option of `FisherAUCMonitor`, such as `scores`, `forward` or `prefix`.
    """

    def __init__(
        self,
        unusual: OODSources | None = None,
        *,
        early_stopping: bool | AUCEarlyStopping | None = None,
        calibration: bool | SigmaCalibrator = True,
        heatmaps: bool | NoiseGradHeatmaps = True,
        class_names: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        _check_options_belong_to_monitor(options)
        self.monitor = FisherAUCMonitor(unusual=unusual, **options)
        self.monitor.shared_options["class_names"] = class_names
        self.stopper = _resolve_component(
            "early_stopping", AUCEarlyStopping, True if early_stopping is None else early_stopping
        )
        self.calibrator = _resolve_component("calibration", SigmaCalibrator, calibration)
        self.heatmaps = _resolve_component("heatmaps", NoiseGradHeatmaps, heatmaps)
        if self.stopper and early_stopping is True:  # which is not the default, so the user has asked for it
            self.stopper.is_optional = False
        self._stopper_needs_ood_hook = early_stopping is None and unusual is None
        self.prefix = self.monitor.prefix
        for component in self._components:
            component.prefix = self.prefix

    @property
    def best_model_path(self) -> str:
        """The best validation's checkpoint, or "" where there is none."""
        return self.report.best_model_path or (self.stopper.best_model_path if self.stopper else "")

    @property
    def detector(self) -> UnusualInputDetector:
        """After `fit`: the detector that the verdict names, on its own copy of those weights."""
        return self.monitor.detector

    @property
    def report(self) -> Report:
        """The run so far. It has a verdict once `fit` has ended."""
        return self.monitor.report

    @property
    def detector_path(self) -> str:
        """The saved `UnusualInputDetector` for the weights that `fit` ended with."""
        return self.monitor.detector_path

    @property
    def best_detector_path(self) -> str:
        """The saved `UnusualInputDetector` for `best_model_path`."""
        return self.monitor.best_detector_path

    def list_components(self, trainer: Trainer) -> list[Component]:
        """Return the components. By default the stopper is one only where the user chose the OOD data."""
        has_stopper = not self._stopper_needs_ood_hook or find_ood_dataloader_hook(trainer) is not None
        return [component for component in self._components if has_stopper or component is not self.stopper]

    def state_dict(self) -> dict[str, Any]:
        """Return each component's state dict, by its name."""
        return {component.name: component.state_dict() for component in self._components}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of each component that `state_dict` has."""
        for component in self._components:
            if component.name in state_dict:
                component.load_state_dict(state_dict[component.name])

    @property
    def _components(self) -> list[Component]:
        return [each for each in (self.monitor, self.stopper, self.calibrator, self.heatmaps) if each]


def _check_options_belong_to_monitor(options: Mapping[str, Any]) -> None:
    unknown_names = options.keys() - signature(FisherAUCMonitor).parameters.keys()
    for keyword, component_class in _COMPONENT_CLASSES.items():
        misplaced_names = sorted(unknown_names & signature(component_class).parameters.keys())
        require(
            not misplaced_names,
            f"Give {misplaced_names} to the part that takes it: `{keyword}={component_class.__name__}(...)`.",
        )


def _resolve_component[C: Component](
    parameter_name: str, component_class: type[C], choice: bool | C
) -> C | None:
    """Return an optional component with default settings for True, None for False, and else `choice`."""
    if isinstance(choice, component_class):
        return choice
    require(
        isinstance(choice, bool),
        f"`{parameter_name}` must be a bool or an instance of {component_class.__name__}, not {choice!r}.",
    )
    if not choice:
        return None
    component = component_class()  # type: ignore[call-arg]
    component.is_optional = True
    return component
