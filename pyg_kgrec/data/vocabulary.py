"""Map external ids to row indices."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Strings = pa.Array | pa.ChunkedArray

# Above this row count, one hash table can outgrow the CPU cache.
MIN_PARTITIONED_ROWS = 500_000
_SAMPLE_ROWS = 20_000
_PARTITION_COUNT = 64


def encode_distinct(values: Strings) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values in no particular order, and each row's index into them."""
    chunks = [chunk for chunk in concatenate_strings([values]).chunks if len(chunk)]
    sample = values[:_SAMPLE_ROWS]
    # Frequently repeated values stay in the cache without partitions.
    if len(values) < MIN_PARTITIONED_ROWS or len(sample.unique()) < 0.75 * len(sample):
        return _encode_chunks(chunks)
    return _encode_partitions(chunks)


def _encode_partitions(chunks: list[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Encode with one small hash table per partition. Equal values fall in one partition."""
    partitions: list[list[tuple[pa.Array, np.ndarray]]] = [[] for _ in range(_PARTITION_COUNT)]
    indices, start = np.empty(sum(map(len, chunks)), dtype=np.int32), 0
    grouped_chunks = []
    for chunk in chunks:
        keys = _compute_partition_keys(chunk)
        order = np.argsort(keys, kind="stable").astype(np.int32)
        grouped_values, grouped_indices = chunk.take(order), indices[start : start + len(chunk)]
        bounds = np.cumsum([0, *np.bincount(keys, minlength=_PARTITION_COUNT)])
        for partition, first, last in zip(partitions, bounds, bounds[1:], strict=False):
            partition.append((grouped_values[first:last], grouped_indices[first:last]))
        grouped_chunks.append((order, grouped_indices))
        start += len(chunk)

    dictionaries: list[pa.Array] = []
    for partition in partitions:
        dictionary, partition_indices = _encode_chunks([piece for piece, _ in partition])
        partition_indices += sum(map(len, dictionaries))
        dictionaries.append(dictionary)
        start = 0
        for _, output in partition:
            output[:] = partition_indices[start : start + len(output)]
            start += len(output)
    for order, grouped_indices in grouped_chunks:
        grouped_indices[order] = grouped_indices.copy()
    return pa.concat_arrays(dictionaries), indices


def _encode_chunks(chunks: list[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    if not any(map(len, chunks)):
        return pa.array([], pa.string()), np.empty(0, dtype=np.int32)
    encoded = pc.dictionary_encode(pa.chunked_array(chunks))
    # All chunks share one dictionary.
    indices = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return encoded.chunks[-1].dictionary, indices


def _compute_partition_keys(chunk: pa.Array) -> np.ndarray:
    """Hash the last byte of each string, and the byte a quarter of its length before the end."""
    _, offset_buffer, byte_buffer = chunk.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(chunk) + 1, 4 * chunk.offset)
    lengths, last_bytes = np.diff(offsets), offsets[1:] - 1
    if not lengths.any():
        return np.zeros(len(chunk), dtype=np.uint8)
    content = np.frombuffer(byte_buffer, np.uint8)
    keys = content[last_bytes] * np.uint8(11) + content[last_bytes - (lengths >> 2)]
    return keys % np.uint8(_PARTITION_COUNT) * (lengths > 0)


def concatenate_strings(columns: Sequence[Strings]) -> pa.ChunkedArray:
    """Concatenate string columns without a copy."""
    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
    return pa.chunked_array(chunks, pa.string())


def encode_ids(columns: Sequence[Strings]) -> tuple[pa.Array, list[np.ndarray]]:
    """Return the sorted distinct ids of `columns`, and each column as int32 indices into them.

    Ids are sorted by length, then by bytes: independent of row order, and numeric for integers.
    """
    ids, indices = encode_distinct(concatenate_strings(columns))
    order = pc.sort_indices(ids).to_numpy()
    order = order[np.argsort(pc.binary_length(ids).to_numpy()[order], kind="stable")]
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
