"""Knowledge-graph recommendation for PyTorch Geometric."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.version_info >= (3, 15):
    raise ImportError(
        f"pyg_kgrec requires Python 3.14, found {sys.version.split()[0]}: torch-geometric 2.8 "
        "cannot construct a MessagePassing layer on Python 3.15 or later."
    )

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pyg_kgrec.benchmark import run_benchmark as run_benchmark
    from pyg_kgrec.data import build_dataset as build_dataset
    from pyg_kgrec.data import convert_hetero_data as convert_hetero_data
    from pyg_kgrec.data import load_dataset as load_dataset
    from pyg_kgrec.recommender import load_recommender as load_recommender
    from pyg_kgrec.recommender import save_recommender as save_recommender
    from pyg_kgrec.recommender import train_recommender as train_recommender

# Lazy imports keep torch out of `pyg-kgrec --help`.
_SUBPACKAGES = {
    "build_dataset": "data",
    "convert_hetero_data": "data",
    "load_dataset": "data",
    "load_recommender": "recommender",
    "run_benchmark": "benchmark",
    "save_recommender": "recommender",
    "train_recommender": "recommender",
}
__all__ = list(_SUBPACKAGES)


def __getattr__(name: str) -> Any:
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUBPACKAGES[name]}"), name)
