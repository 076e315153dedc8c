"""The `HeteroData` schema that every reader produces. See docs/data.md."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.errors import InputError

NODE_TYPES = ("user", "item", "entity")
INTERACTION_EDGE_TYPE = ("user", "interacts", "item")
# Attributes of the interaction store. `history_edge_index` exists under `new-users` only.
INTERACTION_KEYS = (
    "edge_index",
    "validation_edge_index",
    "test_edge_index",
    "history_edge_index",
)

type EdgeType = tuple[str, str, str]
type EvaluationPart = Literal["validation", "test"]


def encode_pairs(edge_index: Tensor, num_columns: int) -> Tensor:
    """Return one int64 key per (row, column) pair, ordered by row, then by column."""
    return edge_index[0].long() * num_columns + edge_index[1]


def decode_pairs(keys: Tensor, num_columns: int) -> Tensor:
    """Invert `encode_pairs`."""
    rows = keys // max(num_columns, 1)
    return torch.stack([rows, keys - rows * num_columns])


def has_numpy_view(tensor: Tensor) -> bool:
    """Return whether `tensor.numpy()` works: on a CPU, and outside `torch.func` transforms."""
    return tensor.is_cpu and not torch._C._are_functorch_transforms_active()


def sort_distinct_keys(keys: Tensor) -> Tensor:
    """Return the distinct values in ascending order."""
    if not has_numpy_view(keys):
        return keys.unique()
    # NumPy's vectorised sort is several times faster than torch.unique.
    return torch.from_numpy(np.sort(keys.numpy())).unique_consecutive()


def create_hetero_data(
    external_ids: Mapping[str, Sequence[str] | np.ndarray],
    interactions: Tensor,
    triples: Mapping[EdgeType, Tensor] | None = None,
    *,
    validation_interactions: Tensor | None = None,
    test_interactions: Tensor | None = None,
    name: str = "",
) -> HeteroData:
    """Assemble the schema from row indices.

    Edges are sorted and deduplicated. A pair that occurs in several parts is kept in the first of
    training, validation and test.

    Args:
        external_ids: The ids of each node type. A missing node type has no nodes.
        interactions: The [2, n] user and item indices: the training part, or all unsplit rows.
        triples: The [2, n] edges per (head type, original relation name, tail type).
        validation_interactions: The validation part, if the source has one.
        test_interactions: The test part, if the source has one.
        name: Labels results and selects published presets.
    """
    data = HeteroData()
    data.dataset_name = name
    for node_type in NODE_TYPES:
        ids = np.asarray(external_ids.get(node_type, ()), dtype=object)
        data[node_type].num_nodes = len(ids)
        data[node_type].external_id = ids

    num_items = data["item"].num_nodes
    earlier_parts: list[Tensor] = []
    parts = (interactions, validation_interactions, test_interactions)
    for key, part in zip(INTERACTION_KEYS, parts, strict=False):
        keys = torch.empty(0, dtype=torch.long)
        if part is not None:
            keys = sort_distinct_keys(encode_pairs(part, num_items))
            for earlier_keys in earlier_parts:
                keys = keys[~contains_sorted(earlier_keys, keys)]
        earlier_parts.append(keys)
        data[INTERACTION_EDGE_TYPE][key] = decode_pairs(keys, num_items)

    triples = {key: edges for key, edges in sorted((triples or {}).items()) if edges.numel()}
    identifiers = _create_relation_identifiers([relation for _, relation, _ in triples])
    for (head_type, relation, tail_type), edge_index in triples.items():
        num_tails = data[tail_type].num_nodes
        store = data[head_type, identifiers[relation], tail_type]
        keys = sort_distinct_keys(encode_pairs(edge_index, num_tails))
        store.edge_index = decode_pairs(keys, num_tails)
        store.relation_name = relation
    return data


def contains_sorted(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """Return whether each of `keys` occurs in the ascending `sorted_keys`."""
    if sorted_keys.numel() == 0:
        return torch.zeros_like(keys, dtype=torch.bool)
    index = torch.searchsorted(sorted_keys, keys).clamp_(max=sorted_keys.numel() - 1)
    return sorted_keys[index] == keys


def _create_relation_identifiers(relations: Sequence[str]) -> dict[str, str]:
    """Map relation names to distinct identifiers that `HeteroConv` and `to_hetero` accept."""
    identifiers = {}
    used_identifiers = {INTERACTION_EDGE_TYPE[1]}
    for relation in sorted(set(relations)):
        stem = re.sub(r"[^0-9A-Za-z]+", "_", relation).strip("_")
        stem = stem if stem[:1].isalpha() else f"relation_{stem}".rstrip("_")
        identifier, suffix = stem, len(used_identifiers)
        while identifier in used_identifiers:
            identifier, suffix = f"{stem}_{suffix}", suffix + 1
        used_identifiers.add(identifier)
        identifiers[relation] = identifier
    return identifiers


def validate_schema(data: object) -> None:
    """Raise `InputError` unless `data` is a `HeteroData` in this schema, with an interaction."""
    if not (
        isinstance(data, HeteroData)
        and set(data.node_types) == set(NODE_TYPES)
        and INTERACTION_EDGE_TYPE in data.edge_types
        and all("external_id" in store for store in data.node_stores)
        and all(key in data[INTERACTION_EDGE_TYPE] for key in INTERACTION_KEYS[:3])
    ):
        raise InputError(
            "data must be a HeteroData from load_dataset, build_dataset or convert_hetero_data, "
            f"got {type(data).__name__} without that schema."
        )
    if data[INTERACTION_EDGE_TYPE].edge_index.numel() == 0:
        raise InputError("data has no training interactions.")


def get_triples(data: HeteroData) -> dict[EdgeType, Tensor]:
    """Return the KG edges per (head type, original relation name, tail type)."""
    return {
        (edge_type[0], store.get("relation_name", edge_type[1]), edge_type[2]): store.edge_index
        for edge_type, store in data.edge_items()
        if edge_type != INTERACTION_EDGE_TYPE
    }


def get_interaction_parts(data: HeteroData) -> dict[str, Tensor]:
    """Return the interaction tensors that `data` holds, by attribute name."""
    store = data[INTERACTION_EDGE_TYPE]
    return {key: store[key] for key in INTERACTION_KEYS if key in store}


def merge_interactions(data: HeteroData) -> Tensor:
    """Return the interactions of all parts, sorted by user, then by item."""
    num_items = data["item"].num_nodes
    edge_index = torch.cat(list(get_interaction_parts(data).values()), dim=1)
    return decode_pairs(sort_distinct_keys(encode_pairs(edge_index, num_items)), num_items)


def compute_dataset_hash(data: HeteroData) -> str:
    """Return a SHA-256 digest of the ids, features, texts, interactions and triples."""
    digest = hashlib.sha256()
    arrays: dict[Any, Any] = {
        **get_interaction_parts(data),
        **dict(sorted(get_triples(data).items())),
    }
    for node_type in NODE_TYPES:
        store = data[node_type]
        arrays |= {
            (node_type, key): store[key] for key in ("external_id", "text", "x") if key in store
        }
    for key, array in arrays.items():
        digest.update(repr((key, tuple(array.shape))).encode())
        if isinstance(array, Tensor):
            digest.update(array.detach().cpu().contiguous().numpy().reshape(-1).view(np.uint8))
        else:
            digest.update("\0".join(array).encode())
    return digest.hexdigest()


def describe_dataset(data: HeteroData) -> dict[str, Any]:
    """Return the counts that `pyg-kgrec describe` prints."""
    triples = get_triples(data)
    parts = get_interaction_parts(data)
    return {
        "name": getattr(data, "dataset_name", ""),
        "synthetic": getattr(data, "synthetic", False),
        "num_users": data["user"].num_nodes,
        "num_items": data["item"].num_nodes,
        "num_entities": data["entity"].num_nodes,
        "num_relations": len({relation for _, relation, _ in triples}),
        "num_triples": sum(edge_index.size(1) for edge_index in triples.values()),
        "num_interactions": sum(edge_index.size(1) for edge_index in parts.values()),
        "num_train_interactions": parts["edge_index"].size(1),
        "num_validation_interactions": parts["validation_edge_index"].size(1),
        "num_test_interactions": parts["test_edge_index"].size(1),
        "dataset_hash": compute_dataset_hash(data),
    }
