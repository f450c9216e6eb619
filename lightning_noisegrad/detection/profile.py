"""The `profile` score: the log-sum-exp of three component scores, each a z-score on in-distribution inputs.

1. The log Mahalanobis distance of the input's profile: its logit margin and, for each layer, the logs of its
   fraction of the gain, of its input energy and of its gradient energy. This detects changes of either sign.
2. The gain, which is high where the input has a large gradient with respect to the weights.
3. The energy of the centered logits, which is high where no class dominates.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.detection.whitening import compute_whitening_matrix
from lightning_noisegrad.errors import require

_FOLD_COUNT = 5
_COMPONENT_COUNT = 3
_RIDGE_PER_ROW = 0.01
_RIDGE_PER_FEATURE = 0.05
_MIN_STD = 1e-3
_MIN_LOG_ARGUMENT = 1e-30
_MIN_GAIN_FRACTION = 1e-9  # hides rounding noise where the true fraction is zero
_MIN_LOG_GAIN = -60
_MAX_MARGIN = 1e4


@dataclass(frozen=True)
class ProfileScore:
    """Maps a table of the Fisher pass to the column `profile`. The fields are stored in detector files.

    The score is cross-fitted: an input's features determine its fold, and it is scored by the Gaussian of the
    other folds. Inputs of the fit are therefore distributed like new in-distribution inputs.
    """

    columns: list[str]
    centres: Tensor  # (folds, features)
    whiteners: Tensor  # (folds, features, features)
    alarm_mean: Tensor  # (3,): the in-distribution mean of each component
    alarm_std: Tensor  # (3,)

    @classmethod
    def fit(cls, in_dist_table: Table, ood_tables: Mapping[str, Table]) -> tuple[Self, list[Table]]:
        """Fit on `in_dist_table`, using the layers that all tables have.

        Return the score and each table's new column, that of `in_dist_table` first.
        """
        tables = [in_dist_table, *ood_tables.values()]
        layer_columns = (name for name in in_dist_table if "/" in name)
        columns = sorted(name for name in layer_columns if all(name in table for table in tables))
        features = _build_features(in_dist_table, columns)
        folds = _assign_folds(in_dist_table, columns)

        means = []
        whitening_matrices = []
        for fold in range(_FOLD_COUNT):
            other_folds = features[folds != fold]
            mean, whitening_matrix = _fit_gaussian(other_folds if len(other_folds) > 1 else features)
            means.append(mean)
            whitening_matrices.append(whitening_matrix)

        unstandardized = cls(
            columns,
            torch.stack(means),
            torch.stack(whitening_matrices),
            torch.zeros(_COMPONENT_COUNT),
            torch.ones(_COMPONENT_COUNT),
        )
        std, mean = torch.std_mean(unstandardized._compute_components(in_dist_table), 0, correction=0)
        score = replace(unstandardized, alarm_mean=mean, alarm_std=std.clamp_min(_MIN_STD))
        return score, [score(table) for table in tables]

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore a score from the result of `to_dict`."""
        return cls(**state)

    def to_dict(self) -> dict[str, Any]:
        """Return the state as plain values and tensors."""
        return asdict(self)

    def __call__(self, table: Table) -> Table:
        """Return the column `profile`."""
        z_scores = (self._compute_components(table) - self.alarm_mean.cpu()) / self.alarm_std.cpu()
        return {"profile": z_scores.logsumexp(1)}

    def _compute_components(self, table: Table) -> Tensor:
        missing = [name for name in self.columns if name not in table]
        require(
            not missing,
            f"These inputs skip layers whose features the score needs: {missing}. Use another score.",
        )
        features = _build_features(table, self.columns)
        folds = _assign_folds(table, self.columns)
        squared_distances = features.new_empty(len(features))
        gaussians = zip(self.centres.cpu(), self.whiteners.cpu(), strict=True)
        for fold, (mean, whitening_matrix) in enumerate(gaussians):
            is_in_fold = folds == fold
            squared_distances[is_in_fold] = ((features[is_in_fold] - mean) @ whitening_matrix).square().sum(1)
        log_distances = squared_distances.clamp_min(_MIN_LOG_ARGUMENT).log()
        return torch.stack([log_distances, _get_log_gain(table), table["_centered_energy"]], 1)


def _fit_gaussian(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of `features` and the whitening matrix of their covariance.

    The covariance is shrunk, since a deep network has more features than there are rows.
    """
    row_count, feature_count = features.shape
    std, mean = torch.std_mean(features, 0, correction=0)
    std = std.clamp_min(_MIN_STD)
    ridge = _RIDGE_PER_ROW * row_count + _RIDGE_PER_FEATURE * feature_count
    scatter_whitening = compute_whitening_matrix((features - mean) / std, ridge, features.dtype)
    return mean, row_count**0.5 * scatter_whitening / std[:, None]


def _build_features(table: Table, columns: list[str]) -> Tensor:
    """Return the logit margin and the logs of `columns`, shaped (rows, features)."""
    margins = table["_margin"].clamp_max(_MAX_MARGIN)
    features = [margins[:, None]]
    for name in columns:
        values = table[name].double().reshape(len(margins), -1)
        if name.startswith("share/"):
            values = (values / _get_log_gain(table).exp()[:, None]).clamp_min(_MIN_GAIN_FRACTION)
        features.append(values.clamp_min(_MIN_LOG_ARGUMENT).log())
    return torch.cat(features, 1)


def _get_log_gain(table: Table) -> Tensor:
    return table["gain"].clamp_min(_MIN_LOG_GAIN)


def _assign_folds(table: Table, columns: list[str]) -> Tensor:
    """Return each row's fold, from the first decimal of the sum of its forward-pass features.

    Those features have the least rounding error, so an input keeps its fold in any batch.
    """
    input_columns = [name for name in columns if name.startswith("input/")]
    feature_sums = _build_features(table, input_columns).sum(1)
    return (10 * feature_sums).floor().long() % _FOLD_COUNT
