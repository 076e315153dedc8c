"""Caches of prepared graphs, and of values derived from them."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyg_kgrec.nn.graph import RelationalGraph


class GraphCache:
    """Holds a layer's last `RelationalGraph`. A pickled or deep-copied cache is empty.

    A hit requires equal content, because neither `data_ptr` nor `_version` detects every write.
    """

    # The graph that any layer used last, so that a stack of layers prepares its input once.
    _shared_graph: ClassVar[Callable[[], RelationalGraph | None]] = lambda: None

    def __init__(self) -> None:
        self.graph: RelationalGraph | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GraphCache, ()

    def get_graph(
        self, edge_index: Tensor, edge_type: Tensor, num_nodes: int, num_relations: int
    ) -> RelationalGraph:
        own_graph, shared_graph = self.graph, GraphCache._shared_graph()
        for graph in (own_graph, None if shared_graph is own_graph else shared_graph):
            if (
                graph is not None
                and (graph.num_nodes, graph.num_relations) == (num_nodes, num_relations)
                and _has_equal_indices(graph.edge_index, edge_index)
                and _has_equal_indices(graph.edge_type, edge_type)
            ):
                break
        else:
            graph = RelationalGraph(edge_index, edge_type, num_nodes, num_relations)
        self.graph, GraphCache._shared_graph = graph, weakref.ref(graph)
        return graph


def _has_equal_indices(stored: Tensor, given: Tensor) -> bool:
    return (
        stored.device == given.device
        and not (given.is_floating_point() or given.dtype == torch.bool)
        and torch.equal(stored, given)
    )


def cache_per_graph[T](function: Callable[..., T]) -> Callable[..., T]:
    """Memoise `function(graph, *hashable_arguments)` for the lifetime of `graph`.

    The result must not refer to `graph`, and must not depend on a parameter.
    """
    results: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], T]] = weakref.WeakKeyDictionary()

    @wraps(function)
    def get_result(graph: Any, *arguments: Any) -> T:
        graph_results = results.setdefault(graph, {})
        if arguments not in graph_results:
            with torch.inference_mode(False):
                graph_results[arguments] = function(graph, *arguments)
        return graph_results[arguments]

    return get_result
