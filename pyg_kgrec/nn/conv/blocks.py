"""Rows grouped into blocks of one relation, so that a batched operation applies its parameters."""

import math

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.graph import EdgeStructure, RelationPairs
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern

MAX_BLOCK_SIZE = 256


def choose_block_size(num_rows: int, num_relations: int) -> int:
    """Return a size at which the padding is at most a quarter of `num_rows`."""
    return min(max(math.ceil(num_rows / (4 * num_relations)), 1), MAX_BLOCK_SIZE)


def assign_slots(sorted_relation: Tensor, num_relations: int, block_size: int) -> Tensor:
    """Return each row's position after padding every relation to a multiple of `block_size`."""
    ones = torch.ones_like(sorted_relation)
    padding = -ones.new_zeros(num_relations).scatter_add_(0, sorted_relation, ones) % block_size
    preceding_padding = padding.cumsum(0) - padding
    return ones.cumsum(0) - 1 + preceding_padding.index_select(0, sorted_relation)


class RelationBlocks:
    """One slot per distinct (target, relation) pair of a set of edges, in blocks of one relation.

    Args:
        source, target, edge_type: [num_edges] each.
        shape: The number of targets and of sources.
        num_relations: The number of relations.

    Attributes:
        block_relation: [num_blocks], the relation of each block.
        target_matrix: [num_slots, num_targets], 1 at the target of each slot that is not padding.
        source_pattern: [num_slots, num_sources], one entry per edge.
    """

    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        edge_type: Tensor,
        shape: tuple[int, int],
        num_relations: int,
    ) -> None:
        num_targets, num_sources = shape
        pairs = RelationPairs.from_edges(target, edge_type, (num_targets, num_relations))
        self.block_size = choose_block_size(len(pairs), max(num_relations, 1))
        slot = assign_slots(pairs.relation, num_relations, self.block_size)
        num_blocks = int(slot[-1]) // self.block_size + 1 if len(pairs) else 0
        num_slots = num_blocks * self.block_size
        self.block_relation = slot.new_zeros(num_blocks)
        self.block_relation.scatter_(0, slot // self.block_size, pairs.relation)
        self.target_matrix = SparseMatrix(
            SparsePattern(slot, pairs.node, (num_slots, num_targets)),
            torch.ones(len(pairs), device=slot.device),
        )
        edge_slot = slot.index_select(0, pairs.edge_pair)
        self.source_pattern = SparsePattern(edge_slot, source, (num_slots, num_sources))

    def split_blocks(self, x: Tensor) -> Tensor:
        """View [num_slots, channels] as [num_blocks, block_size, channels]."""
        return x.view(self.block_relation.numel(), self.block_size, x.size(1))

    def select_relations(self, parameter: Tensor) -> Tensor:
        """Return the row of a per-relation `parameter` for each block."""
        return parameter.index_select(0, self.block_relation)

    def sum_scaled_messages(
        self, x: Tensor, relation_vector: Tensor, edges: SparseMatrix
    ) -> Tensor:
        """Return each target's sum of `relation_vector[r] * x[source]`, weighted by `edges`."""
        scaled = self.split_blocks(edges @ x) * self.select_relations(relation_vector).unsqueeze(1)
        return self.target_matrix.multiply(scaled.flatten(0, 1), transpose=True)


@cache_per_graph
def get_relation_blocks(structure: EdgeStructure) -> RelationBlocks:
    num_nodes, num_relations = structure.shape
    edges = (structure.source, structure.target, structure.edge_type)
    return RelationBlocks(*edges, (num_nodes, num_nodes), num_relations)
