"""NoiseGrad (Bykov et al.): an explainer's mean over noisy weights and, optionally, noisy inputs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.attribution.differentiable_inputs import DifferentiableInputs
from lightning_noisegrad.attribution.explainers import BUILT_IN_EXPLAINERS
from lightning_noisegrad.attribution.external_explainers import check_explainer, resolve_explainer
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator, use_global_seed
from lightning_noisegrad.errors import NonFiniteError, require, require_positive
from lightning_noisegrad.model.chunking import map_chunks
from lightning_noisegrad.model.input_noise import add_input_noise
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.model.weight_noise import WeightNoise
from lightning_noisegrad.tasks.task_runner import TaskRunner

# These limits on one batch keep the memory from growing beyond that of 10 weight draws x 10 input draws.
_MAX_BATCHED_INPUT_DRAWS = 10
_MAX_BATCHED_WEIGHT_DRAWS = 32
_MAX_BATCHED_WEIGHT_DRAWS_WITH_INPUT_DRAWS = 10
_ACTIVATION_COPIES = 1.5  # the memory of a backward pass, relative to the forward activations
_MIN_DRAWS_FOR_PATH_OFFSETS = 8
_GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence


def noisegrad(
    model: nn.Module,
    inputs: Any,
    target: Any = None,
    *,
    sigma: float,
    draws: int = 24,
    input_sigma: float = 0.0,
    input_draws: int = 1,
    explainer: Any = "saliency",
    seed: int = 0,
    forward: Forward | None = None,
    layers: Sequence[str] | None = None,
    task: str | None = None,
) -> Any:
    """Return the mean of E(x + ξ, W ⊙ η) over η ~ N(1, sigma²) and ξ ~ N(0, input_sigma²).

    E is the `explainer`, and the result is shaped like `inputs`. With neither noise this is the plain
    explainer, with input noise alone SmoothGrad, with weight noise alone NoiseGrad, and with both
    NoiseGrad++. Integer inputs get no noise, and are attributed through their embeddings; those without any,
    such as masks, get zeros.

    Args:
        model: The model to explain. It runs in eval mode and is not modified.
        inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments.
        target: The class to explain, for all inputs or for each. By default the clean model's prediction.
        sigma: The standard deviation of the multiplicative weight noise.
        draws: The number of weight draws. They are antithetic pairs, so an even number is best.
        input_sigma: The standard deviation of the additive input noise, in the input's units.
        input_draws: The number of input draws for each weight draw. With `sigma=0` it is the total number
            of draws or, if it is left at 1, `draws` is.
        explainer: "saliency", "input_x_gradient", "integrated_gradients", "gradcam", a Captum class,
            `Captum(cls, **arguments)`, or a callable from `(model, inputs, target)` to attributions.
        seed: The seed of both noises. The global random state is not modified.
        forward: Maps `(model, inputs)` to logits, if calling the model does not.
        layers: Module or parameter names that the weight noise is limited to.
        task: Required for "multilabel" and "regression". Otherwise it is inferred from the logits' shape.

    >>> noisegrad(nn.Linear(4, 3), torch.randn(5, 4), sigma=0.1).shape
    torch.Size([5, 4])
    """
    config = NoiseGradConfig(sigma, draws, input_sigma, input_draws, explainer, seed, layers)
    batch = Inputs.from_value(inputs)
    require(len(batch) > 0, "There are no inputs to explain: `inputs` has 0 rows.")
    require(not batch.is_packed, "Graphs have no heatmaps: `inputs` must be tensors.")
    with TaskRunner.open(model, batch, forward, task=task) as runner:
        attributions = compute_attributions(runner, batch, target, config)
    on_input_devices = [
        attribution.to(tensor.device) for attribution, tensor in zip(attributions, batch.tensors, strict=True)
    ]
    return batch.replace_tensors(on_input_devices).value


@dataclass(frozen=True)
class NoiseGradConfig:
    """The validated options of `noisegrad`, which documents them."""

    sigma: float
    draws: int = 24
    input_sigma: float = 0.0
    input_draws: int = 1
    explainer: Any = "saliency"
    seed: int = 0
    layers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_explainer(self.explainer)
        require_positive(draws=self.draws, input_draws=self.input_draws)
        for name, value in (("sigma", self.sigma), ("input_sigma", self.input_sigma)):
            require(
                not hasattr(value, "sigma"),
                f"`{name}` must be a number, not a {type(value).__name__}. Pass the calibration's `.{name}`.",
            )
            require(0 <= value < float("inf"), f"`{name}` must be zero or positive, not {value}.")

    def remove_redundant_draws(self) -> NoiseGradConfig:
        """Return a copy without the draws that a noise level of zero would make identical.

        With input noise alone, the input draws become `draws`, since only those are antithetic pairs.
        """
        if self.sigma:
            return replace(self, input_draws=self.input_draws if self.input_sigma else 1)
        if not self.input_sigma:
            return replace(self, draws=1, input_draws=1)
        draws = self.draws if self.input_draws == 1 else self.input_draws
        return replace(self, draws=draws, input_draws=1)


def compute_attributions(
    runner: TaskRunner, inputs: Inputs, target: Any, config: NoiseGradConfig, with_gradcam: bool = False
) -> list[Tensor]:
    """Return the NoiseGrad attribution of each tensor of `inputs`, on the model's device.

    With `with_gradcam` and a model that has a spatial layer, the saliencies are followed by one Grad-CAM
    attribution for each tensor, from the same draws.
    """
    averager = _AttributionAverager(
        runner, runner.prepare_inputs(inputs), target, config.remove_redundant_draws(), with_gradcam
    )
    # Only external explainers draw from the global generators.
    is_built_in = isinstance(config.explainer, str)
    with nullcontext() if is_built_in else use_global_seed(config.seed, runner.device, draws_on_device=True):
        attributions = averager.compute_mean()
    if not all(attribution.isfinite().all() for attribution in attributions):
        raise NonFiniteError("The attributions are not finite. Look for NaN in the weights and the inputs.")
    return attributions


def build_targets(runner: TaskRunner, inputs: Inputs, target: Any) -> Inputs:
    """Return three tensors with a row for each input: the class to explain, the prediction and the row index.

    The prediction is the clean model's. For a dense task it selects the positions that are explained.
    """
    task = runner.task
    logits = runner.predict_in_chunks(inputs)
    predictions = task.predict_labels(logits)
    row_indices = torch.arange(len(inputs), device=logits.device)
    if target is None:
        return Inputs.from_value((task.select_target(logits), predictions, row_indices))

    classes = torch.as_tensor(target).flatten()
    require(
        len(classes) in (1, len(inputs)) and (classes == classes.long().clamp(0, task.class_count - 1)).all(),
        f"`target` must be one class index below {task.class_count}, or one for each of the {len(inputs)} "
        "inputs.",
    )
    classes = classes.to(logits.device, torch.long).expand(len(inputs))
    return Inputs.from_value((classes, predictions, row_indices))


class _AttributionAverager:
    """Averages attributions in nested loops over chunks of weight draws, of input draws and of rows."""

    def __init__(
        self, runner: TaskRunner, inputs: Inputs, target: Any, config: NoiseGradConfig, with_gradcam: bool
    ) -> None:
        self._runner = runner
        self._inputs = inputs
        self._config = config
        self._targets = build_targets(runner, inputs, target)
        self._chunk_size = runner.compute_chunk_size(inputs, _ACTIVATION_COPIES)
        self._differentiable = DifferentiableInputs(runner, inputs)
        self._explainer = resolve_explainer(config.explainer, self._differentiable, with_gradcam)
        self._weight_noise = WeightNoise(runner, config.seed, config.layers)
        self._first_path_offset = float(torch.rand((), generator=create_generator("cpu", config.seed)))

    def compute_mean(self) -> list[Tensor]:
        """Return the mean of the attributions over all weight draws and input draws."""
        config = self._config
        partial_sums = self._weight_noise.map_draws(
            self._sum_over_input_draws, config.sigma, range(config.draws), self._count_batched_weight_draws()
        )
        totals = reduce(_add_attributions, partial_sums)
        return [total / (config.draws * config.input_draws) for total in totals]

    def _count_batched_weight_draws(self) -> int:
        # Only the gradient explainers on floating-point inputs support batched weight draws.
        if self._explainer not in BUILT_IN_EXPLAINERS.values() or self._differentiable.has_embeddings:
            return 1
        input_draws = min(self._config.input_draws, _MAX_BATCHED_INPUT_DRAWS)
        limit = _MAX_BATCHED_WEIGHT_DRAWS if input_draws == 1 else _MAX_BATCHED_WEIGHT_DRAWS_WITH_INPUT_DRAWS
        within_budget = self._weight_noise.compute_draws_per_batch(
            self._inputs, _ACTIVATION_COPIES * input_draws
        )
        return min(within_budget, limit)

    def _sum_over_input_draws(
        self, compute_logits: Callable[..., Tensor], weight_draws: range
    ) -> list[Tensor]:
        input_draws = range(self._config.input_draws)
        partial_sums = (
            self._sum_batch(
                compute_logits, weight_draws, input_draws[start : start + _MAX_BATCHED_INPUT_DRAWS]
            )
            for start in input_draws[::_MAX_BATCHED_INPUT_DRAWS]
        )
        return reduce(_add_attributions, partial_sums)

    def _sum_batch(
        self, compute_logits: Callable[..., Tensor], weight_draws: range, input_draws: range
    ) -> list[Tensor]:
        """Return the sum of the attributions over every combination of `weight_draws` and `input_draws`."""
        copy_count = len(weight_draws) * len(input_draws)
        inputs = Inputs.cat([self._draw_noisy_inputs(draw, input_draws) for draw in weight_draws])
        targets = self._targets.tile(copy_count)
        path_offsets = self._compute_path_offsets(weight_draws, input_draws)
        # Batched weight draws are matched to rows by position, so the rows cannot be split or repeated.
        has_batched_weights = len(weight_draws) > 1

        def attribute_rows(rows: slice) -> list[Tensor]:
            chunk = inputs[rows]
            chunk_offsets = None if path_offsets is None else path_offsets[rows]
            max_copies = 1 if has_batched_weights else max(1, self._chunk_size // len(chunk))
            return self._differentiable.attribute_inputs(
                self._explainer, compute_logits, chunk, targets[rows], chunk_offsets, max_copies
            )

        if has_batched_weights:
            chunks = [attribute_rows(slice(None))]
        else:
            chunks = map_chunks(attribute_rows, len(inputs), self._chunk_size)
        maps = chunks[0] if len(chunks) == 1 else [torch.cat(parts) for parts in zip(*chunks, strict=True)]
        if copy_count == 1:
            return maps
        return [attribution.unflatten(0, (copy_count, -1)).sum(0) for attribution in maps]

    def _draw_noisy_inputs(self, weight_draw: int, input_draws: range) -> Inputs:
        config = self._config
        inputs = self._inputs.tile(len(input_draws))
        if not config.input_sigma:
            return inputs
        return add_input_noise(inputs, config.input_sigma, weight_draw, config.seed, input_draws.start)

    def _compute_path_offsets(self, weight_draws: range, input_draws: range) -> Tensor | None:
        """Return `ExplainerInput.path_offsets` for the rows of one batch."""
        config = self._config
        total_draws = config.draws * config.input_draws
        if config.explainer != "integrated_gradients" or total_draws < _MIN_DRAWS_FOR_PATH_OFFSETS:
            return None
        draw_indices = [outer * config.input_draws + inner for outer in weight_draws for inner in input_draws]
        offsets = [(self._first_path_offset + index * _GOLDEN_RATIO_FRACTION) % 1 for index in draw_indices]
        offset_tensor = torch.tensor(offsets, dtype=self._runner.dtype, device=self._runner.device)
        return offset_tensor.repeat_interleave(len(self._inputs))


def _add_attributions(totals: list[Tensor], attributions: list[Tensor]) -> list[Tensor]:
    return [total + attribution for total, attribution in zip(totals, attributions, strict=True)]
