"""The analyses of the SimpleRec paper, for any model. See docs/simplerec.md."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import FlatGraph, GraphSizes
from pyg_kgrec.data.schema import contains_sorted, decode_pairs, sort_distinct_keys
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.nn.objectives.bpr import NegativeSampler
from pyg_kgrec.nn.sparse import compute_pointer
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.ranking import ScoreFunction, iterate_query_chunks

NEGATIVES_PER_POSITIVE = 5


@torch.no_grad()
def compute_analyses(
    score_items: ScoreFunction,
    evaluation_set: EvaluationSet,
    graph: CollaborativeGraph,
    cutoffs: Sequence[int],
    seed: int,
) -> dict[str, Any]:
    """Return JSON-serialisable analyses of a model, or `{}` if `evaluation_set` has no user.

    Groups are the non-empty ranges among 0, 1, 2-3, 4-7, ..., given as `minimum` and `maximum`.

    Returns:
        sampled_i_ndcg: See `compute_sampled_ndcg`. It is not comparable with `ndcg@k`.
        by_history_length: Per group of users, `num_users` and the full-ranking metrics.
        by_item_popularity: Per group of items by training interactions, `num_items`,
            `num_held_out_rows`, `recall@k` (the share of these rows in the top k, `None` without
            rows) and `recommendation_share@k` (the group's share of all top-k entries).
    """
    if len(evaluation_set) == 0:
        return {}
    ranking = evaluation_set.rank_items(score_items, max(cutoffs), Shard())
    user_metrics = evaluation_set.evaluate_ranking(ranking, cutoffs).user_metrics
    return {
        "sampled_i_ndcg": compute_sampled_ndcg(score_items, evaluation_set, seed),
        "by_history_length": [
            {
                **bounds,
                "num_users": int(mask.sum()),
                **{name: float(values[mask].mean()) for name, values in user_metrics.items()},
            }
            for bounds, mask in _iterate_groups(evaluation_set.queries.history_length)
        ],
        "by_item_popularity": _summarize_item_groups(ranking, evaluation_set, graph, cutoffs),
    }


@torch.no_grad()
def compute_sampled_ndcg(
    score_items: ScoreFunction, evaluation_set: EvaluationSet, seed: int
) -> float:
    """Return I-NDCG: the mean NDCG, without a cutoff, of one short list per user.

    The list holds the user's held-out items and `NEGATIVES_PER_POSITIVE` negatives for each, drawn
    uniformly with replacement. It depends on `seed` and not on the model. Ties break at random.
    """
    relevant, num_users = evaluation_set.relevant, len(evaluation_set)
    device = relevant.user_index.device
    generator = torch.Generator(device).manual_seed(seed)
    sampler = _create_negative_sampler(evaluation_set)
    negative_rows = relevant.history_row[sampler.negative_count[relevant.history_row] > 0]
    negative_rows = negative_rows.repeat_interleave(NEGATIVES_PER_POSITIVE)
    rows = torch.cat([relevant.history_row, negative_rows])
    items = torch.cat([relevant.history_item_index, sampler.sample_items(negative_rows, generator)])

    order = torch.randperm(rows.numel(), generator=generator, device=device)
    order = order[rows[order].argsort(stable=True)]
    is_positive = order < relevant.history_row.numel()
    lists = UserQueries(relevant.user_index, compute_pointer(rows, num_users), items[order])
    score_chunks = []
    for start, stop in iterate_query_chunks(lists, evaluation_set.num_items):
        scores = score_items(evaluation_set.queries.slice_queries(start, stop))
        chunk = lists.slice_queries(start, stop)
        score_chunks.append(scores[chunk.history_row, chunk.history_item_index])

    rows = lists.history_row
    order = torch.cat(score_chunks).argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    position = torch.arange(rows.numel(), device=device) - lists.history_pointer[rows]
    discount = 1 / torch.log2(position.double() + 2)
    gain, ideal_gain = (
        torch.bincount(rows, discount * is_hit, minlength=num_users)
        for is_hit in (is_positive[order], position < relevant.history_length[rows])
    )
    return float((gain / ideal_gain).mean())


def _encode_entries(table: UserQueries, num_items: int) -> Tensor:
    return table.history_row * num_items + table.history_item_index


def _get_candidate_mask(evaluation_set: EvaluationSet) -> Tensor:
    if evaluation_set.candidate_mask is not None:
        return evaluation_set.candidate_mask
    return evaluation_set.user_index.new_ones(evaluation_set.num_items, dtype=torch.bool)


def _create_negative_sampler(evaluation_set: EvaluationSet) -> NegativeSampler:
    """Return a sampler, by row position, of the candidates that are not excluded or relevant."""
    num_items, candidate_mask = evaluation_set.num_items, _get_candidate_mask(evaluation_set)
    tables = (evaluation_set.excluded, evaluation_set.relevant)
    keys = sort_distinct_keys(torch.cat([_encode_entries(table, num_items) for table in tables]))
    pairs = decode_pairs(keys, num_items)
    pairs = pairs[:, candidate_mask[pairs[1]]]
    sizes = GraphSizes(len(evaluation_set), num_items, num_interactions=pairs.size(1))
    flat = FlatGraph(sizes, pairs, pairs.new_empty(3, 0), (), candidate_mask)
    return NegativeSampler(CollaborativeGraph(flat))


def _iterate_groups(counts: Tensor) -> Iterator[tuple[dict[str, int], Tensor]]:
    """Yield the bounds and the mask of each non-empty power-of-two range. Negatives are in none."""
    for exponent in range(int(counts.max()).bit_length() + 1):
        minimum, maximum = 2**exponent // 2, 2**exponent - 1
        mask = (counts >= minimum) & (counts <= maximum)
        if mask.any():
            yield {"minimum": minimum, "maximum": maximum}, mask


def _summarize_item_groups(
    ranking: Tensor,
    evaluation_set: EvaluationSet,
    graph: CollaborativeGraph,
    cutoffs: Sequence[int],
) -> list[dict[str, Any]]:
    relevant, num_items = evaluation_set.relevant, evaluation_set.num_items
    rows = torch.arange(len(evaluation_set), device=ranking.device).unsqueeze(1)
    is_hit = contains_sorted(_encode_entries(relevant, num_items), rows * num_items + ranking)

    def count_items(mask: Tensor, cutoff: int) -> Tensor:
        items = ranking[:, :cutoff][(mask & (ranking >= 0))[:, :cutoff]]
        return torch.bincount(items, minlength=num_items)

    item_counts = {
        cutoff: (count_items(is_hit, cutoff), count_items(torch.ones_like(is_hit), cutoff))
        for cutoff in cutoffs
    }
    popularity = graph.item_popularity.long().masked_fill(~_get_candidate_mask(evaluation_set), -1)
    groups = []
    for bounds, mask in _iterate_groups(popularity):
        row_count = int(mask[relevant.history_item_index].sum())
        group: dict[str, Any] = {
            **bounds,
            "num_items": int(mask.sum()),
            "num_held_out_rows": row_count,
        }
        for cutoff, (hit_count, entry_count) in item_counts.items():
            recall = int(hit_count[mask].sum()) / row_count if row_count else None
            share = int(entry_count[mask].sum()) / max(int(entry_count.sum()), 1)
            group |= {f"recall@{cutoff}": recall, f"recommendation_share@{cutoff}": share}
        groups.append(group)
    return groups
