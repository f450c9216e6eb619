"""Searching for the noise level that removes a given fraction of the accuracy above chance.

With the default fraction this is the 5% rule of Bykov et al.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from lightning_noisegrad.adapter.adapter_inference import infer_adapter_from_batches
from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.adapter.options import AdapterOptions
from lightning_noisegrad.calibration.drop_estimators import CleanBaseline, DropCurve
from lightning_noisegrad.calibration.noise_evaluator import (
    CHECK_ROUND_EVALUATIONS,
    ROUGH_ROUND_EVALUATIONS,
    ROUND_EVALUATIONS,
    CalibrationConfig,
    NoiseEvaluator,
    require_labels,
)
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.reservoir import Reservoir, build_sample_from_rows
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.errors import UndefinedError, require
from lightning_noisegrad.model.distributed import Collective
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.tasks.task_runner import TaskRunner

CALIBRATION_SAMPLE_SIZE = 2000
_CHECK_SAMPLE_SIZE = 16

_INITIAL_SIGMA = 0.1
_INITIAL_RELATIVE_INPUT_SIGMA = 0.2  # of the inputs' standard deviation

# Relative to a round's noise level: the factors at which its curve is evaluated, and the candidates for the
# next level.
_CURVE_FACTORS = np.geomspace(1 / 4, 4, 9)
_CANDIDATE_FACTORS = np.geomspace(1 / 4, 4, 281)
_KERNEL_BANDWIDTH = math.log(1.8)  # the log distance from a round's level at which its weight is halved

# The search ends when the weights of the rounds at its solution add up to one of these.
_REQUIRED_WEIGHT = 3.2
_ROUGH_REQUIRED_WEIGHT = 0.4
_RELAXED_REQUIRED_WEIGHT = 0.5  # the upper limit from round `_ROUNDS_BEFORE_RELAXING` on
_ROUNDS_BEFORE_RELAXING = 8
_MAX_ROUNDS = 15

# For a warm start from an earlier `Calibration`.
_WARM_START_WEIGHT = 0.3  # relative to that of one round
_WARM_START_EXPONENT = 0.15  # damps the correction by the last measured drop, which is noisy
_MAX_WARM_START_RATIO = 2
_BIAS_DECAY = 0.3


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate_sigma`.

    Attributes:
        sigma: The standard deviation of the multiplicative weight noise.
        drop: The relative drop in accuracy above chance at these noise levels, measured on new draws.
        input_sigma: The standard deviation of the additive input noise.
        evaluations: The number of inputs that the model was run on.
        evidence: For a warm start: the weighted sum of the estimator's relative residuals, and the sum of
            the weights.
        round_weight: The sum of the rounds' kernel weights at `sigma`, times their `round_scale`.
    """

    sigma: float
    drop: float
    input_sigma: float = 0.0
    evaluations: int = 0
    evidence: tuple[float, float] = field(default=(0.0, 0.0), repr=False)
    round_weight: float = field(default=0.0, repr=False)


def calibrate_sigma(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    drop: float = 0.05,
    seed: int = 0,
    start: Calibration | None = None,
    input_noise: bool = False,
    metric: Metric | None = None,
    chance: float | None = None,
    layers: Sequence[str] | None = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    task: str | None = None,
) -> Calibration:
    """Find σ such that 1 - (accuracy(σ) - chance) / (accuracy(0) - chance) equals `drop`.

    Accuracy is balanced over classes, or is R² for a regression. It is measured on up to 2,000 inputs that
    are sampled from all of `batches`.

    Args:
        start: An earlier result for similar weights, which shortens the search.
        input_noise: Also find `input_sigma`, for NoiseGrad++. The two noises contribute equally to `drop`.
        metric: A torchmetrics metric to use instead of accuracy.
        chance: The value of `metric` for random predictions.
        layers: Module or parameter names that the weight noise is limited to.
        forward: Maps `(model, inputs)` to logits, if calling the model does not.
        unpack: Maps a batch to `(inputs, labels)`, if they cannot be inferred from its structure.
        task: The kind of output, if it cannot be inferred from the first batch's labels.

    Raises:
        UndefinedError: The model is at chance, or its logits are NaN.
    """
    config = CalibrationConfig(drop, input_noise, metric, chance, layers, seed)
    options = AdapterOptions(unpack, forward, task)
    adapter, first_batch, remaining_batches = infer_adapter_from_batches(model, batches, options)
    require(
        adapter.task.is_prediction, f"{adapter.fallback_reason} There is no accuracy to calibrate sigma by."
    )

    output_spec = adapter.output_spec
    reservoir = Reservoir(CALIBRATION_SAMPLE_SIZE, adapter.task.class_count)
    for batch in chain([first_batch], remaining_batches):
        inputs, labels = adapter.read_batch(batch)
        if labels is not None:
            output_spec = replace(output_spec, task=output_spec.task.update_from_labels(labels))
            labels = output_spec.convert_labels(labels)
        reservoir.add_batch(inputs, labels, hash_rows(inputs), torch.arange(len(inputs)))
    # The extra rows of rare classes would bias a metric that is not balanced over classes.
    sample = build_sample_from_rows([row for row in reservoir.rows if metric is None or not row.is_extra])

    example, _ = adapter.read_batch(first_batch)
    with adapter.open_runner(model, example) as runner:
        return calibrate_noise_levels(runner, sample, config, start, Collective())


def calibrate_noise_levels(
    runner: TaskRunner,
    sample: Sample,
    config: CalibrationConfig,
    start: Calibration | None,
    collective: Collective,
    baseline: CleanBaseline | None = None,
    is_rough: bool = False,
    round_scale: int = 1,
) -> Calibration:
    """Return the noise levels at which the drop on `sample` is `config.drop`.

    Args:
        start: An earlier result to warm-start from.
        baseline: The results of the model without noise, which make a clean pass unnecessary.
        is_rough: Only track σ with a few draws, and do not measure the drop again at the result.
        round_scale: A factor on the number of draws in each round.
    """
    evaluator = NoiseEvaluator(runner, sample, config, collective, baseline, is_rough)
    sigma, input_sigma = _compute_initial_levels(config, start)
    if start:
        evaluator.bias_statistics = (_BIAS_DECAY * start.evidence[0], _BIAS_DECAY * start.evidence[1])
    evaluation_count = ROUGH_ROUND_EVALUATIONS if is_rough else ROUND_EVALUATIONS
    run_round = partial(evaluator.run_round, evaluation_count=round_scale * evaluation_count)

    float_inputs = [tensor for tensor in sample.first_group.tensors if tensor.is_floating_point()]
    if config.input_noise and float_inputs and not (is_rough and input_sigma):
        # Fix the ratio of the two levels, so that each alone causes half of the drop.
        if not input_sigma:
            input_sigma = _INITIAL_RELATIVE_INPUT_SIGMA * float(float_inputs[0].float().nan_to_num().std())
        half_drop = config.drop / 2
        sigma *= _search_noise_factor(partial(run_round, sigma, 0.0), half_drop, _ROUGH_REQUIRED_WEIGHT, 0)[0]
        input_sigma *= _search_noise_factor(
            partial(run_round, 0.0, input_sigma), half_drop, _ROUGH_REQUIRED_WEIGHT, 0
        )[0]

    factor, drop, round_weight = _search_noise_factor(
        partial(run_round, sigma, input_sigma),
        config.drop,
        required_weight=_ROUGH_REQUIRED_WEIGHT if is_rough else _REQUIRED_WEIGHT,
        prior_weight=_WARM_START_WEIGHT / round_scale if start else 0.0,
    )
    if not is_rough:
        curve = evaluator.run_round(sigma, input_sigma, factor, CHECK_ROUND_EVALUATIONS)
        drop = curve(1.0)
    return Calibration(
        factor * sigma,
        drop,
        factor * input_sigma,
        evaluator.evaluation_count,
        evaluator.bias_statistics,
        round_scale * round_weight,
    )


def check_calibration(runner: TaskRunner, sample: Sample, config: CalibrationConfig) -> None:
    """Raise `SetupError` if `config` does not fit the model, or if `sample` has no labels."""
    runner.select_weights(config.layers)
    require_labels(sample)
    if config.metric is not None:  # the constructor evaluates the metric
        NoiseEvaluator(runner, sample[:_CHECK_SAMPLE_SIZE], config, Collective(), None)


def _compute_initial_levels(config: CalibrationConfig, start: Calibration | None) -> tuple[float, float]:
    """Return `(sigma, input_sigma)`: the defaults, or those of `start` corrected by its measured drop."""
    if start is None:
        return _INITIAL_SIGMA, 0.0
    drop_ratio = config.drop / max(start.drop, 1e-9)
    drop_ratio = min(_MAX_WARM_START_RATIO, max(1 / _MAX_WARM_START_RATIO, drop_ratio))
    correction = drop_ratio**_WARM_START_EXPONENT
    input_sigma = correction * start.input_sigma if config.input_noise else 0.0
    return correction * start.sigma, input_sigma


class _Round(NamedTuple):
    factor: float  # on the initial noise level
    weight: float
    drops: np.ndarray  # at `factor * _CURVE_FACTORS`


def _search_noise_factor(
    run_round: Callable[[float], DropCurve], target_drop: float, required_weight: float, prior_weight: float
) -> tuple[float, float, float]:
    """Return the factor that causes `target_drop`, the last round's drop at it, and the rounds' weight at it.

    The curves of all rounds are averaged with a kernel over the log of the factor.

    Args:
        run_round: Evaluates a factor, and returns the drop as a function of a further factor.
        required_weight: The total kernel weight of the rounds that is needed at the result.
        prior_weight: The weight of a quadratic prior curve that reaches `target_drop` at factor 1.
    """
    factor = 1.0
    rounds = [_Round(factor, prior_weight, target_drop * _CURVE_FACTORS**2)]
    for round_number in range(1, _MAX_ROUNDS + 1):
        curve = run_round(factor)
        rounds.append(_Round(factor, 1.0, np.array([curve(x) for x in _CURVE_FACTORS.tolist()])))

        candidates = factor * _CANDIDATE_FACTORS
        weights = []
        drops = []
        for past in rounds:
            ratios = candidates / past.factor
            weights.append(past.weight / (1 + (np.log(ratios) / _KERNEL_BANDWIDTH) ** 4))
            drops.append(np.interp(ratios**2, _CURVE_FACTORS**2, past.drops))
        reaches_target = np.average(drops, 0, np.array(weights)) >= target_drop
        index = int(reaches_target.argmax()) if reaches_target.any() else -1
        factor = float(candidates[index])

        if round_number >= _ROUNDS_BEFORE_RELAXING:
            required_weight = min(_RELAXED_REQUIRED_WEIGHT, required_weight)
        round_weight = float(np.array(weights)[1:, index].sum())  # the prior does not count
        if round_weight >= required_weight:
            return factor, curve(factor / rounds[-1].factor), round_weight
    raise UndefinedError(
        f"No noise level was found with a drop of {target_drop:.0%} in {_MAX_ROUNDS} rounds; the last one "
        f"had a drop of {curve(1):.1%}."
    )
