import pytest
import torch
from torch_geometric.nn import LGConv
from torch_geometric.utils import coalesce, to_undirected

from pyg_kgrec.nn import LightKGConv
from pyg_kgrec.nn.conv import lightkg_kernel
from tests.nn.conv.helper import (
    NUM_RELATIONS,
    assert_equal_outputs,
    compute_lightkg_output,
    count_edges,
    generate_edges,
    generate_features,
)


def create_layer():
    conv = LightKGConv(NUM_RELATIONS).double()
    conv.weight.data = torch.linspace(-1, 2, NUM_RELATIONS, dtype=torch.float64)
    return conv


def test_unit_weights_equal_lgconv():
    x, edge_index = generate_features(), coalesce(to_undirected(generate_edges()[0]))
    assert_equal_outputs(LightKGConv(1).double()(x, edge_index), LGConv()(x, edge_index), [x])


@pytest.mark.parametrize("chunk_pairs", [1, 7, 4096])
@pytest.mark.parametrize("num_edges", [1, 9, 300])
@pytest.mark.parametrize("is_weight_trained", [True, False])
def test_chunked_gradients_equal_dense_equation(
    monkeypatch, chunk_pairs, num_edges, is_weight_trained
):
    monkeypatch.setattr(lightkg_kernel, "CHUNK_PAIRS", chunk_pairs)
    monkeypatch.setattr(lightkg_kernel, "MAX_UNSORTED_EDGES", 0)
    conv, x = create_layer().requires_grad_(is_weight_trained), generate_features()
    edges = generate_edges(num_edges, seed=chunk_pairs + is_weight_trained)
    expected = compute_lightkg_output(conv, x, count_edges(*edges, x))
    assert_equal_outputs(conv(x, *edges), expected, [x, conv.weight] if is_weight_trained else [x])


def test_second_derivatives_of_a_shared_layer():
    conv, x, edges = create_layer(), generate_features(), generate_edges()
    adjacency, inputs = count_edges(*edges, x), [x, conv.weight]

    def compute_penalty(layer):
        gradients = torch.autograd.grad(layer(layer(x)).square().sum(), inputs, create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    expected = compute_penalty(lambda x: compute_lightkg_output(conv, x, adjacency))
    assert_equal_outputs(compute_penalty(lambda x: conv(x, *edges)), expected, inputs)
