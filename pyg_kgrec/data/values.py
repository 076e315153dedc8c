"""Parse numbers and dates in the spellings that spreadsheets and locales produce.

Each parser works on the distinct values of a column and returns NaN where a value does not parse.
A column whose reading is ambiguous raises an error that names the deciding option.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pyg_kgrec.data.options import ReadOptions
from pyg_kgrec.data.table import Table
from pyg_kgrec.data.vocabulary import encode_distinct
from pyg_kgrec.errors import InputError

_MISSING_VALUES = ("", "n/a", "#n/a", "nan", "nat", "null", "\\n", "-", "\u2013", "?")
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
# These are missing among numbers, but can be categories: NA is Namibia.
_MISSING_NUMBERS = ("na", "none")
_BOOLEANS = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
_NUMBER_DECORATION = "[\\s\u00a0\u202f'\u2019$\u20ac\u00a3\u00a5%]"
_NUMERIC_DATE = r"^(\d{1,2})([/.-]) ?(\d{1,2})[/.-] ?(\d{4}|\d{2})\b,?(.*)$"
_MONTH_NAME = r"(?i)\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"


@dataclass(frozen=True)
class DistinctValues:
    """A column as its distinct stripped `values`, and each row's index into them."""

    table: Table
    column: str
    values: pd.Series
    indices: np.ndarray

    def find_missing(self, *, is_numeric: bool = False) -> np.ndarray:
        """Return the mask of `values` that stand for no value."""
        markers = _MISSING_VALUES + _SPREADSHEET_ERRORS + (_MISSING_NUMBERS if is_numeric else ())
        return self.values.str.lower().isin(markers).to_numpy()

    def raise_error(self, mask: np.ndarray, problem: str) -> NoReturn:
        """Raise an error at the first row whose value is in `mask`."""
        row_index = int(np.argmax(mask[self.indices]))
        value = self.values.iloc[self.indices[row_index]]
        raise InputError(
            f"{self.table.locate_row(row_index)}: {value[:60]!r} in column {self.column!r} "
            f"{problem}"
        )


def get_distinct_values(table: Table, column: str) -> DistinctValues:
    """Dictionary-encode one column of `table`."""
    values, indices = encode_distinct(table.columns[column])
    stripped_values = pd.Series(pd.array(pc.utf8_trim_whitespace(values), dtype="str"))
    return DistinctValues(table, column, stripped_values, indices)


def normalize_unicode(values: pd.Series, form: Literal["NFC", "NFKC"]) -> pd.Series:
    """Normalise `values`, with no pass in Python if they are all ASCII."""
    return values if values.str.isascii().all() else values.str.normalize(form)


def parse_column(
    table: Table,
    column: str,
    parse_values: Callable[[DistinctValues, ReadOptions], np.ndarray],
    expected: str,
    options: ReadOptions,
) -> np.ndarray:
    """Return one float per row, NaN where missing. Raise at a value that is not `expected`."""
    distinct = get_distinct_values(table, column)
    numbers = parse_values(distinct, options)
    if np.isnan(numbers).any():
        is_invalid = np.isnan(numbers) & ~distinct.find_missing(is_numeric=True)
        if is_invalid.any():
            distinct.raise_error(is_invalid, f"is not {expected}.")
    return numbers[distinct.indices]


def parse_numbers(distinct: DistinctValues, options: ReadOptions) -> np.ndarray:
    """Parse numbers with either decimal separator, digit grouping, currency or percent signs."""
    values = distinct.values
    if values.str.fullmatch(r"[0-9]+").all():
        return pa.array(values).cast(pa.float64()).to_numpy(zero_copy_only=False).copy()
    if distinct.table.typed_columns.get(distinct.column) == "number":
        return _convert_numbers(values, ".")
    values = normalize_unicode(values, "NFKC")
    if not values.str.fullmatch(r"[0-9.,-]*").all():
        values = values.str.replace(_NUMBER_DECORATION, "", regex=True).str.replace("\u2212", "-")
        values = values.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    if options.decimal_separator:
        return _convert_numbers(values, options.decimal_separator)
    with_point, with_comma = _convert_numbers(values, "."), _convert_numbers(values, ",")
    point_count, comma_count = np.isfinite(with_point).sum(), np.isfinite(with_comma).sum()
    is_ambiguous = np.abs(with_point - with_comma) > 0
    # Locales with a decimal comma do not delimit fields by commas, and RecBole uses a point.
    prefers_point = distinct.table.delimiter == "," or distinct.table.is_atomic_file
    if point_count == comma_count and is_ambiguous.any() and not prefers_point:
        distinct.raise_error(
            is_ambiguous,
            "is ambiguous: the separator can mark decimals or thousands. "
            "Set decimal_separator (--decimal-separator) to '.' or ','.",
        )
    return with_point if point_count >= comma_count else with_comma


def _convert_numbers(values: pd.Series, decimal_separator: str) -> np.ndarray:
    decimal, group = (".", ",") if decimal_separator == "." else (",", ".")
    integer = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+)"
    pattern = rf"[+-]?(?:{integer}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    values = values.where(values.str.fullmatch(pattern))
    values = values.str.replace(group, "").str.replace(decimal, ".")
    numbers = pa.array(values).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def parse_labels(distinct: DistinctValues, options: ReadOptions) -> np.ndarray:
    """Parse numbers, and `true` or `yes` as 1 and `false` or `no` as 0."""
    values = distinct.values.str.lower().replace(_BOOLEANS)
    return parse_numbers(replace(distinct, values=values), options)


def parse_times(distinct: DistinctValues, options: ReadOptions) -> np.ndarray:
    """Parse dates, or else numbers such as Unix times, whose order is all that matters."""
    is_date = find_dates(distinct.values.iloc[:1000])
    if options.date_format or is_date.any():
        return parse_dates(distinct, options)
    return parse_numbers(distinct, options)


def find_dates(values: pd.Series) -> np.ndarray:
    """Return the mask of the `values` that are spelled like a date."""
    is_numeric = values.str.match(r"\d{4}[/.-]\d{1,2}[/.-]\d{1,2}(?:$|[T ])|\d{8}T\d")
    is_numeric |= values.str.match(r"\d{1,2}[/.-] ?\d{1,2}[/.-] ?(?:\d{4}|\d{2})(?:$|[T ,])")
    has_month_name = values.str.contains(_MONTH_NAME) & values.str.contains(r"\d\d")
    return (is_numeric | (has_month_name & (values.str.len() < 50))).to_numpy()


def parse_dates(distinct: DistinctValues, options: ReadOptions) -> np.ndarray:
    """Return microseconds since 1970. A time without an offset is taken as UTC."""
    values = distinct.values
    if options.date_format and distinct.table.get_column_type(distinct.column) != "time":
        times = _convert_dates(values, options.date_format)
        # ISO dates are unambiguous, so that another table may use them.
        is_pending = np.isnan(times) & values.str.match(r"\d{4}-\d\d-\d\d").to_numpy()
        times[is_pending] = _convert_dates(values[is_pending], "ISO8601")
        return times
    values = _reorder_numeric_dates(distinct)
    times = _convert_dates(values.where(values.str.len() >= 8), "ISO8601")
    if np.isnan(times).any():
        is_pending = np.isnan(times) & find_dates(values)
        times[is_pending] = _convert_dates(values[is_pending], "mixed")
    return times


def _convert_dates(values: pd.Series, date_format: str) -> np.ndarray:
    try:
        dates = pd.to_datetime(values, format=date_format, errors="coerce", utc=True, cache=False)
    except ValueError as error:
        raise InputError(f"date_format {date_format!r} is invalid: {error}") from error
    times = dates.dt.tz_localize(None).to_numpy().astype("datetime64[us]")
    return np.where(np.isnat(times), np.nan, times.astype(np.int64))


def _reorder_numeric_dates(distinct: DistinctValues) -> pd.Series:
    """Rewrite `31/12/2024` or `12/31/2024` as `2024-12-31`, with one order for the column."""
    values = distinct.values
    is_numeric = values.str.match(_NUMERIC_DATE).to_numpy()
    if not is_numeric.any():
        return values
    first, separator, second, year, rest = (
        values[is_numeric].str.replace(_NUMERIC_DATE, rf"\{group}", regex=True)
        for group in range(1, 6)
    )
    first_number, second_number = first.astype(int), second.astype(int)
    is_day_first = (first_number > 12).any() or (separator == ".").all()
    is_month_first = (second_number > 12).any()
    # 24-01-15 can also start with the year.
    is_ambiguous = (separator == "-") & (year.str.len() == 2)
    if is_day_first and is_month_first and (first_number > 12).any():
        is_ambiguous |= second_number > 12
    elif not is_day_first and not is_month_first:
        is_ambiguous |= first_number != second_number
    if is_ambiguous.any():
        distinct.raise_error(
            is_ambiguous.reindex(values.index, fill_value=False).to_numpy(),
            "has an ambiguous order of day and month. Set date_format (--date-format), for "
            "example to '%d/%m/%Y' or '%m/%d/%Y'.",
        )
    month, day = (first, second) if is_month_first else (second, first)
    # Two-digit years follow POSIX: 69 is 1969, and 68 is 2068.
    year = year.str.replace(r"^(69|[7-9]\d)$", r"19\1", regex=True)
    year = year.str.replace(r"^(\d\d)$", r"20\1", regex=True)
    return values.mask(is_numeric, year + "-" + month + "-" + day + rest)
