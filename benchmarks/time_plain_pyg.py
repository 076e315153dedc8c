"""Time a `--preset paper` LightKG epoch beside the same equations in plain PyG.

Usage: python benchmarks/time_plain_pyg.py DATASET... [--device cuda]
"""

import argparse
import statistics

import torch
import torch.nn.functional as F
from time_epochs import measure_median_seconds
from torch import Tensor
from torch_geometric.nn import SimpleConv

from pyg_kgrec.data import load_dataset, split_interactions
from pyg_kgrec.nn import CollaborativeGraph, LightKG
from pyg_kgrec.nn.objectives.bpr import BprSampler
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.presets import resolve_hyperparameters
from pyg_kgrec.training.trainer import Trainer


def measure_plain_epoch(graph: CollaborativeGraph, values: dict) -> float:
    """Gather and scatter, eager steps, and precomputed normalisation and similarity tables."""
    sizes, device = graph.sizes, graph.device
    edge_index, edge_type = graph.edge_index, graph.edge_type
    normalization = graph.relational_graph.normalization
    count = sizes.num_users + sizes.num_items
    adjacency = torch.zeros(count, count, device=device)
    adjacency[tuple(edge_index[:, edge_index.amax(0) < count])] = 1
    scale = graph.relational_graph.degrees[0][:count].rsqrt().nan_to_num(posinf=0)
    similarity = (adjacency @ adjacency + adjacency) * scale.outer(scale)
    table = (0.01 * torch.randn(sizes.num_nodes, 64, device=device)).requires_grad_()
    scalars = torch.ones(sizes.num_directed_relations, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([table, scalars], 1e-3, weight_decay=values["weight_decay"])
    conv = SimpleConv()
    sampler = BprSampler(graph, values["batch_size"], values["num_negatives"])
    batches = list(sampler(torch.Generator(device)))
    users, positives = (
        index.repeat_interleave(values["num_negatives"]) for index in batches[0][:2]
    )
    positives, negatives = positives + sizes.num_users, batches[0][2].flatten() + sizes.num_users

    def compute_contrastive_term(left: Tensor, right: Tensor) -> Tensor:
        cosine = F.normalize(table[left]) @ F.normalize(table[right]).t()
        exponent = (1 - similarity[left.unsqueeze(1), right]) * cosine / 0.6
        return ((1 - scale[left].outer(scale[right])) * exponent.exp()).sum()

    def run_step() -> None:
        layers = [F.dropout(table, values["dropout"])]
        edge_weight = normalization * scalars.index_select(0, edge_type)
        for _ in range(values["num_layers"]):
            layers.append(conv(layers[-1], edge_index, edge_weight))
        x = torch.stack(layers).mean(0)
        loss = -F.logsigmoid((x[users] * (x[positives] - x[negatives])).sum(1)).mean()
        loss = loss + values["beta_u"] * compute_contrastive_term(users, users)
        loss = loss + values["beta_i"] * compute_contrastive_term(positives, negatives)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return measure_median_seconds(run_step) * len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    for dataset in arguments.datasets:
        data = load_dataset(dataset)
        graph = CollaborativeGraph.from_hetero_data(split_interactions(data), device)
        values = resolve_hyperparameters(LightKG, "paper", data.dataset_name, {"max_epochs": 9})
        history = Trainer().fit_model(LightKG, values, graph, None).history
        ours, plain = statistics.median(history.epoch_seconds), measure_plain_epoch(graph, values)
        print(
            f"{data.dataset_name}: ours {ours:.3f} s, plain PyG {plain:.3f} s, {plain / ours:.1f}x"
        )


if __name__ == "__main__":
    main()
