"""The KGAT layer and its attention."""

import math
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.base import RelationalConv
from pyg_kgrec.nn.conv.blocks import get_relation_blocks
from pyg_kgrec.nn.conv.normalization import compute_edge_softmax, get_edge_mask
from pyg_kgrec.nn.conv.update import NodeUpdate
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.sparse import SparseMatrix


class RelationalAttention(torch.nn.Module):
    """The softmax of `(W_r x_j)^T tanh(W_r x_i + e_r)` over the edges `j -r-> i` of each target.

    `projection[r]` is the transpose of `W_r`, and `relation_embedding[r]` is `e_r`.
    """

    def __init__(self, channels: int, num_relations: int) -> None:
        super().__init__()
        self.projection = torch.nn.Parameter(torch.empty(num_relations, channels, channels))
        self.relation_embedding = torch.nn.Parameter(torch.empty(num_relations, channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.sqrt(3 / self.projection.size(1))  # Xavier's bound for each matrix.
        torch.nn.init.uniform_(self.projection, -bound, bound)
        torch.nn.init.xavier_uniform_(self.relation_embedding)

    def translate_blocks(self, x: Tensor, block_relation: Tensor) -> tuple[Tensor, Tensor]:
        """Return `W_r x + e_r` and `W_r^T` for [num_blocks, block_size, channels] rows."""
        projection = self.projection.index_select(0, block_relation)
        translation = self.relation_embedding.index_select(0, block_relation).unsqueeze(1)
        return torch.baddbmm(translation, x, projection), projection

    def forward(self, x: Tensor, graph: RelationalGraph) -> Tensor:
        # The logit is <x_j, W_r^T tanh(W_r x_i + e_r)>: one query per (target, relation) pair.
        blocks = get_relation_blocks(graph.structure)
        targets = blocks.split_blocks(blocks.target_matrix @ x)
        translated, projection = self.translate_blocks(targets, blocks.block_relation)
        queries = torch.bmm(translated.tanh_(), projection.mT).flatten(0, 1)
        return compute_edge_softmax(blocks.source_pattern.sample_products(queries, x), graph)


class KGATConv(RelationalConv):
    r"""The layer of KGAT (Wang et al., 2019, arXiv 1905.07854).

    .. math::
        \pi_{j,r,i} &= \mathrm{softmax}_{j \xrightarrow{r} i} \left(
        (\mathbf{W}_r \mathbf{x}_j)^\top \tanh(\mathbf{W}_r \mathbf{x}_i + \mathbf{e}_r) \right)

        \mathbf{x}'_i &= f \Big( \mathbf{x}_i,
        \sum_{j \xrightarrow{r} i} \pi_{j,r,i} \mathbf{x}_j \Big)

    `edge_weight` replaces :math:`\pi`, for instance by an earlier result of `compute_attention`.

    Args:
        in_channels: The size of the input features.
        out_channels: The size of the output features.
        num_relations: The number of directed relations.
        aggregator: The function :math:`f`: `bi-interaction`, `gcn` or `graphsage`.
        use_attention: `False` fixes :math:`\pi` to 1.
        **kwargs: Arguments of `MessagePassing`.

    Shapes:
        [num_nodes, in_channels] to [num_nodes, out_channels].
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_relations: int,
        aggregator: str = "bi-interaction",
        use_attention: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_relations, **kwargs)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.attention = RelationalAttention(in_channels, num_relations) if use_attention else None
        self.node_update = NodeUpdate(aggregator, in_channels, out_channels)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.attention is not None:
            self.attention.reset_parameters()
        self.node_update.reset_parameters()

    def compute_attention(
        self, x: Tensor, edge_index: Any, edge_type: Tensor | None = None
    ) -> Tensor:
        """Return the [num_edges] attention weights for the arguments of `forward`."""
        return self.compute_edge_weight(x, self.prepare_graph(edge_index, edge_type, x.size(0)))

    def compute_edge_weight(self, x: Tensor, graph: RelationalGraph) -> Tensor:
        return get_edge_mask(graph, x.dtype) if self.attention is None else self.attention(x, graph)

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.unsqueeze(1) * x_j

    def aggregate_messages(
        self, x: Tensor, edge_index: Tensor, graph: RelationalGraph, edge_weight: Tensor
    ) -> Tensor:
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def aggregate_fused(
        self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None
    ) -> Tensor:
        if edge_weight is None:
            edge_weight = self.compute_edge_weight(x, graph)
        return SparseMatrix(graph.structure.pattern, edge_weight) @ x

    def update_nodes(self, x: Tensor, aggregated: Tensor) -> Tensor:
        return self.node_update(x, aggregated)

    def __repr__(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, num_relations={self.num_relations})"
