"""Methods in other frameworks: export the splits of a study, and read their rankings back."""

import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from pyg_kgrec.benchmark.datasets import StudyDataset, load_datasets
from pyg_kgrec.benchmark.records import compute_digest
from pyg_kgrec.benchmark.settings import StudySettings
from pyg_kgrec.benchmark.study_file import load_settings
from pyg_kgrec.data.delimited import read_delimited_table
from pyg_kgrec.data.export import export_split
from pyg_kgrec.data.schema import contains_sorted
from pyg_kgrec.data.table import Table
from pyg_kgrec.data.vocabulary import find_indices
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.training.experiment import PreparedSplit

RANKINGS_FILE = "rankings.csv"


def _get_split_directory(root: Path, dataset_name: str, train_ratio: float, seed: int) -> Path:
    name = dataset_name.replace("/", "_").replace("\\", "_").lstrip(".")
    return root / name / f"ratio-{train_ratio}" / f"seed-{seed}"


def export_splits(
    datasets: Any = None,
    *,
    output_directory: str | Path,
    study_file: str | Path | None = None,
    **settings: Any,
) -> list[Path]:
    """Write the split of each dataset, ratio and seed as RecBole and KGAT files.

    The arguments are those of `run_benchmark`. Returns the directories, which are named
    `output_directory/DATASET/ratio-R/seed-S`.
    """
    study = load_settings(study_file, {"datasets": datasets, **settings})
    directories = []
    for name, dataset in load_datasets(study).items():
        for train_ratio in study.train_ratios:
            for seed in range(study.num_seeds):
                directory = _get_split_directory(Path(output_directory), name, train_ratio, seed)
                export_split(dataset.create_split(train_ratio, seed), directory)
                directories.append(directory)
    return directories


@dataclass(frozen=True)
class RankingDirectory:
    """A directory with the layout of `export_splits`, and a `rankings.csv` per split."""

    root: Path

    def get_file(self, dataset_name: str, train_ratio: float, seed: int) -> Path:
        return _get_split_directory(self.root, dataset_name, train_ratio, seed) / RANKINGS_FILE

    def validate_files(
        self, dataset: StudyDataset, train_ratio: float, settings: StudySettings
    ) -> str:
        """Read the file of each seed, warn about short rankings, and return the files' digest."""
        digests, top_k = [], max(settings.top_k)
        for seed in range(settings.num_seeds):
            path = self.get_file(dataset.description["name"], train_ratio, seed)
            if not path.is_file():
                raise InputError(f"{path} does not exist; each ratio and seed needs its rankings.")
            prepared = PreparedSplit(dataset.create_split(train_ratio, seed), torch.device("cpu"))
            ranking = read_ranking(path, prepared, top_k)
            if short_count := int((ranking[:, -1] < 0).sum()):
                warnings.warn(
                    f"{path}: {short_count:,} of {len(ranking):,} test users have fewer than "
                    f"{top_k} ranked items that they have not seen. Missing ranks count as misses.",
                    DataWarning,
                    stacklevel=2,
                )
            digests.append(hashlib.sha256(path.read_bytes()).hexdigest())
        return compute_digest([digests, list(settings.top_k)])


def read_ranking(path: Path, prepared: PreparedSplit, top_k: int) -> Tensor:
    """Return the [num_test_users, top_k] item indices of a ranking file, padded with -1.

    As for a built-in model, seen items and non-candidates are removed before the cutoff.
    """
    table = read_delimited_table(path, [("user_id", "user_index"), ("item_id", "item_index")])
    test = prepared.test
    rows = pd.DataFrame({kind: _read_indices(table, prepared, kind) for kind in ("user", "item")})
    if (is_repeated := rows.duplicated().to_numpy()).any():
        location = table.locate_row(int(is_repeated.argmax()))
        raise InputError(f"{location}: the item is ranked twice for this user.")
    rows["order"] = _read_order(table)
    rows["position"] = pd.Index(test.user_index.cpu().numpy()).get_indexer(rows["user"])
    rows = rows[rows["position"] >= 0].sort_values("order", kind="stable")
    if rows.empty:
        raise InputError(f"{path}: no row ranks an item for a test user.")

    position, item = (torch.tensor(rows[name].to_numpy()) for name in ("position", "item"))
    seen_keys = test.excluded.history_row * test.num_items + test.excluded.history_item_index
    is_kept = ~contains_sorted(seen_keys.cpu(), position * test.num_items + item)
    if test.candidate_mask is not None:
        is_kept &= test.candidate_mask.cpu()[item]
    rank = torch.tensor(rows[is_kept.numpy()].groupby("position").cumcount().to_numpy())
    ranking = torch.full((len(test), min(top_k, test.num_items)), -1)
    is_top = rank < top_k
    ranking[position[is_kept][is_top], rank[is_top]] = item[is_kept][is_top]
    return ranking.to(prepared.device)


def _read_indices(table: Table, prepared: PreparedSplit, node_type: str) -> np.ndarray:
    ids = prepared.split[node_type].external_id
    column = table.find_column(f"{node_type}_id")
    if column is None:
        column, ids = table.require_column(f"{node_type}_index"), np.arange(len(ids)).astype(str)
    indices = find_indices(table.columns[column], pa.array(ids, pa.string()))
    if (indices < 0).any():
        row_index = int(indices.argmin())
        raise InputError(
            f"{table.locate_row(row_index)}: unknown {column} "
            f"{table.columns[column][row_index].as_py()!r}. Use {node_type}_id for the dataset's "
            f"ids and {node_type}_index for the integers of the KGAT files."
        )
    return indices


def _read_order(table: Table) -> np.ndarray:
    """Return ascending sort keys from `rank`, else from `score`, else from the row order."""
    for name, sign in (("rank", 1), ("score", -1)):
        if column := table.find_column(name):
            values = pd.to_numeric(table.columns[column].to_pandas(), errors="coerce")
            if values.isna().any():
                location = table.locate_row(int(values.isna().argmax()))
                raise InputError(f"{location}: {name} must be a number with a decimal point.")
            return sign * values.to_numpy()
    return np.arange(table.row_count)
