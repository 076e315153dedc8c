"""The scores that a `Recommender` serves, in row indices."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.models.base import RecommendationModel
from pyg_kgrec.nn.models.embedding import EmbeddingModel
from pyg_kgrec.nn.paths import ExplainableModel, PathFinder
from pyg_kgrec.nn.row_normalization import normalize_rows
from pyg_kgrec.registry import get_model_name
from pyg_kgrec.settings import EvaluationProtocol
from pyg_kgrec.training.ranking import iterate_query_chunks

PAIR_CHUNK_SIZE = 2**14


class Scorer:
    """A model with its encoded graph. A query with an empty history gets `log(1 + popularity)`."""

    def __init__(self, model: RecommendationModel, graph: CollaborativeGraph) -> None:
        self.model, self.graph = model, graph
        self.model_name = get_model_name(type(model))
        # A subclass that overrides `score_items` no longer scores by inner product.
        self.has_inner_products = type(model).score_items is EmbeddingModel.score_items

    @cached_property
    def encoding(self) -> Any:
        with torch.no_grad():
            return self.model.encode_graph(self.graph)

    @cached_property
    def popularity_score(self) -> Tensor:
        return self.graph.item_popularity.log1p()

    @cached_property
    def path_finder(self) -> PathFinder:
        path_finder = None
        if isinstance(self.model, ExplainableModel):
            with torch.no_grad():
                path_finder = self.model.create_path_finder(self.encoding)
        if path_finder is None:
            raise InputError(
                f"This {self.model_name} model has no paths that explain its scores. "
                "Train ensemble, lightkg or lightpath for explanations."
            )
        return path_finder

    def check_new_user_support(self) -> None:
        """Raise `InputError` unless the model scores a history that it was not trained on."""
        model = self.model
        if (
            EvaluationProtocol.NEW_USERS not in model.supported_protocols
            or model.is_retrained_with_new_users
        ):
            raise InputError(
                f"{self.model_name} cannot score a new user's history. Add the rows to the data "
                "and train with warm_start, or train ensemble, lightkg or simplerec."
            )

    def score_items(self, queries: UserQueries) -> Tensor:
        """Return [num_queries, num_items] scores. The caller disables gradients."""
        if queries.history_length.all():
            return self.model.score_items(self.encoding, queries)
        scores = self.popularity_score.repeat(len(queries), 1)
        positions = queries.history_length.nonzero().flatten()
        if positions.numel():
            selected = queries.select_queries(positions)
            scores[positions] = self.model.score_items(self.encoding, selected).to(scores.dtype)
        return scores

    @torch.no_grad()
    def score_pairs(self, queries: UserQueries, pairs: Tensor) -> Tensor:
        """Return the scores of [2, n] (query position, item index) pairs of known users."""
        scores = torch.empty(pairs.size(1), device=pairs.device)
        if self.has_inner_products:
            encoding = self.encoding
            for start in range(0, len(scores), PAIR_CHUNK_SIZE):
                positions, items = pairs[:, start : start + PAIR_CHUNK_SIZE]
                user = encoding.user_embedding.index_select(0, queries.user_index[positions])
                products = torch.linalg.vecdot(user, encoding.item_embedding.index_select(0, items))
                scores[start : start + PAIR_CHUNK_SIZE] = torch.where(
                    queries.history_length[positions] > 0,
                    products + encoding.item_bias[items],
                    self.popularity_score[items],
                )
            return scores
        positions, order = pairs[0].sort()
        for start, stop in iterate_query_chunks(queries, self.graph.sizes.num_items):
            first, last = torch.searchsorted(
                positions, positions.new_tensor([start, stop])
            ).tolist()
            rows, items = pairs[:, order[first:last]]
            chunk_scores = self.score_items(queries.slice_queries(start, stop))
            scores[order[first:last]] = chunk_scores[rows - start, items].to(scores.dtype)
        return scores

    @cached_property
    def _unit_item_embedding(self) -> Tensor:
        return normalize_rows(self.encoding.item_embedding)

    def score_similar_items(self, queries: UserQueries) -> Tensor:
        """Return the similarity of all items to the single history item of each query."""
        if isinstance(self.model, EmbeddingModel):
            embedding = self._unit_item_embedding
            return embedding[queries.history_item_index] @ embedding.t()
        self.check_new_user_support()
        return self.score_items(queries)

    def export_embeddings(self) -> tuple[Tensor, Tensor]:
        """Return `[user, 1, 0]` (`[0, 0, 1]` without a history) and `[item, bias, popularity]`."""
        if not self.has_inner_products:
            raise InputError(
                f"{self.model_name} does not score by inner product, so it has no embeddings to "
                "export. Train an embedding model, such as lightkg."
            )
        encoding = self.encoding
        has_history = (self.graph.history_length > 0).float()
        user = encoding.user_embedding * has_history.unsqueeze(1)
        return (
            torch.column_stack([user, has_history, 1 - has_history]),
            torch.column_stack(
                [encoding.item_embedding, encoding.item_bias, self.popularity_score]
            ),
        )
