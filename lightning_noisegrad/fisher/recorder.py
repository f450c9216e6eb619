"""Recording the operations of a forward pass that combine weights with data, as custom autograd nodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.fisher.folding import FoldableConvolution
from lightning_noisegrad.fisher.jacobians import Jacobian
from lightning_noisegrad.fisher.weight_terms import WeightTerm
from lightning_noisegrad.model.function_modes import collect_tensors
from lightning_noisegrad.torch_internals import get_tensor_version


@dataclass(frozen=True)
class BatchLayout:
    """The inferred position of the batch in a tensor: along `dim`, possibly flattened with another axis.

    Attributes:
        is_interleaved: Whether the sample index varies faster than that other axis.
    """

    batch_size: int
    dim: int
    is_interleaved: bool = False

    def split_batch(self, tensor: Tensor) -> Tensor:
        """Return a view of `tensor` with the batch as a new leading dimension."""
        sizes = (-1, self.batch_size) if self.is_interleaved else (self.batch_size, -1)
        tensor = torch.unflatten(tensor, self.dim, sizes)
        batch_dim = self._unflattened_batch_dim
        return tensor.movedim(batch_dim, 0) if batch_dim else tensor

    def merge_batch(self, tensor: Tensor) -> Tensor:
        """Invert `split_batch`."""
        batch_dim = self._unflattened_batch_dim
        if batch_dim:
            tensor = tensor.movedim(0, batch_dim)
        return tensor.flatten(self.dim, self.dim + 1)

    @property
    def _unflattened_batch_dim(self) -> int:
        return self.dim + 1 if self.is_interleaved else self.dim


@dataclass
class LayerRecord:
    """The state of one recorded operation, shared by the forward, backward and tangent passes.

    A record holds no reference to the autograd graph, so the graph is freed without the cycle collector.

    Attributes:
        terms: How the output depends on each of the operation's weights.
        layer_input: The batch-first input for the layer profile, or None if the operation is not profiled.
        spatial_ndim: The number of dimensions after that input's channels. With 0, its features come last.
        anchor: An empty leaf tensor. Requesting its gradient makes the backward pass visit this operation,
            and differentiating that gradient, which is also empty, makes the tangent pass visit it.
        grad_output: The batch-first gradient of the output, set by the backward pass.
        compute_weight_jvp: Maps `(terms, grad_output)` to the output's tangent along the per-sample weight
            gradients. The caller must set it before the tangent pass.
    """

    jacobian: Jacobian
    layout: BatchLayout
    terms: list[WeightTerm]
    layer_input: Tensor | None
    spatial_ndim: int
    anchor: Tensor = field(init=False)
    grad_output: Tensor = field(init=False)
    compute_weight_jvp: Callable[[list[WeightTerm], Tensor], Tensor] = field(init=False)

    def attach_output(self, x: Tensor | None, output: Tensor) -> Tensor:
        """Return `output`, which was computed outside the autograd graph, as a function of `x`."""
        self.anchor = torch.empty(0, device=output.device, requires_grad=True)
        return _RecordedLayer.apply(x, self.anchor, output, self)


class _RecordedLayer(torch.autograd.Function):
    """Returns the precomputed output. Its backward pass stores `grad_output` in the record."""

    @staticmethod
    def forward(ctx: Any, x: Tensor | None, anchor: Tensor, output: Tensor, record: LayerRecord) -> Tensor:
        ctx.record = record
        return output.detach()  # autograd forbids in-place changes to an argument that is returned as is

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        record = ctx.record
        record.grad_output = record.layout.split_batch(grad_output.detach())
        grad_input, grad_anchor = _RecordedLayerVjp.apply(grad_output, record, ctx.needs_input_grad[0])
        return grad_input, grad_anchor, None, None


class _RecordedLayerVjp(torch.autograd.Function):
    """Computes the layer's VJP. Its backward pass is the layer's step of the tangent pass."""

    @staticmethod
    def forward(
        ctx: Any, grad_output: Tensor, record: LayerRecord, needs_input_grad: bool
    ) -> tuple[Tensor | None, Tensor]:
        ctx.record = record
        ctx.set_materialize_grads(False)
        grad_input = record.jacobian.vjp(grad_output).detach() if needs_input_grad else None
        return grad_input, record.anchor.detach()

    @staticmethod
    def backward(ctx: Any, input_tangent: Tensor | None, _: Tensor) -> tuple[Tensor, None, None]:
        record = ctx.record
        tangent = record.layout.merge_batch(record.compute_weight_jvp(record.terms, record.grad_output))
        if input_tangent is not None:
            tangent = record.jacobian.add_jvp(input_tangent, tangent)
        return tangent, None, None


class UnsupportedStrategyError(RuntimeError):
    """The current strategy would give a wrong result for this model."""


class Recorder(TorchFunctionMode):
    """Dispatches each operation to its rule, which computes it with detached weights and records it.

    If no rule applies, the weight stays in the autograd graph and gets an ordinary gradient. A tensor derived
    only from weights and constants, such as a position table or a parametrization, counts as a weight.

    Attributes:
        is_packed: Whether the samples are concatenated along one dimension. See `Inputs.is_packed`.
        is_time_major: Whether tensors currently have time before the batch, as in multi-head attention.
        allows_folding: Whether a batch norm may be recorded as part of the preceding convolution.
        last_convolution: The latest convolution, if a batch norm may be folded into it.
        unsupported_operations: Names of the operations that combined a weight with data without a rule.
    """

    def __init__(
        self,
        weights: Table,
        inputs: Inputs,
        rules: Mapping[Any, Callable],
        memory_budget_bytes: int,
        allows_folding: bool,
    ) -> None:
        super().__init__()
        self.batch_size = len(inputs)
        self.memory_budget_bytes = memory_budget_bytes
        self.dtype = next(iter(weights.values())).dtype
        self.is_packed = inputs.is_packed
        self.is_time_major = False
        self.allows_folding = allows_folding
        self.last_convolution: FoldableConvolution | None = None
        self.records: list[LayerRecord] = []
        self.unsupported_operations: set[str] = set()
        self._rules = rules
        self._saved_versions: list[tuple[Tensor, int]] = []
        self._weights_by_id = {id(weight): weight for weight in weights.values()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = self._rules.get(func)
        if rule is not None and torch.is_grad_enabled():
            try:
                output = rule(self, *args, **kwargs)
            except TypeError as error:
                message = f"no rule takes these arguments of `{func.__name__}` ({error})"
                raise UnsupportedStrategyError(message) from error
            if output is not None:
                return output
        output = func(*args, **kwargs)
        if self.batch_size > 1 and isinstance(output, Tensor | tuple | list):
            self._track_derived_weights(func, collect_tensors(*args, *kwargs.values()), output)
        return output

    def to_autocast_dtype(self, tensor: Tensor) -> Tensor:
        """Cast `tensor` as autocast would for a matrix product, so that the later passes use that dtype."""
        device_type = tensor.device.type
        if torch.is_autocast_enabled(device_type) and self.dtype != torch.float64:
            return tensor.to(torch.get_autocast_dtype(device_type))
        return tensor

    def save_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` detached for the later passes, and store its version to detect in-place changes."""
        detached = tensor.detach()
        self._saved_versions.append((detached, get_tensor_version(tensor)))
        return detached

    @property
    def has_modified_saved_tensors(self) -> bool:
        """Whether any tensor was modified in place after `save_tensor`."""
        return any(get_tensor_version(tensor) != version for tensor, version in self._saved_versions)

    def is_weight(self, value: Any) -> bool:
        """Return whether `value` is a selected weight, or is derived only from weights and constants."""
        return id(value) in self._weights_by_id

    def add_derived_weights(self, *tensors: Tensor) -> None:
        """Register `tensors`, which a rule has computed from weights and constants, as weights."""
        self._weights_by_id.update({id(tensor): tensor for tensor in tensors if tensor.requires_grad})

    def can_detach(self, *tensors: Tensor | None) -> bool:
        """Return whether each of `tensors` is None, a weight or a constant."""
        return all(
            tensor is None or id(tensor) in self._weights_by_id or not tensor.requires_grad
            for tensor in tensors
        )

    def infer_batch_layout(self, x: Tensor, candidate_dims: range | list[int]) -> BatchLayout | None:
        """Return which of `candidate_dims` holds the batch, or None if `x` is not batched data.

        A dimension whose size equals the batch size takes precedence over one whose size is a multiple of it.
        """
        if self.is_weight(x) or not candidate_dims:
            return None
        if self.batch_size == 1:
            return BatchLayout(batch_size=1, dim=0)
        if self.is_time_major:
            candidate_dims = candidate_dims[::-1]
        matching_dims = [dim for dim in candidate_dims if x.shape[dim] == self.batch_size]
        if not matching_dims:
            matching_dims = [dim for dim in candidate_dims if x.shape[dim] % self.batch_size == 0]
        if not matching_dims or x.numel() == 0:
            return None
        return BatchLayout(self.batch_size, matching_dims[0], is_interleaved=self.is_time_major)

    def record_layer(
        self,
        x: Tensor | None,
        output: Tensor,
        jacobian: Jacobian,
        layout: BatchLayout,
        terms: list[WeightTerm],
        layer_input: Tensor | None = None,
        spatial_ndim: int = 0,
    ) -> Tensor:
        """Return the detached `output`, connected to the data `x` by `jacobian` and to weights by `terms`.

        `x` is None if the operation has no differentiable input. See `LayerRecord` for the other arguments.
        """
        terms = [term for term in terms if self.is_weight(term.weight)]
        if not terms and (x is None or not x.requires_grad):
            return output
        record = LayerRecord(jacobian, layout, terms, layer_input, spatial_ndim)
        self.records.append(record)
        return record.attach_output(x, output)

    def _track_derived_weights(self, func: Any, operands: list[Tensor], output: Any) -> None:
        """Classify the outputs of an operation that no rule handled as weights or as data."""
        sources = [tensor for tensor in operands if tensor.requires_grad]
        has_only_weights = all(id(tensor) in self._weights_by_id for tensor in sources)
        if not has_only_weights and any(map(self.is_weight, sources)):
            self.unsupported_operations.add(func.__name__)
        for tensor in collect_tensors(output):
            if sources and has_only_weights and tensor.requires_grad:
                self._weights_by_id[id(tensor)] = tensor
            elif not has_only_weights and not any(tensor is source for source in sources[1:]):
                # A derived weight becomes data when data is added to it in place.
                self._weights_by_id.pop(id(tensor), None)
