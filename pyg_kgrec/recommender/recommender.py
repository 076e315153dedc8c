"""`Recommender`: a fitted model that is queried in external ids. See docs/recommending.md."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, NODE_TYPES
from pyg_kgrec.errors import InputError, describe_unknown_name
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.models.base import RecommendationModel
from pyg_kgrec.nn.paths import merge_paths
from pyg_kgrec.recommender.evaluation import evaluate_interactions, parse_cutoffs
from pyg_kgrec.recommender.explanations import describe_paths
from pyg_kgrec.recommender.outputs import Embeddings, create_ranking_frame
from pyg_kgrec.recommender.queries import (
    UNKNOWN_USER_POLICIES,
    HistoryTable,
    UserHistories,
    create_candidate_mask,
    resolve_histories,
    resolve_users,
)
from pyg_kgrec.recommender.scoring import Scorer
from pyg_kgrec.recommender.vocabulary import ExternalIds, Vocabulary, parse_ids
from pyg_kgrec.registry import get_model_name
from pyg_kgrec.training.ranking import rank_items, validate_top_k

MAX_BATCH_ROWS = 2**18
MAX_NUM_PATHS = 100


class Recommender:
    """The result of `train_recommender` or `load_recommender`.

    Attributes:
        model: The fitted module, in evaluation mode.
        graph: The graph that `model` was trained on.
        vocabularies: The ids and labels of `user`, `item` and `entity`.
        seen_interactions: [2, n] sorted user and item indices of all known rows, held-out or not.
        result: What `pyg-kgrec train --json` prints.
    """

    def __init__(
        self,
        model: RecommendationModel,
        graph: CollaborativeGraph,
        vocabularies: Mapping[str, Vocabulary],
        seen_interactions: Tensor,
        result: dict[str, Any],
    ) -> None:
        self.model, self.graph, self.result = model.eval(), graph, result
        self.vocabularies = vocabularies
        self.seen_interactions = seen_interactions.to(graph.device)
        self._users, self._items = vocabularies["user"], vocabularies["item"]
        self._scorer = Scorer(model, graph)

    @classmethod
    def from_dataset(
        cls,
        model: RecommendationModel,
        graph: CollaborativeGraph,
        merged: HeteroData,
        result: dict[str, Any],
    ) -> Self:
        """Take the ids, the labels and the known rows from a result of `merge_splits`."""
        vocabularies = {name: Vocabulary.from_hetero_data(merged, name) for name in NODE_TYPES}
        return cls(model, graph, vocabularies, merged[INTERACTION_EDGE_TYPE].edge_index, result)

    def __repr__(self) -> str:
        name = get_model_name(type(self.model))
        return f"Recommender({name!r}, num_users={len(self._users)}, num_items={len(self._items)})"

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The `validation` and `test` metrics, from before any refit."""
        return {part: self.result[part] for part in ("validation", "test")}

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The resolved hyperparameters, which repeat the run if passed to `train_recommender`."""
        return dict(self.result["hyperparameters"])

    @cached_property
    def _training_histories(self) -> HistoryTable:
        return HistoryTable(self.graph.interactions, len(self._users))

    @cached_property
    def _seen_histories(self) -> HistoryTable:
        if self.seen_interactions.size(1) == self.graph.sizes.num_interactions:
            return self._training_histories
        return HistoryTable(self.seen_interactions, len(self._users))

    def recommend_items(
        self,
        user_ids: ExternalIds | None = None,
        top_k: int = 10,
        *,
        user_histories: UserHistories | None = None,
        candidate_item_ids: ExternalIds | None = None,
        excluded_item_ids: ExternalIds | None = None,
        exclude_seen: bool = True,
        unknown_users: str = "popular",
    ) -> pd.DataFrame:
        """Return up to `top_k` rows of `user_id`, `rank`, `item_id` and `score` per user.

        Args:
            user_ids: Known users. Without it and `user_histories`, all users are served.
            top_k: A user with fewer candidates gets fewer rows.
            user_histories: The item ids of each new user. An empty history gets popular items.
            candidate_item_ids: The only items to rank.
            excluded_item_ids: Items never to return.
            exclude_seen: Whether to exclude every item that the user is known to have.
            unknown_users: `popular` serves them popular items and `skip` omits them, both with a
                warning. `error` raises `InputError`.
        """
        frames = list(
            self.iterate_recommendations(
                user_ids,
                top_k,
                user_histories=user_histories,
                candidate_item_ids=candidate_item_ids,
                excluded_item_ids=excluded_item_ids,
                exclude_seen=exclude_seen,
                unknown_users=unknown_users,
            )
        )
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def iterate_recommendations(
        self,
        user_ids: ExternalIds | None = None,
        top_k: int = 10,
        *,
        user_histories: UserHistories | None = None,
        candidate_item_ids: ExternalIds | None = None,
        excluded_item_ids: ExternalIds | None = None,
        exclude_seen: bool = True,
        unknown_users: str = "popular",
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows of `recommend_items` in batches of whole users, in bounded memory."""
        validate_top_k(top_k)
        if unknown_users not in UNKNOWN_USER_POLICIES:
            kind = "unknown_users policy"
            raise InputError(describe_unknown_name(kind, str(unknown_users), UNKNOWN_USER_POLICIES))
        num_items, device = len(self._items), self.graph.device
        mask = create_candidate_mask(self._items, candidate_item_ids, excluded_item_ids, device)
        batch_size = max(MAX_BATCH_ROWS // min(top_k, num_items), 1)
        for ids, queries, seen in self._iterate_queries(
            user_ids, user_histories, unknown_users, batch_size
        ):
            excluded = seen if exclude_seen else None
            ranking = rank_items(
                self._scorer.score_items, queries, num_items, top_k, excluded, mask
            )
            yield create_ranking_frame("user_id", ids, self._items.ids, ranking)

    def _iterate_queries(
        self,
        user_ids: ExternalIds | None,
        user_histories: UserHistories | None,
        unknown_users: str,
        batch_size: int,
    ) -> Iterator[tuple[pa.Array, UserQueries, UserQueries]]:
        """Yield at least one batch of ids, of what the model sees, and of the seen items."""
        new_ids: list[str] = []
        if user_histories is not None:
            new_ids, new_queries = self._resolve_histories(user_histories)
        if user_ids is None and user_histories is None:
            ids, user_index = self._users.ids, np.arange(len(self._users))
        else:
            names = [] if user_ids is None else parse_ids(user_ids, "user_ids")
            served_ids, user_index = resolve_users(self._users, names, unknown_users)
            ids = pa.array(served_ids, pa.large_string())
        for start in range(0, len(ids) or not new_ids, batch_size):
            batch = user_index[start : start + batch_size]
            queries = seen = self._training_histories.select_queries(batch)
            if self._seen_histories is not self._training_histories:
                seen = self._seen_histories.select_queries(batch)
            yield ids.slice(start, batch_size), queries, seen
        for start in range(0, len(new_ids), batch_size):
            queries = new_queries.slice_queries(start, start + batch_size)
            yield pa.array(new_ids[start : start + batch_size], pa.large_string()), queries, queries

    def _resolve_histories(self, user_histories: UserHistories) -> tuple[list[str], UserQueries]:
        user_ids, queries = resolve_histories(self._items, user_histories, self.graph.device)
        if queries.history_item_index.numel():
            self._scorer.check_new_user_support()
        return user_ids, queries

    def score_pairs(self, user_ids: ExternalIds, item_ids: ExternalIds) -> np.ndarray:
        """Return the score of each (user, item) pair. A single id is paired with all others."""
        user_index = self._users.require_indices(parse_ids(user_ids, "user_ids"), "user_ids")
        item_index = self._items.require_indices(parse_ids(item_ids, "item_ids"), "item_ids")
        if len(user_index) != len(item_index) and 1 not in (len(user_index), len(item_index)):
            raise InputError(
                f"user_ids and item_ids must have equal lengths, or one of them length 1, "
                f"got {len(user_index)} and {len(item_index)}."
            )
        distinct_users, positions = np.unique(user_index, return_inverse=True)
        pairs = torch.from_numpy(np.stack(np.broadcast_arrays(positions, item_index)))
        queries = self._training_histories.select_queries(distinct_users)
        return self._scorer.score_pairs(queries, pairs.to(self.graph.device)).cpu().numpy()

    def find_similar_items(self, item_ids: ExternalIds, top_k: int = 10) -> pd.DataFrame:
        """Return `query_item_id`, `rank`, `item_id` and `score` of each item's nearest others.

        The score is the cosine of the item embeddings. A model without embeddings scores a history
        that holds only the query item.
        """
        item_index = self._items.require_indices(parse_ids(item_ids, "item_ids"), "item_ids")
        items = torch.from_numpy(item_index).to(self.graph.device)
        pointer = torch.arange(len(items) + 1, device=items.device)
        queries = UserQueries(torch.full_like(items, -1), pointer, items)
        score_items = self._scorer.score_similar_items
        ranking = rank_items(score_items, queries, len(self._items), top_k, excluded=queries)
        ids = self._items.ids
        return create_ranking_frame("query_item_id", ids.take(item_index), ids, ranking)

    def export_embeddings(self) -> Embeddings:
        """Return vectors for an inner-product index. Their last two columns carry the biases."""
        user, item = (x.float().cpu().numpy() for x in self._scorer.export_embeddings())
        user_ids, item_ids = (
            vocabulary.ids.to_numpy(zero_copy_only=False)
            for vocabulary in (self._users, self._items)
        )
        return Embeddings(user_ids, user, item_ids, item)

    def evaluate_ranking(
        self, interactions: pd.DataFrame, top_k: int | Iterable[int] = 10
    ) -> dict[str, float]:
        """Return the metrics on `user_id` and `item_id` rows that the model was not trained on."""
        cutoffs = parse_cutoffs(top_k)
        histories = self._training_histories, self._seen_histories
        return evaluate_interactions(
            interactions, cutoffs, self._scorer, self.vocabularies, *histories
        )

    def explain_recommendation(
        self,
        user_id: str | int | None,
        item_id: str | int,
        num_paths: int = 3,
        *,
        history_item_ids: ExternalIds | None = None,
    ) -> pd.DataFrame:
        """Return the paths that add most to a score: `rank`, `contribution`, `explanation`, `path`.

        Args:
            user_id: A known user. With `history_item_ids`, it only names the user in messages.
            item_id: Any known item.
            num_paths: The maximum number of rows. There are none if no path raises the score.
            history_item_ids: The history of a new user.
        """
        if not (isinstance(num_paths, int) and 1 <= num_paths <= MAX_NUM_PATHS):
            raise InputError(f"num_paths must be in [1, {MAX_NUM_PATHS}], got {num_paths!r}.")
        find_paths = self._scorer.path_finder
        (item_index,) = self._items.require_indices(parse_ids([item_id], "item_id"), "item_id")
        user_ids: Any = ["new" if user_id is None and history_item_ids is not None else user_id]
        if history_item_ids is None:
            user_index = self._users.require_indices(parse_ids(user_ids, "user_id"), "user_id")
            query = self._training_histories.select_queries(user_index)
        else:
            query = self._resolve_histories({user_ids[0]: history_item_ids})[1]
        # Paths that differ only in another user have one sentence, so more are searched for.
        count = 8 * num_paths
        with torch.no_grad():
            has_history = query.history_item_index.numel() > 0
            paths = merge_paths(
                find_paths(query, int(item_index), count) if has_history else [], count
            )
        return describe_paths(paths, num_paths, self.graph.flat, self.vocabularies)

    def get_item_labels(self, item_ids: ExternalIds) -> list[str]:
        """Return the display name of each item, or its id if it has none."""
        item_index = self._items.require_indices(parse_ids(item_ids, "item_ids"), "item_ids")
        return self._items.get_labels(item_index).to_pylist()
