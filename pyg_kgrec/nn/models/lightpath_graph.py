"""The index structures of `LightPath`: the edges of each layer that lie on an item-to-item path."""

from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.sparse import SparsePattern


@dataclass(frozen=True)
class PathLayer:
    """One layer's edges, as a matrix from the previous layer's nodes to its own.

    The rows are, in order: the items reached by an interaction, the items reached by a triple, and
    the other nodes. Each item block has `num_items` rows, or none if no edge enters it. The columns
    are all items, unless the previous layer has no item block, and then its other nodes.
    """

    edge: Tensor  # Positions in `relational_graph.edge_index`.
    source_pair: Tensor
    target_pair: Tensor
    pattern: SparsePattern
    block_sizes: list[int]


@dataclass(frozen=True)
class PathGraph:
    """A pair is a node with one of its outgoing directed relations."""

    layers: list[PathLayer]
    pair_node: Tensor
    pair_relation: Tensor
    edge_pair: Tensor  # [num_edges], the pair of each edge's source

    @classmethod
    def from_graph(cls, graph: CollaborativeGraph, num_layers: int) -> Self:
        sizes, relational_graph = graph.sizes, graph.relational_graph
        source, target = relational_graph.edge_index
        pairs = relational_graph.structure.source_pairs
        target_pair = pairs.edge_pair.roll(sizes.num_edges // 2)
        is_item = torch.zeros(sizes.num_nodes, dtype=torch.bool, device=graph.device)
        is_item[sizes.get_node_slice("item")] = True
        # A path through a node with one neighbour only returns to that neighbour.
        is_kept = is_item | (relational_graph.degrees[0] > 1)

        def select_neighbors(node_mask: Tensor) -> Tensor:
            neighbors = target[node_mask[source]]
            return torch.zeros_like(node_mask).index_fill_(0, neighbors, True) & is_kept

        is_near_item = [is_item]  # Entry k marks the nodes within k edges of an item.
        for _ in range(num_layers - 1):
            is_near_item.append(is_near_item[-1] | select_neighbors(is_near_item[-1]))

        layers = []
        is_triple = relational_graph.edge_type % sizes.num_relations != 0
        is_reached, column, num_columns = is_item, is_item.cumsum(0) - 1, sizes.num_items
        for is_target in reversed(is_near_item):
            edge = (is_reached[source] & is_target[target]).nonzero().flatten()
            if edge.numel() == 0:
                break
            is_reached = torch.zeros_like(is_item).index_fill_(0, target[edge], True)
            block = torch.where(is_item[target[edge]], is_triple[edge].long(), 2)
            block_sizes = [sizes.num_items * bool((block == index).any()) for index in range(2)]
            is_other = is_reached & ~is_item
            position = torch.where(is_item, is_item.cumsum(0), is_other.cumsum(0)) - 1
            block_start = block.new_tensor([0, block_sizes[0], sum(block_sizes)])
            num_item_columns = max(block_sizes)
            block_sizes.append(int(is_other.sum()))
            pattern = SparsePattern(
                block_start[block] + position[target[edge]],
                column[source[edge]],
                (sum(block_sizes), num_columns),
            )
            layers.append(
                PathLayer(edge, pairs.edge_pair[edge], target_pair[edge], pattern, block_sizes)
            )
            column = position + is_other * num_item_columns
            num_columns = num_item_columns + block_sizes[2]
        return cls(layers, pairs.node, pairs.relation, pairs.edge_pair)


_path_graphs: WeakKeyDictionary[CollaborativeGraph, dict[int, PathGraph]] = WeakKeyDictionary()


def get_path_graph(graph: CollaborativeGraph, num_layers: int) -> PathGraph:
    """Return the `PathGraph` that `graph` shares with its masked views."""
    by_num_layers = _path_graphs.setdefault(graph.unmasked, {})
    if num_layers not in by_num_layers:
        with torch.inference_mode(False):
            by_num_layers[num_layers] = PathGraph.from_graph(graph.unmasked, num_layers)
    return by_num_layers[num_layers]
