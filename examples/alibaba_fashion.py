"""Evaluate LightKG on Alibaba-iFashion at cutoff 20, as the papers on KGIN's split do.

Usage: python examples/alibaba_fashion.py [NAME_OR_DIRECTORY]
"""

import sys

from pyg_kgrec import run_benchmark

if __name__ == "__main__":
    result = run_benchmark(
        sys.argv[1] if len(sys.argv) > 1 else "kgin-alibaba-fashion",
        models=["lightkg"],
        top_k=20,
        num_trials=0,
        num_seeds=1,
    )
    print(result.table)
    print(f"Report: {result.output_directory / 'report.html'}")
