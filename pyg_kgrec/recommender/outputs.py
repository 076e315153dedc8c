"""The tables and arrays that a `Recommender` returns."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from pyg_kgrec.training.ranking import Ranking

_STRING_DTYPE = pd.StringDtype("pyarrow", na_value=np.nan)


class Embeddings(NamedTuple):
    """float32 rows whose inner products are the scores, and the id of each row."""

    user_ids: np.ndarray
    user_embeddings: np.ndarray
    item_ids: np.ndarray
    item_embeddings: np.ndarray


def create_ranking_frame(
    query_column: str, query_ids: pa.Array, item_ids: pa.Array, ranking: Ranking
) -> pd.DataFrame:
    """Return `query_column`, `rank`, `item_id` and `score`, without the ranking's padding."""
    item_index, score = ranking.item_index.cpu().numpy(), ranking.score.cpu().numpy()
    row, column = np.nonzero(item_index >= 0)
    columns = {
        query_column: _STRING_DTYPE.__from_arrow__(query_ids.take(row)),
        "rank": column + 1,
        "item_id": _STRING_DTYPE.__from_arrow__(item_ids.take(item_index[row, column])),
        "score": score[row, column].astype(np.float64),
    }
    return pd.DataFrame(columns, copy=False)
