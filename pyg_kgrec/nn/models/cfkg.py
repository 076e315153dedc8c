"""CFKG (Zhang et al., 2018, arXiv 1803.06540)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, Shard, TrainingPhase
from pyg_kgrec.nn.models.node_table import NodeTableModel
from pyg_kgrec.nn.models.triples import corrupt_triples
from pyg_kgrec.settings import EvaluationProtocol


class CFKG(NodeTableModel):
    """Translation embeddings of the collaborative KG, in which an interaction is one more triple.

    A triple scores `<h + r, t>`, or `-|h + r - t|^2` with `score_function=transe`. Each step adds
    `kg_weight` times the loss of `kg_batch_size` random triples to that of the interactions.
    """

    supported_protocols = frozenset({EvaluationProtocol.TRANSDUCTIVE, EvaluationProtocol.NEW_ITEMS})
    search_space = {**NodeTableModel.search_space, "kg_weight": [0.03, 0.1, 0.3, 1.0]}
    paper_hyperparameters = {
        "score_function": "inner_product",
        "kg_weight": 1.0,
        "kg_batch_size": 2048,
    }

    score_function = Hyperparameter("inner_product", choices=("inner_product", "transe"))
    kg_weight = Hyperparameter(0.3, minimum=0)
    kg_batch_size = Hyperparameter(4096, minimum=1)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        if self.score_function == "transe" and self.similarity != "dot":
            raise InputError("score_function=transe ranks by distance, and needs similarity=dot.")
        shape = (sizes.num_relations, self.embedding_dim)
        self.relation_embedding = torch.nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.initialize_table(self.relation_embedding.data)

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().get_indexed_state(), "relation_embedding": ("relation",)}

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        x = self.table_dropout(self.embedding[: self.num_scored_nodes])
        user, item = self.split_scored_rows(x)
        user = user + self.relation_embedding[0]
        if self.score_function == "inner_product":
            return user, item
        # -|u - i|^2 is <[2u, 1], [i, -|i|^2]> plus a term that no ranking depends on.
        squared_norm = item.square().sum(1, keepdim=True)
        return F.pad(2 * user, (0, 1), value=1.0), torch.cat([item, -squared_norm], dim=1)

    def compute_kg_loss(self, nodes: Tensor, relation: Tensor) -> Tensor:
        """Return the mean loss of [n, 3] nodes (head, tail, corrupted tail) and [n] relations."""
        rows = self.embedding.index_select(0, nodes.t().flatten())
        head, *tails = rows.view(3, relation.numel(), -1)
        query = head + self.relation_embedding.index_select(0, relation)
        if self.score_function == "inner_product":
            positive, negative = ((query * tail).sum(1) for tail in tails)
        else:
            positive, negative = (-(query - tail).square().sum(1) for tail in tails)
        return self._compare_scores(positive, negative)

    def _compare_scores(self, positive: Tensor, negative: Tensor) -> Tensor:
        if self.score_function == "transe":
            return F.softplus(negative - positive).mean()
        return F.softplus(-positive).mean() + F.softplus(negative).mean()

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        def compute_pairwise_loss(batch: Batch, shard: Shard) -> Tensor:
            user, item, item_bias = self._compute_factors(graph)
            index = torch.cat([batch[1].unsqueeze(1), batch[2]], dim=1)
            rows = item.index_select(0, index.flatten()).unflatten(0, index.shape)
            scores = (rows * user.index_select(0, batch[0]).unsqueeze(1)).sum(2) + item_bias[index]
            return self._compare_scores(scores[:, :1], scores[:, 1:]) / shard.count

        (phase,) = super().get_training_phases(graph)
        if self.objective == "bpr":
            phase = replace(phase, compute_loss=compute_pairwise_loss)
        if graph.sizes.num_triples == 0 or self.kg_weight == 0:
            return [phase]

        def sample_batches(generator: torch.Generator) -> Iterator[Batch]:
            for batch in phase.sample_batches(generator):
                index = graph.triples.new_empty(self.kg_batch_size)
                index.random_(graph.sizes.num_triples, generator=generator)
                yield *batch, *corrupt_triples(graph, index, generator)

        def compute_loss(batch: Batch, shard: Shard) -> Tensor:
            kg_loss = self.compute_kg_loss(*batch[-2:])
            return phase.compute_loss(batch[:-2], shard) + self.kg_weight / shard.count * kg_loss

        return [replace(phase, sample_batches=sample_batches, compute_loss=compute_loss)]
