"""Read CSV, TSV and RecBole atomic files.

The header is the first line that has the required column names, and it shows the delimiter.
pyarrow parses the rows. It accepts unbalanced quotes and reports no line numbers, so `csv.reader`
validates files that contain quotes and locates rows for error messages.
"""

import csv
import io
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pyg_kgrec.data.limits import MAX_COLUMNS, MAX_HEADER_LINE, MAX_ROW_BYTES, check_file
from pyg_kgrec.data.table import Table, describe_missing_columns, get_column_key
from pyg_kgrec.errors import InputError

DELIMITERS = ("\t", ",", ";", "|")


def read_utf8(path: Path) -> bytes:
    """Return the content of a UTF-8, UTF-16 or cp1252 file as UTF-8 without a byte-order mark."""
    check_file(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from error
    if not content.isascii():
        # The library's plausibility score rejects cp1252 ids and prefers cp1252 for some UTF-8.
        matches = charset_normalizer.from_bytes(
            content,
            cp_isolation=["utf_8", "utf_16", "cp1252"],
            threshold=math.inf,
            preemptive_behaviour=False,
        )
        match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
        content = b"\0" if match is None else str(match).encode()
    if b"\0" in content:
        raise InputError(f"{path}: not a text file in UTF-8, UTF-16 or cp1252.")
    return content


@dataclass(frozen=True)
class _Body:
    """The content of a file and the dialect of the rows below its header."""

    path: Path
    content: bytes
    header: list[str]
    header_line: int
    offset: int
    delimiter: str
    has_quotes: bool
    # Whether the header has spaces around its delimiters, as in `user_id, item_id`.
    is_padded: bool

    def create_reader(self) -> "csv.Reader":  # type: ignore[name-defined]
        stream = io.BytesIO(self.content)
        stream.seek(self.offset)
        return csv.reader(
            io.TextIOWrapper(stream, encoding="utf-8", newline=""),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=True,
        )

    def iterate_rows(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the location and the fields of each row, and raise at a syntax error."""
        reader = self.create_reader()
        while True:
            location = f"{self.path}, line {self.header_line + reader.line_num + 1}"
            try:
                row = next(reader, None)
            except csv.Error as error:
                raise InputError(
                    f"{location}: unclosed or misplaced quote, or truncated file ({error})."
                ) from error
            if row is None:
                return
            yield location, row

    def locate_row(self, row_index: int) -> str:
        rows = replace(self, content=read_utf8(self.path)).iterate_rows()
        locations = (location for location, row in rows if len(row) == len(self.header))
        return next(islice(locations, row_index, None))

    def check_rows(self) -> None:
        """Raise at the first syntax error or ragged row."""
        for location, row in self.iterate_rows():
            if len(row) != len(self.header) and "".join(row).strip():
                cause = (
                    "the row or the file is truncated"
                    if len(row) < len(self.header)
                    else f"a value that contains {self.delimiter!r} must be quoted"
                )
                raise InputError(
                    f"{location}: expected {len(self.header)} fields as in the header, "
                    f"found {len(row)}; {cause}."
                )


def read_delimited_table(path: Path, required_columns: Sequence[Sequence[str]]) -> Table:
    """Read a delimited text file.

    Args:
        path: The file.
        required_columns: For each column that the header must have, its accepted names.
    """
    body = _validate_quotes(_find_header(path, read_utf8(path), required_columns))
    names = [name.strip() or f"Unnamed: {index}" for index, name in enumerate(body.header)]
    location = f"{path}, line {body.header_line}"
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{location}: {len(names):,} columns exceed the limit of {MAX_COLUMNS:,}.")
    if len(set(names)) < len(names):
        raise InputError(f"{location}: the column {max(names, key=names.count)!r} is repeated.")
    columns = _parse_rows(body, names)
    if body.is_padded:
        columns = {name: pc.utf8_trim_whitespace(column) for name, column in columns.items()}
    # The table outlives the content, which `locate_row` reads again for a message.
    locate_row = replace(body, content=b"").locate_row
    table = Table(str(path), columns, locate_row, delimiter=body.delimiter)

    required_keys = {get_column_key(name) for aliases in required_columns for name in aliases}
    if (
        body.content.endswith(body.delimiter.encode())
        and get_column_key(names[-1]) in required_keys
    ):
        raise InputError(
            f"{path}, line {len(body.content.splitlines())}: the file is truncated before the "
            f"value of {names[-1]!r}."
        )

    # Concatenated exports repeat the header.
    is_header = np.ones(table.row_count, dtype=bool)
    for name, column in zip(body.header, table.columns.values(), strict=True):
        if is_header.any():
            is_header &= pc.equal(column, name.strip()).to_numpy()
    return table.filter_rows(~is_header).drop_blank_rows()


def _find_header(path: Path, content: bytes, required_columns: Sequence[Sequence[str]]) -> _Body:
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")
    candidates, offset = [], 0
    for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE), start=1):
        offset += len(line.encode())
        if not line.strip():
            continue
        line_candidates = []
        for delimiter in DELIMITERS:
            reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
            header = next(reader)
            keys = {get_column_key(name) for name in header}
            missing = [
                names[0]
                for names in required_columns
                if keys.isdisjoint(map(get_column_key, names))
            ]
            line_candidates.append((missing, header, line_number, delimiter))
        candidates.append(min(line_candidates, key=lambda entry: (len(entry[0]), -len(entry[1]))))
        missing, header, _, delimiter = candidates[-1]
        if not missing:
            has_quotes = content.find(b'"', offset) >= 0
            is_padded = any(cell != cell.strip() for cell in line.rstrip("\r\n").split(delimiter))
            return _Body(
                path, content, header, line_number, offset, delimiter, has_quotes, is_padded
            )
    if not candidates:
        raise InputError(f"{path}: the file is empty.")
    missing, header, line_number, _ = min(
        candidates, key=lambda entry: (len(entry[0]), len(entry[1]) == 1)
    )
    raise InputError(describe_missing_columns(f"{path}, line {line_number}", missing, header))


def _validate_quotes(body: _Body) -> _Body:
    if not body.has_quotes:
        return body
    try:
        deque(body.create_reader(), maxlen=0)
    except csv.Error:
        # Spreadsheets quote tab-separated values, but the TSV format itself has no quoting.
        if body.delimiter == "\t" and b'"' not in body.content[: body.offset]:
            return replace(body, has_quotes=False)
        body.check_rows()
    return body


def _parse_rows(body: _Body, names: list[str]) -> dict[str, pa.ChunkedArray]:
    if body.offset == len(body.content):
        return {name: pa.chunked_array([], pa.string()) for name in names}
    if body.is_padded and body.has_quotes:
        # pyarrow does not recognise a quote after a space.
        body.check_rows()
        rows = [row for row in body.create_reader() if len(row) == len(names)]
        return {
            name: pa.chunked_array([[row[index] for row in rows]], pa.string())
            for index, name in enumerate(names)
        }
    blank_characters = f' \t"{body.delimiter}'
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body.content).slice(body.offset),
            pyarrow.csv.ReadOptions(column_names=names, block_size=MAX_ROW_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=body.delimiter,
                quote_char='"' if body.has_quotes else False,
                newlines_in_values=body.has_quotes,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(blank_characters) else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        body.check_rows()
        raise InputError(f"{body.path}: cannot parse the file: {error}") from error
    return dict(zip(names, table.columns, strict=True))
