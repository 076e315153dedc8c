"""Read the KGAT and KGCN layouts, whose files hold rows of integers without a header."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyg_kgrec.data.delimited import read_utf8
from pyg_kgrec.data.report import ReadReport
from pyg_kgrec.data.table import Table
from pyg_kgrec.errors import InputError

# In the header of an id list, this name marks percent-encoded ids. `export_split` writes it.
ENCODED_ID_COLUMN = "percent_encoded_org_id"
ADJACENCY_FILES = {
    "interactions": "train.txt",
    "validation": "valid.txt",
    "test": "test.txt",
    "history": "history.txt",
}


@dataclass(frozen=True)
class _IntegerRows:
    """The non-empty lines of a file, in CSR form."""

    values: np.ndarray
    lengths: np.ndarray
    line_numbers: np.ndarray


def _read_lines(path: Path) -> bytes:
    return read_utf8(path).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _read_integer_rows(path: Path) -> _IntegerRows:
    content = _read_lines(path).translate(bytes.maketrans(b',;"', b"   "))
    # Blank out a header or title above the first digit, and the `.0` of integers saved as floats.
    header = re.match(rb"(?:[^0-9\n]*\n)*", content)[0]  # type: ignore[index]
    content = b"\n" * header.count(b"\n") + content[len(header) :]
    if b"." in content:
        content = re.sub(rb"\.0+\b", b"", content)
    text = pa.array([content], pa.large_binary()).view(pa.large_string())
    lines = pc.utf8_trim_whitespace(pc.split_pattern(text, "\n").flatten())
    is_used = pc.not_equal(lines, "")
    line_numbers = np.flatnonzero(is_used) + 1
    rows = pc.ascii_split_whitespace(lines.filter(is_used))
    lengths, tokens = pc.list_value_length(rows).to_numpy(), rows.flatten()
    is_valid = pc.and_(pc.ascii_is_decimal(tokens), pc.less_equal(pc.binary_length(tokens), 18))
    if (index := pc.index(is_valid, False).as_py()) >= 0:
        line_number = np.repeat(line_numbers, lengths)[index]
        raise InputError(
            f"{path}, line {line_number}: expected a non-negative integer, "
            f"found {tokens[index].as_py()[:40]!r}."
        )
    return _IntegerRows(tokens.cast(pa.int64()).to_numpy(), lengths, line_numbers)


def _read_three_columns(path: Path, names: tuple[str, str, str]) -> "_IntegerTable":
    rows = _read_integer_rows(path)
    if (ragged := np.flatnonzero(rows.lengths != 3)).size:
        raise InputError(
            f"{path}, line {rows.line_numbers[ragged[0]]}: expected 3 fields "
            f"({', '.join(names)}), found {rows.lengths[ragged[0]]}."
        )
    columns = dict(zip(names, rows.values.reshape(-1, 3).T, strict=True))
    return _IntegerTable(path, columns, rows.line_numbers)


def _read_adjacency_list(path: Path) -> "_IntegerTable":
    rows = _read_integer_rows(path)
    starts = np.cumsum(rows.lengths) - rows.lengths
    columns = {
        "user_id": np.repeat(rows.values[starts], rows.lengths - 1),
        "item_id": np.delete(rows.values, starts),
    }
    return _IntegerTable(path, columns, np.repeat(rows.line_numbers, rows.lengths - 1))


@dataclass(frozen=True)
class _IdList:
    """The original id of each integer id, in ascending order of the integer."""

    path: Path
    integers: np.ndarray
    ids: pa.Array


def _read_id_list(path: Path | None, report: ReadReport) -> _IdList | None:
    """Read `org_id remap_id [...]` lines. Return None if the list cannot name the nodes."""
    if path is None:
        return None
    lines = _read_lines(path).decode().split("\n")
    header = lines[0].lower().split()
    has_header = header[1:2] == ["remap_id"]
    ids = {}
    for line_number, line in enumerate(lines[has_header:], start=has_header + 1):
        if line.strip():
            # An original id may contain spaces, unless further columns follow the integer.
            fields = line.split() if has_header and len(header) > 2 else line.rsplit(maxsplit=1)
            if len(fields) < 2 or not fields[1].isdecimal() or len(fields[1]) > 18:
                report.warnings.append(
                    f"{path}, line {line_number}: expected 'org_id remap_id'. The file is "
                    "ignored, and the integers are the ids."
                )
                return None
            ids[int(fields[1])] = unquote(fields[0]) if ENCODED_ID_COLUMN in header else fields[0]
    if len(set(ids.values())) < len(ids):
        report.warnings.append(f"{path}: org_id is not unique, so the integers are the ids.")
        return None
    integers = sorted(ids)
    strings = pa.array([ids[integer] for integer in integers], pa.string())
    return _IdList(path, np.array(integers, dtype=np.int64), strings)


@dataclass(frozen=True)
class _IntegerTable:
    path: Path
    columns: dict[str, np.ndarray]
    line_numbers: np.ndarray | None = None

    def locate_row(self, row_index: int) -> str:
        if self.line_numbers is None:
            return str(self.path)
        return f"{self.path}, line {self.line_numbers[row_index]}"

    def convert_to_table(self, id_lists: Mapping[str, _IdList | None]) -> Table:
        """Replace each integer by its original id where its column has a list, or by its digits."""
        columns = {}
        for name, integers in self.columns.items():
            strings = pa.array(integers)
            if id_list := id_lists.get(name):
                indices = pc.index_in(strings, pa.array(id_list.integers))
                if indices.null_count:
                    row_index = pc.index(indices.is_null(), True).as_py()
                    raise InputError(
                        f"{self.locate_row(row_index)}: {name} {integers[row_index]} is not in "
                        f"{id_list.path}."
                    )
                strings = id_list.ids.take(indices)
            columns[name] = pa.chunked_array([strings.cast(pa.string())])
        return Table(str(self.path), columns, self.locate_row)


def read_integer_layout(
    files: Mapping[str, Path], layout: str, report: ReadReport
) -> dict[str, Table]:
    """Return the tables of a KGAT or KGCN directory by role, given its files by lower-case name."""
    if layout == "kgat":
        tables = {
            role: _read_adjacency_list(files[name])
            for role, name in ADJACENCY_FILES.items()
            if name in files
        }
    else:
        path = files["ratings_final.txt"]
        tables = {"interactions": _read_three_columns(path, ("user_id", "item_id", "label"))}
    users, items, entities, relations = (
        _read_id_list(files.get(f"{kind}_list.txt"), report)
        for kind in ("user", "item", "entity", "relation")
    )
    item_integers = [table.columns["item_id"] for table in tables.values()]
    last_item = max(integers.max(initial=-1) for integers in item_integers)
    triples = tables["triples"] = _read_three_columns(
        files["kg_final.txt"], ("head", "relation", "tail")
    )

    # Items are the entities with the lowest integers.
    nodes = np.unique(np.concatenate([triples.columns["head"], triples.columns["tail"]]))
    if entities and not np.isin(nodes, entities.integers).all():
        report.warnings.append(
            f"{entities.path}: entities are missing, so the integers are the ids."
        )
        entities = None
    linked = np.intersect1d(nodes, items.integers) if items else nodes[nodes <= last_item]
    catalogue = items.integers if items else np.unique(np.concatenate([linked, *item_integers]))
    tables["links"] = _IntegerTable(triples.path, {"item_id": linked, "entity_id": linked})
    tables["items"] = _IntegerTable(items.path if items else triples.path, {"item_id": catalogue})
    if users:
        tables["users"] = _IntegerTable(users.path, {"user_id": users.integers})

    id_lists = {"user_id": users, "item_id": items, "relation": relations}
    id_lists |= dict.fromkeys(("head", "tail", "entity_id"), entities)
    return {role: table.convert_to_table(id_lists) for role, table in tables.items()}
