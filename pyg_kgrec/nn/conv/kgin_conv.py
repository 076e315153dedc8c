"""The relational layer of KGIN."""

from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.base import RelationalConv
from pyg_kgrec.nn.conv.blocks import get_relation_blocks
from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.conv.normalization import get_mean_weight
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.sparse import SparseMatrix


class KGINConv(RelationalConv):
    r"""The relational layer of KGIN (Wang et al., 2021, arXiv 2102.07057).

    .. math::
        \mathbf{x}'_i = \mathrm{mean}_{j \xrightarrow{r} i} \, \mathbf{e}_r \odot \mathbf{x}_j

    `edge_weight` replaces the mean's coefficients, and `weight` holds :math:`\mathbf{e}`. The
    intents act on users only, and belong to the model `KGIN`.

    Args:
        channels: The size of the input and the output features.
        num_relations: The number of directed relations.
        **kwargs: Arguments of `MessagePassing`.

    Shapes:
        [num_nodes, channels] to [num_nodes, channels].
    """

    def __init__(self, channels: int, num_relations: int, **kwargs: Any) -> None:
        super().__init__(num_relations, **kwargs)
        self.channels = channels
        self.weight = torch.nn.Parameter(torch.empty(num_relations, channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.xavier_uniform_(self.weight)

    def compute_edge_weight(self, x: Tensor, graph: RelationalGraph) -> Tensor:
        return get_mean_weight(graph, x.dtype)

    def message(self, x_j: Tensor, edge_type: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.unsqueeze(1) * self.weight.index_select(0, edge_type) * x_j

    def aggregate_messages(
        self, x: Tensor, edge_index: Tensor, graph: RelationalGraph, edge_weight: Tensor
    ) -> Tensor:
        return self.propagate(edge_index, x=x, edge_type=graph.edge_type, edge_weight=edge_weight)

    def aggregate_fused(
        self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None
    ) -> Tensor:
        blocks = get_relation_blocks(graph.structure)
        if edge_weight is None:
            edges = _get_mean_matrix(graph, x.dtype)
        else:
            edges = SparseMatrix(blocks.source_pattern, edge_weight)
        return blocks.sum_scaled_messages(x, self.weight, edges)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, num_relations={self.num_relations})"


@cache_per_graph
def _get_mean_matrix(graph: RelationalGraph, dtype: torch.dtype) -> SparseMatrix:
    pattern = get_relation_blocks(graph.structure).source_pattern
    return SparseMatrix(pattern, get_mean_weight(graph, dtype))
