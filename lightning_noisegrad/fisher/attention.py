"""Scaled dot-product attention with its VJP and JVP, computed for one block of queries at a time.

PyTorch's fused kernel has no second derivative, and its math kernel saves every (queries, keys) matrix.
"""

import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.torch_internals import compute_softmax_backward

# Up to this many keys per feature, the attention weights are no larger than the query, key, value and output.
_MAX_CACHED_KEYS_PER_FEATURE = 4
# The options of `F.multi_head_attention_forward` that need PyTorch's implementation, unless None or False.
_GENERAL_OPTIONS = (
    "need_weights",
    "attn_mask",
    "is_causal",
    "use_separate_proj_weight",
    "static_k",
    "static_v",
)


@dataclass
class BlockwiseAttention:
    """One attention call, linearized at `query`, `key` and `value`, each (..., positions, features).

    Attributes:
        bias: Added to the attention logits, shaped (..., queries, keys).
        bias_requires_grad: Whether `bias` is a fourth differentiable argument of the VJP and the JVP.
        block_bytes: The size limit for the attention weights of one block of queries.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float
    bias_requires_grad: bool
    block_bytes: int
    _cached_blocks: list[tuple[slice, Tensor]] = field(default_factory=list, init=False)

    def compute_output(self, *_: Tensor) -> Tensor:
        """Return the attention output. The arguments are ignored: the fields hold them, detached."""
        return F.scaled_dot_product_attention(
            self.query, self.key, self.value, self.bias, 0.0, self.is_causal, scale=self.scale
        )

    def compute_vjp(self, grad_output: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the query, key and value, and of the bias if it requires one."""
        query, key, value, grad_output = map(_flatten_batch, (self.query, self.key, self.value, grad_output))
        should_cache = key.shape[1] <= _MAX_CACHED_KEYS_PER_FEATURE * key.shape[2]
        grad_query_blocks = []
        grad_bias_blocks = []
        grad_key = torch.empty_like(key)
        grad_value = torch.empty_like(value)
        for block, probabilities in self._iterate_query_blocks():
            grad_block = grad_output[:, block]
            grad_logits = compute_softmax_backward(grad_block.bmm(value.mT), probabilities)
            grad_query_blocks.append(self._multiply_and_scale(grad_logits, key))
            beta = 1 if block.start else 0  # 0 ignores the uninitialized values
            grad_key.baddbmm_(grad_logits.mT, query[:, block], beta=beta, alpha=self.scale)
            grad_value.baddbmm_(probabilities.mT, grad_block, beta=beta)
            if self.bias_requires_grad:
                grad_bias_blocks.append(grad_logits)
            if should_cache:
                self._cached_blocks.append((block, probabilities))
        gradients = [_concatenate_blocks(grad_query_blocks), grad_key, grad_value]
        if grad_bias_blocks:
            gradients.append(_concatenate_blocks(grad_bias_blocks))
        return tuple(map(self._unflatten_batch, gradients))

    def compute_jvp(
        self,
        query_tangent: Tensor,
        key_tangent: Tensor,
        value_tangent: Tensor,
        bias_tangent: Tensor | None = None,
    ) -> Tensor:
        """Return the tangent of the attention output."""
        query, key, value = map(_flatten_batch, (self.query, self.key, self.value))
        tangents = (query_tangent, key_tangent, value_tangent)
        query_tangent, key_tangent, value_tangent = map(_flatten_batch, tangents)
        output_blocks = []
        for block, probabilities in self._cached_blocks or self._iterate_query_blocks():
            logit_tangent = self._multiply_and_scale(query_tangent[:, block], key.mT)
            logit_tangent.baddbmm_(query[:, block], key_tangent.mT, alpha=self.scale)
            if bias_tangent is not None:
                self._unflatten_batch(logit_tangent).add_(bias_tangent[..., block, :])
            # The Jacobian of softmax is symmetric, so its backward kernel also computes its JVP.
            output_tangent = compute_softmax_backward(logit_tangent, probabilities).bmm(value)
            output_blocks.append(output_tangent.baddbmm_(probabilities, value_tangent))
        self._cached_blocks.clear()
        return self._unflatten_batch(_concatenate_blocks(output_blocks))

    def _iterate_query_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block's slice of the queries and its attention weights, (batch, block size, keys)."""
        query, key = map(_flatten_batch, (self.query, self.key))
        bytes_per_query = key.shape[:2].numel() * query.itemsize
        block_size = max(1, self.block_bytes // bytes_per_query)
        for start in range(0, query.shape[1], block_size):
            block = slice(start, start + block_size)
            logits = self._multiply_and_scale(query[:, block], key.mT)
            if self.is_causal:
                is_future = logits.new_ones(logits.shape[-2:], dtype=torch.bool).triu_(start + 1)
                logits.masked_fill_(is_future, -torch.inf)
            if self.bias is None:
                yield block, logits.softmax(-1)
            else:
                self._unflatten_batch(logits).add_(self.bias[..., block, :])
                # A query whose keys are all masked gets zeros, as in PyTorch.
                yield block, logits.softmax(-1).nan_to_num_(0)

    def _multiply_and_scale(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `scale * left @ right`, computed by one kernel."""
        product = left.new_empty(*left.shape[:2], right.shape[2])
        return product.baddbmm_(left, right, beta=0, alpha=self.scale)

    def _unflatten_batch(self, tensor: Tensor) -> Tensor:
        return tensor.view(*self.query.shape[:-2], *tensor.shape[1:])


def _flatten_batch(tensor: Tensor) -> Tensor:
    """Reshape (..., positions, features) to (batch, positions, features)."""
    return tensor.reshape(-1, *tensor.shape[-2:])


def _concatenate_blocks(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


def is_plain_self_attention(batch_size: int, *args: Any, **options: Any) -> bool:
    """Return whether `apply_self_attention` supports these arguments of `F.multi_head_attention_forward`."""
    query, key, value, _, _, _, _, key_bias, _, adds_zeros, dropout, _, _ = args
    if not (query is key and key is value and query.ndim == 3 and query.shape[1] == batch_size):
        return False
    has_options = any(options[name] is not None and options[name] is not False for name in _GENERAL_OPTIONS)
    return not (has_options or key_bias is not None or adds_zeros or (dropout and options["training"]))


def apply_self_attention(*args: Any, key_padding_mask: Tensor | None, **_options: Any) -> tuple[Tensor, None]:
    """Compute `F.multi_head_attention_forward` on batch-first tensors, whose derivatives need fewer copies.

    The input and the output are (time, batch, features), and the output is contiguous, as in PyTorch.
    """
    query, _, _, _, head_count, in_weight, in_bias, _, _, _, _, out_weight, out_bias = args
    mask = None if key_padding_mask is None else key_padding_mask[:, None, None]
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask
    projections = F.linear(query.transpose(0, 1), in_weight, in_bias).unflatten(2, (3, head_count, -1))
    queries, keys, values = (projection.transpose(1, 2) for projection in projections.unbind(2))
    attended = F.scaled_dot_product_attention(queries, keys, values, mask)
    output = F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)
    return output.transpose(0, 1).contiguous(), None


def _copy_without_dispatch(function: Any) -> Any:
    """Return a copy of a `torch.nn.functional` function that runs its body under a `TorchFunctionMode`.

    The original dispatches the whole call to the mode, which then cannot see the operations inside it.
    """
    namespace = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


traceable_multi_head_attention = _copy_without_dispatch(F.multi_head_attention_forward)
