"""Evaluation protocols and training ratios. See docs/protocols.md."""

import copy
import itertools

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import (
    INTERACTION_EDGE_TYPE,
    INTERACTION_KEYS,
    get_interaction_parts,
    merge_interactions,
    validate_schema,
)
from pyg_kgrec.errors import InputError
from pyg_kgrec.settings import (
    FULL_TRAIN_RATIO,
    EvaluationProtocol,
    parse_protocol,
    validate_seed,
    validate_train_ratio,
)

MAX_DRAWN_VALIDATION_ROWS = 25_000


def split_interactions(
    data: HeteroData,
    protocol: str = EvaluationProtocol.TRANSDUCTIVE,
    train_ratio: float = FULL_TRAIN_RATIO,
    seed: int = 0,
    *,
    split_seed: int = 0,
    shares: tuple[float, float, float] = (0.7, 0.1, 0.2),
) -> HeteroData:
    """Return a shallow copy of `data` whose `edge_index` holds the kept training rows only.

    Args:
        data: A dataset, split or not.
        protocol: `transductive` keeps the parts that `data` has and draws the missing ones.
            `new-users` and `new-items` merge all parts, and set `validation_mask` and `test_mask`
            on the new nodes. `new-users` stores their histories as `history_edge_index`.
        train_ratio: Keeps `train_ratio / 0.8` of the training rows.
        seed: Selects those rows. For one seed, a lower ratio keeps a subset of a higher one.
        split_seed: Selects the held-out rows. It is separate from `seed`, so that rows which
            select hyperparameters under one seed are never test rows under another.
        shares: The training, validation and test shares of the users or items, under
            `new-users` and `new-items`. They may sum to less than 1.
    """
    validate_schema(data)
    protocol = parse_protocol(protocol)
    validate_train_ratio(train_ratio)
    validate_seed(seed)
    if min(shares) <= 0 or sum(shares) > 1 + 1e-9:
        raise InputError(f"shares must be positive and sum to at most 1, got {shares}.")

    rng = np.random.default_rng([split_seed, 0])
    split = copy.copy(data)
    _clear_protocol_attributes(split)
    if protocol is EvaluationProtocol.TRANSDUCTIVE:
        parts = _split_rows(get_interaction_parts(data), rng)
    elif protocol is EvaluationProtocol.NEW_USERS:
        parts = _split_users(split, merge_interactions(data), shares, rng)
    else:
        parts = _split_items(split, merge_interactions(data), shares, rng)

    if train_ratio < FULL_TRAIN_RATIO:
        row_count = parts["edge_index"].size(1)
        order = np.random.default_rng([seed, 1]).permutation(row_count)
        kept_count = max(round(row_count * train_ratio / FULL_TRAIN_RATIO), 1)
        parts["edge_index"] = parts["edge_index"][:, torch.from_numpy(np.sort(order[:kept_count]))]
    split[INTERACTION_EDGE_TYPE].update(parts)
    split.protocol = str(protocol)
    return split


def merge_splits(data: HeteroData) -> HeteroData:
    """Return a shallow copy of `data` in which every interaction is a training row."""
    merged = copy.copy(data)
    _clear_protocol_attributes(merged)
    store = merged[INTERACTION_EDGE_TYPE]
    store.edge_index = merge_interactions(data)
    store.validation_edge_index = store.test_edge_index = store.edge_index[:, :0]
    return merged


def _clear_protocol_attributes(data: HeteroData) -> None:
    for store in data.stores:
        for key in ("protocol", "history_edge_index", "validation_mask", "test_mask"):
            store.pop(key, None)


def _rank_rows_randomly(user_index: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return each row's rank in a random order of its user's rows, and that user's row count."""
    users = user_index.numpy()
    order = np.argsort((users << 31) | rng.integers(2**31, size=len(users)), kind="stable")
    counts = np.bincount(users)
    rank = np.empty_like(users)
    rank[order] = np.arange(len(users)) - (np.cumsum(counts) - counts)[users[order]]
    return torch.from_numpy(rank), torch.from_numpy(counts[users])


def _split_rows(parts: dict[str, Tensor], rng: np.random.Generator) -> dict[str, Tensor]:
    train, validation, test = (
        parts[key] for key in ("edge_index", "validation_edge_index", "test_edge_index")
    )
    if "history_edge_index" in parts:
        train = torch.cat([train, parts["history_edge_index"]], dim=1)
    if test.numel() == 0:
        rank, row_count = _rank_rows_randomly(train[0], rng)
        tenth = (row_count // 10).clamp(min=1)
        num_test = tenth * (row_count >= 2)
        num_held_out = num_test + tenth * (row_count >= 3) * (validation.numel() == 0)
        test = train[:, rank < num_test]
        if validation.numel() == 0:
            validation = train[:, (rank >= num_test) & (rank < num_held_out)]
        train = train[:, rank >= num_held_out]
    elif validation.numel() == 0:
        # Rank 0 always trains, so that no user loses the whole history.
        candidates = _rank_rows_randomly(train[0], rng)[0].nonzero().flatten().numpy()
        num_drawn = min(train.size(1) // 10, MAX_DRAWN_VALIDATION_ROWS)
        is_held_out = torch.zeros(train.size(1), dtype=torch.bool)
        is_held_out[rng.permutation(candidates)[:num_drawn]] = True
        train, validation = train[:, ~is_held_out], train[:, is_held_out]
    return {"edge_index": train, "validation_edge_index": validation, "test_edge_index": test}


def _partition_nodes(
    split: HeteroData,
    node_type: str,
    is_eligible: Tensor,
    shares: tuple[float, float, float],
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return training, validation and test masks. The first is independent of the test share."""
    order = torch.from_numpy(rng.permutation(is_eligible.nonzero().flatten().numpy()))
    bounds = [round(share * len(order)) for share in np.cumsum([0, *shares])]
    if len(set(bounds)) < 4:
        raise InputError(
            f"Cannot divide {len(order)} eligible {node_type}s into non-empty training, validation "
            f"and test parts with shares {shares}."
        )
    train, validation, test = (
        torch.zeros_like(is_eligible).index_fill_(0, order[start:stop], True)
        for start, stop in itertools.pairwise(bounds)
    )
    split[node_type].validation_mask, split[node_type].test_mask = validation, test
    return train | ~is_eligible, validation, test


def _split_users(
    split: HeteroData, rows: Tensor, shares: tuple[float, float, float], rng: np.random.Generator
) -> dict[str, Tensor]:
    is_eligible = torch.bincount(rows[0], minlength=split["user"].num_nodes) >= 2
    masks = _partition_nodes(split, "user", is_eligible, shares, rng)
    train, validation, test = (mask[rows[0]] for mask in masks)
    rank, row_count = _rank_rows_randomly(rows[0], rng)
    is_held_out = rank < (row_count // 5).clamp(min=1)
    return {
        "edge_index": rows[:, train],
        "validation_edge_index": rows[:, validation & is_held_out],
        "test_edge_index": rows[:, test & is_held_out],
        "history_edge_index": rows[:, (validation | test) & ~is_held_out],
    }


def _split_items(
    split: HeteroData, rows: Tensor, shares: tuple[float, float, float], rng: np.random.Generator
) -> dict[str, Tensor]:
    is_eligible = torch.ones(split["item"].num_nodes, dtype=torch.bool)
    masks = _partition_nodes(split, "item", is_eligible, shares, rng)
    return {key: rows[:, mask[rows[1]]] for key, mask in zip(INTERACTION_KEYS, masks, strict=False)}
