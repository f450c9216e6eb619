"""Applying a model's dropout in eval mode, with reproducible masks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator
from lightning_noisegrad.fisher.attention import traceable_multi_head_attention

_CHANNEL_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout)
_ALPHA_DROPOUTS = (F.alpha_dropout, F.feature_alpha_dropout)
_RECURRENT_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SELU_SATURATION = -1.7580993408473766  # the limit of SELU at -∞, which alpha dropout assigns


class DropoutMode(TorchFunctionMode):
    """Enables functional, attention and recurrent dropout, with masks that are seeded by `draw`.

    All inputs of a batch share each mask, so a score does not depend on the batch. `mask_count` is the
    number of masks that the latest forward pass applied.
    """

    def __init__(self, draw: int, gaussian: bool) -> None:
        super().__init__()
        self._draw = draw
        self._gaussian = gaussian
        self._batch_size = 0
        self.mask_count = 0

    @contextmanager
    def enable_dropout(self, replica: nn.Module, inputs: Inputs) -> Iterator[None]:
        """Activate this mode for one forward pass of `replica` on `inputs`."""
        self._batch_size = len(inputs)
        self.mask_count = 0
        for module in replica.modules():
            # In eval mode, attention modules pass a dropout rate of 0 to the functions that are intercepted.
            module.training = type(module).__name__.endswith("Attention")
        with self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, *_CHANNEL_DROPOUTS, *_ALPHA_DROPOUTS):
            return self._apply_dropout(
                args[0], kwargs["p"], per_channel=func in _CHANNEL_DROPOUTS, is_alpha=func in _ALPHA_DROPOUTS
            )
        if func is F.multi_head_attention_forward:
            with self:
                return traceable_multi_head_attention(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._run_attention(*args, **kwargs)
        if func in _RECURRENT_FUNCTIONS:
            return self._run_recurrent(func, *args)
        return func(*args, **kwargs)

    def _apply_dropout(
        self, x: Tensor, rate: float, per_channel: bool = False, is_alpha: bool = False
    ) -> Tensor:
        if not 0 < rate < 1:
            return x
        keep_probability = 1 - rate
        mask = self._draw_mask(x, rate, per_channel)
        if is_alpha:
            std = math.sqrt(keep_probability * (1 + rate * _SELU_SATURATION**2))
            return ((x - _SELU_SATURATION) * mask + keep_probability * _SELU_SATURATION) / std
        return x * mask / keep_probability

    def _draw_mask(self, x: Tensor, rate: float, per_channel: bool) -> Tensor:
        """Return the next mask, which broadcasts to `x` and is the same for every input of the batch."""
        shape = list(x.shape)
        if per_channel:
            shape[2:] = [1] * (x.ndim - 2)
        repeat_count = 1
        if self._batch_size in shape:
            shape[shape.index(self._batch_size)] = 1
        elif shape[0] % self._batch_size == 0:  # the batch dimension is merged with the attention heads
            shape[0] //= self._batch_size
            repeat_count = self._batch_size

        self.mask_count += 1
        generator = create_generator("cpu", self._draw, self.mask_count)
        keep_probability = 1 - rate
        if self._gaussian:
            mask = torch.normal(
                keep_probability, math.sqrt(keep_probability * rate), shape, generator=generator
            )
        else:
            mask = torch.rand(shape, generator=generator) < keep_probability
        return torch.cat([mask.to(x)] * repeat_count)

    def _run_attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
        """Run `scaled_dot_product_attention` with this mode's mask on the attention weights."""
        options.update(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False))
        rate = options.pop("dropout_p", 0)
        if not rate:
            return F.scaled_dot_product_attention(query, key, value, **options)
        # With the identity as values, the output is the matrix of attention weights.
        identity = torch.eye(key.shape[-2]).to(value).expand(*key.shape[:-1], -1)
        attention_weights = F.scaled_dot_product_attention(query, key, identity, **options)
        if options.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return self._apply_dropout(attention_weights, rate) @ value

    def _run_recurrent(self, func: Any, x: Tensor, *args: Any) -> Any:
        """Run a multi-layer RNN layer by layer, with dropout in between. Packed sequences get no dropout."""
        is_packed = not isinstance(args[2], bool)  # that overload has one more leading argument
        if is_packed:
            return func(x, *args)
        initial_state, weights, has_biases, layer_count, rate, _, *options = args
        if layer_count == 1 or not rate:
            return func(x, *args)

        weights_per_layer = len(weights) // layer_count
        final_states = []
        for layer in range(layer_count):
            if func is torch.lstm:
                layer_state = [state.chunk(layer_count)[layer] for state in initial_state]
            else:
                layer_state = initial_state.chunk(layer_count)[layer]
            layer_weights = weights[layer * weights_per_layer : (layer + 1) * weights_per_layer]
            if layer > 0:
                x = self._apply_dropout(x, rate)
            x, *final_state = func(x, layer_state, layer_weights, has_biases, 1, 0.0, False, *options)
            final_states.append(final_state)
        return x, *map(torch.cat, zip(*final_states, strict=True))
