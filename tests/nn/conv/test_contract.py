"""The contract of every layer: its equation, input formats, dtypes and cache."""

import copy
import pickle

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch_geometric import EdgeIndex

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import LightKGConv, RelationalGraph
from tests.nn.conv.helper import (
    NUM_NODES,
    NUM_RELATIONS,
    assert_equal_outputs,
    generate_edges,
    generate_features,
    requires_cuda,
)

NODES = st.integers(0, NUM_NODES - 1)


@pytest.mark.parametrize("num_edges", [0, 1, 60, 800])
def test_output_and_gradients_equal_dense_equation(case, num_edges):
    conv, x, edges = case.create_layer(), generate_features(), generate_edges(num_edges)
    case.check_output(conv(x, *edges), conv, x, *edges)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(NODES, NODES, st.integers(0, NUM_RELATIONS - 1)), max_size=40))
def test_arbitrary_edges_equal_dense_equation(fused_case, rows):
    table = torch.tensor(rows, dtype=torch.long).view(-1, 3).t()
    conv, x, edges = fused_case.create_layer(), generate_features(), (table[:2], table[2])
    fused_case.check_output(conv(x, *edges), conv, x, *edges)


@pytest.mark.parametrize(
    "input_format", ["int32", "EdgeIndex", "RelationalGraph", "inferred sizes"]
)
def test_input_format(case, input_format):
    conv, x = case.create_layer(), generate_features()
    edge_index, edge_type = generate_edges()
    arguments = {
        "int32": (edge_index.int(), edge_type.int()),
        "EdgeIndex": (EdgeIndex(edge_index, sparse_size=(NUM_NODES, NUM_NODES)), edge_type),
        "RelationalGraph": (RelationalGraph(edge_index, edge_type, NUM_NODES, NUM_RELATIONS),),
        "inferred sizes": (RelationalGraph(edge_index, edge_type),),
    }
    case.check_output(conv(x, *arguments[input_format]), conv, x, edge_index, edge_type)


def test_graph_with_fewer_relations_than_layer(case):
    conv, x = case.create_layer(), generate_features()
    edge_index, edge_type = generate_edges()
    graph = RelationalGraph(edge_index, edge_type % 2, NUM_NODES)
    case.check_output(conv(x, graph), conv, x, edge_index, edge_type % 2)


def test_sparse_tensor_with_relation_values(case):
    torch_sparse = pytest.importorskip("torch_sparse", reason="needs the sparse extra")
    conv, x, edges = case.create_layer(), generate_features(), generate_edges()
    adj_t = torch_sparse.SparseTensor.from_edge_index(*edges, (NUM_NODES, NUM_NODES)).t()
    case.check_output(conv(x, adj_t), conv, x, *edges)
    with pytest.raises(InputError, match="source_to_target"):
        case.create_layer(flow="target_to_source")(x, adj_t)


def test_reversed_flow(case):
    conv, x = case.create_layer(flow="target_to_source"), generate_features()
    edge_index, edge_type = generate_edges()
    for arguments in [
        (edge_index, edge_type),
        (RelationalGraph(edge_index, edge_type, NUM_NODES),),
    ]:
        case.check_output(conv(x, *arguments), conv, x, edge_index.flip(0), edge_type)


def test_masked_edges_are_absent(case):
    conv, x = case.create_layer(), generate_features()
    edge_index, edge_type = generate_edges()
    is_visible = (torch.arange(len(edge_type)) % 3 > 0) & (edge_index[1] != 4)
    graph = RelationalGraph(edge_index, edge_type, NUM_NODES, NUM_RELATIONS)
    conv(x, graph)
    out = conv(x, graph.mask_edges(is_visible.float()))
    case.check_output(out, conv, x, edge_index[:, is_visible], edge_type[is_visible])


def test_edge_weight_replaces_own_coefficients(case):
    conv, x, edges = case.create_layer(), generate_features(), generate_edges()
    weight = conv.compute_edge_weight(x, conv.prepare_graph(*edges, NUM_NODES))
    case.check_output(conv(x, *edges, weight), conv, x, *edges)
    graph = RelationalGraph(*edges, NUM_NODES, NUM_RELATIONS, 0 * weight)
    no_messages = conv.update_nodes(x, torch.zeros_like(x))
    torch.testing.assert_close(conv(x, graph), no_messages)
    torch.testing.assert_close(conv(x, graph.mask_edges(0 * weight), None, weight), no_messages)


def test_edge_weight_gradient(fused_case):
    conv, x, edges = fused_case.create_layer(), generate_features(), generate_edges(12)
    weight = torch.linspace(0.1, 1, 12, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: conv(x, *edges, w), weight, fast_mode=True)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_bfloat16_autocast(case, input_dtype):
    conv, edges = case.create_layer(torch.float32), generate_edges()
    x = generate_features(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = conv(x.to(input_dtype), *edges)
    expected = case.compute_expected(conv, x, *edges)
    torch.testing.assert_close(out.float(), expected, atol=0.1, rtol=0.05)
    gradient, expected_gradient = (torch.autograd.grad(y.sum(), x)[0] for y in (out, expected))
    assert (gradient - expected_gradient).norm() < 0.2 * expected_gradient.norm()


def test_bfloat16_parameters(case):
    conv, edges = case.create_layer(torch.bfloat16), generate_edges()
    x = generate_features(dtype=torch.bfloat16)
    out = conv(x, *edges)
    out.sum().backward()
    assert out.dtype == x.grad.dtype == torch.bfloat16
    expected = case.compute_expected(conv.float(), x.float(), *edges)
    torch.testing.assert_close(out.float(), expected, atol=0.2, rtol=0.05)


def test_training_after_inference_mode(case):
    conv, x, edges = case.create_layer(), generate_features(), generate_edges(seed=1)
    with torch.inference_mode():
        inference_out = conv(x.clone(), *(tensor.clone() for tensor in edges))
    out = conv(x, *edges)
    torch.testing.assert_close(out, inference_out)
    case.check_output(out, conv, x, *edges)


def test_changed_graph_is_never_stale(case):
    conv, x = case.create_layer(), generate_features()
    edge_index, edge_type = generate_edges()
    for array, size in [(edge_index.numpy()[0], NUM_NODES), (edge_type.numpy(), NUM_RELATIONS)]:
        conv(x, edge_index, edge_type)
        array[-1] = (array[-1] + 1) % size
        case.check_output(conv(x, edge_index, edge_type), conv, x, edge_index, edge_type)
    x = generate_features(NUM_NODES + 3)
    case.check_output(conv(x, edge_index, edge_type), conv, x, edge_index, edge_type)


def test_equal_graph_is_prepared_once_for_all_layers():
    first, second = LightKGConv(NUM_RELATIONS), LightKGConv(NUM_RELATIONS)
    graph = first.prepare_graph(*generate_edges(), NUM_NODES)
    assert second.prepare_graph(*generate_edges(), NUM_NODES) is graph
    assert second.prepare_graph(*generate_edges(seed=1), NUM_NODES) is not graph
    assert first.prepare_graph(*generate_edges(), NUM_NODES) is graph


def test_copies_are_equal_and_hold_no_graph(fused_case):
    conv, x, edges = fused_case.create_layer(), generate_features(), generate_edges(5000)
    unused_size = len(pickle.dumps(conv))
    expected = conv(x, *edges)
    assert len(pickle.dumps(conv)) < unused_size + 100
    restored = fused_case.create_layer()
    restored.reset_parameters()
    assert not torch.allclose(restored(x, *edges), expected)
    restored.load_state_dict(conv.state_dict())
    for other in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv)), restored):
        torch.testing.assert_close(other(x, *edges), expected)


def test_invalid_input_names_the_argument(fused_case):
    conv, x = fused_case.create_layer(), generate_features()
    edge_index, edge_type = generate_edges()
    conv(x, edge_index, edge_type)
    for arguments, message in [
        ((x, edge_index, edge_type + 1), r"edge_type must be in \[0, num_relations\)"),
        ((x, edge_index, edge_type - 1), r"edge_type must be in \[0, num_relations\)"),
        ((x, RelationalGraph(edge_index, edge_type + 1, NUM_NODES)), "num_relations=4"),
        ((x, edge_index, edge_type.float()), "edge_type must hold integers"),
        ((x, edge_index, edge_type[1:]), "edge_type must have shape"),
        ((x, edge_index), "edge_type is required"),
        ((x[:5], edge_index, edge_type), "num_nodes=5"),
        ((x[0], edge_index, edge_type), "x must be"),
        ((x, edge_index, edge_type, x[0]), "edge_weight must be"),
        ((x, torch.eye(NUM_NODES).to_sparse()), "merges parallel edges"),
    ]:
        with pytest.raises(InputError, match=message):
            conv(*arguments)
    with pytest.raises(InputError, match="aggr"):
        fused_case.create_layer(aggr="max")


@requires_cuda
@pytest.mark.parametrize("num_edges", [0, 60, 800])
def test_cuda_equals_cpu(case, num_edges):
    conv, x, edges = case.create_layer(), generate_features(), generate_edges(num_edges)
    expected = conv(x, *edges)
    parameters = {name: parameter.cuda() for name, parameter in conv.named_parameters()}
    arguments = tuple(tensor.cuda() for tensor in (x, *edges))
    out = torch.func.functional_call(conv, parameters, arguments)
    assert_equal_outputs(out.cpu(), expected, [x, *conv.parameters()])


@requires_cuda
def test_cuda_autocast(case):
    conv, edges = case.create_layer(torch.float32), generate_edges()
    x = generate_features(dtype=torch.float32)
    expected = conv(x, *edges)
    with torch.autocast("cuda", torch.bfloat16):
        out = conv.cuda()(x.cuda().bfloat16(), *(tensor.cuda() for tensor in edges))
    out.sum().backward()
    assert x.grad.isfinite().all()
    torch.testing.assert_close(out.cpu().float(), expected, atol=0.1, rtol=0.05)
