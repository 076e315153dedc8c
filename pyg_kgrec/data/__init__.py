"""Datasets: the `HeteroData` schema, readers and splits."""

from pyg_kgrec.data.conversion import convert_hetero_data
from pyg_kgrec.data.export import export_split
from pyg_kgrec.data.flatten import flatten_graph
from pyg_kgrec.data.loading import build_dataset, load_dataset
from pyg_kgrec.data.ogb import convert_ogb_dataset, evaluate_with_ogb
from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, describe_dataset
from pyg_kgrec.data.splits import split_interactions

__all__ = [
    "INTERACTION_EDGE_TYPE",
    "build_dataset",
    "convert_hetero_data",
    "convert_ogb_dataset",
    "describe_dataset",
    "evaluate_with_ogb",
    "export_split",
    "flatten_graph",
    "load_dataset",
    "split_interactions",
]
