"""Tables of the per-run diagnostics, averaged over seeds."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyg_kgrec.benchmark.report.summary import Group, Row
from pyg_kgrec.benchmark.report.tables import Table, format_number

NUM_LISTED_SCALARS = 5
MIN_CORRELATED_MODELS = 3


def _compute_mean(row: Row, name: str) -> float | None:
    values = [run.diagnostics[name] for run in row.runs if name in run.diagnostics]
    return statistics.fmean(values) if values else None


def create_diagnostic_tables(group: Group, metric: str) -> Iterator[Table]:
    """Yield the tables of one dataset and ratio. `metric` is a recall."""
    rows = [row for row in group.rows if row.runs and row.runs[0].diagnostics]
    if not rows:
        return
    location = f"{group.dataset}, train ratio {group.train_ratio}"
    yield _create_model_table(rows, metric, location)
    yield from _create_correlation_table(rows, metric, location)
    yield from _create_scalar_table(rows, location)
    for name, title, count_name in (
        ("by_history_length", "history length", "num_users"),
        ("by_item_popularity", "item popularity", "num_held_out_rows"),
    ):
        yield _create_breakdown_table(
            rows, name, metric, count_name, f"{location}: {metric} by {title}"
        )


def _create_model_table(rows: Sequence[Row], metric: str, location: str) -> Table:
    columns = ["model", metric, "sampled I-NDCG", "parameters", "epoch (s)"]
    return Table(
        f"{location}: complexity and aggregation coefficients",
        [*columns, "coefficient mean", "coefficient variance"],
        [
            [
                row.model,
                format_number(row.compute_mean(metric)),
                format_number(_compute_mean(row, "sampled_i_ndcg")),
                format_number(_compute_mean(row, "num_parameters"), ",.0f"),
                format_number(row.compute_median_seconds("median_epoch_seconds") or None, ".3g"),
                format_number(_compute_mean(row, "coefficient_mean"), ".4g"),
                format_number(_compute_mean(row, "coefficient_variance"), ".4g"),
            ]
            for row in rows
        ],
    )


def _create_correlation_table(rows: Sequence[Row], metric: str, location: str) -> Iterator[Table]:
    """Correlate recall with complexity, over the models that are trained in epochs."""
    frame = pd.DataFrame(
        {
            metric: row.compute_mean(metric),
            "seconds per epoch": row.compute_median_seconds("median_epoch_seconds"),
            "trainable parameters": _compute_mean(row, "num_parameters"),
        }
        for row in rows
        if row.runs[0].summary["num_epochs"]
    )
    if len(frame) >= MIN_CORRELATED_MODELS:
        correlations = [frame.corr(method)[metric] for method in ("pearson", "spearman")]
        yield Table(
            f"{location}: correlation of {metric} with complexity, over {len(frame)} models",
            ["measure of complexity", "Pearson", "Spearman"],
            [
                [name, *(_format_finite(column[name], "+.2f") for column in correlations)]
                for name in frame.columns[1:]
            ],
        )


def _format_finite(value: float, specification: str = ".4f") -> str:
    return format_number(value if np.isfinite(value) else None, specification)


def _create_scalar_table(rows: Sequence[Row], location: str) -> Iterator[Table]:
    """List the largest scalars by magnitude, as an even number of layers can flip their signs."""
    lines = []
    for row in rows:
        if scalars := row.runs[0].diagnostics.get("relation_scalars"):
            values = np.abs(
                [[value for _, value in run.diagnostics["relation_scalars"]] for run in row.runs]
            )
            lines += [
                [row.model, scalars[index][0], f"{values[:, index].mean():.3f}"]
                for index in np.argsort(-values.mean(0), kind="stable")[:NUM_LISTED_SCALARS]
            ]
    if lines:
        columns = ["model", "relation", "mean magnitude"]
        yield Table(f"{location}: the largest relation scalars", columns, lines, 2)


def _create_breakdown_table(
    rows: Sequence[Row], name: str, metric: str, count_name: str, title: str
) -> Table:
    entries: list[dict[str, Any]] = [
        {**entry, "model": row.model}
        for row in rows
        for run in row.runs
        for entry in run.diagnostics[name]
    ]
    frame = pd.DataFrame(entries).astype({metric: float})
    ranges = frame.groupby(["minimum", "maximum"])[count_name].mean()
    means = frame.groupby(["model", "minimum"])[metric].mean()
    lines = [
        [
            row.model,
            *(_format_finite(means.get((row.model, low), np.nan)) for low, _ in ranges.index),
        ]
        for row in rows
    ]
    count_label = count_name.removeprefix("num_").replace("_", " ")
    return Table(
        title,
        ["model", *(f"{low}-{high}" if low < high else str(low) for low, high in ranges.index)],
        [*lines, [f"({count_label})", *(f"{count:,.0f}" for count in ranges)]],
    )
