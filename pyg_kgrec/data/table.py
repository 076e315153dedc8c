"""A table of string columns whose rows can be traced back to their source."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyg_kgrec.errors import InputError

# RecBole appends the field type to each column name.
_TYPE_SUFFIX = re.compile(r":\s*(token_seq|float_seq|token|float)\s*$", re.IGNORECASE)
_ATOMIC_TYPES = {"float": "number", "token_seq": "list", "float_seq": "vector"}
# Joins the elements of a list cell from a DataFrame or a Parquet file.
LIST_SEPARATOR = "\x1f"


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with underscores for spaces and without a RecBole type."""
    return "_".join(_TYPE_SUFFIX.sub("", name).casefold().split())


def get_column_key(name: str) -> str:
    """Return the key by which columns are matched: `User ID`, `userId` and `user_id` are equal."""
    return re.sub(r"[-_\ufeff]", "", normalize_column_name(name))


def find_blank_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Return the mask of the cells that hold only whitespace."""
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).to_numpy()


@dataclass(frozen=True)
class Table:
    """String columns without nulls.

    Attributes:
        source: The file path or argument name, for messages.
        columns: The values by column name, as written in the header.
        locate_row: Maps a row index to a location such as `items.csv, line 7`.
        typed_columns: The type of the columns that had one in a DataFrame or a Parquet file.
        delimiter: The field delimiter of a text file.
    """

    source: str
    columns: dict[str, pa.ChunkedArray]
    locate_row: Callable[[int], str]
    typed_columns: dict[str, str] = field(default_factory=dict)
    delimiter: str = ","

    @property
    def row_count(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def is_atomic_file(self) -> bool:
        """Whether the header has RecBole's field types."""
        return all(map(_TYPE_SUFFIX.search, self.columns))

    def get_column_type(self, column: str) -> str | None:
        """Return `number`, `time`, `list` or `vector` if the source declares it."""
        if match := _TYPE_SUFFIX.search(column):
            return _ATOMIC_TYPES.get(match[1].lower())
        return self.typed_columns.get(column)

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
        is_blank = find_blank_cells(first_column)
        if not is_blank.any():
            return self
        masks = map(find_blank_cells, other_columns)
        return self.filter_rows(~reduce(np.logical_and, masks, is_blank))


def describe_missing_columns(location: str, missing: Sequence[str], found: Sequence[str]) -> str:
    """Return the error message for a header that lacks the columns `missing`."""
    found_names = ", ".join(repr(name[:40]) for name in found[:20])
    return (
        f"{location}: no column {' or '.join(map(repr, missing))}; found {found_names}. Rename the "
        "column, or pass its name in an option such as user_column, item_column, "
        "rating_column or time_column (--user-column, ...)."
    )
