"""Plain-text tables, in which users' text stays text."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

# Control characters, line separators and bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
MAX_COLUMN_WIDTH = 48


def escape_control_characters(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate."""
    return f"'{text}" if _FORMULA_START.match(text) and not _NUMBER.fullmatch(text) else text


def format_table(columns: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Return one line per row. `alignments` has one `<` or `>` per column."""
    padded_columns = []
    for column, alignment in zip(columns, alignments, strict=True):
        cells = {text: escape_control_characters(text) for text in set(column)}
        width = min(max(map(cell_len, cells.values()), default=0), MAX_COLUMN_WIDTH)
        for text, cell in cells.items():
            padding = " " * (width - cell_len(cell))
            cells[text] = cell + padding if alignment == "<" else padding + cell
        padded_columns.append(map(cells.__getitem__, column))
    return ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]
