"""The base class of the models that learn one vector per node."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.dropout import TableDropout
from pyg_kgrec.nn.models.embedding import EmbeddingModel


class NodeTableModel(EmbeddingModel):
    """Holds `embedding`, with one row per node of `node_types`."""

    node_types: ClassVar[tuple[str, ...]] = ("user", "item", "entity")
    default_hyperparameters = {
        "similarity": "cosine",
        "norm_offset": 1.0,
        "dense_history_length": 10.0,
        "temperature": 0.15,
        "popularity_weight": 0.85,
        "learning_rate": 0.06,
        "user_weight_exponent": 0.5,
        "initial_std": 0.02,
        "dropout": 0.3,
        "early_stopping_epochs": 6,
    }
    search_space = {
        "learning_rate": [0.02, 0.04, 0.06, 0.1],
        "temperature": [0.1, 0.15, 0.2, 0.3],
        "norm_offset": [0.5, 1.0, 1.5, 3.0],
        "weight_decay_scale": [0.3, 1.0, 3.0],
    }
    # RecBole penalises the unsquared norm of a batch, if anything. At its weight of 1e-5, that
    # gradient is orders of magnitude below that of Adam's `weight_decay=1e-5`.
    paper_hyperparameters = {"weight_decay": 0.0}

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        num_rows = sizes.get_node_slice(self.node_types[-1]).stop
        self.embedding = torch.nn.Parameter(torch.empty(num_rows, self.embedding_dim))
        self.table_dropout = TableDropout(self.dropout)
        self.num_scored_nodes = sizes.num_users + sizes.num_items

    @property
    def is_capturable(self) -> bool:
        return True

    def reset_parameters(self) -> None:
        for table in self.embedding.data.tensor_split([self.sizes.num_users]):
            self.initialize_table(table)

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        return {"embedding": self.node_types}

    def split_scored_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Split [num_scored_nodes, channels] into users and items."""
        user, item = x.split([self.sizes.num_users, self.sizes.num_items])
        return user, item
