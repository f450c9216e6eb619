"""Whitening with a ridge-regularized scatter matrix, for Mahalanobis distances."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.data.hashing import find_hash_indices
from lightning_noisegrad.detection.near_duplicates import iter_groups_by_size

# The ridge relative to the mean diagonal of the scatter matrix. It grows with the features per row.
_BASE_SHRINKAGE = 0.005
_SHRINKAGE_PER_FEATURE_RATIO = 0.02
_MIN_RIDGE_PER_ROW = 1e-8

_WOODBURY_JITTER = 1e-6
_WOODBURY_CHUNK_ROWS = 4096  # bounds the group members that are gathered at once


def compute_whitening_matrix(centered: Tensor, ridge: Tensor | float, dtype: torch.dtype) -> Tensor:
    """Return W, shaped (features, features), with W Wᵀ = (XᵀX + `ridge` I)⁻¹.

    X is `centered`, shaped (rows, features).
    """
    row_count, feature_count = centered.shape
    identity = torch.eye(feature_count, dtype=dtype)
    if 2 * row_count >= feature_count:
        cholesky_factor = torch.linalg.cholesky(centered.T @ centered + ridge * identity).to(dtype)
        return torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T

    # With few rows the Gram matrix is cheaper. Outside the span of the rows, only the ridge term remains.
    eigenvalues, eigenvectors = torch.linalg.eigh(centered @ centered.T)
    roots = (eigenvalues + ridge).sqrt()
    coefficients = eigenvectors / (roots * (roots + ridge**0.5)).sqrt()
    low_rank_factor = (coefficients.T @ centered).to(dtype)
    return identity.addmm_(low_rank_factor.T, low_rank_factor, alpha=-1) / float(ridge**0.5)


def fit_gaussian(features: Tensor, standardize: bool) -> tuple[Tensor, Tensor]:
    """Return the mean of `features` and the whitening matrix of their scatter matrix, in float32.

    The scatter matrix is shrunk, since there may be more features than rows. With `standardize`, the
    shrinkage applies to features of about unit variance.
    """
    features = features.double()
    row_count, feature_count = features.shape
    std, mean = torch.std_mean(features, 0, correction=0)
    # The added terms keep nearly constant features from being amplified.
    scales = std + 0.1 * std.mean() + 1e-3 if standardize else torch.ones_like(std)
    centered = (features - mean) / scales
    shrinkage = _BASE_SHRINKAGE + _SHRINKAGE_PER_FEATURE_RATIO * feature_count / row_count
    ridge = centered.square().sum() / feature_count * shrinkage + _MIN_RIDGE_PER_ROW * row_count
    whitening_matrix = compute_whitening_matrix(centered, ridge, torch.float32) / scales[:, None].float()
    return mean.float(), whitening_matrix.contiguous()


def compute_held_out_distances(
    whitened_blocks: Sequence[Tensor], group_ids: Tensor, fit_count: int
) -> Tensor:
    """Return each row's squared Mahalanobis distances under fits without its group, shaped (rows, blocks).

    It applies Woodbury's identity. The first `fit_count` rows of each block are those of its fit.
    """
    # The constant column accounts for the change of the mean when a group is removed.
    augmented_blocks = [F.pad(block, (0, 1), value=fit_count**-0.5).double() for block in whitened_blocks]
    distances = torch.stack([torch.linalg.vecdot(block[:, :-1], block[:, :-1]) for block in augmented_blocks])
    for member_rows in iter_groups_by_size(group_ids[:fit_count]):
        group_size = member_rows.shape[1]
        identity = (1 + _WOODBURY_JITTER) * torch.eye(group_size, dtype=torch.float64)
        mean_correction = 1 / fit_count - 1 / max(1, fit_count - group_size)
        group_indices = find_hash_indices(group_ids, group_ids[member_rows[:, 0]])
        (affected_rows,) = torch.where(group_indices >= 0)
        for augmented, block_distances in zip(augmented_blocks, distances, strict=True):
            members = augmented[member_rows]  # (groups, group_size, features + 1)
            inverses = torch.linalg.inv(identity - members @ members.mT)
            for rows in affected_rows.split(max(1, _WOODBURY_CHUNK_ROWS // group_size)):
                indices = group_indices[rows]
                inner_products = members[indices] @ augmented[rows, :, None]
                increase = (inner_products.mT @ inverses[indices] @ inner_products).flatten()
                block_distances[rows] += increase.clamp_min(0) + mean_correction
    return distances.T.float()
