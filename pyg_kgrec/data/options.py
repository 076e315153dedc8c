"""The options that `load_dataset` and `build_dataset` accept. See docs/data.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from pyg_kgrec.errors import InputError, describe_unknown_name


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """File names, column names and filters. `None` selects the conventional name, if present."""

    interactions_file: str | Path | None = None
    items_file: str | Path | None = None
    users_file: str | Path | None = None
    triples_file: str | Path | None = None
    links_file: str | Path | None = None

    user_column: str = "user_id"
    item_column: str = "item_id"
    rating_column: str | None = None
    label_column: str | None = None
    time_column: str | None = None
    head_column: str = "head"
    relation_column: str = "relation"
    tail_column: str = "tail"
    entity_column: str = "entity_id"

    title_column: str | None = None
    text_columns: Sequence[str] = ()
    category_columns: Sequence[str] = ()
    ignored_columns: Sequence[str] = ()
    list_separator: str | None = None

    min_rating: float | None = None
    split_by_time: bool = False
    split_by_time_per_user: bool = False
    date_format: str | None = None
    decimal_separator: str | None = None

    @property
    def has_time_split(self) -> bool:
        return self.split_by_time or self.split_by_time_per_user

    def __post_init__(self) -> None:
        if self.min_rating is not None and not (
            isinstance(self.min_rating, Real) and math.isfinite(self.min_rating)
        ):
            raise InputError(f"min_rating must be a finite number, got {self.min_rating!r}.")
        if self.decimal_separator not in (None, ".", ","):
            raise InputError(
                f"decimal_separator must be '.' or ',', got {self.decimal_separator!r}."
            )
        if self.list_separator == "":
            raise InputError("list_separator must not be empty.")
        for name in ("text_columns", "category_columns", "ignored_columns"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))


def parse_read_options(options: Mapping[str, Any]) -> ReadOptions:
    """Validate keyword arguments, and name the closest match of an unknown one."""
    known_names = [field.name for field in fields(ReadOptions)]
    for name in options:
        if name not in known_names:
            raise InputError(describe_unknown_name("dataset option", name, known_names))
    return ReadOptions(**options)
