"""External ids and display labels of one node type."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from torch_geometric.data import HeteroData

from pyg_kgrec.errors import InputError

type ExternalIds = Iterable[str | int] | str | int

MAX_LISTED_IDS = 5


class Vocabulary:
    """Maps between the ids and the row indices of one node type.

    Attributes:
        node_type: `user`, `item` or `entity`.
        ids: One string per row.
        labels: One display name per row, possibly empty, or `None`.
    """

    def __init__(self, node_type: str, ids: pa.Array, labels: pa.Array | None = None) -> None:
        self.node_type, self.ids, self.labels = node_type, ids, labels

    @classmethod
    def from_hetero_data(cls, data: HeteroData, node_type: str) -> Self:
        store = data[node_type]
        labels = pa.array(store.label, pa.large_string()) if "label" in store else None
        return cls(node_type, pa.array(store.external_id, pa.large_string()), labels)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return dict(zip(self.ids.to_pylist(), range(len(self)), strict=True))

    def find_indices(self, ids: Sequence[str]) -> np.ndarray:
        """Return the index of each id, or -1."""
        index_by_id = self._index_by_id
        return np.array([index_by_id.get(value, -1) for value in ids], dtype=np.int64)

    def require_indices(self, ids: Sequence[str], parameter: str) -> np.ndarray:
        """Return the index of each id, or raise `InputError` with the unknown ones."""
        indices = self.find_indices(ids)
        if (indices < 0).any():
            raise InputError(f"{parameter} has {self.describe_unknown_ids(ids, indices)}.")
        return indices

    def describe_unknown_ids(self, ids: Sequence[str], indices: np.ndarray) -> str:
        """Count and name the ids whose index is -1."""
        unknown = list(dict.fromkeys(itertools.compress(ids, indices < 0)))
        names = ", ".join(map(repr, unknown[:MAX_LISTED_IDS]))
        noun = f"unknown {self.node_type} id{'s' if len(unknown) > 1 else ''}"
        return f"{len(unknown):,} {noun}: {names}{', ...' if len(unknown) > MAX_LISTED_IDS else ''}"

    def get_labels(self, indices: Sequence[int] | np.ndarray) -> pa.Array:
        """Return the label of each index, or its id if it has none."""
        ids = self.ids.take(indices)
        if self.labels is None:
            return ids
        labels = self.labels.take(indices)
        return pc.if_else(pc.equal(labels, ""), ids, labels)


def parse_ids(ids: ExternalIds, parameter: str) -> list[str]:
    """Return one id or an iterable of ids as strings. Integers are spelled as the readers do."""
    values: Any = ids.tolist() if hasattr(ids, "tolist") else ids
    # A DataFrame or a mapping is rejected below, since iterating over it yields only its keys.
    if isinstance(values, str | bytes | pd.DataFrame | Mapping) or not isinstance(values, Iterable):
        values = [values]
    return [value if isinstance(value, str) else _format_id(value, parameter) for value in values]


def _format_id(value: Any, parameter: str) -> str:
    # pandas stores integer ids as floats once a value is missing.
    is_integer = isinstance(value, Integral) or (isinstance(value, Real) and value % 1 == 0)
    if not is_integer or isinstance(value, bool):
        raise InputError(f"{parameter} must hold strings or integers, got {value!r:.60}.")
    return str(int(value))
