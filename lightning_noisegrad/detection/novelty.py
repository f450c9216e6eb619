"""The `novelty` score: the log-sum-exp of up to four components, each a z-score on in-distribution inputs.

1. Content: the sum of the z-scores of the logit energy and of a log ratio, the Mahalanobis distance of the
   last layer's unnormalized mean over the size of the logits. In some networks unseen classes give small
   logits, which raises the energy. In others they give unusual features, which raises the ratio.
2. Direction: the log-sum-exp of the distances of each layer's L2-normalized mean, each also multiplied by
   the norm of that mean.
3. Norm: the Mahalanobis distance of the log energies of all layers and, for images, the log roughness.
4. Texture, for images: the Mahalanobis distance of the input's log contrast and log roughness.

If exp(-z) is read as a p-value, the score is their weighted harmonic mean. Only content responds to unseen
classes, so it has the largest weight.

No labels are needed. An input of the fit is scored by the fit without it and its near-duplicates, which has a
closed form, so its score is distributed like that of a new input.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.fitted_module import FittedModule
from lightning_noisegrad.detection.near_duplicates import assign_duplicate_groups
from lightning_noisegrad.detection.whitening import compute_held_out_distances, fit_gaussian

MAX_FIT_ROWS = 4000
MIN_SQUARED_DISTANCE = 1e-7

_CONTENT_WEIGHT = 0.75  # the other components share the rest equally
_CONTENT_TERM_COUNT = 2
_MAX_SQUARED_DISTANCE = 1e30  # keeps the score finite if a distance overflows
_MIN_STD = 1e-2
# The cube root of a chi-squared variable is close to normal (Wilson and Hilferty). With few degrees of
# freedom, its logarithm is not.
_CHI_SQUARED_EXPONENT = 1 / 3


class NoveltyScore(FittedModule):
    """Maps a `FeaturePooling` table that also has the column `_centered_energy` to two new columns.

    `novelty` is the score. `_novelty_features` holds its standardized inputs and the score itself, as
    features for `OutlierExposureHead`. `names` are the pooled layers. Block `i` of `_get_gaussian_blocks` has
    the mean `centre<i>` and the whitening matrix `whitener<i>`.
    """

    # Each is a stack of the in-distribution mean and standard deviation.
    feature_scale: Tensor  # of the result of `_compute_distance_features`
    component_scale: Tensor  # of the content and direction components
    scale: Tensor  # of the combined score

    @classmethod
    def fit(cls, in_dist_table: Table, ood_tables: Mapping[str, Table]) -> tuple[Self, list[Table]]:
        """Fit on `in_dist_table` alone. Return the module and each table's leave-one-group-out columns.

        The columns of `in_dist_table` come first. They include `_group`, each row's near-duplicate group.
        """
        tables = [in_dist_table, *ood_tables.values()]
        module = cls(list_pooled_layers(in_dist_table), {})
        blocks_by_table = [_get_gaussian_blocks(table, module.names) for table in tables]
        for index, block in enumerate(blocks_by_table[0]):
            mean, whitening_matrix = fit_gaussian(block, standardize=index >= module._mean_block_count)
            module.register_buffer(f"centre{index}", mean)
            module.register_buffer(f"whitener{index}", whitening_matrix)

        group_ids = assign_duplicate_groups(tables)
        row_counts = [len(ids) for ids in group_ids]
        whitened_by_table = map(module.whiten_blocks, blocks_by_table)
        whitened = [torch.cat(parts) for parts in zip(*whitened_by_table, strict=True)]
        all_distances = compute_held_out_distances(whitened, torch.cat(group_ids), row_counts[0])
        squared_distances = all_distances.split(row_counts)
        module._fit_standardization(in_dist_table, squared_distances[0])
        columns = [
            {**module._compute_columns(table, distances), "_group": ids}
            for table, distances, ids in zip(tables, squared_distances, group_ids, strict=True)
        ]
        return module, columns

    def forward(self, table: Table) -> Table:
        """Return the columns `novelty` and `_novelty_features` for inputs that were not in the fit."""
        return self._compute_columns(table, self.compute_distances(_get_gaussian_blocks(table, self.names)))

    def whiten_blocks(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """Return each of `blocks`, centered and whitened by the Gaussian of the same index."""
        return [
            (block - getattr(self, f"centre{index}")) @ getattr(self, f"whitener{index}")
            for index, block in enumerate(blocks)
        ]

    def compute_distances(self, blocks: Sequence[Tensor]) -> Tensor:
        """Return the squared Mahalanobis distances of `blocks`, shaped (rows, blocks)."""
        distances = [torch.linalg.vector_norm(block, dim=1) for block in self.whiten_blocks(blocks)]
        return torch.stack(distances, 1).square()

    @property
    def _mean_block_count(self) -> int:
        """The number of leading blocks that hold a layer's mean: the normalized ones and the unnormalized."""
        return max(1, len(self.names)) + 1

    @property
    def _direction_term_count(self) -> int:
        """The number of leading features that the direction component combines."""
        return max(1, 2 * len(self.names))

    def _fit_standardization(self, in_dist_table: Table, squared_distances: Tensor) -> None:
        """Register the mean and standard deviation of each stage of `_compute_columns`."""
        features = self._compute_distance_features(in_dist_table, squared_distances)
        self.register_buffer("feature_scale", compute_mean_and_std(features))
        features = standardize(features, self.feature_scale)
        components = self._compute_content_and_direction(features)
        self.register_buffer("component_scale", compute_mean_and_std(components))
        self.register_buffer("scale", compute_mean_and_std(self._combine_components(features)))

    def _compute_columns(self, table: Table, squared_distances: Tensor) -> Table:
        features = standardize(self._compute_distance_features(table, squared_distances), self.feature_scale)
        novelty = standardize(self._combine_components(features), self.scale)
        return {"novelty": novelty, "_novelty_features": torch.cat([features, novelty[:, None]], 1)}

    def _compute_distance_features(self, table: Table, squared_distances: Tensor) -> Tensor:
        """Return the inputs of the score, from `squared_distances` shaped (rows, blocks).

        The columns are: each normalized mean's log distance; the same plus the log energy of that mean; the
        norm and texture components; and the two terms of the content component.
        """
        squared_distances = squared_distances.clamp(MIN_SQUARED_DISTANCE, _MAX_SQUARED_DISTANCE)
        log_distances = squared_distances[:, : self._mean_block_count].log()
        direction_terms = [log_distances[:, :-1]]
        if self.names:
            log_energies = torch.stack([table[f"_size:{name}"][:, 0] for name in self.names], 1)
            direction_terms.append(direction_terms[0] + log_energies)
        norm_and_texture = squared_distances[:, self._mean_block_count :] ** _CHI_SQUARED_EXPONENT
        # The centered energy is at most 0, and is 0 for a task without classes.
        logit_energy = table["_centered_energy"][:, None].float()
        log_ratio = log_distances[:, -1:] / 2 - (1 - logit_energy).log()
        return torch.cat([*direction_terms, norm_and_texture, log_ratio, logit_energy], 1)

    def _compute_content_and_direction(self, features: Tensor) -> Tensor:
        """Return both components from standardized `features`, shaped (rows, 2) and not yet standardized."""
        content = features[:, -_CONTENT_TERM_COUNT:].sum(1)
        direction = features[:, : self._direction_term_count].logsumexp(1)
        return torch.stack([content, direction], 1)

    def _combine_components(self, features: Tensor) -> Tensor:
        components = standardize(self._compute_content_and_direction(features), self.component_scale)
        content, direction = components.split(1, 1)
        norm_and_texture = features[:, self._direction_term_count : -_CONTENT_TERM_COUNT]
        other_weight = (1 - _CONTENT_WEIGHT) / (1 + norm_and_texture.shape[1])
        weighted_content = content + math.log(_CONTENT_WEIGHT / other_weight)
        return torch.cat([weighted_content, direction, norm_and_texture], 1).logsumexp(1)


def list_pooled_layers(table: Table) -> list[str]:
    """Return the names of the layers whose pooled features are in `table`, in column order."""
    return [column.removeprefix("_mean:") for column in table if column.startswith("_mean:")]


def get_feature_blocks(table: Table, layer_names: list[str]) -> list[Tensor]:
    """Return each layer's L2-normalized mean, and then one block with the log energies of all layers.

    Without `layer_names`, the only block is the logit energy.
    """
    if not layer_names:
        return [table["_centered_energy"][:, None].float()]
    means = [table[f"_mean:{name}"] for name in layer_names]
    log_energies = torch.cat([table[f"_size:{name}"] for name in layer_names], 1)
    return [*means, log_energies]


def compute_mean_and_std(values: Tensor) -> Tensor:
    """Return a stack of the mean and the standard deviation over the rows of `values`."""
    std, mean = torch.std_mean(values, 0, correction=0)
    return torch.stack([mean, std.clamp_min(_MIN_STD)])


def standardize(values: Tensor, mean_and_std: Tensor) -> Tensor:
    """Return the z-scores of `values`, given a result of `compute_mean_and_std`."""
    mean, std = mean_and_std.unbind()
    return (values - mean) / std


def _get_gaussian_blocks(table: Table, layer_names: list[str]) -> list[Tensor]:
    """Return the normalized means, the last layer's unnormalized mean, and the norm and texture blocks.

    Without `layer_names`, the logit energy replaces each of the first three.
    """
    *means, log_energies = get_feature_blocks(table, layer_names)
    if not layer_names:
        return [log_energies] * 3
    last_layer_norm = (table[f"_size:{layer_names[-1]}"][:, :1] / 2).exp()
    means.append(means[-1] * last_layer_norm)
    if "_texture" not in table:
        return [*means, log_energies]
    log_roughness = table["_texture"][:, 1:]
    return [*means, torch.cat([log_energies, log_roughness], 1), table["_texture"]]
