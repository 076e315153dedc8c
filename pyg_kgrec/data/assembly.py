"""Turn the tables of any layout into `HeteroData`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import HeteroData

from pyg_kgrec.data.knowledge_graph import KnowledgeGraph
from pyg_kgrec.data.limits import MAX_ROW_COUNT, check_count
from pyg_kgrec.data.options import ReadOptions
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.schema import create_hetero_data, get_interaction_parts, get_triples
from pyg_kgrec.data.table import Table, find_blank_cells
from pyg_kgrec.data.vocabulary import convert_to_objects, encode_ids, find_indices
from pyg_kgrec.errors import InputError

INTERACTION_ROLES = ("interactions", "validation", "test")


def get_id_columns(role: str, options: ReadOptions) -> list[tuple[str, ...]]:
    """Return the accepted names of each id column of the table with `role`."""
    user, item = (options.user_column, "user_id"), (options.item_column, "item_id")
    return {
        "items": [item],
        "users": [user],
        "links": [item, (options.entity_column,)],
        "triples": [
            (options.head_column, "head_id"),
            (options.relation_column, "relation_id"),
            (options.tail_column, "tail_id"),
        ],
    }.get(role, [user[:1], item[:1]])


def assemble_dataset(tables, options, report, name):
    ids = {}
    for role, table in tables.items():
        report.add_source(table.source, role, table.row_count)
        ids[role] = [table.get_values(*names) for names in get_id_columns(role, options)]
    roles = [role for role in INTERACTION_ROLES if role in tables]
    user_ids, users = encode_ids([ids[r][0] for r in roles] + ids.get("users", []))
    item_ids, items = encode_ids([ids[r][1] for r in roles] + ids.get("items", []))
    parts = {}
    for i, r in enumerate(roles):
        parts[r] = torch.from_numpy(np.stack([users[i], items[i]]))
        if label := tables[r].find_column("label"):
            parts[r] = parts[r][:, tables[r].columns[label].cast(pa.float64()).to_numpy() > 0]
    graph = KnowledgeGraph()
    if "triples" in tables:
        link_items, link_entities = ids.get("links", [item_ids, item_ids])
        link_items = find_indices(link_items, item_ids)
        graph.add_triples(
            tables["triples"].source,
            ids["triples"],
            link_items[link_items >= 0],
            link_entities.filter(link_items >= 0),
            report,
        )
    entity_ids, labels, triples = graph.finish_graph()
    data = create_hetero_data(
        {
            "user": convert_to_objects(user_ids),
            "item": convert_to_objects(item_ids),
            "entity": convert_to_objects(entity_ids),
        },
        parts["interactions"],
        triples,
        validation_interactions=parts.get("validation"),
        test_interactions=parts.get("test"),
        name=name,
    )
    return report.attach_to(data)
