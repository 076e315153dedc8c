"""Turn the attribute columns of an item or user table into triples, text and labels."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pyg_kgrec.data.knowledge_graph import KnowledgeGraph
from pyg_kgrec.data.options import ReadOptions
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.table import LIST_SEPARATOR, Table, get_column_key, normalize_column_name
from pyg_kgrec.data.values import (
    DistinctValues,
    find_dates,
    get_distinct_values,
    normalize_unicode,
    parse_dates,
    parse_numbers,
)

MAX_BINS = 10
# From this many rows on, a column in which no two nodes share a value is an identifier.
MIN_IDENTIFIER_ROWS = 50
# The share of values that must parse for a column to count as numbers or dates.
MIN_PARSED_SHARE = 0.9

_TITLE_KEY = re.compile(r"(item|product|movie|book|article|track|song|user|display)?(title|name)")
_TEXT_KEY = re.compile(r".*(description|summary|overview|synopsis|abstract)|text|plot|bio|notes?")
# The row index that pandas or R writes in a first column without a name.
_UNNAMED_KEY = re.compile(r"unnamed:\d+")
_CODE_NAME = re.compile(r"(.*_)?(id|code|zip|zipcode|postcode|sku|isbn)")


@dataclass(frozen=True)
class _Categories:
    """`labels` is indexed by distinct value, with a repeated index for a list."""

    labels: pd.Series
    usage: str


def read_attributes(
    table: Table,
    id_column: str,
    node_type: str,
    node_indices: np.ndarray,
    num_nodes: int,
    graph: KnowledgeGraph,
    options: ReadOptions,
    report: ReadReport,
) -> dict[str, np.ndarray]:
    """Add the categories of `table` to `graph`, and return the `text` and `label` it has.

    A RecBole dataset that has a KG keeps it as published: its columns become text, except those
    in `options.category_columns`.
    """
    text_columns, category_columns, ignored_columns = (
        {table.find_column(name) for name in names}
        for names in (options.text_columns, options.category_columns, options.ignored_columns)
    )
    columns = [column for column in table.columns if column != id_column]
    title_column = (options.title_column and table.find_column(options.title_column)) or min(
        (
            column
            for column in set(columns) - category_columns - ignored_columns
            if _TITLE_KEY.fullmatch(get_column_key(column))
        ),
        key=lambda column: ("title" not in get_column_key(column), get_column_key(column)),
        default=None,
    )
    is_text_only = table.is_atomic_file and graph.has_triple_source
    attributes, texts = {}, []
    for column in sorted(columns, key=lambda name: (name != title_column, get_column_key(name))):
        distinct = get_distinct_values(table, column)
        if column in ignored_columns:
            usage = "ignored"
        elif _UNNAMED_KEY.fullmatch(get_column_key(column)) and column not in category_columns:
            usage = "not used: no name in the header"
        elif distinct.find_missing().all():
            usage = "not used: empty"
        elif table.get_column_type(column) == "vector":
            usage = "not used: numeric vectors"
        elif column == title_column:
            attributes["label"] = _gather_text(distinct, node_indices, num_nodes)
            texts.append(attributes["label"])
            usage = "display name and text"
        elif column not in category_columns and (
            is_text_only or column in text_columns or _is_free_text(distinct, options)
        ):
            texts.append(_gather_text(distinct, node_indices, num_nodes))
            usage = "text"
        else:
            is_forced = column in category_columns
            categories = _categorize_values(distinct, node_indices, is_forced, options)
            usage = _add_categories(distinct, categories, node_type, node_indices, is_forced, graph)
        report.add_column(table.source, column, usage)
    if texts:
        joined = [". ".join(filter(None, parts)) for parts in zip(*texts, strict=True)]
        attributes["text"] = np.array(joined, dtype=object)
    return attributes


def _gather_text(distinct: DistinctValues, node_indices: np.ndarray, num_nodes: int) -> np.ndarray:
    """Return each node's text. Of several rows for a node, the last in sort order is kept."""
    values = distinct.values.mask(distinct.find_missing(), "").str.replace(LIST_SEPARATOR, ", ")
    values = _normalize_spaces(normalize_unicode(values, "NFC"))
    ranks, sorted_values = pd.factorize(values, sort=True)
    node_ranks = np.zeros(num_nodes, dtype=np.int64)
    np.maximum.at(node_ranks, node_indices, ranks[distinct.indices] + 1)
    return np.array(["", *sorted_values], dtype=object)[node_ranks]


def _normalize_spaces(values: pd.Series) -> pd.Series:
    """Replace each run of whitespace by one space."""
    words = pc.utf8_split_whitespace(pa.array(values, pa.large_string()))
    joined = pc.binary_join(words, pa.scalar(" ", pa.large_string()))
    return pd.Series(pd.array(joined, dtype="str"), index=values.index)


def _is_free_text(distinct: DistinctValues, options: ReadOptions) -> bool:
    """Return whether the column is named like a text, or mostly holds distinct sentences."""
    if _TEXT_KEY.fullmatch(get_column_key(distinct.column)):
        return True
    if distinct.table.get_column_type(distinct.column):
        return False
    values = distinct.values[~distinct.find_missing()]

    def count_parts(separators: set[str]) -> int:
        counts = (pc.count_substring(pa.array(values), separator) for separator in separators)
        return len(values) + sum(pc.sum(count).as_py() for count in counts)

    return (
        count_parts({" "}) >= 4 * count_parts({*"|;,", options.list_separator or "|"})
        and len(values) > min(distinct.table.row_count / 2, 1000)
        and not (values.str.len().max() < 50 and find_dates(values).all())
    )


def _categorize_values(
    distinct: DistinctValues, node_indices: np.ndarray, is_forced: bool, options: ReadOptions
) -> _Categories:
    values = distinct.values[~distinct.find_missing()]
    column_type = distinct.table.get_column_type(distinct.column)
    if column_type == "list":
        separator = options.list_separator or " "
        return _split_lists(values, separator if distinct.table.is_atomic_file else LIST_SEPARATOR)

    snake_name = normalize_column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", distinct.column))
    is_code = _CODE_NAME.fullmatch(snake_name) or values.str.fullmatch(r"0\d+").any()
    if not is_forced and not is_code:
        present = ~distinct.find_missing(is_numeric=True)[distinct.indices]
        min_count = max(MIN_PARSED_SHARE * present.sum(), 1)
        is_date = find_dates(distinct.values)[distinct.indices].sum() >= min_count
        has_digits = distinct.values.str.contains("[0-9\uff10-\uff19]").to_numpy()[distinct.indices]
        if is_date or has_digits.sum() >= min_count:
            numbers = (parse_dates if is_date else parse_numbers)(distinct, options)
            if np.isfinite(numbers)[distinct.indices].sum() >= min_count:
                return _bin_numbers(distinct, numbers, node_indices, is_date)

    # pandas writes a list to CSV as its repr.
    if (values.str.startswith("[") & values.str.endswith("]")).all():
        values = values.str.replace(r"""^\[\s*['"]?|['"]?\s*\]$""", "", regex=True)
        values = values.str.replace(r"""['"]?\s*,\s*['"]?""", LIST_SEPARATOR, regex=True)
        return _split_lists(values, LIST_SEPARATOR)
    return _split_lists(values, options.list_separator or _detect_list_separator(values))


def _detect_list_separator(values: pd.Series) -> str | None:
    for separator in "|;":
        if values.str.contains(separator, regex=False).any():
            return separator
    if not values.str.contains(",", regex=False).any():
        return None
    # List elements occur both first and later; the parts of `Austen, Jane` do not.
    parts = values.str.split(",").explode().str.strip()
    is_later = parts.index.duplicated()
    return "," if parts[is_later].isin(parts[~is_later]).mean() >= 0.5 else None


def _split_lists(values: pd.Series, separator: str | None) -> _Categories:
    if separator is None or not values.str.contains(separator, regex=False).any():
        return _Categories(values[values != ""], "categories")
    parts = values.str.split(separator, regex=False).explode().astype("str").str.strip()
    usage = "lists" if separator == LIST_SEPARATOR else f"lists separated by {separator!r}"
    return _Categories(parts[parts != ""], usage)


def _bin_numbers(
    distinct: DistinctValues, numbers: np.ndarray, node_indices: np.ndarray, is_date: bool
) -> _Categories:
    """Put numbers in bins of about equal size. A value that is no number is its own category."""
    rows = pd.DataFrame({"node": node_indices, "number": numbers[distinct.indices]})
    samples = rows.dropna().drop_duplicates()["number"].to_numpy()
    starts = np.unique(samples)
    bin_count = min(MAX_BINS, math.ceil(math.sqrt(len(samples))))
    if len(starts) > bin_count:
        quantiles = np.sort(samples)[np.arange(bin_count) * len(samples) // bin_count]
        # A value that fills several quantiles, such as a price of 0, gets a bin of its own.
        repeated = quantiles[1:][np.diff(quantiles) == 0]
        successors = starts[np.minimum(np.searchsorted(starts, repeated) + 1, len(starts) - 1)]
        starts = np.union1d(quantiles, successors)

    def format_number(number: float) -> str:
        return str(np.datetime64(int(number), "us"))[:10] if is_date else f"{number + 0.0:.12g}"

    is_number = np.isfinite(numbers)
    bins = np.searchsorted(starts, numbers[is_number], side="right") - 1
    ends = starts.copy()
    np.maximum.at(ends, bins, numbers[is_number])
    names = [
        " to ".join(dict.fromkeys(map(format_number, bounds)))
        for bounds in zip(starts, ends, strict=True)
    ]
    labels = distinct.values.copy()
    labels[is_number] = np.array(names, dtype=object)[bins]
    labels = labels[~distinct.find_missing(is_numeric=True)]
    return _Categories(labels, "dates in bins" if is_date else "numbers in bins")


def _add_categories(
    distinct: DistinctValues,
    categories: _Categories,
    node_type: str,
    node_indices: np.ndarray,
    is_forced: bool,
    graph: KnowledgeGraph,
) -> str:
    """Add one triple per (node, category), and return the column's usage."""
    # Spellings that differ in case, spacing, a final period or Unicode form are one category.
    labels = categories.labels.sort_values()
    keys = _normalize_spaces(normalize_unicode(labels, "NFKC").str.lower())
    keys = keys.str.removesuffix(".")
    entities, distinct_keys = pd.factorize(keys)
    edges = (
        pd.DataFrame({"node": node_indices, "value": distinct.indices})
        .merge(pd.DataFrame({"value": labels.index, "entity": entities}))[["node", "entity"]]
        .drop_duplicates()
    )
    if not is_forced and len(distinct_keys) == len(edges) >= MIN_IDENTIFIER_ROWS:
        return f"not used: no two {node_type}s share a value"
    relation = normalize_column_name(distinct.column)
    relation = relation if node_type == "item" else f"{node_type}_{relation}"
    offset = graph.add_entities(
        pa.array(f"{relation}:" + distinct_keys, pa.string()),
        pa.array(labels[~keys.duplicated().to_numpy()], pa.string()),
    )
    edge_index = np.stack([edges["node"].to_numpy(), edges["entity"].to_numpy() + offset])
    graph.edges.append(((node_type, relation, "entity"), edge_index))
    return f"{categories.usage}: relation {relation!r} to {len(distinct_keys):,} entities"
