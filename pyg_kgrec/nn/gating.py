"""The kernel of `SimpleRecConv`: a transform per (node, relation) pair, a gate per edge."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.graph import EdgeStructure, RelationPairs
from pyg_kgrec.nn.sparse import SparsePattern, cached_tensors, compute_pointer, sum_rows

CHUNK_EDGES = {"cpu": 2**12, "cuda": 2**20}  # On a CPU, a chunk's gates stay in the L2 cache.
BLOCK_SIZE_RANGE = (8, 256)


@dataclass(frozen=True)
class PairBlocks:
    """(node, relation) pairs in padded blocks of one relation each. A slot is a row of a block."""

    slot_node: Tensor  # [num_slots], 0 in a padding slot
    block_relation: Tensor  # [num_blocks]
    edge_slot: Tensor  # [num_edges]
    block_size: int

    @classmethod
    def from_pairs(cls, pairs: RelationPairs) -> Self:
        relation, run, count = pairs.relation.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        minimum, maximum = BLOCK_SIZE_RANGE
        block_size = min(max(len(pairs) // max(4 * relation.numel(), 1), minimum), maximum)
        padding = -count % block_size
        slot = torch.arange(len(pairs), device=count.device) + (padding.cumsum(0) - padding)[run]
        block_relation = relation.repeat_interleave((count + padding) // block_size)
        slot_node = slot.new_zeros(block_relation.numel() * block_size)
        slot_node.index_copy_(0, slot, pairs.node)
        return cls(slot_node, block_relation, slot.index_select(0, pairs.edge_pair), block_size)

    def transform_nodes(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return `x[node] @ weight[relation]` for every slot, in one batched product."""
        blocks = x.index_select(0, self.slot_node).unflatten(0, (-1, self.block_size))
        return blocks.bmm(weight.index_select(0, self.block_relation)).flatten(0, 1)


class _Chunk(NamedTuple):
    edges: slice  # Positions in the sorted order.
    rows: slice  # The slots that these edges belong to.
    pointer: Tensor  # The CSR pointer of `rows` within the chunk.
    column_slot: Tensor
    column_node: Tensor
    row_slot: Tensor


class GateLayout:
    """The slots at both ends of a graph's edges. Rows of `pattern` are target slots."""

    def __init__(self, structure: EdgeStructure) -> None:
        self.target = PairBlocks.from_pairs(structure.target_pairs)
        self.source = PairBlocks.from_pairs(structure.source_pairs)
        shape = (self.target.slot_node.numel(), self.source.slot_node.numel())
        self.pattern = SparsePattern(self.target.edge_slot, self.source.edge_slot, shape)

    @cached_tensors
    def _target_chunks(self) -> list[_Chunk]:
        return self._create_chunks(transpose=False)

    @cached_tensors
    def _source_chunks(self) -> list[_Chunk]:
        return self._create_chunks(transpose=True)

    def _create_chunks(self, transpose: bool) -> list[_Chunk]:
        rows, columns = (self.source, self.target) if transpose else (self.target, self.source)
        layout = self.pattern.get_layout(transpose)
        row_slot = rows.edge_slot.int().index_select(0, layout.order)
        column_node = columns.slot_node.int().index_select(0, layout.index)
        chunk_size = CHUNK_EDGES.get(row_slot.device.type, CHUNK_EDGES["cpu"])
        chunks = []
        for start in range(0, row_slot.numel(), chunk_size):
            edges = slice(start, start + chunk_size)
            slots = row_slot[edges]
            first, stop = int(slots[0]), int(slots[-1]) + 1
            pointer = compute_pointer(slots - first, stop - first).int()
            indices = (layout.index[edges], column_node[edges], slots)
            chunks.append(_Chunk(edges, slice(first, stop), pointer, *indices))
        return chunks

    def sum_gated_values(
        self,
        logits: tuple[Tensor, Tensor],
        values: Tensor,
        edge_weight: Tensor,
        transpose: bool,
        row_values: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sum over the edges of each target slot, or with `transpose` of each source slot.

        With `g = sigmoid(target logit + source logit)` and `v` the row of `values` at the edge's
        other end, returns the sums of `edge_weight * g * v` and of `edge_weight * g * (1 - g) * v`.
        With `row_values`, one row per slot, it also returns `<g * v, row_values>` per edge.
        """
        row_logit, column_logit = logits[::-1] if transpose else logits
        chunks = self._source_chunks if transpose else self._target_chunks
        order = self.pattern.get_layout(transpose).order
        edge_weight = edge_weight.index_select(0, order)
        total, slope_total = torch.zeros_like(row_logit), torch.zeros_like(row_logit)
        products = None if row_values is None else torch.empty_like(edge_weight)
        for chunk in chunks:
            gate = row_logit.index_select(0, chunk.row_slot)
            gate.add_(column_logit.index_select(0, chunk.column_slot)).sigmoid_()
            message = values.index_select(0, chunk.column_node).mul_(gate)
            if products is not None and row_values is not None:
                product = (message * row_values.index_select(0, chunk.row_slot)).sum(1)
                products[order[chunk.edges]] = product
            index = torch.arange(gate.size(0), dtype=torch.int32, device=gate.device)
            weight = edge_weight[chunk.edges]
            total[chunk.rows].add_(sum_rows(chunk.pointer, index, weight, message))
            message.addcmul_(message, gate, value=-1)
            slope_total[chunk.rows].add_(sum_rows(chunk.pointer, index, weight, message))
        return total, slope_total, products


@cache_per_graph
def get_gate_layout(structure: EdgeStructure) -> GateLayout:
    return GateLayout(structure)


def aggregate_gated(
    x: Tensor, target_logit: Tensor, source_logit: Tensor, edge_weight: Tensor, layout: GateLayout
) -> Tensor:
    """Return `sum(edge_weight * sigmoid(target_logit + source_logit) * x[source])` per target."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    tensors = (tensor.to(dtype) for tensor in (x, target_logit, source_logit, edge_weight))
    return _AggregateGated.apply(*tensors, layout)[0].to(x.dtype)


class _AggregateGated(torch.autograd.Function):
    """One pass over the edges in each direction. The forward pass keeps its gates' slopes."""

    @staticmethod
    def forward(
        x: Tensor,
        target_logit: Tensor,
        source_logit: Tensor,
        edge_weight: Tensor,
        layout: GateLayout,
    ) -> tuple[Tensor, Tensor]:
        logits = (target_logit.detach(), source_logit.detach())
        total, slope, _ = layout.sum_gated_values(logits, x.detach(), edge_weight.detach(), False)
        return x.new_zeros(x.shape).index_add_(0, layout.target.slot_node, total), slope

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.layout = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*tensors, output[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, target_logit, source_logit, edge_weight, target_slope = ctx.saved_tensors
        layout, grad = ctx.layout, grad.contiguous()
        source_x = x.index_select(0, layout.source.slot_node)
        total, source_slope, weight_grad = layout.sum_gated_values(
            (target_logit, source_logit),
            grad,
            edge_weight,
            True,
            source_x if ctx.needs_input_grad[3] else None,
        )
        return (
            x.new_zeros(x.shape).index_add_(0, layout.source.slot_node, total),
            grad.index_select(0, layout.target.slot_node).mul_(target_slope),
            source_slope.mul_(source_x),
            weight_grad,
            None,
        )
