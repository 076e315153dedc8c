"""Convert a user's own `HeteroData` to the schema. See docs/data.md."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import EdgeStorage, NodeStorage

from pyg_kgrec.data.assembly import warn_about_unlinked_items
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.schema import (
    EdgeType,
    contains_sorted,
    create_hetero_data,
    encode_pairs,
    sort_distinct_keys,
)
from pyg_kgrec.errors import InputError


def convert_hetero_data(
    data: HeteroData | Sequence[HeteroData],
    interaction_edge_type: EdgeType,
    *,
    name: str = "dataset",
) -> HeteroData:
    """Convert any `HeteroData` to a collaborative knowledge graph.

    The source and target types of `interaction_edge_type` become `user` and `item`, with their
    index order and `x`. All other node types become `entity`. Inverse edge types are dropped, and
    so are all other edge types between users and items, because they can hold held-out pairs.

    Args:
        data: A graph, or the (training, validation, test) graphs from `RandomLinkSplit`, whose
            split is kept. In a single graph, positive `edge_label_index` pairs that `edge_index`
            lacks become the test part.
        interaction_edge_type: The (user type, relation, item type) to recommend.
        name: Labels results.
    """
    graphs: list[Any] = list(data) if isinstance(data, tuple | list) else [data]
    if len(graphs) not in (1, 3) or not all(isinstance(graph, HeteroData) for graph in graphs):
        raise InputError(
            "data must be a HeteroData, or the three that RandomLinkSplit returns; "
            f"got {type(data).__name__}."
        )
    graph, edge_type = graphs[0], interaction_edge_type
    if any(edge_type not in split_graph.edge_types for split_graph in graphs):
        raise InputError(f"interaction_edge_type {edge_type!r} is not in {graph.edge_types}.")
    user_type, _, item_type = edge_type
    if user_type == item_type:
        raise InputError(f"interaction_edge_type {edge_type!r} must join two different node types.")

    report = ReadReport("hetero_data")
    node_counts = _count_nodes(graph)
    entity_types = sorted(node_counts.keys() - {user_type, item_type})
    groups = {"user": [user_type], "item": [item_type], "entity": entity_types}
    locations = {
        source_type: (node_type, offset)
        for node_type, source_types in groups.items()
        for source_type, offset in zip(
            source_types,
            itertools.accumulate(map(node_counts.__getitem__, source_types), initial=0),
            strict=False,
        )
    }
    stores = dict(graph.node_items())
    nodes = {
        node_type: _merge_node_types(node_type, source_types, stores, node_counts)
        for node_type, source_types in groups.items()
        if source_types
    }
    train, validation, test = _extract_parts(graphs, edge_type, node_counts, report)
    converted = create_hetero_data(
        {node_type: attributes.pop("external_id") for node_type, attributes in nodes.items()},
        train,
        _extract_triples(graph, edge_type, locations, node_counts, report),
        validation_interactions=validation,
        test_interactions=test,
        name=name,
    )
    for node_type, attributes in nodes.items():
        converted[node_type].update(attributes)
    if len(converted.edge_types) > 1:
        warn_about_unlinked_items(converted, report)
    return report.attach_to(converted)


def _count_nodes(graph: HeteroData) -> dict[str, int]:
    """Return the declared size of each node type, or else its largest index plus one."""
    counts = dict.fromkeys(graph.node_types, 0)
    for edge_type, store in graph.edge_items():
        for key in ("edge_index", "edge_label_index", "pos_edge_label_index"):
            if key in store and store[key].numel():
                for node_type, nodes in zip(edge_type[::2], store[key], strict=False):
                    counts[node_type] = max(counts.get(node_type, 0), int(nodes.max()) + 1)
    for node_type, store in graph.node_items():
        if "num_nodes" in store:
            counts[node_type] = int(store["num_nodes"])
        elif keys := [key for key in ("x", "external_id", "node_id") if key in store]:
            counts[node_type] = len(store[keys[0]])
    return {node_type: 0 for edge_type in graph.edge_types for node_type in edge_type[::2]} | counts


def _get_edges(store: EdgeStorage, key: str, node_counts: Mapping[str, int]) -> Tensor:
    edge_type, edges = store._key, store.get(key)
    if not isinstance(edges, Tensor) or edges.is_floating_point() or edges.shape[:-1] != (2,):
        raise InputError(f"data[{edge_type}].{key} must be an integer tensor of shape [2, n].")
    # `stack` also turns an EdgeIndex into a plain tensor.
    edges = torch.stack([edges[0], edges[1]]).detach().cpu().long()
    for node_type, nodes in zip(edge_type[::2], edges, strict=True):
        if ((nodes < 0) | (nodes >= node_counts[node_type])).any():
            raise InputError(
                f"data[{edge_type}].{key} has a {node_type!r} index outside "
                f"[0, {node_counts[node_type]})."
            )
    return edges


def _merge_node_types(
    node_type: str,
    source_types: list[str],
    stores: Mapping[str, NodeStorage],
    node_counts: Mapping[str, int],
) -> dict[str, Any]:
    """Concatenate the attributes of `source_types`. Each type has its own columns of `x`."""
    strings: dict[str, list[str]] = {"external_id": [], "text": [], "label": []}
    blocks = []
    for source_type in source_types:
        store, count = stores.get(source_type, {}), node_counts[source_type]
        ids = store.get("external_id", range(count))
        ids = ids.tolist() if isinstance(ids, Tensor) else ids
        prefix = f"{source_type}:" if node_type == "entity" != source_type else ""
        ids = [f"{prefix}{external_id}" for external_id in ids]
        if not len(ids) == len(set(ids)) == count:
            raise InputError(f"data[{source_type!r}].external_id must hold {count} distinct ids.")
        strings["external_id"] += ids
        for key in ("text", "label"):
            values = store.get(key, ())
            is_text = len(values) == count and all(isinstance(value, str) for value in values)
            strings[key] += list(values) if is_text else [""] * count

        x = torch.as_tensor(store.get("x", torch.empty(count, 0))).detach().cpu().to_dense()
        if len(x) != count or not x.isfinite().all():
            raise InputError(f"data[{source_type!r}].x must have {count} rows of finite values.")
        blocks.append(x.float().unsqueeze(-1).flatten(1))
    attributes: dict[str, Any] = {
        key: np.array(values, dtype=object)
        for key, values in strings.items()
        if any(values) or key == "external_id"
    }
    x = blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)
    return attributes | ({"x": x} if x.size(1) else {})


def _get_labelled_pairs(
    store: EdgeStorage, node_counts: Mapping[str, int]
) -> tuple[Tensor, Tensor]:
    """Return the positive and the negative pairs that `store` has labels for."""
    prefix = "pos_" if "pos_edge_label_index" in store else ""
    key = f"{prefix}edge_label_index"
    pairs = _get_edges(store, key if key in store else "edge_index", node_counts)
    labels = store.get(f"{prefix}edge_label", torch.ones(pairs.size(1))).detach().cpu().flatten()
    if len(labels) != pairs.size(1):
        raise InputError(f"data[{store._key}].{prefix}edge_label must have one value per pair.")
    is_positive = labels > 0
    if key in store and len(labels) and labels.max() > 1 and not labels.is_floating_point():
        # RandomLinkSplit appends its negatives with label 0, and then adds 1 to the other labels.
        positive_count = int(is_positive.sum())
        has_appended_negatives = positive_count < len(labels) and is_positive[:positive_count].all()
        if has_appended_negatives or "neg_edge_label_index" in store:
            is_positive = labels > 1
    return pairs[:, is_positive], pairs[:, ~is_positive]


def _extract_parts(
    graphs: list[HeteroData],
    edge_type: EdgeType,
    node_counts: Mapping[str, int],
    report: ReadReport,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    def remove_pairs(pairs: Tensor, removed_pairs: Tensor) -> Tensor:
        num_items = node_counts[edge_type[2]]
        removed_keys = sort_distinct_keys(encode_pairs(removed_pairs, num_items))
        return pairs[:, ~contains_sorted(removed_keys, encode_pairs(pairs, num_items))]

    store = graphs[0][edge_type]
    edges = _get_edges(store, "edge_index", node_counts)
    positives, negatives = _get_labelled_pairs(store, node_counts)
    train = remove_pairs(edges, remove_pairs(negatives, positives))
    report.add_source(str(edge_type), "interactions", edges.size(1))
    report.add_dropped_rows(str(edge_type), "edge_label is 0", edges.size(1) - train.size(1))
    if len(graphs) == 3:
        train = torch.cat([train, positives], dim=1)
        validation, test = (
            _get_labelled_pairs(graph[edge_type], node_counts)[0] for graph in graphs[1:]
        )
    else:
        validation, test = (
            _get_edges(store, key, node_counts) if key in store else edges[:, :0]
            for key in ("validation_edge_index", "test_edge_index")
        )
        if (held_out := remove_pairs(positives, edges)).numel():
            test = torch.cat([test, held_out], dim=1)
            report.notes.append(
                f"{held_out.size(1):,} positive pairs of edge_label_index are not in edge_index, "
                "and form the test part."
            )
    if train.numel() == 0:
        raise InputError(f"data[{edge_type}] has no positive training edge.")
    return train, validation, test


def _extract_triples(
    graph: HeteroData,
    interaction_edge_type: EdgeType,
    locations: Mapping[str, tuple[str, int]],
    node_counts: Mapping[str, int],
    report: ReadReport,
) -> dict[EdgeType, Tensor]:
    kept_edges: dict[EdgeType, Tensor] = {}
    # The edge sets of the kept types, by head type, tail type and sorted pair keys.
    edge_sets: set[tuple[str, str, bytes]] = set()

    def get_edge_set(head_type: str, tail_type: str, edges: Tensor) -> tuple[str, str, bytes]:
        keys = sort_distinct_keys(encode_pairs(edges, node_counts[tail_type]))
        return head_type, tail_type, keys.numpy().tobytes()

    stores = dict(graph.edge_items())
    for edge_type, store in stores.items():
        if edge_type == interaction_edge_type or len(store) == 0:
            continue
        head_type, relation, tail_type = edge_type
        edges = _get_edges(store, "edge_index", node_counts)
        is_inverse = relation.startswith("rev_") and (tail_type, relation[4:], head_type) in stores
        if head_type != tail_type:
            is_inverse |= get_edge_set(tail_type, head_type, edges.flip(0)) in edge_sets
        if is_inverse:
            report.add_dropped_rows(str(edge_type), "inverse of another edge type", edges.size(1))
        elif {head_type, tail_type} == set(interaction_edge_type[::2]):
            reason = "joins users and items, so it can reveal held-out interactions"
            report.add_dropped_rows(str(edge_type), reason, edges.size(1))
            report.warnings.append(f"Edge type {edge_type} is dropped: it {reason}.")
        else:
            report.add_source(str(edge_type), "triples", edges.size(1))
            kept_edges[edge_type] = edges
            edge_sets.add(get_edge_set(head_type, tail_type, edges))

    triples = {}
    name_counts = Counter(relation for _, relation, _ in kept_edges)
    for edge_type, edges in kept_edges.items():
        (head_type, head_offset), (tail_type, tail_offset) = map(
            locations.__getitem__, edge_type[::2]
        )
        # (movie, has, genre) and (movie, has, actor) are different relations.
        relation = edge_type[1] if name_counts[edge_type[1]] == 1 else " ".join(edge_type)
        relation = stores[edge_type].get("relation_name", relation)
        triples[head_type, relation, tail_type] = edges + torch.tensor(
            [[head_offset], [tail_offset]]
        )
    return triples
