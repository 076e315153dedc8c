"""KGAT (Wang et al., 2019, arXiv 1905.07854)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.conv.kgat_conv import RelationalAttention
from pyg_kgrec.nn.conv.normalization import get_edge_mask, normalize_by_group
from pyg_kgrec.nn.conv.update import AGGREGATORS, NodeUpdate
from pyg_kgrec.nn.dropout import TableDropout
from pyg_kgrec.nn.graph import EdgeStructure, RelationalGraph
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, Shard, TrainingPhase
from pyg_kgrec.nn.models.node_table import NodeTableModel
from pyg_kgrec.nn.models.triples import sample_triple_blocks
from pyg_kgrec.nn.row_normalization import normalize_rows
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern
from pyg_kgrec.settings import EvaluationProtocol


class KGAT(NodeTableModel):
    """`KGATConv` layers that share the attention of layer 0, which TransR trains.

    An epoch refreshes the attention, which then stays constant, and runs one pass over the
    interactions and one over the triples. The output concatenates layer 0 with the other layers,
    each scaled to length `layer_scale`.
    """

    supported_protocols = frozenset({EvaluationProtocol.TRANSDUCTIVE, EvaluationProtocol.NEW_ITEMS})
    search_space = {
        **NodeTableModel.search_space,
        "num_layers": [1, 2],
        "layer_scale": [0.25, 0.5, 1.0],
        "aggregator": list(AGGREGATORS),
        "kg_learning_rate_scale": [0.03, 0.1, 0.3],
    }
    paper_search_space = {**NodeTableModel.paper_search_space, "num_layers": [1, 2, 3, 4]}
    paper_hyperparameters = {
        "num_layers": 1,
        "aggregator": "bi-interaction",
        "message_dropout": 0.1,
        "layer_scale": 1.0,
        "kg_batch_size": 2048,
        "kg_learning_rate_scale": 1.0,
        "dense_learning_rate_scale": 1.0,
    }

    num_layers = Hyperparameter(1, minimum=1, maximum=32)
    aggregator = Hyperparameter("gcn", choices=AGGREGATORS)
    use_attention = Hyperparameter(True)
    layer_scale = Hyperparameter(0.5, above=0)
    message_dropout = Hyperparameter(0.0, minimum=0, below=1)
    kg_batch_size = Hyperparameter(16384, minimum=1)
    # Factors of `learning_rate` for the TransR pass and for the aggregators' weights.
    kg_learning_rate_scale = Hyperparameter(0.03, minimum=0)
    dense_learning_rate_scale = Hyperparameter(0.1, minimum=0)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        channels = self.embedding_dim
        self.attention = RelationalAttention(channels, sizes.num_directed_relations)
        self.node_updates = torch.nn.ModuleList(
            NodeUpdate(self.aggregator, channels, channels) for _ in range(self.num_layers)
        )
        self.layer_dropout = TableDropout(self.message_dropout)
        self._epoch_attention: _EpochAttention | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for module in self.modules():
            if isinstance(module, RelationalAttention | NodeUpdate):
                module.reset_parameters()
        if self.initialization == "xavier":
            # RecBole initialises the projections as one table with a row per relation.
            self.initialize_table(self.attention.projection.data.flatten(1))

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        names = ("attention.projection", "attention.relation_embedding")
        return {
            **super().get_indexed_state(),
            **dict.fromkeys(names, ("relation", "inverse_relation")),
        }

    def compute_attention(self, graph: CollaborativeGraph) -> Tensor:
        """Return the weight of each edge of `graph.relational_graph`, from the parameters."""
        if not self.use_attention:
            return get_edge_mask(graph.relational_graph, self.embedding.dtype)
        return self.attention(self.embedding, graph.relational_graph)

    def _get_matrices(self, graph: CollaborativeGraph) -> tuple[SparseMatrix, SparseMatrix]:
        edges, stored = graph.relational_graph, self._epoch_attention
        if not (self.training and stored and stored.structure is edges.structure):
            weight = self.compute_attention(graph)
        elif edges.edge_mask is None:
            return stored.matrices
        else:
            weight = stored.matrices[0].values * edges.edge_mask
            if self.use_attention:
                weight = normalize_by_group(weight, edges.structure.target, edges.num_nodes)
        return _create_matrices(edges.structure, weight, self.num_scored_nodes)

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        full_matrix, scored_matrix = self._get_matrices(graph)
        x = self.table_dropout(self.embedding)
        scored = x[: self.num_scored_nodes]
        layers = [scored]
        for index, update in enumerate(self.node_updates, start=1):
            if index < self.num_layers:
                x = self.layer_dropout(update(x, full_matrix @ x))
                scored = x[: self.num_scored_nodes]
            else:
                scored = self.layer_dropout(update(scored, scored_matrix @ x))
            layers.append(normalize_rows(scored, self.layer_scale))
        return self.split_scored_rows(torch.cat(layers, dim=1))

    def compute_kg_loss(self, batch: Batch, shard: Shard) -> Tensor:
        """Return the TransR loss of a batch from `sample_triple_blocks`."""
        nodes, block_relation, weight = batch
        rows = self.embedding.index_select(0, nodes.flatten()).unflatten(0, nodes.shape)
        head, tails = rows.split([1, 2], dim=2)
        residual, _ = self.attention.translate_blocks((head - tails).flatten(1, 2), block_relation)
        positive, negative = residual.square().sum(2).view(*weight.shape, 2).unbind(2)
        return (F.softplus(positive - negative) * weight).sum() / shard.count

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        (group,) = super().get_parameter_groups()
        learning_rate = self.learning_rate * self.dense_learning_rate_scale
        return [
            {**group, "params": list(self.parameters(recurse=False))},
            {**group, "params": list(self.node_updates.parameters()), "lr": learning_rate},
        ]

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        (phase,) = super().get_training_phases(graph)
        stored = _EpochAttention(
            graph.relational_graph, self.embedding.dtype, self.num_scored_nodes
        )
        self._epoch_attention = stored

        def sample_batches(generator: torch.Generator) -> Iterator[Batch]:
            # A refresh at the start of an epoch keeps the attention out of checkpoints.
            with torch.no_grad():
                stored.update_values(self.compute_attention(graph))
            yield from phase.sample_batches(generator)

        phases = [replace(phase, sample_batches=sample_batches)]
        if graph.sizes.num_triples > 0 and self.kg_learning_rate_scale > 0:
            group = {
                "params": [self.embedding, *self.attention.parameters()],
                "lr": self.learning_rate * self.kg_learning_rate_scale,
            }
            sampler = partial(sample_triple_blocks, graph, self.kg_batch_size)
            phases.append(TrainingPhase(sampler, self.compute_kg_loss, [group], is_capturable=True))
        return phases

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        row_bytes = 4 * hyperparameters["embedding_dim"]
        num_pairs = sizes.num_users + sizes.num_items + 2 * sizes.num_triples
        num_rows = (
            3 * num_pairs
            + 6 * (hyperparameters["num_layers"] - 1) * sizes.num_nodes
            + 6 * sizes.num_directed_relations * hyperparameters["embedding_dim"]
        )
        return super().estimate_memory_bytes(sizes, **hyperparameters) + num_rows * row_bytes


class _EpochAttention:
    """The attention of one epoch, at fixed addresses for the steps that CUDA graphs replay."""

    def __init__(self, graph: RelationalGraph, dtype: torch.dtype, num_scored_nodes: int) -> None:
        self.structure, self.num_scored_nodes = graph.structure, num_scored_nodes
        weight = torch.zeros_like(graph.edge_type, dtype=dtype)
        self.matrices = _create_matrices(self.structure, weight, num_scored_nodes)

    def update_values(self, weight: Tensor) -> None:
        updated = _create_matrices(self.structure, weight, self.num_scored_nodes)
        for matrix, source in zip(self.matrices, updated, strict=True):
            matrix.values.copy_(source.values)
            for transpose in (False, True):
                matrix.get_sorted_values(transpose).copy_(source.get_sorted_values(transpose))


def _create_matrices(
    structure: EdgeStructure, weight: Tensor, num_scored_nodes: int
) -> tuple[SparseMatrix, SparseMatrix]:
    """Return the weighted adjacency matrix, and its rows of users and items for the last layer."""
    position, pattern = _select_first_rows(structure, num_scored_nodes)
    scored_matrix = SparseMatrix(pattern, weight.index_select(0, position))
    return SparseMatrix(structure.pattern, weight), scored_matrix


@cache_per_graph
def _select_first_rows(structure: EdgeStructure, num_rows: int) -> tuple[Tensor, SparsePattern]:
    position = (structure.target < num_rows).nonzero().flatten()
    row, column = structure.target[position], structure.source[position]
    return position, SparsePattern(row, column, (num_rows, structure.num_nodes))
