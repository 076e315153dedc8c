"""The kernel of `SimpleRecConv`: a transform per (node, relation) pair, a gate per edge."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.graph import EdgeStructure
from pyg_kgrec.nn.sparse import (
    SparseMatrix,
    SparsePattern,
    cached_tensors,
    compute_pointer,
    sum_rows,
)

CHUNK_EDGES = {"cpu": 2**12, "cuda": 2**20}  # On a CPU, a chunk's gates stay in the L2 cache.
BLOCK_SIZES = (8, 16, 32, 64, 128, 256, 512)
BLOCK_OVERHEAD_ROWS = 32  # Copying a block's weight costs about as much as this many rows.


class _Chunk(NamedTuple):
    edges: slice  # Positions in the sorted order.
    rows: slice  # The slots that these edges are grouped by.
    pointer: Tensor  # The CSR pointer of `rows` within the chunk.
    slots: Tensor  # [num_edges, 2], each edge's slot in `rows`, then its other slot.
    other_node: Tensor  # The node of the other slot.


class GateLayout:
    """One table row, a slot, per (target, relation) pair and per (source, relation) pair.

    Target slots come first. Slots form padded blocks, each with one relation and one edge end.

    Attributes:
        edge_slots: [2, num_edges], the target slot and the source slot of each edge.
        slot_ranges: The target slots and the source slots.
        pattern: [num_slots, num_slots], with one entry per edge at `edge_slots`.
    """

    def __init__(self, structure: EdgeStructure) -> None:
        target, source = structure.target_pairs, structure.source_pairs
        node = torch.cat([target.node, source.node])
        part = torch.cat([2 * target.relation, 2 * source.relation + 1])
        part, run, count = part.unique_consecutive(return_inverse=True, return_counts=True)
        sizes = count.new_tensor(BLOCK_SIZES)
        costs = ((count.unsqueeze(1) + sizes - 1) // sizes).sum(0) * (sizes + BLOCK_OVERHEAD_ROWS)
        self.block_size = BLOCK_SIZES[int(costs.argmin())]
        padding = -count % self.block_size
        slot = torch.arange(node.numel(), device=node.device) + (padding.cumsum(0) - padding)[run]
        self.block_part = part.repeat_interleave((count + padding) // self.block_size)
        num_slots = self.block_part.numel() * self.block_size
        num_target_slots = int(slot[len(target)]) if len(source) else 0
        self.slot_ranges = (slice(0, num_target_slots), slice(num_target_slots, num_slots))
        self.edge_slots = torch.stack(
            [slot[target.edge_pair], slot[len(target) :][source.edge_pair]]
        )
        self.pattern = SparsePattern(self.edge_slots[0], self.edge_slots[1], (num_slots, num_slots))
        self.num_nodes, self._pair_slot, self._pair_node = structure.num_nodes, slot, node
        self._pair_ranges = (slice(0, len(target)), slice(len(target), None))

    def _create_selection(self, pairs: slice, slots: slice) -> SparseMatrix:
        """Return the matrix that copies each node's row into these slots, and 0 into padding."""
        row = self._pair_slot[pairs] - slots.start
        shape = (slots.stop - slots.start, self.num_nodes)
        pattern = SparsePattern(row, self._pair_node[pairs], shape)
        return SparseMatrix(pattern, torch.ones_like(row, dtype=torch.float32))

    @cached_tensors
    def selection(self) -> SparseMatrix:
        return self._create_selection(slice(None), slice(0, self.pattern.shape[0]))

    @cached_tensors
    def end_selections(self) -> list[SparseMatrix]:
        """The rows of `selection` for the target slots, and for the source slots."""
        return list(map(self._create_selection, self._pair_ranges, self.slot_ranges))

    def transform_nodes(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return `x[node] @ weight[relation, end]` for every slot, in one batched product.

        `weight` is [num_relations, 2, channels, channels], or has 1 matrix for both ends.
        """
        index = self.block_part if weight.size(1) == 2 else self.block_part // 2
        blocks = (self.selection @ x).unflatten(0, (-1, self.block_size))
        return blocks.bmm(weight.flatten(0, 1).index_select(0, index)).flatten(0, 1)

    @cached_tensors
    def _target_chunks(self) -> list[_Chunk]:
        return self._create_chunks(0)

    @cached_tensors
    def _source_chunks(self) -> list[_Chunk]:
        return self._create_chunks(1)

    def _create_chunks(self, end: int) -> list[_Chunk]:
        layout = self.pattern.get_layout(bool(end))
        row_slot = self.edge_slots[end].int().index_select(0, layout.order)
        slots = torch.stack([row_slot, layout.index], dim=1)
        slot_node = self._pair_node.new_zeros(self.pattern.shape[0])
        slot_node[self._pair_slot] = self._pair_node
        other_node = slot_node.int().index_select(0, layout.index)
        chunk_size = CHUNK_EDGES.get(slots.device.type, CHUNK_EDGES["cpu"])
        chunks, offset = [], self.slot_ranges[end].start
        for start in range(0, row_slot.numel(), chunk_size):
            edges = slice(start, start + chunk_size)
            first, stop = int(row_slot[start]), int(row_slot[edges][-1]) + 1
            pointer = compute_pointer(row_slot[edges] - first, stop - first).int()
            rows = slice(first - offset, stop - offset)
            chunks.append(_Chunk(edges, rows, pointer, slots[edges], other_node[edges]))
        return chunks

    def sum_gated_values(
        self,
        logit: Tensor,
        values: Tensor,
        edge_weight: Tensor,
        end: int,
        slot_values: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sum over the edges at their targets (`end` 0) or at their sources (`end` 1).

        With `g` the sigmoid of the sum of an edge's two rows of `logit`, and `v` the row of
        `values` at its other end, the results are:

        - the sum of `edge_weight * g * v` per node;
        - the sum of `edge_weight * g * (1 - g) * v` per slot of that end;
        - with `slot_values`, one row per such slot, `<g * v, slot_values>` per edge.
        """
        chunks = self._source_chunks if end else self._target_chunks
        order, slots = self.pattern.get_layout(bool(end)).order, self.slot_ranges[end]
        edge_weight = edge_weight.index_select(0, order)
        total, slope_total = torch.zeros_like(logit[slots]), torch.zeros_like(logit[slots])
        products = None if slot_values is None else torch.empty_like(edge_weight)
        max_count = chunks[0].other_node.numel() if chunks else 0
        steps = torch.arange(max_count + 1, dtype=torch.int32, device=logit.device)
        double_steps = 2 * steps
        for chunk in chunks:
            count, weight = chunk.other_node.numel(), edge_weight[chunk.edges]
            # Bags of one or two rows are faster than index_select.
            gate = sum_rows(double_steps[: count + 1], chunk.slots.view(-1), None, logit).sigmoid_()
            message = sum_rows(steps[: count + 1], chunk.other_node, None, values).mul_(gate)
            if products is not None and slot_values is not None:
                rows = slot_values.index_select(0, chunk.slots[:, 0] - slots.start)
                products[order[chunk.edges]] = (message * rows).sum(1)
            total[chunk.rows].add_(sum_rows(chunk.pointer, steps[:count], weight, message))
            message.addcmul_(message, gate, value=-1)
            slope_total[chunk.rows].add_(sum_rows(chunk.pointer, steps[:count], weight, message))
        return self.end_selections[end].multiply(total, transpose=True), slope_total, products


@cache_per_graph
def get_gate_layout(structure: EdgeStructure) -> GateLayout:
    return GateLayout(structure)


def aggregate_gated(x: Tensor, logit: Tensor, edge_weight: Tensor, layout: GateLayout) -> Tensor:
    """Return each target's sum of `edge_weight * gate * x[source]`, given one logit per slot."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    tensors = (tensor.to(dtype).contiguous() for tensor in (x, logit, edge_weight))
    return _AggregateGated.apply(*tensors, layout)[0].to(x.dtype)


class _AggregateGated(torch.autograd.Function):
    """One pass over the edges in each direction. The forward pass keeps its gates' slopes."""

    @staticmethod
    def forward(
        x: Tensor, logit: Tensor, edge_weight: Tensor, layout: GateLayout
    ) -> tuple[Tensor, Tensor]:
        return layout.sum_gated_values(logit.detach(), x.detach(), edge_weight.detach(), 0)[:2]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.layout = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, output[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, logit, edge_weight, target_slope = (tensor.detach() for tensor in ctx.saved_tensors)
        layout, grad = ctx.layout, grad.contiguous()
        target_grad, source_x = layout.end_selections[0] @ grad, layout.end_selections[1] @ x
        x_grad, source_slope, weight_grad = layout.sum_gated_values(
            logit, grad, edge_weight, 1, source_x if ctx.needs_input_grad[2] else None
        )
        logit_grad, (target_slots, source_slots) = torch.empty_like(logit), layout.slot_ranges
        torch.mul(target_grad, target_slope, out=logit_grad[target_slots])
        torch.mul(source_x, source_slope, out=logit_grad[source_slots])
        return x_grad, logit_grad, weight_grad, None
