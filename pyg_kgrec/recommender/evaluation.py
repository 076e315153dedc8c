"""Evaluate a model on a table of held-out rows in external ids."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_kgrec.data.loading import build_dataset
from pyg_kgrec.data.schema import contains_sorted, encode_pairs, merge_interactions
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.recommender.queries import HistoryTable, warn_caller
from pyg_kgrec.recommender.scoring import Scorer
from pyg_kgrec.recommender.vocabulary import Vocabulary
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.ranking import rank_items, validate_top_k


def parse_cutoffs(top_k: int | Iterable[int]) -> list[int]:
    """Return the distinct metric cutoffs of `top_k`."""
    cutoffs = list(top_k) if isinstance(top_k, Iterable) else [top_k]
    if not cutoffs:
        raise InputError("top_k must hold at least one cutoff.")
    for cutoff in cutoffs:
        validate_top_k(cutoff)
    return list(dict.fromkeys(map(int, cutoffs)))


def evaluate_interactions(
    interactions: pd.DataFrame,
    cutoffs: Sequence[int],
    scorer: Scorer,
    vocabularies: Mapping[str, Vocabulary],
    training: HistoryTable,
    seen: HistoryTable,
) -> dict[str, float]:
    """Return the metrics, or raise `InputError` if a row is in the `training` histories."""
    data = build_dataset(interactions)
    rows, items = merge_interactions(data), vocabularies["item"]
    indices = []
    for side, (node_type, outcome) in enumerate(
        (("user", "served popular items"), ("item", "counted as misses"))
    ):
        used_index, rows[side] = rows[side].unique(return_inverse=True)
        ids = data[node_type].external_id[used_index.numpy()]
        indices.append(index := vocabularies[node_type].find_indices(ids))
        if (index < 0).any():
            message = f"interactions has {vocabularies[node_type].describe_unknown_ids(ids, index)}"
            if (index < 0).all():
                raise InputError(f"{message}, and no known one.")
            warn_caller(f"{message}; {outcome}.")
    user_index, item_index = indices
    # Unknown items get indices past the catalogue, which no ranking contains.
    num_columns = len(items) + len(item_index)
    item_index = np.where(item_index < 0, np.arange(len(items), num_columns), item_index)
    rows[1] = torch.from_numpy(item_index)[rows[1]]

    queries = training.select_queries(user_index)
    relevant = UserQueries.from_pairs(queries.user_index, rows.to(scorer.graph.device), num_columns)
    relevant_keys = encode_pairs(_get_pairs(relevant), num_columns)

    def select_pairs(table: UserQueries, is_relevant: bool) -> Tensor:
        pairs = _get_pairs(table)
        is_found = contains_sorted(relevant_keys, encode_pairs(pairs, num_columns))
        return pairs[:, is_found == is_relevant]

    if (overlap := select_pairs(queries, is_relevant=True)).numel():
        position, item = overlap[:, 0].tolist()
        user_id = vocabularies["user"].ids[user_index[position]].as_py()
        raise InputError(
            f"{overlap.size(1):,} of {rows.size(1):,} rows of interactions overlap the rows that "
            f"the model was trained or refitted on, such as user {user_id!r} with item "
            f"{items.ids[item].as_py()!r}. Pass later rows, read the held-out figures from "
            "metrics, or train with refit=False."
        )
    other_pairs = select_pairs(seen.select_queries(user_index), is_relevant=False)
    excluded = UserQueries.from_pairs(queries.user_index, other_pairs, num_columns)
    ranking = rank_items(scorer.score_items, queries, len(items), max(cutoffs), excluded)
    is_candidate = torch.arange(num_columns) < len(items)
    evaluation_set = EvaluationSet(
        queries.user_index, queries, excluded, relevant, num_columns, is_candidate
    )
    return evaluation_set.evaluate_ranking(ranking.item_index, cutoffs).metrics


def _get_pairs(queries: UserQueries) -> Tensor:
    return torch.stack([queries.history_row, queries.history_item_index])
