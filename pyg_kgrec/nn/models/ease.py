"""EASE (Steck, 2019, arXiv 1905.03375)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.errors import DivergenceError
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.item_item import CHUNK_ENTRIES, ItemItemModel
from pyg_kgrec.nn.sparse import sum_rows

_L2_WEIGHTS = [mantissa * 10.0**exponent for exponent in range(6) for mantissa in (1, 3)]


class EASE(ItemItemModel):
    """Ridge regression of each item's column on all other columns, in closed form.

    Item `i` has the penalty `l2_weight + degree_l2_weight * G[i, i]`, where `G` is the Gram matrix.
    The solve covers the items that have an interaction, or the `max_items` most popular of them.
    """

    selection_grids = {"l2_weight": _L2_WEIGHTS}
    search_space = {
        "l2_weight": _L2_WEIGHTS[2:9],
        "degree_l2_weight": [0.0, 0.3, 1.0, 3.0],
        "user_degree_exponent": [0.0, 0.25, 0.5],
    }

    l2_weight = Hyperparameter[float | None](None, float, above=0)
    degree_l2_weight = Hyperparameter(0.0, minimum=0)
    max_items = Hyperparameter[int | None](None, int, minimum=1)

    item_index: Tensor  # [num_solved], ascending
    weight: Tensor  # [num_solved, num_solved], from a history item to a scored item

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self.register_buffer("item_index", torch.zeros(1, dtype=torch.long))
        self.register_buffer("weight", torch.zeros(1, 1))

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        max_items = hyperparameters["max_items"] or sizes.num_items
        num_solved = min(max_items, sizes.num_items, sizes.num_interactions)
        # The solve is in place. A search also keeps the best weights so far.
        matrix_count = 1 if hyperparameters["l2_weight"] else 2
        chunk_bytes = 12 * min(CHUNK_ENTRIES, num_solved**2)
        return 4 * matrix_count * num_solved**2 + chunk_bytes + 50 * sizes.num_interactions

    @classmethod
    def suggest_memory_reduction(cls) -> str:
        return (
            "Its weights are a dense item-by-item matrix. Use model itemknn or lightkg, whose "
            "memory is linear in the items, or set max_items."
        )

    def get_initial_values(self) -> Mapping[str, float]:
        sizes = self.sizes
        history_length = max(sizes.num_interactions / sizes.num_users, 1)
        estimate = 30 * history_length ** (0.5 - self.user_degree_exponent)
        return {"l2_weight": min(_L2_WEIGHTS, key=lambda value: abs(math.log(value / estimate)))}

    def fit_weights(self, graph: CollaborativeGraph) -> None:
        popularity = graph.item_popularity
        count = min(max(int(popularity.count_nonzero()), 1), self.max_items or popularity.numel())
        item_index = popularity.argsort(descending=True, stable=True)[:count].sort().values
        gram = torch.empty(count, count, device=graph.device)
        for rows, block in self.iterate_cooccurrences(graph, item_index):
            for start in range(0, block.shape[0], step := max(CHUNK_ENTRIES // count, 1)):
                dense_block = torch.from_numpy(block[start : start + step].toarray())
                gram[rows][start : start + step] = dense_block
        gram.diagonal().mul_(1 + self.degree_l2_weight).add_(self.l2_weight or 0)

        # LAPACK overwrites a column-major matrix without a copy, and `gram` is symmetric.
        factor, status = gram.t(), torch.zeros((), dtype=torch.int32, device=graph.device)
        torch.linalg.cholesky_ex(factor, out=(factor, status))
        if status:
            raise DivergenceError(
                f"The Gram matrix is singular in float32 at l2_weight={self.l2_weight}. "
                "Raise l2_weight."
            )
        precision = torch.cholesky_inverse(factor, out=factor).t()
        self.item_index = item_index
        self.weight = precision.div_(-precision.diagonal()).fill_diagonal_(0).contiguous()

    def _find_positions(self, item_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return each item's row of `weight`, and 1.0 if the solve covered the item, else 0.0."""
        position = torch.searchsorted(self.item_index, item_index.contiguous())
        position.clamp_(max=len(self.item_index) - 1)
        return position, (self.item_index[position] == item_index).to(self.weight.dtype)

    def sum_history_weights(self, queries: UserQueries) -> Tensor:
        position, is_solved = self._find_positions(queries.history_item_index)
        total = sum_rows(queries.history_pointer, position, is_solved, self.weight)
        scores = total.new_zeros(len(queries), self.sizes.num_items)
        return scores.scatter_(1, self.item_index.expand_as(total), total)

    def get_item_weights(self, source_index: Tensor, target_index: int) -> Tensor:
        rows, is_solved = self._find_positions(source_index)
        column, is_target_solved = self._find_positions(source_index.new_tensor([target_index]))
        return self.weight[rows, column] * is_solved * is_target_solved
