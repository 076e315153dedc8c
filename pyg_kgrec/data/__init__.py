"""Datasets: the `HeteroData` schema, readers and splits."""

from pyg_kgrec.data.flatten import flatten_graph
from pyg_kgrec.data.loading import load_dataset
from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, describe_dataset
from pyg_kgrec.data.splits import split_interactions

__all__ = [
    "INTERACTION_EDGE_TYPE",
    "describe_dataset",
    "flatten_graph",
    "load_dataset",
    "split_interactions",
]
