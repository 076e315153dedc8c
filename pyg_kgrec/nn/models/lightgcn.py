"""LightGCN (He et al., 2020)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.models.linear_propagation import LinearPropagationModel
from pyg_kgrec.settings import EvaluationProtocol


class LightGCN(LinearPropagationModel):
    """Symmetrically normalised propagation over the interactions, without the KG."""

    supported_protocols = frozenset({EvaluationProtocol.TRANSDUCTIVE, EvaluationProtocol.NEW_USERS})
    node_types = ("user", "item")
    # Without relation scalars to amplify them, the embeddings are shorter than LightKG's.
    default_hyperparameters = {"norm_offset": 0.5}
    search_space = {**LinearPropagationModel.search_space, "norm_offset": [0.25, 0.5, 1.0]}

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self.reset_parameters()

    def get_relation_weights(self) -> Tensor:
        return self.embedding.new_ones(2)

    def create_propagation(self, graph: RelationalGraph) -> Callable[[Tensor], Tensor]:
        return graph.adjacency.multiply
