"""Your own model. Also: pyg-kgrec train demo --model examples/custom_model.py:ResidualKGIN"""

from typing import Any

import torch

from pyg_kgrec import load_dataset, train_recommender
from pyg_kgrec.nn import CollaborativeGraph, EmbeddingModel, GraphSizes, Hyperparameter, KGINConv


class ResidualKGIN(EmbeddingModel):
    num_layers = Hyperparameter(2, minimum=1)
    default_hyperparameters = {"learning_rate": 0.02, "max_epochs": 8}
    search_space = {"num_layers": [1, 2, 3], "learning_rate": [0.01, 0.02]}

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self.embedding = torch.nn.Parameter(torch.empty(sizes.num_nodes, self.embedding_dim))
        self.initialize_table(self.embedding.data)
        self.conv = KGINConv(self.embedding_dim, sizes.num_directed_relations)
        torch.nn.init.ones_(self.conv.weight)

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.embedding
        for _ in range(self.num_layers):
            x = x + self.conv(x, graph.relational_graph)
        return x[self.sizes.get_node_slice("user")], x[self.sizes.get_node_slice("item")]


if __name__ == "__main__":
    recommender = train_recommender(load_dataset("demo"), model=ResidualKGIN, refit=False)
    print(f"Test recall@10: {recommender.metrics['test']['recall@10']:.3f}")
