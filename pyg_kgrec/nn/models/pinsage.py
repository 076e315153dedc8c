"""PinSAGE (Ying et al., 2018, arXiv 1806.01973)."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, ModuleList

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.features.autoencoder import resize_linear
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, Shard, TrainingPhase
from pyg_kgrec.nn.models.feature_model import FeatureModel
from pyg_kgrec.nn.random_walks import sample_importance_matrix
from pyg_kgrec.nn.row_normalization import normalize_rows
from pyg_kgrec.nn.sparse import SparseMatrix, sum_rows


class PinSAGE(FeatureModel):
    """Item embeddings from features and importance pooling over random-walk neighbours.

    A user is the mean of their items' embeddings. `objective="max_margin"` is the published loss
    on co-rated pairs. docs/simplerec.md lists the hyperparameters.
    """

    new_user_method = "similarity to the history's items"
    paper_hyperparameters = {"objective": "max_margin", "num_layers": 2, "use_skip": False}
    paper_search_space = {
        "learning_rate": [3e-4, 1e-3, 3e-3],
        "margin": [0.1, 0.3, 1.0],
        "num_neighbors": [5, 10, 20],
    }

    objective = Hyperparameter("masked_softmax", choices=("masked_softmax", "max_margin"))
    num_layers = Hyperparameter(2, minimum=1, maximum=32)
    num_walks = Hyperparameter(32, minimum=1, maximum=10_000)
    walk_length = Hyperparameter(2, minimum=1, maximum=100)
    num_neighbors = Hyperparameter(10, minimum=1)
    use_skip = Hyperparameter(True)
    margin = Hyperparameter(0.3, minimum=0)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        if self.objective == "max_margin" and hyperparameters.get("num_negatives") is None:
            self.num_negatives = 1
        channels, layers = self.embedding_dim, range(self.num_layers)
        self.projection = Linear(1, channels)
        self.neighbor_linears = ModuleList(Linear(channels, channels) for _ in layers)
        self.update_linears = ModuleList(Linear(2 * channels, channels) for _ in layers)
        self.output = torch.nn.Sequential(
            Linear(channels, channels), torch.nn.ReLU(), Linear(channels, channels, bias=False)
        )

    def resize_input(self, num_channels: int) -> None:
        resize_linear(self.projection, in_features=num_channels)

    def _sample_neighbors(self, graph: CollaborativeGraph) -> SparseMatrix:
        """Like dropout, the walks are random in training only."""
        generator = torch.default_generator if self.training else torch.Generator().manual_seed(0)
        return sample_importance_matrix(
            graph, self.num_walks, self.walk_length, self.num_neighbors, generator
        )

    def _embed_items(self, graph: CollaborativeGraph) -> Tensor:
        items = self.get_feature_rows(graph)
        projection = self.feature_dropout(self.projection(self.compute_features(graph, items)))
        x, importance = projection, self._sample_neighbors(graph)
        for neighbor, update in zip(self.neighbor_linears, self.update_linears, strict=True):
            pooled = importance @ neighbor(x).relu()
            x = normalize_rows(update(torch.cat([x, pooled], dim=1)).relu())
        x = self.output(x)
        return normalize_rows(x + normalize_rows(projection) if self.use_skip else x)

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        item = self._embed_items(graph)
        length = graph.history_length.clamp(min=1).unsqueeze(1)
        return (graph.interaction_matrix @ item) / length, item

    def compute_history_state(self, graph: CollaborativeGraph) -> Tensor:
        return self._embed_items(graph)

    def embed_histories(self, history_state: Tensor, queries: UserQueries) -> Tensor:
        total = sum_rows(queries.history_pointer, queries.history_item_index, None, history_state)
        return total / queries.history_length.clamp(min=1).unsqueeze(1)

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        if self.objective != "max_margin":
            return super().get_training_phases(graph)
        histories = graph.user_queries

        def sample_batches(generator: torch.Generator) -> Iterator[Batch]:
            """Yield (interaction mask, query items, co-rated items, negatives, pair weights)."""
            for users, positives, negatives, target_rows in self.sample_pairs(graph, generator):
                start, length = histories.history_pointer[users], histories.history_length[users]
                draws = torch.randint(2**62, users.shape, generator=generator, device=users.device)
                shift = 1 + draws % (length - 1).clamp(min=1)
                queries = histories.history_item_index[
                    start + (target_rows - start + shift) % length
                ]
                mask = graph.interaction_weight.index_fill(0, target_rows, 0)
                yield mask, queries, positives, negatives, (length > 1).float()

        def compute_loss(batch: Batch, shard: Shard) -> Tensor:
            mask, queries, positives, negatives, weight = batch
            item = self._embed_items(graph.mask_interactions(mask))
            candidates = F.embedding(torch.cat([positives.unsqueeze(1), negatives], dim=1), item)
            scores = (candidates * item.index_select(0, queries).unsqueeze(1)).sum(2)
            hinge = (scores[:, 1:] - scores[:, :1] + self.margin).relu().mean(1)
            return (hinge * weight).mean() / shard.count

        return [TrainingPhase(sample_batches, compute_loss, self.get_parameter_groups())]
