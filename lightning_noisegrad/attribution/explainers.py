"""The explainer interface, and the built-in explainers that use gradients with respect to the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_noisegrad.errors import UnsupportedError
from lightning_noisegrad.model.chunking import map_chunks

_QUADRATURE_NODES = 50  # Captum's default
_NODES_PER_DRAW = 8


@dataclass(frozen=True)
class ExplainerInput:
    """A request to attribute each row's `compute_class_scores(features)[target]` to `features`.

    Attributes:
        compute_class_scores: Maps `(features, rows)` to a tensor shaped (rows, classes). `rows` gives the
            original row of each row of `features`, for explainers that reorder or repeat them. If it is None,
            `features` must be whole copies of the batch.
        features: The floating-point input tensors, and the embeddings of the integer ones.
        target: The class to explain for each row.
        path_offsets: For each row an offset in [0, 1) of the nodes of Integrated Gradients, which the draws
            spread evenly. It is None if there are too few draws.
        max_copies: How many copies of `features` fit in one pass.
        input_rows: Each row's index among the user's inputs.
    """

    compute_class_scores: Callable[[Sequence[Tensor], Tensor | None], Tensor]
    features: tuple[Tensor, ...]
    target: Tensor
    path_offsets: Tensor | None
    max_copies: int
    input_rows: Tensor

    def sum_target_scores(self, features: Sequence[Tensor]) -> Tensor:
        """Return the sum of the target classes' scores over all rows of `features`."""
        scores = self.compute_class_scores(features, None).unflatten(0, (-1, len(self.target)))
        total = scores.gather(2, self.target[:, None].expand(len(scores), -1, 1)).sum()
        if not total.requires_grad:
            raise UnsupportedError(
                "The logits have no gradient with respect to the input, because the forward pass processes "
                "it outside autograd, for example in NumPy. Pass a `forward=` that uses PyTorch operations."
            )
        return total

    def compute_gradients(self, features: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the gradient of the target scores with respect to each of `features`."""
        leaves = [feature.detach().requires_grad_() for feature in features]
        return torch.autograd.grad(self.sum_target_scores(leaves), leaves, materialize_grads=True)


# Returns one attribution for each of the features.
Explainer = Callable[[ExplainerInput], Sequence[Tensor]]


def compute_saliency(request: ExplainerInput) -> list[Tensor]:
    """Return the absolute gradient of the target score."""
    return [gradient.abs() for gradient in request.compute_gradients(request.features)]


def compute_input_x_gradient(request: ExplainerInput) -> list[Tensor]:
    """Return each feature times the gradient of the target score."""
    gradients = request.compute_gradients(request.features)
    return [feature * gradient for feature, gradient in zip(request.features, gradients, strict=True)]


def compute_integrated_gradients(request: ExplainerInput) -> list[Tensor]:
    """Return Integrated Gradients from a zero baseline.

    With `path_offsets`, each draw evaluates only a few nodes of the path, which is unbiased over the draws.
    """
    nodes, weights = _build_quadrature(request)
    integrals = [torch.zeros_like(feature) for feature in request.features]

    def accumulate_nodes(chunk: slice) -> None:
        interpolated = [
            (feature * nodes[chunk][..., *[None] * (feature.ndim - 1)]).flatten(0, 1)
            for feature in request.features
        ]
        for integral, gradient in zip(integrals, request.compute_gradients(interpolated), strict=True):
            integral += torch.tensordot(weights[chunk], gradient.unflatten(0, (-1, len(integral))), 1)

    map_chunks(accumulate_nodes, len(weights), request.max_copies)
    return [feature * integral for feature, integral in zip(request.features, integrals, strict=True)]


def _build_quadrature(request: ExplainerInput) -> tuple[Tensor, Tensor]:
    """Return nodes in [0, 1], shaped (nodes, 1) or (nodes, rows), and their weights, which sum to 1."""
    template = request.features[0]
    if request.path_offsets is None:
        nodes, weights = map(template.new_tensor, np.polynomial.legendre.leggauss(_QUADRATURE_NODES))
        return (nodes[:, None] + 1) / 2, weights / 2
    nodes = (template.new_tensor(range(_NODES_PER_DRAW))[:, None] + request.path_offsets) / _NODES_PER_DRAW
    return nodes, template.new_full((_NODES_PER_DRAW,), 1 / _NODES_PER_DRAW)


BUILT_IN_EXPLAINERS: dict[str, Explainer] = {
    "saliency": compute_saliency,
    "input_x_gradient": compute_input_x_gradient,
    "integrated_gradients": compute_integrated_gradients,
}
