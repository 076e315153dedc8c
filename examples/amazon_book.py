"""Compare LightKG with LightGCN on Amazon-book at the models' defaults.

Usage: python examples/amazon_book.py [NAME_OR_DIRECTORY]
"""

import sys

from pyg_kgrec import run_benchmark

if __name__ == "__main__":
    result = run_benchmark(
        sys.argv[1] if len(sys.argv) > 1 else "amazon-book",
        models=["lightkg", "lightgcn"],
        reference_model="lightgcn",
        num_trials=0,
        num_seeds=1,
    )
    print(result.table)
    print(f"Report: {result.output_directory / 'report.html'}")
