"""What `LightPath` derives from a graph: each layer's edges, item features and explicit paths."""

from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.paths import PathSearch, ScoredPath
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern

SIBLING_SHRINKAGE = 3.0
NUM_ITEM_FEATURES = 5
NUM_POPULARITY_FEATURES = 3  # They come first.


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


def compute_prior_features(
    graph: CollaborativeGraph, path_graph: PathGraph, log_degree: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the [num_items, NUM_ITEM_FEATURES] and [num_pairs, 3] features of the item prior.

    The siblings of an item through a triple are the other items with the same relation to the same
    node. Their mean log popularity estimates the item's own where interactions are few.
    """
    sizes, popularity = graph.sizes, graph.item_popularity
    items, log_popularity = sizes.get_node_slice("item"), popularity.log1p()
    node_zeros, pair_zeros = popularity.new_zeros(sizes.num_nodes), torch.zeros_like(log_degree)
    is_counted, deviation = node_zeros.clone(), node_zeros.clone()
    is_counted[items] = graph.flat.training_item_mask
    deviation[items] = log_popularity - log_popularity.sum() / is_counted.sum()
    head_pair, tail_pair = path_graph.edge_pair.view(2, -1)[:, sizes.num_interactions :]
    pair, far_pair = torch.cat([head_pair, tail_pair]), torch.cat([tail_pair, head_pair])
    node = path_graph.pair_node.index_select(0, pair)

    def sum_siblings(node_values: Tensor) -> Tensor:
        values = node_values.index_select(0, node)
        return pair_zeros.scatter_add(0, far_pair, values).index_select(0, far_pair) - values

    sibling_mean = sum_siblings(deviation * is_counted) / (
        sum_siblings(is_counted) + SIBLING_SHRINKAGE
    )
    kg_degree = node_zeros.scatter_add(0, node, torch.ones_like(sibling_mean))[items]
    item_features = [
        log_popularity,
        (popularity == 0).float(),
        (popularity == 1).float(),
        kg_degree.log1p(),
        node_zeros.scatter_add(0, node, sibling_mean)[items] / kg_degree.clamp(min=1),
    ]
    is_triple = (path_graph.pair_relation % sizes.num_relations != 0).float()
    pair_sibling_mean = pair_zeros.scatter_add(0, pair, sibling_mean) / log_degree.exp()
    pair_features = [is_triple, is_triple * log_degree, pair_sibling_mean]
    return torch.stack(item_features, dim=1), torch.stack(pair_features, dim=1)


class LayeredPathSearch:
    """Finds strong paths in a graph whose edge weights differ by layer."""

    def __init__(
        self, graph: CollaborativeGraph, path_graph: PathGraph, matrices: list[SparseMatrix]
    ) -> None:
        self.sizes = graph.sizes
        self.edge_weight = torch.zeros(max(len(matrices), 1), graph.sizes.num_edges)
        for weight, layer, matrix in zip(
            self.edge_weight, path_graph.layers, matrices, strict=False
        ):
            weight[layer.edge.cpu()] = matrix.values.detach().cpu()
        self.is_triple = graph.relational_graph.edge_type.cpu() % graph.sizes.num_relations != 0
        strength = self.edge_weight.amax(0)
        # The two kinds of term have their own scales, so paths of triples get their own search.
        self.searches = [
            PathSearch(graph.relational_graph, weight)
            for weight in (strength, strength * self.is_triple)
        ]

    def find_paths(
        self, history: Tensor, item_index: int, rates: Tensor, count: int
    ) -> list[ScoredPath]:
        """Return paths, each with its weight times `rates[length - 1, ends in a triple]`."""
        start_nodes, end_node = history + self.sizes.num_users, item_index + self.sizes.num_users
        graph, paths = self.searches[0], []
        for length in (rates.gt(0).any(1).nonzero().flatten() + 1).tolist():
            arguments = (start_nodes, torch.ones(len(history)), end_node, length, 4 * count)
            edges = torch.cat([search.find_paths(*arguments) for search in self.searches])
            edges = edges.unique(dim=0)
            weight = self.edge_weight.gather(1, edges.t()).prod(0)
            contributions = weight * rates[length - 1, self.is_triple[edges[:, -1]].long()]
            nodes = torch.cat([graph.source[edges[:, :1]], graph.target[edges]], dim=1)
            paths += [
                ScoredPath(tuple(path_nodes), (0, *relations), contribution)
                for path_nodes, relations, contribution in zip(
                    nodes.tolist(),
                    graph.edge_type[edges].tolist(),
                    contributions.tolist(),
                    strict=True,
                )
            ]
        return paths
