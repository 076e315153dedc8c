"""A transform that keeps the full graph's normalisation in sampled batches."""

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_kgrec.nn.conv.hetero_conv import flatten_edges
from pyg_kgrec.nn.graph import RelationalGraph


class AddEdgeNormalization(BaseTransform):
    """Stores `LightKGConv`'s normalisation of the whole graph as an edge attribute.

    Apply it before a `NeighborLoader`, whose batches have smaller degrees, and pass each batch's
    weights to the layer. On `HeteroData` the degrees count all edge types, as in `HeteroKGConv`.

    Args:
        attr_name: The attribute to write.
    """

    def __init__(self, attr_name: str = "edge_weight") -> None:
        self.attr_name = attr_name

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        stores = [store for store in data.edge_stores if "edge_index" in store]
        if not stores:
            return data
        edge_index = stores[0].edge_index
        if isinstance(data, HeteroData):
            node_counts = {node_type: store.num_nodes for node_type, store in data.node_items()}
            edge_index, _ = flatten_edges(
                node_counts, data.edge_index_dict, data.edge_types, edge_index.device
            )
        graph = RelationalGraph(edge_index, num_nodes=data.num_nodes)
        weight = graph.compute_normalization(torch.get_default_dtype())
        edge_counts = [store.edge_index.size(1) for store in stores]
        for store, store_weight in zip(stores, weight.split(edge_counts), strict=True):
            store[self.attr_name] = store_weight
        return data
