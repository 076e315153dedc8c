"""Convert DataFrames and Parquet files to tables of strings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from pyg_kgrec.data.limits import MAX_COLUMNS, MAX_ROW_COUNT, check_count, check_file
from pyg_kgrec.data.table import LIST_SEPARATOR, Table
from pyg_kgrec.errors import InputError


def read_parquet_table(path: Path) -> Table:
    """Read a Parquet file. Its rows are numbered from 1."""
    check_file(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_count(str(path), "rows", file.metadata.num_rows, MAX_ROW_COUNT)
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from error
    columns = [
        (name, column)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level_")
    ]
    return _create_table(str(path), columns, lambda row_index: f"{path}, row {row_index + 1}")


def convert_frame(frame: pd.DataFrame, source: str) -> Table:
    """Convert a DataFrame. Named index levels count as columns."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"{source} must be a pandas DataFrame, got {type(frame).__name__}.")
    check_count(source, "rows", len(frame), MAX_ROW_COUNT)
    index = frame.index
    series = list(frame.items()) + [
        (name, index.get_level_values(name))
        for name in index.names
        if name is not None and name not in frame.columns
    ]
    columns = [(str(name), _convert_series(values)) for name, values in series]
    return _create_table(source, columns, lambda row_index: f"{source}, row {index[row_index]}")


def _convert_series(series: pd.Series | pd.Index) -> pa.ChunkedArray:
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        values = pa.array([_format_cell(cell) for cell in series], pa.string())
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _format_cell(cell: Any) -> str:
    """Format a cell of a column that mixes types, as Arrow formats a column of that type."""
    if isinstance(cell, list | tuple | set | np.ndarray):
        return "|".join(map(_format_cell, cell))
    if pd.isna(cell):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _create_table(
    source: str, columns: list[tuple[str, pa.ChunkedArray]], locate_row: Callable[[int], str]
) -> Table:
    check_count(source, "columns", len(columns), MAX_COLUMNS)
    names = [name for name, _ in columns]
    if not names:
        raise InputError(f"{source}: the table has no columns.")
    if len(set(names)) < len(names):
        raise InputError(f"{source}: the column {max(names, key=names.count)!r} is repeated.")
    strings, typed_columns = {}, {}
    for name, column in columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        strings[name] = _format_column(column).fill_null("")
        if column_type := _get_column_type(column.type):
            typed_columns[name] = column_type
    return Table(source, strings, locate_row, typed_columns).drop_blank_rows()


def _get_column_type(data_type: pa.DataType) -> str | None:
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return "vector" if pa.types.is_floating(data_type.value_type) else "list"
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return "time"
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return "number" if any(check(data_type) for check in checks) else None


def _format_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    column_type = _get_column_type(column.type)
    if column_type == "vector":
        return pa.chunked_array([pa.repeat("[...]", len(column))])
    if pa.types.is_floating(column.type):
        # pandas stores integer ids as floats once a value is missing.
        column = pc.if_else(pc.is_nan(column), None, column)
        is_integer = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))
        if pc.all(is_integer).as_py():
            column = column.cast(pa.int64())
    try:
        if column_type == "list":
            return pc.binary_join(column.cast(pa.list_(pa.string())), LIST_SEPARATOR)
        return column.cast(pa.string())
    except pa.ArrowException:
        return pa.chunked_array([list(map(_format_cell, column.to_pylist()))], pa.string())
