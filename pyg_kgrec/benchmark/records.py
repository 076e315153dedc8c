"""The stored form of a study. Every record is JSON, and is written once, when its fit has ended."""

import base64
import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FORMAT_VERSION = 1

# Hyperparameter names and their labels. See `SearchSpace`.
type Point = dict[str, Any]
# The settings, datasets, models and cells of a study. See `manifest.py`.
type Manifest = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    """One dataset, model and training ratio, with its budget.

    Attributes:
        num_trials: The requested trials, or the size of the search space if that is smaller.
        revision: Counts `--rerun`. The records of earlier revisions are ignored.
        rankings_hash: The digest of the ranking files, for a model from another framework.
    """

    dataset: str
    model: str
    train_ratio: float
    num_trials: int
    num_seeds: int
    revision: int = 0
    rankings_hash: str = ""

    @property
    def key(self) -> str:
        return compute_digest([self.dataset, self.model, self.train_ratio, self.revision])


@dataclass(frozen=True)
class TrialRecord:
    """A fit on seed 0, evaluated on validation. `state` is `complete`, `pruned` or `failed`."""

    index: int
    point: Point
    state: str
    seconds: float
    value: float | None = None
    best_epoch: int = 0
    best_epoch_score: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class RunRecord:
    """A final run. `summary` comes from `Experiment.summarize_run`, and is empty after an error."""

    cell_key: str
    selection_key: str
    seed: int
    seconds: float
    summary: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    encoded_user_metrics: str = field(default="", repr=False)
    error: str | None = None

    def decode_user_metrics(self) -> dict[str, np.ndarray]:
        with np.load(io.BytesIO(base64.b64decode(self.encoded_user_metrics))) as arrays:
            return dict(arrays)


@dataclass(frozen=True)
class CellState:
    """The trials of a cell within its budget, and the runs of the hyperparameters they select."""

    cell: Cell
    trials: list[TrialRecord]
    all_runs: list[RunRecord]
    evaluation_key: str

    @property
    def is_search_finished(self) -> bool:
        return len(self.trials) == self.cell.num_trials

    @property
    def best_trial(self) -> TrialRecord | None:
        """The complete trial with the highest validation value. The earliest one wins a tie."""
        complete_trials = [trial for trial in self.trials if trial.state == "complete"]
        return max(complete_trials, key=lambda trial: trial.value or 0.0, default=None)

    @property
    def selected_point(self) -> Point | None:
        """`None` while the search is unfinished, or if all its trials failed."""
        if self.cell.num_trials == 0:
            return {}
        best_trial = self.best_trial
        return best_trial.point if best_trial and self.is_search_finished else None

    @property
    def selection_key(self) -> str:
        """Identifies what a final run depends on, apart from the cell and the seed."""
        return compute_digest([self.selected_point, self.cell.rankings_hash or self.evaluation_key])

    @property
    def runs(self) -> list[RunRecord]:
        selection_key = self.selection_key
        runs = {run.seed: run for run in self.all_runs[::-1] if run.selection_key == selection_key}
        return [runs[seed] for seed in range(self.cell.num_seeds) if seed in runs]

    @property
    def scored_runs(self) -> list[RunRecord]:
        return [run for run in self.runs if run.error is None]

    @property
    def num_pending_fits(self) -> int:
        cell = self.cell
        if self.is_search_finished and self.selected_point is None:
            return 0
        return cell.num_trials - len(self.trials) + cell.num_seeds - len(self.runs)


def encode_user_metrics(user_metrics: Mapping[str, Any]) -> str:
    """Compress one tensor per metric into text."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **{name: row.cpu().numpy() for name, row in user_metrics.items()})
    return base64.b64encode(buffer.getvalue()).decode()


def convert_to_json(value: Any) -> Any:
    """Return `value` as it reads back from JSON. A class or function becomes its name."""

    def convert_object(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        return getattr(item, "__qualname__", None) or str(item)

    return json.loads(json.dumps(value, default=convert_object))


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
