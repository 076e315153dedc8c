"""Select the positive rows of an interaction table, and split them by time."""

import numpy as np

from pyg_kgrec.data.options import ReadOptions
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.table import Table
from pyg_kgrec.data.values import parse_column, parse_labels, parse_numbers, parse_times
from pyg_kgrec.errors import InputError

_TIME_COLUMNS = ("timestamp", "time", "datetime", "date")


def select_interactions(
    table: Table, id_columns: list[str], options: ReadOptions, report: ReadReport
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the mask of the positive rows and, if a split by time needs them, their times."""
    has_threshold = options.min_rating is not None
    label_column = _select_column(table, options.label_column, ("label",), is_required=False)
    rating_column = _select_column(table, options.rating_column, ("rating",), has_threshold)
    time_column = _select_column(table, options.time_column, _TIME_COLUMNS, options.has_time_split)
    if label_column in map(table.find_column, options.ignored_columns):
        label_column = None
    usages = {column: "not used" for column in table.columns if column not in id_columns}
    is_positive = np.ones(table.row_count, dtype=bool)

    def drop_rows(mask: np.ndarray, reason: str) -> None:
        report.add_dropped_rows(table.source, reason, int((mask & is_positive).sum()))
        is_positive[mask] = False

    if label_column:
        labels = parse_column(table, label_column, parse_labels, "a number or a boolean", options)
        drop_rows(np.isnan(labels), f"{label_column} is missing")
        drop_rows(labels <= 0, f"{label_column} is 0 or less, which marks a negative")
        usages[label_column] = "rows above 0 are interactions"
    if rating_column and options.min_rating is not None:
        ratings = parse_column(table, rating_column, parse_numbers, "a number", options)
        drop_rows(np.isnan(ratings), f"{rating_column} is missing")
        drop_rows(ratings < options.min_rating, f"{rating_column} is below {options.min_rating:g}")
        usages[rating_column] = f"rows rated at least {options.min_rating:g} are interactions"
    elif rating_column and rating_column != label_column:
        usages[rating_column] = "no threshold (min_rating), so every rating is an interaction"

    times = None
    if time_column and options.has_time_split:
        times = parse_column(table, time_column, parse_times, "a date or a number", options)
        if (is_missing := np.isnan(times) & is_positive).any():
            raise InputError(
                f"{table.locate_row(int(is_missing.argmax()))}: column {time_column!r} is empty, "
                "but a split by time needs a time in every row."
            )
        times = times[is_positive]
        usages[time_column] = "orders the split"
    for column, usage in usages.items():
        report.add_column(table.source, column, usage)
    return is_positive, times


def _select_column(
    table: Table, name: str | None, default_names: tuple[str, ...], is_required: bool
) -> str | None:
    if name is not None:
        return table.require_column(name)
    return (table.require_column if is_required else table.find_column)(*default_names)


def split_by_time(
    pairs: np.ndarray, times: np.ndarray, *, is_per_user: bool
) -> dict[str, np.ndarray]:
    """Split [2, n] user and item indices 8:1:1 by time. A repeated pair has its earliest time."""
    keys = pairs[0].astype(np.int64) * (int(pairs[1].max()) + 1) + pairs[1]
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    pairs, times = pairs[:, order[starts]], np.minimum.reduceat(times[order], starts)
    parts = _assign_per_user(pairs[0], times) if is_per_user else _assign_globally(times)
    roles = ("interactions", "validation", "test")
    return {role: pairs[:, parts == part] for part, role in enumerate(roles)}


def _assign_globally(times: np.ndarray) -> np.ndarray:
    """Return 0, 1 or 2 per row. Rows with equal times stay in one part."""
    distinct_times, counts = np.unique(times, return_counts=True)
    if len(distinct_times) < 3:
        raise InputError(
            f"split_by_time needs at least 3 distinct times, found {len(distinct_times)}."
        )
    earlier_shares = (np.cumsum(counts) - counts) / len(times)
    test_start = max(int(np.abs(earlier_shares - 0.9).argmin()), 2)
    validation_start = min(max(int(np.abs(earlier_shares - 0.8).argmin()), 1), test_start - 1)
    return np.searchsorted(distinct_times[[validation_start, test_start]], times, side="right")


def _assign_per_user(users: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return 0, 1 or 2 per row, with the part sizes of `split_interactions`. `users` is sorted."""
    counts = np.bincount(users)
    if counts.max() < 3:
        raise InputError("split_by_time_per_user needs a user with at least 3 interactions.")
    # Ties are broken at random, so that no item is held out for its id.
    order = np.lexsort((np.random.default_rng(0).random(len(times)), -times, users))
    recency = np.empty_like(order)
    recency[order] = np.arange(len(order)) - (np.cumsum(counts) - counts)[users]
    row_counts = counts[users]
    tenth = np.maximum(row_counts // 10, 1)
    is_test = (recency < tenth) & (row_counts >= 2)
    return np.where(is_test, 2, (recency < 2 * tenth) & (row_counts >= 3))
