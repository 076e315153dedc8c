"""The shared structure of LightGCN and LightKG: a node table, linear layers, and their mean."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.graph import RelationalGraph, invert_sqrt
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.linear_paths import LinearPathFinder
from pyg_kgrec.nn.models.embedding import EmbeddingEncoding
from pyg_kgrec.nn.models.node_table import NodeTableModel
from pyg_kgrec.nn.paths import PathFinder
from pyg_kgrec.nn.sparse import sum_rows

MAX_BATCH_EDGE_SHARE = 0.25


class LinearPropagationModel(NodeTableModel):
    """Embeds a node as the mean of layers 0 to `num_layers` of a linear propagation."""

    new_user_method = "propagated from the history"
    default_hyperparameters = {
        "norm_offset": 3.0,
        "temperature": 0.14,
        "learning_rate": 0.035,
    }
    search_space = {
        "num_layers": [2, 3, 4],
        "learning_rate": [0.02, 0.035, 0.06],
        "temperature": [0.1, 0.14, 0.2, 0.3],
        "norm_offset": [1.0, 3.0, 6.0],
        "weight_decay_scale": [0.3, 1.0, 3.0],
        "user_table_scale": [0.0, 1.0],
    }
    paper_search_space = {**NodeTableModel.paper_search_space, "num_layers": [1, 2, 3, 4]}
    paper_hyperparameters = {"num_layers": 2, "user_table_scale": 1.0}

    num_layers = Hyperparameter(3, minimum=0, maximum=32)
    user_table_scale = Hyperparameter(1.0, minimum=0)

    @property
    def has_kg(self) -> bool:
        return "entity" in self.node_types

    def select_graph(self, graph: CollaborativeGraph) -> CollaborativeGraph:
        """Return the part of `graph` that the model propagates over."""
        return graph if self.has_kg else graph.without_kg

    @abstractmethod
    def get_relation_weights(self) -> Tensor:
        """Return one scalar per directed relation of `select_graph(graph)`."""

    @abstractmethod
    def create_propagation(self, graph: RelationalGraph) -> Callable[[Tensor], Tensor]:
        """Return one layer as a function of `x`."""

    def _compute_first_layer(self) -> Tensor:
        x = self.table_dropout(self.embedding)
        if self.user_table_scale == 1:
            return x
        scale = x.new_ones(x.size(0), 1)
        scale[: self.sizes.num_users].fill_(self.user_table_scale)
        return x * scale

    def compute_layers(self, graph: CollaborativeGraph) -> list[Tensor]:
        """Return layers 0 to `num_layers` of all nodes."""
        layers = [self._compute_first_layer()]
        propagate = self.create_propagation(self.select_graph(graph).relational_graph)
        for _ in range(self.num_layers):
            layers.append(propagate(layers[-1]))
        return layers

    def _sum_layers(self, graph: CollaborativeGraph, x: Tensor, num_layers: int) -> Tensor:
        """Sum layers 0 to `num_layers` by Horner's scheme, which needs no buffer per addition."""
        total = x
        if num_layers > 0:
            propagate = self.create_propagation(self.select_graph(graph).relational_graph)
            for _ in range(num_layers):
                total = propagate(total).add_(x)
        return total

    def compute_embeddings(self, graph: CollaborativeGraph) -> tuple[Tensor, Tensor]:
        total = self._sum_layers(graph, self._compute_first_layer(), self.num_layers)
        num_users, num_items = self.sizes.num_users, self.sizes.num_items
        user, item, _ = total.split([num_users, num_items, len(total) - num_users - num_items])
        return user / (self.num_layers + 1), item / (self.num_layers + 1)

    def compute_batch_embeddings(
        self, graph: CollaborativeGraph, user_index: Tensor, item_index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """On a CPU, run the last layer on the batch's edges alone, if they are few."""
        edges = self.select_graph(graph).relational_graph
        nodes = torch.cat([user_index, item_index + self.sizes.num_users])
        x = self._compute_first_layer()
        if (
            not nodes.is_cpu
            or self.num_layers == 0
            or edges.count_incoming_edges(nodes) > MAX_BATCH_EDGE_SHARE * edges.num_edges
        ):
            rows = self._sum_layers(graph, x, self.num_layers).index_select(0, nodes)
        else:
            total = self._sum_layers(graph, x, self.num_layers - 1)
            rows = edges.propagate_to_targets(total, self.get_relation_weights(), nodes)
            rows = rows + torch.nn.functional.embedding(nodes, x, sparse=True)
        user, item = (rows / (self.num_layers + 1)).split([len(user_index), len(item_index)])
        return user, item

    def compute_history_state(self, graph: CollaborativeGraph) -> Tensor:
        """Return each item's message to a new user, summed over the layers."""
        items = self.sizes.get_node_slice("item")
        graph_part = self.select_graph(graph)
        degree = graph_part.relational_graph.degrees[0][items].clamp(min=1)
        weight = self.get_relation_weights()[graph_part.sizes.num_relations] * degree.rsqrt()
        layers = torch.stack([layer[items] for layer in self.compute_layers(graph)])
        return layers[:-1].sum(0) * weight.unsqueeze(1) / (self.num_layers + 1)

    def embed_histories(self, history_state: Tensor, queries: UserQueries) -> Tensor:
        total = sum_rows(queries.history_pointer, queries.history_item_index, None, history_state)
        return total * invert_sqrt(queries.history_length.to(total.dtype)).unsqueeze(1)

    def create_path_finder(self, encoding: EmbeddingEncoding) -> PathFinder | None:
        """See `ExplainableModel`."""
        return LinearPathFinder(self, encoding) if self.num_layers > 0 else None
