"""Time the harness on top of its fits, and two workers against one single-threaded worker.

Usage: python benchmarks/time_harness.py DATASET [options of `pyg-kgrec benchmark`]

Each measurement is a whole command in a new process. The overhead is its wall time beyond the fits
that it stored, with and without the time that importing PyG takes in any program.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyg_kgrec.benchmark.pool import THREAD_VARIABLES
from pyg_kgrec.benchmark.store import StudyLocation

DEFAULT_OPTIONS = [
    *("--models", "lightkg,lightgcn", "--train-ratios", "0.8,0.1"),
    *("--num-trials", "10", "--num-seeds", "3", "--device", "cpu"),
]


def measure_process_seconds(*arguments: str) -> float:
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL, check=True
    )
    return time.perf_counter() - start_time


def measure_study(options: list[str], num_workers: int) -> tuple[float, list[float]]:
    """Return the wall time of a new study, and the duration of each of its fits."""
    with tempfile.TemporaryDirectory() as directory:
        wall_seconds = measure_process_seconds(
            *("-m", "pyg_kgrec", "benchmark", *DEFAULT_OPTIONS, *options),
            *("--num-workers", str(num_workers), "--output-directory", directory),
        )
        with StudyLocation(Path(directory)).open_stores() as (store, _):
            states = store.read_states(store.read_manifest())
    return wall_seconds, [fit.seconds for state in states for fit in (*state.trials, *state.runs)]


def main() -> None:
    options = sys.argv[1:]
    if not options or options[0] in ("-h", "--help"):
        sys.exit(__doc__)
    import_seconds = measure_process_seconds("-W", "ignore", "-c", "import torch_geometric")
    wall_seconds, durations = measure_study(options, 1)
    fit_seconds = sum(durations)
    overhead = wall_seconds - fit_seconds
    print(
        f"One worker: {wall_seconds:.1f} s, of which {fit_seconds:.1f} s in {len(durations)} fits"
    )
    print(f"Overhead: {overhead:.1f} s, {overhead / fit_seconds:.1%} of the fits")
    overhead -= import_seconds
    print(f"Without importing PyG: {overhead:.1f} s, {overhead / fit_seconds:.1%} of the fits")
    parallel_seconds, _ = measure_study(options, 2)
    print(f"Two workers: {parallel_seconds:.1f} s, {wall_seconds / parallel_seconds:.2f}x sooner")


if __name__ == "__main__":
    main()
