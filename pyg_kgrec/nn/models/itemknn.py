"""Item-based nearest neighbours with an asymmetric cosine similarity."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.item_item import CHUNK_ENTRIES, ItemItemModel
from pyg_kgrec.nn.sparse import compute_sort_order

_MAX_FLOAT_BITS = 2**31 - 1  # Positive floats sort like their bit patterns.


class ItemKNN(ItemItemModel):
    """Each history item `i` adds its similarity to its `num_neighbors` most similar items `j`.

    The similarity is `G[i, j] / (n[i] ** (1 - a) * n[j] ** a + shrinkage)`, with the co-occurrence
    counts `G`, the popularities `n` and `a = popularity_exponent`. `a = 0.5` is the cosine.
    """

    selection_grids = {
        "popularity_exponent": [0.0, 0.2, 0.35, 0.5, 0.65],
        "shrinkage": [0.0, 3.0, 10.0, 30.0, 100.0, 300.0],
        "num_neighbors": [10, 20, 50, 100, 200, 400],
    }
    search_space = {**selection_grids, "user_degree_exponent": [0.0, 0.5, 1.0]}

    popularity_exponent = Hyperparameter[float | None](None, float, minimum=0, maximum=1)
    shrinkage = Hyperparameter[float | None](None, float, minimum=0)
    num_neighbors = Hyperparameter[int | None](None, int, minimum=1)

    neighbor_index: Tensor  # [num_items, num_neighbors]
    neighbor_weight: Tensor  # The same shape. 0 marks padding.

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self.register_buffer("neighbor_index", torch.zeros(sizes.num_items, 1, dtype=torch.int32))
        self.register_buffer("neighbor_weight", torch.zeros(sizes.num_items, 1))

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        width = hyperparameters["num_neighbors"] or max(cls.selection_grids["num_neighbors"])
        table_bytes = 8 * sizes.num_items * min(width, sizes.num_items)
        chunk_bytes = 80 * min(CHUNK_ENTRIES, sizes.num_items**2)
        return int(2 * table_bytes) + chunk_bytes + 50 * sizes.num_interactions

    @classmethod
    def suggest_memory_reduction(cls) -> str:
        return "Lower num_neighbors."

    def get_initial_values(self) -> Mapping[str, float]:
        return {"popularity_exponent": 0.35, "shrinkage": 10.0, "num_neighbors": 100}

    def fit_weights(self, graph: CollaborativeGraph) -> None:
        num_items = self.sizes.num_items
        width = min(self.num_neighbors or num_items, num_items)
        neighbor_index = torch.zeros(num_items, width, dtype=torch.int32)
        neighbor_weight = torch.zeros(num_items, width)
        popularity, exponent = graph.item_popularity.cpu(), self.popularity_exponent or 0
        source_norm, target_norm = popularity ** (1 - exponent), popularity**exponent
        for rows, block in self.iterate_cooccurrences(graph, torch.arange(num_items)):
            pointer, column = torch.from_numpy(block.indptr), torch.from_numpy(block.indices).int()
            row = torch.repeat_interleave(pointer.diff().long())
            norm = source_norm[rows].index_select(0, row) * target_norm.index_select(0, column)
            weight = torch.from_numpy(block.data) / (norm + (self.shrinkage or 0))
            weight.masked_fill_(column == row + rows.start, 0)
            keys = (row << 31) + (_MAX_FLOAT_BITS - weight.view(torch.int32))
            order = compute_sort_order(keys, block.shape[0] << 31)
            rank = torch.arange(row.numel()) - pointer.index_select(0, row)
            kept = (rank < width).nonzero().flatten()
            neighbor_index[rows][row[kept], rank[kept]] = column[order[kept]]
            neighbor_weight[rows][row[kept], rank[kept]] = weight[order[kept]]
        self.neighbor_index = neighbor_index.to(graph.device)
        self.neighbor_weight = neighbor_weight.to(graph.device)

    def sum_history_weights(self, queries: UserQueries) -> Tensor:
        num_items = self.sizes.num_items
        scores = self.neighbor_weight.new_zeros(len(queries) * num_items)
        chunk_size = max(CHUNK_ENTRIES // self.neighbor_index.size(1), 1)
        for rows, items in zip(
            queries.history_row.split(chunk_size),
            queries.history_item_index.split(chunk_size),
            strict=True,
        ):
            position = self.neighbor_index.index_select(0, items) + (rows * num_items).unsqueeze(1)
            weight = self.neighbor_weight.index_select(0, items)
            scores.scatter_add_(0, position.flatten(), weight.flatten())
        return scores.view(len(queries), num_items)

    def get_item_weights(self, source_index: Tensor, target_index: int) -> Tensor:
        is_target = self.neighbor_index[source_index] == target_index
        return (self.neighbor_weight[source_index] * is_target).sum(1)
