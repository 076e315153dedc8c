"""`load_dataset`: resolve a name or directory, detect its layout and read it."""

from pathlib import Path
from typing import Any

from torch_geometric.data import HeteroData

from pyg_kgrec.data.assembly import assemble_dataset, get_id_columns
from pyg_kgrec.data.delimited import read_delimited_table
from pyg_kgrec.data.integer_layouts import read_integer_layout
from pyg_kgrec.data.options import parse_read_options
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.errors import InputError


def load_dataset(name_or_directory: str | Path, **options: Any) -> HeteroData:
    """Read a named dataset or a directory."""
    read_options = parse_read_options(options)
    if name_or_directory == "demo":
        from pyg_kgrec.data.synthetic import generate_demo_dataset

        return generate_demo_dataset()
    directory = Path(name_or_directory)
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory.")
    files = {path.name.lower(): path for path in directory.iterdir()}
    if "kg_final.txt" in files:
        report = ReadReport("kgat" if "train.txt" in files else "kgcn")
        tables = read_integer_layout(files, report)
    else:
        report, tables = ReadReport("recbole"), {}
        suffixes = {
            ".valid.inter": "validation",
            ".test.inter": "test",
            ".inter": "interactions",
            ".kg": "triples",
            ".link": "links",
            ".item": "items",
            ".user": "users",
        }
        for name, path in files.items():
            if role := next(
                (suffixes[suffix] for suffix in suffixes if name.endswith(suffix)), None
            ):
                tables[role] = read_delimited_table(path, get_id_columns(role, read_options))
        if "interactions" not in tables:
            raise InputError(f"{directory}: no interaction file.")
    return assemble_dataset(tables, read_options, report, directory.resolve().name)
