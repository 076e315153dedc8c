"""Map external ids to row indices."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Strings = pa.Array | pa.ChunkedArray


def encode_distinct(values: Strings) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values in order of appearance, and each row's index into them."""
    if len(values) == 0:
        return pa.array([], values.type), np.empty(0, dtype=np.int32)
    encoded = pc.dictionary_encode(concatenate_strings([values]))
    # All chunks share one dictionary.
    indices = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return encoded.chunks[-1].dictionary, indices


def concatenate_strings(columns: Sequence[Strings]) -> pa.ChunkedArray:
    """Concatenate string columns without a copy."""
    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
    return pa.chunked_array(chunks, pa.string())


def encode_ids(columns: Sequence[Strings]) -> tuple[pa.Array, list[np.ndarray]]:
    """Return the sorted distinct ids of `columns`, and each column as int32 indices into them.

    Ids are sorted by length, then by bytes: independent of row order, and numeric for integers.
    """
    ids, indices = encode_distinct(concatenate_strings(columns))
    keys = pa.table({"length": pc.binary_length(ids), "id": ids})
    order = pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]).to_numpy()
    ranks = np.empty(len(ids), dtype=np.int32)
    ranks[order] = np.arange(len(ids))
    boundaries = np.cumsum([len(column) for column in columns])[:-1]
    return ids.take(order), np.split(ranks[indices], boundaries)


def find_indices(values: Strings, ids: Strings) -> np.ndarray:
    """Return the index of each of `values` in `ids`, or -1."""
    return pc.index_in(values, ids).fill_null(-1).to_numpy().astype(np.int64)


def convert_to_objects(values: Strings) -> np.ndarray:
    """Return a writable NumPy object array of `str`."""
    return np.array(values.to_numpy(zero_copy_only=False), dtype=object)
