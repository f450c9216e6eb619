"""Extracting the logits from a model's return value, by the conventions of PyTorch and Hugging Face."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.errors import SetupError, require
from lightning_noisegrad.model.function_modes import InterceptMode
from lightning_noisegrad.torch_internals import disable_function_modes

# Activations by name. The empty name is the identity.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda outputs: outputs,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "relu": torch.relu,
    "softplus": F.softplus,
}
INVERSE_ACTIVATIONS = {"": ACTIVATIONS[""], "softmax": torch.log, "sigmoid": torch.logit}

# The values of `LogitExtractor.output_kind`, which detector files store.
_LOGITS = "logits"
_FINAL_ACTIVATION = "squash"
_PROBABILITIES = "probabilities"

_FINAL_ACTIVATION_OPS = {
    *(F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax),
    *(F.log_softmax, torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax),
    *(F.logsigmoid, torch.sigmoid, Tensor.sigmoid, torch.sigmoid_, Tensor.sigmoid_, torch.special.expit),
}
_MAX_RECORDED_ACTIVATIONS = 4
_PROBABILITY_SUM_TOLERANCE = 2e-6


def find_output_tensor(output: Any) -> Tensor | None:
    """Return the prediction tensor in a model's return value, or None if it is absent or ambiguous."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        only_value = next(iter(output.values())) if len(output) == 1 else None
        return find_output_tensor(output.get("logits", output.get("out", only_value)))
    if hasattr(output, "logits"):
        return find_output_tensor(output.logits)
    if isinstance(output, tuple | list):
        tensors = [item for item in output if isinstance(item, Tensor) and item.ndim]
        matrices = [tensor for tensor in tensors if tensor.ndim < 3]
        if matrices:
            # `(logits, features)` and `(features, logits)` are both common, so two matrices are ambiguous.
            return matrices[0] if len(matrices) == 1 else None
        # Deep supervision returns one map at several resolutions.
        has_same_channels = len({(tensor.ndim, tensor.shape[1]) for tensor in tensors}) == 1
        return max(tensors, key=Tensor.numel) if has_same_channels else None
    return None


def ensure_batch_dim(outputs: Tensor, batch_size: int) -> Tensor:
    """Return `outputs` with a leading dimension of `batch_size`, restoring one that `squeeze()` removed.

    Raises:
        SetupError: If `outputs` does not have one row per input.
    """
    if outputs.ndim and outputs.shape[0] == batch_size:
        return outputs
    if batch_size == 1 and outputs.ndim != 2:
        return outputs[None]
    raise SetupError(
        f"The model returned shape {tuple(outputs.shape)} for {batch_size} inputs. If time comes first, pass "
        f"a `forward=` that swaps it with the batch. If it has several rows of logits for each input, as an "
        f"ensemble does whose members are stacked along the batch, pass a `forward=` that averages them, as "
        f"in `lambda module, x: module(x).unflatten(0, (-1, len(x))).mean(0)`."
    )


class _ActivationCall(NamedTuple):
    input: Tensor
    output: Tensor


class LogitExtractor:
    """Runs a model and returns its logits, taken from before any final softmax or sigmoid.

    Inverting the activation would lose information: in float32, `sigmoid(17)` is exactly 1.

    Attributes:
        output_kind: "logits", "squash" if the model ends in a softmax or sigmoid, or "probabilities" if it
            normalizes its output in another way. If None, the first call infers it. Later calls trace the
            model's operations only for "squash".
    """

    def __init__(self, output_kind: str | None = None) -> None:
        self.output_kind = output_kind

    def __call__(self, run_model: Callable[[], Any]) -> Tensor:
        """Call `run_model`, and return the logits of its result."""
        calls: list[_ActivationCall] = []
        needs_tracing = self.output_kind in (None, _FINAL_ACTIVATION)
        with InterceptMode(partial(_call_and_record_activation, calls)) if needs_tracing else nullcontext():
            outputs = find_output_tensor(run_model())
        require(
            outputs is not None and outputs.is_floating_point(),
            "Found no logits in the model's output. Return a tensor or something with `logits`, "
            "or pass `forward=`, which maps `(module, inputs)` to logits.",
        )
        assert outputs is not None
        last_call = next((call for call in reversed(calls) if call.output.numel() == outputs.numel()), None)
        if self.output_kind is None:
            with disable_function_modes():  # an enclosing mode must see only the model's operations
                self.output_kind = _infer_output_kind(outputs.detach(), last_call)
        if self.output_kind == _FINAL_ACTIVATION and last_call is not None:
            return last_call.input.reshape(outputs.shape)
        if self.output_kind == _PROBABILITIES:
            return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        return outputs


def _infer_output_kind(outputs: Tensor, last_call: _ActivationCall | None) -> str:
    if last_call is not None:
        activated = last_call.output.detach().reshape(outputs.shape).to(outputs.dtype)
        candidates = (activated, activated.exp(), activated.log())
        if any(torch.equal(outputs, candidate) for candidate in candidates):
            return _FINAL_ACTIVATION
    outputs = torch.atleast_2d(outputs)
    if outputs.min() >= 0 and any(_is_normalized(outputs, dim) for dim in (1, -1)):
        return _PROBABILITIES
    return _LOGITS


def _is_normalized(outputs: Tensor, dim: int) -> bool:
    """Return whether `outputs` has several entries along `dim` and they sum to 1."""
    return outputs.shape[dim] > 1 and bool((outputs.sum(dim) - 1).abs().max() < _PROBABILITY_SUM_TOLERANCE)


def _call_and_record_activation(calls: list[_ActivationCall], func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `func`. If it is a softmax or sigmoid, append it to `calls`, which keeps only the latest few."""
    if func not in _FINAL_ACTIVATION_OPS or not args:
        return func(*args, **kwargs)
    is_in_place = func.__name__.endswith("_")
    activation_input = args[0].clone() if is_in_place else args[0]
    activation_output = func(*args, **kwargs)
    calls.append(_ActivationCall(activation_input, activation_output))
    del calls[:-_MAX_RECORDED_ACTIVATIONS]
    return activation_output
