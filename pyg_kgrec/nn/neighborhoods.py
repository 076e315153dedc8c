"""The graph that SimpleRec propagates over, and sampled neighbourhoods in it."""

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.features.node_features import select_content_triples
from pyg_kgrec.nn.features.spectral import find_neighbor_pairs
from pyg_kgrec.nn.graph import RelationalGraph


class PropagationGraph:
    """Users, items and the kept entities, with the interactions and the triples among them.

    Edges are ordered as in `FlatGraph.edge_index`. Triples that involve a user are left out, so a
    known and a new user with equal histories get equal embeddings.

    Attributes:
        feature_rows: The `NodeFeatures` row of each node after the users.
        history_relation: The relation of the edges from items to users.
    """

    def __init__(
        self, graph: CollaborativeGraph, use_kg: bool, use_relations: bool, min_entity_degree: int
    ) -> None:
        sizes = graph.sizes
        triples = select_content_triples(graph.flat) if use_kg else graph.triples[:, :0]
        num_rows = sizes.num_items + sizes.num_entities
        degree = torch.bincount(find_neighbor_pairs(triples, num_rows)[0], minlength=num_rows)
        is_kept = degree >= min_entity_degree
        is_kept[: sizes.num_items] = True
        triples = triples[:, is_kept[triples[::2]].all(0)]
        node_index = is_kept.cumsum(0) + (sizes.num_users - 1)
        users, items = graph.interactions
        edges = torch.stack([users, items + sizes.num_users])
        edges = torch.cat([edges, node_index[triples[::2]]], dim=1)
        relations = torch.cat([torch.zeros_like(users), triples[1]])
        self.history_relation = (sizes.num_relations if use_kg else 1) * use_relations
        self.feature_rows = is_kept.nonzero().flatten()
        self.num_triples = triples.size(1)
        self.relational_graph = RelationalGraph(
            torch.cat([edges, edges.flip(0)], dim=1),
            torch.cat([relations, relations + self.history_relation]) * use_relations,
            sizes.num_users + self.feature_rows.numel(),
        )

    def compute_edge_mask(self, graph: CollaborativeGraph) -> Tensor:
        """Return [num_edges] floats, 0 on both directions of each masked interaction."""
        weight = graph.interaction_weight
        return torch.cat([weight, weight.new_ones(self.num_triples)] * 2)

    def compute_degree(self, edge_mask: Tensor) -> Tensor:
        """Return each node's number of visible incoming edges."""
        edges = self.relational_graph
        degree = edge_mask.new_zeros(edges.num_nodes)
        return degree.scatter_add_(0, edges.edge_index[1], edge_mask.detach())

    def sample_layers(
        self, seeds: Tensor, edge_mask: Tensor, fanouts: list[int], generator: torch.Generator
    ) -> list[Tensor]:
        """Return, from the first layer to the last, the edges that the outputs at `seeds` use.

        A node's incoming edges are divided into `fanout` strata of equal size, and one edge is
        drawn from each. Drawn edges that are masked are dropped.
        """
        structure = self.relational_graph.structure
        layout = structure.pattern.get_layout()
        nodes, layers = seeds.unique(), []
        for fanout in fanouts:
            start = layout.pointer[nodes].long().unsqueeze(1)
            degree = layout.pointer[nodes + 1].unsqueeze(1) - start
            bounds = start + torch.arange(fanout + 1, device=nodes.device) * degree // fanout
            width = bounds.diff()
            first, width = bounds[:, :-1][width > 0], width[width > 0]
            draws = torch.randint(2**62, width.shape, generator=generator, device=nodes.device)
            edges = layout.order[first + draws % width].long()
            layers.append(edges[edge_mask[edges] != 0])
            nodes = torch.cat([nodes, structure.source[layers[-1]]]).unique()
        return layers[::-1]


@cache_per_graph
def get_propagation_graph(
    graph: CollaborativeGraph, use_kg: bool, use_relations: bool, min_entity_degree: int
) -> PropagationGraph:
    """Return the `PropagationGraph` of an unmasked graph, which all fits on that graph share."""
    return PropagationGraph(graph, use_kg, use_relations, min_entity_degree)
