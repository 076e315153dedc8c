"""Write a split as RecBole and KGAT files, for other libraries to train on the same rows."""

import csv
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np
from torch_geometric.data import HeteroData

from pyg_kgrec.data.integer_layouts import ADJACENCY_FILES, ENCODED_ID_COLUMN
from pyg_kgrec.data.layouts import ATOMIC_SUFFIXES
from pyg_kgrec.data.schema import (
    INTERACTION_KEYS,
    get_interaction_parts,
    get_triples,
    validate_schema,
)
from pyg_kgrec.errors import DataWarning, InputError

_ROLES = dict(zip(INTERACTION_KEYS, ADJACENCY_FILES, strict=True))
# RecBole finds a dataset's files by the name of their directory.
_RECBOLE_NAME = "recbole"


def export_split(split_data: HeteroData, output_directory: str | Path) -> dict[str, Path]:
    """Write the subdirectories `recbole` and `kgat`, and return their paths by those names.

    `load_dataset` reads either back to the same ids, interactions and triples. Neither layout can
    hold triples of users, so those are omitted with a warning. An earlier export is replaced.
    """
    validate_schema(split_data)
    output_directory = Path(output_directory)
    relations, triples = _flatten_triples(split_data)
    directories = {}
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
            for name, write_files in ((_RECBOLE_NAME, _write_recbole), ("kgat", _write_kgat)):
                staging_directory = Path(temporary_directory, name)
                staging_directory.mkdir()
                write_files(staging_directory, split_data, relations, triples)
                directories[name] = output_directory / name
                directories[name].mkdir(exist_ok=True)
                # An earlier export under `new-users` has a file that this one may lack.
                for stale_name in (name + ATOMIC_SUFFIXES["history"], ADJACENCY_FILES["history"]):
                    (directories[name] / stale_name).unlink(missing_ok=True)
                for path in staging_directory.iterdir():
                    shutil.move(path, directories[name] / path.name)
    except OSError as error:
        raise InputError(f"{output_directory}: cannot write the split: {error}") from error
    return directories


def _get_parts(data: HeteroData) -> dict[str, np.ndarray]:
    return {_ROLES[key]: part.cpu().numpy() for key, part in get_interaction_parts(data).items()}


def _flatten_triples(data: HeteroData) -> tuple[list[str], np.ndarray]:
    """Return the relation names and [3, n] triples over items followed by entities."""
    all_triples = get_triples(data)
    triples = {key: edges for key, edges in all_triples.items() if "user" not in key[::2]}
    if omitted := sorted({key[1] for key in all_triples.keys() - triples.keys()}):
        message = f"The export omits the relations of users: {', '.join(omitted)}."
        warnings.warn(message, DataWarning, stacklevel=3)
    relations = sorted({relation for _, relation, _ in triples})
    relation_indices = {relation: index for index, relation in enumerate(relations)}
    offsets = {"item": 0, "entity": data["item"].num_nodes}
    blocks = [np.empty((3, 0), dtype=np.int64)]
    for (head_type, relation, tail_type), edge_index in triples.items():
        heads, tails = edge_index.cpu().numpy()
        relation_column = np.full_like(heads, relation_indices[relation])
        blocks.append(
            np.stack([heads + offsets[head_type], relation_column, tails + offsets[tail_type]])
        )
    return relations, np.concatenate(blocks, axis=1)


def _get_node_ids(data: HeteroData) -> np.ndarray:
    """Return an entity id for each item, followed by the ids of the entities."""
    entity_ids, prefix = data["entity"].external_id, "item:"
    while any(entity_id.startswith(prefix) for entity_id in entity_ids):
        prefix = f"_{prefix}"
    return np.concatenate([prefix + data["item"].external_id, entity_ids])


def _write_recbole(
    directory: Path, data: HeteroData, relations: list[str], triples: np.ndarray
) -> None:
    def write_table(role: str, **columns: np.ndarray) -> None:
        path = directory / (_RECBOLE_NAME + ATOMIC_SUFFIXES[role])
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t", lineterminator="\n")
            writer.writerow(f"{name}:token{'_seq' * (name == 'text')}" for name in columns)
            writer.writerows(zip(*columns.values(), strict=True))

    user_ids, item_ids = data["user"].external_id, data["item"].external_id
    for role, (users, items) in _get_parts(data).items():
        write_table(role, user_id=user_ids[users], item_id=item_ids[items])
    text_column = {"text": data["item"].text} if "text" in data["item"] else {}
    write_table("items", item_id=item_ids, **text_column)
    write_table("users", user_id=user_ids)
    node_ids = _get_node_ids(data)
    write_table("links", item_id=item_ids, entity_id=node_ids[: len(item_ids)])
    write_table(
        "triples",
        head_id=node_ids[triples[0]],
        relation_id=np.array(relations, dtype=object)[triples[1]],
        tail_id=node_ids[triples[2]],
    )


def _write_kgat(
    directory: Path, data: HeteroData, relations: list[str], triples: np.ndarray
) -> None:
    def write_rows(name: str, rows: Iterable[Sequence[object]]) -> None:
        with (directory / name).open("w", encoding="utf-8", newline="") as file:
            file.writelines(" ".join(map(str, row)) + "\n" for row in rows)

    for role, pairs in _get_parts(data).items():
        users, items = pairs[:, np.argsort(pairs[0], kind="stable")]
        distinct_users, starts = np.unique(users, return_index=True)
        item_lists = zip(distinct_users, np.split(items, starts[1:]), strict=False)
        write_rows(ADJACENCY_FILES[role], ([user, *row.tolist()] for user, row in item_lists))
    write_rows("kg_final.txt", triples.T.tolist())
    for kind, ids in (
        ("user", data["user"].external_id),
        ("item", data["item"].external_id),
        ("entity", _get_node_ids(data)),
        ("relation", relations),
    ):
        id_column = "org_id"
        if re.search(r"\s", "".join(ids)):
            id_column, ids = ENCODED_ID_COLUMN, [quote(external_id) for external_id in ids]
        rows = [(external_id, index) for index, external_id in enumerate(ids)]
        write_rows(f"{kind}_list.txt", [(id_column, "remap_id"), *rows])
