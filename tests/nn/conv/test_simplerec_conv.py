"""What the contract suite of all layers does not cover."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import SimpleRecConv, gating
from pyg_kgrec.nn.conv.simplerec_conv import AGGREGATORS, GATES
from tests.nn.conv.helper import (
    CHANNELS,
    NUM_RELATIONS,
    assert_equal_outputs,
    compute_node_update,
    generate_edges,
    generate_features,
)


def compute_per_edge_output(conv, x, edge_index, edge_type, edge_weight):
    neighbors = torch.zeros_like(x)
    for (source, target), relation, weight in zip(
        edge_index.t(), edge_type, edge_weight, strict=True
    ):
        gate = 1
        if conv.gate == "concatenation":
            gate = (torch.cat([x[target], x[source]]) @ conv.weight[relation]).sigmoid()
        elif conv.gate == "inner-product":
            gate = (x[target] @ conv.weight[relation]).dot(x[source] @ conv.weight[relation])
            gate = gate.sigmoid()
        neighbors[target] += weight * gate * x[source]
    if conv.aggregator == "lightgcn":
        return neighbors
    return compute_node_update(conv.node_update, x, neighbors)


def create_layer(min_fused_elements=0, **kwargs):
    conv = SimpleRecConv(CHANNELS, NUM_RELATIONS, **kwargs).double()
    conv.min_fused_elements = min_fused_elements
    return conv


@pytest.mark.parametrize("min_fused_elements", [0, 2**40])
@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("gate", GATES)
def test_gate_and_aggregator_equal_per_edge_equation(gate, aggregator, min_fused_elements):
    conv = create_layer(min_fused_elements, gate=gate, aggregator=aggregator)
    x, edges = generate_features(), generate_edges(30)
    mean_weight = 1 / edges[0][1].bincount().double()[edges[0][1]]
    expected = compute_per_edge_output(conv, x, *edges, mean_weight)
    assert_equal_outputs(conv(x, *edges), expected, [x, *conv.parameters()])


@pytest.mark.parametrize("chunk_size", [1, 7])
def test_slots_that_span_chunks_have_exact_gradients(monkeypatch, chunk_size):
    monkeypatch.setitem(gating.CHUNK_EDGES, "cpu", chunk_size)
    conv, x, edges = create_layer(), generate_features(), generate_edges()
    edge_weight = torch.linspace(-1, 1, 60, dtype=torch.float64, requires_grad=True)
    expected = compute_per_edge_output(conv, x, *edges, edge_weight)
    assert_equal_outputs(conv(x, *edges, edge_weight), expected, [x, conv.weight, edge_weight])


class LargestTensorRecorder(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                self.max_numel = max(self.max_numel, tensor.numel())
        return result


@pytest.mark.parametrize("gate", GATES)
def test_no_tensor_has_one_row_per_edge(gate):
    num_edges, channels = 40_000, 16
    edge_index = torch.randint(300, (2, num_edges), generator=torch.Generator().manual_seed(0))
    conv, x = SimpleRecConv(channels, 1, gate), torch.ones(300, channels, requires_grad=True)
    conv(x, edge_index)
    with LargestTensorRecorder() as recorder:
        conv(x, edge_index).sum().backward()
    assert num_edges <= recorder.max_numel < num_edges * channels / 4


def test_invalid_arguments_are_named():
    with pytest.raises(InputError, match="Did you mean 'concatenation'"):
        create_layer(gate="concatenate")
    with pytest.raises(InputError, match="Unknown aggregator 'max'"):
        create_layer(aggregator="max")
    with pytest.raises(InputError, match="channels must be at least 1"):
        SimpleRecConv(0, 1)
    with pytest.raises(InputError, match="channels=6 columns, got 3"):
        create_layer()(generate_features()[:, :3], *generate_edges())
