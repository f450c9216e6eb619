"""The model's logits for synthetic inputs, which show at load whether it still computes the same function."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.data.synthetic_values import build_value, describe_value
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.detection.scores import subsample_logits
from lightning_noisegrad.errors import SetupError, log_fallback
from lightning_noisegrad.model.compiled_names import strip_compile_wrappers
from lightning_noisegrad.tasks.task_runner import TaskRunner

_PROBE_ROW_COUNT = 2
_DESCRIBED_ROW_COUNT = 16
_FULL_PRECISION_TOLERANCE = 0.01  # relative to the largest logit; covers other kernels and other hardware
_HALF_PRECISION_TOLERANCE = 0.1
_MAX_LISTED_ATTRIBUTES = 5
_IGNORED_ATTRIBUTES = (
    "training",
    "prepare_data_per_node",
    "allow_zero_length_dataloader_with_multiple_devices",
)


def record_model_answer(runner: TaskRunner, sample: Sample) -> dict[str, Any] | None:
    """Return the plain values that `check_model_answer` takes, or None if synthetic inputs do not suit."""
    example = sample.first_group[:_DESCRIBED_ROW_COUNT]
    if example.is_packed:
        return None
    answer = {"inputs": describe_value(example.tensor_tree)}
    try:
        logits = _compute_logits(runner, build_probe_inputs(answer))
    except (RuntimeError, IndexError, ValueError, AssertionError, TypeError, AttributeError) as error:
        log_fallback("The detector stores no known answer for the model", error)
        return None
    attributes = _collect_attributes(runner.source_model)
    return {**answer, "logits": logits, "tolerance": _select_tolerance(runner), "attributes": attributes}


def build_probe_inputs(answer: Mapping[str, Any]) -> Inputs:
    """Return the synthetic inputs of `answer`."""
    return Inputs.from_value(build_value(answer["inputs"]))[:_PROBE_ROW_COUNT]


def check_model_answer(runner: TaskRunner, answer: Mapping[str, Any]) -> None:
    """Raise a `SetupError` that lists changed attributes, unless the logits are those of `answer`."""
    logits = _compute_logits(runner, build_probe_inputs(answer))
    if is_close(logits, answer["logits"], max(answer["tolerance"], _select_tolerance(runner))):
        return
    attributes = _collect_attributes(runner.source_model)
    changes = [
        _describe_change(name, answer["attributes"].get(name), attributes.get(name))
        for name in {**answer["attributes"], **attributes}
        if answer["attributes"].get(name) != attributes.get(name)
    ]
    cause = "; ".join(changes[:_MAX_LISTED_ATTRIBUTES]) or "its code or an attribute has changed"
    difference = float((logits - answer["logits"].cpu()).abs().max())
    raise SetupError(
        "This model has the detector's weights, but its logits for a synthetic input differ from those of "
        f"the training run by up to {difference:.3g}: {cause}. Give the module the values that it had then, "
        "or keep them in buffers, which checkpoints store."
    )


def _compute_logits(runner: TaskRunner, inputs: Inputs) -> Tensor:
    with runner.disable_tf32():
        return subsample_logits(runner.compute_logits(inputs)).cpu().float()


def _select_tolerance(runner: TaskRunner) -> float:
    """A model that casts to half precision itself is upcast, so only autocast rounds coarsely."""
    is_half = runner.precision.is_mixed or torch.finfo(runner.dtype).bits < 32
    return _HALF_PRECISION_TOLERANCE if is_half else _FULL_PRECISION_TOLERANCE


def _collect_attributes(model: nn.Module) -> dict[str, Any]:
    """Return the public scalar attributes of all modules. A text, which may be secret, becomes its hash."""
    attributes: dict[str, Any] = {}
    for module_name, module in model.named_modules():
        for name, value in vars(module).items():
            if name.startswith("_") or name in _IGNORED_ATTRIBUTES:
                continue
            key = strip_compile_wrappers(f"{module_name}.{name}").lstrip(".")
            if isinstance(value, str):
                attributes[key] = f"{zlib.crc32(value.encode(errors='replace')):x}"
            elif isinstance(value, int | float) and value == value:  # NaN would always count as changed
                attributes[key] = value if type(value) in (bool, int) else float(value)
    return attributes


def _describe_change(name: str, recorded: Any, current: Any) -> str:
    if isinstance(recorded, str) or isinstance(current, str):
        return f"`{name}` was another text"
    recorded_text, current_text = ("not set on the instance" if x is None else x for x in (recorded, current))
    return f"`{name}` was {recorded_text}, and is now {current_text}"
