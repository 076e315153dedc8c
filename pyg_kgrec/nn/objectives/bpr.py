"""Batches with uniform negatives, for Bayesian personalised ranking."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import Batch


class NegativeSampler:
    """Draws, without rejection, training items that a user has not interacted with."""

    def __init__(self, graph: CollaborativeGraph) -> None:
        item_mask = graph.flat.training_item_mask
        self.items = item_mask.nonzero().flatten()
        users, items = graph.interactions
        self.pointer = graph.user_queries.history_pointer
        self.negative_count = self.items.numel() - self.pointer.diff()
        # For each history entry, the number of negatives that precede it.
        rank_in_history = torch.arange(users.numel(), device=graph.device) - self.pointer[users]
        preceding_count = item_mask.cumsum(0)[items] - 1 - rank_in_history
        self.keys = users * self.items.numel() + preceding_count

    def sample_items(self, user_index: Tensor, generator: torch.Generator) -> Tensor:
        """Return one negative per entry of `user_index`. Each user needs `negative_count > 0`."""
        draws = torch.randint(2**62, user_index.shape, generator=generator, device=self.keys.device)
        rank = draws % self.negative_count[user_index]
        end = torch.searchsorted(self.keys, user_index * self.items.numel() + rank, right=True)
        return self.items[rank + end - self.pointer[user_index]]


class BprSampler:
    """Yields (users [n], positive items [n], negative items [n, num_negatives]) batches.

    `batch_size` counts negatives, so n is `batch_size // num_negatives`.
    """

    def __init__(self, graph: CollaborativeGraph, batch_size: int, num_negatives: int) -> None:
        self.negative_sampler = NegativeSampler(graph)
        has_negative = self.negative_sampler.negative_count[graph.interactions[0]] > 0
        self.interactions = graph.interactions[:, has_negative]
        self.num_negatives = num_negatives
        self.interactions_per_batch = max(batch_size // num_negatives, 1)

    def __call__(self, generator: torch.Generator) -> Iterator[Batch]:
        users, items = self.interactions
        if users.numel() == 0:
            return
        # Sampling in sorted order keeps the binary searches in cache.
        repeated_users = users.unsqueeze(1).expand(-1, self.num_negatives)
        negatives = self.negative_sampler.sample_items(repeated_users, generator)
        order = torch.randperm(users.numel(), generator=generator, device=users.device)
        columns = (tensor.index_select(0, order) for tensor in (users, items, negatives))
        yield from zip(*(c.split(self.interactions_per_batch) for c in columns), strict=True)
