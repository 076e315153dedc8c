"""SimpleRec (Jendal et al., 2022, arXiv 2209.04185), with the equations of GInRec (2023)."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.conv.normalization import get_mean_weight
from pyg_kgrec.nn.conv.simplerec_conv import AGGREGATORS, GATES, SimpleRecConv
from pyg_kgrec.nn.features.autoencoder import Autoencoder
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, Shard, TrainingPhase
from pyg_kgrec.nn.models.feature_model import FeatureModel
from pyg_kgrec.nn.neighborhoods import PropagationGraph, get_propagation_graph

# From this size, the backward pass recomputes each layer, and holds one layer's gates at a time.
MIN_CHECKPOINTED_NODES = 2**18


class HistoryState(NamedTuple):
    """The frozen graph, as a new user's layers see it."""

    item_layers: list[Tensor]  # The input of each layer.
    item_degree: Tensor
    history_relation: int


class SimpleRec(FeatureModel):
    """Encoded features of items and entities, zero vectors for users, and `SimpleRecConv` layers.

    docs/simplerec.md lists the hyperparameters.
    """

    new_user_method = "gated layers over the history, on the frozen graph"
    default_hyperparameters = {"norm_offset": 4.0}
    paper_hyperparameters = {
        "embedding_dim": 32,
        "hidden_dim": 128,
        "num_layers": 3,
        "aggregator": "lightgcn",
        "readout": "concatenation",
        "source_degree_exponent": 0.0,
        "min_entity_degree": 1,
        # The paper gives none of the following four.
        "gate": "concatenation",
        "learning_rate": 1e-2,
        "autoencoder_weight": 0.1,
        "weight_decay": 1e-5,
    }
    paper_search_space = {
        "gate": ["concatenation", "inner-product"],
        "learning_rate": [1e-3, 3e-3, 1e-2],
        "autoencoder_weight": [0.01, 0.1, 1.0],
        "weight_decay": [0.0, 1e-5, 1e-4],
    }

    num_layers = Hyperparameter(2, minimum=1, maximum=32)
    gate = Hyperparameter("concatenation", choices=GATES)
    aggregator = Hyperparameter("lightgcn", choices=AGGREGATORS)
    use_relations = Hyperparameter(True)
    readout = Hyperparameter("sum", choices=("sum", "concatenation"))
    source_degree_exponent = Hyperparameter(0.5, minimum=0, maximum=1)
    min_entity_degree = Hyperparameter(2, minimum=1)
    hidden_dim = Hyperparameter(0, minimum=0)
    autoencoder_weight = Hyperparameter(0.0, minimum=0)
    num_neighbors = Hyperparameter(10, minimum=1)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        channels = self.embedding_dim
        num_relations = sizes.num_directed_relations if self.use_kg else 2
        self.autoencoder = Autoencoder(self.hidden_dim, channels, self.autoencoder_weight > 0)
        self.convs = torch.nn.ModuleList(
            SimpleRecConv(
                channels, num_relations if self.use_relations else 1, self.gate, self.aggregator
            )
            for _ in range(self.num_layers)
        )
        if self.readout == "sum":
            # One weight per channel and layer, for users and for items.
            self.layer_weight = torch.nn.Parameter(torch.ones(2, self.num_layers + 1, channels))
        self._reconstruction_loss: Tensor | None = None

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        total = super().estimate_memory_bytes(sizes, **hyperparameters)
        if hyperparameters["gate"] == "none":
            return total
        # Tables with a row per (node, relation) pair, and the gate weights with Adam's copies.
        channels, num_layers = hyperparameters["embedding_dim"], hyperparameters["num_layers"]
        num_pairs = sizes.num_users + sizes.num_items + sizes.num_triples
        has_relations = hyperparameters["use_kg"] and hyperparameters["use_relations"]
        num_matrices = 2 * num_layers * (sizes.num_directed_relations if has_relations else 2)
        return total + 4 * channels * (12 * num_pairs + 6 * num_matrices * channels)

    def resize_input(self, num_channels: int) -> None:
        self.autoencoder.resize_input(num_channels)

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        if self.gate == "none" or not (self.use_kg and self.use_relations):
            return {}
        blocks = ("relation", "inverse_relation")
        return {f"convs.{index}.weight": blocks for index in range(self.num_layers)}

    def _get_propagation_graph(self, graph: CollaborativeGraph) -> PropagationGraph:
        options = (self.use_kg, self.use_relations, self.min_entity_degree)
        return get_propagation_graph(graph.unmasked, *options)

    def get_feature_rows(self, graph: CollaborativeGraph) -> Tensor:
        return self._get_propagation_graph(graph).feature_rows

    def _encode_nodes(self, graph: CollaborativeGraph, rows: Tensor, num_users: int) -> Tensor:
        """Return layer 0 of `num_users` users, then of these feature rows."""
        features = self.compute_features(graph, rows)
        code = self.autoencoder.encoder(features)
        if self.training and self.autoencoder_weight > 0:
            self._reconstruction_loss = F.mse_loss(self.autoencoder.decoder(code), features)
        return F.pad(self.feature_dropout(code), (0, 0, num_users, 0))

    def compute_auxiliary_loss(self, graph: CollaborativeGraph, batch: Batch) -> Tensor | None:
        loss, self._reconstruction_loss = self._reconstruction_loss, None
        return None if loss is None else self.autoencoder_weight * loss

    def _compute_edge_weight(self, edge_index: Tensor, degree: Tensor) -> Tensor:
        """Return `degree[source] ** -a * degree[target] ** (a - 1)`. `a = 0` is the mean."""
        exponent, degree = self.source_degree_exponent, degree.clamp(min=1)
        source_scale = degree.pow(-exponent).index_select(0, edge_index[0])
        return source_scale * degree.pow(exponent - 1).index_select(0, edge_index[1])

    def _compute_layers(self, graph: CollaborativeGraph) -> tuple[list[Tensor], Tensor]:
        """Return layers 0 to `num_layers` of all nodes, and the nodes' degrees."""
        propagation = self._get_propagation_graph(graph)
        edges, edge_mask = propagation.relational_graph, propagation.compute_edge_mask(graph)
        degree = propagation.compute_degree(edge_mask)
        edge_weight = self._compute_edge_weight(edges.edge_index, degree) * edge_mask
        layers = [self._encode_nodes(graph, propagation.feature_rows, self.sizes.num_users)]
        is_checkpointed = self.training and edges.num_nodes >= MIN_CHECKPOINTED_NODES
        for conv in self.convs:
            layer = partial(checkpoint, conv, use_reentrant=False) if is_checkpointed else conv
            layers.append(layer(layers[-1], edges, edge_weight=edge_weight))
        return layers, degree

    def _combine_layers(self, layers: Sequence[Tensor], node_type: str) -> Tensor:
        if self.readout == "concatenation":
            return torch.cat(list(layers[1:]), dim=1)
        weights = self.layer_weight[int(node_type == "item")]
        total = layers[0] * weights[0]
        for layer, weight in zip(layers[1:], weights[1:], strict=True):
            total = total.addcmul(layer, weight)
        return total

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        num_users, num_items = self.sizes.num_users, self.sizes.num_items
        layers, degree = self._compute_layers(graph)
        counts = [num_users, num_items, degree.numel() - num_users - num_items]
        users, items, _ = zip(*(layer.split(counts) for layer in layers), strict=True)
        return self._combine_layers(users, "user"), self._combine_layers(items, "item")

    def compute_history_state(self, graph: CollaborativeGraph) -> HistoryState:
        layers, degree = self._compute_layers(graph)
        items = self.sizes.get_node_slice("item")
        relation = self._get_propagation_graph(graph).history_relation
        return HistoryState(
            [layer[items].clone() for layer in layers[:-1]], degree[items], relation
        )

    def embed_histories(self, history_state: HistoryState, queries: UserQueries) -> Tensor:
        """Run the layers on the edges from the history items to the new users only."""
        items, item_position = queries.history_item_index.unique(return_inverse=True)
        num_queries = len(queries)
        edge_index = torch.stack([item_position + num_queries, queries.history_row])
        edge_type = torch.full_like(item_position, history_state.history_relation)
        edges = RelationalGraph(edge_index, edge_type, num_queries + items.numel())
        degree = torch.cat([queries.history_length, history_state.item_degree[items]])
        edge_weight = self._compute_edge_weight(edge_index, degree)
        layers = [history_state.item_layers[0].new_zeros(num_queries, self.embedding_dim)]
        for conv, item_layer in zip(self.convs, history_state.item_layers, strict=True):
            x = torch.cat([layers[-1], item_layer.index_select(0, items)])
            layers.append(conv(x, edges, edge_weight=edge_weight)[:num_queries])
        return self._combine_layers(layers, "user")

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        if self.objective != "bpr":
            return super().get_training_phases(graph)

        def compute_loss(batch: Batch, shard: Shard) -> Tensor:
            loss = self._compute_sampled_loss(graph, batch) / shard.count
            return self._add_auxiliary_loss(loss, graph, batch, shard)

        def sample_batches(generator: torch.Generator) -> Iterator[Batch]:
            return self._sample_bpr_batches(graph, generator)

        return [TrainingPhase(sample_batches, compute_loss, self.get_parameter_groups())]

    def _sample_bpr_batches(
        self, graph: CollaborativeGraph, generator: torch.Generator
    ) -> Iterator[Batch]:
        """Yield (users, positive and negative items, interaction mask, *edges of each layer)."""
        sizes, propagation = self.sizes, self._get_propagation_graph(graph)
        fanouts = [self.num_neighbors] * self.num_layers
        for users, positives, negatives, target_rows in self.sample_pairs(graph, generator):
            mask = graph.interaction_weight.index_fill(0, target_rows, 0)
            items = torch.cat([positives.unsqueeze(1), negatives], dim=1)
            seeds = torch.cat([users, items.flatten() + sizes.num_users])
            edge_mask = propagation.compute_edge_mask(graph.mask_interactions(mask))
            layers = propagation.sample_layers(seeds, edge_mask, fanouts, generator)
            yield users, items, mask, *layers

    def _compute_sampled_loss(self, graph: CollaborativeGraph, batch: Batch) -> Tensor:
        """Return the mean BPR loss of a batch, computed on its sampled nodes only."""
        users, items, mask, *layer_edges = batch
        view, propagation = graph.mask_interactions(mask), self._get_propagation_graph(graph)
        edges, offset = propagation.relational_graph, self.sizes.num_users
        sources = edges.edge_index[0, torch.cat(layer_edges)]
        nodes = torch.cat([users, items.flatten() + offset, sources]).unique()
        position = nodes.new_zeros(edges.num_nodes)
        position[nodes] = torch.arange(nodes.numel(), device=nodes.device)
        rows = propagation.feature_rows[nodes[nodes >= offset] - offset]
        layers = [self._encode_nodes(view, rows, nodes.numel() - rows.numel())]
        degree = propagation.compute_degree(propagation.compute_edge_mask(view))[nodes]
        for conv, index in zip(self.convs, layer_edges, strict=True):
            edge_index = position[edges.edge_index[:, index]]
            sample = RelationalGraph(edge_index, edges.edge_type[index], nodes.numel())
            # A sampled edge stands for `degree / sample size` edges of its target.
            multiplicity = get_mean_weight(sample, degree.dtype) * degree[edge_index[1]]
            edge_weight = self._compute_edge_weight(edge_index, degree) * multiplicity
            layers.append(conv(layers[-1], sample, edge_weight=edge_weight))

        def embed_nodes(index: Tensor, node_type: str) -> Tensor:
            selected = [layer.index_select(0, position[index]) for layer in layers]
            return self._combine_layers(selected, node_type)

        user, item = embed_nodes(users, "user"), embed_nodes(items.flatten() + offset, "item")
        return self._compute_bpr_loss(view, user, item, items) / items[:, 1:].numel()
