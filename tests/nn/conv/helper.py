"""The layers under test, each with its dense equation.

A case is `(create_layer, compute_dense_output)`. The second function takes the layer, `x`, and a
[num_relations, target, source] tensor of edge counts.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from pyg_kgrec.nn import KGATConv, KGINConv, LightKGConv, SimpleRecConv

CHANNELS, NUM_NODES, NUM_RELATIONS = 6, 12, 4

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def compute_lightkg_output(conv, x, adjacency):
    is_neighbor = (adjacency.sum(0) > 0).to(x.dtype)
    degree_product = torch.outer(is_neighbor.sum(1), is_neighbor.sum(0)).clamp(min=1)
    return torch.einsum("r,rij,jc->ic", conv.weight, adjacency / degree_product.sqrt(), x)


def compute_kgin_output(conv, x, adjacency):
    total = torch.einsum("rc,rij,jc->ic", conv.weight, adjacency, x)
    return total / adjacency.sum((0, 2)).clamp(min=1).unsqueeze(1)


def compute_dense_attention(attention, x, adjacency):
    projected = x @ attention.projection
    queries = torch.tanh(projected + attention.relation_embedding.unsqueeze(1))
    weight = (queries @ projected.mT).exp() * adjacency
    total = weight.sum((0, 2)).unsqueeze(1)
    return weight.sum(0) / torch.where(total > 0, total, 1)


def compute_node_update(update, x, neighbors):
    if update.aggregator == "graphsage":
        return F.leaky_relu(update.linear(torch.cat([x, neighbors], dim=1)))
    product = F.leaky_relu(update.product_linear(x * neighbors)) if update.product_linear else 0
    return F.leaky_relu(update.linear(x + neighbors)) + product


def compute_kgat_output(conv, x, adjacency):
    weight = adjacency.sum(0)
    if conv.attention is not None:
        weight = compute_dense_attention(conv.attention, x, adjacency)
    return compute_node_update(conv.node_update, x, weight @ x)


def compute_simplerec_output(conv, x, adjacency):
    if conv.gate == "concatenation":
        target_term, source_term = (x @ weight for weight in conv.weight.chunk(2, dim=1))
        gate = torch.sigmoid(target_term.unsqueeze(2) + source_term.unsqueeze(1))
    else:
        gate = torch.sigmoid((x @ conv.weight) @ (x @ conv.weight).mT).unsqueeze(3)
    total = (adjacency.unsqueeze(3) * gate * x).sum((0, 2))
    mean = total / adjacency.sum((0, 2)).clamp(min=1).unsqueeze(1)
    return mean if conv.node_update is None else compute_node_update(conv.node_update, x, mean)


def create_lightkg(channels, num_relations, **kwargs):
    return LightKGConv(num_relations, **kwargs)


def create_kgat(channels, num_relations, **kwargs):
    return KGATConv(channels, channels, num_relations, **kwargs)


CASES = {
    "lightkg": (create_lightkg, compute_lightkg_output),
    "kgin": (KGINConv, compute_kgin_output),
    "kgat": (create_kgat, compute_kgat_output),
    "kgat-gcn-unweighted": (
        partial(create_kgat, aggregator="gcn", use_attention=False),
        compute_kgat_output,
    ),
    "simplerec": (SimpleRecConv, compute_simplerec_output),
    "simplerec-inner-product-graphsage": (
        partial(SimpleRecConv, gate="inner-product", aggregator="graphsage"),
        compute_simplerec_output,
    ),
}


def generate_edges(num_edges=60, seed=0):
    """Return edges with duplicates, parallel edges and self-loops. The last node is isolated."""
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(NUM_NODES - 1, (2, num_edges), generator=generator)
    edge_type = torch.randint(NUM_RELATIONS, (num_edges,), generator=generator)
    if num_edges >= 4:
        edge_index[:, :4] = torch.tensor([[0, 0, 0, 2], [1, 1, 1, 2]])
        edge_type[:3] = torch.tensor([0, 0, 1])
    return edge_index, edge_type


def generate_features(num_nodes=NUM_NODES, dtype=torch.float64):
    generator = torch.Generator().manual_seed(num_nodes)
    return torch.randn(num_nodes, CHANNELS, generator=generator, dtype=dtype).requires_grad_()


def count_edges(edge_index, edge_type, x, num_relations=NUM_RELATIONS, edge_weight=None):
    adjacency = x.new_zeros(num_relations, len(x), len(x))
    values = x.new_ones(edge_type.shape) if edge_weight is None else edge_weight
    return adjacency.index_put((edge_type, edge_index[1], edge_index[0]), values, accumulate=True)


def assert_equal_outputs(actual, expected, inputs, **tolerances):
    """Compare two outputs, and their gradients for `inputs`."""
    torch.testing.assert_close(actual, expected, **tolerances)
    generator = torch.Generator().manual_seed(0)
    grad = torch.randn(expected.shape, generator=generator).to(expected)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(out, inputs, grad, materialize_grads=True, retain_graph=retain_graph)
        for out, retain_graph in ((actual, False), (expected, True))
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, **tolerances)
