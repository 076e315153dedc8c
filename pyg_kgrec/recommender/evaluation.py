"""Turn a table of held-out rows in external ids into an `EvaluationSet`."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_kgrec.data.loading import build_dataset
from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, contains_sorted, encode_pairs
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.recommender.queries import HistoryTable
from pyg_kgrec.recommender.vocabulary import Vocabulary
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.ranking import validate_top_k


def parse_cutoffs(top_k: int | Iterable[int]) -> list[int]:
    """Return the distinct metric cutoffs of `top_k`."""
    cutoffs = list(top_k) if isinstance(top_k, Iterable) else [top_k]
    if not cutoffs:
        raise InputError("top_k must hold at least one cutoff.")
    for cutoff in cutoffs:
        validate_top_k(cutoff)
    return list(dict.fromkeys(map(int, cutoffs)))


def create_evaluation_set(
    interactions: pd.DataFrame,
    vocabularies: Mapping[str, Vocabulary],
    training: HistoryTable,
    seen: HistoryTable,
    device: torch.device,
) -> EvaluationSet:
    """Return the set of `interactions`, or raise `InputError` if the model has learned any row."""
    data = build_dataset(interactions)
    rows, users = torch.from_numpy(np.array(data[INTERACTION_EDGE_TYPE].edge_index)), data["user"]
    items, item_ids = vocabularies["item"], data["item"].external_id
    item_index = items.find_indices(item_ids)
    if (item_index < 0).any():
        message = f"interactions has {items.describe_unknown_ids(item_ids, item_index)}"
        if (item_index < 0).all():
            raise InputError(f"{message}, and no known one.")
        warnings.warn(f"{message}; their rows are ignored.", DataWarning, stacklevel=3)
    rows[1] = torch.from_numpy(item_index)[rows[1]]
    rows = rows[:, rows[1] >= 0]
    distinct_users, rows[0] = rows[0].unique(return_inverse=True)
    user_ids = users.external_id[distinct_users.numpy()]
    user_index = vocabularies["user"].find_indices(user_ids)
    if (user_index < 0).any():
        unknown = vocabularies["user"].describe_unknown_ids(user_ids, user_index)
        message = f"interactions has {unknown}; evaluated with popular items."
        warnings.warn(message, DataWarning, stacklevel=3)

    queries = training.select_queries(user_index)
    relevant = UserQueries.from_pairs(queries.user_index, rows.to(device), len(items))
    relevant_keys = encode_pairs(_get_pairs(relevant), len(items))

    def find_relevant(pairs: Tensor) -> Tensor:
        return contains_sorted(relevant_keys, encode_pairs(pairs, len(items)))

    training_pairs = _get_pairs(queries)
    overlap = training_pairs[:, find_relevant(training_pairs)]
    if overlap.numel():
        position, item = overlap[:, 0].tolist()
        raise InputError(
            f"{overlap.size(1):,} of {rows.size(1):,} rows of interactions overlap the rows that "
            f"the model was trained or refitted on, such as user {user_ids[position]!r} with item "
            f"{items.ids[item].as_py()!r}. Pass later rows, read the held-out figures from "
            "metrics, or train with refit=False."
        )
    seen_pairs = _get_pairs(seen.select_queries(user_index))
    seen_pairs = seen_pairs[:, ~find_relevant(seen_pairs)]
    excluded = UserQueries.from_pairs(queries.user_index, seen_pairs, len(items))
    return EvaluationSet(queries.user_index, queries, excluded, relevant, len(items))


def _get_pairs(queries: UserQueries) -> Tensor:
    return torch.stack([queries.history_row, queries.history_item_index])
