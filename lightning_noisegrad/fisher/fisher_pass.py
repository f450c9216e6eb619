"""The Fisher pass over any number of inputs, in chunks, by the fastest strategy that is exact."""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisegrad.data.columns import Table, concatenate_tables, move_table_to_cpu, select_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.errors import NoiseGradWarning, SetupError, check_no_nan, log_fallback
from lightning_noisegrad.fisher.recorder import UnsupportedStrategyError
from lightning_noisegrad.fisher.strategies import CHECK_FAILED_COLUMN, compute_by_class, compute_by_layer
from lightning_noisegrad.model.chunking import map_chunks
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.model.runner import ModelRunner
from lightning_noisegrad.tasks.task_runner import TaskRunner

ACTIVATION_COPIES = 2.7  # peak memory of the layers' inputs and gradients, measured on ResNets
_MIN_CPU_CHUNK_SIZE = 256  # recording a chunk has a fixed cost of about 0.5 ms per layer
_MAX_BATCH_SIZE_ATTEMPTS = 3
_BY_LAYER_FORWARD_PASSES = 5  # the cost of `compute_by_layer` for one input
# Errors by which autograd rejects a strategy, as opposed to errors in the model.
_AUTOGRAD_ERROR_PATTERN = re.compile(
    "derivative|differentia|does not require grad|not have been used in the graph|inplace|in-place|"
    "Saved-tensor hooks|vmap|Batching rule|BFloat16|same dtype|sparse",
    re.IGNORECASE,
)


def log_fisher_form(
    model: nn.Module,
    inputs: Any,
    *,
    forward: Forward | None = None,
    layers: Sequence[str] | None = None,
    task: str | None = None,
) -> Tensor:
    """Return the natural log of the Fisher form F = vᵀ𝔽v, v = -∂H/∂θ: one float64 per input, on the CPU.

    A higher value means a more unusual input. An exactly uniform prediction gives -inf.

    Args:
        model: A classifier. It runs in eval mode and is not modified.
        inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments.
        forward: Maps `(model, inputs)` to logits, if calling the model does not.
        layers: Module or parameter names that restrict θ. By default θ is every parameter.
        task: Required for "multilabel". Other tasks are inferred from the shape of the logits.

    >>> log_fisher_form(nn.Linear(4, 3), torch.randn(5, 4)).shape
    torch.Size([5])
    """
    batch = Inputs.from_value(inputs)
    if len(batch) == 0:
        return torch.empty(0, dtype=torch.float64)
    with TaskRunner.open(model, batch, forward, task=task) as runner:
        scores = FisherPass(runner, layers)(batch)["fisher"]
    return check_no_nan("fisher", scores)


def compute_fisher_chunk_size(runner: ModelRunner, inputs: Inputs) -> int:
    """Return how many rows like those of `inputs` the Fisher pass takes at a time."""
    activation_copies = ACTIVATION_COPIES * runner.get_autocast_memory_fraction(inputs)
    return runner.compute_chunk_size(inputs, activation_copies, _MIN_CPU_CHUNK_SIZE)


@dataclass
class FisherStrategyCache:
    """Which strategies work for one model, so that a run tries a failing strategy only once.

    Attributes:
        padded_batch_sizes: The batch size that passed the consistency check, by chunk size and row shapes.
        failure_reason: The first line of the error from the latest strategy that failed.
    """

    is_batched: bool = True
    has_second_derivatives: bool = True
    needs_full_precision: bool = False
    padded_batch_sizes: dict[Hashable, int] = field(default_factory=dict)
    failure_reason: str = ""
    has_warned: bool = False


@dataclass
class FisherPass:
    """Computes the Fisher form by the fastest of three strategies that works for the model.

    1. Batched, if every weight has a rule.
    2. One input at a time, where autograd's gradient of the weights without a rule is a per-sample gradient.
    3. One input and one class at a time, which needs only first derivatives.

    Attributes:
        layers: Module or parameter names that restrict θ, or None for all parameters.
        include_profile: Whether to add the per-layer columns of `compute_layer_profile`.
        pooling_hook: A `PassHook` with an extra first argument: a table to which it adds its columns.
        compute_logit_columns: Maps one chunk's logits and labels to further columns.
    """

    runner: TaskRunner
    layers: Sequence[str] | None = None
    include_profile: bool = False
    strategy_cache: FisherStrategyCache = field(default_factory=FisherStrategyCache)
    pooling_hook: Callable[..., Any] | None = None
    compute_logit_columns: Callable[[Tensor, Tensor | None], Table] = lambda logits, labels: {}

    def __post_init__(self) -> None:
        selected = self.runner.select_weights(self.layers)
        self._weights = {name: weight.detach().requires_grad_() for name, weight in selected.items()}

    def __call__(self, inputs: Inputs, labels: Tensor | None = None) -> Table:
        """Return a CPU table with one row per input: `fisher`, `gain` and any optional columns."""
        with self.runner.use_full_precision(self.strategy_cache.needs_full_precision):
            chunk_size = compute_fisher_chunk_size(self.runner, inputs)
        inputs = self.runner.move_to_device_if_fits(inputs)
        with self.runner.use_weights(self._weights), torch.enable_grad():
            table = self._score_in_chunks(inputs, labels, chunk_size, force_check=False)
            has_failed = table[CHECK_FAILED_COLUMN].bool()
            if has_failed.any():
                failed_labels = None if labels is None else labels[has_failed]
                retried = self._score_in_chunks(
                    inputs[has_failed], failed_labels, chunk_size, force_check=True
                )
                table = concatenate_tables([select_rows(table, ~has_failed), retried])
                original_order = has_failed.long().argsort(stable=True).argsort()
                table = select_rows(table, original_order)
        self._warn_if_slow()
        return table

    def _score_in_chunks(
        self, inputs: Inputs, labels: Tensor | None, chunk_size: int, force_check: bool
    ) -> Table:
        def score_slice(rows: slice) -> Table:
            table = self._score_chunk(inputs[rows], force_check)
            chunk_labels = None if labels is None else labels[rows]
            return self.compute_logit_columns(table.pop("logits"), chunk_labels) | table

        return move_table_to_cpu(concatenate_tables(map_chunks(score_slice, len(inputs), chunk_size)))

    def _score_chunk(self, inputs: Inputs, force_check: bool) -> Table:
        """Score `inputs` as one batch, else as one batch in float32, else one at a time."""
        cache = self.strategy_cache
        if cache.is_batched and len(inputs) > 1:
            table = self._try_batched(inputs, force_check)
            if table is not None:
                return table
            if self.runner.precision.is_mixed and not cache.needs_full_precision:
                log_fallback("The Fisher pass runs in float32", cache.failure_reason)
                cache.needs_full_precision = True
                return self._score_chunk(inputs, force_check=True)
            cache.is_batched = False
        tables = [self._score_single_input(inputs[index : index + 1]) for index in range(len(inputs))]
        return concatenate_tables(tables)

    def _try_batched(self, inputs: Inputs, force_check: bool) -> Table | None:
        """Score `inputs` as one batch, or return None if no attempted batch size works.

        The recorder identifies the batch dimension by its size, so rows are repeated until no other input
        axis has that size. Images are exempt, because their batch dimension stays first. Later attempts
        avoid the sizes of axes inside the model.

        Unless `force_check` is set, a batch size that has passed before defers its consistency check.
        """
        row_count = len(inputs)
        cache_key = (row_count, inputs.row_shapes)
        batch_sizes = self.strategy_cache.padded_batch_sizes
        verified_size = None if force_check else batch_sizes.get(cache_key)
        axis_sizes = {size for tensor in inputs.tensors if tensor.ndim < 4 for size in tensor.shape[1:]}
        candidates = (size for size in itertools.count(verified_size or row_count) if size not in axis_sizes)
        for batch_size in itertools.islice(candidates, _MAX_BATCH_SIZE_ATTEMPTS):
            padded = inputs.tile(math.ceil(batch_size / row_count))[:batch_size]
            table = self._try_by_layer(padded, check_now=batch_size != verified_size)
            if table is not None:
                batch_sizes[cache_key] = batch_size
                return select_rows(table, slice(row_count))
        return None

    def _score_single_input(self, row: Inputs) -> Table:
        cache = self.strategy_cache
        with self.runner.use_full_precision():
            if cache.has_second_derivatives:
                table = self._try_by_layer(row, check_now=True)
                if table is not None:
                    return table
            cache.has_second_derivatives = False
            try:
                return self._run_strategy(compute_by_class, row)
            except (RuntimeError, TypeError, SetupError) as error:
                error_type = SetupError if isinstance(error, SetupError) else RuntimeError
                message = f"{error}\nThe faster strategy had failed because {cache.failure_reason}."
                raise error_type(message) from error

    def _try_by_layer(self, inputs: Inputs, check_now: bool) -> Table | None:
        """Run `compute_by_layer`. Return None if it fails in a way that a slower strategy may avoid."""
        try:
            with self.runner.use_full_precision(self.strategy_cache.needs_full_precision):
                return self._run_strategy(partial(compute_by_layer, check_now=check_now), inputs)
        except RuntimeError as error:
            is_unsupported = isinstance(error, UnsupportedStrategyError | NotImplementedError)
            if not (is_unsupported or _AUTOGRAD_ERROR_PATTERN.search(str(error))):
                raise
            self.strategy_cache.failure_reason = str(error).partition("\n")[0].rstrip(".")
            return None

    def _run_strategy(self, strategy: Callable[..., Table], inputs: Inputs) -> Table:
        pooled_columns: Table = {}
        hooks = [partial(self.pooling_hook, pooled_columns)] if self.pooling_hook else []
        with self.runner.disable_tf32():
            table = strategy(self.runner, self._weights, inputs, self.include_profile, *hooks)
        return table | pooled_columns

    def _warn_if_slow(self) -> None:
        cache = self.strategy_cache
        if cache.has_warned or (cache.is_batched and cache.has_second_derivatives):
            return
        cache.has_warned = True
        if cache.has_second_derivatives:
            pass_count = _BY_LAYER_FORWARD_PASSES
        else:
            # One forward pass, and a backward pass at twice its cost for ĝ and for each class.
            pass_count = 1 + 2 * (self.runner.task.class_count + 1)
        warnings.warn(
            f"The Fisher form of this model is exact but slow, because {cache.failure_reason}. It is "
            f"computed for one input at a time, and each costs about {pass_count} unbatched forward passes.",
            NoiseGradWarning,
            stacklevel=3,
        )
