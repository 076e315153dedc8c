"""`RelationalGraph`: typed edges with their sorted layouts, degrees and normalisation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyg_kgrec.data.schema import decode_pairs, encode_pairs, sort_distinct_keys
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.sparse import (
    SparseMatrix,
    SparsePattern,
    cached_tensors,
    compute_sort_order,
    select_csr_rows,
)

# Summing per (target, relation) pair first is faster than SDDMM from this many edges per pair.
MIN_EDGES_PER_PAIR = 4
INTERLEAVE_STRIDE = 64


@dataclass(frozen=True)
class RelationPairs:
    """The distinct (node, relation) pairs at one end of the edges, sorted by relation first."""

    node: Tensor
    relation: Tensor
    edge_pair: Tensor  # [num_edges], the pair of each edge

    @classmethod
    def from_edges(cls, node: Tensor, relation: Tensor, shape: tuple[int, int]) -> Self:
        num_nodes, num_relations = shape
        keys = relation * num_nodes + node
        order = compute_sort_order(keys, num_relations * num_nodes)
        pair_keys, inverse = keys.index_select(0, order).unique_consecutive(return_inverse=True)
        pair_relation, pair_node = decode_pairs(pair_keys, num_nodes)
        return cls(pair_node, pair_relation, torch.empty_like(keys).scatter_(0, order, inverse))

    def __len__(self) -> int:
        return self.node.numel()

    def interleave_pairs(self) -> Self:
        """Reorder the pairs so that equal ranges of them have about equally many edges."""
        index = torch.arange(len(self), device=self.node.device)
        order = compute_sort_order(index % INTERLEAVE_STRIDE, INTERLEAVE_STRIDE)
        position = torch.empty_like(index).scatter_(0, order, index)
        return type(self)(self.node[order], self.relation[order], position[self.edge_pair])


class EdgeStructure:
    """The index structures of a graph. They hold no weights, so masked views share them."""

    def __init__(self, edge_index: Tensor, edge_type: Tensor, shape: tuple[int, int]) -> None:
        self.source, self.target = edge_index
        self.edge_type = edge_type
        self.shape = shape
        self.num_nodes = shape[0]

    @cached_tensors
    def pattern(self) -> SparsePattern:
        """[num_nodes, num_nodes], one entry per edge. Rows are targets."""
        return SparsePattern(self.target, self.source, (self.num_nodes, self.num_nodes))

    @cached_tensors
    def target_pairs(self) -> RelationPairs:
        return RelationPairs.from_edges(self.target, self.edge_type, self.shape)

    @cached_tensors
    def source_pairs(self) -> RelationPairs:
        return RelationPairs.from_edges(self.source, self.edge_type, self.shape)

    @cached_tensors
    def summed_pairs(self) -> RelationPairs:
        """`target_pairs` in the order of the two patterns below, which balances CPU threads."""
        return RelationPairs.from_edges(self.target, self.edge_type, self.shape).interleave_pairs()

    @cached_tensors
    def source_to_pair_pattern(self) -> SparsePattern:
        """[num_target_pairs, num_nodes], one entry per edge."""
        pairs = self.summed_pairs
        return SparsePattern(pairs.edge_pair, self.source, (len(pairs), self.num_nodes))

    @cached_tensors
    def pair_to_target_pattern(self) -> SparsePattern:
        """[num_nodes, num_target_pairs], one entry per pair."""
        pairs = self.summed_pairs
        pair_index = torch.arange(len(pairs), device=self.source.device)
        return SparsePattern(pairs.node, pair_index, (self.num_nodes, len(pairs)))


class RelationalGraph:
    """A graph prepared for the fused kernel. Every layer accepts it in place of `edge_index`.

    It copies its inputs and is immutable. Parallel edges stay distinct.

    Args:
        edge_index: [2, num_edges] source and target nodes.
        edge_type: [num_edges] directed relations. `None` gives every edge relation 0.
        num_nodes: Defaults to the largest node index plus 1.
        num_relations: Defaults to the largest relation plus 1.
        edge_weight: [num_edges] constants that replace the symmetric normalisation.
    """

    def __init__(
        self,
        edge_index: Tensor,
        edge_type: Tensor | None = None,
        num_nodes: int | None = None,
        num_relations: int | None = None,
        edge_weight: Tensor | None = None,
    ) -> None:
        if edge_index.dim() != 2 or edge_index.size(0) != 2:
            raise InputError(f"edge_index must be [2, num_edges], got {list(edge_index.shape)}.")
        num_edges = edge_index.size(1)
        for name, tensor in (("edge_type", edge_type), ("edge_weight", edge_weight)):
            if tensor is not None and tensor.shape != (num_edges,):
                raise InputError(f"{name} must have shape [{num_edges}], got {list(tensor.shape)}.")
        with torch.inference_mode(False):
            if edge_type is None:
                edge_type = torch.zeros(num_edges, dtype=torch.long, device=edge_index.device)
            self.num_nodes = validate_indices(edge_index, "edge_index", num_nodes, "num_nodes")
            self.num_relations = validate_indices(
                edge_type, "edge_type", num_relations, "num_relations"
            )
            self.edge_index = edge_index.to(torch.long, copy=True).contiguous()
            self.edge_type = edge_type.to(torch.long, copy=True)
            self.edge_weight = None if edge_weight is None else edge_weight.detach().clone()
            shape = (self.num_nodes, self.num_relations)
            self.structure = EdgeStructure(self.edge_index, self.edge_type, shape)
        self.edge_mask: Tensor | None = None

    @property
    def num_edges(self) -> int:
        return self.edge_index.size(1)

    def mask_edges(self, edge_mask: Tensor, degree: Tensor | None = None) -> Self:
        """Return a view in which the edges with `edge_mask == 0` send no message.

        The view shares all sorted layouts and keeps the masked edges in `edge_index`.

        Args:
            edge_mask: [num_edges] floats, 0 or 1. It multiplies an existing mask.
            degree: [num_nodes] degrees of a symmetric view, if the caller knows them.
        """
        view = object.__new__(type(self))
        for name in ("num_nodes", "num_relations", "edge_index", "edge_type", "edge_weight"):
            setattr(view, name, getattr(self, name))
        view.structure = self.structure
        view.edge_mask = edge_mask if self.edge_mask is None else edge_mask * self.edge_mask
        if degree is not None:
            view.__dict__["degrees"] = (degree, degree)
        return view

    @cached_tensors
    def degrees(self) -> tuple[Tensor, Tensor]:
        """Each node's number of distinct targets and of distinct sources, as floats."""
        keys = encode_pairs(self.edge_index, self.num_nodes)
        if self.edge_mask is not None:
            keys = keys[self.edge_mask != 0]
        source, target = decode_pairs(sort_distinct_keys(keys), self.num_nodes)
        out_degree = torch.bincount(source, minlength=self.num_nodes)
        return out_degree.float(), torch.bincount(target, minlength=self.num_nodes).float()

    def compute_normalization(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `1 / sqrt(|N(source)| |N(target)|)`, or `edge_weight`, times `edge_mask`."""
        if self.edge_weight is not None:
            weight = self.edge_weight.to(dtype)
        else:
            source_scale, target_scale = (invert_sqrt(degree.to(dtype)) for degree in self.degrees)
            weight = source_scale.index_select(0, self.structure.source)
            weight *= target_scale.index_select(0, self.structure.target)
        return weight if self.edge_mask is None else weight * self.edge_mask

    @cached_tensors
    def normalization(self) -> Tensor:
        """`compute_normalization` in float32."""
        return self.compute_normalization()

    @cached_tensors
    def adjacency(self) -> SparseMatrix:
        """The normalised adjacency matrix, without relations. Rows are targets."""
        return SparseMatrix(self.structure.pattern, self.normalization)

    @cached_tensors
    def _pair_adjacency(self) -> SparseMatrix:
        return SparseMatrix(self.structure.source_to_pair_pattern, self.normalization)

    def create_propagation(
        self, relation_weight: Tensor, edge_weight: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Return the map from `x` to `sum(relation_weight[r] * edge_weight * x[source])`.

        Calls of one map share their per-edge work. `edge_weight` defaults to `normalization`.
        """
        structure = self.structure
        pairs = structure.summed_pairs
        if len(pairs) * MIN_EDGES_PER_PAIR > self.num_edges:
            values = self.normalization if edge_weight is None else edge_weight
            values = values * relation_weight.index_select(0, self.edge_type)
            return SparseMatrix(structure.pattern, values).multiply

        if edge_weight is None:
            pair_adjacency = self._pair_adjacency
        else:
            pair_adjacency = SparseMatrix(structure.source_to_pair_pattern, edge_weight)
        pair_weight = relation_weight.index_select(0, pairs.relation)
        pair_sum = SparseMatrix(structure.pair_to_target_pattern, pair_weight)
        return lambda x: pair_sum @ (pair_adjacency @ x)

    def count_incoming_edges(self, targets: Tensor) -> int:
        """Return the number of edges that `propagate_to_targets` reads."""
        pointer = self.structure.pattern.get_layout().pointer
        return int((pointer[targets + 1] - pointer[targets]).sum())

    def propagate_to_targets(self, x: Tensor, relation_weight: Tensor, targets: Tensor) -> Tensor:
        """Return `create_propagation(relation_weight)(x)[targets]`, from their edges alone."""
        layout = self.structure.pattern.get_layout()
        pointer, entries = select_csr_rows(layout.pointer, targets)
        edges = layout.order.index_select(0, entries)
        values = relation_weight.index_select(0, self.edge_type.index_select(0, edges))
        values = values * self.normalization.index_select(0, edges)
        row, column = torch.repeat_interleave(pointer.diff()), layout.index.index_select(0, entries)
        return SparseMatrix(SparsePattern(row, column, (len(targets), self.num_nodes)), values) @ x


def invert_sqrt(degree: Tensor) -> Tensor:
    """Return `1 / sqrt(degree)`, and 0 where `degree` is 0."""
    return degree.rsqrt().masked_fill_(degree == 0, 0)


def validate_indices(indices: Tensor, name: str, size: int | None, size_name: str) -> int:
    """Check that `indices` are integers in [0, size), and return `size` or its smallest value."""
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise InputError(f"{name} must hold integers, got dtype {indices.dtype}.")
    minimum, maximum = map(int, indices.aminmax()) if indices.numel() else (0, -1)
    size = maximum + 1 if size is None else size
    if minimum < 0 or maximum >= size:
        raise InputError(
            f"{name} must be in [0, {size_name}) with {size_name}={size}, "
            f"got values from {minimum} to {maximum}."
        )
    return size
