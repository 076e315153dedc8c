"""KGIN (Wang et al., 2021, arXiv 2102.07057)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.conv.blocks import RelationBlocks
from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.conv.normalization import normalize_by_group
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch
from pyg_kgrec.nn.models.independence import INDEPENDENCE_LOSSES, compute_independence_loss
from pyg_kgrec.nn.models.node_table import NodeTableModel
from pyg_kgrec.nn.row_normalization import normalize_rows
from pyg_kgrec.nn.sparse import SparseMatrix
from pyg_kgrec.settings import EvaluationProtocol


class KGIN(NodeTableModel):
    """`KGINConv`'s rule on the KG, and intents on the interactions.

    A user's next layer is the mean of their items, times one plus the attention-weighted sum of
    the intents. The output adds the layers, each scaled to length `layer_scale`, to layer 0.
    """

    supported_protocols = frozenset({EvaluationProtocol.TRANSDUCTIVE, EvaluationProtocol.NEW_ITEMS})
    default_hyperparameters = {
        "norm_offset": 1.5,
        "learning_rate": 0.04,
        "user_weight_exponent": 0.0,
    }
    search_space = {
        **NodeTableModel.search_space,
        "num_layers": [1, 2, 3],
        "layer_scale": [0.25, 0.5, 1.0],
    }
    paper_search_space = {**NodeTableModel.paper_search_space, "num_layers": [1, 2, 3, 4]}
    paper_hyperparameters = {
        "num_layers": 2,
        "layer_scale": 1.0,
        "edge_dropout": 0.5,
        "use_inverse_triples": False,
    }

    num_layers = Hyperparameter(2, minimum=1, maximum=32)
    num_intents = Hyperparameter(4, minimum=1)
    use_attention = Hyperparameter(True)
    use_inverse_triples = Hyperparameter(True)
    layer_scale = Hyperparameter(0.5, above=0)
    edge_dropout = Hyperparameter(0.0, minimum=0, below=1)
    independence_loss = Hyperparameter("cosine", choices=INDEPENDENCE_LOSSES)
    independence_weight = Hyperparameter(1e-4, minimum=0)
    independence_temperature = Hyperparameter(0.2, above=0)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        num_relations = sizes.num_relations * (2 if self.use_inverse_triples else 1)
        self.relation_embedding = torch.nn.Parameter(torch.empty(num_relations, self.embedding_dim))
        # Each intent mixes the relations by a softmax, and a key sets each user's attention to it.
        self.intent_logit = torch.nn.Parameter(torch.empty(num_relations, self.num_intents))
        self.intent_key = torch.nn.Parameter(torch.empty(self.num_intents, self.embedding_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in (self.relation_embedding, self.intent_logit, self.intent_key):
            torch.nn.init.xavier_uniform_(parameter)

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        blocks = ("relation", "inverse_relation") if self.use_inverse_triples else ("relation",)
        return {**super().get_indexed_state(), "relation_embedding": blocks, "intent_logit": blocks}

    def _attend_intents(self, user: Tensor) -> Tensor:
        if not self.use_attention:
            return user.new_ones(user.size(0), self.num_intents)
        # With the intents first, the softmax runs over contiguous users, which is vectorised.
        return (self.intent_key @ user.t()).softmax(0).t()

    def compute_attention(self, graph: CollaborativeGraph) -> Tensor:
        """Return the first layer's [num_users, num_intents] attention."""
        return self._attend_intents(self.embedding[: self.sizes.num_users])

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        sizes = self.sizes
        plan = _get_layer_plan(graph.unmasked, self.num_layers, self.use_inverse_triples)
        x = self.table_dropout(self.embedding)
        edge_weight = x.new_ones(plan.target.numel())
        if self.training and self.edge_dropout > 0:
            edge_weight = edge_weight.uniform_().ge_(self.edge_dropout)
        edge_weight = normalize_by_group(edge_weight, plan.target, sizes.num_nodes)
        inverse_length = graph.history_length.clamp(min=1).to(x.dtype).reciprocal().unsqueeze(1)
        intents = self.intent_logit.softmax(0).t() @ self.relation_embedding

        total = scored = x[: self.num_scored_nodes]
        for position, blocks in plan.layers:
            user, item = self.split_scored_rows(scored)
            user_intent = self._attend_intents(user) @ intents
            edges = SparseMatrix(blocks.source_pattern, edge_weight.index_select(0, position))
            x = blocks.sum_scaled_messages(x, self.relation_embedding, edges)
            user = (graph.interaction_matrix @ item) * inverse_length * (1 + user_intent)
            x = x.index_add(0, graph.unmasked.user_queries.user_index, user)
            x = normalize_rows(x)
            scored = x[: self.num_scored_nodes]
            total = total.add(scored, alpha=self.layer_scale)
        return self.split_scored_rows(total)

    def compute_auxiliary_loss(self, graph: CollaborativeGraph, batch: Batch) -> Tensor | None:
        return self.independence_weight * compute_independence_loss(
            self.intent_logit.t(), self.independence_loss, self.independence_temperature
        )

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        num_rows = (hyperparameters["num_layers"] + 2) * (2 * sizes.num_triples + sizes.num_nodes)
        activation_bytes = 4 * hyperparameters["embedding_dim"] * num_rows
        return super().estimate_memory_bytes(sizes, **hyperparameters) + activation_bytes


class _LayerPlan:
    """The KG edges, and for each layer those that can affect a user's or an item's output.

    A layer's output has a row for every user and item, then for each entity that receives a
    message and that a later layer reads.

    Attributes:
        target: The target of each KG edge. A head receives from its tails.
        layers: The positions in `target` and the `RelationBlocks` of each layer's edges.
    """

    def __init__(self, graph: CollaborativeGraph, num_layers: int, use_inverse: bool) -> None:
        sizes = graph.sizes
        target, relation, source = graph.triples
        num_relations = sizes.num_relations
        if use_inverse:
            target, source = torch.cat([target, source]), torch.cat([source, target])
            relation = torch.cat([relation, relation + num_relations])
            num_relations *= 2
        self.target = target
        node_index = torch.arange(sizes.num_nodes, device=graph.device)
        is_scored = node_index < sizes.num_users + sizes.num_items
        has_message = torch.zeros_like(is_scored).index_fill_(0, target, True)

        self.layers: list[tuple[Tensor, RelationBlocks]] = []
        is_output = is_scored
        for layer in reversed(range(num_layers)):
            is_input = torch.ones_like(is_scored)
            if layer > 0:
                is_read = torch.zeros_like(is_scored).index_fill_(
                    0, source[is_output[target]], True
                )
                is_input = is_scored | (is_read & has_message)
            position = (is_output[target] & is_input[source]).nonzero().flatten()
            blocks = RelationBlocks(
                is_input.cumsum(0)[source[position]] - 1,
                is_output.cumsum(0)[target[position]] - 1,
                relation[position],
                (int(is_output.sum()), int(is_input.sum())),
                num_relations,
            )
            self.layers.insert(0, (position, blocks))
            is_output = is_input


_get_layer_plan = cache_per_graph(_LayerPlan)
