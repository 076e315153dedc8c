"""Matrix factorisation, BPR-MF (Rendle et al., 2009)."""

from typing import Any

from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.node_table import NodeTableModel
from pyg_kgrec.settings import EvaluationProtocol


class BPR(NodeTableModel):
    """One vector per user and item, without propagation. `objective=bpr` is the original loss."""

    node_types = ("user", "item")
    supported_protocols = frozenset({EvaluationProtocol.TRANSDUCTIVE, EvaluationProtocol.NEW_USERS})
    new_user_method = "retrained with the new users' histories"
    is_retrained_with_new_users = True

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self.reset_parameters()

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        return self.split_scored_rows(self.table_dropout(self.embedding))
