"""results.csv and user_metrics.parquet: one row per final run, and one per run and user."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from pyg_kgrec.benchmark.records import CellState, Manifest
from pyg_kgrec.benchmark.store import StudyStore
from pyg_kgrec.files import write_atomically

TESTED_METRICS = ("recall", "mrr", "ndcg")
USER_METRICS = (*TESTED_METRICS, "precision")
METRICS = (*USER_METRICS, "coverage")
_RUN_COLUMNS = ("fit_seconds", "median_epoch_seconds", "num_epochs", "best_epoch", "device")


def list_metrics(manifest: Manifest, names: Iterable[str]) -> list[str]:
    return [f"{name}@{cutoff}" for cutoff in manifest["top_k"] for name in names]


def get_recipe(manifest: Manifest, label: str) -> str:
    return manifest["models"][label]["identity"]["recipe"]


def list_result_columns(manifest: Manifest) -> list[str]:
    metrics = list_metrics(manifest, METRICS)
    return [
        *("dataset", "protocol", "model", "train_ratio", "seed", "num_trials"),
        *metrics,
        *_RUN_COLUMNS,
        *("recipe", "new_user_method", "hyperparameters", "dataset_hash"),
        *(f"validation_{metric}" for metric in metrics),
    ]


def list_result_rows(manifest: Manifest, states: Sequence[CellState]) -> list[dict[str, Any]]:
    """Return one row per final run that has a score. A failed run has no row."""
    rows = []
    for state in states:
        cell = state.cell
        for run in state.scored_runs:
            summary = run.summary
            rows.append(
                {
                    "dataset": cell.dataset,
                    "protocol": manifest["identity"]["protocol"],
                    "model": cell.model,
                    "train_ratio": cell.train_ratio,
                    "seed": run.seed,
                    "num_trials": len(state.trials),
                    **summary["test"],
                    **{name: summary.get(name) for name in (*_RUN_COLUMNS, "new_user_method")},
                    "recipe": get_recipe(manifest, cell.model),
                    "hyperparameters": json.dumps(state.selected_point),
                    "dataset_hash": manifest["datasets"][cell.dataset]["identity"]["dataset_hash"],
                    **{f"validation_{k}": v for k, v in summary.get("validation", {}).items()},
                }
            )
    return rows


def escape_spreadsheet_text(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([escape_spreadsheet_text(row.get(key)) for key in columns] for row in rows)


def write_results_file(store: StudyStore, output_directory: Path) -> None:
    """Regenerate results.csv from `store`."""
    manifest = store.read_manifest()
    assert manifest is not None
    rows = list_result_rows(manifest, store.read_states(manifest))
    write_csv(output_directory / "results.csv", list_result_columns(manifest), rows)


def write_user_metrics(
    path: Path,
    manifest: Manifest,
    states: Sequence[CellState],
    user_ids: Mapping[str, Sequence[str]],
) -> None:
    """Write one row group per run. `user_ids` holds the test users by dataset hash."""
    metrics = list_metrics(manifest, USER_METRICS)
    key_types = {"dataset": pa.string(), "model": pa.string(), "train_ratio": pa.float64()}
    types = {**key_types, "seed": pa.int64(), "user_id": pa.string()}
    schema = pa.schema(types | dict.fromkeys(metrics, pa.float64()))
    with (
        write_atomically(path) as temporary_path,
        pyarrow.parquet.ParquetWriter(temporary_path, schema, compression="zstd") as writer,
    ):
        for state in states:
            dataset_hash = manifest["datasets"][state.cell.dataset]["identity"]["dataset_hash"]
            users = pa.array(user_ids[dataset_hash], pa.string())
            for run in state.scored_runs:
                keys = {name: getattr(state.cell, name) for name in key_types} | {"seed": run.seed}
                columns = {name: pa.repeat(value, len(users)) for name, value in keys.items()}
                columns |= dict.fromkeys(metrics, pa.nulls(len(users))) | run.decode_user_metrics()
                writer.write_table(pa.table(columns | {"user_id": users}, schema))
