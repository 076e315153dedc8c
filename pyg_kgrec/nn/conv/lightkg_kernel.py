"""`LightKGConv` on a CPU with the graph's own normalisation, which needs no product per edge.

The backward pass sums the incoming gradient once per (source, relation) pair, in chunks that stay
in cache, and both gradients follow from those sums. As the weights depend on degrees only, the
edges are sorted as packed words, without a permutation.
"""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.sparse import CsrLayout, sum_rows

CHUNK_PAIRS = 4096
MAX_UNSORTED_EDGES = 1500  # Up to here, gradients per edge cost less than sorting by source.


def supports_input(x: Tensor, weight: Tensor, graph: RelationalGraph) -> bool:
    """Whether `propagate_relations` accepts these arguments."""
    return (
        x.is_cpu
        and x.dtype == weight.dtype
        and x.element_size() >= 4
        and graph.edge_mask is None
        and 0 < graph.num_edges < 2**31
        and 2 * graph.num_nodes.bit_length() + graph.num_relations.bit_length() <= 63
        and not torch._C._are_functorch_transforms_active()
    )


def propagate_relations(x: Tensor, weight: Tensor, graph: RelationalGraph) -> Tensor:
    """Return `graph.create_propagation(weight)(x)`."""
    return _Propagate.apply(x, weight, graph)


def _sort_words(
    first: np.ndarray, second: np.ndarray, second_bits: int, third: np.ndarray, third_bits: int
) -> np.ndarray:
    words = first << second_bits
    words |= second
    words <<= third_bits
    words |= third
    words.sort()
    return words


def _mark_run_starts(sorted_keys: np.ndarray) -> np.ndarray:
    is_start = np.empty(len(sorted_keys), dtype=bool)
    is_start[0] = True
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_start[1:])
    return is_start


def _compute_pointer(rows: np.ndarray, num_rows: int) -> np.ndarray:
    pointer = np.zeros(num_rows + 1, dtype=np.int32)
    pointer[1:] = np.bincount(rows, minlength=num_rows).cumsum()
    return pointer


def _convert_indices(indices: np.ndarray) -> Tensor:
    return torch.from_numpy(indices.astype(np.int32))


class _Chunk(NamedTuple):
    """The (source, relation) pairs of consecutive sources."""

    sources: slice
    pair_layout: CsrLayout  # [num_sources, num_pairs], one entry per pair
    pair_relation: Tensor
    edges: tuple[Tensor, Tensor, Tensor]  # The CSR matrix [num_pairs, num_nodes].


class _Layout:
    """The edges by target, and on first use by (source, relation). NumPy has the lower overhead."""

    def __init__(self, graph: RelationalGraph, dtype: torch.dtype) -> None:
        self.edge_index, self.edge_type = graph.edge_index.numpy(), graph.edge_type.numpy()
        self.num_nodes = graph.num_nodes
        self.node_bits = graph.num_nodes.bit_length()
        self.relation_bits = graph.num_relations.bit_length()
        source, target = self.edge_index[0], self.edge_index[1]
        words = _sort_words(target, source, self.node_bits, self.edge_type, self.relation_bits)
        self.relation = torch.from_numpy(words & (1 << self.relation_bits) - 1)
        words >>= self.relation_bits
        is_distinct = _mark_run_starts(words)
        source, target = words & (1 << self.node_bits) - 1, words >> self.node_bits
        value_type = np.float64 if dtype == torch.float64 else np.float32
        self.source_scale, self.target_scale = (
            (np.maximum(np.bincount(node, is_distinct), 1) ** -0.5).astype(value_type)
            for node in (source, target)
        )
        self.pointer = torch.from_numpy(_compute_pointer(target, self.num_nodes))
        self.source = _convert_indices(source)
        self.normalization = self.compute_normalization(source, target)

    def compute_normalization(self, source: np.ndarray, target: np.ndarray) -> Tensor:
        return torch.from_numpy(self.source_scale.take(source) * self.target_scale.take(target))

    @cached_property
    def chunks(self) -> list[_Chunk]:
        source, target = self.edge_index
        words = _sort_words(source, self.edge_type, self.relation_bits, target, self.node_bits)
        target = words & (1 << self.node_bits) - 1
        words >>= self.node_bits
        normalization = self.compute_normalization(words >> self.relation_bits, target)
        pair_start = _mark_run_starts(words).nonzero()[0]
        pair_keys = words.take(pair_start)
        pair_source = pair_keys >> self.relation_bits
        pair_relation = torch.from_numpy(pair_keys & (1 << self.relation_bits) - 1)
        edge_pointer = np.concatenate([pair_start, [len(words)]])
        pair_pointer = _compute_pointer(pair_source, self.num_nodes)

        chunks = []
        bounds = sorted({0, *pair_source[CHUNK_PAIRS::CHUNK_PAIRS].tolist(), self.num_nodes})
        for start, stop in itertools.pairwise(bounds):
            first, last = int(pair_pointer[start]), int(pair_pointer[stop])
            pointer = torch.from_numpy(pair_pointer[start : stop + 1] - first)
            pairs = torch.arange(last - first, dtype=torch.int32)
            rows = slice(edge_pointer[first], edge_pointer[last])
            row_pointer = _convert_indices(edge_pointer[first : last + 1] - rows.start)
            edges = (row_pointer, _convert_indices(target[rows]), normalization[rows])
            layout = CsrLayout(pointer, pairs, pairs, (stop - start, last - first))
            chunks.append(_Chunk(slice(start, stop), layout, pair_relation[first:last], edges))
        return chunks


_get_layout = cache_per_graph(_Layout)


class _Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, graph: RelationalGraph) -> Tensor:
        ctx.graph, ctx.layout = graph, (layout := _get_layout(graph, x.dtype))
        ctx.save_for_backward(x, weight)
        values = weight.index_select(0, layout.relation).mul_(layout.normalization)
        return sum_rows(layout.pointer, layout.source, values, x.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        graph: RelationalGraph = ctx.graph
        layout: _Layout = ctx.layout
        if torch.is_grad_enabled():
            return *_compute_differentiable_gradients(grad, x, weight, graph), None
        weight_grad = torch.zeros_like(weight)
        if graph.num_edges <= MAX_UNSORTED_EDGES:
            source, target = graph.structure.source, graph.structure.target
            normalization = layout.compute_normalization(layout.edge_index[0], layout.edge_index[1])
            edge_grad = grad.index_select(0, target).mul_(normalization.unsqueeze(1))
            products = x.index_select(0, source).mul_(edge_grad).sum(1)
            edge_grad.mul_(weight.index_select(0, graph.edge_type).unsqueeze(1))
            x_grad = torch.zeros_like(x).index_add_(0, source, edge_grad)
            return x_grad, weight_grad.scatter_add_(0, graph.edge_type, products), None

        grad, x_grads = grad.contiguous(), []
        for sources, pair_layout, pair_relation, edges in layout.chunks:
            pair_grad = sum_rows(*edges, grad)
            x_grads.append(pair_layout.multiply(weight.index_select(0, pair_relation), pair_grad))
            if ctx.needs_input_grad[1]:
                products = pair_layout.sample_products(x[sources], pair_grad)
                weight_grad.scatter_add_(0, pair_relation, products)
        return torch.cat(x_grads), weight_grad, None


def _compute_differentiable_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, graph: RelationalGraph
) -> tuple[Tensor, ...]:
    """Use the general kernel, which has higher derivatives."""
    # The views exclude the paths by which `x` itself may depend on `weight`.
    x, weight = (
        tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        for tensor in (x, weight)
    )
    out = graph.create_propagation(weight, graph.compute_normalization(x.dtype))(x)
    return torch.autograd.grad(out, (x, weight), grad, create_graph=True)
