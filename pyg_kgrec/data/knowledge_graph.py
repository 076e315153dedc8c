"""Collect triples from several sources, and merge linked entities into their items."""

import unicodedata
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from pyg_kgrec.data.limits import MAX_RELATIONS, MAX_ROW_COUNT, check_count
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.schema import NODE_TYPES, EdgeType
from pyg_kgrec.data.vocabulary import (
    Strings,
    concatenate_strings,
    encode_distinct,
    encode_ids,
    find_indices,
)

_ITEM, _ENTITY = NODE_TYPES.index("item"), NODE_TYPES.index("entity")


@dataclass
class KnowledgeGraph:
    """Triples over fixed user and item indices, and entities that are still being added."""

    has_triple_source: bool = False
    entity_ids: list[Strings] = field(default_factory=list)
    entity_labels: list[Strings] = field(default_factory=list)
    # Entity indices refer to the concatenation of `entity_ids`, which may repeat an id.
    edges: list[tuple[EdgeType, np.ndarray]] = field(default_factory=list)

    def add_entities(self, ids: Strings, labels: Strings | None = None) -> int:
        """Append entities, and return the index of the first."""
        offset = sum(map(len, self.entity_ids))
        self.entity_ids.append(ids)
        self.entity_labels.append(pa.repeat("", len(ids)) if labels is None else labels)
        return offset

    def add_triples(
        self,
        source: str,
        triples: tuple[Strings, Strings, Strings],
        link_items: np.ndarray,
        link_entities: Strings,
        report: ReadReport,
    ) -> None:
        """Add (head, relation, tail) columns. Item `link_items[i]` replaces `link_entities[i]`."""
        self.has_triple_source = True
        node_ids, (heads, tails) = encode_ids([triples[0], triples[2]])
        # Unlike an id, a relation name is the same in any padding or Unicode composition.
        spellings, spelling_indices = encode_distinct(triples[1])
        names = [unicodedata.normalize("NFC", name.strip()) for name in spellings.to_pylist()]
        relation_names, (name_indices,) = encode_ids([pa.array(names, pa.string())])
        relations = name_indices[spelling_indices]
        check_count(source, "relations", len(relation_names), MAX_RELATIONS)

        # Each id resolves to its linked items, or else to one entity.
        link_nodes = find_indices(link_entities, node_ids)
        links = np.unique(np.stack([link_nodes, link_items])[:, link_nodes >= 0], axis=1)
        entity_nodes = np.setdiff1d(np.arange(len(node_ids)), links[0], assume_unique=True)
        entities = self.add_entities(node_ids.take(entity_nodes)) + np.arange(len(entity_nodes))
        target_nodes = np.concatenate([links[0], entity_nodes])
        order = np.argsort(target_nodes, kind="stable")
        target_indices = np.concatenate([links[1], entities])[order]
        target_types = np.where(order < links.shape[1], _ITEM, _ENTITY)
        target_counts = np.bincount(target_nodes, minlength=len(node_ids))
        if shared_count := int((target_counts > 1).sum()):
            report.notes.append(
                f"{shared_count:,} entities are linked to several items; each gets the triples."
            )

        triple_count = int((target_counts[heads] * target_counts[tails]).sum())
        check_count(source, "triples, with one copy per linked item,", triple_count, MAX_ROW_COUNT)
        rows, heads = _expand_nodes(heads, target_counts)
        copies, tails = _expand_nodes(tails[rows], target_counts)
        heads, relations = heads[copies], relations[rows[copies]]
        shape = (len(NODE_TYPES), max(len(relation_names), 1), len(NODE_TYPES))
        keys = np.ravel_multi_index((target_types[heads], relations, target_types[tails]), shape)
        order = np.argsort(keys, kind="stable")
        edge_index = np.stack([target_indices[heads[order]], target_indices[tails[order]]])
        distinct_keys, starts = np.unique(keys[order], return_index=True)
        for key, edges in zip(
            distinct_keys, np.split(edge_index, starts[1:], axis=1), strict=False
        ):
            head_type, relation, tail_type = np.unravel_index(key, shape)
            relation_name = relation_names[relation].as_py()
            self.edges.append(
                ((NODE_TYPES[head_type], relation_name, NODE_TYPES[tail_type]), edges)
            )

    def finish_graph(self) -> tuple[pa.Array, np.ndarray, dict[EdgeType, Tensor]]:
        """Return the sorted entity ids, their labels and the triples for `create_hetero_data`."""
        ids, (indices,) = encode_ids([concatenate_strings(self.entity_ids)])
        labels = np.full(len(ids), "", dtype=object)
        labels[indices] = concatenate_strings(self.entity_labels).to_numpy()
        groups: dict[EdgeType, list[Tensor]] = {}
        for edge_type, edges in self.edges:
            sides = zip(edge_type[::2], edges, strict=True)
            rows = [indices[row] if node_type == "entity" else row for node_type, row in sides]
            groups.setdefault(edge_type, []).append(torch.from_numpy(np.stack(rows)))
        return ids, labels, {key: torch.cat(group, dim=1) for key, group in groups.items()}


def _expand_nodes(nodes: np.ndarray, target_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one (row of `nodes`, target) pair per target; targets are grouped by node."""
    counts = target_counts[nodes]
    rows = np.repeat(np.arange(len(nodes)), counts)
    shifts = (np.cumsum(target_counts) - target_counts)[nodes] - (np.cumsum(counts) - counts)
    return rows, np.arange(len(rows)) + shifts[rows]
