"""`HeteroKGConv`: one flat call of a layer for all types of a heterogeneous graph."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import EdgeType, NodeType

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.conv.base import RelationalConv


class HeteroKGConv(torch.nn.Module):
    """Runs a layer on a heterogeneous graph, with degrees and softmax across all edge types.

    Edge type `metadata[1][r]` is relation `r`, whatever its name. No inverse edges are added.

    Args:
        conv: A layer whose `num_relations` is at least the number of edge types.
        metadata: The node types and the edge types, as `HeteroData.metadata()` returns them.
    """

    def __init__(
        self, conv: RelationalConv, metadata: tuple[Sequence[NodeType], Sequence[EdgeType]]
    ) -> None:
        super().__init__()
        self.conv = conv
        self.node_types, self.edge_types = list(metadata[0]), list(metadata[1])
        if len(self.edge_types) > conv.num_relations:
            raise InputError(
                f"metadata has {len(self.edge_types)} edge types, but the layer has "
                f"num_relations={conv.num_relations}."
            )

    def reset_parameters(self) -> None:
        self.conv.reset_parameters()

    def forward(
        self,
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Tensor],
        edge_weight_dict: Mapping[EdgeType, Tensor] | None = None,
    ) -> dict[NodeType, Tensor]:
        """Return the output features of every node type in `x_dict`.

        Args:
            x_dict: [num_nodes, channels] features, with the same `channels` for all node types.
            edge_index_dict: [2, num_edges] edges of any subset of the edge types.
            edge_weight_dict: The layer's `edge_weight` for every edge type that has edges.
        """
        if len({x.shape[1:] for x in x_dict.values()}) != 1:
            shapes = {node_type: list(x.shape) for node_type, x in x_dict.items()}
            raise InputError(f"x_dict needs the same channels for all node types, got {shapes}.")
        node_counts = {node_type: x.size(0) for node_type, x in x_dict.items()}
        x = torch.cat(list(x_dict.values()))
        edges = flatten_edges(node_counts, edge_index_dict, self.edge_types, x.device)
        edge_weight = None
        if edge_weight_dict is not None:
            edge_weight = _concatenate_weights(edge_weight_dict, edge_index_dict, x)
        out = self.conv(x, *edges, edge_weight)
        return dict(zip(x_dict, out.split(list(node_counts.values())), strict=True))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.conv}, num_edge_types={len(self.edge_types)})"


def flatten_edges(
    node_counts: Mapping[NodeType, int],
    edge_index_dict: Mapping[EdgeType, Tensor],
    edge_types: Sequence[EdgeType],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return `edge_index` and `edge_type`, with nodes and edges in dictionary order."""
    offsets = dict(zip(node_counts, accumulate(node_counts.values(), initial=0), strict=False))
    relations = {edge_type: relation for relation, edge_type in enumerate(edge_types)}
    blocks = [torch.empty(2, 0, dtype=torch.long, device=device)]
    rows = []
    for edge_type, edge_index in edge_index_dict.items():
        if edge_type not in relations:
            raise InputError(f"Edge type {edge_type} is not in metadata.")
        if isinstance(edge_index, EdgeIndex):
            edge_index = edge_index.as_tensor()
        if not isinstance(edge_index, Tensor) or edge_index.shape[:-1] != (2,):
            raise InputError(
                f"edge_index of edge type {edge_type} must be a [2, num_edges] tensor."
            )
        if edge_index.size(1) == 0:
            continue
        source, _, target = edge_type
        if source not in offsets or target not in offsets:
            raise InputError(f"x_dict lacks a node type of edge type {edge_type}.")
        blocks.append(edge_index)
        rows.append(
            [
                edge_index.size(1),
                relations[edge_type],
                offsets[source],
                offsets[target],
                node_counts[source],
                node_counts[target],
            ]
        )
    local_index = torch.cat(blocks, dim=1)
    table = torch.tensor(rows, dtype=torch.long, device=device).view(-1, 6).t()
    block_index = torch.repeat_interleave(table[0], output_size=local_index.size(1))
    relation, *columns = (column.index_select(0, block_index) for column in table[1:])
    offset, size = torch.stack(columns).split(2)
    # An index past its own node type would otherwise address a node of the next type.
    is_invalid = (local_index < 0) | (local_index >= size)
    if not torch.compiler.is_compiling() and is_invalid.any():
        edge_type = edge_types[int(relation[is_invalid.any(0)][0])]
        raise InputError(
            f"edge_index of edge type {edge_type} must index {node_counts[edge_type[0]]} source "
            f"and {node_counts[edge_type[2]]} target nodes."
        )
    # Compiled code cannot branch on values, so the layer's own range check rejects the -1.
    return (local_index + offset).masked_fill_(is_invalid, -1), relation


def _concatenate_weights(
    edge_weight_dict: Mapping[EdgeType, Tensor],
    edge_index_dict: Mapping[EdgeType, Tensor],
    x: Tensor,
) -> Tensor:
    weights = [x.new_empty(0)]
    for edge_type, edge_index in edge_index_dict.items():
        weight = edge_weight_dict.get(edge_type, weights[0])
        if weight.shape != (edge_index.size(1),):
            raise InputError(
                f"edge_weight_dict must have {edge_index.size(1)} weights for edge type "
                f"{edge_type}, got shape {list(weight.shape)}."
            )
        weights.append(weight)
    return torch.cat(weights)
