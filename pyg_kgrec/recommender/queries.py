"""Translate user ids, histories and item filters to indices."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.recommender.vocabulary import ExternalIds, Vocabulary, parse_ids

type UserHistories = Mapping[str, ExternalIds] | Mapping[int, ExternalIds]

UNKNOWN_USER_POLICIES = ("popular", "skip", "error")


def warn_caller(message: str) -> None:
    """Emit a `DataWarning` at the first frame outside this package."""
    warnings.warn(message, DataWarning, skip_file_prefixes=(str(Path(__file__).parent),))


class HistoryTable:
    """The items of each user. Index -1 selects an empty history."""

    def __init__(self, interactions: Tensor, num_users: int) -> None:
        users, self._items = interactions.cpu().numpy()
        self._device = interactions.device
        self._lengths = np.bincount(users, minlength=num_users + 1)
        self._starts = self._lengths.cumsum() - self._lengths

    def select_queries(self, user_index: np.ndarray) -> UserQueries:
        # NumPy, because a request for one user is dominated by the overhead per operation.
        lengths = self._lengths[user_index]
        pointer = np.zeros(len(user_index) + 1, dtype=np.int64)
        lengths.cumsum(out=pointer[1:])
        entries = (self._starts[user_index] - pointer[:-1]).repeat(lengths) + np.arange(pointer[-1])
        arrays = (user_index, pointer, self._items[entries])
        return UserQueries(*(torch.from_numpy(array).to(self._device) for array in arrays))


def resolve_users(
    users: Vocabulary, user_ids: Sequence[str], unknown_users: str
) -> tuple[Sequence[str], np.ndarray]:
    """Apply the policy `unknown_users`, and return the ids to serve and their indices, or -1."""
    if unknown_users == "error":
        return user_ids, users.require_indices(user_ids, "user_ids")
    indices = users.find_indices(user_ids)
    if (indices >= 0).all():
        return user_ids, indices
    outcome = "skipped" if unknown_users == "skip" else "served popular items"
    message = f"user_ids has {users.describe_unknown_ids(user_ids, indices)}; {outcome}."
    warn_caller(message)
    if unknown_users == "popular":
        return user_ids, indices
    return list(itertools.compress(user_ids, indices >= 0)), indices[indices >= 0]


def resolve_histories(
    items: Vocabulary, user_histories: UserHistories, device: torch.device
) -> tuple[list[str], UserQueries]:
    """Return the ids and the queries of new users. Unknown items are dropped with a warning."""
    if isinstance(user_histories, pd.Series):
        user_histories = user_histories.to_dict()
    if not isinstance(user_histories, Mapping):
        raise InputError(
            "user_histories must map user ids to lists of item ids, "
            f"got {type(user_histories).__name__}."
        )
    user_ids = parse_ids(user_histories.keys(), "user_histories")
    histories = [parse_ids(history, "user_histories") for history in user_histories.values()]
    item_ids = list(itertools.chain.from_iterable(histories))
    lengths = np.array([len(history) for history in histories], dtype=np.int64)
    pairs = np.stack([np.arange(len(user_ids)).repeat(lengths), items.find_indices(item_ids)])
    known_pairs = pairs[:, pairs[1] >= 0]
    if known_pairs.shape != pairs.shape:
        has_no_item = np.bincount(known_pairs[0], minlength=len(user_ids)) == 0
        for position in np.flatnonzero(has_no_item & (lengths > 0))[:1]:
            unknown = items.describe_unknown_ids(
                histories[position], np.full(lengths[position], -1)
            )
            raise InputError(f"The history of user {user_ids[position]!r} has only {unknown}.")
        message = f"Dropped from the history: {items.describe_unknown_ids(item_ids, pairs[1])}."
        warn_caller(message)
    user_index = torch.full((len(user_ids),), -1, device=device)
    pair_tensor = torch.from_numpy(known_pairs).to(device)
    return user_ids, UserQueries.from_pairs(user_index, pair_tensor, len(items))


def create_candidate_mask(
    items: Vocabulary,
    candidate_item_ids: ExternalIds | None,
    excluded_item_ids: ExternalIds | None,
    device: torch.device,
) -> Tensor | None:
    """Return whether each item may be ranked, or `None` if all may."""
    if candidate_item_ids is None and excluded_item_ids is None:
        return None
    mask = np.full(len(items), candidate_item_ids is None)
    for parameter, values, is_allowed in (
        ("candidate_item_ids", candidate_item_ids, True),
        ("excluded_item_ids", excluded_item_ids, False),
    ):
        ids = [] if values is None else parse_ids(values, parameter)
        indices = items.find_indices(ids)
        if (indices < 0).any():
            message = f"{parameter} has {items.describe_unknown_ids(ids, indices)}"
            if is_allowed and (indices < 0).all():
                raise InputError(f"{message}, and no known one.")
            warn_caller(f"{message}; ignored.")
        mask[indices[indices >= 0]] = is_allowed
    return torch.from_numpy(mask).to(device)
