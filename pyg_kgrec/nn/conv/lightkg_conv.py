"""The LightKG layer."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from pyg_kgrec.nn.graph import RelationalGraph


class LightKGConv(MessagePassing):
    def __init__(self, num_relations: int) -> None:
        super().__init__(aggr="add")
        self.num_relations = num_relations
        self.weight = torch.nn.Parameter(torch.ones(num_relations))

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        graph = RelationalGraph(edge_index, edge_type, x.size(0), self.num_relations)
        return graph.create_propagation(self.weight)(x)
