"""LightPath: scores an item by the weighted paths that reach it from a user's history."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.data.splits import EvaluationProtocol
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, GraphEncoding, RecommendationModel, Shard, TrainingPhase
from pyg_kgrec.nn.models.lightpath_graph import PathGraph, get_path_graph
from pyg_kgrec.nn.objectives.masked_softmax import EXCLUDED_LOGIT
from pyg_kgrec.nn.sparse import SparseMatrix

CHUNK_QUERIES = {"cpu": 64, "cuda": 512}
INITIAL_SCALE = 30.0
NEIGHBOR_SHRINKAGE = 3.0
# The exponents and the prior multiply logarithms, so they take smaller steps than the weights.
COEFFICIENT_STEP = 0.2


@dataclass
class PathEncoding(GraphEncoding):
    """The weighted matrix of each layer of `path_graph`, and each item's prior score."""

    path_graph: PathGraph
    matrices: list[SparseMatrix]
    item_bias: Tensor


class LightPath(RecommendationModel[PathEncoding]):
    """Propagates a history along typed edges. It has no parameter per node; see docs/ensemble.md."""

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
        self.item_coefficients = Parameter(torch.zeros(5))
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
            log_weight, *offsets = (
                column.index_select(0, path_graph.pair_relation) for column in values.unbind(1)
            )
            source_term, target_term = (
                (0.5 + COEFFICIENT_STEP * offset) * log_degree for offset in offsets
            )
            edge_weight = (log_weight - source_term).exp().index_select(0, layer.source_pair)
            edge_weight = edge_weight * (-target_term).exp().index_select(0, layer.target_pair)
            edge_weight = edge_weight * edge_mask.index_select(0, layer.edge)
            matrices.append(SparseMatrix(layer.pattern, edge_weight))
        item_bias = self._compute_item_bias(graph, path_graph, log_degree)
        return PathEncoding(graph, path_graph, matrices, item_bias)

    def _compute_item_bias(
        self, graph: CollaborativeGraph, path_graph: PathGraph, log_degree: Tensor
    ) -> Tensor:
        """Return a linear function of each item's popularity, triples and neighbours' popularity."""
        sizes, popularity = graph.sizes, graph.item_popularity
        items = sizes.get_node_slice("item")
        log_popularity = popularity.log1p()
        is_counted = popularity.new_zeros(sizes.num_nodes)
        is_counted[items] = graph.flat.training_item_mask
        deviation = torch.zeros_like(is_counted)
        deviation[items] = log_popularity - log_popularity.sum() / is_counted.sum()
        deviation *= is_counted

        # Per triple and direction: the mean deviation of the other items at the triple's far end.
        pair, far_pair = path_graph.edge_pair.view(2, -1)[:, sizes.num_interactions :]
        pair, far_pair = torch.cat([pair, far_pair]), torch.cat([far_pair, pair])
        node = path_graph.pair_node.index_select(0, pair)
        zeros = torch.zeros_like(log_degree)

        def sum_siblings(values: Tensor) -> Tensor:
            own = values.index_select(0, node)
            return zeros.scatter_add(0, far_pair, own).index_select(0, far_pair) - own

        sibling_mean = sum_siblings(deviation) / (sum_siblings(is_counted) + NEIGHBOR_SHRINKAGE)
        is_kg_pair = (path_graph.pair_relation % sizes.num_relations != 0).float()
        pair_sibling_mean = zeros.scatter_add(0, pair, sibling_mean) / log_degree.exp()
        pair_features = torch.stack([is_kg_pair, is_kg_pair * log_degree, pair_sibling_mean], dim=1)
        pair_coefficients = self.item_relation_coefficients.index_select(
            0, path_graph.pair_relation
        )
        node_zeros = torch.zeros_like(deviation)
        pair_bias = (pair_features * pair_coefficients).sum(1)
        relation_bias = node_zeros.scatter_add(0, path_graph.pair_node, pair_bias)[items]

        kg_degree = node_zeros.scatter_add(0, node, torch.ones_like(sibling_mean))[items]
        features = [
            log_popularity,
            (popularity == 0).float(),
            (popularity == 1).float(),
            kg_degree.log1p(),
            node_zeros.scatter_add(0, node, sibling_mean)[items] / kg_degree.clamp(min=1),
        ]
        learned = torch.stack(features, dim=1) @ self.item_coefficients + relation_bias
        return 0.5 * log_popularity + COEFFICIENT_STEP * learned

    def compute_history_weight(self, history_length: Tensor) -> Tensor:
        """Return the value that each item of a history starts with."""
        return history_length.clamp(min=1) ** -(0.5 + COEFFICIENT_STEP * self.history_exponent)

    def _score_histories(self, encoding: PathEncoding, history: Tensor) -> Tensor:
        """Map binary [num_items, num_queries] histories to scores of the same shape."""
        # Propagation is linear, so the history weight joins the scale and `x` needs no gradient.
        history_weight = self.compute_history_weight(history.sum(0))
        x, scores = history, encoding.item_bias.unsqueeze(1).expand_as(history)
        for index, layer in enumerate(encoding.path_graph.layers):
            *item_blocks, others = (encoding.matrices[index] @ x).split(layer.block_sizes)
            for term, block in enumerate(item_blocks):
                if block.numel():
                    scale = self.log_scale[index, term].exp() * history_weight
                    scores = _AddLogTerm.apply(scores, block, scale, self.term_weight[index, term])
            item_blocks = [block for block in item_blocks if block.numel()]
            x = others
            if item_blocks and index + 1 < len(encoding.matrices):
                x = torch.cat([sum(item_blocks[1:], item_blocks[0]), others])
        return scores

    def score_items(self, encoding: PathEncoding, queries: UserQueries) -> Tensor:
        scores = encoding.item_bias.new_empty(len(queries), self.sizes.num_items)
        chunk_size = CHUNK_QUERIES.get(scores.device.type, CHUNK_QUERIES["cpu"])
        for start in range(0, len(queries), chunk_size):
            chunk = queries.slice_queries(start, start + chunk_size)
            history = scores.new_zeros(self.sizes.num_items, len(chunk))
            history[chunk.history_item_index, chunk.history_row] = 1
            scores[start : start + chunk_size] = self._score_histories(encoding, history).t()
        return scores

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        decayed = [self.relation_coefficients, self.item_relation_coefficients]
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
    """`scores + weight * log1p(scale * values)`, with one scale per column, in few passes."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, values: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        argument = torch.addcmul(scale.new_ones(()), values, scale)
        logarithm = argument.log()
        ctx.save_for_backward(argument, logarithm, scale, weight)
        return torch.addcmul(scores, logarithm, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        argument, logarithm, scale, weight = ctx.saved_tensors
        grad = grad.contiguous()
        ratio = grad / argument
        # values / argument = (1 - 1 / argument) / scale
        scale_grad = (grad.sum(0) - ratio.sum(0)) * (weight / scale)
        weight_grad = grad.flatten().dot(logarithm.flatten())
        return grad, ratio.mul_(scale * weight), scale_grad, weight_grad
