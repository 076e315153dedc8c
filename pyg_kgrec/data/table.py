"""A table of string columns whose rows can be traced back to their source."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyg_kgrec.errors import InputError

# RecBole appends the field type to each column name.
_TYPE_SUFFIX = re.compile(r":\s*(token_seq|float_seq|token|float)\s*$", re.IGNORECASE)


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with underscores for spaces and without a RecBole type."""
    return "_".join(_TYPE_SUFFIX.sub("", name).casefold().split())


def get_column_key(name: str) -> str:
    """Return the key by which columns are matched: `User ID`, `userId` and `user_id` are equal."""
    return re.sub(r"[-_\ufeff]", "", normalize_column_name(name))


def get_column_type(name: str) -> str | None:
    """Return the RecBole field type in a column name, such as `token_seq`."""
    match = _TYPE_SUFFIX.search(name)
    return match[1].lower() if match else None


def find_blank_cells(columns: Iterable[pa.ChunkedArray]) -> np.ndarray:
    """Return a [num_columns, num_rows] mask of the cells that hold only whitespace."""
    masks = (pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)) for column in columns)
    return np.stack([mask.to_numpy(zero_copy_only=False) for mask in masks])


@dataclass(frozen=True)
class Table:
    """String columns without nulls.

    Attributes:
        source: The file path or argument name, for messages.
        columns: The values by column name, as written in the header.
        locate_row: Maps a row index to a location such as `items.csv, line 7`.
        typed_columns: The columns that were numbers, dates or lists in a DataFrame or Parquet
            file, by name: `number`, `time` or `list`.
    """

    source: str
    columns: dict[str, pa.ChunkedArray]
    locate_row: Callable[[int], str]
    typed_columns: dict[str, str] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(next(iter(self.columns.values())))

    def find_column(self, *names: str) -> str | None:
        """Return the header name that matches the first of `names` to occur, if any."""
        for name in names:
            key = get_column_key(name)
            matches = [column for column in self.columns if get_column_key(column) == key]
            if len(matches) > 1:
                raise InputError(f"{self.source}: the columns {matches} all match {name!r}.")
            if matches:
                return matches[0]
        return None

    def require_column(self, *names: str) -> str:
        """Return `find_column(*names)`, or raise an error that lists the columns."""
        column = self.find_column(*names)
        if column is None:
            raise InputError(describe_missing_columns(self.source, names[:1], list(self.columns)))
        return column

    def get_values(self, *names: str) -> pa.ChunkedArray:
        """Return the values of `require_column(*names)`."""
        return self.columns[self.require_column(*names)]

    def filter_rows(self, mask: np.ndarray) -> "Table":
        """Return the rows where `mask` is true."""
        if mask.all():
            return self
        locate_row, selection = self.locate_row, pa.array(mask)
        return replace(
            self,
            columns={name: column.filter(selection) for name, column in self.columns.items()},
            locate_row=lambda row_index: locate_row(int(np.flatnonzero(mask)[row_index])),
        )

    def drop_blank_rows(self) -> "Table":
        """Return the rows that have at least one value."""
        first_column, *other_columns = self.columns.values()
        is_blank = find_blank_cells([first_column])[0]
        if not is_blank.any():
            return self
        masks = (find_blank_cells([column])[0] for column in other_columns)
        return self.filter_rows(~reduce(np.logical_and, masks, is_blank))


def describe_missing_columns(location: str, missing: Sequence[str], found: Sequence[str]) -> str:
    """Return the error message for a header that lacks the columns `missing`."""
    found_names = ", ".join(repr(name[:40]) for name in found[:20])
    return (
        f"{location}: no column {' or '.join(map(repr, missing))}; found {found_names}. Rename the "
        "column, or pass its name in an option such as user_column or item_column "
        "(--user-column, --item-column)."
    )
