"""An ordered sample of a dataset, whose inputs may differ in shape."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.labels import concatenate_labels
from lightning_noisegrad.data.spatial_ops import infer_channel_dim


@dataclass(frozen=True)
class Sample:
    """Inputs in a fixed order, stored as one batch for each row shape.

    Attributes:
        groups: For each row shape, the indices of its rows in the sample, and their inputs.
        labels: One row for each input, in the sample's order.
        sample_hashes: The hash of each input as it was loaded. A corrupted input keeps its source's hash.
    """

    groups: list[tuple[Tensor, Inputs]]
    labels: Tensor | None = None
    sample_hashes: Tensor | None = None

    @classmethod
    def from_batches(cls, batches: Sequence[Inputs], labels: Tensor | None = None) -> Self:
        """Return a sample of the rows of `batches`, in order. `labels` has one row for each."""
        batch_sizes = [len(batch) for batch in batches]
        row_indices = torch.arange(sum(batch_sizes)).split(batch_sizes)
        batch_indices_by_shape: dict[Hashable, list[int]] = defaultdict(list)
        for batch_index, batch in enumerate(batches):
            batch_indices_by_shape[batch.row_shapes].append(batch_index)
        groups = []
        for batch_indices in batch_indices_by_shape.values():
            indices = torch.cat([row_indices[index] for index in batch_indices])
            inputs = Inputs.cat([batches[index] for index in batch_indices])
            groups.append((indices, inputs))
        return cls(groups, labels)

    @classmethod
    def cat(cls, samples: Sequence[Self]) -> Self:
        """Concatenate the inputs and labels of `samples`. The result has no `sample_hashes`."""
        batches = []
        batch_row_indices = []
        offset = 0
        for sample in samples:
            for indices, inputs in sample.groups:
                batches.append(inputs)
                batch_row_indices.append(offset + indices)
            offset += len(sample)
        row_indices = torch.cat(batch_row_indices)
        groups = [(row_indices[indices], inputs) for indices, inputs in cls.from_batches(batches).groups]
        labels = concatenate_labels([sample.labels for sample in samples], list(map(len, samples)))
        return cls(groups, labels)

    def __len__(self) -> int:
        return sum(len(inputs) for _, inputs in self.groups)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Return the selected rows in the order given. A slice shares memory; a tensor may repeat rows."""
        sample_count = len(self)
        selected = torch.arange(sample_count)[rows]
        groups = []
        for indices, inputs in self.groups:
            # For each row of the sample, its index in this group, or -1 if it belongs to another group.
            index_in_group = torch.full((sample_count,), -1).index_put((indices,), torch.arange(len(indices)))
            selected_in_group = index_in_group[selected]
            (result_indices,) = torch.where(selected_in_group >= 0)
            if len(result_indices) == 0:
                continue
            group_rows = selected_in_group[result_indices]
            if isinstance(rows, slice) and (group_rows.diff() == 1).all():
                groups.append((result_indices, inputs[int(group_rows[0]) : int(group_rows[-1]) + 1]))
            else:
                groups.append((result_indices, inputs[group_rows]))
        labels = None if self.labels is None else self.labels[selected]
        sample_hashes = None if self.sample_hashes is None else self.sample_hashes[selected]
        return type(self)(groups, labels, sample_hashes)

    @property
    def first_group(self) -> Inputs:
        """The inputs of the first group."""
        return self.groups[0][1]

    @property
    def main_tensors(self) -> list[Tensor]:
        """The main tensor of each group."""
        return [inputs.main_tensor for _, inputs in self.groups]

    @property
    def inverse_permutation(self) -> Tensor:
        """The indices that restore the sample's order in the concatenated results of the groups."""
        return torch.cat([indices for indices, _ in self.groups]).argsort()

    def compute_channel_range(self) -> tuple[Tensor, Tensor]:
        """Return the main tensor's minimum and maximum per channel, ignoring NaN, shaped to broadcast."""
        tensors = [x if x.is_floating_point() else x.float() for x in self.main_tensors]
        channel_dim = infer_channel_dim(tensors[0])
        if len({x.shape[channel_dim or 0] for x in tensors}) > 1:  # a dimension that varies in size is time
            channel_dim = None
        dims = [dim for dim in range(tensors[0].ndim) if dim != channel_dim]
        minimum = torch.stack([x.nan_to_num(torch.inf).amin(dims, keepdim=True) for x in tensors]).amin(0)
        maximum = torch.stack([x.nan_to_num(-torch.inf).amax(dims, keepdim=True) for x in tensors]).amax(0)
        return minimum.float(), maximum.float()

    def list_labelled_groups(self) -> list[tuple[Inputs, Tensor | None]]:
        """Return the inputs and labels of each group."""
        if self.labels is None:
            return [(inputs, None) for _, inputs in self.groups]
        return [(inputs, self.labels[indices]) for indices, inputs in self.groups]

    def split_rows(self) -> list[Inputs]:
        """Return each input as a batch of size 1, in the sample's order."""
        rows = {}
        for indices, inputs in self.groups:
            for group_row, index in enumerate(indices.tolist()):
                rows[index] = inputs[group_row : group_row + 1]
        return [rows[index] for index in range(len(rows))]

    def map_inputs(self, function: Callable[[Inputs], Inputs]) -> Self:
        """Return this sample with `function` applied to each group. Labels and hashes are kept."""
        return replace(self, groups=[(indices, function(inputs)) for indices, inputs in self.groups])

    def map_labelled_groups(self, function: Callable[[Inputs, Any], Tensor]) -> Tensor:
        """Call `function(inputs, labels)` on each group. Return its rows on the CPU, in sample order."""
        results = [function(inputs, labels) for inputs, labels in self.list_labelled_groups()]
        return torch.cat(results).cpu()[self.inverse_permutation]

    def map_groups(self, function: Callable[[Inputs], Tensor]) -> Tensor:
        """Call `function(inputs)` on each group. Return its rows on the CPU, in sample order."""
        return self.map_labelled_groups(lambda inputs, _: function(inputs))
