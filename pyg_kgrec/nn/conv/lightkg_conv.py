"""The LightKG layer."""

from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.base import RelationalConv
from pyg_kgrec.nn.conv.lightkg_kernel import propagate_relations, supports_input
from pyg_kgrec.nn.graph import RelationalGraph


class LightKGConv(RelationalConv):
    r"""The layer of LightKG (Li et al., 2025, arXiv 2506.10347).

    .. math::
        \mathbf{x}'_i = \sum_{j \xrightarrow{r} i}
        \frac{\alpha_r}{\sqrt{|\mathcal{N}(i)| |\mathcal{N}(j)|}} \mathbf{x}_j

    The degrees count the distinct sources of :math:`i` and the distinct targets of :math:`j`.
    `edge_weight` replaces the normalisation, and `weight` holds :math:`\alpha`.

    Args:
        num_relations: The number of directed relations.
        **kwargs: Arguments of `MessagePassing`.

    Shapes:
        [num_nodes, channels] to [num_nodes, channels].
    """

    def __init__(self, num_relations: int, **kwargs: Any) -> None:
        super().__init__(num_relations, **kwargs)
        self.weight = torch.nn.Parameter(torch.empty(num_relations))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.ones_(self.weight)

    def compute_edge_weight(self, x: Tensor, graph: RelationalGraph) -> Tensor:
        if x.dtype == torch.float64:
            return graph.compute_normalization(x.dtype)
        return graph.normalization.to(x.dtype)

    def message(self, x_j: Tensor, edge_type: Tensor, edge_weight: Tensor) -> Tensor:
        return (self.weight.index_select(0, edge_type) * edge_weight).unsqueeze(1) * x_j

    def aggregate_messages(
        self, x: Tensor, edge_index: Tensor, graph: RelationalGraph, edge_weight: Tensor
    ) -> Tensor:
        return self.propagate(edge_index, x=x, edge_type=graph.edge_type, edge_weight=edge_weight)

    def prefers_fused(self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None) -> bool:
        has_own_kernel = edge_weight is None and supports_input(x, self.weight, graph)
        return has_own_kernel or super().prefers_fused(x, graph, edge_weight)

    def aggregate_fused(
        self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None
    ) -> Tensor:
        if edge_weight is None and supports_input(x, self.weight, graph):
            return propagate_relations(x, self.weight, graph)
        if edge_weight is None and x.dtype == torch.float64:
            edge_weight = self.compute_edge_weight(x, graph)
        return graph.create_propagation(self.weight, edge_weight)(x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_relations={self.num_relations})"
