"""Tracking of how a step uses its module outputs: in which `argmax` and losses, and with what weight."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_noisegrad.adapter.loss_tracer import TracedLoss
from lightning_noisegrad.model.function_modes import collect_tensors

Origin = tuple[str, str]  # a module output, as (module name, output key)
Origins = frozenset[Origin]  # the module outputs that a tensor depends on

_SCALING_OPERATIONS = ("mul", "rmul", "div", "truediv")
_MIN_DIVISOR = 1e-12  # prevents division by zero


class OutputUsageTracker:
    """Propagates output origins and loss coefficients through the operations outside module calls."""

    def __init__(self) -> None:
        self.loss_origins: list[Origins] = []  # of each loss's prediction
        self.argmax_origins: list[Origins] = []  # of each tensor from which the step selects a class
        self._origins_by_tensor = WeakIdKeyDictionary()
        self._loss_terms_by_tensor = WeakIdKeyDictionary()  # for a sum of losses: {id(loss): coefficient}
        self._loss_coefficients: dict[int, float] = {}  # by id(loss)

    def register_output(self, output: Tensor, origin: Origin) -> None:
        """Start tracking `output`, which an outermost module call has returned."""
        self._origins_by_tensor[output] = frozenset([origin])

    def record_operation(
        self, func: Any, args: tuple, kwargs: dict, result: Any, loss: TracedLoss | None
    ) -> None:
        """Record `result = func(*args, **kwargs)`. `loss` is the loss that it computes, if any."""
        operation = func.__name__.strip("_")
        self._propagate_origins(operation, collect_tensors(*args, *kwargs.values()), result, loss)
        self._propagate_loss_terms(operation, args, result, loss)

    def get_loss_coefficient(self, loss: TracedLoss) -> float:
        """Return the absolute factor by which the step multiplied `loss`."""
        return self._loss_coefficients.get(id(loss), 1.0)

    def _propagate_origins(
        self, operation: str, operands: list[Tensor], result: Any, loss: TracedLoss | None
    ) -> None:
        operand_origins = [self._origins_by_tensor.get(operand, frozenset()) for operand in operands]
        if not any(operand_origins):
            return
        is_argmax = operation == "argmax" or (operation in ("max", "topk") and isinstance(result, tuple))
        if is_argmax:
            self.argmax_origins.append(operand_origins[0])
        if loss:
            self.loss_origins.append(operand_origins[0])
            # An `argmax` that supplies the targets, as a teacher's does, is not a prediction.
            target_origins = operand_origins[1:2]
            self.argmax_origins = [
                origins for origins in self.argmax_origins if origins not in target_origins
            ]
            return
        for tensor in collect_tensors(result):
            self._origins_by_tensor[tensor] = frozenset().union(*operand_origins)

    def _propagate_loss_terms(
        self, operation: str, args: tuple, result: Any, loss: TracedLoss | None
    ) -> None:
        if loss:
            self._loss_terms_by_tensor[result] = {id(loss): 1.0}
            return
        operands = [operand for operand in collect_tensors(*args) if operand in self._loss_terms_by_tensor]
        if not operands or not isinstance(result, Tensor):
            return
        terms: dict[int, float] = {}
        for operand in operands:
            terms |= self._loss_terms_by_tensor[operand]
        constants = [arg for arg in args if _is_scalar(arg) and all(arg is not term for term in operands)]
        if constants and operation in _SCALING_OPERATIONS:
            constant = abs(float(constants[0]))
            factor = constant if "mul" in operation else 1 / max(constant, _MIN_DIVISOR)
            terms = {loss_id: factor * coefficient for loss_id, coefficient in terms.items()}
            self._loss_coefficients |= terms
        self._loss_terms_by_tensor[result] = terms


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
