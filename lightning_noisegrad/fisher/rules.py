"""One rule for each PyTorch operation that combines weights with data.

A rule takes the recorder and then the operation's own arguments, under PyTorch's parameter names. It returns
the operation's result, computed with detached weights and passed through `Recorder.record_layer`, or None to
leave the call to autograd. Inside `with recorder:` it can instead decompose the call into other operations.

The functions of `torch.nn.functional` that are written in Python pass all of their arguments to the mode, so
their rules need no defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.fisher.attention import (
    BlockwiseAttention,
    apply_self_attention,
    is_plain_self_attention,
    traceable_multi_head_attention,
)
from lightning_noisegrad.fisher.convolution import ConvolutionGeometry, ConvolutionTerm, Size, expand_to_axes
from lightning_noisegrad.fisher.folding import FoldableConvolution, is_folding_faster
from lightning_noisegrad.fisher.jacobians import (
    IDENTITY_JACOBIAN,
    Jacobian,
    build_layer_norm_jacobian,
    build_linear_jacobian,
    build_scaling_jacobian,
    call_linearized,
)
from lightning_noisegrad.fisher.recorder import BatchLayout, Recorder
from lightning_noisegrad.fisher.recurrent import (
    apply_gru_cell,
    apply_lstm_cell,
    apply_rnn_cell,
    record_recurrent,
)
from lightning_noisegrad.fisher.weight_terms import DenseTerm, ElementwiseTerm, LookupTerm, WeightTerm
from lightning_noisegrad.torch_internals import override_attribute

Rule = Callable[..., Any]

_ATTENTION_BLOCKS_PER_BUDGET = 32  # one block of attention weights may use 1/32 of the memory budget

RULES: dict[Any, Rule] = {
    torch.lstm: partial(record_recurrent, apply_lstm_cell),
    torch.gru: partial(record_recurrent, apply_gru_cell),
    torch.rnn_tanh: partial(record_recurrent, partial(apply_rnn_cell, torch.tanh)),
    torch.rnn_relu: partial(record_recurrent, partial(apply_rnn_cell, torch.relu)),
}


def register_rule(*operations: Any) -> Callable[[Rule], Rule]:
    """Return a decorator that adds a function to `RULES` as the rule for each of `operations`."""

    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, rule))
        return rule

    return add_rule


@register_rule(F.linear)
def record_linear(
    recorder: Recorder, input: Tensor, weight: Tensor, bias: Tensor | None = None, is_transposed: bool = False
) -> Tensor | None:
    """Record `input @ weight.T + bias`, or `input @ weight + bias` if `is_transposed`."""
    layout = recorder.infer_batch_layout(input, range(input.ndim - 1))
    if layout is None or weight.ndim != 2 or not recorder.can_detach(weight, bias):
        return None
    input = recorder.to_autocast_dtype(input)
    saved_input = recorder.save_tensor(input)
    matrix = recorder.to_autocast_dtype(weight.detach())
    if is_transposed:
        matrix = matrix.T
    layer_input = layout.split_batch(saved_input)
    output = F.linear(saved_input.contiguous(), matrix, _detach_optional(bias))
    terms = [DenseTerm(weight, layer_input, is_transposed), *_build_elementwise_terms(bias)]
    return recorder.record_layer(input, output, build_linear_jacobian(matrix), layout, terms, layer_input)


@register_rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
def record_matmul(recorder: Recorder, input: Tensor, other: Tensor) -> Tensor | None:
    """Record a product whose right operand is a weight matrix or vector."""
    if not recorder.is_weight(other):
        return None
    if other.ndim == 1 and input.ndim > 1:
        with recorder:
            return (input * other).sum(-1)
    return record_linear(recorder, input, other, is_transposed=True)


@register_rule(torch.addmm)
def record_addmm(
    recorder: Recorder, input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any
) -> Tensor | None:
    """Record a linear layer with the bias vector `input`. `alpha` and `beta` are not supported."""
    if options or input.ndim != 1:
        return None
    return record_linear(recorder, mat1, weight=mat2, bias=input, is_transposed=True)


@register_rule(F.conv1d, F.conv2d, F.conv3d)
def record_convolution(
    recorder: Recorder,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor | None:
    """Record a convolution. `padding="same"` may be asymmetric, so it is applied to the input first."""
    spatial_ndim = weight.ndim - 2
    dilation = expand_to_axes(dilation, spatial_ndim)
    if padding == "same":
        totals = [spacing * (size - 1) for spacing, size in zip(dilation, weight.shape[2:], strict=True)]
        input = F.pad(input, [pad for total in totals[::-1] for pad in (total // 2, total - total // 2)])
    geometry = ConvolutionGeometry(
        stride=expand_to_axes(stride, spatial_ndim),
        padding=expand_to_axes(0 if isinstance(padding, str) else padding, spatial_ndim),
        dilation=dilation,
        transposed=False,
        output_padding=(0,) * spatial_ndim,
        groups=groups,
    )
    return _record_general_convolution(recorder, input, weight, bias, geometry)


@register_rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def record_transposed_convolution(
    recorder: Recorder,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor | None:
    """Record a transposed convolution."""
    spatial_ndim = weight.ndim - 2
    geometry = ConvolutionGeometry(
        stride=expand_to_axes(stride, spatial_ndim),
        padding=expand_to_axes(padding, spatial_ndim),
        dilation=expand_to_axes(dilation, spatial_ndim),
        transposed=True,
        output_padding=expand_to_axes(output_padding, spatial_ndim),
        groups=groups,
    )
    return _record_general_convolution(recorder, input, weight, bias, geometry)


def _record_general_convolution(
    recorder: Recorder,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: ConvolutionGeometry,
    output: Tensor | None = None,
) -> Tensor | None:
    """Record a convolution. `output` is its detached result, if that is already known."""
    layout = recorder.infer_batch_layout(input, [0])
    if layout is None or input.ndim != weight.ndim or not recorder.can_detach(weight, bias):
        return None
    spatial_ndim = weight.ndim - 2
    input = recorder.to_autocast_dtype(input)
    saved_input = recorder.save_tensor(input)
    kernel = recorder.to_autocast_dtype(weight.detach())
    detached_bias = None if bias is None else recorder.to_autocast_dtype(bias.detach())
    jacobian = Jacobian(
        vjp=lambda grad_output: geometry.compute_input_gradient(grad_output, saved_input, kernel),
        add_jvp=lambda tangent, total: geometry.apply_convolution(tangent, kernel).add_(total),
    )
    layer_input = layout.split_batch(saved_input)
    terms = [ConvolutionTerm(weight, layer_input, geometry), *_build_elementwise_terms(bias, spatial_ndim)]
    if output is not None:
        return recorder.record_layer(input, output, jacobian, layout, terms, layer_input, spatial_ndim)
    output = geometry.apply_convolution(saved_input, kernel, detached_bias)
    output = recorder.record_layer(input, output, jacobian, layout, terms, layer_input, spatial_ndim)
    if recorder.allows_folding and is_folding_faster(weight, geometry, output):
        recorder.last_convolution = FoldableConvolution(input, weight, bias, geometry, output)
    return output


@register_rule(F.batch_norm)
def record_batch_norm(
    recorder: Recorder,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    **options: Any,
) -> Tensor | None:
    """Record an affine batch norm that uses its running statistics."""
    layout = recorder.infer_batch_layout(input, [0])
    if layout is None or options.get("training") or weight is None or not recorder.can_detach(weight, bias):
        return None
    eps = options["eps"]
    spatial_ndim = input.ndim - 2
    detached_input = input.detach()
    detached_weight = weight.detach()
    inverse_std = (running_var + eps).rsqrt()
    normalize = partial(F.batch_norm, detached_input, running_mean, running_var, eps=eps)
    output = normalize(weight=detached_weight, bias=_detach_optional(bias))
    convolution = recorder.last_convolution
    if convolution is not None and convolution.can_fold(input):
        kernel, shift = convolution.fold_batch_norm(running_mean, inverse_std, weight, bias)
        recorder.add_derived_weights(kernel, shift)
        geometry = convolution.geometry
        return _record_general_convolution(recorder, convolution.input, kernel, shift, geometry, output)
    scale = (detached_weight * inverse_std).view(-1, *[1] * spatial_ndim).to(input.dtype)
    normalized = layout.split_batch(normalize())
    terms = [
        *_build_elementwise_terms(weight, spatial_ndim, factor=normalized),
        *_build_elementwise_terms(bias, spatial_ndim),
    ]
    jacobian = build_scaling_jacobian(scale)
    return recorder.record_layer(input, output, jacobian, layout, terms, normalized, spatial_ndim)


@register_rule(F.layer_norm)
def record_layer_norm(
    recorder: Recorder, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> Tensor | None:
    """Record a layer norm, in the weights' dtype even under autocast."""
    layout = recorder.infer_batch_layout(input, range(input.ndim - len(normalized_shape)))
    if layout is None or not recorder.can_detach(weight, bias):
        return None
    input = input.to(recorder.dtype)
    saved_input = recorder.save_tensor(input)
    normalized, mean, inverse_std = torch.native_layer_norm(saved_input, normalized_shape, None, None, eps)
    jacobian = build_layer_norm_jacobian(
        saved_input, normalized_shape, mean, inverse_std, _detach_optional(weight)
    )
    return _record_affine(recorder, input, normalized, layout, weight, bias, jacobian=jacobian)


@register_rule(F.rms_norm)
def record_rms_norm(
    recorder: Recorder, input: Tensor, normalized_shape: Any, weight: Any, eps: Any
) -> Tensor | None:
    """Record the scaling of an RMS norm. Autograd differentiates the normalization."""
    layout = recorder.infer_batch_layout(input, range(input.ndim - len(normalized_shape)))
    if layout is None or not recorder.can_detach(weight):
        return None
    if eps is None:
        eps = torch.finfo(input.dtype).eps
    mean_square = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normalized = input * (mean_square + eps).rsqrt()
    return _record_affine(recorder, normalized, normalized, layout, weight, bias=None)


@register_rule(F.group_norm)
def record_group_norm(
    recorder: Recorder, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float
) -> Tensor | None:
    """Record a group norm as a layer norm of each group, followed by a per-channel affine map."""
    layout = recorder.infer_batch_layout(input, [0])
    if layout is None or not recorder.can_detach(weight, bias):
        return None
    groups = input.reshape(len(input), num_groups, -1)
    normalized_groups = record_layer_norm(recorder, groups, groups.shape[-1:], None, None, eps)
    assert normalized_groups is not None
    normalized = normalized_groups.view(input.shape)
    return _record_affine(recorder, normalized, normalized, layout, weight, bias, input.ndim - 2)


@register_rule(F.instance_norm)
def record_instance_norm(
    recorder: Recorder, input: Tensor, weight: Any, bias: Any, **options: Any
) -> Tensor | None:
    """Record a group norm with one group per channel, or a batch norm if running statistics are used."""
    if options["use_input_stats"]:
        return record_group_norm(recorder, input, input.shape[1], weight, bias, options["eps"])
    return record_batch_norm(recorder, input, weight=weight, bias=bias, **options)


@register_rule(F.embedding)
def record_embedding(
    recorder: Recorder, input: Tensor, weight: Tensor, padding_idx: Any, **options: Any
) -> Tensor | None:
    """Record an embedding lookup. `scale_grad_by_freq` is not supported."""
    if recorder.is_packed:
        candidate_dims = [0]
    else:
        candidate_dims = [dim for dim, size in enumerate(input.shape) if recorder.batch_size in (size, 1)]
    layout = recorder.infer_batch_layout(input, candidate_dims)
    if layout is None or options["scale_grad_by_freq"] or not recorder.is_weight(weight):
        return None
    output = F.embedding(input, weight.detach(), padding_idx, **options)
    ids = layout.split_batch(input).flatten(1).to(torch.long, copy=True).contiguous()
    term = LookupTerm(weight, ids, _build_padding_mask(ids, padding_idx, len(weight)), len(weight))
    return recorder.record_layer(None, output, IDENTITY_JACOBIAN, layout, [term])


@register_rule(F.embedding_bag)
def record_embedding_bag(
    recorder: Recorder, input: Tensor, weight: Tensor, mode: str, **options: Any
) -> Tensor | None:
    """Record bags of equal size as a lookup and a reduction. Bags given by offsets are not supported."""
    if input.ndim != 2:
        return None
    padding_idx = options["padding_idx"]
    per_sample_weights = options["per_sample_weights"]
    is_not_padding = _build_padding_mask(input, padding_idx, len(weight))
    with recorder:
        vectors = F.embedding(input, weight, padding_idx, options["max_norm"], options["norm_type"])
        if mode == "max":
            return vectors.masked_fill(~is_not_padding, -torch.inf).max(1).values.nan_to_num(neginf=0)
        coefficients = is_not_padding
        if per_sample_weights is not None:
            coefficients = is_not_padding * per_sample_weights[..., None]
        total = (vectors * coefficients).sum(1)
        return total / is_not_padding.sum(1).clamp_min(1) if mode == "mean" else total


@register_rule(F.multi_head_attention_forward)
def record_multi_head_attention(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    """Record the operations inside multi-head attention, whose tensors are (time, batch, features)."""
    if is_plain_self_attention(recorder.batch_size, *args, **kwargs):
        with recorder:
            return apply_self_attention(*args, **kwargs)
    with recorder, override_attribute(recorder, "is_time_major", True):
        return traceable_multi_head_attention(*args, **kwargs)


@register_rule(F.scaled_dot_product_attention)
def record_attention(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Compute attention without dropout, with the derivatives of `BlockwiseAttention`."""
    if dropout_p:
        return None
    if enable_gqa:
        head_count = query.shape[-3]
        key = key.repeat_interleave(head_count // key.shape[-3], -3)
        value = value.repeat_interleave(head_count // value.shape[-3], -3)
    batch_shape = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    bias = attn_mask
    # Under the recorder, so that `record_weight_expansion` records a learned query or bias.
    with recorder, override_attribute(recorder, "is_time_major", False):
        operands = [
            recorder.to_autocast_dtype(tensor.expand(*batch_shape, -1, -1)).contiguous()
            for tensor in (query, key, value)
        ]
        if bias is not None:
            if bias.dtype == torch.bool:
                bias = torch.where(bias, 0, -torch.inf).to(query.dtype)
            bias = recorder.to_autocast_dtype(bias).expand(*batch_shape, query.shape[-2], key.shape[-2])
    saved_query, saved_key, saved_value = map(recorder.save_tensor, operands)
    differentiable_bias = [bias] if bias is not None and bias.requires_grad else []
    attention = BlockwiseAttention(
        query=saved_query,
        key=saved_key,
        value=saved_value,
        bias=_detach_optional(bias),
        is_causal=is_causal,
        scale=scale or query.shape[-1] ** -0.5,
        bias_requires_grad=bool(differentiable_bias),
        block_bytes=recorder.memory_budget_bytes // _ATTENTION_BLOCKS_PER_BUDGET,
    )
    operands += differentiable_bias
    return call_linearized(attention.compute_output, attention.compute_jvp, attention.compute_vjp, *operands)


def linearize_activation(
    activation: Callable[..., Tensor], recorder: Recorder, input: Tensor, inplace: bool = False
) -> Tensor | None:
    """Apply `activation` with its derivative as a constant, because its double backward is slow or absent."""
    if recorder.can_detach(input):
        return None
    leaf = input.detach().requires_grad_()
    result = activation(leaf)
    (derivative,) = torch.autograd.grad(result, leaf, result.new_ones(()).expand_as(result))
    output = call_linearized(lambda _: result, derivative.mul, derivative.mul, input)
    return input.copy_(output) if inplace else output


RULES.update({op: partial(linearize_activation, op) for op in (F.silu, F.mish, F.hardswish, F.hardsigmoid)})


@register_rule(F.max_pool2d, torch.max_pool2d)
def apply_max_pool(recorder: Recorder, *args: Any, **options: Any) -> Tensor:
    """Pool with the variant that returns indices, which is the only one with a second derivative on MPS."""
    return F.max_pool2d_with_indices(*args, **options)[0]


@register_rule(torch.where)
def record_where(recorder: Recorder, condition: Tensor, *branches: Any) -> Any:
    """Record a branch that is a weight, such as a mask token, by expanding it to the output's shape."""
    if not any(map(recorder.is_weight, branches)):
        return None
    shapes = [operand.shape for operand in (condition, *branches) if isinstance(operand, Tensor)]
    shape = torch.broadcast_shapes(*shapes)
    with recorder:
        expanded = [branch.expand(shape) if recorder.is_weight(branch) else branch for branch in branches]
    if any(map(recorder.is_weight, expanded)):  # the expansion was not recorded
        return None
    return torch.where(condition, *expanded)


@register_rule(F.prelu)
def record_prelu(recorder: Recorder, input: Tensor, weight: Tensor) -> Tensor | None:
    """Record a PReLU, whose output is `max(input, 0) + weight * min(input, 0)`."""
    layout = recorder.infer_batch_layout(input, [0])
    if layout is None or input.ndim < 2 or not recorder.can_detach(weight):
        return None
    spatial_ndim = input.ndim - 2
    detached_input = input.detach()
    negative_slope = weight.detach().to(input.dtype)
    negative_part = detached_input.clamp_max(0)
    # The sign is -1 or 0, so this is `negative_slope` for a negative input and 1 elsewhere.
    derivative = torch.addcmul(
        detached_input.new_ones(()), negative_part.sign(), 1 - negative_slope.view(-1, *[1] * spatial_ndim)
    )
    terms = _build_elementwise_terms(weight, spatial_ndim, factor=layout.split_batch(negative_part))
    output = F.prelu(detached_input, negative_slope)
    return recorder.record_layer(input, output, build_scaling_jacobian(derivative), layout, terms)


@register_rule(torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
def record_add(recorder: Recorder, input: Any, other: Any, **options: Any) -> Tensor | None:
    """Record the sum of data and a broadcast weight. `alpha` is not supported."""
    if options:
        return None
    operands = _match_data_and_weight(recorder, input, other)
    if operands is None:
        return None
    data, weight, layout = operands
    output = data.detach() + weight.detach()
    return recorder.record_layer(data, output, IDENTITY_JACOBIAN, layout, _build_elementwise_terms(weight))


@register_rule(Tensor.add_, Tensor.__iadd__)
def record_add_in_place(recorder: Recorder, input: Tensor, other: Any, **options: Any) -> Tensor | None:
    """Record `input += other`, where `other` is a broadcast weight."""
    if not recorder.is_weight(other):
        return None
    output = record_add(recorder, input, other, **options)
    return None if output is None else input.copy_(output)


@register_rule(torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
def record_multiply(recorder: Recorder, input: Any, other: Any) -> Tensor | None:
    """Record the product of data and a broadcast weight."""
    operands = _match_data_and_weight(recorder, input, other)
    if operands is None:
        return None
    data, weight, layout = operands
    saved_data = recorder.save_tensor(data)
    scale = weight.detach()
    terms = _build_elementwise_terms(weight, factor=layout.split_batch(saved_data))
    return recorder.record_layer(data, saved_data * scale, build_scaling_jacobian(scale), layout, terms)


@register_rule(torch.sub, Tensor.sub, Tensor.__sub__)
def record_subtract(recorder: Recorder, input: Any, other: Any, **options: Any) -> Tensor | None:
    """Record a difference of data and a weight as a sum. `alpha` is not supported."""
    if options or _match_data_and_weight(recorder, input, other) is None:
        return None
    with recorder:
        return input + -other


@register_rule(torch.div, Tensor.div, Tensor.__truediv__)
def record_divide(recorder: Recorder, input: Any, other: Any, **options: Any) -> Tensor | None:
    """Record a quotient of data and a weight as a product. `rounding_mode` is not supported."""
    if options or _match_data_and_weight(recorder, input, other) is None:
        return None
    with recorder:
        return input * other.reciprocal()


def record_weight_expansion(
    operation: Callable[..., Tensor], recorder: Recorder, weight: Tensor, *args: Any
) -> Tensor | None:
    """Record an `operation` that copies a weight for each sample, such as a class token or attention bias."""
    if recorder.batch_size == 1 or not recorder.is_weight(weight):
        return None
    output = operation(weight.detach(), *args)
    terms = _build_elementwise_terms(weight)
    if weight.ndim and output.shape == (recorder.batch_size * len(weight), *weight.shape[1:]):
        tiled_layout = BatchLayout(recorder.batch_size, dim=0)
        return recorder.record_layer(None, output, IDENTITY_JACOBIAN, tiled_layout, terms)
    trailing_sizes = zip(weight.shape[::-1], output.shape[::-1], strict=False)
    is_broadcast = all(weight_size in (1, output_size) for weight_size, output_size in trailing_sizes)
    if not is_broadcast:
        return None
    layout = recorder.infer_batch_layout(output, _list_broadcast_dims(weight, output.ndim))
    if layout is None:
        return None
    return recorder.record_layer(None, output, IDENTITY_JACOBIAN, layout, terms)


RULES.update({op: partial(record_weight_expansion, op) for op in (Tensor.expand, Tensor.repeat, Tensor.tile)})


def _match_data_and_weight(
    recorder: Recorder, left: Any, right: Any
) -> tuple[Tensor, Tensor, BatchLayout] | None:
    """Return `(data, weight, layout)` if one operand is a weight that is broadcast over the other's batch."""
    data, weight = (left, right) if recorder.is_weight(right) else (right, left)
    if not (recorder.is_weight(weight) and isinstance(data, Tensor) and data.ndim >= weight.ndim):
        return None
    layout = recorder.infer_batch_layout(data, _list_broadcast_dims(weight, data.ndim))
    return None if layout is None else (data, weight, layout)


def _list_broadcast_dims(weight: Tensor, ndim: int) -> list[int]:
    """Return the dimensions of an `ndim`-dimensional tensor along which `weight` would be broadcast."""
    padded_shape = [1] * (ndim - weight.ndim) + [*weight.shape]
    return [dim for dim, size in enumerate(padded_shape) if size == 1]


def _record_affine(
    recorder: Recorder,
    x: Tensor,
    normalized: Tensor,
    layout: BatchLayout,
    weight: Tensor | None,
    bias: Tensor | None,
    spatial_ndim: int = 0,
    jacobian: Jacobian | None = None,
) -> Tensor:
    """Record `normalized * weight + bias` as a function of `x`.

    `jacobian` is that of the whole layer with respect to `x`. Without it, `x` must be `normalized` itself.
    """
    spatial_axes = [None] * spatial_ndim
    scale = None if weight is None else weight.detach()[..., *spatial_axes]
    shift = None if bias is None else bias.detach()[..., *spatial_axes]
    output = normalized.detach()
    layer_input = None
    if scale is not None:
        layer_input = layout.split_batch(output)
        output = output * scale if shift is None else torch.addcmul(shift, output, scale)
    elif shift is not None:
        output = output + shift
    terms = [
        *_build_elementwise_terms(weight, spatial_ndim, factor=layer_input),
        *_build_elementwise_terms(bias, spatial_ndim),
    ]
    if jacobian is None:
        jacobian = build_scaling_jacobian(scale)
    return recorder.record_layer(x, output, jacobian, layout, terms, layer_input, spatial_ndim)


def _build_elementwise_terms(
    weight: Tensor | None, spatial_ndim: int = 0, factor: Tensor | None = None
) -> list[WeightTerm]:
    """Return the term of a `weight` that also broadcasts over `spatial_ndim` trailing axes; [] for None."""
    if weight is None:
        return []
    return [ElementwiseTerm(weight, (*weight.shape, *[1] * spatial_ndim), factor)]


def _build_padding_mask(ids: Tensor, padding_idx: int | None, row_count: int) -> Tensor:
    """Return a mask shaped (*ids.shape, 1) that is False at `padding_idx`, which may be negative."""
    padding_row = -1 if padding_idx is None else padding_idx % row_count  # no id equals -1
    return (ids != padding_row).unsqueeze(-1)


def _detach_optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()
