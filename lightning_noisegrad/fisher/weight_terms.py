"""Weight terms: the ways in which a layer's output is linear in one of its weights.

Every tensor here is batch-first: one leading dimension for the samples, followed by that sample's part of the
layer's tensor. `grad_output` is the gradient of the layer's output.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_VECTOR_NORM_LENGTH = 2**15  # the relative error of a longer `vector_norm` reaches 1e-4


def compute_squared_norms(tensor: Tensor) -> Tensor:
    """Return the squared L2 norm of each sample, shaped (batch,)."""
    if tensor.ndim == 1:
        return tensor.square()
    dims = list(range(1, tensor.ndim))
    if len(dims) > 1 and tensor.numel() > _MAX_VECTOR_NORM_LENGTH * len(tensor):
        # `sum` is more accurate, so it reduces the outermost axis in memory.
        outermost_dim = max(dims, key=lambda dim: tensor.stride(dim) if tensor.shape[dim] > 1 else 0)
        dims.remove(outermost_dim)
        return torch.linalg.vector_norm(tensor, dim=dims).square().sum(1)
    return torch.linalg.vector_norm(tensor, dim=dims).square()


@dataclass
class WeightTerm(ABC):
    """The linear map from `weight` to a layer's output, for one use of that weight."""

    weight: Tensor

    @property
    def returns_new_tensors(self) -> bool:
        """Whether a JVP may be modified in place, because it is not a view of the weight tangent."""
        return True

    @property
    def gradient_bytes(self) -> int:
        """The size of one sample's gradient."""
        return self.weight.nbytes

    @abstractmethod
    def compute_gradient(self, grad_output: Tensor) -> Tensor:
        """Return the per-sample gradient of the weight, shaped (batch, *weight.shape)."""

    @abstractmethod
    def compute_jvp(self, weight_tangent: Tensor, grad_output: Tensor) -> Tensor:
        """Return the output's tangent for a per-sample `weight_tangent`, shaped like the gradient.

        The result broadcasts to the shape of `grad_output`, whose values are not read.
        """

    def compute_gradient_jvp(self, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the JVP along this term's per-sample gradient, and that gradient's squared norms, (batch,).

        Subclasses avoid materializing the gradient where that is cheaper.
        """
        gradient = self.compute_gradient(grad_output)
        return self.compute_jvp(gradient, grad_output), compute_squared_norms(gradient)


@dataclass
class ElementwiseTerm(WeightTerm):
    """output = factor * weight, with the weight reshaped to `shape` and broadcast. A bias has no factor."""

    shape: tuple[int, ...]
    factor: Tensor | None = None

    @property
    def returns_new_tensors(self) -> bool:
        """False for a bias, whose JVP is a view of the weight tangent."""
        return self.factor is not None

    def compute_gradient(self, grad_output: Tensor) -> Tensor:
        """Sum `grad_output * factor` over the dimensions along which the weight is broadcast."""
        product = grad_output if self.factor is None else grad_output * self.factor
        gradient = product.sum_to_size(self._get_broadcast_shape(grad_output))
        return gradient.reshape(len(grad_output), *self.weight.shape)

    def compute_jvp(self, weight_tangent: Tensor, grad_output: Tensor) -> Tensor:
        """Return `factor * weight_tangent`, which broadcasts to `grad_output`."""
        weight_tangent = weight_tangent.reshape(self._get_broadcast_shape(grad_output))
        return weight_tangent if self.factor is None else self.factor * weight_tangent

    def _get_broadcast_shape(self, grad_output: Tensor) -> tuple[int, ...]:
        singleton_dims = [1] * (grad_output.ndim - 1 - len(self.shape))
        return (len(grad_output), *singleton_dims, *self.shape)


@dataclass
class DenseTerm(WeightTerm):
    """output = layer_input @ weight.T at each position, or layer_input @ weight if `is_transposed`."""

    layer_input: Tensor
    is_transposed: bool = False

    def compute_gradient(self, grad_output: Tensor) -> Tensor:
        """Sum the outer products of `grad_output` and the input over the positions."""
        layer_input = _flatten_positions(self.layer_input)
        grad_output = _flatten_positions(grad_output)
        return layer_input.mT @ grad_output if self.is_transposed else grad_output.mT @ layer_input

    def compute_jvp(self, weight_tangent: Tensor, grad_output: Tensor) -> Tensor:
        """Multiply each sample's input by its own `weight_tangent`."""
        matrices = weight_tangent if self.is_transposed else weight_tangent.mT
        return (_flatten_positions(self.layer_input) @ matrices).view(grad_output.shape)

    def compute_gradient_jvp(self, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Use the input's Gram matrix over positions, unless materializing the gradient is cheaper."""
        position_count = self.layer_input.shape[1:-1].numel()
        if position_count == 1:
            gram = compute_squared_norms(self.layer_input)
            tangent = grad_output * gram.view(-1, *[1] * (grad_output.ndim - 1))
            return tangent, gram * compute_squared_norms(grad_output)
        # Costs are multiply-adds per position.
        gram_cost = position_count * sum(self.weight.shape)
        direct_cost = 2 * self.weight.numel()
        if gram_cost > direct_cost:
            return super().compute_gradient_jvp(grad_output)
        layer_input = _flatten_positions(self.layer_input)
        return compute_jvp_from_gram(layer_input @ layer_input.mT, grad_output)


@dataclass
class LookupTerm(WeightTerm):
    """output = weight[ids]. As in autograd, the padding row is a constant.

    Attributes:
        ids: Row indices into the gradient, shaped (batch, positions).
        is_not_padding: A mask shaped (batch, positions, 1).
        row_count: The rows of one sample's gradient: `len(weight)`, or fewer after `compact_ids`.
    """

    ids: Tensor
    is_not_padding: Tensor
    row_count: int

    @staticmethod
    def compact_ids(terms: Sequence[LookupTerm]) -> None:
        """Renumber the ids of all `terms` of one table, so that a gradient has only the rows in use."""
        ids = torch.cat([term.ids for term in terms], 1)
        position_count = ids.shape[1]
        if position_count < terms[0].row_count:
            sorted_ids = ids.sort(1).values
            for term in terms:
                term.ids = torch.searchsorted(sorted_ids, term.ids)
                term.row_count = position_count

    @property
    def gradient_bytes(self) -> int:
        """The size of one sample's gradient, which has `row_count` rows."""
        return self.row_count * self.weight[0].nbytes

    def compute_gradient(self, grad_output: Tensor) -> Tensor:
        """Scatter `grad_output` into a tensor shaped (batch, row_count, features)."""
        gradient = grad_output.new_zeros(len(grad_output), self.row_count, grad_output.shape[-1])
        index = self._expand_ids(grad_output)
        return gradient.scatter_add_(1, index, _flatten_positions(grad_output) * self.is_not_padding)

    def compute_jvp(self, weight_tangent: Tensor, grad_output: Tensor) -> Tensor:
        """Gather each sample's rows of `weight_tangent`, with zeros at padded positions."""
        rows = weight_tangent.gather(1, self._expand_ids(grad_output))
        return (rows * self.is_not_padding).view(grad_output.shape)

    def _expand_ids(self, grad_output: Tensor) -> Tensor:
        return self.ids[..., None].expand(-1, -1, grad_output.shape[-1])


def compute_jvp_from_gram(gram: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    """Return `compute_gradient_jvp` of a dense layer from its input's Gram matrix.

    `gram` is (batch, positions, positions), and `grad_output` is (batch, ..., features).
    """
    batch_size = len(grad_output)
    flat_gradient = _flatten_positions(grad_output).contiguous()
    tangent = gram @ flat_gradient
    squared_norms = tangent.view(batch_size, 1, -1) @ flat_gradient.view(batch_size, 1, -1).mT
    return tangent.view(grad_output.shape), squared_norms.view(-1)


def _flatten_positions(tensor: Tensor) -> Tensor:
    """Reshape (batch, ..., features) to (batch, positions, features)."""
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])
