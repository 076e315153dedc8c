"""Ranking metrics, as RecBole defines them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyg_kgrec.errors import InputError

USER_METRICS = ("recall", "mrr", "ndcg", "precision")
METRICS = (*USER_METRICS, "coverage")


def parse_metric(metric: str) -> tuple[str, int]:
    """Split `recall@10` into its name and cutoff."""
    name, _, cutoff = metric.lower().partition("@")
    if name not in METRICS or not cutoff.isdecimal() or int(cutoff) < 1:
        raise InputError(
            f"A metric must be NAME@K with K >= 1 and NAME in {', '.join(METRICS)}, got {metric!r}."
        )
    return name, int(cutoff)


def compute_user_metrics(
    hits: Tensor, relevant_count: Tensor, cutoffs: Iterable[int]
) -> dict[str, Tensor]:
    """Return one [num_users] float64 tensor per metric and cutoff.

    Args:
        hits: [num_users, k], whether the item at each rank is relevant.
        relevant_count: [num_users] positive numbers of relevant items.
        cutoffs: A cutoff above k counts the missing ranks as misses.
    """
    max_rank = max(hits.size(1), int(relevant_count.max()))
    ranks = torch.arange(1, max_rank + 1, dtype=torch.float64, device=hits.device)
    discounts = 1 / torch.log2(ranks + 1)
    metrics = {}
    for cutoff in cutoffs:
        top_hits = hits[:, :cutoff].double()
        width = top_hits.size(1)
        hit_count = top_hits.sum(1)
        ideal_gain = discounts.cumsum(0)[relevant_count.clamp(max=cutoff) - 1]
        metrics[f"recall@{cutoff}"] = hit_count / relevant_count
        metrics[f"mrr@{cutoff}"] = (top_hits / ranks[:width]).amax(1)
        metrics[f"ndcg@{cutoff}"] = top_hits @ discounts[:width] / ideal_gain
        metrics[f"precision@{cutoff}"] = hit_count / cutoff
    return metrics


def compute_coverage(item_index: Tensor, num_candidates: int) -> float:
    """Return the share of the candidate items that occur in any ranking. -1 is padding."""
    return int(torch.bincount(item_index.flatten() + 1)[1:].count_nonzero()) / num_candidates
