"""Compare LightKG with EASE on ML-1M at the models' defaults, on dense and on sparse data.

Usage: python examples/ml_1m.py [NAME_OR_DIRECTORY]
"""

import sys

from pyg_kgrec import run_benchmark

if __name__ == "__main__":
    result = run_benchmark(
        sys.argv[1] if len(sys.argv) > 1 else "ml-1m",
        models=["lightkg", "ease"],
        train_ratios=[0.8, 0.05],
        num_trials=0,
        num_seeds=1,
    )
    print(result.table)
    print(f"Report: {result.output_directory / 'report.html'}")
