"""The entry points for files and DataFrames. See docs/data.md."""

from pathlib import Path
from typing import Any

import pandas as pd
from torch_geometric.data import HeteroData

from pyg_kgrec.data.assembly import assemble_dataset
from pyg_kgrec.data.downloads import fetch_dataset, get_named_datasets
from pyg_kgrec.data.frames import convert_frame
from pyg_kgrec.data.layouts import detect_layout, list_files, read_directory
from pyg_kgrec.data.options import parse_read_options
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.synthetic import generate_demo_dataset
from pyg_kgrec.errors import InputError, describe_unknown_name


def load_dataset(name_or_directory: str | Path, **options: Any) -> HeteroData:
    """Read a dataset directory, or a named dataset, which is downloaded on first use.

    Args:
        name_or_directory: A directory in the RecBole, KGAT, KGCN or plain-table layout, `demo`, or
            a name such as `lastfm`. A directory that holds a dataset takes precedence over a name.
        **options: The fields of `pyg_kgrec.data.options.ReadOptions`.
    """
    read_options = parse_read_options(options)
    if not isinstance(name_or_directory, str | Path) or name_or_directory == "":
        raise InputError(
            f"name_or_directory must be a non-empty str or a Path, got {name_or_directory!r:.60}. "
            "Use build_dataset for DataFrames."
        )
    directory = Path(name_or_directory).expanduser()
    name = str(name_or_directory).lower()
    known_names = ["demo", *get_named_datasets()]
    is_local = directory.is_dir() and (
        name not in known_names
        or read_options.interactions_file
        or detect_layout(list_files(directory))
    )
    if is_local:
        name = directory.resolve().name
    elif name == "demo":
        if read_options != parse_read_options({}):
            raise InputError(f"demo is generated, so it takes no options; got {sorted(options)}.")
        return generate_demo_dataset()
    elif name in known_names:
        directory = fetch_dataset(name)
    elif directory.is_file():
        raise InputError(
            f"{directory} is a file. Pass its directory, and name the file in interactions_file "
            "(--interactions-file)."
        )
    else:
        unknown_name = describe_unknown_name("dataset", str(name_or_directory), known_names)
        raise InputError(f"{directory}: no such directory. {unknown_name}")
    tables, report = read_directory(directory, read_options)
    return assemble_dataset(tables, read_options, report, name)


def build_dataset(
    interactions: pd.DataFrame,
    items: pd.DataFrame | None = None,
    users: pd.DataFrame | None = None,
    triples: pd.DataFrame | None = None,
    item_entity_links: pd.DataFrame | None = None,
    *,
    name: str = "dataset",
    **options: Any,
) -> HeteroData:
    """Build a dataset from DataFrames. Ids of any type become strings.

    Args:
        interactions: `user_id` and `item_id`, optionally with `rating`, `label` and `timestamp`.
        items: `item_id` and attribute columns. Items without interactions can be recommended.
        users: `user_id` and attribute columns.
        triples: `head`, `relation` and `tail`.
        item_entity_links: `item_id` and `entity_id`. Without it, triples name items by their ids.
        name: Labels results.
        **options: The fields of `pyg_kgrec.data.options.ReadOptions`, except the file names.
    """
    if file_options := [option for option in options if option.endswith("_file")]:
        raise InputError(f"build_dataset reads no files; pass {file_options} to load_dataset.")
    read_options = parse_read_options(options)
    tables = {"interactions": convert_frame(interactions, "interactions")}
    for role, argument, frame in (
        ("items", "items", items),
        ("users", "users", users),
        ("triples", "triples", triples),
        ("links", "item_entity_links", item_entity_links),
    ):
        if frame is not None:
            tables[role] = convert_frame(frame, argument)
    return assemble_dataset(tables, read_options, ReadReport("dataframes"), name)
