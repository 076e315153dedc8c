"""The base class of closed-form models that score a history through item-to-item weights."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import GraphEncoding, RecommendationModel, Shard
from pyg_kgrec.nn.paths import SIMILARITY_RELATION, PathFinder, ScoredPath
from pyg_kgrec.settings import EvaluationProtocol

if TYPE_CHECKING:
    from pyg_kgrec.training.evaluation import EvaluationSet
    from pyg_kgrec.training.trainer import Trainer

CHUNK_ENTRIES = 2**21
TIE_BREAK_WEIGHT = 1e-9  # Of log popularity. It orders the items that the history does not reach.


class ItemItemModel(RecommendationModel[GraphEncoding]):
    """A subclass computes the weights in `fit_weights`, and stores them in its own format.

    Attributes:
        selection_grids: The candidates of each hyperparameter that is selected on validation when
            it is `None`. The search starts at `get_initial_values` and follows improvements.
    """

    supported_protocols = frozenset({EvaluationProtocol.TRANSDUCTIVE, EvaluationProtocol.NEW_USERS})
    selection_grids: ClassVar[Mapping[str, Sequence[float]]] = {}

    user_degree_exponent = Hyperparameter(0.0, minimum=0, maximum=1)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self._open_names = [n for n in self.selection_grids if self.hyperparameters[n] is None]
        initial_values = self.get_initial_values()
        self.hyperparameters |= {name: initial_values[name] for name in self._open_names}

    @abstractmethod
    def get_initial_values(self) -> Mapping[str, float]:
        """Return one value of each of `selection_grids`, chosen from `sizes` alone."""

    @abstractmethod
    def fit_weights(self, graph: CollaborativeGraph) -> None:
        """Assign new tensors to the buffers, for the current hyperparameters."""

    @abstractmethod
    def sum_history_weights(self, queries: UserQueries) -> Tensor:
        """Return the [num_queries, num_items] sums of the weight rows of each history."""

    @abstractmethod
    def get_item_weights(self, source_index: Tensor, target_index: int) -> Tensor:
        """Return the weight of each item of `source_index` on one scored item."""

    def prepare_state(self, graph: CollaborativeGraph, generator: torch.Generator) -> None:
        self.fit_weights(graph)

    def fit_members(
        self, graph: CollaborativeGraph, trainer: "Trainer", validation: "EvaluationSet | None"
    ) -> None:
        if not (validation and self._open_names):
            return
        compute_score = partial(self._compute_validation_score, graph, validation, trainer.shard)
        best_score = compute_score()
        for name in self._open_names:
            grid = self.selection_grids[name]
            start = grid.index(self.hyperparameters[name])
            for candidates in (grid[start + 1 :], grid[:start][::-1]):
                for value in candidates:
                    best_value, best_buffers = self.hyperparameters[name], dict(self._buffers)
                    self.hyperparameters[name] = value
                    self.fit_weights(graph)
                    if (score := compute_score()) <= best_score:
                        self.hyperparameters[name] = best_value
                        self._buffers.update(best_buffers)
                        break
                    best_score = score
                if self.hyperparameters[name] != grid[start]:
                    break

    def _compute_validation_score(
        self, graph: CollaborativeGraph, validation: "EvaluationSet", shard: Shard
    ) -> float:
        name, _, cutoff = self.validation_metric.lower().partition("@")
        sample = validation.early_stopping_sample
        score_items = partial(self.score_items, self.encode_graph(graph))
        item_index = sample.rank_items(score_items, int(cutoff), shard)
        return sample.evaluate_ranking(item_index, [int(cutoff)]).metrics[f"{name}@{int(cutoff)}"]

    def encode_graph(self, graph: CollaborativeGraph) -> GraphEncoding:
        return GraphEncoding(graph)

    def score_items(self, encoding: GraphEncoding, queries: UserQueries) -> Tensor:
        prior = TIE_BREAK_WEIGHT * encoding.graph.item_popularity.log1p()
        return self.sum_history_weights(queries).add_(prior)

    def create_path_finder(self, encoding: GraphEncoding) -> PathFinder:
        """A history item contributes its weight on the scored item."""
        offset = self.sizes.num_users

        def find_paths(query: UserQueries, item_index: int, count: int) -> list[ScoredPath]:
            history = query.history_item_index
            weights, order = self.get_item_weights(history, item_index).topk(
                min(count, len(history))
            )
            return [
                ScoredPath((offset + source, offset + item_index), (0, SIMILARITY_RELATION), weight)
                for source, weight in zip(history[order].tolist(), weights.tolist(), strict=True)
            ]

        return find_paths

    def iterate_cooccurrences(
        self, graph: CollaborativeGraph, item_index: Tensor
    ) -> Iterator[tuple[slice, scipy.sparse.csr_array]]:
        """Yield row blocks of `X.T @ D @ X` over `item_index`, of about `CHUNK_ENTRIES` entries.

        `D` holds each user's history length to the power of `-user_degree_exponent`.
        """
        users, items = graph.interactions.cpu().numpy().astype(np.int32)
        length = graph.history_length.cpu().numpy()
        shape = (self.sizes.num_users, self.sizes.num_items)
        values = length[users] ** np.float32(-self.user_degree_exponent / 2)
        matrix = scipy.sparse.csr_array((values, (users, items)), shape)
        matrix = matrix[:, item_index.cpu().numpy()]
        transposed = matrix.T.tocsr()
        row_bound = np.minimum(transposed.sign() @ length, matrix.shape[1]).astype(np.int64)
        cumulative = row_bound.cumsum()
        thresholds = np.arange(1, math.ceil(row_bound.sum() / CHUNK_ENTRIES)) * CHUNK_ENTRIES
        bounds = np.unique([0, *cumulative.searchsorted(thresholds), matrix.shape[1]]).tolist()
        for rows in map(slice, bounds, bounds[1:]):
            yield rows, transposed[rows] @ matrix
