"""LightKG (Li et al., 2025, arXiv 2506.10347)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.data.schema import NODE_TYPES
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.conv.lightkg_conv import LightKGConv
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, TrainingPhase
from pyg_kgrec.nn.models.linear_propagation import LinearPropagationModel
from pyg_kgrec.nn.objectives.contrastive import ContrastiveLoss
from pyg_kgrec.settings import EvaluationProtocol

_BETAS = [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4]
_PUBLISHED_COLUMNS = (
    "num_layers", "learning_rate", "num_negatives", "weight_decay", "dropout", "beta_u", "beta_i",
)  # fmt: skip
_PUBLISHED_ROWS = {
    "lastfm": (2, 5e-4, 10, 5e-5, 0.1, 1e-8, 1e-7),
    "ml-1m": (2, 1e-2, 1, 1e-5, 0.0, 1e-5, 1e-7),
    "book-crossing": (3, 5e-4, 5, 1e-5, 0.0, 1e-7, 1e-7),
    "amazon-book": (2, 1e-4, 10, 1e-5, 0.1, 1e-6, 1e-7),
}


class LightKG(LinearPropagationModel):
    """`LightKGConv` layers that share one scalar per directed relation.

    `beta_u` and `beta_i` weight the two contrastive terms, which are defined on BPR batches.
    """

    supported_protocols = frozenset(EvaluationProtocol)
    paper_search_space = {
        **LinearPropagationModel.paper_search_space,
        "beta_u": _BETAS,
        "beta_i": _BETAS,
    }
    paper_hyperparameters = {"relation_learning_rate": 0.0}
    paper_dataset_hyperparameters = {
        name: dict(zip(_PUBLISHED_COLUMNS, row, strict=True))
        for name, row in _PUBLISHED_ROWS.items()
    }

    use_kg = Hyperparameter(True)
    initial_relation_weight = Hyperparameter(3.0)
    # 0 gives the scalars the embeddings' learning rate and weight decay.
    relation_learning_rate = Hyperparameter(0.03, minimum=0)
    beta_u = Hyperparameter(0.0, minimum=0)
    beta_i = Hyperparameter(0.0, minimum=0)
    contrastive_temperature = Hyperparameter(0.6, above=0)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        if (self.beta_u or self.beta_i) and self.objective != "bpr":
            raise InputError(
                "beta_u and beta_i need BPR batches: set objective=bpr or --preset paper."
            )
        self.conv = LightKGConv(sizes.num_directed_relations if self.use_kg else 2)
        self._contrastive_losses: dict[str, ContrastiveLoss] = {}
        self.reset_parameters()

    @property
    def node_types(self) -> tuple[str, ...]:  # type: ignore[override]
        return NODE_TYPES if self.use_kg else NODE_TYPES[:2]

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.initialization == "xavier":
            torch.nn.init.xavier_uniform_(self.conv.weight.data.view(-1, 1))
        else:
            torch.nn.init.constant_(self.conv.weight, self.initial_relation_weight)

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        scalars = {"conv.weight": ("relation", "inverse_relation")} if self.use_kg else {}
        return {**super().get_indexed_state(), **scalars}

    def get_relation_weights(self) -> Tensor:
        return self.conv.weight

    def create_propagation(self, graph: RelationalGraph) -> Callable[[Tensor], Tensor]:
        return graph.create_propagation(self.conv.weight)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        (group,) = super().get_parameter_groups()
        if self.relation_learning_rate == 0:
            return [group]
        others = [parameter for parameter in group["params"] if parameter is not self.conv.weight]
        return [
            {**group, "params": others},
            {"params": [self.conv.weight], "lr": self.relation_learning_rate, "weight_decay": 0.0},
        ]

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        self._contrastive_losses = {
            node_type: ContrastiveLoss(
                self.select_graph(graph), node_type, self.contrastive_temperature
            )
            for node_type, beta in (("user", self.beta_u), ("item", self.beta_i))
            if beta > 0
        }
        return super().get_training_phases(graph)

    def compute_auxiliary_loss(self, graph: CollaborativeGraph, batch: Batch) -> Tensor | None:
        if not self._contrastive_losses:
            return None
        users, positives, negatives = batch
        # The published batch repeats each user and positive once per negative.
        repeats = negatives.size(1)
        terms = {
            "user": (self.beta_u * repeats**2, users, users),
            "item": (self.beta_i * repeats, positives, negatives.flatten()),
        }
        total = self.embedding.new_zeros(())
        for node_type, compute_loss in self._contrastive_losses.items():
            weight, left, right = terms[node_type]
            total = total + weight * compute_loss(self.embedding, left, right)
        return total
