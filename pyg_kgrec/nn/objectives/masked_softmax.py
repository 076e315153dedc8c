"""The masked softmax: hide a share of the interactions, and predict them from the rest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import Batch, Shard
from pyg_kgrec.nn.sparse import compute_pointer

EXCLUDED_LOGIT = -1e4  # Finite, so that a user with every item has a finite loss.
FULL_SOFTMAX_LOGITS = 2**21
MIN_SAMPLED_NEGATIVES = 1024
HEAD_SHARE = 0.25  # The share of a sampled softmax that the most popular items always fill.
CHUNK_LOGITS = {"cpu": 2**19, "cuda": 2**25}  # On a CPU, a chunk stays in the L2 caches.


def resolve_num_negatives(sizes: GraphSizes) -> int:
    """Return the number of items in each user's softmax. It keeps a step linear in the users."""
    return min(sizes.num_items, max(MIN_SAMPLED_NEGATIVES, FULL_SOFTMAX_LOGITS // sizes.num_users))


def sample_interaction_masks(
    graph: CollaborativeGraph, batch_size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield float masks, 0 on at most `batch_size` rows each, that hide every interaction once."""
    count = graph.sizes.num_interactions
    num_steps = max(math.ceil(count / batch_size), min(count, 2))
    step_index = torch.randperm(count, generator=generator, device=graph.device) % num_steps
    for step in range(num_steps):
        yield (step_index != step).float()


@dataclass(frozen=True)
class _Logits:
    """The blocks of the user-item matrix that a step computes.

    Chunk `c` scores its `chunk_size` users against the items in row `c % num_blocks` of
    `block_items`, and adds `entry_logit` at the flat positions `entry_position` of its entries.
    """

    block_items: Tensor  # [num_blocks, width]
    block_offset: Tensor  # [num_blocks, width], added to the logits
    chunk_size: int
    entry_pointer: list[int]  # The first entry of each chunk.
    entry_position: Tensor
    entry_logit: Tensor


class MaskedSoftmax:
    """Sampler and loss of the masked softmax for inner-product scores.

    Each user has one softmax over the hidden items and the items outside the user's history. With
    `num_negatives < num_items`, the second group is estimated: the most popular items count
    exactly, and the others are divided at random into blocks, of which each chunk of users sees
    one, weighted by the number of blocks.

    Args:
        graph: The unmasked training graph.
        batch_size: The number of interactions that a step hides.
        num_negatives: The number of items in each user's softmax.
        user_weight_exponent: Each hidden row is weighted by its user's history length to the
            power of minus this value. 0 weights rows equally, and 1 weights users equally.
    """

    def __init__(
        self,
        graph: CollaborativeGraph,
        batch_size: int,
        num_negatives: int,
        user_weight_exponent: float = 0.0,
    ) -> None:
        self.graph, self.batch_size = graph, batch_size
        sizes = graph.sizes
        items = graph.flat.training_item_mask.nonzero().flatten()
        items = items[graph.item_popularity[items].argsort(descending=True, stable=True)]
        num_head = (
            items.numel() if num_negatives >= items.numel() else int(num_negatives * HEAD_SHARE)
        )
        self.head_items, self.tail_items = items[:num_head], items[num_head:]
        num_tail = self.tail_items.numel()
        self.num_blocks = math.ceil(num_tail / (num_negatives - num_head)) if num_tail else 1
        self.tail_width = math.ceil(num_tail / self.num_blocks)

        chunk_logits = CHUNK_LOGITS.get(graph.device.type, CHUNK_LOGITS["cpu"])
        chunk_size = max(chunk_logits // (num_head + self.tail_width), 32)
        self.chunk_size = min(chunk_size, math.ceil(sizes.num_users / self.num_blocks))
        self.entry_pointer = self._compute_entry_pointer(graph.interactions[0], sizes.num_users)
        self.user_weight = graph.history_length.clamp(min=1).pow(-user_weight_exponent)

    def _compute_entry_pointer(self, rows: Tensor, num_rows: int) -> list[int]:
        num_chunks = math.ceil(num_rows / self.chunk_size)
        return compute_pointer(rows // self.chunk_size, num_chunks).tolist()

    def sample_batches(self, generator: torch.Generator) -> Iterator[Batch]:
        """Yield (interaction mask, shuffled tail items)."""
        for mask in sample_interaction_masks(self.graph, self.batch_size, generator):
            order = torch.randperm(self.tail_items.numel(), generator=generator, device=mask.device)
            yield mask, self.tail_items[order]

    def compute_loss(
        self, user: Tensor, item: Tensor, item_bias: Tensor | None, batch: Batch, shard: Shard
    ) -> Tensor:
        """Return this shard's part of the mean negative log-likelihood of the hidden rows."""
        graph = self.graph
        users, items = graph.interactions
        mask, tail_items = batch
        item_bias = item.new_zeros(item.size(0)) if item_bias is None else item_bias
        is_hidden = 1 - mask
        weight = graph.sum_by_user(is_hidden) * self.user_weight
        total_weight = weight.sum()

        scores = graph.interaction_pattern.sample_products(user, item)
        scores = scores + item_bias.index_select(0, items)
        hidden_scores = scores + mask * EXCLUDED_LOGIT
        maximum = weight.new_full(weight.shape, EXCLUDED_LOGIT)
        maximum.scatter_reduce_(0, users, hidden_scores.detach(), "amax")
        exponentials = (hidden_scores - maximum.index_select(0, users)).clamp(min=-80).exp()
        hidden_logit = graph.sum_by_user(exponentials).clamp(min=1e-30).log() + maximum
        positive_term = graph.sum_by_user(scores * is_hidden).dot(self.user_weight)

        entry_pointer = self.entry_pointer
        if user.is_cpu and weight.count_nonzero() < 0.8 * weight.numel():
            # Users without a hidden row add nothing. On CUDA, static shapes are worth more.
            is_active = weight > 0
            active_users = is_active.nonzero().flatten()
            users, items = graph.interactions[:, is_active[users]]
            users = is_active.cumsum(0)[users] - 1
            user, weight, hidden_logit = (
                tensor.index_select(0, active_users) for tensor in (user, weight, hidden_logit)
            )
            entry_pointer = self._compute_entry_pointer(users, active_users.numel())
        logits = self._plan_logits(users, items, entry_pointer, tail_items)
        normalizer = _LogNormalizer.apply(
            user, item, item_bias, hidden_logit, weight, logits, shard
        )
        return (normalizer - positive_term / shard.count) / total_weight

    def _plan_logits(
        self, rows: Tensor, items: Tensor, entry_pointer: list[int], tail_items: Tensor
    ) -> _Logits:
        num_blocks, num_head = self.num_blocks, self.head_items.numel()
        width = num_head + self.tail_width
        slots = torch.arange(num_blocks * self.tail_width, device=rows.device)
        tail_slots = slots[: tail_items.numel()]
        padded_items = torch.zeros_like(slots).index_copy_(0, tail_slots, tail_items)
        tail_offset = torch.where(slots < tail_items.numel(), math.log(num_blocks), EXCLUDED_LOGIT)
        # Slot s is in block s % num_blocks, at column s // num_blocks.
        tail_blocks = padded_items.view(self.tail_width, num_blocks).t()
        block_items = torch.cat([self.head_items.expand(num_blocks, -1), tail_blocks], dim=1)
        block_offset = tail_offset.view(self.tail_width, num_blocks).t()
        block_offset = torch.nn.functional.pad(block_offset, (num_head, 0))

        item_column = rows.new_zeros(self.graph.sizes.num_items)
        item_column.index_copy_(0, self.head_items, torch.arange(num_head, device=rows.device))
        item_column.index_copy_(0, tail_items, num_head + tail_slots // num_blocks)
        row_index = torch.arange(self.graph.sizes.num_users, device=rows.device)
        row_start = (row_index % self.chunk_size * width).index_select(0, rows)
        position = row_start + item_column.index_select(0, items)
        entry_logit = block_offset.new_full(position.shape, EXCLUDED_LOGIT)
        if num_blocks > 1:
            row_block = row_index // self.chunk_size % num_blocks
            slot = (row_block * width).index_select(0, rows) + position - row_start
            entry_logit *= block_items.flatten().index_select(0, slot) == items
        return _Logits(
            block_items, block_offset, self.chunk_size, entry_pointer, position, entry_logit
        )


class _LogNormalizer(torch.autograd.Function):
    """`sum(weight * logsumexp([logits, hidden_logit]))`, with its gradients in the same pass."""

    @staticmethod
    def forward(
        ctx: Any,
        user: Tensor,
        item: Tensor,
        item_bias: Tensor,
        hidden_logit: Tensor,
        weight: Tensor,
        plan: _Logits,
        shard: Shard,
    ) -> Tensor:
        num_blocks, width = plan.block_items.shape
        flat_items = plan.block_items.flatten()
        blocks = item.index_select(0, flat_items).view(num_blocks, width, -1)
        block_bias = item_bias[plan.block_items] + plan.block_offset
        user_grad, blocks_grad = torch.zeros_like(user), torch.zeros_like(blocks)
        bias_grad = torch.zeros_like(block_bias)
        log_normalizer, is_computed = torch.zeros_like(weight), torch.zeros_like(weight)
        buffer = user.new_empty(plan.chunk_size, width)

        for chunk in shard.select_part(range(len(plan.entry_pointer) - 1)):
            rows = slice(chunk * plan.chunk_size, (chunk + 1) * plan.chunk_size)
            entries = slice(*plan.entry_pointer[chunk : chunk + 2])
            block, chunk_user = chunk % num_blocks, user[rows]
            logits = buffer[: chunk_user.size(0)]
            torch.addmm(block_bias[block], chunk_user, blocks[block].t(), out=logits)
            logits.view(-1).scatter_add_(0, plan.entry_position[entries], plan.entry_logit[entries])
            maximum = torch.maximum(logits.amax(1), hidden_logit[rows])
            exponentials = logits.sub_(maximum.unsqueeze(1)).exp_()
            total = exponentials.sum(1) + (hidden_logit[rows] - maximum).exp()
            log_normalizer[rows] = total.log() + maximum
            is_computed[rows].fill_(1)
            scale = (weight[rows] / total).unsqueeze(1)
            torch.mm(exponentials, blocks[block], out=user_grad[rows]).mul_(scale)
            blocks_grad[block].addmm_(exponentials.t(), chunk_user * scale)
            if ctx.needs_input_grad[2]:
                bias_grad[block].addmv_(exponentials.t(), scale.squeeze(1))

        weight = weight * is_computed
        ctx.save_for_backward(
            user_grad,
            torch.zeros_like(item).index_add_(0, flat_items, blocks_grad.flatten(0, 1)),
            torch.zeros_like(item_bias).index_add_(0, flat_items, bias_grad.flatten()),
            weight * (hidden_logit - log_normalizer).clamp(max=0).exp(),
        )
        return weight.dot(log_normalizer)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(tensor * grad for tensor in ctx.saved_tensors), None, None, None
