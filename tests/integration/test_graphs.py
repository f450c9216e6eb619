"""Graph classification, with PyTorch Geometric and with a custom batch class."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.shared.geometric import Batch, Data
from benchmarks.shared.geometric import DataLoader as GraphLoader
from benchmarks.shared.geometric import nn as geometric
from lightning_noisegrad import (
    FisherAUCMonitor,
    NoiseGradMonitor,
    SetupError,
    UnusualInputDetector,
    detection_auc,
    log_fisher_form,
)
from tests.helpers.models import ClassifierModule, FunctionModel
from tests.helpers.reference_math import compute_reference_fisher_form
from tests.helpers.run_checks import assert_same_weights
from tests.helpers.training import get_logged_metric, run_fit


def make_graphs(count, seed, edges_per_node=2):
    """Return random graphs of two classes, with 3 to 11 nodes. Every seventh graph has no edges."""
    generator = torch.Generator().manual_seed(seed)
    graphs = []
    for index in range(count):
        label = index % 2
        node_count = 3 + index % 9
        edge_count = edges_per_node * node_count if index % 7 else 0
        edge_index = torch.randint(node_count, (2, edge_count), generator=generator)
        node_features = torch.randn(node_count, 4, generator=generator) + label
        edge_features = torch.randn(edge_count, 4, generator=generator)
        atoms = torch.arange(node_count) % 3
        graphs.append(Data(node_features, edge_index, edge_features, torch.tensor([label]), atoms=atoms))
    return graphs


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        update_network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.gine = geometric.GINEConv(update_network, train_eps=True)
        self.gcn = geometric.GCNConv(8, 8)
        self.gat = geometric.GATConv(8, 4, 2)
        self.atom_embedding = nn.Embedding(3, 4)
        self.head = nn.Linear(8, 2)

    def forward(self, x, atoms, edge_index, edge_attr, batch, size=None):
        x = self.gine(x + self.atom_embedding(atoms), edge_index, edge_attr)
        x = self.gcn(x, edge_index).tanh()
        return self.head(geometric.global_mean_pool(self.gat(x, edge_index), batch, size))


def unpack_graph_batch(batch):
    return batch.x, batch.atoms, batch.edge_index, batch.edge_attr, batch.batch, batch.num_graphs


class AttributeArgumentsModule(ClassifierModule):
    """Its `forward` takes the attributes of the batch."""

    def forward(self, *args):
        return self.net(*args)

    def compute_logits(self, batch):
        return self(*unpack_graph_batch(batch))

    def compute_loss(self, batch):
        return F.cross_entropy(self.compute_logits(batch), batch.y)


class BatchArgumentModule(AttributeArgumentsModule):
    """Its `forward` takes the batch object."""

    def forward(self, batch):
        return self.net(*unpack_graph_batch(batch))

    def compute_logits(self, batch):
        return self(batch)


def test_batched_fisher_form_matches_per_graph_reference():
    def compute_reference(graph):
        arguments = graph.x.double(), graph.atoms, graph.edge_index, graph.edge_attr.double(), None
        single_graph_model = FunctionModel(lambda m, _: m.net(*arguments), net=network)
        return compute_reference_fisher_form(single_graph_model, torch.zeros(1, 1))

    torch.manual_seed(0)
    network = GraphNetwork().double().eval()
    graphs = make_graphs(7, 0)
    expected = torch.cat([compute_reference(graph) for graph in graphs])
    torch.testing.assert_close(log_fisher_form(network, Batch.from_data_list(graphs)), expected)


@pytest.mark.parametrize("module_class", [AttributeArgumentsModule, BatchArgumentModule])
def test_graph_run_works_with_default_options(module_class, capsys):
    val_graphs = make_graphs(90, 1)
    ood_graphs = make_graphs(40, 2, edges_per_node=8)
    loaders = {"train": GraphLoader(make_graphs(200, 0), 16), "val": GraphLoader(val_graphs, 16)}
    monitor = NoiseGradMonitor(ood_graphs)
    module = module_class(GraphNetwork)
    run_fit(monitor, module=module, **loaders, logger=True)
    unmonitored_module = run_fit(module=module_class(GraphNetwork), **loaders, logger=True).lightning_module
    assert_same_weights(module, unmonitored_module)

    row = monitor.report.rows[-1]
    val_batch = Batch.from_data_list(val_graphs)
    ood_batch = Batch.from_data_list(ood_graphs)
    expected_auc = detection_auc(
        log_fisher_form(module.net, val_batch), log_fisher_form(module.net, ood_batch)
    )
    assert row["fisher/auc"] == pytest.approx(expected_auc, abs=1e-3)
    predictions = module.eval().compute_logits(val_batch).argmax(1)
    assert row["saturation/accuracy"] == pytest.approx(balanced_accuracy_score(val_batch.y, predictions))
    assert row["novelty/auc"] > 0.8
    assert row["detector/auc"] > 0.9
    assert row["noisegrad/sigma"] > 0
    assert capsys.readouterr().out.count("This run has no heatmaps") == 1

    detector = UnusualInputDetector.load(monitor.detector_path, module)
    unbatched_score = detector.raw_scores(Batch.from_data_list(ood_graphs[1:2]))
    torch.testing.assert_close(unbatched_score, detector.raw_scores(ood_batch)[1:2], atol=1e-3, rtol=0)


def test_default_graph_corruption_alternates_rewire_and_jitter():
    def count_directed_edges(module, batch):
        """Return for each graph the number of edges that have no reverse edge."""
        adjacency = torch.zeros(batch.num_nodes, batch.num_nodes)
        adjacency = adjacency.index_put(tuple(batch.edge_index), torch.tensor(1.0))
        return geometric.global_add_pool((adjacency > adjacency.T).sum(1, keepdim=True), batch.batch)[::2]

    graphs = make_graphs(90, 1)
    for graph in graphs:
        nodes = torch.arange(graph.num_nodes)
        ring = torch.stack([nodes, nodes.roll(1)])
        graph.edge_index = torch.cat([ring, ring.flip(0)], 1)
        graph.edge_attr = torch.ones(2 * len(nodes), 4)
    loader = GraphLoader(graphs, 16)
    monitor = FisherAUCMonitor(scores={"edges": count_directed_edges})
    trainer = run_fit(monitor, module=BatchArgumentModule(GraphNetwork), train=loader, val=loader)
    # The rewired half outranks every undirected validation graph, and the jittered half ties with them.
    assert get_logged_metric(trainer, "edges/auc") == pytest.approx(0.75, abs=0.02)


class PointSetBatch:
    def __init__(self, samples):
        self.x = torch.cat([x for x, _ in samples])
        self.y = torch.cat([y for _, y in samples])
        self.batch = torch.cat([torch.full((len(x),), index) for index, (x, _) in enumerate(samples)])


def test_custom_batch_class_with_batch_vector_is_supported():
    class SumPoolingModule(ClassifierModule):
        def forward(self, x, batch):
            return geometric.global_add_pool(self.net(x), batch)

        def compute_loss(self, batch):
            return F.cross_entropy(self(batch.x, batch.batch), batch.y)

    samples = [(graph.x, graph.y) for graph in make_graphs(60, 1)]
    loader = DataLoader(samples, 16, collate_fn=PointSetBatch)
    module = SumPoolingModule(lambda: nn.Linear(4, 2))
    trainer = run_fit(NoiseGradMonitor(samples), module=module, train=loader, val=loader)
    assert get_logged_metric(trainer) == pytest.approx(0.5, abs=0.01)


def test_node_level_outputs_are_rejected():
    with pytest.raises(SetupError, match="one row for each graph"):
        log_fisher_form(geometric.GCNConv(4, 2), Batch.from_data_list(make_graphs(3, 0)))
