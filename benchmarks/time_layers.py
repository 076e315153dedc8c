"""Time each layer's forward and backward pass beside its plain PyG counterpart.

    python benchmarks/time_layers.py [--layers lightkg,kgat,kgin] [--edge-counts 1e2,1e5]

Both sides get the same plain `edge_index`. `repeated` passes one graph to every call, and `new`
passes another graph each time, so that preparation is included.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import psutil
import torch
from torch import Tensor
from torch_geometric.nn import LGConv, MessagePassing
from torch_geometric.utils import softmax

from pyg_kgrec.nn import KGATConv, KGINConv, LightKGConv

CHANNELS, NUM_RELATIONS, MEAN_DEGREE = 64, 16, 20

type Graph = tuple[Tensor, Tensor]
type Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class PlainKGINConv(MessagePassing):
    def __init__(self, conv: KGINConv) -> None:
        super().__init__(aggr="mean")
        self.weight = conv.weight

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, edge_type=edge_type)

    def message(self, x_j: Tensor, edge_type: Tensor) -> Tensor:
        return self.weight.index_select(0, edge_type) * x_j


class PlainKGATConv(MessagePassing):
    """Projects both ends of every edge, one relation at a time."""

    def __init__(self, conv: KGATConv) -> None:
        super().__init__(aggr="sum")
        self.attention, self.node_update = conv.attention, conv.node_update

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        edge_index = edge_index[:, edge_type.argsort()]
        counts = edge_type.bincount(minlength=NUM_RELATIONS).tolist()
        return self.node_update(x, self.propagate(edge_index, x=x, counts=counts))

    def message(self, x_i: Tensor, x_j: Tensor, counts: list, index: Tensor, size_i: int) -> Tensor:
        parameters = (self.attention.projection, self.attention.relation_embedding)
        logits = [
            (source @ projection * torch.tanh(target @ projection + translation)).sum(1)
            for target, source, projection, translation in zip(
                x_i.split(counts), x_j.split(counts), *parameters, strict=True
            )
        ]
        return softmax(torch.cat(logits), index, num_nodes=size_i).unsqueeze(1) * x_j


def create_layers(name: str, device: torch.device) -> tuple[torch.nn.Module, Layer, int]:
    """Return our layer, the baseline, and its peak number of [num_edges, channels] tensors."""
    if name == "lightkg":
        baseline = LGConv()
        return LightKGConv(NUM_RELATIONS).to(device), lambda x, index, _: baseline(x, index), 2
    if name == "kgin":
        conv = KGINConv(CHANNELS, NUM_RELATIONS).to(device)
        return conv, PlainKGINConv(conv), 5
    conv = KGATConv(CHANNELS, CHANNELS, NUM_RELATIONS).to(device)
    return conv, PlainKGATConv(conv), 8


def generate_graph(num_edges: int, num_nodes: int, seed: int, device: torch.device) -> Graph:
    """Return unsorted edges with skewed degrees. Each target has up to 3 of the relations."""
    generator = torch.Generator().manual_seed(seed)
    rank = (torch.rand(2, num_edges, generator=generator).square() * num_nodes).long()
    edge_index = torch.randperm(num_nodes, generator=generator)[rank.clamp(max=num_nodes - 1)]
    edge_type = (
        edge_index[1] + torch.randint(3, (num_edges,), generator=generator)
    ) % NUM_RELATIONS
    return edge_index.to(device), edge_type.to(device)


def measure_seconds(
    layers: list[Layer], x: Tensor, graphs: list[Graph], min_seconds: float
) -> list[float]:
    """Return each layer's median time. The layers alternate, and the first round is a warm-up."""
    samples: list[list[float]] = [[] for _ in layers]
    grad, deadline = torch.randn_like(x), time.perf_counter() + min_seconds
    for graph in itertools.cycle(graphs):
        for layer, seconds in zip(layers, samples, strict=True):
            x.grad = None
            start_time = time.perf_counter()
            layer(x, *graph).backward(grad)
            if x.is_cuda:
                torch.cuda.synchronize(x.device)
            seconds.append(time.perf_counter() - start_time)
        if len(samples[0]) > 3 and time.perf_counter() > deadline:
            break
    return [statistics.median(seconds[1:]) for seconds in samples]


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", default="lightkg,kgin,kgat")
    parser.add_argument("--edge-counts", default="1e2,1e3,1e4,1e5,1e6,1e7")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--min-seconds", type=float, default=1.0, help="per measurement")
    parser.add_argument("--compile", action="store_true", help="run our layers under torch.compile")
    arguments = parser.parse_args()
    device = arguments.device

    print(f"{device}, {torch.get_num_threads()} threads, {CHANNELS} channels")
    print("| Layer | Edges | Graph | Ours, ms | Plain PyG, ms | Speed-up |")
    print("|---|---|---|---|---|---|")
    edge_counts = [int(float(text)) for text in arguments.edge_counts.split(",")]
    for name, num_edges in itertools.product(arguments.layers.split(","), edge_counts):
        conv, baseline, buffer_count = create_layers(name, device)
        layers = [torch.compile(conv, fullgraph=True) if arguments.compile else conv]
        if 4 * CHANNELS * num_edges * buffer_count < 0.7 * get_free_bytes(device):
            layers.append(baseline)
        num_nodes = max(num_edges // MEAN_DEGREE, 10)
        x = torch.randn(num_nodes, CHANNELS, device=device, requires_grad=True)
        graphs = [generate_graph(num_edges, num_nodes, seed, device) for seed in range(3)]
        for mode, mode_graphs in (("repeated", graphs[:1]), ("new", graphs)):
            seconds, *others = measure_seconds(layers, x, mode_graphs, arguments.min_seconds)
            comparison = "exceeds memory | "
            if others:
                comparison = f"{others[0] * 1e3:.2f} | {others[0] / seconds:.1f}x"
            row = f"{type(conv).__name__} | {num_edges:,} | {mode} | {seconds * 1e3:.2f}"
            print(f"| {row} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()
