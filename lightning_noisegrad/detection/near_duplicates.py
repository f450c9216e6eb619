"""Grouping near-duplicate inputs, such as the frames of one video, for leave-one-group-out scores."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.hashing import find_hash_indices
from lightning_noisegrad.detection.auc import compute_threshold_rank
from lightning_noisegrad.errors import NoiseGradWarning

# All distances are squared. Two independent in-distribution inputs are 2 apart on average.
_MAX_LINK_DISTANCE = 0.2  # between neighbors in a group
# The gap around a group is a multiple of its longest link. Few inputs are often close by chance.
_BASE_GAP_RATIO = 1.5
_GAP_RATIO_TIMES_SIZE = 6
_MIN_GAP = 0.01  # dense low-dimensional data has many smaller gaps

# A cluster's spread is its highest mean distance in any layer. A class collapses only in late layers.
_MAX_SPREAD = 0.5
# An in-distribution cluster with more than this share and this number of rows could be a class.
_LARGE_CLUSTER_SHARE = 0.08
_LARGE_CLUSTER_ROWS = 8
_MAX_LARGE_CLUSTER_SPREAD = 0.05

# In an OOD group, neighbors are closer by this factor than independent in-distribution inputs are to theirs.
_MAX_NEIGHBOR_RATIO = 0.5

_MAX_CHANNELS = 64  # per feature column
_MIN_SCALE = 1e-3
_DEFAULT_FPR = 0.05


def assign_duplicate_groups(tables: Sequence[Table]) -> list[Tensor]:
    """Return for each table the group id of each row. An id is the lowest sample hash in a cluster.

    Near-duplicates share a group. So do an OOD input and the in-distribution input that it was derived from.
    `tables[0]` holds the in-distribution inputs, and its groups do not depend on the other tables.
    """
    in_dist_features, *ood_features = _standardize_features(tables)
    in_dist_embeddings = _compute_embeddings(in_dist_features)
    in_dist_hashes = tables[0]["_content"]
    large_cluster_rows = max(_LARGE_CLUSTER_ROWS, _LARGE_CLUSTER_SHARE * len(in_dist_hashes))
    in_dist_ids = _cluster_rows(in_dist_features, in_dist_hashes, large_cluster_rows)

    get_neighbor_distance = cache(partial(_compute_neighbor_distance, in_dist_embeddings, in_dist_ids))

    group_ids = [in_dist_ids]
    for features, table in zip(ood_features, tables[1:], strict=True):
        source_rows = find_hash_indices(table["_content"], in_dist_hashes)
        if (source_rows >= 0).all():
            group_ids.append(in_dist_ids[source_rows])
            continue
        embeddings = _compute_embeddings(features)
        duplicated_rows = _find_duplicated_rows(embeddings, in_dist_embeddings, in_dist_ids)
        source_rows = torch.where(source_rows < 0, duplicated_rows, source_rows)
        within_set_ids = _cluster_rows(features, table["_content"], large_cluster_rows=math.inf)
        is_sparse = _find_sparse_groups(embeddings, within_set_ids, get_neighbor_distance)
        within_set_ids = torch.where(is_sparse, table["_content"], within_set_ids)
        group_ids.append(torch.where(source_rows < 0, within_set_ids, in_dist_ids[source_rows]))
    return group_ids


def warn_if_too_few_groups(reference_table: Table) -> None:
    """Warn if `reference_table` has enough rows for a false positive rate of 5%, but not enough groups."""
    row_count = len(reference_table["_content"])
    group_count = count_groups(reference_table)
    has_enough_rows = compute_threshold_rank(row_count, _DEFAULT_FPR) > 0
    has_enough_groups = compute_threshold_rank(group_count, _DEFAULT_FPR) > 0
    is_mostly_duplicates = 2 * group_count <= row_count  # A few inputs are often close by chance.
    if has_enough_rows and is_mostly_duplicates and not has_enough_groups:
        warnings.warn(
            f"The {row_count} reference inputs form only {group_count} groups of near-duplicates, such as "
            f"the frames of one video. A false alarm rate of {_DEFAULT_FPR:.0%} needs at least "
            f"{math.ceil(1 / _DEFAULT_FPR) - 1} groups, so the actual rate may be much higher. "
            "Fit on inputs from more independent sources.",
            NoiseGradWarning,
            stacklevel=3,
        )


def get_group_ids(table: Table) -> Tensor:
    """Return the group id of each row. Without a fit of `novelty`, only equal inputs share a group."""
    return table["_group"] if "_group" in table else table["_content"]


def count_groups(table: Table) -> int:
    """Return the number of near-duplicate groups among the rows of `table`."""
    return len(get_group_ids(table).unique())


def iter_groups_by_size(group_ids: Tensor) -> Iterator[Tensor]:
    """Yield for each group size the row indices of the groups of that size, shaped (groups, size)."""
    order = group_ids.argsort(stable=True)
    _, group_sizes = group_ids[order].unique_consecutive(return_counts=True)
    group_size_of_row = group_sizes.repeat_interleave(group_sizes)
    for size in group_sizes.unique().tolist():
        yield order[group_size_of_row == size].view(-1, size)


def _standardize_features(tables: Sequence[Table]) -> list[Table]:
    """Return each table's feature columns, subsampled and each with a total variance of 1 on `tables[0]`."""
    columns = [name for name in tables[0] if name.startswith(("_mean:", "_size:"))] or ["_subsampled_logits"]
    standardized_tables: list[Table] = [{} for _ in tables]
    for column in columns:
        stride = math.ceil(tables[0][column].shape[1] / _MAX_CHANNELS)
        blocks = [table[column][:, ::stride].float() for table in tables]
        mean = blocks[0].mean(0)
        scale = (blocks[0] - mean).square().sum(1).mean().sqrt().clamp_min(_MIN_SCALE)
        for standardized_table, block in zip(standardized_tables, blocks, strict=True):
            standardized_table[column] = (block - mean) / scale
    return standardized_tables


def _compute_embeddings(features: Table) -> Tensor:
    return torch.cat(list(features.values()), 1) / math.sqrt(len(features))


def _cluster_rows(features: Table, hashes: Tensor, large_cluster_rows: float) -> Tensor:
    """Return each row's group id. The groups are the largest isolated clusters that have a small spread."""
    group_ids = hashes.numpy().copy()
    # An energy column has few channels, so its spread is too noisy to enter a maximum.
    layers = [block.numpy() for column, block in features.items() if not column.startswith("_size:")]
    # But a single channel, as of a gray image, has a constant normalized mean, and varies only in its energy.
    single_channel_energies = [
        features[column.replace("_mean:", "_size:", 1)].numpy()
        for column, block in features.items()
        if column.startswith("_mean:") and block.shape[1] == 1
    ]
    for rows in _iter_isolated_clusters(_compute_embeddings(features)):
        spread = _compute_spread(layers, rows)
        max_spread = _MAX_SPREAD
        if len(rows) > large_cluster_rows:
            if _compute_spread(single_channel_energies, rows) >= _MAX_SPREAD:
                continue
            # Bessel's correction: few groups underestimate the variance that `spread` is relative to.
            group_count = max(2, len(hashes) / len(rows))
            max_spread = _MAX_LARGE_CLUSTER_SPREAD * group_count / (group_count - 1)
        if spread < max_spread:
            group_ids[rows] = group_ids[rows].min()
    return torch.from_numpy(group_ids)


def _compute_spread(blocks: Sequence[np.ndarray], rows: np.ndarray) -> float:
    """Return the highest mean distance between two of `rows` in any of `blocks`, or 0 without blocks."""
    return max((2 * block[rows].var(0, ddof=1).sum() for block in blocks), default=0.0)


def _iter_isolated_clusters(embeddings: Tensor) -> Iterator[np.ndarray]:
    """Yield the rows of each single-linkage cluster that has a gap around it, subsets first."""
    distances = _compute_distances(embeddings, embeddings).fill_diagonal_(math.inf)
    if not (distances.amin(1) < _MAX_LINK_DISTANCE).any():
        return
    merges = linkage(squareform(distances.nan_to_num_().numpy(), checks=False), "single")
    clusters = {row: ([row], 0.0) for row in range(len(embeddings))}  # the rows and their longest link
    for node, (left, right, gap, _) in enumerate(merges.tolist(), len(embeddings)):
        children = [clusters.pop(int(left)), clusters.pop(int(right))]
        for rows, longest_link in children:
            if len(rows) > 1 and _is_isolated(longest_link, gap, len(rows)):
                yield np.array(rows)
        fewer_rows, merged_rows = sorted((rows for rows, _ in children), key=len)
        merged_rows.extend(fewer_rows)
        clusters[node] = (merged_rows, gap)


def _find_sparse_groups(
    embeddings: Tensor, group_ids: Tensor, get_neighbor_distance: Callable[[], float]
) -> Tensor:
    """Return a mask of the rows in clusters that are about as sparse as independent inputs, such as a class.

    `get_neighbor_distance` returns the typical distance from an independent input to its nearest neighbor.
    """
    is_sparse = torch.zeros(len(group_ids), dtype=torch.bool)
    for rows in chain.from_iterable(iter_groups_by_size(group_ids)):
        if len(rows) > _LARGE_CLUSTER_ROWS:
            distance = _compute_neighbor_distance(embeddings[rows], rows)
            is_sparse[rows] = distance > _MAX_NEIGHBOR_RATIO * get_neighbor_distance()
    return is_sparse


def _compute_neighbor_distance(embeddings: Tensor, group_ids: Tensor) -> float:
    """Return the median distance from a row to the nearest row of another group."""
    distances = _compute_distances(embeddings, embeddings)
    return float(distances.masked_fill_(group_ids[:, None] == group_ids, math.inf).amin(1).median())


def _find_duplicated_rows(embeddings: Tensor, in_dist_embeddings: Tensor, in_dist_ids: Tensor) -> Tensor:
    """Return for each row the index of the in-distribution row that it is a near-duplicate of, or -1."""
    distances = _compute_distances(embeddings, in_dist_embeddings).numpy()
    nearest_rows = distances.argmin(1)
    nearest_distances = distances.min(1)
    ids = in_dist_ids.numpy()
    distances[ids == ids[nearest_rows, None]] = math.inf
    is_duplicate = _is_isolated(nearest_distances, distances.min(1), size=2)
    return torch.from_numpy(np.where(is_duplicate, nearest_rows, -1))


def _compute_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the squared distance between each row of `left` and each row of `right`."""
    distances = torch.addmm(right.square().sum(1), left, right.T, alpha=-2)
    return distances.add_(left.square().sum(1, keepdim=True)).clamp_min_(0)


def _is_isolated(longest_link: Any, gap: Any, size: int) -> Any:
    """Return whether `gap` isolates a cluster of `size` rows. The distances are floats or arrays."""
    min_gap = (_BASE_GAP_RATIO + _GAP_RATIO_TIMES_SIZE / size) * longest_link + _MIN_GAP
    return (longest_link < _MAX_LINK_DISTANCE) & (gap > min_gap)
