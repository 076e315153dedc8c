"""The training graph in one index space: users, then items, then entities."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import (
    INTERACTION_EDGE_TYPE,
    NODE_TYPES,
    decode_pairs,
    encode_pairs,
    get_triples,
    sort_distinct_keys,
    validate_schema,
)


@dataclass(frozen=True)
class GraphSizes:
    """Sizes of a training graph. `num_relations` includes the interaction and no inverse."""

    num_users: int
    num_items: int
    num_entities: int = 0
    num_relations: int = 1
    num_interactions: int = 0
    num_triples: int = 0

    @property
    def num_nodes(self) -> int:
        return self.num_users + self.num_items + self.num_entities

    @property
    def num_directed_relations(self) -> int:
        return 2 * self.num_relations

    @property
    def num_edges(self) -> int:
        return 2 * (self.num_interactions + self.num_triples)

    def get_node_slice(self, node_type: str) -> slice:
        """Return the flat node indices of `user`, `item` or `entity`."""
        bounds = (0, self.num_users, self.num_users + self.num_items, self.num_nodes)
        index = NODE_TYPES.index(node_type)
        return slice(bounds[index], bounds[index + 1])


@dataclass(frozen=True, eq=False)
class FlatGraph:
    """Training interactions and KG triples. It holds no held-out row.

    Relation 0 is the interaction, from user to item. The inverse of relation `r` is
    `r + sizes.num_relations`.

    Attributes:
        sizes: The node, relation and edge counts.
        interactions: [2, num_interactions] user and item indices, distinct and sorted.
        triples: [3, num_triples] head node, relation and tail node, in flat node indices.
        relation_names: The original name of each relation.
        training_item_mask: [num_items], False for the items that `new-items` holds out. They must
            not serve as negatives.
        features: `x` of the node types that have it.
        texts: `text` of the node types that have it.
    """

    sizes: GraphSizes
    interactions: Tensor
    triples: Tensor
    relation_names: tuple[str, ...]
    training_item_mask: Tensor
    features: Mapping[str, Tensor] = field(default_factory=dict)
    texts: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_edges(cls, sizes: GraphSizes, edge_index: Tensor, edge_type: Tensor | None) -> Self:
        """Invert `edge_index` and `edge_type`. Inverse edges are optional and are ignored."""
        heads, tails = edge_index
        edge_type = torch.zeros_like(heads) if edge_type is None else edge_type
        is_interaction = (edge_type == 0) & (heads < sizes.num_users)
        keys = encode_pairs(edge_index[:, is_interaction], sizes.num_items) - sizes.num_users
        interactions = decode_pairs(sort_distinct_keys(keys), sizes.num_items)
        is_triple = (edge_type > 0) & (edge_type < sizes.num_relations)
        triples = torch.stack([heads, edge_type, tails])[:, is_triple]
        return cls(
            replace(sizes, num_interactions=interactions.size(1), num_triples=triples.size(1)),
            interactions,
            triples,
            tuple(map(str, range(sizes.num_relations))),
            torch.ones(sizes.num_items, dtype=torch.bool, device=heads.device),
        )

    @property
    def device(self) -> torch.device:
        return self.interactions.device

    @cached_property
    def edge_index(self) -> Tensor:
        """[2, num_edges]: interactions, triples, inverse interactions, inverse triples."""
        users, items = self.interactions
        heads = torch.cat([users, self.triples[0]])
        tails = torch.cat([items + self.sizes.num_users, self.triples[2]])
        return torch.cat([heads, tails, tails, heads]).view(2, -1)

    @cached_property
    def edge_type(self) -> Tensor:
        """[num_edges], the directed relation of each column of `edge_index`."""
        relations = torch.cat([torch.zeros_like(self.interactions[0]), self.triples[1]])
        return torch.cat([relations, relations + self.sizes.num_relations])

    def to(self, device: torch.device | str) -> Self:
        return replace(
            self,
            interactions=self.interactions.to(device),
            triples=self.triples.to(device),
            training_item_mask=self.training_item_mask.to(device),
            features={key: x.to(device) for key, x in self.features.items()},
        )


def flatten_graph(data: HeteroData) -> FlatGraph:
    """Flatten the training edges of `data`. Edge types with one relation name share its index."""
    validate_schema(data)
    typed_triples = get_triples(data)
    relation_names = sorted({relation for _, relation, _ in typed_triples})
    relation_indices = {name: index for index, name in enumerate(relation_names, start=1)}
    node_sizes = GraphSizes(*(data[node_type].num_nodes for node_type in NODE_TYPES))

    blocks = [torch.empty(3, 0, dtype=torch.long)]
    for (head_type, relation, tail_type), edge_index in sorted(typed_triples.items()):
        heads = edge_index[0].cpu() + node_sizes.get_node_slice(head_type).start
        tails = edge_index[1].cpu() + node_sizes.get_node_slice(tail_type).start
        blocks.append(
            torch.stack([heads, torch.full_like(heads, relation_indices[relation]), tails])
        )
    triples = torch.cat(blocks, dim=1)

    keys = encode_pairs(data[INTERACTION_EDGE_TYPE].edge_index.cpu(), node_sizes.num_items)
    interactions = decode_pairs(sort_distinct_keys(keys), node_sizes.num_items)
    training_item_mask = torch.ones(node_sizes.num_items, dtype=torch.bool)
    if "test_mask" in data["item"]:
        training_item_mask = ~(data["item"].test_mask | data["item"].validation_mask).cpu()
    stores = data.node_items()
    return FlatGraph(
        sizes=replace(
            node_sizes,
            num_relations=len(relation_names) + 1,
            num_interactions=interactions.size(1),
            num_triples=triples.size(1),
        ),
        interactions=interactions,
        triples=triples,
        relation_names=(INTERACTION_EDGE_TYPE[1], *relation_names),
        training_item_mask=training_item_mask,
        features={key: store.x.detach().float().cpu() for key, store in stores if "x" in store},
        texts={key: store.text for key, store in stores if "text" in store},
    )
