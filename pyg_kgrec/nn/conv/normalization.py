"""Per-edge coefficients that several layers share. All honour `RelationalGraph.edge_mask`."""

import torch
from torch import Tensor

from pyg_kgrec.nn.conv.cache import cache_per_graph
from pyg_kgrec.nn.graph import RelationalGraph


def get_edge_mask(graph: RelationalGraph, dtype: torch.dtype) -> Tensor:
    """Return [num_edges] floats: 1 for a visible edge and 0 for a masked one."""
    if graph.edge_mask is not None:
        return graph.edge_mask.to(dtype)
    return torch.ones(graph.num_edges, dtype=dtype, device=graph.edge_index.device)


def normalize_by_group(weight: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Scale non-negative `weight` to sum to 1 in each group. A group of zeros stays zero."""
    total = weight.new_zeros(num_groups).scatter_add(0, group, weight)
    return weight / total.masked_fill(total == 0, 1).index_select(0, group)


@cache_per_graph
def get_mean_weight(graph: RelationalGraph, dtype: torch.dtype) -> Tensor:
    """Return [num_edges] weights that average over the visible edges of each target."""
    mask = get_edge_mask(graph, torch.promote_types(dtype, torch.float32))
    return normalize_by_group(mask, graph.structure.target, graph.num_nodes).to(dtype)


def compute_edge_softmax(logit: Tensor, graph: RelationalGraph) -> Tensor:
    """Return the softmax of [num_edges] logits over the visible edges of each target."""
    target, lowest = graph.structure.target, torch.finfo(logit.dtype).min
    visible_logit = logit.detach()
    if graph.edge_mask is not None:
        visible_logit = visible_logit.masked_fill(graph.edge_mask == 0, lowest)
    maximum = logit.new_full((graph.num_nodes,), lowest)
    maximum = maximum.scatter_reduce(0, target, visible_logit, "amax")
    shifted = logit - maximum.index_select(0, target)
    if graph.edge_mask is None:
        return normalize_by_group(shifted.exp(), target, graph.num_nodes)
    mask = graph.edge_mask.to(logit.dtype)
    return normalize_by_group(
        shifted.masked_fill(mask == 0, 0).exp() * mask, target, graph.num_nodes
    )
