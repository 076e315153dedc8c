"""Small random inputs that several test modules share."""

import pytest
import torch

from pyg_kgrec.data.schema import create_hetero_data
from pyg_kgrec.nn import CollaborativeGraph

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda:0", marks=requires_cuda)]


def create_random_data(num_users=12, num_items=15, num_rows=70, seed=0):
    """Return data with item-entity, item-item and user-item triples, some of them parallel."""
    generator = torch.Generator().manual_seed(seed)

    def draw_edges(num_heads, num_tails, count):
        sizes = (num_heads, num_tails)
        return torch.stack([torch.randint(size, (count,), generator=generator) for size in sizes])

    counts = {"user": num_users, "item": num_items, "entity": 5}
    interactions = draw_edges(num_users, num_items, num_rows)
    genres = draw_edges(num_items, 5, num_items)
    return create_hetero_data(
        {key: [f"{key}{index}" for index in range(count)] for key, count in counts.items()},
        interactions,
        {
            ("item", "genre", "entity"): genres,
            ("item", "tag", "entity"): genres[:, :4],
            ("item", "sequel", "item"): draw_edges(num_items, num_items, 6),
            ("user", "reviewed", "item"): interactions[:, :3],
        },
    )


def create_random_graph(device="cpu", **options):
    return CollaborativeGraph.from_hetero_data(create_random_data(**options), device)


def create_dense_matrix(edge_index, shape):
    """Return the binary float64 matrix with a 1 at each (row, column) pair."""
    matrix = torch.zeros(shape, dtype=torch.float64, device=edge_index.device)
    matrix[edge_index[0], edge_index[1]] = 1
    return matrix
