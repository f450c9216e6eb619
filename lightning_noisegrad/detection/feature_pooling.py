"""Recording the inputs of a few layers during a forward pass, pooled over their positions.

The code that runs inside the pass can be exported: no branch depends on a tensor's values or the batch size.
"""

import inspect
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_noisegrad.data.columns import Table, move_table_to_cpu
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.padding import (
    MaskLocation,
    compute_token_mask,
    find_mask_location,
    get_padding_mask,
)
from lightning_noisegrad.errors import require
from lightning_noisegrad.model.function_modes import disable_fast_paths
from lightning_noisegrad.model.introspection import get_padding_id
from lightning_noisegrad.model.precision import disable_autocast
from lightning_noisegrad.model.spatial_layers import CONVOLUTION_TYPES
from lightning_noisegrad.tasks.task_runner import TaskRunner
from lightning_noisegrad.torch_internals import disable_function_modes, tree_leaves

_POOLED_LAYER_TYPES = (*CONVOLUTION_TYPES, nn.Linear, nn.MultiheadAttention, nn.RNNBase)
_MAX_INTERMEDIATE_LAYERS = 8
_MAX_CHANNELS = 1024
_PROBE_BATCH_SIZE = 3
_BATCH_INDEPENDENCE_TOLERANCE = 0.02  # the distance between two L2-normalized means
_MEAN_ENERGY_FACTOR = 0.999  # below 1, so that rounding cannot make the variance over positions negative
_MIN_ENERGY = 1e-20
_MIN_NORM = 1e-12  # as in `F.normalize`
_MIN_RELATIVE_ROUGHNESS = 1e-4  # of the mean squared norm; above the rounding noise of bfloat16

# Hooks are shared by all threads, so the state of the running pass is thread-local. `start_pass` sets its
# `masks`, `is_packed`, `batch_size` and `table`.
_pass_state = threading.local()


@dataclass(frozen=True)
class FeaturePooling:
    """Adds two columns to a table for each of `layers`. Padded positions are excluded.

    `_mean:<layer>` is the L2-normalized mean of the layer's input over positions. `_size:<layer>` holds the
    log of that mean's squared norm and, if the input has positions, the log of the variance over them.

    With `has_texture`, the first layer is a convolution over images or volumes. The column `_texture` then
    holds the log of its input's variance over positions, and the log of its roughness: the mean squared
    difference between adjacent positions. Blur and noise change the roughness much more than the variance.

    The fields are stored in detector files.
    """

    layers: Mapping[str, int]  # the batch dimension of each layer's input
    padding: int | None  # the padding token id, for text without a mask
    mask: MaskLocation | None = None
    has_fast_paths: bool = True  # whether fused attention kernels could bypass the hooks
    has_texture: bool = False

    @classmethod
    def from_example(cls, runner: TaskRunner, example: Inputs) -> Self:
        """Select layers that are evenly spaced over the model's depth, and the last layer.

        A layer is eligible if, on a probe batch from `example`, its features do not depend on the batch.
        """
        model = runner.model
        padding_id = get_padding_id(model)
        mask_location = find_mask_location(example, list(inspect.signature(model.forward).parameters))
        probe = example[:_PROBE_BATCH_SIZE].tile(_PROBE_BATCH_SIZE)[:_PROBE_BATCH_SIZE]
        layer_inputs = _record_layer_inputs(runner, probe)

        batch_dims = {}
        for name, layer_input in layer_inputs.items():
            batch_dim = 0 if probe.is_packed else _infer_batch_dim(model.get_submodule(name), layer_input)
            if batch_dim is not None:
                batch_dims[name] = batch_dim
        eligible = cls(batch_dims, padding_id, mask_location)._find_batch_independent_layers(runner, probe)

        candidates = [
            name
            for name in eligible[:-1]
            if _get_channel_count(model.get_submodule(name), layer_inputs[name]) <= _MAX_CHANNELS
        ]
        selected_count = min(_MAX_INTERMEDIATE_LAYERS, len(candidates))
        indices = torch.linspace(0, len(candidates) - 1, selected_count).round().long().tolist()
        selected = [candidates[index] for index in indices] + eligible[-1:]
        has_attention = any(isinstance(module, nn.MultiheadAttention) for module in model.modules())
        has_texture = bool(selected) and _count_spatial_dims(model.get_submodule(selected[0])) >= 2
        layers = {name: batch_dims[name] for name in selected}
        return cls(layers, padding_id, mask_location, has_attention, has_texture)

    def compute_features(self, runner: TaskRunner, inputs: Inputs, allow_missing: bool = False) -> Table:
        """Run one forward pass, and return the pooled columns and the column `logits`."""
        table: Table = {}
        hook = partial(self.record_features, runner.model, table, allow_missing=allow_missing)
        logits = runner.compute_logits(inputs, hook)
        return {**table, "logits": logits}

    @contextmanager
    def record_features(
        self, model: nn.Module, table: Table, inputs: Inputs, allow_missing: bool = False
    ) -> Iterator[None]:
        """Add the pooled columns to `table` during one forward pass of `model` on `inputs`.

        Unless `allow_missing`, raise `SetupError` if the pass gives no features for one of the layers.
        """

        def record_untraced(*args: Any) -> None:
            with disable_function_modes(), torch.no_grad():  # tracers must see only the model's operations
                self.record_layer_input(*args)

        self.start_pass(inputs.tensor_tree, table)
        if inputs.is_packed:
            _pass_state.masks = inputs.packed_masks
            _pass_state.is_packed = True
        with (
            _register_pre_hooks(model, list(self.layers), record_untraced),
            disable_fast_paths(inputs) if self.has_fast_paths else nullcontext(),
        ):
            yield
        missing = [name for name in self.layers if f"_mean:{name}" not in table]
        require(
            allow_missing or not missing,
            f"These inputs skip layers whose features the score needs: {missing}. Use another score.",
        )

    def start_pass(self, inputs: Any, table: Table) -> Any:
        """Direct this thread's hooks to write to `table`, and return the batch size of `inputs`.

        The batch size is symbolic during export.
        """
        leaves = [inputs] if isinstance(inputs, Tensor) else tree_leaves(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        mask = get_padding_mask(inputs, self.mask) if self.mask else compute_token_mask(inputs, self.padding)
        _pass_state.masks = [] if mask is None else [mask]
        _pass_state.is_packed = False
        _pass_state.batch_size = tensors[0].shape[0]
        _pass_state.table = table
        return tensors[0].shape[0]

    def record_layer_input(self, name: str, layer: nn.Module, args: tuple) -> None:
        """Pool the input of the layer `name`. With `name` bound, this is a forward pre-hook."""
        has_texture = self.has_texture and name == next(iter(self.layers))
        x = args[0].detach() if torch.is_grad_enabled() else args[0]
        batch_dim = self.layers[name]
        with disable_autocast(x.device):
            _pool_layer_input(name, layer, x.movedim(batch_dim, 0) if batch_dim else x, has_texture)

    def _find_batch_independent_layers(self, runner: TaskRunner, probe: Inputs) -> list[str]:
        """Return the layers at which row 1 of `probe` has the same features in the batch as alone."""
        with runner.use_full_precision():
            batched = move_table_to_cpu(self.compute_features(runner, probe, allow_missing=True))
            single = move_table_to_cpu(self.compute_features(runner, probe[1:2], allow_missing=True))
        return [
            name
            for name in self.layers
            if _is_batch_independent(batched.get(f"_mean:{name}"), single.get(f"_mean:{name}"))
        ]


def _pool_layer_input(name: str, layer: nn.Module, x: Tensor, has_texture: bool) -> None:
    """Write the columns of the layer `name` to the running pass's table. `x` is batch-first."""
    if isinstance(layer, CONVOLUTION_TYPES):
        x = x.movedim(1, -1)
    if x.shape[0] != _pass_state.batch_size:  # windows or frames are folded into the batch dimension
        if x.shape[0] % _pass_state.batch_size:
            return
        x = x.unflatten(0, (_pass_state.batch_size, -1))
    if x.dtype not in (torch.float32, torch.float64):
        x = x.float()
    mask = next((mask for mask in _pass_state.masks if x.ndim == 3 and x.shape[:-1] == mask.shape), None)
    if mask is None and _pass_state.is_packed:  # without a matching mask, the padding cannot be excluded
        return

    mean, mean_square = _compute_moments(x, mask)
    norm = torch.linalg.vector_norm(mean, dim=1, keepdim=True)
    energies = norm * norm
    if mean_square is not None:
        variance = mean_square.sub(energies, alpha=_MEAN_ENERGY_FACTOR)
        energies = torch.cat([energies, variance], 1)
        if has_texture:
            roughness = _compute_roughness(x, _count_spatial_dims(layer))
            texture = torch.cat([variance, roughness.add(mean_square, alpha=_MIN_RELATIVE_ROUGHNESS)], 1)
            _pass_state.table["_texture"] = texture.clamp_min(_MIN_ENERGY).log().float()
    if mean.shape[1] > _MAX_CHANNELS:
        kernel_size = (mean.shape[1] + _MAX_CHANNELS - 1) // _MAX_CHANNELS
        mean = F.avg_pool1d(mean[:, None], kernel_size)[:, 0]
        norm = torch.linalg.vector_norm(mean, dim=1, keepdim=True)
    _pass_state.table[f"_mean:{name}"] = (mean / norm.clamp_min(_MIN_NORM)).float()
    _pass_state.table[f"_size:{name}"] = energies.clamp_min(_MIN_ENERGY).log().float()


def _compute_moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the mean over positions of `x`, shaped (batch, *positions, channels), and of its squared norm.

    The second result is None if `x` has no positions.
    """
    if x.ndim == 2:
        return x, None
    if mask is not None:
        weights = F.normalize(mask.to(x), 1, 1)[..., None]
        mean = (weights * x).sum(1)  # not a matrix product, which TF32 would round
        squared_norms = torch.linalg.vector_norm(x, dim=2, keepdim=True).square()
        return mean, (weights * squared_norms).sum(1)
    dims = list(range(1, x.ndim))
    position_count = math.prod(x.shape[1:-1])
    norm = torch.linalg.vector_norm(x, dim=dims).unsqueeze(1)
    return x.mean(dims[:-1]), norm * norm / position_count


def _compute_roughness(x: Tensor, spatial_dim_count: int) -> Tensor:
    """Return the squared differences between adjacent positions of `x`, summed and divided by the positions.

    `x` is shaped (batch, *positions, channels), and its last `spatial_dim_count` position dimensions count.
    """
    dims = list(range(1, x.ndim))
    norms = [torch.linalg.vector_norm(x.diff(dim=dim), dim=dims) for dim in dims[-1 - spatial_dim_count : -1]]
    return torch.stack(norms, 1).square().sum(1, keepdim=True) / math.prod(x.shape[1:-1])


def _count_spatial_dims(layer: nn.Module) -> int:
    return len(layer.kernel_size) if isinstance(layer, CONVOLUTION_TYPES) else 0


def _record_layer_inputs(runner: TaskRunner, probe: Inputs) -> dict[str, Tensor]:
    """Return the input of each poolable layer, in call order. Of layers with one input, the first is kept."""
    layer_inputs: dict[str, Tensor] = {}

    def record_input(name: str, _: nn.Module, args: tuple) -> None:
        if not (args and isinstance(args[0], Tensor)):
            return
        if not any(args[0] is recorded for recorded in layer_inputs.values()):
            layer_inputs[name] = args[0]

    names = [name for name, layer in runner.model.named_modules() if _is_poolable(layer)]
    with _register_pre_hooks(runner.model, names, record_input):
        runner.compute_logits(probe, disable_fast_paths)
    return layer_inputs


@contextmanager
def _register_pre_hooks(model: nn.Module, names: Sequence[str], hook: Any) -> Iterator[None]:
    """Call `hook(name, module, args)` before each of the submodules `names`, until the context exits."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(hook, name)))
        yield


def _is_poolable(layer: nn.Module) -> bool:
    # PyTorch Geometric defines its own `Linear`.
    return isinstance(layer, _POOLED_LAYER_TYPES) or type(layer).__name__ == "Linear"


def _infer_batch_dim(layer: nn.Module, x: Tensor) -> int | None:
    """Return the likely batch dimension of the layer's input `x` on the probe batch, or None."""
    if x.ndim < 2:
        return None
    if x.ndim == 2 and len(x) != _PROBE_BATCH_SIZE:  # packed rows, whose number may vary between inputs
        return None
    is_batch_first = len(x) % _PROBE_BATCH_SIZE == 0 and getattr(layer, "batch_first", True)
    batch_dim = 1 if x.ndim == 3 and not is_batch_first else 0
    return batch_dim if x.shape[batch_dim] % _PROBE_BATCH_SIZE == 0 else None


def _get_channel_count(layer: nn.Module, x: Tensor) -> int:
    return x.shape[1 if isinstance(layer, CONVOLUTION_TYPES) else -1]


def _is_batch_independent(batched: Tensor | None, single: Tensor | None) -> bool:
    if batched is None or single is None or batched.shape[1:] != single.shape[1:]:
        return False
    # The negated comparison accepts NaN, which is reported later with its true cause.
    return not (batched[1] - single[0]).norm() > _BATCH_INDEPENDENCE_TOLERANCE
