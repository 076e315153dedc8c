"""The SimpleRec layer."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.inits import glorot

from pyg_kgrec.errors import InputError, describe_unknown_name
from pyg_kgrec.nn.conv.base import RelationalConv
from pyg_kgrec.nn.conv.normalization import get_mean_weight
from pyg_kgrec.nn.conv.update import AGGREGATORS as LEARNED_AGGREGATORS
from pyg_kgrec.nn.conv.update import NodeUpdate
from pyg_kgrec.nn.gating import GateLayout, aggregate_gated, get_gate_layout
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.sparse import SparseMatrix

GATES = ("concatenation", "inner-product", "none")
AGGREGATORS = ("lightgcn", *LEARNED_AGGREGATORS)


class SimpleRecConv(RelationalConv):
    r"""The gated layer of SimpleRec (Jendal et al., 2022, arXiv 2209.04185).

    .. math::
        \mathbf{n}_i = \operatorname{mean}_{j \xrightarrow{r} i} \; g_r(i, j) \odot \mathbf{x}_j

    `edge_weight` replaces the mean's coefficients. A node without incoming edges has
    :math:`\mathbf{n}_i = 0`.

    Args:
        channels: The size of each input and output row.
        num_relations: The number of directed relations.
        gate: `concatenation` is the vector `sigmoid([x_i, x_j] @ weight[r])`, `inner-product` the
            scalar `sigmoid(<x_i @ weight[r], x_j @ weight[r]>)`, and `none` is 1.
        aggregator: `lightgcn` outputs `n`. The others are those of `NodeUpdate`.
        **kwargs: Arguments of `MessagePassing`.

    Shapes:
        [num_nodes, channels] to [num_nodes, channels].
    """

    def __init__(
        self,
        channels: int,
        num_relations: int,
        gate: str = "concatenation",
        aggregator: str = "lightgcn",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_relations, **kwargs)
        for kind, name, names in (("gate", gate, GATES), ("aggregator", aggregator, AGGREGATORS)):
            if name not in names:
                raise InputError(describe_unknown_name(kind, name, names))
        if channels < 1:
            raise InputError(f"channels must be at least 1, got {channels}.")
        self.channels, self.gate, self.aggregator = channels, gate, aggregator
        self.weight: Tensor
        if gate == "none":
            self.register_parameter("weight", None)
        else:
            row_count = 2 * channels if gate == "concatenation" else channels
            self.weight = torch.nn.Parameter(torch.empty(num_relations, row_count, channels))
        is_linear = aggregator == "lightgcn"
        self.node_update = None if is_linear else NodeUpdate(aggregator, channels, channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        glorot(self.weight)
        if self.node_update is not None:
            self.node_update.reset_parameters()

    def compute_edge_weight(self, x: Tensor, graph: RelationalGraph) -> Tensor:
        return get_mean_weight(graph, x.dtype)

    def _transform_pairs(self, x: Tensor, layout: GateLayout) -> Tensor:
        """Apply `weight[r]` once per (target, relation) and per (source, relation) pair."""
        if x.size(1) != self.channels:
            raise InputError(f"x must have channels={self.channels} columns, got {x.size(1)}.")
        return layout.transform_nodes(x, self.weight.unflatten(1, (-1, self.channels)))

    def message(
        self, x_j: Tensor, edge_weight: Tensor, target_term: Tensor, source_term: Tensor
    ) -> Tensor:
        """The terms are each edge's `x_i` and `x_j`, times their rows of `weight[r]`."""
        if self.gate == "concatenation":
            x_j = (target_term + source_term).sigmoid() * x_j
        elif self.gate == "inner-product":
            x_j = (target_term * source_term).sum(1, keepdim=True).sigmoid() * x_j
        return edge_weight.unsqueeze(1) * x_j

    def aggregate_messages(
        self, x: Tensor, edge_index: Tensor, graph: RelationalGraph, edge_weight: Tensor
    ) -> Tensor:
        target_term = source_term = x[:0]
        if self.gate != "none":
            layout = get_gate_layout(graph.structure)
            terms = self._transform_pairs(x, layout)
            target_term, source_term = (terms.index_select(0, slot) for slot in layout.edge_slots)
        return self.propagate(
            edge_index,
            x=x,
            edge_weight=edge_weight,
            target_term=target_term,
            source_term=source_term,
        )

    def aggregate_fused(
        self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None
    ) -> Tensor:
        if edge_weight is None:
            edge_weight = self.compute_edge_weight(x, graph)
        if self.gate != "none":
            layout = get_gate_layout(graph.structure)
            terms = self._transform_pairs(x, layout)
            if self.gate == "concatenation":
                return aggregate_gated(x, terms, edge_weight, layout)
            edge_weight = edge_weight * layout.pattern.sample_products(terms, terms).sigmoid()
        return SparseMatrix(graph.structure.pattern, edge_weight) @ x

    def update_nodes(self, x: Tensor, aggregated: Tensor) -> Tensor:
        return aggregated if self.node_update is None else self.node_update(x, aggregated)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.channels}, num_relations={self.num_relations}, "
            f"gate={self.gate!r}, aggregator={self.aggregator!r})"
        )
