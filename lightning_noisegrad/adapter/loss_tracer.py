"""Tracing of a model output through tensor operations into a loss.

The loss's target gives the labels as the model is trained on them: after any shift, scaling or lookup.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_noisegrad.data.tensor_ops import clone_as_base_tensor
from lightning_noisegrad.model.function_modes import REARRANGING_OPS, collect_tensors
from lightning_noisegrad.model.logit_extraction import ACTIVATIONS

LossFamily = Literal["softmax", "sigmoid", "regression"]
Transform = Callable[[Tensor], Tensor]

CAST_OPERATIONS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda"),
    *("clone", "contiguous", "detach", "as_tensor"),
}
_LOSS_FAMILIES: dict[str, LossFamily] = {
    "cross_entropy": "softmax",
    "nll_loss": "softmax",
    "binary_cross_entropy": "sigmoid",
    "binary_cross_entropy_with_logits": "sigmoid",
    "multilabel_soft_margin_loss": "sigmoid",
    "mse_loss": "regression",
    "l1_loss": "regression",
    "smooth_l1_loss": "regression",
    "huber_loss": "regression",
}
# The activations that may lie between the model output and a loss of each family.
_ALLOWED_ACTIVATIONS = {"softmax": ("", "softmax"), "sigmoid": ("", "sigmoid"), "regression": ACTIVATIONS}
_AFFINE_OPERATIONS = {"mul": operator.mul, "div": operator.truediv, "add": operator.add, "sub": operator.sub}
_MAGNITUDE_OPERATIONS = {"abs", "square", "pow", "norm", "linalg_vector_norm"}  # map a residual to a loss
# Transforms are replayed on expanded index tensors, which `view` may reject.
_VIEW_REPLACEMENTS = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}


@dataclass(frozen=True)
class TensorProvenance:
    """How a tensor derives from a module output: by an activation, rearrangements and affine maps."""

    call_index: int  # in `StepTracer.calls`
    output_key: str
    output_shape: torch.Size
    activation: str = ""
    transforms: tuple[Transform, ...] = ()  # the rearrangements and affine maps, in order
    rearrangements: tuple[Transform, ...] = ()  # the transforms that only reorder or select elements
    is_cropped: bool = False  # whether a constant index or slice has dropped elements
    subtracted_target: Tensor | None = None  # if set, the tensor is a residual: prediction minus this

    @property
    def is_rescaled(self) -> bool:
        """Whether `transforms` includes an affine map."""
        return len(self.transforms) > len(self.rearrangements)

    def apply_operation(
        self, operation: str, func: Any, args: tuple, kwargs: dict, result: Tensor
    ) -> Self | None:
        """Return the provenance of `result = func(*args, **kwargs)`, where `args[0]` has this provenance.

        `operation` is the name of `func`. Return None if `result` is neither a prediction nor a residual.
        """
        if operation in CAST_OPERATIONS:
            return self
        if operation == "log" and self.activation in ("", "softmax"):  # the argument holds probabilities
            return replace(self, activation="softmax")
        if self.subtracted_target is not None:
            return None
        if operation in REARRANGING_OPS:
            return self._apply_rearrangement(_VIEW_REPLACEMENTS.get(operation, func), args, kwargs, result)
        if operation in (*ACTIVATIONS, "softmax", "log_softmax") and not self.activation:
            if self.is_rescaled and "softmax" not in operation:  # only a softmax may have a temperature
                return None
            return replace(self, activation=operation.removeprefix("log_"))
        if operation in _AFFINE_OPERATIONS and result.shape == args[0].shape and not kwargs:
            return self._apply_arithmetic(operation, args[1] if len(args) > 1 else None, result)
        return None

    def _apply_rearrangement(self, func: Any, args: tuple, kwargs: dict, result: Tensor) -> Self:
        transform = partial(_call_with_tensor, func, args[1:], kwargs)
        # A tensor index, such as a mask of known labels, selects samples and does not count as a crop.
        is_crop = result.numel() < args[0].numel() and not collect_tensors(*args[1:])
        return replace(
            self,
            transforms=(*self.transforms, transform),
            rearrangements=(*self.rearrangements, transform),
            is_cropped=self.is_cropped or is_crop,
        )

    def _apply_arithmetic(self, operation: str, operand: Any, result: Tensor) -> Self | None:
        is_broadcast_over_batch = (
            not isinstance(operand, Tensor) or operand.ndim < result.ndim or len(operand) < len(result)
        )
        if is_broadcast_over_batch:
            transform = partial(_call_with_tensor, _AFFINE_OPERATIONS[operation], (operand,), {})
            return replace(self, transforms=(*self.transforms, transform))
        if operation == "sub" and operand.shape == result.shape:
            return replace(self, subtracted_target=clone_as_base_tensor(operand))
        return None


@dataclass(frozen=True)
class TracedLoss:
    """One loss that a step computed. The methods require a `provenance`."""

    family: LossFamily
    prediction_shape: torch.Size
    target: Tensor
    provenance: TensorProvenance | None  # of the prediction; None if that is not a traced module output
    ignore_index: int | None = None
    activation: str = ""  # applied to the module output, by the step or inside the loss function

    def find_class_dim(self) -> int | None:
        """Return the dimension of the module output that holds the classes, or 1 for an elementwise loss.

        Return None if the loss receives only a part of the prediction.
        """
        assert self.provenance
        if self.family != "softmax":
            return None if self.provenance.is_cropped else 1
        for dim, size in enumerate(self.provenance.output_shape):
            if dim == 0 or size != self.prediction_shape[1]:
                continue
            # Along the loss's class dimension, all elements must come from the same position of the output.
            position_indices = self._compute_output_indices(dim)
            if torch.equal(position_indices[:, 0], position_indices[:, -1]):
                return dim
        return None

    def recover_labels(self, class_dim: int) -> Tensor:
        """Return the target in the layout and the scale of the module output.

        Positions that the loss omits get -1 for a softmax loss, and NaN otherwise.
        """
        if self.family == "softmax":
            return self._recover_class_indices(class_dim)
        return self._recover_elementwise_labels()

    def _recover_class_indices(self, class_dim: int) -> Tensor:
        assert self.provenance
        is_soft_target = self.target.shape == self.prediction_shape
        target = self.target.argmax(1) if is_soft_target else self.target.long()
        if not self.provenance.rearrangements:
            return target
        label_shape = [size for dim, size in enumerate(self.provenance.output_shape) if dim != class_dim]
        indices = self._compute_output_indices(class_dim)[:, 0]
        return target.new_full(label_shape, -1).flatten().index_put((indices,), target).view(label_shape)

    def _recover_elementwise_labels(self) -> Tensor:
        assert self.provenance
        shape = self.provenance.output_shape
        target = self.target if self.target.dtype == torch.float64 else self.target.float()
        if self.family == "regression" and self.provenance.is_rescaled:
            offset = _apply_transforms(self.provenance.transforms, target.new_full(shape, 0))
            scale = _apply_transforms(self.provenance.transforms, target.new_full(shape, 1)) - offset
            target = (target - offset) / scale
        if not self.provenance.rearrangements:
            return target
        indices = self._compute_output_indices(None)
        return target.new_full(shape, torch.nan).flatten().index_put((indices,), target).view(shape)

    def _compute_output_indices(self, class_dim: int | None) -> Tensor:
        """Return each prediction element's flat index in the module output, not counting `class_dim`."""
        assert self.provenance
        output_shape = self.provenance.output_shape
        index_shape = torch.Size(1 if dim == class_dim else size for dim, size in enumerate(output_shape))
        indices = torch.arange(index_shape.numel(), device=self.target.device).view(index_shape)
        return _apply_transforms(self.provenance.rearrangements, indices.expand(output_shape))


def trace_operation(
    provenances: WeakIdKeyDictionary, func: Any, args: tuple, kwargs: dict, result: Any
) -> TracedLoss | None:
    """Trace `result = func(*args, **kwargs)`. Return the loss that it computes, if any.

    A loss is a known loss function, or the magnitude of a residual as in `(output - y).square()`. For another
    operation, update `provenances`, which maps tensors to their `TensorProvenance`.
    """
    operation = func.__name__ if func.__name__ in REARRANGING_OPS else func.__name__.strip("_")
    family = _LOSS_FAMILIES.get(operation)
    provenance = _get_provenance(provenances, args, 0)
    operand_provenance = _get_provenance(provenances, args, 1)
    if operand_provenance and not provenance and _can_swap_operands(operation, args):
        args = (args[1], args[0], *args[2:])
        provenance = operand_provenance
        operand_provenance = None
    if family and len(args) > 1:
        # If the target is a module output too, the loss does not compare a prediction with labels.
        return _build_function_loss(operation, args, kwargs, None if operand_provenance else provenance)
    if not provenance:
        return None
    is_magnitude = operation in _MAGNITUDE_OPERATIONS or (operation == "mul" and _is_self_product(args))
    if provenance.subtracted_target is not None and is_magnitude:
        return TracedLoss(
            "regression",
            prediction_shape=args[0].shape,
            target=provenance.subtracted_target,
            provenance=provenance if provenance.activation in ACTIVATIONS else None,
            activation=provenance.activation,
        )
    if isinstance(result, Tensor):
        if operand_provenance:
            provenances[result] = None
        else:
            provenances[result] = provenance.apply_operation(operation, func, args, kwargs, result)
    return None


def _get_provenance(provenances: WeakIdKeyDictionary, args: tuple, index: int) -> TensorProvenance | None:
    if index < len(args) and isinstance(args[index], Tensor):
        return provenances.get(args[index])
    return None


def _can_swap_operands(operation: str, args: tuple) -> bool:
    """Return whether swapping the first two `args` leaves the loss unchanged."""
    if operation == "sub":  # only the magnitude of a residual matters
        return np.shape(args[0]) == args[1].shape
    return operation in ("add", "mul") or _LOSS_FAMILIES.get(operation) == "regression"


def _is_self_product(args: tuple) -> bool:
    return len(args) > 1 and args[0] is args[1]


def _build_function_loss(
    function_name: str, args: tuple, kwargs: dict, provenance: TensorProvenance | None
) -> TracedLoss:
    """Describe a call of a function in `_LOSS_FAMILIES`. `provenance` is that of its first argument."""
    family = _LOSS_FAMILIES[function_name]
    prediction, target = args[:2]
    has_valid_shape = prediction.ndim > 1 if family == "softmax" else prediction.shape == target.shape
    is_module_output = (
        provenance is not None
        and provenance.subtracted_target is None
        and provenance.activation in _ALLOWED_ACTIVATIONS[family]
    )
    if not (has_valid_shape and is_module_output):
        provenance = None
    activation = provenance.activation if provenance else ""
    if family == "sigmoid" and function_name != "binary_cross_entropy":  # the others take logits
        activation = "sigmoid"
    return TracedLoss(
        family,
        prediction_shape=prediction.shape,
        target=clone_as_base_tensor(target),
        provenance=provenance,
        ignore_index=kwargs.get("ignore_index"),
        activation=activation,
    )


def _call_with_tensor(func: Any, args: tuple, kwargs: dict, tensor: Tensor) -> Tensor:
    return func(tensor, *args, **kwargs)


def _apply_transforms(transforms: Sequence[Transform], tensor: Tensor) -> Tensor:
    for transform in transforms:
        tensor = transform(tensor)
    return tensor
