"""NoiseGrad's multiplicative weight noise: each element is multiplied by an independent η ~ N(1, σ²).

Draws are indexed and antithetic: draw 2k + 1 negates the noise of draw 2k, which cancels the first-order
error of a mean over draws.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.model.backend_flags import suppress_vmap_warnings
from lightning_noisegrad.model.chunking import is_out_of_memory
from lightning_noisegrad.model.function_modes import disable_fast_paths
from lightning_noisegrad.model.introspection import is_recurrent
from lightning_noisegrad.model.precision import MIN_MIXED_PRECISION_SIGMA
from lightning_noisegrad.model.runner import ModelRunner
from lightning_noisegrad.torch_internals import copy_tensors_in_place

_ALIGNMENT = 64  # in elements; cuDNN's fast kernels need aligned weights
_WINDOWS_PER_POOL = 128
_WINDOW_STRIDE = 131  # a prime, so that the shift between two windows does not match a layer's shape
_MAX_BATCHED_CPU_DRAW_BYTES = 2**21  # on a CPU, larger draws gain nothing from batching
# A CPU batches convolutions as slower grouped ones, which pays only while Python overhead dominates a layer.
_MAX_BATCHED_CPU_BYTES_PER_WEIGHT = 2**14
_VMAP_ERROR_PATTERN = re.compile(
    "vmap|functorch|Batching rule|Batched ?Tensor|doesn't have storage|torch.func", re.IGNORECASE
)


class WeightNoise:
    """Reproducible draws of noisy weights for `layers`, each computed from the clean weights.

    Sampling normals costs more than a forward pass on a few inputs, so draws are shifted windows into one
    pool of samples. Each window is exactly N(0, I), and no weight gets the same sample from two windows.
    """

    def __init__(self, runner: ModelRunner, seed: int, layers: Sequence[str] | None = None) -> None:
        self._runner = runner
        self._seed = seed
        self._weights = runner.select_weights(layers)
        weights = self._weights.values()
        aligned_sizes = [math.ceil(weight.numel() / _ALIGNMENT) * _ALIGNMENT for weight in weights]
        self._offsets = list(accumulate(aligned_sizes, initial=0))[:-1]
        self._flat_size = sum(aligned_sizes)
        # `empty_like` gives dense strides in the memory format that the model runs in.
        self._strides = [torch.empty_like(weight, device="meta").stride() for weight in weights]
        self._pool = torch.empty(0, dtype=runner.dtype, device=runner.device)
        self._pool_index = -1
        self._draw_buffer = self._pool.new_empty(0)  # (draws, flat size), allocated on first use
        self._views_by_draw_count: dict[int, dict[str, Tensor]] = {}  # of `_draw_buffer`
        self._supports_vmap = not (is_recurrent(runner.model) or runner.needs_autocast)

    @cached_property
    def _flat_clean_weights(self) -> Tensor:
        """All clean weights in one vector, so that a draw is a single operation."""
        flat = self._pool.new_zeros(self._flat_size)
        copy_tensors_in_place(list(self._to_weight_views(flat).values()), list(self._weights.values()))
        return flat

    def draw_weights(self, sigma: float, draws: range) -> dict[str, Tensor]:
        """Return the noisy weights by name, with a leading dimension if there are several `draws`.

        The tensors are views of a buffer that the next call overwrites.
        """
        clean = self._flat_clean_weights
        if len(self._draw_buffer) < len(draws):
            self._draw_buffer = clean.new_empty(len(draws), self._flat_size)
            self._views_by_draw_count.clear()
        for noisy, draw_index in zip(self._draw_buffer, draws, strict=False):
            pair_index, is_negated = divmod(draw_index, 2)
            scale = -sigma if is_negated else sigma
            torch.addcmul(clean, clean, self._get_normal_samples(pair_index), value=scale, out=noisy)
        if len(draws) not in self._views_by_draw_count:
            flat = self._draw_buffer[: len(draws)].squeeze(0)
            self._views_by_draw_count[len(draws)] = self._to_weight_views(flat)
        return self._views_by_draw_count[len(draws)]

    def map_draws[T](
        self,
        function: Callable[[Callable[..., Tensor], range], T],
        sigma: float,
        draws: range,
        draws_per_batch: int,
    ) -> Iterator[T]:
        """Yield `function(compute_logits, block)` for consecutive blocks of up to `draws_per_batch` draws.

        `compute_logits` splits its inputs into `len(block)` equal parts, and runs part k with the weights of
        draw `block[k]`. A block is halved if memory runs out, and has one draw if `vmap` rejects the model.
        """
        vmap_error: Exception | None = None
        while draws:
            block_size = draws_per_batch if self._supports_vmap else 1
            block = draws[:block_size]
            noisy_weights = self.draw_weights(sigma, block) if sigma else {}
            try:
                result = self._run_block(function, noisy_weights, sigma, block)
            except (RuntimeError, MemoryError) as error:
                if len(block) > 1 and is_out_of_memory(error):
                    draws_per_batch = len(block) // 2
                elif len(block) > 1 and _VMAP_ERROR_PATTERN.search(str(error)):
                    log_fallback("Noise draws run one at a time", error)
                    self._supports_vmap = False
                    vmap_error = error
                elif vmap_error is not None:
                    raise RuntimeError(f"{error}\nBatched draws had failed first: {vmap_error}") from error
                else:
                    raise
            else:
                yield result
                draws = draws[len(block) :]

    def compute_draws_per_batch(self, inputs: Inputs, activation_copies: float) -> int:
        """Return how many draws on `inputs` to run as one batch: several if kernel launches dominate.

        `activation_copies` is the computation's memory as a multiple of one forward pass's activations.
        """
        runner = self._runner
        activation_bytes = activation_copies * len(inputs) * runner.estimate_activation_bytes(inputs)
        weight_bytes = self._flat_size * runner.dtype.itemsize
        draw_bytes = activation_bytes + 2 * weight_bytes
        has_convolutions = any(weight.ndim > 2 for weight in runner.weights.values())
        max_cpu_draw_bytes = _MAX_BATCHED_CPU_DRAW_BYTES
        if has_convolutions:
            max_cpu_draw_bytes = _MAX_BATCHED_CPU_BYTES_PER_WEIGHT * len(runner.weights)
        if runner.device.type == "cpu" and draw_bytes > max_cpu_draw_bytes:
            return 1
        return max(1, int(runner.memory_budget_bytes / draw_bytes))

    def _run_block[T](
        self,
        function: Callable[[Callable[..., Tensor], range], T],
        noisy_weights: dict[str, Tensor],
        sigma: float,
        block: range,
    ) -> T:
        with self._runner.use_full_precision(0 < sigma < MIN_MIXED_PRECISION_SIGMA):
            if len(block) > 1 and sigma:
                return function(partial(self._compute_batched_logits, noisy_weights), block)
            with self._runner.use_weights(noisy_weights):
                return function(self._runner.compute_logits, block)

    def _compute_batched_logits(self, stacked_weights: dict[str, Tensor], inputs: Inputs) -> Tensor:
        runner = self._runner
        draw_count = len(next(iter(stacked_weights.values())))
        # `vmap` hides `requires_grad`, so attention would take its fused kernel, which has no derivative.
        has_attention = any(name.endswith("in_proj_weight") for name in runner.weights)
        hooks = [disable_fast_paths] if has_attention and torch.is_grad_enabled() else []

        def compute_draw_logits(weights: dict[str, Tensor], tensors: Sequence[Tensor]) -> Tensor:
            with runner.use_weights(weights):
                return runner.compute_logits(inputs.replace_tensors(tensors), *hooks)

        tensors = runner.prepare_inputs(inputs).tensors
        stacked_inputs = [tensor.unflatten(0, (draw_count, -1)) for tensor in tensors]
        with suppress_vmap_warnings:
            return torch.vmap(compute_draw_logits)(stacked_weights, stacked_inputs).flatten(0, 1)

    def _get_normal_samples(self, pair_index: int) -> Tensor:
        """Return the window of standard normals for one antithetic pair, sampling a new pool if needed."""
        pool_index, window_index = divmod(pair_index, _WINDOWS_PER_POOL)
        stride = min(self._flat_size, _WINDOW_STRIDE)
        if pool_index != self._pool_index:
            generator = create_generator(self._pool.device, self._seed, pool_index)
            pool_size = self._flat_size + stride * (_WINDOWS_PER_POOL - 1)
            self._pool = self._pool.new_empty(pool_size).normal_(generator=generator)
            self._pool_index = pool_index
        start = window_index * stride
        return self._pool[start : start + self._flat_size]

    def _to_weight_views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views of `flat`, which is (..., flat size), shaped (..., *weight.shape), by weight name."""
        leading_shape = flat.shape[:-1]
        leading_strides = flat.stride()[:-1]
        start = flat.storage_offset()
        layouts = zip(self._weights.items(), self._strides, self._offsets, strict=True)
        return {
            name: flat.as_strided(leading_shape + weight.shape, leading_strides + strides, start + offset)
            for (name, weight), strides, offset in layouts
        }
