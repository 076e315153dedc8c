"""Time reading a CSV of interactions into a graph, against `pandas.read_csv(dtype=str)`.

Each measurement runs in a new process and excludes its imports; peak memory includes them.
"""

import argparse
import csv
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def write_interactions(path: Path, row_count: int, variant: str) -> None:
    """Write shuffled rows, with 10 per user and a long-tailed item popularity."""
    rng = np.random.default_rng(0)
    user_ids = np.array([f"user-{index}" for index in range(row_count // 10)], dtype=object)
    item_ids = np.array([f"SKU{index:07}" for index in range(row_count // 100)], dtype=object)
    columns = {
        "user_id": user_ids[rng.integers(len(user_ids), size=row_count)],
        "item_id": item_ids[(len(item_ids) * rng.random(row_count) ** 3).astype(int)],
    }
    if variant == "dated":
        columns["rating"] = rng.integers(1, 6, size=row_count)
        seconds = rng.integers(1_600_000_000, 1_700_000_000, size=row_count)
        columns["timestamp"] = seconds.astype("datetime64[s]")
    quoting = csv.QUOTE_ALL if variant == "quoted" else csv.QUOTE_MINIMAL
    pd.DataFrame(columns).to_csv(path, index=False, quoting=quoting)


def measure_reader(reader: str, path: Path, variant: str) -> tuple[float, float, float]:
    """Return the wall seconds, CPU seconds and peak GB of one read."""
    if reader == "pandas":
        read_file = partial(pd.read_csv, path, dtype=str)
    else:
        from pyg_kgrec import load_dataset

        options = {"min_rating": 2, "split_by_time": True} if variant == "dated" else {}
        read_file = partial(load_dataset, path.parent, **options)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    read_file()
    seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    peak_size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return *seconds, peak_size * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_in_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-rows", type=int, default=10_000_000)
    parser.add_argument(
        "--variant",
        choices=("plain", "quoted", "dated"),
        default="plain",
        help="quoted: every field in quotes; dated: with a rating threshold and a split by time",
    )
    arguments = parser.parse_args()
    results = []
    print(f"{'rows':>12} {'reader':>10} {'wall s':>8} {'CPU s':>8} {'peak GB':>8}")
    for row_count in (arguments.num_rows // 10, arguments.num_rows):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "interactions.csv")
            run_in_process(write_interactions, path, row_count, arguments.variant)
            for reader in ("pandas", "pyg_kgrec"):
                results.append(run_in_process(measure_reader, reader, path, arguments.variant))
                figures = " ".join(f"{value:8.2f}" for value in results[-1])
                print(f"{row_count:>12,} {reader:>10} {figures}", flush=True)
    _, small, baseline, large = np.array(results)
    for description, ratios, target in (
        ("Ratio to pandas", large / baseline, 2),
        ("Cost of 10x the rows", large / small, 12),
    ):
        print(f"{description}: {ratios[0]:.2f}x wall, {ratios[1]:.2f}x CPU (target {target}x)")
    print(f"Peak memory: {large[2]:.2f} GB (target 3 GB)")


if __name__ == "__main__":
    main()
