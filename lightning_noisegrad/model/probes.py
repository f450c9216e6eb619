"""Forward passes on one input that measure activation memory and find gradient barriers and weight caches."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.tensor_ops import is_close
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.model.chunking import is_out_of_memory
from lightning_noisegrad.model.function_modes import GradientBarrierBypass
from lightning_noisegrad.model.replica import Replica, list_float_tensors
from lightning_noisegrad.model.structural_copy import CONTAINER_TYPES, replace_contents

_LOGIT_COPIES = 8  # scores process the logits in float64, which is significant for per-pixel logits
_MIN_MEMORY_FRACTION = 0.5  # bfloat16 has half the bytes of float32
_CACHE_TOLERANCE = 0.05  # loose, because the original cache may have been filled under autocast


@dataclass(frozen=True)
class ForwardTrace:
    """The result of `trace_forward_pass`.

    Attributes:
        saved_bytes: The activations saved for the backward pass, plus the memory for processing the logits.
        unreached_leaf_count: The number of weights and floating-point inputs that get no gradient.
        barriers: The gradient barriers that the pass reached, in order.
    """

    logits: Tensor
    saved_bytes: int
    unreached_leaf_count: int
    barriers: list[Hashable]


def trace_forward_pass(
    compute_logits: Callable[[dict[str, Tensor], Inputs, GradientBarrierBypass], Tensor],
    weights: dict[str, Tensor],
    row: Inputs,
    bypassed_barriers: Collection[Hashable],
) -> ForwardTrace:
    """Run `compute_logits(weights, row, mode)` with gradients enabled, and inspect its autograd graph.

    `compute_logits` must call the model inside `mode`. The graph cannot be used for a backward pass.
    """
    leaf_weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    row = row.map_tensors(lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()))
    saved_storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            saved_storages[storage.data_ptr()] = storage

    bypass = GradientBarrierBypass(bypassed_barriers)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
        logits = compute_logits(leaf_weights, row, bypass)
    for weight in leaf_weights.values():
        saved_storages.pop(weight.untyped_storage().data_ptr(), None)
    activation_bytes = sum(storage.nbytes() for storage in saved_storages.values())
    saved_storages.clear()

    leaf_ids = {id(leaf) for leaf in (*leaf_weights.values(), *row.tensors) if leaf.requires_grad}
    reached_ids = {id(node.variable) for node in collect_graph_nodes(logits) if hasattr(node, "variable")}
    return ForwardTrace(
        logits=logits.detach(),
        saved_bytes=activation_bytes + _LOGIT_COPIES * logits.nbytes,
        unreached_leaf_count=len(leaf_ids - reached_ids),
        barriers=list(bypass.observed_barriers),
    )


def measure_memory_fraction(
    trace_rows: Callable[[Inputs], ForwardTrace], row: Inputs, row_bytes: int
) -> float:
    """Return the bytes that `trace_rows` saves for one `row` under autocast, relative to `row_bytes`.

    It takes the difference between two rows and one, which excludes the casts of the weights.
    """
    with _suppress_probe_error("Chunks have their size for float32", RuntimeError):
        added_bytes = trace_rows(row.tile(2)).saved_bytes - trace_rows(row).saved_bytes
        return min(1.0, max(_MIN_MEMORY_FRACTION, added_bytes / row_bytes))
    return 1.0


def select_barriers_to_bypass(
    baseline: ForwardTrace, retrace: Callable[[Collection[Hashable]], ForwardTrace]
) -> set[Hashable]:
    """Return the barriers that leave some weight or input without any gradient.

    A frozen backbone is part of the function, so its barrier is bypassed. The `detach` of a straight-through
    estimator defines its derivative, so it is kept.

    Args:
        baseline: The trace with no barrier bypassed.
        retrace: Traces the model again, bypassing the barriers passed to it.
    """
    if baseline.unreached_leaf_count == 0:
        return set()
    candidates: list[Hashable] = []
    for barrier in baseline.barriers:
        with _suppress_probe_error("A gradient barrier in the model is not bypassed", RuntimeError):
            retrace([*candidates, barrier])
            candidates.append(barrier)
    if not candidates:
        return set()
    # Barriers can be in series, as in `backbone(x).detach()` under `no_grad`, where bypassing one alone has
    # no effect. So all are bypassed first, and then each one that is not needed is restored.
    selected = set(candidates)
    min_unreached_count = retrace(selected).unreached_leaf_count
    for barrier in candidates:
        if retrace(selected - {barrier}).unreached_leaf_count <= min_unreached_count:
            selected.remove(barrier)
    return selected


def clear_weight_caches(
    replica: Replica, expected_logits: Tensor, compute_logits: Callable[[], Tensor]
) -> bool:
    """Clear the attributes in which the model caches tensors, and return whether there were any.

    An attribute is a cache if, once cleared, `compute_logits` refills it and still returns `expected_logits`.
    A tensor cached from the weights would otherwise get neither gradients nor weight noise.
    """
    has_caches = False
    replica.reset({})
    for locations in replica.list_cache_candidates():
        replica.reset({})
        values = [container[key] for container, key in locations]
        original_values = [copy(value) if type(value) in CONTAINER_TYPES else value for value in values]
        _set_attributes(replica, locations, [None] * len(locations))
        is_cache = False
        with _suppress_probe_error("A tensor attribute of the model is treated as a constant", Exception):
            if is_close(compute_logits(), expected_logits, _CACHE_TOLERANCE):
                is_cache = all(list_float_tensors(container[key]) for container, key in locations)
        if is_cache:
            has_caches = True
        else:
            _set_attributes(replica, locations, original_values)
    return has_caches


@contextmanager
def _suppress_probe_error(fallback_message: str, error_type: type[Exception]) -> Iterator[None]:
    """Log and suppress `error_type`. An out-of-memory error says nothing about the model, and propagates."""
    try:
        yield
    except error_type as error:
        if is_out_of_memory(error):
            raise
        log_fallback(fallback_message, error)


def _set_attributes(replica: Replica, locations: list[tuple[Any, Any]], values: list[Any]) -> None:
    """Write `values` to the `(container, key)` locations, as the state that each later pass starts from."""
    replica.reset({})
    for (container, key), value in zip(locations, values, strict=True):
        if type(container[key]) in CONTAINER_TYPES:
            replace_contents(container[key], value or ())
        else:
            container[key] = value
    replica.save_state()


def collect_graph_nodes(output: Tensor) -> set[Any]:
    """Return the autograd nodes that a backward pass from `output` would visit."""
    visited = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return visited
