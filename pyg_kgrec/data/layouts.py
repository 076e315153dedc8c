"""Detect the layout of a dataset directory, and read its tables."""

from collections.abc import Mapping
from pathlib import Path

from pyg_kgrec.data.assembly import get_id_columns
from pyg_kgrec.data.delimited import read_delimited_table
from pyg_kgrec.data.frames import read_parquet_table
from pyg_kgrec.data.integer_layouts import read_integer_layout
from pyg_kgrec.data.options import ReadOptions
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.table import Table
from pyg_kgrec.errors import InputError

TABLE_ROLES = ("interactions", "items", "users", "triples", "links")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
ATOMIC_SUFFIXES = {
    "interactions": ".train.inter",
    "validation": ".valid.inter",
    "test": ".test.inter",
    "history": ".history.inter",
    "triples": ".kg",
    "links": ".link",
    "items": ".item",
    "users": ".user",
}
_INTEGER_LAYOUT_FILES = {
    "kgat": ("train.txt", "test.txt", "kg_final.txt"),
    "kgcn": ("ratings_final.txt", "kg_final.txt"),
}


def list_files(directory: Path) -> dict[str, Path]:
    """Return the visible files of `directory` by lower-case name."""
    try:
        paths = sorted(directory.iterdir())
    except OSError as error:
        raise InputError(f"{directory}: cannot list the directory: {error.strerror}.") from error
    return {path.name.lower(): path for path in paths if not path.name.startswith(".")}


def detect_layout(files: Mapping[str, Path]) -> str | None:
    """Return `tables`, `recbole`, `kgat` or `kgcn`, or None without an interaction file."""
    if any(f"interactions{suffix}" in files for suffix in _TABLE_SUFFIXES):
        return "tables"
    if any(name.endswith(".inter") for name in files):
        return "recbole"
    if "ratings_final.txt" in files:
        return "kgcn"
    return "kgat" if files.keys() & set(_INTEGER_LAYOUT_FILES["kgat"]) else None


def read_directory(directory: Path, options: ReadOptions) -> tuple[dict[str, Table], ReadReport]:
    """Return the tables of `directory` by role. File options replace the layout's files."""
    files = list_files(directory)
    layout = "tables" if options.interactions_file else detect_layout(files)
    if layout is None:
        found = ", ".join(path.name for path in list(files.values())[:10]) or "no files"
        raise InputError(
            f"{directory}: no interaction file. Expected interactions.csv (or .tsv, .parquet), "
            "NAME.inter, train.txt or ratings_final.txt, or a file name in interactions_file "
            f"(--interactions-file); found {found}."
        )
    report = ReadReport(layout)
    paths = {
        role: _resolve_file(directory, Path(name))
        for role in TABLE_ROLES
        if (name := getattr(options, f"{role}_file"))
    }
    tables = {}
    if layout == "tables":
        for role in TABLE_ROLES:
            names = [role + suffix for suffix in _TABLE_SUFFIXES if role + suffix in files]
            if names and role not in paths:
                paths[role] = _select_only_file(directory, [files[name] for name in names])
        report.notes += [
            f"{path} was not read."
            for path in files.values()
            if path.suffix.lower() in _TABLE_SUFFIXES and path not in paths.values()
        ]
    elif layout == "recbole":
        paths = _find_atomic_files(directory, files, paths)
    else:
        for name in _INTEGER_LAYOUT_FILES[layout]:
            if name not in files:
                raise InputError(
                    f"{directory / name}: no such file; the {layout.upper()} layout requires it."
                )
        tables = read_integer_layout(files, layout, report)
    for role, path in paths.items():
        if path.suffix.lower() == ".parquet":
            tables[role] = read_parquet_table(path)
        else:
            tables[role] = read_delimited_table(path, get_id_columns(role, options))
    return tables, report


def _resolve_file(directory: Path, path: Path) -> Path:
    """Return `path` relative to `directory` or, if only that exists, to the working directory."""
    path = path.expanduser()
    return path if path.exists() and not (directory / path).exists() else directory / path


def _select_only_file(directory: Path, paths: list[Path]) -> Path:
    if len(paths) > 1:
        names = " and ".join(path.name for path in paths)
        raise InputError(f"{directory}: {names} have the same role. Keep only one of them.")
    return paths[0]


def _find_atomic_files(
    directory: Path, files: Mapping[str, Path], named_paths: Mapping[str, Path]
) -> dict[str, Path]:
    is_split = any(name.endswith((".train.inter", ".valid.inter", ".test.inter")) for name in files)
    suffixes = ATOMIC_SUFFIXES if is_split else ATOMIC_SUFFIXES | {"interactions": ".inter"}
    paths = {}
    for role, suffix in suffixes.items():
        if matches := [path for name, path in files.items() if name.endswith(suffix)]:
            paths[role] = _select_only_file(directory, matches)
    paths |= named_paths

    required_roles = ["interactions", "test"] if is_split else []
    if "triples" not in named_paths and paths.keys() & {"triples", "links"}:
        required_roles += ["triples", "links"]
    for role in required_roles:
        if role not in paths:
            stem = next(iter(paths.values())).name.split(".")[0]
            raise InputError(
                f"{directory / (stem + suffixes[role])}: no such file; the other RecBole files "
                "in the directory require it."
            )
    return paths
