"""Triple batches with corrupted tails, for the KG losses of KGAT and CFKG."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.conv.blocks import assign_slots, choose_block_size
from pyg_kgrec.nn.models.base import Batch
from pyg_kgrec.nn.sparse import compute_sort_order


def corrupt_triples(
    graph: CollaborativeGraph, triple_index: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return [n, 3] nodes (head, tail, uniform item or entity) and [n] relations."""
    head, relation, tail = graph.triples.index_select(1, triple_index)
    negative = torch.empty_like(tail)
    negative.random_(graph.sizes.num_users, graph.sizes.num_nodes, generator=generator)
    return torch.stack([head, tail, negative], dim=1), relation


def sample_triple_blocks(
    graph: CollaborativeGraph, batch_size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Yield every triple once, in batches of one shape whose blocks each hold one relation.

    A batch is [num_blocks, block_size, 3] nodes, [num_blocks] relations, and [num_blocks,
    block_size] weights that sum to 1 and are 0 on the padding.
    """
    sizes = graph.sizes
    batch_size = min(batch_size, sizes.num_triples)
    block_size = choose_block_size(batch_size, sizes.num_relations)
    num_blocks = min(batch_size // block_size + sizes.num_relations, batch_size)
    num_slots = num_blocks * block_size
    order = torch.randperm(sizes.num_triples, generator=generator, device=graph.device)
    all_nodes, all_relations = corrupt_triples(graph, order, generator)
    for nodes, relation in zip(
        all_nodes.split(batch_size), all_relations.split(batch_size), strict=True
    ):
        order = compute_sort_order(relation, sizes.num_relations)
        relation = relation.index_select(0, order)
        slot = assign_slots(relation, sizes.num_relations, block_size)
        slot_nodes = nodes.new_zeros(num_slots, 3).index_copy_(
            0, slot, nodes.index_select(0, order)
        )
        weight = torch.zeros(num_slots, device=graph.device).index_fill_(0, slot, 1 / len(slot))
        yield (
            slot_nodes.view(num_blocks, block_size, 3),
            slot.new_zeros(num_blocks).scatter_(0, slot // block_size, relation),
            weight.view(num_blocks, block_size),
        )
