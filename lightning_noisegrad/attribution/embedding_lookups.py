"""Intercepting the embedding lookups of integer inputs, so that their embeddings can be differentiated."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.model.function_modes import REARRANGING_OPS

# Ids are tracked through these operations and `pad` only. The result of any other operation, such as position
# ids that are counted from the padding, is not treated as part of the input.
_REARRANGING_OPS = REARRANGING_OPS | {"unbind", "split", "chunk"}
_ELEMENTWISE_OPS = {"long", "int", "to", "type", "contiguous", "clone", "add", "sub", "clamp", "remainder"}


class LookupsComplete(Exception):
    """Aborts a forward pass once the expected number of embedding lookups has been recorded."""


class _TrackedIds(NamedTuple):
    ids: Tensor  # keeps the tensor alive, so that its `id()` is not reused
    input_index: int  # of the input tensor that `ids` was derived from
    flat_indices: Tensor  # each element's index in that flattened tensor, or -1 for added padding


class EmbeddingLookupMode(TorchFunctionMode):
    """Records the embeddings of the input's ids or, given `replacements`, substitutes those for them.

    Args:
        replacements: One tensor for each lookup, in call order, shaped like the recorded `embeddings`.
        expected_count: The number of recorded lookups after which `LookupsComplete` is raised.

    Attributes:
        input_indices: For each lookup, the index of the input tensor that its ids come from.
        embeddings: For each lookup, a tensor shaped (*that input's shape, embedding width), with zeros at the
            positions that it did not read.
    """

    def __init__(
        self, replacements: Sequence[Tensor] | None = None, expected_count: int | None = None
    ) -> None:
        super().__init__()
        self.input_indices: list[int] = []
        self.embeddings: list[Tensor] = []
        self._replacements = replacements
        self._expected_count = expected_count
        self._input_shapes: list[torch.Size] = []
        self._tracked: dict[int, _TrackedIds] = {}

    def track_inputs(self, inputs: Inputs) -> Self:
        """Track the integer tensors of `inputs`, and return this mode to be entered for the forward pass."""
        self._input_shapes = [tensor.shape for tensor in inputs.tensors]
        self._tracked = {}
        for input_index, ids in enumerate(inputs.tensors):
            if not ids.is_floating_point():
                self._track_ids(
                    ids, input_index, torch.arange(ids.numel(), device=ids.device).view(ids.shape)
                )
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args or id(args[0]) not in self._tracked:
            return func(*args, **kwargs)
        tracked = self._tracked[id(args[0])]
        if func in (F.embedding, F.embedding_bag):
            self.input_indices.append(tracked.input_index)
            if self._replacements is None:
                return self._record_lookup(func, tracked, args[1], kwargs)
            replacement = self._replacements[len(self.input_indices) - 1]
            return _substitute_lookup(func, tracked, args[1], kwargs, replacement)

        output = func(*args, **kwargs)
        outputs = _to_tuple(output)
        if not (outputs and isinstance(outputs[0], Tensor)):
            return output
        _, input_index, flat_indices = tracked
        if func.__name__ in _REARRANGING_OPS:
            rearranged = _to_tuple(func(flat_indices, *args[1:], **kwargs))
            for ids, indices in zip(outputs, rearranged, strict=True):
                self._track_ids(ids, input_index, indices)
        elif func.__name__ == "pad":
            self._track_ids(output, input_index, F.pad(flat_indices, args[1], value=-1))
        elif func.__name__ in _ELEMENTWISE_OPS and output.shape == flat_indices.shape:
            self._track_ids(output, input_index, flat_indices)
        return output

    def _track_ids(self, ids: Tensor, input_index: int, flat_indices: Tensor) -> None:
        self._tracked[id(ids)] = _TrackedIds(ids, input_index, flat_indices)

    def _record_lookup(self, func: Any, tracked: _TrackedIds, weight: Tensor, options: dict) -> Any:
        output = func(tracked.ids, weight, **options)  # first, because `max_norm` modifies `weight` in place
        input_shape = self._input_shapes[tracked.input_index]
        # The extra last row receives the added padding, whose flat index is -1.
        embeddings = weight.new_zeros(input_shape.numel() + 1, weight.shape[1])
        embeddings.index_put_((tracked.flat_indices,), weight[tracked.ids.long()])
        self.embeddings.append(embeddings[:-1].view(*input_shape, -1))
        if len(self.input_indices) == self._expected_count:
            raise LookupsComplete
        return output


def _substitute_lookup(
    func: Any, tracked: _TrackedIds, weight: Tensor, options: dict, replacement: Tensor
) -> Tensor:
    """Return the result of the lookup `func`, with the rows of `replacement` instead of those of `weight`."""
    ids, _, flat_indices = tracked
    vectors = replacement.flatten(0, -2)
    if func is F.embedding:
        return torch.where(flat_indices[..., None] >= 0, vectors[flat_indices], func(ids, weight, **options))

    # `embedding_bag` excludes `padding_idx` from its mean, so padding is mapped to an extra row of zeros.
    is_padding = flat_indices < 0
    if options["padding_idx"] is not None:
        is_padding = is_padding | (ids == options["padding_idx"] % len(weight))
    padding_row = len(vectors)
    options = {**options, "padding_idx": padding_row, "max_norm": None, "sparse": False}
    return func(flat_indices.masked_fill(is_padding, padding_row), F.pad(vectors, (0, 0, 0, 1)), **options)


def _to_tuple(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)
