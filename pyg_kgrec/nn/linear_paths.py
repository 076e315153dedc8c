"""Paths of a linear propagation model, such as LightKG. See docs/recommending.md.

A score is a sum over pairs of walks, one into the user and one into the item, of the product of
their edge weights and of the table rows where they start. A path's contribution is the sum of the
terms in which the user's walk covers the first edges of the path, and the item's walk the rest.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.nn.paths import SIMILARITY_RELATION, PathSearch, ScoredPath, merge_paths

if TYPE_CHECKING:
    from pyg_kgrec.nn.models.embedding import EmbeddingEncoding
    from pyg_kgrec.nn.models.linear_propagation import LinearPropagationModel

MAX_PATH_LENGTH = 4
# Per length, the strongest paths by edge weight get an exact contribution.
NUM_CANDIDATES = 128


class LinearPathFinder:
    """The `PathFinder` of a `LinearPropagationModel` with at least one layer."""

    def __init__(self, model: "LinearPropagationModel", encoding: "EmbeddingEncoding") -> None:
        self.model, self.encoding = model, encoding
        graph = model.select_graph(encoding.graph)
        relational, self.sizes = graph.relational_graph, graph.sizes
        relation_weight = model.get_relation_weights().detach()
        # Edge e carries messages forward, and its inverse, half the edges away, carries them back.
        self.forward_weight = (
            relational.normalization * relation_weight[relational.edge_type]
        ).cpu()
        self.backward_weight = self.forward_weight.roll(relational.num_edges // 2)
        strength = torch.maximum(self.forward_weight.abs(), self.backward_weight.abs())
        self.search = PathSearch(relational, strength)
        item_degree = relational.degrees[0][self.sizes.get_node_slice("item")].clamp(min=1)
        self.history_weight = (
            relation_weight[self.sizes.num_relations] * item_degree.rsqrt()
        ).cpu()
        # Entry d sums the walks of at most `num_layers - d` edges into each node.
        self.remaining_sums = (
            torch.stack(model.compute_layers(encoding.graph)).cumsum(0).flip(0).cpu()
        )

    def __call__(self, query: UserQueries, item_index: int, count: int) -> list[ScoredPath]:
        sums, item_node = self.remaining_sums, self.sizes.num_users + item_index
        user_index = int(query.user_index[0])
        if user_index >= 0:
            edges = self.search.get_outgoing_edges(user_index)
            start_nodes, start_relations = self.search.target[edges], self.search.edge_type[edges]
            start_weights = self.backward_weight[edges]
            user = sums[0, user_index]
        else:
            history = query.history_item_index.cpu()
            start_nodes, start_relations = history + self.sizes.num_users, torch.zeros_like(history)
            start_weights = self.history_weight[history] / len(history) ** 0.5
            user = start_weights @ sums[1, start_nodes]
        # The mean over the layers, and cosine similarity, scale each side by one factor.
        served_norm = float(self.model.embed_queries(self.encoding, query).norm())
        served_norm *= float(self.encoding.item_embedding[item_index].norm())
        scale = served_norm / max(float(user.norm()) * float(sums[0, item_node].norm()), 1e-30)

        paths = []
        for length in range(1, min(2 * self.model.num_layers, MAX_PATH_LENGTH)):
            edges = self.search.find_paths(
                start_nodes, start_weights, item_node, length, max(NUM_CANDIDATES, count)
            )
            edges = edges[(self.search.target[edges] != user_index).all(dim=1)]
            row, start = (self.search.source[edges[:, :1]] == start_nodes).nonzero().t()
            edges = edges[row]
            nodes = torch.column_stack([start_nodes[start], self.search.target[edges]])
            relations = torch.column_stack([start_relations[start], self.search.edge_type[edges]])
            contributions = self._compute_contributions(nodes, edges, start_weights[start])
            paths += self._create_paths(nodes, relations, scale * contributions, count)
        if paths := merge_paths(paths, count):
            return paths

        # Without a connecting path, report the part of the score that each neighbour carries.
        contributions = start_weights * (sums[1, start_nodes] @ sums[0, item_node])
        contributions *= scale * (start_nodes != item_node)
        nodes = F.pad(start_nodes.unsqueeze(1), (0, 1), value=item_node)
        relations = F.pad(start_relations.unsqueeze(1), (0, 1), value=SIMILARITY_RELATION)
        return self._create_paths(nodes, relations, contributions, count)

    def _compute_contributions(self, nodes: Tensor, edges: Tensor, start_weights: Tensor) -> Tensor:
        """Sum over the position at which the user's walk leaves the path."""
        length, num_layers = edges.size(1), self.model.num_layers
        prefix = torch.column_stack([start_weights, self.backward_weight[edges]]).cumprod(1)
        suffix = F.pad(self.forward_weight[edges].flip(1).cumprod(1).flip(1), (0, 1), value=1)

        def sum_walks(weight: Tensor, position: int, depth: int) -> Tensor:
            """Sum the walks that follow the path for `depth` edges, as far as `position`."""
            if depth > num_layers or position > length:
                return torch.zeros(1, 1)
            return weight[:, position, None] * self.remaining_sums[depth, nodes[:, position]]

        total = torch.zeros(len(nodes))
        for position in range(length + 1):
            user = sum_walks(prefix, position, position + 1) - sum_walks(
                prefix, position + 1, position + 2
            )
            total += (user * sum_walks(suffix, position, length - position)).sum(1)
        return total

    def _create_paths(
        self, nodes: Tensor, relations: Tensor, contributions: Tensor, count: int
    ) -> list[ScoredPath]:
        top = contributions.topk(min(count, len(contributions)))
        # A model without the KG numbers the inverse interaction differently from the full graph.
        offset = self.encoding.graph.sizes.num_relations - self.sizes.num_relations
        relations = relations + offset * (relations >= self.sizes.num_relations)
        rows = zip(
            nodes[top.indices].tolist(),
            relations[top.indices].tolist(),
            top.values.tolist(),
            strict=True,
        )
        return [ScoredPath(tuple(node), tuple(relation), value) for node, relation, value in rows]
