"""Two strategies that compute û = J Jᵀ ĝ, and from it the Fisher form, for one chunk of inputs.

Both take `weights`, the leaf tensors θ that the runner currently computes with. Both return the columns
`logits`, `fisher` (log F), `gain` (log ‖Jᵀĝ‖²) and `CHECK_FAILED_COLUMN`, and optionally the layer profile.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_noisegrad.data.columns import Table
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.errors import require
from lightning_noisegrad.fisher.layer_profile import compute_layer_profile
from lightning_noisegrad.fisher.per_sample_gradients import PerSampleGradients
from lightning_noisegrad.fisher.recorder import LayerRecord, Recorder, UnsupportedStrategyError
from lightning_noisegrad.fisher.rules import RULES
from lightning_noisegrad.model.probes import collect_graph_nodes
from lightning_noisegrad.model.runner import PassHook
from lightning_noisegrad.tasks.distributions import to_float64
from lightning_noisegrad.tasks.task_runner import TaskRunner

CHECK_FAILED_COLUMN = "_wrong"  # 1 in every row of a chunk that failed the consistency check

_MAX_BY_CLASS_LOGITS = 2048  # per input, for outputs with spatial or token dimensions
_TANGENT_TOLERANCE_WEIGHT = 0.1  # the rounding error of ĝᵀû also grows with the largest element of û
# The autograd nodes of `recorder._RecordedLayer` and `jacobians._Linearized`.
_INTERNAL_NODE_NAMES = {"_RecordedLayerBackward", "_LinearizedBackward"}


def compute_by_layer(
    runner: TaskRunner,
    weights: Table,
    inputs: Inputs,
    include_profile: bool,
    *hooks: PassHook,
    check_now: bool,
) -> Table:
    """Run one forward, one backward and one tangent pass. Weights without a rule need a batch size of 1.

    With `check_now`, a failed consistency check raises. Without it the host does not synchronize with the
    device, and the caller must read `CHECK_FAILED_COLUMN` later.

    Raises:
        UnsupportedStrategyError: If the result would be wrong for this model at this batch size.
    """
    # The profile needs each layer's own record, and only a batch of several inputs tracks derived weights.
    allows_folding = not include_profile and len(inputs) > 1
    recorder = Recorder(weights, inputs, RULES, runner.memory_budget_bytes, allows_folding)
    with torch.autograd.graph.disable_saved_tensors_hooks("Saved-tensor hooks prevent recording the layers"):
        logits = runner.compute_logits(inputs, lambda _: recorder, *hooks)
    distribution = runner.task.build_distribution(logits)
    direction, log_norm = distribution.compute_entropy_direction()
    grad_logits = direction.to(logits).requires_grad_()
    records, anchor_gradients, unrecorded_gradients = _run_backward(recorder, weights, logits, grad_logits)

    with torch.no_grad():
        gradients = PerSampleGradients(weights, records, unrecorded_gradients, runner.memory_budget_bytes)
        for record in records:
            record.compute_weight_jvp = gradients.compute_layer_jvp
        # The backward pass is linear in `grad_logits`, so differentiating it computes a JVP.
        outputs = [*anchor_gradients, *unrecorded_gradients.values()]
        weight_tangents = [gradients.get_gradient(weights[name])[0] for name in unrecorded_gradients]
        logit_tangent = torch.autograd.grad(outputs, grad_logits, [*anchor_gradients, *weight_tangents])[0]
        squared_norms = gradients.get_squared_norms()
        gain = to_float64(torch.stack(list(squared_norms.values()))).sum(0)
        profile = compute_layer_profile(weights, squared_norms, records) if include_profile else {}

    logit_tangent = to_float64(logit_tangent)
    tolerance = runner.precision.compute_tolerance(runner.device, inputs.values_per_row)
    has_failed = _is_inconsistent(direction, logit_tangent, gain, tolerance)
    if check_now and has_failed:
        _raise_if_unsupported(logits, len(inputs))
        has_failed = ~has_failed  # rounding is the only remaining cause, so the result is accepted
    log_fisher = distribution.compute_log_variance(logit_tangent) + 2 * log_norm
    return _build_table(logits, log_fisher, gain, has_failed) | profile


def compute_by_class(
    runner: TaskRunner, weights: Table, row: Inputs, include_profile: bool, *hooks: PassHook
) -> Table:
    """Run one backward pass per logit of the single input `row`. This needs only first derivatives."""
    with torch.autograd.graph.saved_tensors_hooks(_clone_unless_weight, lambda saved: saved):
        logits = runner.compute_logits(row, *hooks)
    require(
        logits.ndim == 2 or logits.numel() <= _MAX_BY_CLASS_LOGITS,
        f"The Fisher form of this model would take {logits.numel()} backward passes for each input. Use "
        f"`scores=['novelty', 'entropy']`, and stop on 'novelty'.",
    )
    distribution = runner.task.build_distribution(logits)
    direction, log_norm = distribution.compute_entropy_direction()

    def compute_vjp(grad_logits: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(
            logits, list(weights.values()), grad_logits.to(logits), retain_graph=True, materialize_grads=True
        )
        return [to_float64(gradient.to_dense().flatten()) for gradient in gradients]

    entropy_gradient = compute_vjp(direction)
    one_hot_vectors = torch.eye(logits.numel()).view(-1, *logits.shape)
    tangents = [
        _compute_dot_products(compute_vjp(one_hot), entropy_gradient).sum() for one_hot in one_hot_vectors
    ]
    logit_tangent = torch.stack(tangents).view(logits.shape)
    squared_norms = _compute_dot_products(entropy_gradient, entropy_gradient)[:, None]
    profile: Table = {}
    if include_profile:
        profile = compute_layer_profile(weights, dict(zip(weights, squared_norms, strict=True)), records=[])
    log_fisher = distribution.compute_log_variance(logit_tangent) + 2 * log_norm
    has_failed = squared_norms.new_zeros(())
    return _build_table(logits, log_fisher, squared_norms.sum(0), has_failed) | profile


def _run_backward(
    recorder: Recorder, weights: Table, logits: Tensor, grad_logits: Tensor
) -> tuple[list[LayerRecord], list[Tensor], Table]:
    """Run a differentiable backward pass, which stores `grad_output` in each record that it reaches.

    Return those records, the differentiable gradients of their anchors, and the gradients of the weights
    that were used without a rule, by name.
    """
    anchors = [record.anchor for record in recorder.records]
    gradients = torch.autograd.grad(
        logits, [*anchors, *weights.values()], grad_logits, create_graph=True, allow_unused=True
    )
    records = []
    anchor_gradients = []
    for record, gradient in zip(recorder.records, gradients[: len(anchors)], strict=True):
        if gradient is None:
            continue
        records.append(record)
        if gradient.requires_grad:
            anchor_gradients.append(gradient)
    unrecorded_gradients = {
        name: gradient.to_dense()
        for name, gradient in zip(weights, gradients[len(anchors) :], strict=True)
        if gradient is not None
    }
    if recorder.has_modified_saved_tensors:
        raise UnsupportedStrategyError("the model overwrites a layer's input in place")
    if unrecorded_gradients and recorder.batch_size > 1:
        weight_name = next(iter(unrecorded_gradients))
        operations = _format_names(recorder.unsupported_operations) or "the operation that reads it"
        raise UnsupportedStrategyError(f"no rule covers {weight_name!r} in {operations}")
    return records, anchor_gradients, unrecorded_gradients


def _is_inconsistent(direction: Tensor, logit_tangent: Tensor, gain: Tensor, tolerance: float) -> Tensor:
    """Return a scalar bool tensor: whether ĝᵀû differs from ‖Jᵀĝ‖² for any sample.

    The two are equal unless a record has the wrong batch layout, or an operation has no second derivative.
    """
    inner_product = (direction * logit_tangent).flatten(1).sum(1)
    max_tangent = logit_tangent.abs().flatten(1).amax(1)
    max_error = tolerance * (gain + _TANGENT_TOLERANCE_WEIGHT * max_tangent)
    return ((inner_product - gain).abs() > max_error).any()


def _raise_if_unsupported(logits: Tensor, batch_size: int) -> None:
    """Raise if something other than rounding can explain a failed consistency check."""
    nodes = collect_graph_nodes(logits)
    custom_names = {type(node).__name__ for node in nodes if isinstance(node, BackwardCFunction)}
    custom_names -= _INTERNAL_NODE_NAMES
    if custom_names:
        raise UnsupportedStrategyError(f"{_format_names(custom_names)} may have no second derivative")
    if batch_size > 1:
        raise UnsupportedStrategyError("the model moves values between the rows of a batch")


def _compute_dot_products(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return torch.stack(list(map(torch.dot, left, right)))


def _clone_unless_weight(tensor: Tensor) -> Tensor:
    """Clone a saved activation: a model may overwrite those that only its frozen weights' gradients need."""
    if tensor.is_leaf and tensor.requires_grad:
        return tensor.detach()
    return tensor.detach().clone()


def _build_table(logits: Tensor, log_fisher: Tensor, gain: Tensor, has_failed: Tensor) -> Table:
    return {
        "logits": logits.detach(),
        "fisher": log_fisher,
        "gain": gain.log(),
        CHECK_FAILED_COLUMN: has_failed.to(gain).expand(len(gain)),
    }


def _format_names(names: Iterable[str]) -> str:
    return " or ".join(f"`{name}`" for name in sorted(names))
