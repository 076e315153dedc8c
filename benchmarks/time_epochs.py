"""Time epochs and whole fits beside PyG's own LightGCN, and the kernel against memory bandwidth.

Usage: python benchmarks/time_epochs.py DATASET... [--models lightkg,lightgcn] [--device cpu]
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch_geometric.data import HeteroData
from torch_geometric.nn import LightGCN
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from pyg_kgrec.data import load_dataset, split_interactions
from pyg_kgrec.nn import CollaborativeGraph
from pyg_kgrec.registry import resolve_model_class
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.experiment import PreparedSplit
from pyg_kgrec.training.loop import TrainingHistory
from pyg_kgrec.training.presets import resolve_hyperparameters
from pyg_kgrec.training.trainer import Trainer

BATCH_SIZE = 2048


def measure_median_seconds(run: Callable[[], object], repeat_count: int = 30) -> float:
    """Return the median duration of `run`, after three untimed calls."""
    end_times = []
    for _ in range(repeat_count + 3):
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        end_times.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(end_times[2:]))


def measure_baseline_epoch(graph: CollaborativeGraph) -> float:
    """Time an epoch of PyG's LightGCN at its fastest: a pre-normalised CSR matrix."""
    sizes, device = graph.sizes, graph.device
    num_nodes = sizes.num_users + sizes.num_items
    edge_index, weight = gcn_norm(
        graph.without_kg.edge_index, None, num_nodes, add_self_loops=False
    )
    adjacency = to_torch_csr_tensor(edge_index, weight, num_nodes)
    model = LightGCN(num_nodes, 64, 2, normalize=False).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def run_step() -> None:
        rows = torch.randint(sizes.num_interactions, (BATCH_SIZE,), device=device)
        users, positives = edge_index[:, rows]
        negatives = torch.randint(sizes.num_users, num_nodes, (BATCH_SIZE,), device=device)
        pairs = torch.stack([users.repeat(2), torch.cat([positives, negatives])])
        optimizer.zero_grad()
        model.recommendation_loss(*model(adjacency, pairs).chunk(2), pairs.unique()).backward()
        optimizer.step()

    return measure_median_seconds(run_step) * math.ceil(sizes.num_interactions / BATCH_SIZE)


def print_kernel_bandwidth(graph: CollaborativeGraph) -> None:
    """Compare the bytes that one propagation must move per second with a large copy's."""
    sizes = graph.sizes
    x = torch.randn(sizes.num_nodes, 64, device=graph.device)
    adjacency = graph.relational_graph.adjacency
    seconds = measure_median_seconds(lambda: adjacency @ x)
    # Per edge: a source row, an index and a weight. Per node: an output row.
    kernel_rate = (sizes.num_edges * (256 + 8) + sizes.num_nodes * 256) / seconds
    source = torch.ones(2**28, device=graph.device)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / measure_median_seconds(lambda: target.copy_(source), 5)
    print(
        f"  kernel: {seconds * 1e3:.3f} ms for {sizes.num_edges:,} edges, "
        f"{kernel_rate / 1e9:.0f} GB/s = {kernel_rate / copy_rate:.2f}x the bandwidth of a 1 GiB "
        f"copy ({copy_rate / 1e9:.0f} GB/s)"
    )


def time_paper_epochs(
    name: str, dataset_name: str, graph: CollaborativeGraph, num_epochs: int
) -> list[tuple[float, float]]:
    """Return (our epoch, baseline epoch) seconds. They alternate, so both see the same load."""
    timings = []

    def record_timing(history: TrainingHistory) -> None:
        timings.append((history.epoch_seconds[-1], measure_baseline_epoch(graph)))

    model_class = resolve_model_class(name)
    values = resolve_hyperparameters(model_class, "paper", dataset_name, {"max_epochs": num_epochs})
    Trainer(epoch_callback=record_timing).fit_model(model_class, values, graph, None)
    return timings


def time_default_fit(name: str, data: HeteroData, device: torch.device, seed: int) -> float:
    start_time = time.perf_counter()
    prepared = PreparedSplit(split_interactions(data), device)
    Trainer(seed).fit_model(resolve_model_class(name), {}, prepared.graph, prepared.validation)
    return time.perf_counter() - start_time


def print_ratio(label: str, timings: list[tuple[float, float]]) -> None:
    seconds, baseline = (statistics.median(column) for column in zip(*timings, strict=True))
    print(
        f"  {label}: {seconds:.3f} s = {seconds / baseline:.3f} baseline epochs of {baseline:.3f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--models", default="lightkg,lightgcn,kgat,kgin")
    parser.add_argument("--fit-models", default="", help="also time their whole default fits")
    parser.add_argument("--num-epochs", type=int, default=3)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)

    for dataset in arguments.datasets:
        data = load_dataset(dataset)
        split = split_interactions(data)
        graph = PreparedSplit(split, device).graph
        print(f"{data.dataset_name} on {device}, {torch.get_num_threads()} threads")
        print_kernel_bandwidth(graph)

        for name in filter(None, arguments.models.split(",")):
            timings = time_paper_epochs(name, data.dataset_name, graph, arguments.num_epochs)
            print_ratio(f"{name}, paper epoch", timings)
        for name in filter(None, arguments.fit_models.split(",")):
            timings = [
                (time_default_fit(name, data, device, seed), measure_baseline_epoch(graph))
                for seed in range(3)
            ]
            print_ratio(f"{name}, whole default fit", timings)


if __name__ == "__main__":
    main()
