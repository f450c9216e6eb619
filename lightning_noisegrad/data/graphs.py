"""Converting a batch of graphs, such as PyTorch Geometric's `Batch`, to and from dense padded tensors.

Each graph becomes one row, padded to a common number of nodes and edges. The model receives each row's
padding as an additional graph, whose output is discarded. Every layer therefore sees the same number of
nodes and edges for each input, and can be batched like a dense layer.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.data.attributes import get_attributes
from lightning_noisegrad.errors import require

GRAPH_COUNT_ATTRIBUTE = "num_graphs"
STRUCTURE_ATTRIBUTES = frozenset({"batch", "edge_index"})
_NON_FEATURE_ATTRIBUTES = ("batch", "ptr", "y", "edge_index")
_SPARE_NODE_FRACTION = 0.25  # the padding edges are self-loops, which are spread over the spare nodes
_MIN_PADDING_LENGTH = 4


def is_graph(value: Any) -> bool:
    """Return whether `value` is a batch of graphs: its `batch` tensor holds each node's graph index."""
    return isinstance(getattr(value, "batch", None), Tensor) and not isinstance(value, tuple)


def count_graphs(graphs: Any) -> int:
    """Return the number of graphs in the batch `graphs`."""
    return getattr(graphs, GRAPH_COUNT_ATTRIBUTE, None) or int(graphs.batch.max()) + 1


def get_graph_attributes(graphs: Any) -> dict[str, Any]:
    """Return the attributes of the batch `graphs`."""
    return dict(graphs.to_dict()) if hasattr(graphs, "to_dict") else get_attributes(graphs)


def get_graph_labels(graphs: Any) -> Any:
    """Return the attribute `y` of the batch `graphs`, with one row for each graph if possible, or None."""
    labels = getattr(graphs, "y", None)
    # PyTorch Geometric concatenates the graphs' 1-D labels instead of stacking them.
    if isinstance(labels, Tensor) and labels.ndim == 1 and len(labels) % count_graphs(graphs) == 0:
        return labels.view(count_graphs(graphs), -1)
    return labels


@dataclass(frozen=True)
class GraphLayout:
    """Describes the padded tensors of a batch of graphs, so that the batch can be rebuilt from them.

    The tensors are, in order: one for each key of `is_graph_level`; the edges' endpoints, of shape
    (batch_size, edges, 2); the edge mask (batch_size, edges); and the node mask (batch_size, nodes).

    Attributes:
        template: A copy of the batch in which every tensor attribute is None.
        is_graph_level: For each feature attribute, whether it has one row per graph, not per node or edge.
        has_edges: Whether the batch has an `edge_index`.
    """

    template: Any
    is_graph_level: dict[str, bool]
    has_edges: bool

    @classmethod
    def split_batch(cls, graphs: Any) -> tuple[Self, list[Tensor]]:
        """Return the layout of the batch `graphs`, and its padded tensors with one row for each graph."""
        attributes = {
            name: value for name, value in get_graph_attributes(graphs).items() if isinstance(value, Tensor)
        }
        graph_count = count_graphs(graphs)
        edge_index = attributes.get("edge_index", graphs.batch.new_empty(2, 0))
        nodes = _PaddedLayout(graphs.batch, graph_count, spare_fraction=_SPARE_NODE_FRACTION)
        # The padded node count is even and the edge count odd, so that shapes tell the two apart.
        edges = _PaddedLayout(graphs.batch[edge_index[0]], graph_count, extra_length=1)
        template = copy(graphs)
        is_graph_level = {}
        features = []
        for name, tensor in attributes.items():
            setattr(template, name, None)
            if name in _NON_FEATURE_ATTRIBUTES or "index" in name:
                continue
            if not name.startswith("edge") and nodes.is_aligned_with(tensor):
                is_graph_level[name] = False
                features.append(nodes.pad_values(tensor.detach()))
            elif edges.is_aligned_with(tensor):
                is_graph_level[name] = False
                features.append(edges.pad_values(tensor.detach()))
            elif tensor.shape[:1] == (graph_count,):
                is_graph_level[name] = True
                features.append(tensor.detach())
        endpoints = edges.pad_values(nodes.local_indices[edge_index].T)
        layout = cls(template, is_graph_level, has_edges="edge_index" in attributes)
        return layout, [*features, endpoints, edges.mask, nodes.mask]

    @property
    def main_index(self) -> int:
        """The index of the node features `x` among the tensors, or 0 if the batch has none."""
        names = list(self.is_graph_level)
        return names.index("x") if "x" in names else 0

    def build_batch(self, tensors: tuple[Tensor, ...]) -> Any:
        """Return a batch with two graphs for each row of `tensors`: the input, then its padding."""
        *features, endpoints, edge_mask, node_mask = tensors
        batch_size, padded_node_count = node_mask.shape
        graphs = copy(self.template)
        for (name, is_graph_level), feature in zip(self.is_graph_level.items(), features, strict=True):
            setattr(
                graphs, name, feature.repeat_interleave(2, 0) if is_graph_level else feature.flatten(0, 1)
            )

        row_indices = torch.arange(batch_size, device=endpoints.device)[:, None]
        node_offsets = padded_node_count * row_indices
        node_counts = node_mask.sum(1, keepdim=True)
        if self.has_edges:
            edge_indices = torch.arange(edge_mask.shape[1], device=endpoints.device)
            self_loop_nodes = node_counts + edge_indices % (padded_node_count - node_counts)
            endpoints = torch.where(edge_mask[..., None], endpoints, self_loop_nodes[..., None])
            graphs.edge_index = (endpoints + node_offsets[..., None]).flatten(0, 1).T.contiguous()
        graphs.batch = (2 * row_indices + ~node_mask).flatten()
        graph_ends = torch.cat([node_counts, torch.full_like(node_counts, padded_node_count)], 1)
        graphs.ptr = F.pad((graph_ends + node_offsets).flatten(), (1, 0))
        graphs._num_graphs = 2 * batch_size
        graphs.num_nodes = batch_size * padded_node_count
        vars(graphs)[GRAPH_COUNT_ATTRIBUTE] = 2 * batch_size
        return graphs

    def get_padding_masks(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        """Return masks that are False at padding, of shape (batch_size, nodes) and (batch_size, 2 graphs)."""
        node_mask = tensors[-1]
        graph_mask = torch.arange(2, device=node_mask.device) == 0
        return [node_mask, graph_mask.expand(len(node_mask), 2)]

    def remove_padding_rows(self, outputs: Tensor, batch_size: int) -> Tensor:
        """Return the model's `outputs` for a result of `build_batch` without the padding graphs' rows."""
        require(
            outputs.shape[:1] == (2 * batch_size,),
            "The model does not return one row for each graph. Predictions for nodes or edges are not "
            "supported.",
        )
        return outputs[::2]


def rewire_edges(tensors: tuple[Tensor, ...], probability: float, generator: torch.Generator) -> list[Tensor]:
    """Return the `tensors` of a `GraphLayout` with each edge redirected, with `probability`.

    The new target of an edge is a random node of the same graph.
    """
    *features, endpoints, edge_mask, node_mask = tensors
    node_counts = node_mask.sum(1, keepdim=True)
    random_targets = (torch.rand(edge_mask.shape, generator=generator) * node_counts).long()
    is_rewired = edge_mask & (torch.rand(edge_mask.shape, generator=generator) < probability)
    targets = torch.where(is_rewired, random_targets, endpoints[..., 1])
    endpoints = torch.stack([endpoints[..., 0], targets], 2)
    return [*features, endpoints, edge_mask, node_mask]


class _PaddedLayout:
    """The locations of a batch's nodes, or of its edges, in a tensor of shape (graph_count, padded_length).

    `graph_indices` holds the graph of each node or edge, and `local_indices` its index within that graph.
    """

    def __init__(
        self, graph_indices: Tensor, graph_count: int, spare_fraction: float = 0.0, extra_length: int = 0
    ) -> None:
        graph_sizes = graph_indices.bincount(minlength=graph_count)
        graph_starts = graph_sizes.cumsum(0) - graph_sizes
        min_length = int((1 + spare_fraction) * int(graph_sizes.max())) + _MIN_PADDING_LENGTH
        # Round up to 2^k or 1.5 * 2^k, so that different batches share a few shapes.
        granularity = 1 << (min_length.bit_length() - 2)
        padded_length = -(-min_length // granularity) * granularity + extra_length
        self.graph_indices = graph_indices
        self.local_indices = graph_indices.argsort(stable=True).argsort() - graph_starts[graph_indices]
        self.mask = torch.arange(padded_length, device=graph_indices.device) < graph_sizes[:, None]

    def is_aligned_with(self, tensor: Tensor) -> bool:
        """Return whether `tensor` has one row for each node or edge of this layout."""
        return tensor.shape[:1] == self.graph_indices.shape

    def pad_values(self, values: Tensor) -> Tensor:
        """Scatter the rows of `values` into zeros of shape (graph_count, padded_length, ...)."""
        zeros = values.new_zeros(*self.mask.shape, *values.shape[1:])
        return zeros.index_put((self.graph_indices, self.local_indices), values)
