"""Held-out rows as queries, and the evaluation of a model or a ranking on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import EvaluationPart, contains_sorted, get_interaction_parts
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.models.base import RecommendationModel, Shard
from pyg_kgrec.training.distributed import sum_across_processes
from pyg_kgrec.training.metrics import compute_coverage, compute_user_metrics
from pyg_kgrec.training.ranking import ScoreFunction, rank_items

# Early stopping ranks a fixed sample of the users beyond both of these sizes.
MAX_EARLY_STOPPING_SCORES = 2**28
MIN_EARLY_STOPPING_USERS = 5000


@dataclass(frozen=True)
class Evaluation:
    """Mean metrics, and the per-user values in the order of `user_index`."""

    metrics: dict[str, float]
    user_metrics: dict[str, Tensor]
    user_index: Tensor


@dataclass(frozen=True)
class EvaluationSet:
    """The users who have a held-out row. All four tables have one row per such user.

    Attributes:
        user_index: Their indices in the dataset, ascending.
        queries: What the model sees. New users have `user_index` -1.
        excluded: The items that are not ranked.
        relevant: The held-out items.
        num_items: The catalogue size.
        candidate_mask: Under `new-items`, the items to rank.
    """

    user_index: Tensor
    queries: UserQueries
    excluded: UserQueries
    relevant: UserQueries
    num_items: int
    candidate_mask: Tensor | None = None

    @classmethod
    def from_split(
        cls, split: HeteroData, part: EvaluationPart, device: torch.device | str = "cpu"
    ) -> Self:
        """Build the `validation` or `test` set of a result of `split_interactions`."""
        parts = {key: rows.to(device) for key, rows in get_interaction_parts(split).items()}
        num_users, num_items = split["user"].num_nodes, split["item"].num_nodes
        held_out = parts[f"{part}_edge_index"]
        user_index = torch.bincount(held_out[0], minlength=num_users).nonzero().flatten()
        position = torch.full((num_users,), -1, device=device)
        position[user_index] = torch.arange(user_index.numel(), device=device)
        has_new_users = "history_edge_index" in parts
        query_index = torch.full_like(user_index, -1) if has_new_users else user_index

        def create_table(*tensors: Tensor) -> UserQueries:
            users, items = torch.cat(tensors, dim=1)
            pairs = torch.stack([position[users], items])
            return UserQueries.from_pairs(query_index, pairs[:, pairs[0] >= 0], num_items)

        history = parts["history_edge_index" if has_new_users else "edge_index"]
        queries = excluded = create_table(history)
        if part == "test":
            excluded = create_table(history, parts["validation_edge_index"])
        candidate_mask = split["item"].get(f"{part}_mask")
        if candidate_mask is not None:
            candidate_mask = candidate_mask.to(device)
        return cls(user_index, queries, excluded, create_table(held_out), num_items, candidate_mask)

    def __len__(self) -> int:
        return self.user_index.numel()

    def select_users(self, positions: Tensor) -> Self:
        """Return the subset at these row positions."""
        return replace(
            self,
            user_index=self.user_index[positions],
            queries=self.queries.select_queries(positions),
            excluded=self.excluded.select_queries(positions),
            relevant=self.relevant.select_queries(positions),
        )

    @cached_property
    def early_stopping_sample(self) -> Self:
        """A fixed sample of the users, which bounds the cost of validating every epoch."""
        count = max(MAX_EARLY_STOPPING_SCORES // self.num_items, MIN_EARLY_STOPPING_USERS)
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return self.select_users(order[:count].sort().values.to(self.user_index.device))

    def rank_items(self, score_items: ScoreFunction, top_k: int, shard: Shard) -> Tensor:
        """Return the [num_users, top_k] ranking. Each process ranks a part and gets all rows."""
        start, stop = (len(self) * index // shard.count for index in (shard.index, shard.index + 1))
        queries, excluded = (
            table.slice_queries(start, stop) for table in (self.queries, self.excluded)
        )
        ranking = rank_items(
            score_items, queries, self.num_items, top_k, excluded, self.candidate_mask
        )
        item_index = torch.nn.functional.pad(ranking.item_index, (0, 0, start, len(self) - stop))
        return sum_across_processes(item_index, shard)

    def evaluate_ranking(self, item_index: Tensor, cutoffs: Sequence[int]) -> Evaluation:
        """Evaluate a [num_users, k] ranking, in which -1 is padding. No users give no metrics."""
        if len(self) == 0:
            return Evaluation({}, {}, self.user_index)
        relevant = self.relevant
        relevant_keys = relevant.history_row * self.num_items + relevant.history_item_index
        rows = torch.arange(len(self), device=item_index.device).unsqueeze(1)
        hits = contains_sorted(relevant_keys, rows * self.num_items + item_index) & (
            item_index >= 0
        )
        user_metrics = compute_user_metrics(hits, relevant.history_length, cutoffs)
        metrics = {name: float(values.mean()) for name, values in user_metrics.items()}
        num_candidates = (
            self.num_items if self.candidate_mask is None else int(self.candidate_mask.sum())
        )
        for cutoff in cutoffs:
            metrics[f"coverage@{cutoff}"] = compute_coverage(item_index[:, :cutoff], num_candidates)
        return Evaluation(metrics, user_metrics, self.user_index)


@torch.no_grad()
def create_score_function(model: RecommendationModel, graph: CollaborativeGraph) -> ScoreFunction:
    """Put `model` in evaluation mode, encode `graph` once, and return its scoring function."""
    return partial(model.score_items, model.eval().encode_graph(graph))


def evaluate_scores(
    score_items: ScoreFunction,
    evaluation_set: EvaluationSet,
    cutoffs: Sequence[int],
    shard: Shard = Shard(),  # noqa: B008
) -> Evaluation:
    """Rank all items for each user of `evaluation_set`, and compute all metrics."""
    item_index = evaluation_set.rank_items(score_items, max(cutoffs), shard)
    return evaluation_set.evaluate_ranking(item_index, cutoffs)
