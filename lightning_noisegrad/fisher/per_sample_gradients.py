"""Per-sample weight gradients, and the tangents that they cause at each recorded layer's output."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd import grad

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.fisher.recorder import LayerRecord
from lightning_noisegrad.fisher.weight_terms import LookupTerm, WeightTerm, compute_squared_norms


class PerSampleGradients:
    """Each sample's weight gradient Jᵀĝ, materialized only for the weights that require it.

    A weight that is used once needs only `WeightTerm.compute_gradient_jvp`. A weight that is tied, reused,
    transformed or used without a rule has cross terms between its uses, so its gradient is summed
    explicitly, shaped (batch, *weight.shape).

    Args:
        weights: The selected weights by name.
        records: The layers that the backward pass reached.
        unrecorded_gradients: Autograd's gradients from uses without a rule, by name; only for one sample.
        memory_budget_bytes: The limit for the materialized gradients of a batch of several samples.

    Raises:
        MemoryError: If that limit is exceeded, so that the caller retries with a smaller chunk.
    """

    def __init__(
        self,
        weights: Table,
        records: Sequence[LayerRecord],
        unrecorded_gradients: Table,
        memory_budget_bytes: int,
    ) -> None:
        # All dictionaries are keyed by `id(weight)`.
        self._names = {id(weight): name for name, weight in weights.items()}
        terms_by_weight: dict[int, list[WeightTerm]] = defaultdict(list)
        for record in records:
            for term in record.terms:
                terms_by_weight[id(term.weight)].append(term)

        derived = [terms[0].weight for key, terms in terms_by_weight.items() if key not in self._names]
        jacobian = _DerivedWeightJacobian(derived, list(weights.values())) if derived else None
        sources = jacobian.sources if jacobian else []
        unrecorded = [weights[name] for name in unrecorded_gradients]
        full_shape_ids = {id(weight) for weight in (*derived, *sources, *unrecorded)}

        gradient_bytes = _plan_materialized_gradients(terms_by_weight, full_shape_ids)
        gradient_bytes |= {id(source): source.nbytes for source in sources}
        batch_size = len(records[0].grad_output) if records else 1
        required_bytes = batch_size * sum(gradient_bytes.values())
        if batch_size > 1 and required_bytes > memory_budget_bytes:
            raise MemoryError(
                f"The per-sample gradients of {batch_size} inputs need {required_bytes} bytes, which exceeds "
                f"memory_budget_bytes={memory_budget_bytes}."
            )

        self._gradients = {
            id(weights[name]): gradient.detach()[None] for name, gradient in unrecorded_gradients.items()
        }
        for record in records:
            for term in record.terms:
                if id(term.weight) in gradient_bytes:
                    self._add_gradient(
                        term.weight, term.compute_gradient(record.grad_output).to(term.weight.dtype)
                    )
        if jacobian:
            self._propagate_derived_gradients(jacobian)
        self._squared_norms = {
            key: compute_squared_norms(gradient)
            for key, gradient in self._gradients.items()
            if key in self._names
        }

    def get_gradient(self, weight: Tensor) -> Tensor:
        """Return the materialized gradient of `weight`, shaped (batch, *weight.shape)."""
        return self._gradients[id(weight)]

    def get_squared_norms(self) -> dict[str, Tensor]:
        """Return each weight's squared gradient norms, (batch,), by name. Call it after the tangent pass."""
        return {
            name: self._squared_norms[key] for key, name in self._names.items() if key in self._squared_norms
        }

    def compute_layer_jvp(self, terms: list[WeightTerm], grad_output: Tensor) -> Tensor:
        """Return a layer's output tangent along its weights' gradients: a new tensor like `grad_output`."""
        if not terms:
            return torch.zeros_like(grad_output)
        total = self._compute_term_jvp(terms[0], grad_output).to(grad_output.dtype)
        if total.shape != grad_output.shape or not terms[0].returns_new_tensors:
            total = total.expand_as(grad_output).clone()
        for term in terms[1:]:
            total += self._compute_term_jvp(term, grad_output)
        return total

    def _compute_term_jvp(self, term: WeightTerm, grad_output: Tensor) -> Tensor:
        if id(term.weight) in self._gradients:
            return term.compute_jvp(self.get_gradient(term.weight).to(grad_output.dtype), grad_output)
        tangent, squared_norms = term.compute_gradient_jvp(grad_output)
        self._squared_norms[id(term.weight)] = squared_norms
        return tangent

    def _add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        if id(weight) in self._gradients:
            gradient = self.get_gradient(weight) + gradient
        self._gradients[id(weight)] = gradient

    def _propagate_derived_gradients(self, jacobian: _DerivedWeightJacobian) -> None:
        """Add the derived weights' gradients to their sources', then replace them by their tangents."""
        source_gradients = jacobian.compute_vjp([self.get_gradient(weight) for weight in jacobian.derived])
        for source, gradient in zip(jacobian.sources, source_gradients, strict=True):
            self._add_gradient(source, gradient)
        del source_gradients  # frees the summands before the JVP allocates
        tangents = jacobian.compute_jvp([self.get_gradient(source) for source in jacobian.sources])
        self._gradients.update(zip(map(id, jacobian.derived), tangents, strict=True))


def _plan_materialized_gradients(
    terms_by_weight: dict[int, list[WeightTerm]], full_shape_ids: set[int]
) -> dict[int, int]:
    """Return the bytes per sample of each gradient that must be materialized, by `id(weight)`.

    The terms of embedding tables are compacted in place, except for the weights in `full_shape_ids`.
    """
    gradient_bytes = {}
    for key, terms in terms_by_weight.items():
        if key not in full_shape_ids and all(isinstance(term, LookupTerm) for term in terms):
            LookupTerm.compact_ids(cast(list[LookupTerm], terms))
        if len(terms) > 1 or key in full_shape_ids:
            gradient_bytes[key] = terms[0].gradient_bytes
    return gradient_bytes


class _DerivedWeightJacobian:
    """The Jacobian of the `derived` weights with respect to `sources`, the parameters that they depend on.

    Both products take and return one (batch, *weight.shape) tensor per weight.
    """

    def __init__(self, derived: list[Tensor], parameters: list[Tensor]) -> None:
        self.derived = derived
        # A VJP is linear in its cotangents, so differentiating it with respect to them gives the JVP.
        self._cotangents = [torch.zeros_like(weight, requires_grad=True) for weight in derived]
        with torch.enable_grad():
            vjps = grad(derived, parameters, self._cotangents, create_graph=True, allow_unused=True)
        self.sources = [parameter for parameter, vjp in zip(parameters, vjps, strict=True) if vjp is not None]
        self._vjps = [vjp for vjp in vjps if vjp is not None]

    def compute_vjp(self, derived_gradients: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradients of `sources`."""
        return grad(self.derived, self.sources, derived_gradients, retain_graph=True, is_grads_batched=True)

    def compute_jvp(self, source_tangents: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the tangents of `derived`."""
        return grad(self._vjps, self._cotangents, source_tangents, is_grads_batched=True)
