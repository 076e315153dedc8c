"""Full ranking in bounded memory: exclusion of seen items, tie-breaking and chunking."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_kgrec.errors import DivergenceError, InputError
from pyg_kgrec.nn.collaborative import UserQueries

type ScoreFunction = Callable[[UserQueries], Tensor]

CHUNK_SCORES = {"cpu": 2**21, "cuda": 2**26}
MIN_CHUNK_QUERIES = 32


class Ranking(NamedTuple):
    """[num_queries, k] items and scores. A query with fewer candidates ends in -1 and -inf."""

    item_index: Tensor
    score: Tensor


def validate_top_k(top_k: int) -> None:
    if isinstance(top_k, bool) or not hasattr(top_k, "__index__") or top_k < 1:
        raise InputError(f"top_k (--top-k) must be a positive integer, got {top_k!r}.")


def iterate_query_chunks(queries: UserQueries, num_items: int) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) ranges of queries whose scores fit in one chunk."""
    chunk_scores = CHUNK_SCORES.get(queries.user_index.device.type, CHUNK_SCORES["cpu"])
    chunk_size = max(chunk_scores // num_items, MIN_CHUNK_QUERIES)
    for start in range(0, len(queries), chunk_size):
        yield start, min(start + chunk_size, len(queries))


@torch.no_grad()
def rank_items(
    score_items: ScoreFunction,
    queries: UserQueries,
    num_items: int,
    top_k: int,
    excluded: UserQueries | None = None,
    candidate_mask: Tensor | None = None,
) -> Ranking:
    """Return the `min(top_k, num_items)` best items of each query.

    Ties follow one fixed pseudo-random order of the items, so neither the order of the files nor
    the chunk size affects a ranking.

    Args:
        score_items: Maps queries to a new [num_queries, num_items] tensor.
        queries: The users to rank for.
        num_items: The catalogue size.
        top_k: The length of each ranking.
        excluded: One row per query, whose history holds the items to exclude.
        candidate_mask: [num_items], True for the items that may be ranked.
    """
    validate_top_k(top_k)
    top_k = min(top_k, num_items)
    device = queries.user_index.device
    item_index = torch.empty(len(queries), top_k, dtype=torch.long, device=device)
    score = torch.empty(len(queries), top_k, device=device)
    for start, stop in iterate_query_chunks(queries, num_items):
        scores = score_items(queries.slice_queries(start, stop))
        if candidate_mask is not None:
            scores.masked_fill_(~candidate_mask, -math.inf)
        if excluded is not None:
            rows = excluded.slice_queries(start, stop)
            scores[rows.history_row, rows.history_item_index] = -math.inf
        score[start:stop], item_index[start:stop] = _select_top_scores(scores, top_k)
    return Ranking(item_index, score)


@lru_cache(maxsize=4)
def _get_tie_priority(num_items: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(num_items, generator=generator, dtype=torch.int32).to(device)


def _find_top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`, several times faster on a CPU: group maxima prune most columns."""
    num_rows, num_items = scores.shape
    group_size = math.isqrt(num_items // count)
    if not scores.is_cpu or group_size < 4 or scores.numel() < 2**16:
        return scores.topk(count)
    num_groups = num_items // group_size
    num_grouped = num_groups * group_size
    maxima = scores[:, :num_grouped].unflatten(1, (group_size, num_groups)).amax(1)
    groups = maxima.topk(count, sorted=False).indices
    members = (groups.unsqueeze(2) + torch.arange(0, num_grouped, num_groups)).flatten(1)
    columns = torch.cat([members, torch.arange(num_grouped, num_items).expand(num_rows, -1)], dim=1)
    values, positions = scores.gather(1, columns).topk(count)
    return values, columns.gather(1, positions)


def _select_top_scores(scores: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    num_items = scores.size(1)
    values, index = _find_top_scores(scores, min(top_k + 1, num_items))
    # One test finds ties, NaN and infinities. Each makes a gap zero or not finite.
    gaps = values[:, :-1] - values[:, 1:]
    if gaps.numel() and (extremes := gaps.aminmax())[0] > 0 and extremes[1] < math.inf:
        return values[:, :top_k], index[:, :top_k]
    if not (values[:, 0] < math.inf).all():
        raise DivergenceError("The model produced a NaN or infinite score.")

    priority = _get_tie_priority(num_items, scores.device)
    index = index[:, :top_k]
    if top_k < num_items:
        tied_rows = (gaps[:, -1] == 0).nonzero().flatten()
        tied_scores, threshold = scores[tied_rows], values[tied_rows, -1:]
        keys = torch.where(tied_scores == threshold, priority, -1)
        keys.masked_fill_(tied_scores > threshold, num_items)
        index[tied_rows] = _find_top_scores(keys, top_k)[1]
    index = index.gather(1, priority[index].argsort(descending=True))
    values, order = scores.gather(1, index).sort(descending=True, stable=True)
    return values, index.gather(1, order).masked_fill_(values == -math.inf, -1)
