"""What a model sees: the collaborative training graph, and user queries."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.flatten import FlatGraph, GraphSizes, flatten_graph
from pyg_kgrec.data.schema import contains_sorted, decode_pairs, encode_pairs, sort_distinct_keys
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.sparse import (
    SparseMatrix,
    SparsePattern,
    cached_tensors,
    compute_pointer,
    select_csr_rows,
)


@dataclass(frozen=True)
class UserQueries:
    """Users to score, with their histories in CSR form.

    Attributes:
        user_index: [num_queries], -1 for a user that is not in the training graph.
        history_pointer: [num_queries + 1] offsets into `history_item_index`.
        history_item_index: The items of all histories, concatenated.
    """

    user_index: Tensor
    history_pointer: Tensor
    history_item_index: Tensor

    @classmethod
    def from_pairs(cls, user_index: Tensor, pairs: Tensor, num_items: int) -> Self:
        """Build queries from [2, n] (query position, item index) pairs in any order."""
        rows, items = decode_pairs(sort_distinct_keys(encode_pairs(pairs, num_items)), num_items)
        return cls(user_index, compute_pointer(rows, user_index.numel()), items)

    def __len__(self) -> int:
        return self.user_index.numel()

    @cached_property
    def history_length(self) -> Tensor:
        return self.history_pointer.diff()

    @cached_property
    def history_row(self) -> Tensor:
        """The query position of each entry of `history_item_index`."""
        entry_count = self.history_item_index.numel()
        return torch.repeat_interleave(self.history_length, output_size=entry_count)

    def slice_queries(self, start: int, stop: int) -> Self:
        if start == 0 and stop >= len(self):
            return self
        pointer = self.history_pointer[start : stop + 1]
        first, last = int(pointer[0]), int(pointer[-1])
        items = self.history_item_index[first:last]
        return type(self)(self.user_index[start:stop], pointer - first, items)

    def select_queries(self, index: Tensor) -> Self:
        pointer, entries = select_csr_rows(self.history_pointer, index)
        return type(self)(self.user_index[index], pointer, self.history_item_index[entries])


class CollaborativeGraph:
    """The training graph with its prepared sparse structures, all built on first use.

    `mask_interactions` returns a view without some interactions. Every property honours the mask,
    except `interactions`, `flat` and `user_queries`, which always list all training rows.
    """

    def __init__(self, flat: FlatGraph) -> None:
        self.flat = flat
        self.sizes: GraphSizes = flat.sizes
        self.device = flat.device
        self.interactions = flat.interactions
        self.triples = flat.triples
        self.interaction_mask: Tensor | None = None
        self._parent: CollaborativeGraph | None = None

    @classmethod
    def from_hetero_data(cls, data: HeteroData, device: torch.device | str = "cpu") -> Self:
        return cls(flatten_graph(data).to(device))

    def mask_interactions(self, interaction_mask: Tensor) -> Self:
        """Return a view without the interactions whose [num_interactions] float mask is 0."""
        view = type(self)(self.flat)
        view._parent = self.unmasked
        view.interaction_mask = interaction_mask * self.interaction_weight
        return view

    @property
    def unmasked(self) -> "CollaborativeGraph":
        return self._parent or self

    @cached_tensors
    def interaction_weight(self) -> Tensor:
        """[num_interactions], 1 for a visible interaction and 0 for a masked one."""
        if self.interaction_mask is not None:
            return self.interaction_mask
        return torch.ones(self.sizes.num_interactions, device=self.device)

    @cached_tensors
    def interaction_pattern(self) -> SparsePattern:
        if self._parent is not None:
            return self._parent.interaction_pattern
        users, items = self.interactions
        return SparsePattern(users, items, (self.sizes.num_users, self.sizes.num_items))

    @cached_tensors
    def interaction_matrix(self) -> SparseMatrix:
        """The binary [num_users, num_items] matrix."""
        return SparseMatrix(self.interaction_pattern, self.interaction_weight)

    def sum_by_user(self, values: Tensor) -> Tensor:
        """Sum one value per interaction into one per user."""
        return values.new_zeros(self.sizes.num_users).scatter_add(0, self.interactions[0], values)

    def sum_by_item(self, values: Tensor) -> Tensor:
        """Sum one value per interaction into one per item."""
        return values.new_zeros(self.sizes.num_items).scatter_add(0, self.interactions[1], values)

    @cached_tensors
    def history_length(self) -> Tensor:
        """[num_users] interaction counts, as floats."""
        return self.sum_by_user(self.interaction_weight)

    @cached_tensors
    def item_popularity(self) -> Tensor:
        """[num_items] interaction counts, as floats."""
        return self.sum_by_item(self.interaction_weight)

    @cached_tensors
    def user_queries(self) -> UserQueries:
        """One query per user, with the training history."""
        user_index = torch.arange(self.sizes.num_users, device=self.device)
        users, items = self.interactions
        return UserQueries(user_index, compute_pointer(users, self.sizes.num_users), items)

    @cached_tensors
    def without_kg(self) -> "CollaborativeGraph":
        """The graph of users, items and interactions only."""
        if self._parent is not None:
            return self._parent.without_kg.mask_interactions(self.interaction_weight)
        sizes = replace(self.sizes, num_entities=0, num_relations=1, num_triples=0)
        names = self.flat.relation_names[:1]
        return CollaborativeGraph(
            replace(self.flat, sizes=sizes, triples=self.triples[:, :0], relation_names=names)
        )

    @cached_tensors
    def relational_graph(self) -> RelationalGraph:
        """All edges and their inverses, in the order of `flat.edge_index`."""
        sizes = self.sizes
        if self._parent is None:
            flat = self.flat
            return RelationalGraph(
                flat.edge_index, flat.edge_type, sizes.num_nodes, sizes.num_directed_relations
            )
        full_graph = self._parent.relational_graph
        weight = self.interaction_weight
        edge_mask = torch.cat([weight, weight.new_ones(sizes.num_triples)] * 2)
        removed = (1 - weight.detach()) * self._parent._is_only_edge
        removed_degree = torch.cat(
            [
                self.sum_by_user(removed),
                self.sum_by_item(removed),
                weight.new_zeros(sizes.num_entities),
            ]
        )
        return full_graph.mask_edges(edge_mask, full_graph.degrees[0] - removed_degree)

    @cached_tensors
    def _is_only_edge(self) -> Tensor:
        """Whether no triple joins an interaction's nodes, so masking it lowers their degrees."""
        num_nodes = self.sizes.num_nodes
        triple_keys = encode_pairs(self.triples[::2].sort(dim=0).values, num_nodes)
        interaction_keys = encode_pairs(self.interactions, num_nodes) + self.sizes.num_users
        return (~contains_sorted(sort_distinct_keys(triple_keys), interaction_keys)).float()

    @cached_tensors
    def edge_index(self) -> Tensor:
        """The visible edges and their inverses, for PyG's own layers."""
        return self._select_visible_edges(self.relational_graph.edge_index)

    @cached_tensors
    def edge_type(self) -> Tensor:
        """The directed relation of each column of `edge_index`."""
        return self._select_visible_edges(self.relational_graph.edge_type)

    def _select_visible_edges(self, tensor: Tensor) -> Tensor:
        edge_mask = self.relational_graph.edge_mask
        return tensor if edge_mask is None else tensor[..., edge_mask != 0]
