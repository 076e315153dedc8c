"""Measure what the KG adds on Book-Crossing, where most users have one or two interactions.

Usage: python examples/book_crossing.py [NAME_OR_DIRECTORY]
"""

import sys

from pyg_kgrec import run_benchmark

if __name__ == "__main__":
    result = run_benchmark(
        sys.argv[1] if len(sys.argv) > 1 else "book-crossing",
        models=[
            "lightkg",
            {
                "label": "lightkg without KG",
                "model": "lightkg",
                "hyperparameters": {"use_kg": False},
            },
        ],
        reference_model="lightkg",
        num_trials=0,
        num_seeds=2,
    )
    print(result.table)
    print(f"Report: {result.output_directory / 'report.html'}")
