"""The fit of the `novelty` that detectors of format 4 have, as a baseline for the current one."""

import torch

from lightning_noisegrad.detection.near_duplicates import assign_duplicate_groups
from lightning_noisegrad.detection.novelty import (
    compute_mean_and_std,
    get_feature_blocks,
    list_pooled_layers,
    standardize,
)
from lightning_noisegrad.detection.whitening import compute_held_out_distances, fit_gaussian
from lightning_noisegrad.serving.formats import NoveltyWithCollapse

# The collapse is the fraction of the last layer's variance in its top principal components.
COLLAPSE_COMPONENT_COUNT = 10
MAX_COLLAPSE_ROWS = 512
MIN_COLLAPSE = 0.3
MAX_COLLAPSE = 0.8


class EarlierNovelty(NoveltyWithCollapse):
    @classmethod
    def fit(cls, in_dist_table, ood_tables):
        """Return the module and each table's leave-one-group-out columns, as `NoveltyScore.fit` does."""
        tables = [in_dist_table, *ood_tables.values()]
        layer_names = list_pooled_layers(in_dist_table)
        blocks_by_table = [get_feature_blocks(table, layer_names) for table in tables]
        collapse = _compute_collapse(blocks_by_table[0][max(0, len(layer_names) - 1)])
        module = cls(layer_names, {"collapse": collapse.clamp(MIN_COLLAPSE, MAX_COLLAPSE)})
        for index, block in enumerate(blocks_by_table[0]):
            mean, whitening_matrix = fit_gaussian(block, standardize=index == len(layer_names))
            module.register_buffer(f"centre{index}", mean)
            module.register_buffer(f"whitener{index}", whitening_matrix)

        group_ids = assign_duplicate_groups(tables)
        row_counts = [len(ids) for ids in group_ids]
        whitened = [
            torch.cat(parts) for parts in zip(*map(module.whiten_blocks, blocks_by_table), strict=True)
        ]
        all_distances = compute_held_out_distances(whitened, torch.cat(group_ids), row_counts[0])
        squared_distances = all_distances.split(row_counts)
        module._fit_standardization(in_dist_table, squared_distances[0])
        return module, [
            {**module._compute_columns(table, distances), "_group": ids}
            for table, distances, ids in zip(tables, squared_distances, group_ids, strict=True)
        ]

    def _fit_standardization(self, in_dist_table, squared_distances):
        """Register the mean and standard deviation of each stage of `_compute_columns`."""
        features = self._compute_distance_features(in_dist_table, squared_distances)
        self.register_buffer("sign_scale", compute_mean_and_std(features))
        components = self._compute_components(standardize(features, self.sign_scale))
        self.register_buffer("alarm_scale", compute_mean_and_std(components))
        combined = self._combine_components(standardize(components, self.alarm_scale))
        self.register_buffer("scale", compute_mean_and_std(combined))


def _compute_collapse(features):
    """Return the fraction of the variance of `features` that their top principal components explain."""
    centered = (features - features.mean(0))[:MAX_COLLAPSE_ROWS]
    row_count, feature_count = centered.shape
    # The two products have the same nonzero eigenvalues, so the smaller one is decomposed.
    gram = centered @ centered.T if row_count < feature_count else centered.T @ centered
    eigenvalues = torch.linalg.eigvalsh(gram.double())
    return (eigenvalues[-COLLAPSE_COMPONENT_COUNT:].sum() / eigenvalues.sum().clamp_min(1e-20)).float()
