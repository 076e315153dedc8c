"""The interface of an explainable model, and the path search that such models share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.sparse import compute_pointer, compute_sort_order

# The relation of a learned item-to-item weight, which is no edge of the graph.
SIMILARITY_RELATION = -1
# One step of the search reads at most this many edges, whatever the degrees.
MAX_EXPANDED_EDGES = 2**18
MAX_EXPANDED_WALKS = 2**10


class ScoredPath(NamedTuple):
    """A path from a user to an item, and its part of the score.

    Attributes:
        nodes: The flat node indices after the user. The last one is the scored item.
        relations: The directed relation that leads to each node, in the numbering of the full
            graph (0 leads to a history item), or `SIMILARITY_RELATION`.
        contribution: In the units of `score_items`.
    """

    nodes: tuple[int, ...]
    relations: tuple[int, ...]
    contribution: float


# (one query, item index, path count) -> that many of the best paths, or more, in any order.
type PathFinder = Callable[[UserQueries, int, int], list[ScoredPath]]


@runtime_checkable
class ExplainableModel(Protocol):
    """A model whose scores `Recommender.explain_recommendation` can trace to paths."""

    def create_path_finder(self, encoding: Any) -> PathFinder | None:
        """Prepare the search once per encoding. `None` means that this instance has no paths."""


def merge_paths(paths: Iterable[ScoredPath], count: int) -> list[ScoredPath]:
    """Sum the contributions of equal paths, and return the `count` largest positive ones."""
    totals: dict[tuple[tuple[int, ...], tuple[int, ...]], float] = {}
    for nodes, relations, contribution in paths:
        totals[nodes, relations] = totals.get((nodes, relations), 0.0) + contribution
    positive = [ScoredPath(*key, total) for key, total in totals.items() if total > 0]
    return sorted(positive, key=lambda path: -path.contribution)[:count]


class _Walks(NamedTuple):
    edges: Tensor  # [n, length]
    end_node: Tensor
    strength: Tensor

    def select_walks(self, index: Tensor) -> "_Walks":
        return _Walks(*(tensor[index] for tensor in self))


class _EdgeIndex:
    """The edges of each node, the strongest first."""

    def __init__(self, origin: Tensor, destination: Tensor, strength: Tensor, size: int) -> None:
        self.order = _sort_within_groups(origin, strength, size)
        self.pointer = compute_pointer(origin, size)
        self.destination, self.strength = destination, strength

    def extend_walks(self, walks: _Walks) -> _Walks:
        walks = walks.select_walks(_find_largest(walks.strength, MAX_EXPANDED_WALKS))
        first = self.pointer[walks.end_node]
        degree = self.pointer[walks.end_node + 1] - first
        if degree.sum() > MAX_EXPANDED_EDGES:
            degree = degree.clamp(max=MAX_EXPANDED_EDGES // len(degree))
        parent, position = _expand_ranges(first, degree)
        edge = self.order[position]
        return _Walks(
            torch.cat([walks.edges[parent], edge.unsqueeze(1)], dim=1),
            self.destination[edge],
            walks.strength[parent] * self.strength[edge],
        )


class PathSearch:
    """Finds the paths with the largest products of absolute edge weights, on the CPU.

    It searches from both ends, so a hub in the middle of a path is never expanded. The result is
    exact until a step exceeds `MAX_EXPANDED_WALKS` or `MAX_EXPANDED_EDGES`; it then keeps the
    strongest walks and edges.

    Attributes:
        source, target, edge_type: The graph's edges, on the CPU.
    """

    def __init__(self, graph: RelationalGraph, edge_weight: Tensor) -> None:
        self.source, self.target = graph.edge_index.cpu()
        self.edge_type = graph.edge_type.cpu()
        self._num_nodes = graph.num_nodes
        strength = edge_weight.detach().abs().float().cpu()
        self._outgoing = _EdgeIndex(self.source, self.target, strength, graph.num_nodes)
        self._incoming = _EdgeIndex(self.target, self.source, strength, graph.num_nodes)

    def get_outgoing_edges(self, node: int) -> Tensor:
        start, stop = self._outgoing.pointer[node : node + 2].tolist()
        return self._outgoing.order[start:stop]

    def find_paths(
        self, start_nodes: Tensor, start_weights: Tensor, end_node: int, length: int, count: int
    ) -> Tensor:
        """Return the [n <= count, length] edge indices of the strongest paths, in any order.

        Args:
            start_nodes: Where a path may start: usually the history, in flat node indices.
            start_weights: One factor of the product per start node.
            end_node: Where each path ends.
            length: The number of edges, at least 1. No path visits a node twice.
            count: The maximum number of paths.
        """
        no_edges = torch.empty(len(start_nodes), 0, dtype=torch.long)
        forward = _Walks(no_edges, start_nodes.cpu(), start_weights.detach().abs().float().cpu())
        backward = _Walks(no_edges.new_empty(1, 0), torch.tensor([end_node]), torch.ones(1))
        for _ in range(length // 2):
            forward = self._outgoing.extend_walks(forward)
        for _ in range(length - length // 2):
            backward = self._incoming.extend_walks(backward)

        best = torch.zeros(self._num_nodes).scatter_reduce_(
            0, forward.end_node, forward.strength, "amax"
        )
        # The margin replaces the walks that turn out to repeat a node.
        margin = 4 * count
        bound = backward.strength * best[backward.end_node]
        backward = backward.select_walks(_find_largest(bound, margin))
        forward = forward.select_walks(torch.isin(forward.end_node, backward.end_node))
        forward = forward.select_walks(
            _sort_within_groups(forward.end_node, forward.strength, self._num_nodes)
        )
        first = torch.searchsorted(forward.end_node, backward.end_node)
        stop = torch.searchsorted(forward.end_node, backward.end_node, right=True)
        right, left = _expand_ranges(first, (stop - first).clamp(max=margin))

        edges = torch.cat([forward.edges[left], backward.edges[right].flip(1)], dim=1)
        nodes = torch.cat([self.source[edges[:, :1]], self.target[edges]], dim=1)
        is_simple = (nodes.sort(dim=1).values.diff(dim=1) > 0).all(dim=1)
        strength = forward.strength[left] * backward.strength[right] * is_simple
        return edges[_find_largest(strength, count)]


def _find_largest(values: Tensor, count: int) -> Tensor:
    """Return the indices of at most `count` largest positive values."""
    top = values.topk(min(count, len(values)))
    return top.indices[top.values > 0]


def _sort_within_groups(group: Tensor, strength: Tensor, num_groups: int) -> Tensor:
    """Return the order of ascending `group`, then of descending float32 `strength`."""
    # Non-negative floats are ordered like their bit patterns.
    order = compute_sort_order(~strength.view(torch.int32) & (2**31 - 1), 2**31)
    return order[compute_sort_order(group[order], num_groups)]


def _expand_ranges(first: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Return the range index and the value of each element of `range(first, first + length)`."""
    parent = torch.repeat_interleave(length)
    return parent, torch.arange(len(parent)) + (first + length - length.cumsum(0))[parent]
