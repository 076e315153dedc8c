"""LightKG's contrastive terms, which push apart nodes that share few neighbours."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data.schema import decode_pairs, encode_pairs, sort_distinct_keys
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.graph import invert_sqrt
from pyg_kgrec.nn.row_normalization import normalize_rows
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern

MAX_TABLE_BYTES = 256 * 2**20
CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}
CPU_CHUNK_ROWS = 256


class ContrastiveLoss:
    """`sum over pairs (a, b) of w_ab * exp((1 - s_ab) * cos(e_a, e_b) / temperature)`.

    `w_ab = 1 - n_ab` and `s_ab = n_ab * (shared neighbours + direct edge)`, where
    `n_ab = 1 / sqrt(|N(a)| |N(b)|)`. Shared neighbours are users and items; degrees count all
    nodes. `s` is a dense table up to `MAX_TABLE_BYTES`, and is computed per batch beyond that.

    Args:
        graph: The unmasked training graph.
        node_type: `user` or `item`.
        temperature: The divisor in the exponent.
    """

    def __init__(self, graph: CollaborativeGraph, node_type: str, temperature: float) -> None:
        self.temperature = temperature
        self.nodes = graph.sizes.get_node_slice(node_type)
        self.scale = invert_sqrt(graph.relational_graph.degrees[0][self.nodes])
        self.num_nodes = graph.sizes.num_users + graph.sizes.num_items
        edge_index = graph.edge_index[:, graph.edge_index.amax(0) < self.num_nodes]
        keys = sort_distinct_keys(encode_pairs(edge_index, self.num_nodes))
        row, column = decode_pairs(keys, self.num_nodes)
        shape = (self.num_nodes, self.num_nodes)
        self.adjacency = SparseMatrix(
            SparsePattern(row, column, shape), self.scale.new_ones(len(row))
        )

        count = self.scale.numel()
        self.table = self.scipy_adjacency = None
        if 4 * count**2 <= MAX_TABLE_BYTES:
            index = torch.arange(count, device=graph.device)
            self.table = self._convert_counts(
                self._count_by_propagation(index, index), index, index
            )
            del self.adjacency
        elif row.is_cpu:
            values = np.ones(len(row), dtype=np.float32)
            self.scipy_adjacency = scipy.sparse.csr_array((values, (row, column)), shape=shape)

    def _count_by_propagation(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `(A @ A + A)[left, right]` with static shapes."""
        counts = self.scale.new_empty(len(left), len(right))
        chunk_size = max(CHUNK_ELEMENTS[left.device.type] // self.num_nodes, 1)
        for start in range(0, len(left), chunk_size):
            nodes = left[start : start + chunk_size] + self.nodes.start
            one_hot = counts.new_zeros(self.num_nodes, len(nodes)).scatter_(
                0, nodes.unsqueeze(0), 1
            )
            paths = self.adjacency @ (self.adjacency @ one_hot).add_(one_hot)
            counts[start : start + chunk_size] = paths[self.nodes].index_select(0, right).t()
        return counts

    def _convert_counts(self, counts: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Convert shared-neighbour counts in place into `(1 - s) / temperature`."""
        counts.mul_(self.scale[left].unsqueeze(1)).mul_(self.scale[right] / -self.temperature)
        return counts.add_(1 / self.temperature)

    def _compute_coefficients(self, left: Tensor, right: Tensor) -> Tensor:
        if self.table is not None:
            # On a CPU, `right` is ascending, so the columns before its first entry are not read.
            start = int(right[0]) if right.is_cpu else 0
            rows = self.table[:, start:].index_select(0, left)
            return rows.gather(1, (right - start).expand(len(left), -1))
        if self.scipy_adjacency is None:
            return self._convert_counts(self._count_by_propagation(left, right), left, right)
        left_rows = self.scipy_adjacency[left.numpy() + self.nodes.start]
        right_nodes = right.numpy() + self.nodes.start
        counts = left_rows @ self.scipy_adjacency[right_nodes].T + left_rows[:, right_nodes]
        return self._convert_counts(torch.from_numpy(counts.toarray()), left, right)

    def __call__(self, embedding: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Return the sum over all pairs of `left` and `right`, repeats included.

        Args:
            embedding: The layer-0 table of all nodes.
            left, right: User or item indices.
        """
        is_symmetric = left is right
        left, left_count = _count_repeats(left)
        right, right_count = (left, left_count) if is_symmetric else _count_repeats(right)
        nodes = (left if is_symmetric else torch.cat([left, right])) + self.nodes.start
        # A sparse gradient is added to the table's without a dense buffer of its own.
        rows = normalize_rows(F.embedding(nodes, embedding, sparse=nodes.is_cpu))
        left_rows, right_rows = (
            (rows, rows) if is_symmetric else rows.split([len(left), len(right)])
        )
        # The weights `count_a * count_b * w_ab` have rank 2.
        left_weight = torch.stack([left_count, -left_count * self.scale[left]], dim=1)
        right_weight = torch.stack([right_count, right_count * self.scale[right]], dim=1)
        chunk_size = CPU_CHUNK_ROWS if left.is_cpu else max(len(left), 1)
        total = rows.new_zeros(())
        for start in range(0, len(left), chunk_size):
            chunk = slice(start, start + chunk_size)
            columns = slice(start if is_symmetric else 0, None)
            column_weight = right_weight[columns].clone()
            if is_symmetric:
                column_weight[chunk_size:] *= 2  # Stands for the blocks below the diagonal.
            coefficients = self._compute_coefficients(left[chunk], right[columns]).to(rows.dtype)
            weight = (left_weight[chunk] @ column_weight.t()).to(rows.dtype)
            total = total + _ExponentialSum.apply(
                left_rows[chunk], right_rows[columns], coefficients, weight
            )
        return total


def _count_repeats(index: Tensor) -> tuple[Tensor, Tensor]:
    """Merge repeated indices on a CPU. On CUDA, static shapes are worth more."""
    if not index.is_cpu:
        return index, torch.ones(index.shape, device=index.device)
    values, counts = np.unique(index.numpy(), return_counts=True)
    return torch.from_numpy(values), torch.from_numpy(counts).float()


class _ExponentialSum(torch.autograd.Function):
    """`sum(weight * exp(coefficients * left @ right.T))`, with its gradients in the same pass."""

    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, coefficients: Tensor, weight: Tensor
    ) -> Tensor:
        terms = (left @ right.t()).mul_(coefficients).exp_().mul_(weight)
        total = terms.sum()
        terms.mul_(coefficients)
        ctx.save_for_backward(terms @ right, terms.t() @ left)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(tensor * grad for tensor in ctx.saved_tensors), None, None
