"""LightPath: scores an item by the weighted paths that reach it from a user's history."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, GraphEncoding, RecommendationModel, Shard, TrainingPhase
from pyg_kgrec.nn.models.lightpath_graph import (
    NUM_ITEM_FEATURES,
    NUM_POPULARITY_FEATURES,
    LayeredPathSearch,
    PathGraph,
    compute_prior_features,
    get_path_graph,
)
from pyg_kgrec.nn.objectives.masked_softmax import EXCLUDED_LOGIT
from pyg_kgrec.nn.paths import PathFinder, ScoredPath
from pyg_kgrec.nn.sparse import SparseMatrix
from pyg_kgrec.settings import EvaluationProtocol

CHUNK_QUERIES = {"cpu": 64, "cuda": 512}
INITIAL_SCALE = 30.0
# The exponents and the prior multiply logarithms, so they take smaller steps than the weights.
COEFFICIENT_STEP = 0.2


@dataclass
class PathEncoding(GraphEncoding):
    """The weighted matrix of each layer of `path_graph`, and each item's prior score."""

    path_graph: PathGraph
    matrices: list[SparseMatrix]
    item_bias: Tensor
    term_weight: Tensor  # [num_layers, 2, num_items]


class LightPath(RecommendationModel[PathEncoding]):
    """Propagates a history along typed edges, with no parameter per node. See docs/ensemble.md."""

    supported_protocols = frozenset(EvaluationProtocol)
    new_user_method = "propagated from the history"
    default_hyperparameters = {"max_epochs": 10, "early_stopping_epochs": 3, "average_decay": 0.9}
    search_space = {
        "learning_rate": [0.03, 0.06, 0.1, 0.2],
        "num_layers": [2, 4, 6],
        "mask_share": [0.05, 0.1, 0.2],
        "weight_decay_scale": [0.3, 1.0, 3.0, 10.0],
    }

    num_layers = Hyperparameter(4, minimum=1, maximum=16)
    batch_size = Hyperparameter(128, minimum=1)
    steps_per_epoch = Hyperparameter(20, minimum=1)
    mask_share = Hyperparameter(0.1, above=0, maximum=0.5)
    learning_rate = Hyperparameter(0.1, above=0)
    weight_decay_scale = Hyperparameter(3.0, minimum=0)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        num_layers, num_relations = self.num_layers, sizes.num_directed_relations
        # An edge's coefficients are its layer's plus its relation's, which decay to 0. Per layer:
        # the log weight, and the exponents of the source's and of the target's degree.
        self.layer_coefficients = Parameter(torch.zeros(2, num_layers, 3))
        self.relation_coefficients = Parameter(torch.zeros(num_relations, num_layers, 3))
        self.history_exponent = Parameter(torch.zeros(()))
        # Per layer, one term for the paths that end in an interaction and one for the others.
        self.log_scale = Parameter(torch.full((num_layers, 2), math.log(INITIAL_SCALE)))
        self.term_weight = Parameter(torch.full((num_layers, 2), 0.5))
        # A term's weight varies with the scored item, linearly in its popularity features.
        self.term_coefficients = Parameter(torch.zeros(num_layers, 2, NUM_POPULARITY_FEATURES))
        self.item_coefficients = Parameter(torch.zeros(NUM_ITEM_FEATURES))
        self.item_relation_coefficients = Parameter(torch.zeros(num_relations, 3))

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        num_layers = hyperparameters["num_layers"]
        column_bytes = 4 * (num_layers + 2) * (sizes.num_nodes + 6 * sizes.num_items)
        return hyperparameters["batch_size"] * column_bytes + 80 * num_layers * sizes.num_edges

    @classmethod
    def suggest_memory_reduction(cls) -> str:
        return "Lower batch_size or num_layers."

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        blocks = ("relation", "inverse_relation")
        return {"relation_coefficients": blocks, "item_relation_coefficients": blocks}

    def encode_graph(self, graph: CollaborativeGraph) -> PathEncoding:
        path_graph = get_path_graph(graph, self.num_layers)
        weight = graph.interaction_weight
        edge_mask = torch.cat([weight, weight.new_ones(graph.sizes.num_triples)] * 2)
        degree = edge_mask.new_zeros(path_graph.pair_node.numel())
        log_degree = degree.scatter_add(0, path_graph.edge_pair, edge_mask).clamp(min=1).log()

        relations = torch.arange(self.sizes.num_directed_relations, device=graph.device)
        is_triple = (relations % self.sizes.num_relations != 0).long()
        coefficients = self.layer_coefficients[is_triple] + self.relation_coefficients
        matrices = []
        for layer, values in zip(path_graph.layers, coefficients.unbind(1), strict=False):
            log_weight, source_offset, target_offset = values.unbind(1)
            # An edge's target pair has the inverse of the edge's relation.
            target_offset = target_offset.roll(self.sizes.num_relations)
            log_weight, source_offset, target_offset = (
                column.index_select(0, path_graph.pair_relation)
                for column in (log_weight, source_offset, target_offset)
            )
            source_term = (0.5 + COEFFICIENT_STEP * source_offset) * log_degree
            target_term = (0.5 + COEFFICIENT_STEP * target_offset) * log_degree
            edge_weight = (log_weight - source_term).exp().index_select(0, layer.source_pair)
            edge_weight = edge_weight * (-target_term).exp().index_select(0, layer.target_pair)
            edge_weight = edge_weight * edge_mask.index_select(0, layer.edge)
            matrices.append(SparseMatrix(layer.pattern, edge_weight))
        item_features, pair_features = compute_prior_features(graph, path_graph, log_degree)
        pair_weight = self.item_relation_coefficients.index_select(0, path_graph.pair_relation)
        node_bias = weight.new_zeros(graph.sizes.num_nodes).scatter_add(
            0, path_graph.pair_node, (pair_features * pair_weight).sum(1)
        )
        offset = (
            item_features @ self.item_coefficients + node_bias[graph.sizes.get_node_slice("item")]
        )
        item_bias = 0.5 * graph.item_popularity.log1p() + COEFFICIENT_STEP * offset
        term_offset = self.term_coefficients @ item_features[:, :NUM_POPULARITY_FEATURES].t()
        term_weight = self.term_weight.unsqueeze(2) + COEFFICIENT_STEP * term_offset
        return PathEncoding(graph, path_graph, matrices, item_bias, term_weight)

    def compute_history_weight(self, history_length: Tensor) -> Tensor:
        """Return the value that each item of a history starts with."""
        return history_length.clamp(min=1) ** -(0.5 + COEFFICIENT_STEP * self.history_exponent)

    def _propagate(
        self, encoding: PathEncoding, history: Tensor
    ) -> Iterator[tuple[tuple[int, int], Tensor]]:
        """Yield each term's (layer, ends in a triple) index and [num_items, num_queries] values."""
        x = history
        for index, layer in enumerate(encoding.path_graph.layers):
            *item_blocks, x = (encoding.matrices[index] @ x).split(layer.block_sizes)
            terms = {(index, kind): block for kind, block in enumerate(item_blocks) if len(block)}
            yield from terms.items()
            if terms and index + 1 < len(encoding.matrices):
                x = torch.cat([reduce(torch.add, terms.values()), x])

    def _score_histories(self, encoding: PathEncoding, history: Tensor) -> Tensor:
        """Map binary [num_items, num_queries] histories to scores of the same shape."""
        # Propagation is linear, so the history weight joins the scale: `history` needs no gradient.
        history_weight = self.compute_history_weight(history.sum(0))
        scores = encoding.item_bias.unsqueeze(1).expand_as(history)
        for term, values in self._propagate(encoding, history):
            scale = self.log_scale[term].exp() * history_weight
            scores = _AddLogTerm.apply(scores, values, scale, encoding.term_weight[term])
        return scores

    def _expand_histories(self, queries: UserQueries) -> Tensor:
        history = self.log_scale.new_zeros(self.sizes.num_items, len(queries))
        history[queries.history_item_index, queries.history_row] = 1
        return history

    def create_path_finder(self, encoding: PathEncoding) -> PathFinder:
        """Each term of a score is divided among its paths, in proportion to their weights."""
        search = LayeredPathSearch(encoding.graph, encoding.path_graph, encoding.matrices)

        def find_paths(query: UserQueries, item_index: int, count: int) -> list[ScoredPath]:
            history = self._expand_histories(query)
            scales = self.log_scale.exp() * self.compute_history_weight(history.sum())
            rates = torch.zeros_like(scales)
            for term, values in self._propagate(encoding, history):
                if (value := values[item_index, 0]) > 0:
                    weight = encoding.term_weight[term][item_index]
                    rates[term] = weight * (scales[term] * value).log1p() / value
            return search.find_paths(query.history_item_index, item_index, rates.cpu(), count)

        return torch.no_grad()(find_paths)

    def score_items(self, encoding: PathEncoding, queries: UserQueries) -> Tensor:
        scores = encoding.item_bias.new_empty(len(queries), self.sizes.num_items)
        chunk_size = CHUNK_QUERIES.get(scores.device.type, CHUNK_QUERIES["cpu"])
        for start in range(0, len(queries), chunk_size):
            history = self._expand_histories(queries.slice_queries(start, start + chunk_size))
            scores[start : start + chunk_size] = self._score_histories(encoding, history).t()
        return scores

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        decayed = [
            self.relation_coefficients,
            self.term_coefficients,
            self.item_relation_coefficients,
        ]
        others = [p for p in self.parameters() if not any(p is q for q in decayed)]
        weight_decay = self.weight_decay_scale / max(self.sizes.num_interactions, 1)
        groups = [
            {"params": decayed, "lr": self.learning_rate, "weight_decay": weight_decay},
            {"params": others, "lr": self.learning_rate, "weight_decay": 0.0},
        ]
        sample_batches = partial(self._sample_batches, graph)
        return [TrainingPhase(sample_batches, partial(self._compute_loss, graph), groups)]

    def _sample_batches(
        self, graph: CollaborativeGraph, generator: torch.Generator
    ) -> Iterator[Batch]:
        """Yield (interaction mask, candidate item mask, users with a hidden interaction)."""
        is_training_item, items = graph.flat.training_item_mask, graph.interactions[1]
        shuffle = partial(torch.randperm, generator=generator, device=graph.device)
        # Under `new-items`, whole items are hidden, so that the training task is the test task.
        hides_items = not is_training_item.all()
        units = graph.item_popularity.nonzero().flatten() if hides_items else items
        for _ in range(self.steps_per_epoch):
            hidden = shuffle(units.numel())[: math.ceil(self.mask_share * units.numel())]
            if hides_items:
                is_candidate = torch.zeros_like(is_training_item).index_fill_(
                    0, units[hidden], True
                )
                mask = (~is_candidate[items]).float()
            else:
                is_candidate = is_training_item
                mask = torch.ones_like(graph.interaction_weight).index_fill_(0, hidden, 0)
            users = graph.sum_by_user(1 - mask).nonzero().flatten()
            yield mask, is_candidate, users[shuffle(users.numel())[: self.batch_size]]

    def _compute_loss(self, graph: CollaborativeGraph, batch: Batch, shard: Shard) -> Tensor:
        mask, is_candidate, users = batch
        queries = graph.user_queries.select_queries(shard.select_part(users))
        if len(queries) == 0:
            return sum((0 * parameter.sum() for parameter in self.parameters()), mask.new_zeros(()))
        column, items = queries.history_row, queries.history_item_index
        entry_offset = graph.user_queries.history_pointer[queries.user_index]
        entry_offset = entry_offset - queries.history_pointer[:-1]
        is_visible = mask[torch.arange(items.numel(), device=mask.device) + entry_offset[column]]
        history = mask.new_zeros(self.sizes.num_items, len(queries))
        history[items, column] = is_visible

        encoding = self.encode_graph(graph.mask_interactions(mask))
        encoding.item_bias = encoding.item_bias + EXCLUDED_LOGIT * ~is_candidate
        scores = self._score_histories(encoding, history).add(history, alpha=EXCLUDED_LOGIT)
        is_hidden = 1 - is_visible
        hidden_count = mask.new_zeros(len(queries)).scatter_add(0, column, is_hidden)
        log_probability = (
            scores.log_softmax(0).flatten().index_select(0, items * len(queries) + column)
        )
        return -log_probability.dot(is_hidden / hidden_count[column]) / users.numel()


class _AddLogTerm(torch.autograd.Function):
    """`scores + weight[:, None] * log1p(values * scale)`, in few passes over the matrices."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, values: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        argument = (values * scale).add_(1)
        logarithm = argument.log()
        ctx.save_for_backward(argument, logarithm, scale, weight)
        return torch.addcmul(scores, logarithm, weight.unsqueeze(1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        argument, logarithm, scale, weight = ctx.saved_tensors
        ratio = grad / argument
        # values / argument = (1 - 1 / argument) / scale
        scale_grad = (weight @ grad - weight @ ratio) / scale
        values_grad = ratio.mul_(scale).mul_(weight.unsqueeze(1))
        return grad, values_grad, scale_grad, torch.linalg.vecdot(grad, logarithm)
