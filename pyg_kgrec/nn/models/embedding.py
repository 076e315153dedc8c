"""The base class of models that score by inner product. It holds both training recipes."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.models.lightgcn import BPRLoss

from pyg_kgrec.data.flatten import FlatGraph, GraphSizes
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, GraphEncoding, RecommendationModel, Shard, TrainingPhase
from pyg_kgrec.nn.objectives.bpr import BprSampler
from pyg_kgrec.nn.objectives.masked_softmax import MaskedSoftmax, resolve_num_negatives
from pyg_kgrec.nn.row_normalization import normalize_rows

DEFAULT_BPR_BATCH_SIZE = 2048


@dataclass
class EmbeddingEncoding(GraphEncoding):
    """Scores are `user_embedding @ item_embedding.T + item_bias`."""

    user_embedding: Tensor
    item_embedding: Tensor
    item_bias: Tensor
    history_state: Any = None  # From `compute_history_state`, on the first new user.


class EmbeddingModel(RecommendationModel[EmbeddingEncoding]):
    """A subclass implements `compute_embeddings`, and inherits the recipes of docs/training.md."""

    search_space = {
        "learning_rate": [0.002, 0.005, 0.01, 0.02],
        "weight_decay_scale": [0.3, 1.0, 3.0],
        "popularity_weight": [0.5, 0.75, 1.0],
    }
    paper_search_space = {
        "learning_rate": [1e-4, 5e-4, 1e-3, 5e-3, 1e-2],
        "num_negatives": [1, 2, 5, 10],
    }
    paper_hyperparameters = {
        "objective": "bpr",
        "similarity": "dot",
        "popularity_weight": 0.0,
        "popularity_learning_rate": 0.0,
        "embedding_dim": 64,
        "initialization": "xavier",
        "batch_size": 2048,
        "num_negatives": 1,
        "learning_rate": 1e-3,
        "weight_decay": 1e-5,
        "dropout": 0.0,
        "average_decay": 0.0,
        "max_epochs": 1000,
        "early_stopping_epochs": 20,
        "validation_metric": "mrr@10",
    }
    default_hyperparameters = {"average_decay": 0.9}

    embedding_dim = Hyperparameter(64, minimum=1)
    objective = Hyperparameter("masked_softmax", choices=("masked_softmax", "bpr"))
    similarity = Hyperparameter("dot", choices=("dot", "cosine"))
    norm_offset = Hyperparameter(0.0, minimum=0)
    dense_history_length = Hyperparameter(0.0, minimum=0)
    temperature = Hyperparameter(0.2, above=0)
    popularity_weight = Hyperparameter(0.75)
    popularity_learning_rate = Hyperparameter(0.1, minimum=0)
    mask_share = Hyperparameter(0.25, above=0, maximum=0.5)
    user_weight_exponent = Hyperparameter(0.0, minimum=0, maximum=1)
    batch_size = Hyperparameter[int | None](None, int, minimum=1)
    num_negatives = Hyperparameter[int | None](None, int, minimum=1)
    learning_rate = Hyperparameter(5e-3, above=0)
    weight_decay = Hyperparameter[float | None](None, float, minimum=0)
    weight_decay_scale = Hyperparameter(1.0, minimum=0)
    dropout = Hyperparameter(0.1, minimum=0, below=1)
    initialization = Hyperparameter("normal", choices=("normal", "xavier"))
    initial_std = Hyperparameter(0.003, above=0)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        if self.num_negatives is None:
            self.num_negatives = 1 if self.objective == "bpr" else resolve_num_negatives(sizes)
        self.popularity_offset = torch.nn.Parameter(torch.zeros(()))

    @abstractmethod
    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        """Return the user and the item embeddings. In training, `graph` may be a masked view."""

    def compute_batch_embeddings(
        self, graph: CollaborativeGraph, user_index: Tensor, item_index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return these rows of `compute_embeddings`."""
        user, item = self.compute_embeddings(graph)
        return user.index_select(0, user_index), item.index_select(0, item_index)

    def compute_history_state(self, graph: CollaborativeGraph) -> Any:
        """Return what `embed_histories` needs from the frozen graph."""
        raise InputError(f"{type(self).__name__} cannot serve a user that it was not trained on.")

    def embed_histories(self, history_state: Any, queries: UserQueries) -> Tensor:
        """Return the embeddings of new users, as `compute_embeddings` would."""
        raise NotImplementedError

    def compute_auxiliary_loss(self, graph: CollaborativeGraph, batch: Batch) -> Tensor | None:
        """Return a term to add to the objective, after `compute_embeddings` of the same step."""
        return None

    def initialize_table(self, table: Tensor) -> None:
        """Fill an embedding table according to `initialization`."""
        if self.initialization == "xavier" and table.numel():
            torch.nn.init.xavier_uniform_(table)
        else:
            torch.nn.init.normal_(table, std=self.initial_std)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return Adam's groups. The first holds the defaults for `lr` and `weight_decay`."""
        weight_decay = self.weight_decay
        if weight_decay is None:
            weight_decay = self.weight_decay_scale / max(self.sizes.num_interactions, 1)
        parameters = list(self.parameters())
        return [{"params": parameters, "lr": self.learning_rate, "weight_decay": weight_decay}]

    @property
    def scaled_norm_offset(self) -> float:
        """`norm_offset`, raised where histories are short, so that the prior keeps more weight."""
        mean_length = max(self.sizes.num_interactions, 1) / self.sizes.num_users
        return self.norm_offset * math.sqrt(max(self.dense_history_length / mean_length, 1))

    def _scale_users(self, user: Tensor) -> Tensor:
        if self.similarity == "dot":
            return user
        return normalize_rows(user, 1 / self.temperature, self.scaled_norm_offset)

    def _scale_items(self, item: Tensor) -> Tensor:
        return (
            item if self.similarity == "dot" else normalize_rows(item, 1, self.scaled_norm_offset)
        )

    def _compute_item_bias(self, graph: CollaborativeGraph) -> Tensor:
        weight: Tensor | float = self.popularity_weight
        if self.popularity_learning_rate > 0:
            # Adam's step is independent of the gradient's scale, so this factor sets the rate.
            gain = self.popularity_learning_rate / self.learning_rate
            weight = weight + gain * self.popularity_offset
        return weight * graph.item_popularity.log1p()

    def _compute_factors(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor, Tensor]:
        user, item = self.compute_embeddings(graph)
        item_bias = self._compute_item_bias(graph).to(item.dtype)
        return self._scale_users(user), self._scale_items(item), item_bias

    def _compute_bpr_loss(
        self, graph: CollaborativeGraph, user: Tensor, item: Tensor, item_index: Tensor
    ) -> Tensor:
        """Return the summed loss of a batch's embeddings. Column 0 of `item_index` is positive."""
        item = self._scale_items(item).unflatten(0, item_index.shape)
        scores = (item * self._scale_users(user).unsqueeze(1)).sum(2)
        if self.popularity_weight or self.popularity_learning_rate:
            item_bias = self._compute_item_bias(graph).index_select(0, item_index.flatten())
            scores = scores + item_bias.view_as(scores)
        return F.softplus(scores[:, 1:] - scores[:, :1]).sum()

    def _add_auxiliary_loss(
        self, loss: Tensor, graph: CollaborativeGraph, batch: Batch, shard: Shard
    ) -> Tensor:
        auxiliary_loss = self.compute_auxiliary_loss(graph, batch)
        return loss if auxiliary_loss is None else loss + auxiliary_loss / shard.count

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        num_negatives = self.num_negatives or 1
        groups = self.get_parameter_groups()
        if self.objective == "bpr":

            def compute_pairwise_loss(batch: Batch, shard: Shard) -> Tensor:
                users, positives, negatives = (shard.select_part(tensor) for tensor in batch)
                items = torch.cat([positives.unsqueeze(1), negatives], dim=1)
                user, item = self.compute_batch_embeddings(graph, users, items.flatten())
                loss = self._compute_bpr_loss(graph, user, item, items) / batch[2].numel()
                return self._add_auxiliary_loss(loss, graph, batch, shard)

            sampler = BprSampler(graph, self.batch_size or DEFAULT_BPR_BATCH_SIZE, num_negatives)
            return [TrainingPhase(sampler, compute_pairwise_loss, groups, self.is_capturable)]

        batch_size = self.batch_size or math.ceil(self.mask_share * graph.sizes.num_interactions)
        softmax = MaskedSoftmax(graph, batch_size, num_negatives, self.user_weight_exponent)

        def compute_softmax_loss(batch: Batch, shard: Shard) -> Tensor:
            view = graph.mask_interactions(batch[0])
            loss = softmax.compute_loss(*self._compute_factors(view), batch, shard)
            return self._add_auxiliary_loss(loss, view, batch, shard)

        return [
            TrainingPhase(softmax.sample_batches, compute_softmax_loss, groups, self.is_capturable)
        ]

    @property
    def is_capturable(self) -> bool:
        """See `TrainingPhase.is_capturable`."""
        return False

    def encode_graph(self, graph: CollaborativeGraph) -> EmbeddingEncoding:
        user, item, item_bias = self._compute_factors(graph)
        if self.popularity_weight > 0:
            # An isolated user's embedding is untrained noise; the prior alone is better.
            is_connected = graph.history_length > 0
            triple_nodes = graph.triples[::2]
            is_connected[triple_nodes[triple_nodes < self.sizes.num_users]] = True
            user = user * is_connected.unsqueeze(1)
        return EmbeddingEncoding(graph, user, item, item_bias)

    def embed_queries(self, encoding: EmbeddingEncoding, queries: UserQueries) -> Tensor:
        """Return the vectors whose inner products with `encoding.item_embedding` are the scores."""
        is_new = queries.user_index < 0
        if not is_new.any():
            return encoding.user_embedding.index_select(0, queries.user_index)
        if encoding.history_state is None:
            encoding.history_state = self.compute_history_state(encoding.graph)
        new_user = self._scale_users(self.embed_histories(encoding.history_state, queries))
        return torch.where(
            is_new.unsqueeze(1), new_user, encoding.user_embedding[queries.user_index]
        )

    def score_items(self, encoding: EmbeddingEncoding, queries: UserQueries) -> Tensor:
        user = self.embed_queries(encoding, queries)
        return F.linear(user, encoding.item_embedding, encoding.item_bias)

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        # Parameters, gradients, Adam's moments, the average, the best state and the activations.
        table_count = 12 + 3 * hyperparameters.get("num_layers", 0)
        table_bytes = 4 * sizes.num_nodes * hyperparameters["embedding_dim"]
        return table_count * table_bytes + 150 * sizes.num_edges

    @classmethod
    def suggest_memory_reduction(cls) -> str:
        return "Lower embedding_dim or num_layers."

    # The methods of PyG's LightGCN, for a user's own training loop.

    def get_embedding(
        self, edge_index: Tensor | CollaborativeGraph, edge_type: Tensor | None = None
    ) -> Tensor:
        """Return the [num_users + num_items, channels] embeddings.

        Args:
            edge_index: A `CollaborativeGraph`, which is prepared once, or edges in the node indices
                of `flatten_graph`. Inverse edges are rebuilt from the forward ones.
            edge_type: The relation of each edge. `None` means interactions only.
        """
        if isinstance(edge_index, Tensor):
            edge_index = CollaborativeGraph(FlatGraph.from_edges(self.sizes, edge_index, edge_type))
        return torch.cat(self._compute_factors(edge_index)[:2])

    def forward(
        self,
        edge_index: Tensor | CollaborativeGraph,
        edge_label_index: Tensor,
        edge_type: Tensor | None = None,
    ) -> Tensor:
        """Return the scores of [2, n] (user node, item node) pairs, without the prior."""
        embedding = self.get_embedding(edge_index, edge_type)
        user, item = (embedding.index_select(0, index) for index in edge_label_index)
        return (user * item).sum(1)

    def recommendation_loss(
        self,
        pos_edge_rank: Tensor,
        neg_edge_rank: Tensor,
        node_id: Tensor | None = None,
        lambda_reg: float = 1e-4,
    ) -> Tensor:
        """Return PyG's BPR loss, with L2 on the node table's rows `node_id`, or on all rows."""
        blocks = self.get_indexed_state()
        tables = [self.get_parameter(name) for name in blocks if "item" in blocks[name]]
        if not tables:
            return BPRLoss(0)(pos_edge_rank, neg_edge_rank)
        rows = tables[0] if node_id is None else tables[0][node_id]
        return BPRLoss(lambda_reg)(pos_edge_rank, neg_edge_rank, rows)
