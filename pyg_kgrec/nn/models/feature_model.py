"""The shared structure of SimpleRec and PinSAGE: input features, and training for new items."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.data.schema import encode_pairs
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.dropout import TableDropout
from pyg_kgrec.nn.features.node_features import FeatureOptions, NodeFeatures
from pyg_kgrec.nn.features.text import DEFAULT_TEXT_MODEL
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import Batch, Shard, TrainingPhase
from pyg_kgrec.nn.models.embedding import EmbeddingModel
from pyg_kgrec.nn.objectives.bpr import BprSampler
from pyg_kgrec.nn.objectives.masked_softmax import EXCLUDED_LOGIT, MaskedSoftmax
from pyg_kgrec.settings import EvaluationProtocol

PAIRWISE_BATCH_SIZE = 1024
TYPICAL_TEXT_DIM = 384


class FeatureModel(EmbeddingModel):
    """An embedding model whose only input, besides the graph, is `NodeFeatures`."""

    supported_protocols = frozenset(EvaluationProtocol)
    default_hyperparameters = {
        "similarity": "cosine",
        "temperature": 0.15,
        "learning_rate": 0.02,
        "weight_decay_scale": 3.0,
        "dropout": 0.2,
        "max_epochs": 80,
        "early_stopping_epochs": 5,
    }
    search_space = {
        "learning_rate": [0.005, 0.01, 0.02, 0.04],
        "temperature": [0.1, 0.15, 0.2],
        "dropout": [0.1, 0.2, 0.4],
        "num_factors": [32, 64, 128],
    }
    paper_hyperparameters = {
        "use_text": True,
        "kg_features": "complex",
        "kg_feature_dim": 64,
        "num_factors": 0,
        "batch_size": PAIRWISE_BATCH_SIZE,
    }

    use_kg = Hyperparameter(True)
    use_x = Hyperparameter(True)
    use_text = Hyperparameter(False)
    text_model = Hyperparameter(DEFAULT_TEXT_MODEL)
    kg_features = Hyperparameter("spectral", choices=("spectral", "complex", "none"))
    kg_feature_dim = Hyperparameter(256, minimum=1)
    num_factors = Hyperparameter(64, minimum=0)
    # The probability that a step hides whole items, without and with held-out items.
    item_step_share = Hyperparameter(0.1, minimum=0, maximum=1)
    new_item_step_share = Hyperparameter(1.0, minimum=0, maximum=1)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        options = FeatureOptions(
            self.use_kg,
            self.use_x,
            self.text_model if self.use_text else None,
            self.kg_features,
            self.kg_feature_dim,
            self.num_factors,
        )
        self.features = NodeFeatures(options)
        self.feature_dropout = TableDropout(self.dropout)

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        # Copies of the features. The width of `x` is not in `sizes`.
        width = sum(hyperparameters[name] for name in ("kg_feature_dim", "num_factors"))
        width += TYPICAL_TEXT_DIM * hyperparameters["use_text"]
        feature_bytes = 4 * width * (5 * sizes.num_items + 3 * sizes.num_entities)
        return super().estimate_memory_bytes(sizes, **hyperparameters) + feature_bytes

    @classmethod
    def suggest_memory_reduction(cls) -> str:
        return "Lower embedding_dim, kg_feature_dim, num_factors or num_layers."

    @abstractmethod
    def resize_input(self, num_channels: int) -> None:
        """Reinitialise the layers whose shape depends on the number of feature columns."""

    def get_feature_rows(self, graph: CollaborativeGraph) -> Tensor:
        """Return the ascending feature rows that the model reads: by default, the items'."""
        return torch.arange(self.sizes.num_items, device=graph.device)

    def prepare_state(self, graph: CollaborativeGraph, generator: torch.Generator) -> None:
        self.features.fit_graph(graph, generator)
        self.features.retain_rows(self.get_feature_rows(graph))
        self.resize_input(self.features.num_channels)

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        self.features.content = state["features.content"].to(self.features.content, copy=True)
        with torch.random.fork_rng([]):
            self.resize_input(self.features.num_channels)
        super().restore_state(state)

    def compute_features(self, graph: CollaborativeGraph, rows: Tensor) -> Tensor:
        """Return ascending feature rows. In a user's own loop, the first call fits the features."""
        if self.features.content.size(0) == 0:
            with torch.inference_mode(False):
                self.prepare_state(graph.unmasked, torch.Generator(graph.device).manual_seed(0))
        return self.features(graph, rows)

    def sample_pairs(
        self, graph: CollaborativeGraph, generator: torch.Generator
    ) -> Iterator[Batch]:
        """Yield the batches of `BprSampler`, each with its positions in `graph.interactions`."""
        batch_size, num_items = self.batch_size or PAIRWISE_BATCH_SIZE, self.sizes.num_items
        keys = encode_pairs(graph.interactions, num_items)
        for batch in BprSampler(graph, batch_size, self.num_negatives or 1)(generator):
            yield *batch, torch.searchsorted(keys, batch[0] * num_items + batch[1])

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        """Return the masked softmax, in which some steps pose the new-items task.

        Such a step hides all rows of a random `mask_share` of the items, and ranks these items
        among themselves. Ranking them against the others would teach the model that items without
        interactions are popular.
        """
        sizes, items = graph.sizes, graph.interactions[1]
        has_new_items = not graph.flat.training_item_mask.all()
        step_share = self.new_item_step_share if has_new_items else self.item_step_share
        batch_size = self.batch_size or math.ceil(self.mask_share * sizes.num_interactions)
        num_negatives = self.num_negatives or 1
        softmax = MaskedSoftmax(graph, batch_size, num_negatives, self.user_weight_exponent)

        def sample_batches(generator: torch.Generator) -> Iterator[Batch]:
            for mask, tail_items in softmax.sample_batches(generator):
                draws = torch.rand(sizes.num_items + 1, generator=generator, device=graph.device)
                item_offset = draws.new_zeros(sizes.num_items)
                if draws[-1] < step_share:
                    is_hidden = draws[:-1] < self.mask_share
                    is_hidden[items[mask.argmin()]] = True  # At least one row is a target.
                    mask, item_offset = (~is_hidden).float()[items], ~is_hidden * EXCLUDED_LOGIT
                yield mask, tail_items, item_offset

        def compute_loss(batch: Batch, shard: Shard) -> Tensor:
            view = graph.mask_interactions(batch[0])
            user, item, item_bias = self._compute_factors(view)
            loss = softmax.compute_loss(user, item, item_bias + batch[2], batch[:2], shard)
            return self._add_auxiliary_loss(loss, view, batch, shard)

        return [TrainingPhase(sample_batches, compute_loss, self.get_parameter_groups())]
