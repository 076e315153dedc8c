"""Compare LightKG with LightGCN and EASE on Last.FM, with all and an eighth of its training rows.

Usage: python examples/lastfm.py [NAME_OR_DIRECTORY]
"""

import sys

from pyg_kgrec import run_benchmark

if __name__ == "__main__":
    result = run_benchmark(
        sys.argv[1] if len(sys.argv) > 1 else "lastfm",
        models=["lightkg", "lightgcn", "ease"],
        train_ratios=[0.8, 0.1],
        num_trials=5,
        num_seeds=2,
    )
    print(result.table)
    print(f"Report: {result.output_directory / 'report.html'}")
