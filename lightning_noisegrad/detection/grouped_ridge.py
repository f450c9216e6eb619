"""Weighted ridge regression whose penalty minimizes the leave-one-group-out squared error.

X and y are the fitted rows and targets, each multiplied by the square root of its sample weight. One
eigendecomposition gives M = (X Xᵀ + λ I)⁻¹ for every penalty λ. The weights are Xᵀ M y, and the held-out
residuals of a group G are (M_GG)⁻¹ (M y)_G.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lightning_noisegrad.detection.near_duplicates import iter_groups_by_size

# Larger matrices are decomposed in float32, which takes half as long. They come from wide networks, whose
# best penalty is far above the rounding error.
_MAX_FLOAT64_SIZE = 512


@dataclass(frozen=True)
class RidgeFit:
    """The result of `fit_grouped_ridge`, in float32."""

    weights: Tensor  # (features, targets)
    held_out_outputs: Tensor  # (rows, targets): each row's output under the fit without its group
    penalties: Tensor  # (targets,)


def fit_grouped_ridge(
    design: Tensor, targets: Tensor, sample_weights: Tensor, group_ids: Tensor, penalties: Sequence[float]
) -> RidgeFit:
    """Minimize Σᵢ ωᵢ (wᵀxᵢ - yᵢ)² + λ ‖w‖² for each column of `targets`, with its own best λ.

    Args:
        design: The rows xᵢ in float32, shaped (rows, features).
        targets: The targets yᵢ, shaped (rows, targets).
        sample_weights: ωᵢ. A row with weight 0 is not fitted on, but it gets a held-out output.
        group_ids: Rows with equal ids are held out together.
        penalties: The positive candidates for λ.
    """
    is_fitted = sample_weights > 0
    fitted_ids = group_ids[is_fitted]
    row_scales = sample_weights[is_fitted, None].float().sqrt()
    kernel = _KernelSpectrum.from_design(design[is_fitted] * row_scales)
    scaled_targets = (targets[is_fitted] * row_scales).to(kernel.design)

    # Both are shaped (penalties, fitted rows, targets).
    dual_coefficients = torch.stack([kernel.solve_system(scaled_targets, penalty) for penalty in penalties])
    residuals = torch.empty_like(dual_coefficients)
    for rows in iter_groups_by_size(fitted_ids):
        blocks = kernel.compute_inverse_blocks(rows, penalties)
        residuals[:, rows] = torch.linalg.solve(blocks, dual_coefficients[:, rows])

    best_indices = residuals.square().sum(1).argmin(0)
    columns = torch.arange(targets.shape[1])
    best_residuals = residuals[best_indices, :, columns].T
    weights = (kernel.design.T @ dual_coefficients[best_indices, :, columns].T).float()
    outputs = design @ weights
    outputs[is_fitted] = ((scaled_targets - best_residuals) / row_scales).float()

    # A row outside the fit still depends on the fitted rows of its group, so their influence is subtracted.
    is_influenced = ~is_fitted & torch.isin(group_ids, fitted_ids)
    cross_kernel = kernel.design @ design[is_influenced].to(kernel.design).T
    is_same_group = fitted_ids[:, None] == group_ids[is_influenced]
    for index in best_indices.unique().tolist():
        influences = kernel.solve_system(cross_kernel, penalties[index]) * is_same_group
        outputs[is_influenced] -= (influences.T @ best_residuals * (best_indices == index)).float()
    return RidgeFit(weights, outputs, torch.tensor(penalties)[best_indices])


@dataclass(frozen=True)
class _KernelSpectrum:
    """Represents M as c I + `basis` diag(d) `basis`ᵀ, where only c and d depend on the penalty.

    In dual form, `basis` holds the eigenvectors of X Xᵀ. In primal form, which is faster with few features,
    it is X times the eigenvectors of XᵀX, and M follows from Woodbury's identity. That subtracts nearly equal
    terms, so it needs float64.
    """

    design: Tensor  # X
    basis: Tensor
    eigenvalues: Tensor
    is_primal: bool

    @classmethod
    def from_design(cls, design: Tensor) -> Self:
        """Decompose the kernel of `design`, shaped (rows, features)."""
        row_count, feature_count = design.shape
        is_small = min(row_count, feature_count) <= _MAX_FLOAT64_SIZE
        if is_small:
            design = design.double()
        if is_small and feature_count < row_count:
            eigenvalues, eigenvectors = torch.linalg.eigh(design.T @ design)
            return cls(design, design @ eigenvectors, eigenvalues.clamp_min(0), is_primal=True)
        eigenvalues, eigenvectors = torch.linalg.eigh(design @ design.T)
        return cls(design, eigenvectors.contiguous(), eigenvalues.clamp_min(0), is_primal=False)

    def solve_system(self, right_hand_sides: Tensor, penalty: float) -> Tensor:
        """Return M `right_hand_sides`."""
        identity_factor, diagonal = self._compute_factors(penalty)
        coefficients = diagonal[:, None] * (self.basis.T @ right_hand_sides)
        return identity_factor * right_hand_sides + self.basis @ coefficients

    def compute_inverse_blocks(self, rows: Tensor, penalties: Sequence[float]) -> Tensor:
        """Return M_GG, shaped (penalties, groups, size, size), for `rows` shaped (groups, size)."""
        members = self.basis[rows]
        identity = torch.eye(rows.shape[1], dtype=members.dtype)
        blocks = [
            identity_factor * identity + (members * diagonal) @ members.mT
            for identity_factor, diagonal in map(self._compute_factors, penalties)
        ]
        return torch.stack(blocks)

    def _compute_factors(self, penalty: float) -> tuple[float, Tensor]:
        """Return c and d."""
        inverse_eigenvalues = 1 / (self.eigenvalues + penalty)
        if self.is_primal:
            return 1 / penalty, -inverse_eigenvalues / penalty
        return 0.0, inverse_eigenvalues
