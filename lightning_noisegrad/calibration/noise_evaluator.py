"""Running the rounds of a calibration: new noise draws, each on a few rows, split across the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_noisegrad.calibration.drop_estimators import (
    AccuracyEstimator,
    CleanBaseline,
    CustomMetricEstimator,
    DropCurve,
    DropEstimate,
    DropEstimator,
    TaskMetricEstimator,
    compute_device_outcomes,
)
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import has_label
from lightning_noisegrad.data.rng import create_generator
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.errors import UnsupportedError, check_no_nan, require
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.input_noise import add_input_noise
from lightning_noisegrad.model.weight_noise import WeightNoise
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.task_runner import TaskRunner

LogitReducer = Callable[[Tensor, Tensor], Tensor]  # maps `(logits, labels)` to the values that are kept

# The number of inputs that are evaluated in a round of an accurate search, of a rough search, and in the
# round that measures the drop at the final noise level.
ROUND_EVALUATIONS = 320
ROUGH_ROUND_EVALUATIONS = 48
CHECK_ROUND_EVALUATIONS = 96

_MAX_RECOMPUTED_MARGINS = 256
_MAX_ROUGH_BASELINE_ROWS = 256
_BIAS_PRIOR_STD = 0.3  # of an estimated drop's relative bias
_BIAS_UPDATE_RATIO = 3  # only rounds whose drop is within this factor of the target update the bias
_MIN_RELATIVE_RESIDUAL_STD = 0.1
_MIN_BIAS_CORRECTION = 0.3


@dataclass(frozen=True)
class CalibrationConfig:
    """The validated options of `calibrate_sigma`, which documents them."""

    drop: float = 0.05
    input_noise: bool = False
    metric: Metric | None = None
    chance: float | None = None
    layers: Sequence[str] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require(
            0 < self.drop < 1, f"`drop` must be a fraction between 0 and 1, such as 0.05, not {self.drop}."
        )
        require(
            (self.metric is None) == (self.chance is None),
            "Pass `metric` and `chance` together: `chance` is the metric's value for random predictions.",
        )


def require_labels(sample: Sample) -> Tensor:
    """Return the labels of `sample`. Raise `UnsupportedError` if no row has one."""
    if sample.labels is None or not has_label(sample.labels).any():
        raise UnsupportedError(
            "Calibrating sigma needs labels, and none were found in the batches. Pass `unpack=`, which maps "
            "a batch to `(inputs, labels)`, or disable calibration and give the heatmaps a fixed `sigma=`."
        )
    return sample.labels


class NoiseEvaluator:
    """Estimates the drop on `sample` at given noise levels, with new draws in every round.

    Without a `baseline`, the constructor runs a clean pass over `sample`, or over at most
    `_MAX_ROUGH_BASELINE_ROWS` of its rows if `is_rough`.

    Attributes:
        evaluation_count: The number of inputs that the model has been run on, over all ranks.
        bias_statistics: The weighted sum of the estimator's relative residuals, and the sum of the weights.
    """

    def __init__(
        self,
        runner: TaskRunner,
        sample: Sample,
        config: CalibrationConfig,
        collective: Collective,
        baseline: CleanBaseline | None,
        is_rough: bool = False,
    ) -> None:
        self._runner = runner
        self._sample = sample
        self._config = config
        self._collective = collective
        self._next_draw = 0
        self.evaluation_count = 0
        self.bias_statistics = (0.0, 0.0)
        self._rows, self._estimator = self._create_estimator(baseline, is_rough)
        self._weight_noise = WeightNoise(runner, config.seed, config.layers)

    def run_round(self, sigma: float, input_sigma: float, factor: float, evaluation_count: int) -> DropCurve:
        """Evaluate about `evaluation_count` inputs at the noise levels `factor` * (`sigma`, `input_sigma`).

        Return the drop as a function of a further factor on those levels.
        """
        generator = create_generator("cpu", self._config.seed, self._next_draw, 0, 0)
        rows_by_pair = self._estimator.select_rows(evaluation_count, generator)
        rows_by_draw = self._rows[rows_by_pair].repeat_interleave(2, 0)
        draws = range(self._next_draw, self._next_draw + len(rows_by_draw))
        self._next_draw = draws.stop
        self.evaluation_count += rows_by_draw.numel()

        outputs = self._run_noisy_passes(rows_by_draw, draws, factor * sigma, factor * input_sigma)
        estimate = self._estimator.estimate_drop(
            rows_by_pair, outputs.unflatten(0, (len(rows_by_pair), 2, -1))
        )
        return self._correct_bias(estimate)

    def _create_estimator(
        self, baseline: CleanBaseline | None, is_rough: bool
    ) -> tuple[Tensor, DropEstimator]:
        """Return the rows of the sample that can be evaluated, and an estimator that indexes them from 0."""
        task = self._runner.task
        config = self._config
        labels = require_labels(self._sample)
        (rows,) = torch.where(has_label(labels))

        if config.metric is not None and config.chance is not None:
            require(
                not task.is_dense,
                f"`metric=` needs one row of outputs for each input, and the task {task.name!r} has outputs "
                "at each position. Omit `metric=`.",
            )
            rows, logits = _remove_nan_rows(rows, self._run_clean_pass(rows))
            return rows, CustomMetricEstimator(task, logits, labels[rows], config.metric, config.chance)
        if is_rough and baseline is None:
            order = torch.randperm(len(rows), generator=create_generator("cpu", config.seed))
            rows = rows[order[:_MAX_ROUGH_BASELINE_ROWS]]
        if not isinstance(task, Multiclass):
            return rows, self._create_task_metric_estimator(rows, labels, baseline)

        if baseline and self._sample.sample_hashes is not None:
            sample_margins = baseline.find_margins(self._sample.sample_hashes)
            if baseline.metric.is_above_chance and 2 * sample_margins[rows].isnan().sum() > len(rows):
                # Under random transforms, the inputs of the baseline differ from those of the sample.
                rows = _select_class_balanced_rows(rows, labels)
                recomputed = task.compute_margins(self._run_clean_pass(rows), labels[rows])
                sample_margins = sample_margins.index_put((rows,), recomputed)
            rows = rows[~sample_margins[rows].isnan()]
            margins = sample_margins[rows]
        else:
            rows, logits = _remove_nan_rows(rows, self._run_clean_pass(rows))
            margins = task.compute_margins(logits, labels[rows])
            metric = task.compute_metric(
                task.compute_metric_state(task.compute_outcomes(logits, labels[rows]))
            )
            baseline = CleanBaseline(metric, {"margin": margins, "label": labels[rows]})
        return rows, AccuracyEstimator(task, baseline, margins, labels[rows], config.drop)

    def _create_task_metric_estimator(
        self, rows: Tensor, labels: Tensor, baseline: CleanBaseline | None
    ) -> TaskMetricEstimator:
        task = self._runner.task

        def compute_clean_outcomes(indices: Tensor | slice) -> Tensor:
            return self._run_clean_pass(rows[indices], partial(compute_device_outcomes, task))

        if baseline:
            metric = baseline.metric
        else:
            metric = task.compute_metric(task.compute_metric_state(compute_clean_outcomes(slice(None))))
        return TaskMetricEstimator(task, metric, labels[rows], compute_clean_outcomes)

    def _run_clean_pass(self, rows: Tensor, reducer: LogitReducer = lambda logits, labels: logits) -> Tensor:
        """Return `reducer(logits, labels)` for the sample's `rows`, without noise."""
        run_group = partial(self._run_in_chunks, self._runner.compute_logits, reducer)

        def run_shard(shard: slice) -> Tensor:
            return self._sample[rows[shard]].map_labelled_groups(run_group)

        self.evaluation_count += len(rows)
        return torch.cat(self._collective.split_across_ranks(run_shard, len(rows)))

    def _run_noisy_passes(
        self, rows_by_draw: Tensor, draws: range, sigma: float, input_sigma: float
    ) -> Tensor:
        """Run each of `draws` on its rows, and return the reduced logits in the order of `rows_by_draw`."""
        selected = self._sample[rows_by_draw.flatten()].map_inputs(self._runner.move_to_device_if_fits)
        rows_per_draw = rows_by_draw.shape[1]

        def run_batch(compute_logits: Callable[..., Tensor], batched_draws: range) -> Tensor:
            start = rows_per_draw * (batched_draws.start - draws.start)
            batch = selected[start : start + rows_per_draw * len(batched_draws)]
            outputs = [
                self._run_noisy_group(compute_logits, batched_draws, input_sigma, inputs, labels)
                for inputs, labels in batch.list_labelled_groups()
            ]
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)[batch.inverse_permutation]

        def run_shard(shard: slice) -> Tensor:
            draws_per_batch = 1
            if len(selected.groups) == 1:  # inputs of different shapes cannot share a batch
                draws_per_batch = self._weight_noise.compute_draws_per_batch(
                    selected.first_group[:1], rows_per_draw
                )
            outputs = self._weight_noise.map_draws(run_batch, sigma, draws[shard], draws_per_batch)
            return torch.cat(list(outputs)).cpu()

        return torch.cat(self._collective.split_across_ranks(run_shard, len(draws)))

    def _run_noisy_group(
        self,
        compute_logits: Callable[..., Tensor],
        draws: range,
        input_sigma: float,
        inputs: Inputs,
        labels: Any,
    ) -> Tensor:
        """Return the reduced logits of `inputs`, whose k-th equal part belongs to the k-th of `draws`."""
        rows_per_draw = len(inputs) // len(draws)
        inputs = self._runner.prepare_inputs(inputs)
        if input_sigma:
            noisy_parts = []
            for index, draw in enumerate(draws):
                part = inputs[index * rows_per_draw : (index + 1) * rows_per_draw]
                noisy_parts.append(add_input_noise(part, input_sigma, draw, self._config.seed))
            inputs = Inputs.cat(noisy_parts)
        # Batched draws cannot be chunked. If they run out of memory, `map_draws` retries with fewer.
        if len(draws) > 1:
            return self._estimator.reduce_logits(compute_logits(inputs), labels)
        return self._run_in_chunks(compute_logits, self._estimator.reduce_logits, inputs, labels)

    def _run_in_chunks(
        self, compute_logits: Callable[..., Tensor], reducer: LogitReducer, inputs: Inputs, labels: Any
    ) -> Tensor:
        def run_chunk(chunk: Inputs, rows: slice) -> Tensor:
            return reducer(compute_logits(chunk), labels[rows])

        return torch.cat(self._runner.map_input_chunks(run_chunk, inputs))

    def _correct_bias(self, estimate: DropEstimate) -> DropCurve:
        """Update `bias_statistics` with `estimate`, and return its curve with the bias removed.

        The curve has a low variance but is biased. The counted drop is unbiased, so the mean residual over
        many rounds estimates that bias.
        """
        drop = estimate.curve(1.0)
        residual_sum, weight_sum = self.bias_statistics
        if self._config.drop / _BIAS_UPDATE_RATIO < drop < _BIAS_UPDATE_RATIO * self._config.drop:
            weight = drop**2 / max(estimate.residual_variance, (_MIN_RELATIVE_RESIDUAL_STD * drop) ** 2)
            residual_sum += weight * estimate.residual / drop
            weight_sum += weight
            self.bias_statistics = (residual_sum, weight_sum)
        correction = max(_MIN_BIAS_CORRECTION, 1 + residual_sum / (weight_sum + _BIAS_PRIOR_STD**-2))
        return lambda factor: correction * estimate.curve(factor)


def _select_class_balanced_rows(rows: Tensor, labels: Tensor) -> Tensor:
    """Return up to `_MAX_RECOMPUTED_MARGINS` of `rows`, preferring those of rare classes."""
    class_sizes = labels[rows].bincount()[labels[rows]]
    sort_keys = class_sizes * torch.arange(1, len(rows) + 1)
    return rows[sort_keys.argsort()[:_MAX_RECOMPUTED_MARGINS]]


def _remove_nan_rows(rows: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `rows` and `logits` without NaN. Raise `UndefinedError` if most rows have one."""
    max_logits = logits.flatten(1).amax(1)
    is_nan = max_logits.isnan()
    if 2 * is_nan.sum() > len(rows):
        check_no_nan("confidence", max_logits)
    return rows[~is_nan], logits[~is_nan]
