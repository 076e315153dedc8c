"""The record of what a reader read and dropped, stored as `data.read_report`."""

import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

from torch_geometric.data import HeteroData

from pyg_kgrec.errors import DataWarning


@dataclass
class ReadReport:
    """JSON-serialisable facts about one call of a reader."""

    layout: str
    sources: list[dict[str, Any]] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)
    dropped: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    min_rating: float | None = None

    def add_source(self, source: str, role: str, row_count: int) -> None:
        """Record a file or DataFrame."""
        self.sources.append({"source": source, "role": role, "row_count": row_count})

    def add_column(self, source: str, column: str, usage: str) -> None:
        """Record how a column other than an id was used."""
        self.columns.append({"source": source, "column": column, "usage": usage})

    def add_dropped_rows(self, source: str, reason: str, row_count: int) -> None:
        """Record `row_count` dropped rows, unless it is 0."""
        if row_count:
            self.dropped.append({"source": source, "reason": reason, "row_count": int(row_count)})

    def attach_to(self, data: HeteroData) -> HeteroData:
        """Set `data.read_report` and emit the warnings."""
        data.read_report = asdict(self)
        for message in self.warnings:
            warnings.warn(message, DataWarning, stacklevel=3)
        return data
