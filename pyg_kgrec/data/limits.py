"""Size limits of the readers. See docs/data.md."""

from pathlib import Path

from pyg_kgrec.errors import InputError

MAX_FILE_BYTES = 16 * 2**30
MAX_ROW_COUNT = 500_000_000
MAX_ROW_BYTES = 16 * 2**20
MAX_COLUMNS = 2_000
MAX_HEADER_LINE = 100
MAX_RELATIONS = 50_000


def check_file(path: Path) -> None:
    """Raise unless `path` is a regular file of at most `MAX_FILE_BYTES`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: {byte_count / 2**30:.1f} GiB exceeds the limit of "
            f"{MAX_FILE_BYTES / 2**30:g} GiB per file."
        )


def check_count(source: str, kind: str, count: int, limit: int) -> None:
    """Raise if `source` has more than `limit` objects of the plural `kind`."""
    if count > limit:
        raise InputError(f"{source}: {count:,} {kind} exceed the limit of {limit:,}.")
