"""The statistics of each table row: mean, spread, and a paired t-test against the reference."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.special

from pyg_kgrec.benchmark.records import CellState, Manifest, RunRecord
from pyg_kgrec.benchmark.report.results import TESTED_METRICS, get_recipe, list_metrics
from pyg_kgrec.benchmark.settings import BASELINE_MODEL

SIGNIFICANCE_LEVEL = 0.01


@dataclass
class Comparison:
    """The mean difference from the reference model, and its two-sided p-values."""

    difference: float
    p_value: float
    adjusted_p_value: float = math.nan


@dataclass
class Row:
    """One dataset, ratio and model. `comparisons` is keyed by metric."""

    state: CellState
    recipe: str
    comparisons: dict[str, Comparison] = field(default_factory=dict)

    @property
    def model(self) -> str:
        return self.state.cell.model

    @cached_property
    def runs(self) -> list[RunRecord]:
        return self.state.scored_runs

    @property
    def device(self) -> str:
        return "+".join(sorted({run.summary["device"].partition(":")[0] for run in self.runs}))

    def list_scores(self, metric: str) -> list[float]:
        return [run.summary["test"][metric] for run in self.runs if metric in run.summary["test"]]

    def compute_mean(self, metric: str) -> float | None:
        scores = self.list_scores(metric)
        return statistics.fmean(scores) if scores else None

    def compute_deviation(self, metric: str) -> float | None:
        """Return the sample standard deviation over seeds, which one seed does not have."""
        scores = self.list_scores(metric)
        return statistics.stdev(scores) if len(scores) > 1 else None

    def compute_median_seconds(self, name: str = "fit_seconds") -> float | None:
        """The median ignores the one-off library initialisation in a process's first fit."""
        seconds = [run.summary[name] for run in self.runs if name in run.summary]
        return statistics.median(seconds) if seconds else None


@dataclass(frozen=True)
class Group:
    """The rows that share a dataset and a training ratio."""

    dataset: str
    train_ratio: float
    rows: list[Row]

    def find_row(self, model: str) -> Row | None:
        return next((row for row in self.rows if row.model == model), None)


def compute_paired_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of a paired t-test. Identical samples give 1."""
    if len(differences) < 2 or np.abs(differences).max() < 1e-12:
        return 1.0
    standard_error = differences.std(ddof=1) / math.sqrt(len(differences))
    if standard_error == 0:
        return 0.0
    statistic = abs(differences.mean()) / standard_error
    return float(2 * scipy.special.stdtr(len(differences) - 1, -statistic))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's step-down correction."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def summarize_states(
    manifest: Manifest, states: Sequence[CellState], reference_model: str
) -> list[Group]:
    """Group the rows, and test each against the reference. A metric is one family of tests."""
    datasets, models = list(manifest["datasets"]), list(manifest["models"])
    groups: dict[tuple[str, float], Group] = {}
    for state in sorted(
        states,
        key=lambda state: (
            datasets.index(state.cell.dataset),
            -state.cell.train_ratio,
            state.cell.model == BASELINE_MODEL,
            models.index(state.cell.model),
        ),
    ):
        key = (state.cell.dataset, state.cell.train_ratio)
        row = Row(state, get_recipe(manifest, state.cell.model))
        groups.setdefault(key, Group(*key, [])).rows.append(row)

    metrics = list_metrics(manifest, TESTED_METRICS)
    for group in groups.values():
        if reference := group.find_row(reference_model):
            _compare_rows(group, reference, metrics)
    rows = [row for group in groups.values() for row in group.rows]
    for metric in metrics:
        family = [row.comparisons[metric] for row in rows if metric in row.comparisons]
        adjusted_p_values = adjust_p_values([comparison.p_value for comparison in family])
        for comparison, p_value in zip(family, adjusted_p_values, strict=True):
            comparison.adjusted_p_value = p_value
    return list(groups.values())


def _compare_rows(group: Group, reference: Row, metrics: Sequence[str]) -> None:
    """Pair the test users, each averaged over the seeds that both models have."""
    baselines = {run.seed: run.decode_user_metrics() for run in reference.runs}
    for row in group.rows:
        pairs = [
            (run.decode_user_metrics(), baselines[run.seed])
            for run in row.runs
            if row is not reference and run.seed in baselines
        ]
        for metric in metrics:
            if pairs and all(metric in values for pair in pairs for values in pair):
                differences = np.mean([ours[metric] - other[metric] for ours, other in pairs], 0)
                p_value = compute_paired_p_value(differences)
                row.comparisons[metric] = Comparison(float(differences.mean()), p_value)
