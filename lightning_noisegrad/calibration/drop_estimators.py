"""Estimators of the drop: the fraction of a model's metric above chance that noise removes.

Each antithetic pair of draws runs on a few rows. Half the difference within a pair is linear in the noise
level, and the shift of the pair's mean is quadratic, so one round gives the drop at all nearby levels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_noisegrad import lightning_internals
from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.hashing import find_hash_indices
from lightning_noisegrad.data.tensor_ops import upload_tensor
from lightning_noisegrad.errors import AtChanceError
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task import MetricSummary, Task

DropCurve = Callable[[float], float]  # maps a factor on the evaluated noise level to the drop

_ROWS_PER_DRAW = 8  # with fewer, a large model would spend its time on generating the noisy weights

_MAX_MARGIN = 1e6
_POPULATION_QUANTILE_COUNT = 1000
_MARGIN_QUANTILE_PER_DROP = 4  # the quantile of |margin| that noise is expected to reach, relative to `drop`
_MIN_SAMPLING_WEIGHT = 0.1
_KERNEL_VARIANCE = 4  # of the Gaussian weights around margin 0, in squared RMS perturbations
_MIN_KERNEL_WEIGHT = 0.02
_MAX_SCALED_MARGIN = 4  # in RMS perturbations; the linear fit is not extrapolated further
_SLOPE_RIDGE = 1e-3

_MAX_SMALL_LABEL_SIZE = 1000  # values per input
_ROWS_PER_DRAW_SMALL_LABELS = 5
_ROWS_PER_DRAW_LARGE_LABELS = 2
_ROWS_PER_DRAW_CUSTOM_METRIC = 100


class DropEstimate(NamedTuple):
    """The result of one round of draws."""

    curve: DropCurve
    residual: float = 0.0  # the drop counted on the round's rows, minus the one that is predicted for them
    residual_variance: float = math.inf  # infinite if the estimator has no residual


@dataclass(frozen=True)
class CleanBaseline:
    """The results of the model without noise on all labelled in-distribution data."""

    metric: MetricSummary
    rows: Table  # for a multiclass task, each input's `margin`, `label` and sample hash (`content`)
    loss: float | None = None  # the mean cross-entropy, or squared error

    def find_margins(self, sample_hashes: Tensor) -> Tensor:
        """Return the margin of the input with each of `sample_hashes`, or NaN if it is not in `rows`."""
        indices = find_hash_indices(sample_hashes, self.rows["content"])
        return self.rows["margin"][indices].masked_fill(indices < 0, torch.nan)


class DropEstimator(ABC):
    """Selects the rows for one round of noise draws, and estimates the drop from their outputs."""

    @abstractmethod
    def select_rows(self, evaluation_count: int, generator: torch.Generator) -> Tensor:
        """Return row indices, shaped (pairs of draws, rows per draw), for a budget of `evaluation_count`."""

    def reduce_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the values that `estimate_drop` needs for each row of the noisy `logits`."""
        return logits

    @abstractmethod
    def estimate_drop(self, rows: Tensor, outputs: Tensor) -> DropEstimate:
        """Estimate the drop from the reduced logits of `rows`, shaped (pairs, 2, rows per draw, ...)."""


class AccuracyEstimator(DropEstimator):
    """Estimates the drop in balanced accuracy from the perturbations of the logit margins.

    Counting flipped predictions would have a high variance. The measured perturbations are instead applied to
    the margins of the whole population. Their mean is fitted as a linear function of the margin, because
    noise shrinks margins towards zero.

    Args:
        baseline: The population.
        margins: The clean margins of the rows that can be evaluated.
        labels: The labels of those rows.
        target_drop: The drop that is searched for, which sets the importance sampling of the rows.
    """

    def __init__(
        self, task: Multiclass, baseline: CleanBaseline, margins: Tensor, labels: Tensor, target_drop: float
    ) -> None:
        class_counts = baseline.rows["label"].bincount()
        _check_above_chance(baseline.metric)
        self._task = task
        self._margins = margins.clamp(-_MAX_MARGIN, _MAX_MARGIN)
        self._labels = labels
        self._metric_above_chance = baseline.metric.value - baseline.metric.chance

        sorted_margins, order = baseline.rows["margin"].clamp(-_MAX_MARGIN, _MAX_MARGIN).sort()
        class_weights = 1 / class_counts[baseline.rows["label"][order]].double()
        self._population_margins = _select_quantiles(
            sorted_margins, class_weights, _POPULATION_QUANTILE_COUNT
        )

        # Noise rarely flips a large margin, so rows are sampled by their expected probability of a flip.
        quantile = min(1.0, _MARGIN_QUANTILE_PER_DROP * target_drop)
        expected_perturbation = self._population_margins.abs().quantile(quantile).clamp_min(1e-9)
        flip_probabilities = torch.special.ndtr(-self._margins.abs() / expected_perturbation)
        row_weights = 1 / labels.bincount()[labels].double()
        sampling_weights = (flip_probabilities.sqrt() + _MIN_SAMPLING_WEIGHT) * row_weights
        self._rows_by_margin = self._margins.argsort()
        self._sorted_sampling_weights = sampling_weights[self._rows_by_margin]
        self._importance_weights = (
            row_weights / row_weights.sum() / (sampling_weights / sampling_weights.sum())
        )

    def select_rows(self, evaluation_count: int, generator: torch.Generator) -> Tensor:
        """Sample rows stratified by margin, so that every draw gets both small and large margins."""
        row_count = _count_pairs(evaluation_count) * _ROWS_PER_DRAW
        offsets = torch.rand(row_count, generator=generator)
        rows = _select_quantiles(self._rows_by_margin, self._sorted_sampling_weights, row_count, offsets)
        return rows.view(_ROWS_PER_DRAW, -1).T

    def estimate_drop(self, rows: Tensor, outputs: Tensor) -> DropEstimate:
        """Apply the margin perturbations of `rows` to the population. `outputs` are the noisy logits."""
        rows = rows.flatten()
        clean_margins = self._margins[rows]
        plus_margins = self._compute_noisy_margins(outputs[:, 0], rows)
        minus_margins = self._compute_noisy_margins(outputs[:, 1], rows)
        linear_terms = (plus_margins - minus_margins) / 2
        quadratic_terms = (plus_margins + minus_margins) / 2 - clean_margins
        rms_perturbation = linear_terms.square().mean().sqrt().clamp_min(1e-12)

        def scale_margins(margins: Tensor) -> Tensor:
            return (margins / rms_perturbation).clamp(-_MAX_SCALED_MARGIN, _MAX_SCALED_MARGIN)

        # Rows near the decision boundary are the most representative of those that flip.
        weights = torch.exp(-((clean_margins / rms_perturbation) ** 2) / (2 * _KERNEL_VARIANCE))
        weights = weights + _MIN_KERNEL_WEIGHT
        weights = weights / weights.sum()
        scaled_clean = scale_margins(clean_margins)
        centered = scaled_clean - weights @ scaled_clean
        slope = weights @ (centered * quadratic_terms) / (weights @ centered.square() + _SLOPE_RIDGE)

        def build_predictor(margins: Tensor) -> Callable[[float], Tensor]:
            """Return a map from a factor on the noise to the probability that each margin is positive."""
            shifts = quadratic_terms + slope * (scale_margins(margins)[:, None] - scaled_clean)

            def predict_accuracies(factor: float) -> Tensor:
                shifted = torch.add(margins[:, None], shifts, alpha=factor**2)
                bounds = factor * linear_terms
                correct_counts = (shifted > bounds).byte().add_(shifted > -bounds)
                return correct_counts.double() @ weights / 2

            return predict_accuracies

        clean_accuracy = (self._population_margins > 0).double().mean()
        predict_population = build_predictor(self._population_margins)

        def compute_drop(factor: float) -> float:
            return float(clean_accuracy - predict_population(factor).mean()) / self._metric_above_chance

        counted_accuracies = ((plus_margins > 0).double() + (minus_margins > 0)) / 2
        errors = build_predictor(clean_margins)(1.0) - counted_accuracies
        residuals = errors * self._importance_weights[rows] / self._metric_above_chance
        return DropEstimate(compute_drop, float(residuals.mean()), float(residuals.var()) / len(residuals))

    def _compute_noisy_margins(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Return the margins of `logits`, shaped (pairs, rows per draw, classes). NaN counts as wrong."""
        margins = self._task.compute_margins(logits.flatten(0, 1), self._labels[rows])
        return margins.nan_to_num(-_MAX_MARGIN, _MAX_MARGIN, -_MAX_MARGIN)


class TaskMetricEstimator(DropEstimator):
    """Compares the task's own metric on clean and noisy passes over the same rows.

    This suits tasks with many predictions per input, or with a continuous error. The drop is assumed to be
    quadratic in the noise level.

    Args:
        clean_metric: The metric without noise.
        labels: The labels of the rows that can be evaluated.
        compute_clean_outcomes: Maps indices of those rows to the task's outcomes without noise.
    """

    def __init__(
        self,
        task: Task,
        clean_metric: MetricSummary,
        labels: Tensor,
        compute_clean_outcomes: Callable[[Tensor], Tensor],
    ) -> None:
        _check_above_chance(clean_metric)
        self._task = task
        self._metric_above_chance = clean_metric.value - clean_metric.chance
        self._compute_clean_outcomes = compute_clean_outcomes
        self._row_count = len(labels)
        has_large_labels = labels[0].numel() > _MAX_SMALL_LABEL_SIZE
        self._rows_per_draw = _ROWS_PER_DRAW_LARGE_LABELS if has_large_labels else _ROWS_PER_DRAW_SMALL_LABELS

    def select_rows(self, evaluation_count: int, generator: torch.Generator) -> Tensor:
        """Sample rows uniformly, without replacement if there are enough."""
        count = _count_pairs(evaluation_count) * self._rows_per_draw
        rows = torch.randperm(max(count, self._row_count), generator=generator)[:count] % self._row_count
        return rows.view(-1, self._rows_per_draw)

    def reduce_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the task's outcomes, which are much smaller than dense logits."""
        return compute_device_outcomes(self._task, logits, labels)

    def estimate_drop(self, rows: Tensor, outputs: Tensor) -> DropEstimate:
        """Compare the metric of `outputs`, the noisy outcomes, with that of a clean pass over `rows`."""
        clean_value = self._compute_metric(self._compute_clean_outcomes(rows.flatten()))
        noisy_value = self._compute_metric(outputs.flatten(0, 2))
        return DropEstimate(
            lambda factor: factor**2 * (clean_value - noisy_value) / self._metric_above_chance
        )

    def _compute_metric(self, outcomes: Tensor) -> float:
        return self._task.compute_metric(self._task.compute_metric_state(outcomes)).value


class CustomMetricEstimator(DropEstimator):
    """Estimates the drop in a torchmetrics `metric` of probabilities and labels, even if lower is better.

    Args:
        logits: The clean logits of the rows that can be evaluated.
        labels: The labels of those rows.
        chance: The metric's value for random predictions.
    """

    def __init__(self, task: Task, logits: Tensor, labels: Tensor, metric: Metric, chance: float) -> None:
        self._task = task
        self._logits = logits
        self._labels = labels
        self._metric = deepcopy(metric).cpu()
        submetrics = [module for module in self._metric.modules() if isinstance(module, Metric)]
        for submetric in submetrics:  # every rank already has all the logits
            lightning_internals.disable_metric_sync(submetric)
        self._is_binary = isinstance(task, Multiclass) and any(
            base.__name__.startswith("Binary") for submetric in submetrics for base in type(submetric).__mro__
        )
        clean_value = self._compute_metric(logits, labels)
        self._metric_above_chance = clean_value - chance
        sign = -1 if metric.higher_is_better is False else 1
        if not sign * self._metric_above_chance > 0:
            raise AtChanceError(
                f"`metric` is {clean_value:.3g}, no better than its chance level of {chance}."
            )

    def select_rows(self, evaluation_count: int, generator: torch.Generator) -> Tensor:
        """Sample rows uniformly. This far exceeds `evaluation_count`, for lack of importance sampling."""
        rows = [
            torch.randperm(len(self._labels), generator=generator)[:_ROWS_PER_DRAW_CUSTOM_METRIC]
            for _ in range(_count_pairs(evaluation_count))
        ]
        return torch.stack(rows)

    def estimate_drop(self, rows: Tensor, outputs: Tensor) -> DropEstimate:
        """Extrapolate `outputs`, the noisy logits, to other noise levels, and evaluate the metric on them."""
        clean_logits = self._logits[rows]
        labels = self._labels[rows]
        linear_terms = (outputs[:, 0] - outputs[:, 1]) / 2
        quadratic_terms = outputs.mean(1) - clean_logits

        def sum_metric_over_pairs(logits: Tensor) -> float:
            return sum(map(self._compute_metric, logits, labels))

        clean_sum = sum_metric_over_pairs(clean_logits)

        def compute_drop(factor: float) -> float:
            noisy_sum = 0.0
            for sign in (1, -1):
                perturbations = (factor**2 * quadratic_terms + sign * factor * linear_terms).nan_to_num(0)
                noisy_sum += sum_metric_over_pairs(clean_logits + perturbations) / 2
            return (clean_sum - noisy_sum) / len(rows) / self._metric_above_chance

        return DropEstimate(compute_drop)

    def _compute_metric(self, logits: Tensor, labels: Tensor) -> float:
        probabilities = self._task.compute_probabilities(logits)
        self._metric.reset()
        self._metric.update(probabilities[:, 1] if self._is_binary else probabilities, labels)
        return float(self._metric.compute())


def compute_device_outcomes(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the task's outcomes, computed on the device of `logits`."""
    return task.compute_outcomes(logits, upload_tensor(labels, logits.device))


def _count_pairs(evaluation_count: int) -> int:
    return evaluation_count // (2 * _ROWS_PER_DRAW)


def _check_above_chance(metric: MetricSummary) -> None:
    if not metric.has_varied_labels:
        raise AtChanceError(
            "The labels are all alike, so the model cannot beat a constant prediction. Pass data with at "
            "least two distinct labels."
        )
    if not metric.is_above_chance:
        raise AtChanceError(
            f"The balanced accuracy or R² is {metric.value:.2f}, within three standard errors of chance, so "
            "there is no drop to calibrate. Train longer, or pass more labelled inputs."
        )


def _select_quantiles(values: Tensor, weights: Tensor, count: int, offsets: Tensor | float = 0.5) -> Tensor:
    """Return `count` elements of `values`, at the fractions (i + `offsets`) / `count` of the total weight."""
    cumulative_targets = (torch.arange(count, dtype=torch.float64) + offsets) / count * weights.sum()
    return values[torch.searchsorted(weights.cumsum(0), cumulative_targets).clamp_max(len(values) - 1)]
