"""The base class of all layers: input formats, caching, and the choice of an aggregation path."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.conv.cache import GraphCache
from pyg_kgrec.nn.conv.compiled import aggregate_opaquely, create_layer_handle
from pyg_kgrec.nn.graph import RelationalGraph

HETERO_ADVICE = "For a heterogeneous graph, wrap the layer in HeteroKGConv instead of to_hetero."
CUDA_SIZE_FACTOR = 64  # On a GPU, kernel launches dominate up to much larger graphs.


class RelationalConv(MessagePassing, ABC):
    """A layer that is called as `conv(x, edge_index, edge_type, edge_weight=None)`.

    A subclass defines its aggregation twice, with equal results: `message` and
    `aggregate_messages` through PyG's `propagate`, and `aggregate_fused` on the sparse kernel.
    Both run without autocast, and must be deterministic functions of their arguments and the
    layer's parameters. `update_nodes` holds whatever follows the aggregation.

    Args:
        num_relations: The number of directed relations.
        **kwargs: Arguments of `MessagePassing`, such as `flow`. `aggr` must be a sum.

    Attributes:
        min_fused_elements: On a CPU, `propagate` is faster below this `num_edges * channels`.
    """

    min_fused_elements = 2**17

    def __init__(self, num_relations: int, **kwargs: Any) -> None:
        if num_relations < 1:
            raise InputError(f"num_relations must be at least 1, got {num_relations}.")
        if (aggr := kwargs.pop("aggr", "sum")) not in ("add", "sum"):
            raise InputError(f"aggr must be 'sum', got {aggr!r}. Pass edge_weight to reweight it.")
        super().__init__(aggr="sum", **kwargs)
        self.num_relations = num_relations
        self._cache = GraphCache()
        self._handle = create_layer_handle(self)

    def __setstate__(self, data: dict[str, Any]) -> None:
        super().__setstate__(data)
        self._handle = create_layer_handle(self)

    @abstractmethod
    def compute_edge_weight(self, x: Tensor, graph: RelationalGraph) -> Tensor:
        """Return the layer's own [num_edges] coefficients in the dtype of `x`, 0 where masked."""

    @abstractmethod
    def aggregate_messages(
        self, x: Tensor, edge_index: Tensor, graph: RelationalGraph, edge_weight: Tensor
    ) -> Tensor:
        """Return `self.propagate(edge_index, ...)`. `edge_weight` includes `graph.edge_mask`."""

    @abstractmethod
    def aggregate_fused(
        self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None
    ) -> Tensor:
        """Return the aggregated messages, with the shape of `x`.

        `graph` always points from source to target. `edge_weight` includes `graph.edge_mask`, and
        `None` stands for `compute_edge_weight(x, graph)`.
        """

    def update_nodes(self, x: Tensor, aggregated: Tensor) -> Tensor:
        """Combine each node's input with its aggregated messages."""
        return aggregated

    def prefers_fused(self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None) -> bool:
        """Whether `aggregate_fused` is faster than `propagate` on this input."""
        factor = 1 if x.is_cpu else CUDA_SIZE_FACTOR
        return graph.num_edges * x.size(1) >= factor * self.min_fused_elements

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | SparseTensor | RelationalGraph,
        edge_type: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """Run the layer.

        Args:
            x: [num_nodes, channels] node features.
            edge_index: A [2, num_edges] tensor or `EdgeIndex`, a `RelationalGraph`, or a transposed
                `SparseTensor` whose values are the relations.
            edge_type: [num_edges] relations, for a tensor or `EdgeIndex`.
            edge_weight: [num_edges] coefficients that replace the layer's own normalisation or
                attention. It defaults to the `edge_weight` of a `RelationalGraph`.
        """
        if not isinstance(x, Tensor):
            raise InputError(f"x must be one tensor, got {type(x).__name__}. {HETERO_ADVICE}")
        if x.dim() != 2 or not x.is_floating_point():
            raise InputError(
                f"x must be [num_nodes, channels] floats, got {list(x.shape)} of {x.dtype}."
            )
        if isinstance(edge_index, RelationalGraph):
            edge_weight = edge_index.edge_weight if edge_weight is None else edge_weight
        if not torch.compiler.is_compiling():
            graph = self.prepare_graph(edge_index, edge_type, x.size(0))
            return self.update_nodes(x, self._aggregate_graph(x, graph, edge_weight))

        edges = self._unpack_edges(edge_index, edge_type)
        if self._is_observed():
            aggregated = torch.compiler.disable(self.aggregate_tensors)(x, edge_weight, *edges)
        else:
            parameters = list(self.parameters())
            aggregated = aggregate_opaquely(self._handle, x, edge_weight, parameters, *edges)
        return self.update_nodes(x, aggregated)

    def prepare_graph(
        self,
        edge_index: Tensor | SparseTensor | RelationalGraph,
        edge_type: Tensor | None,
        num_nodes: int,
    ) -> RelationalGraph:
        """Return the edges in the direction of the messages, from the cache if unchanged."""
        if (
            isinstance(edge_index, RelationalGraph)
            and self.flow == "source_to_target"
            and edge_index.num_nodes == num_nodes
            and edge_index.num_relations <= self.num_relations
        ):
            return edge_index
        return self._get_cached_graph(*self._unpack_edges(edge_index, edge_type), num_nodes)

    def aggregate_tensors(
        self,
        x: Tensor,
        edge_weight: Tensor | None,
        edge_index: Tensor,
        edge_type: Tensor,
        edge_mask: Tensor | None,
    ) -> Tensor:
        """Aggregate over a graph that is given as plain tensors, as compiled code passes it."""
        graph = self._get_cached_graph(edge_index, edge_type, edge_mask, x.size(0))
        return self._aggregate_graph(x, graph, edge_weight)

    def _unpack_edges(
        self, edges: Tensor | SparseTensor | RelationalGraph, edge_type: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `edge_index`, `edge_type` and `edge_mask` as plain tensors."""
        if isinstance(edges, RelationalGraph):
            return edges.edge_index, edges.edge_type, edges.edge_mask
        if isinstance(edges, EdgeIndex):
            edges = edges.as_tensor()
        elif isinstance(edges, SparseTensor):
            if self.flow != "source_to_target":
                raise InputError("A SparseTensor needs flow='source_to_target': pass adj_t.t().")
            target, source, relation = edges.coo()
            edges = torch.stack([source, target])
            edge_type = edge_type if relation is None else relation
        elif not isinstance(edges, Tensor):
            raise InputError(f"edge_index cannot be a {type(edges).__name__}. {HETERO_ADVICE}")
        elif edges.layout != torch.strided:
            raise InputError(
                f"edge_index cannot have layout {edges.layout}, which merges parallel edges. Pass "
                "a [2, num_edges] tensor, an EdgeIndex, a RelationalGraph or a SparseTensor."
            )
        if edge_type is None:
            if self.num_relations > 1:
                raise InputError(
                    f"edge_type is required: num_relations={self.num_relations}. {HETERO_ADVICE}"
                )
            edge_type = edges.new_zeros(edges.size(-1))
        return edges, edge_type, None

    def _orient_edges(self, edge_index: Tensor) -> Tensor:
        return edge_index if self.flow == "source_to_target" else edge_index.flip(0)

    def _get_cached_graph(
        self, edge_index: Tensor, edge_type: Tensor, edge_mask: Tensor | None, num_nodes: int
    ) -> RelationalGraph:
        edge_index = self._orient_edges(edge_index)
        graph = self._cache.get_graph(edge_index, edge_type, num_nodes, self.num_relations)
        return graph if edge_mask is None else graph.mask_edges(edge_mask)

    def _is_observed(self) -> bool:
        """Whether an `Explainer` or a hook needs the messages that only `propagate` creates."""
        return bool(
            self._explain
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
        )

    def _aggregate_graph(
        self, x: Tensor, graph: RelationalGraph, edge_weight: Tensor | None
    ) -> Tensor:
        if torch.is_autocast_enabled(device_type := x.device.type):
            with torch.autocast(device_type, enabled=False):
                return self._aggregate_graph(x, graph, edge_weight)
        if x.element_size() < 4:
            # Autocast gives half-precision features to a layer with float32 parameters.
            dtype = next(self.parameters(), x).dtype
            if dtype != x.dtype and dtype.itemsize >= 4:
                return self._aggregate_graph(x.to(dtype), graph, edge_weight).to(x.dtype)

        if edge_weight is not None:
            if edge_weight.shape != (graph.num_edges,):
                raise InputError(
                    f"edge_weight must be [{graph.num_edges}], got {list(edge_weight.shape)}."
                )
            if graph.edge_mask is not None:
                edge_weight = edge_weight * graph.edge_mask
            edge_weight = edge_weight.to(x.dtype)
        if not self._is_observed() and self.prefers_fused(x, graph, edge_weight):
            return self.aggregate_fused(x, graph, edge_weight)
        if edge_weight is None:
            edge_weight = self.compute_edge_weight(x, graph)
        return self.aggregate_messages(x, self._orient_edges(graph.edge_index), graph, edge_weight)
