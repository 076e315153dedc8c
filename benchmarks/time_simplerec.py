"""Time `SimpleRecConv` beside the per-edge equation, and one new user beside a forward pass.

Usage: python benchmarks/time_simplerec.py DATASET... [--channels 32] [--device cuda]
"""

import argparse
from functools import partial

import torch
from time_epochs import measure_median_seconds
from torch import Tensor
from torch_geometric.nn import MessagePassing

from pyg_kgrec.data import load_dataset, split_interactions
from pyg_kgrec.nn import CollaborativeGraph, SimpleRec, SimpleRecConv
from pyg_kgrec.training.devices import resolve_device, retain_freed_memory
from pyg_kgrec.training.experiment import PreparedSplit
from pyg_kgrec.training.ranking import rank_items
from pyg_kgrec.training.trainer import Trainer


class PerEdgeConv(MessagePassing):
    """The gated mean in plain PyG. Edges are sorted by relation, for one product per relation."""

    def __init__(self, conv: SimpleRecConv, relation_counts: list[int]) -> None:
        super().__init__(aggr="mean")
        self.weight, self.gate, self.relation_counts = conv.weight, conv.gate, relation_counts

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def transform_rows(self, rows: Tensor) -> Tensor:
        pairs = zip(rows.split(self.relation_counts), self.weight, strict=True)
        return torch.cat([block @ weight for block, weight in pairs])

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        if self.gate == "concatenation":
            return self.transform_rows(torch.cat([x_i, x_j], dim=1)).sigmoid() * x_j
        logit = (self.transform_rows(x_i) * self.transform_rows(x_j)).sum(1, keepdim=True)
        return logit.sigmoid() * x_j


def run_forward_and_backward(conv: torch.nn.Module, x: Tensor, *edges: Tensor) -> None:
    torch.autograd.grad(conv(x, *edges).square().sum(), [x, conv.weight])


def compare_layers(graph: CollaborativeGraph, channels: int, gate: str) -> str:
    sizes = graph.sizes
    edge_type, order = graph.edge_type.sort(stable=True)
    edge_index = graph.edge_index[:, order]
    conv = SimpleRecConv(channels, sizes.num_directed_relations, gate).to(graph.device)
    plain_conv = PerEdgeConv(conv, edge_type.bincount(minlength=conv.num_relations).tolist())
    x = torch.randn(sizes.num_nodes, channels, device=graph.device, requires_grad=True)
    calls = [(conv, x, edge_index, edge_type), (plain_conv, x, edge_index)]
    with torch.no_grad():
        outputs = [layer(*arguments) for layer, *arguments in calls]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-3)
    ours, plain = (measure_median_seconds(partial(run_forward_and_backward, *c)) for c in calls)
    return f"{gate} gate {1e3 * ours:.1f} ms, plain PyG {1e3 * plain:.1f} ms, {plain / ours:.1f}x"


def compare_new_user(prepared: PreparedSplit) -> str:
    """Rank the top 20 for the validation user with the median history length."""
    graph, queries = prepared.graph, prepared.validation.queries
    model = Trainer().fit_model(SimpleRec, {"max_epochs": 1}, graph, None).model
    query = queries.select_queries(queries.history_length.median(0).indices.view(1))
    with torch.no_grad():
        score_items = partial(model.score_items, model.encode_graph(graph))
        rank_user = partial(rank_items, score_items, query, graph.sizes.num_items, 20, query)
        rank_user()
        user = measure_median_seconds(rank_user)
        full = measure_median_seconds(partial(model.encode_graph, graph))
    return (
        f"one new user with {int(query.history_length)} items {1e3 * user:.2f} ms, "
        f"forward pass {1e3 * full:.1f} ms, {full / user:.0f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--channels", type=int, default=64)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    for dataset in arguments.datasets:
        data = load_dataset(dataset)
        graph = CollaborativeGraph.from_hetero_data(split_interactions(data), device)
        for gate in ("concatenation", "inner-product"):
            print(f"{data.dataset_name}: {compare_layers(graph, arguments.channels, gate)}")
        prepared = PreparedSplit(split_interactions(data, "new-users"), device)
        print(f"{data.dataset_name}: {compare_new_user(prepared)}")


if __name__ == "__main__":
    with retain_freed_memory():  # As in a fit. Page faults would slow plain PyG the most.
        main()
