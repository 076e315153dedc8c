"""Turn the tables of any layout into `HeteroData`."""

import re
from collections.abc import Mapping
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch_geometric.data import HeteroData

from pyg_kgrec.data.attributes import read_attributes
from pyg_kgrec.data.interactions import select_interactions, split_by_time
from pyg_kgrec.data.knowledge_graph import KnowledgeGraph
from pyg_kgrec.data.limits import MAX_ROW_COUNT, check_count
from pyg_kgrec.data.options import ReadOptions
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.schema import (
    INTERACTION_EDGE_TYPE,
    contains_sorted,
    create_hetero_data,
    decode_pairs,
    encode_pairs,
    get_interaction_parts,
    get_triples,
    merge_interactions,
    sort_distinct_keys,
)
from pyg_kgrec.data.table import Table, find_blank_cells
from pyg_kgrec.data.vocabulary import convert_to_objects, encode_ids, find_indices
from pyg_kgrec.errors import InputError

# `interactions` is the training part where the others exist.
INTERACTION_ROLES = ("interactions", "validation", "test", "history")
_TOTAL_ROW_ID = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


def get_id_columns(role: str, options: ReadOptions) -> list[tuple[str, ...]]:
    """Return the accepted names of each id column of the table with `role`."""
    if role in INTERACTION_ROLES:
        return [(options.user_column,), (options.item_column,)]
    item_names = (options.item_column, "item_id")
    columns_by_role: dict[str, list[tuple[str, ...]]] = {
        "items": [(*item_names, "id")],
        "users": [(options.user_column, "user_id", "id")],
        "links": [item_names, (options.entity_column,)],
        "triples": [
            (options.head_column, "head_id"),
            (options.relation_column, "relation_id"),
            (options.tail_column, "tail_id"),
        ],
    }
    return columns_by_role[role]


def assemble_dataset(
    tables: Mapping[str, Table], options: ReadOptions, report: ReadReport, name: str
) -> HeteroData:
    """Build the dataset from tables by role.

    The roles are `INTERACTION_ROLES`, `items`, `users`, `triples` and `links`.
    """
    _check_arguments(tables, options)
    report.min_rating = None if options.min_rating is None else float(options.min_rating)
    id_columns = {
        role: [table.require_column(*names) for names in get_id_columns(role, options)]
        for role, table in tables.items()
    }
    tables = {
        role: _drop_incomplete_rows(table, role, id_columns[role], report)
        for role, table in tables.items()
    }
    for side, role in enumerate(("users", "items")):
        if role in tables and report.layout == "tables":
            used_ids = tables["interactions"].columns[id_columns["interactions"][side]]
            tables[role] = _drop_total_row(tables[role], id_columns[role][0], used_ids, report)
    ids = {role: [tables[role].columns[name] for name in id_columns[role]] for role in tables}

    roles = [role for role in INTERACTION_ROLES if role in tables]
    vocabularies, indices = {}, {}
    for side, node_type in enumerate(("user", "item")):
        columns = [ids[role][side] for role in roles] + ids.get(f"{node_type}s", [])
        vocabularies[node_type], indices[node_type] = encode_ids(columns)
        _check_id_spellings(node_type, vocabularies[node_type], report)

    parts = {}
    for role, users, items in zip(roles, indices["user"], indices["item"], strict=False):
        is_positive, times = select_interactions(tables[role], id_columns[role], options, report)
        parts[role] = np.stack([users, items])
        if not is_positive.all():
            parts[role] = parts[role][:, is_positive]
        if role == "interactions" and parts[role].size == 0:
            reasons = "".join(f"; {entry['reason']}" for entry in report.dropped)
            raise InputError(f"{tables[role].source}: no interactions{reasons}.")
        if parts[role].size == 0:
            report.warnings.append(f"{tables[role].source}: the {role} part has no interactions.")
    positive_count = sum(part.shape[1] for part in parts.values())
    if times is not None:
        is_per_user = options.split_by_time_per_user
        parts = split_by_time(parts["interactions"], times, is_per_user=is_per_user)
        report.notes.append(
            f"Split by time, {'within each user' if is_per_user else 'at two global cutoffs'}."
        )

    graph = KnowledgeGraph()
    if "triples" in tables:
        _add_linked_triples(graph, tables, ids, vocabularies["item"], report)
    attributes: dict[str, dict[str, np.ndarray]] = {}
    for node_type, node_ids in vocabularies.items():
        if (role := f"{node_type}s") in tables:
            table, rows = tables[role], indices[node_type][-1]
            _check_coverage(table, node_type, node_ids, rows, report)
            attributes[node_type] = read_attributes(
                table, id_columns[role][0], node_type, rows, len(node_ids), graph, options, report
            )
    vocabularies["entity"], entity_labels, triples = graph.finish_graph()
    if entity_labels.any():
        attributes["entity"] = {"label": entity_labels}

    tensors = {role: torch.from_numpy(part) for role, part in parts.items()}
    data = create_hetero_data(
        {node_type: convert_to_objects(node_ids) for node_type, node_ids in vocabularies.items()},
        tensors["interactions"],
        triples,
        validation_interactions=tensors.get("validation"),
        test_interactions=tensors.get("test"),
        name=name,
    )
    if "history" in tensors:
        _add_history(data, tensors["history"])
    for node_type, node_attributes in attributes.items():
        data[node_type].update(node_attributes)

    distinct_count = sum(part.size(1) for part in get_interaction_parts(data).values())
    reason = "repeats the user and item of another row"
    report.add_dropped_rows(tables["interactions"].source, reason, positive_count - distinct_count)
    if graph.edges or graph.has_triple_source:
        warn_about_unlinked_items(data, report)
    return report.attach_to(data)


def _check_arguments(tables: Mapping[str, Table], options: ReadOptions) -> None:
    if "links" in tables and "triples" not in tables:
        raise InputError(
            f"{tables['links'].source}: links need a table of triples; none was found."
        )
    if options.has_time_split and "test" in tables:
        raise InputError(
            f"split_by_time needs unsplit interactions, but {tables['test'].source} exists."
        )
    named_tables = [tables[role] for role in ("interactions", "items", "users") if role in tables]
    names = [*options.text_columns, *options.category_columns, *options.ignored_columns]
    for name in filter(None, [options.title_column, *names]):
        if not any(table.find_column(name) for table in named_tables):
            found = [column for table in named_tables for column in table.columns]
            raise InputError(f"No table has the column {name!r}; found {found}.")


def _drop_incomplete_rows(
    table: Table, role: str, id_columns: list[str], report: ReadReport
) -> Table:
    check_count(table.source, "rows", table.row_count, MAX_ROW_COUNT)
    if len(set(id_columns)) < len(id_columns):
        raise InputError(f"{table.source}: the id columns must differ, got {id_columns}.")
    report.add_source(table.source, role, table.row_count)
    is_incomplete = reduce(
        np.logical_or, (find_blank_cells(table.columns[column]) for column in id_columns)
    )
    if row_count := int(is_incomplete.sum()):
        reason = f"{' or '.join(id_columns)} is empty"
        report.add_dropped_rows(table.source, reason, row_count)
        report.warnings.append(
            f"{table.locate_row(int(is_incomplete.argmax()))}: {reason}. "
            f"Rows dropped for this reason: {row_count:,}."
        )
    return table.filter_rows(~is_incomplete)


def _drop_total_row(
    table: Table, id_column: str, used_ids: pa.ChunkedArray, report: ReadReport
) -> Table:
    """Drop a spreadsheet's last row of sums, unless an interaction has its id."""
    last_id = table.columns[id_column][-1].as_py() if table.row_count else ""
    if not _TOTAL_ROW_ID.fullmatch(last_id) or pc.index(used_ids, last_id).as_py() >= 0:
        return table
    report.add_dropped_rows(table.source, f"the last row, {last_id!r}, holds totals", 1)
    return table.filter_rows(np.arange(table.row_count) < table.row_count - 1)


def _check_id_spellings(node_type: str, ids: pa.Array, report: ReadReport) -> None:
    stripped_ids = pc.utf8_trim_whitespace(ids)
    if not stripped_ids.equals(ids) and len(stripped_ids.unique()) < len(ids):
        padded_id = ids.filter(pc.not_equal(ids, stripped_ids))[0].as_py()
        report.warnings.append(
            f"Some {node_type} ids differ only in surrounding whitespace, such as {padded_id!r}. "
            f"Ids are kept as written, so they are different {node_type}s."
        )


def _check_coverage(
    table: Table, node_type: str, ids: pa.Array, rows: np.ndarray, report: ReadReport
) -> None:
    is_absent = np.bincount(rows, minlength=len(ids)) == 0
    if is_absent.any():
        example = ids[int(is_absent.argmax())].as_py()
        report.warnings.append(
            f"{table.source} lacks {is_absent.sum():,} of {len(ids):,} {node_type}s, such as "
            f"{example!r}. They are kept without attributes."
        )


def _add_linked_triples(
    graph: KnowledgeGraph,
    tables: Mapping[str, Table],
    ids: Mapping[str, list[pa.ChunkedArray]],
    item_ids: pa.Array,
    report: ReadReport,
) -> None:
    link_item_ids, link_entities = ids.get("links", (item_ids, item_ids))
    link_items = find_indices(link_item_ids, item_ids)
    is_known = link_items >= 0
    if "links" in tables:
        reason = "the item is in no interaction or item table; its entity stays an entity"
        report.add_dropped_rows(tables["links"].source, reason, int((~is_known).sum()))
    else:
        report.notes.append("Without links, a head or tail that equals an item id is that item.")
    heads, relations, tails = ids["triples"]
    graph.add_triples(
        tables["triples"].source,
        (heads, relations, tails),
        link_items[is_known],
        link_entities.filter(is_known),
        report,
    )


def _add_history(data: HeteroData, history: torch.Tensor) -> None:
    num_items = data["item"].num_nodes
    keys = sort_distinct_keys(encode_pairs(history, num_items))
    keys = keys[~contains_sorted(encode_pairs(merge_interactions(data), num_items), keys)]
    data[INTERACTION_EDGE_TYPE].history_edge_index = decode_pairs(keys, num_items)


def warn_about_unlinked_items(data: HeteroData, report: ReadReport) -> None:
    """Add a warning that counts the items in no triple."""
    is_unlinked = torch.ones(data["item"].num_nodes, dtype=torch.bool)
    for edge_type, edge_index in get_triples(data).items():
        for node_type, nodes in zip(edge_type[::2], edge_index, strict=True):
            if node_type == "item":
                is_unlinked[nodes] = False
    if is_unlinked.any():
        example = data["item"].external_id[int(is_unlinked.nonzero()[0])]
        report.warnings.append(
            f"{int(is_unlinked.sum()):,} of {len(is_unlinked):,} items, such as {example!r}, are "
            "in no triple of the knowledge graph. They are kept and can be recommended."
        )
