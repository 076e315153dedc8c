"""Every layer inside the tools of PyG and PyTorch."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import Sequential, to_hetero

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import RelationalGraph
from tests.nn.conv.helper import (
    NUM_NODES,
    NUM_RELATIONS,
    assert_equal_outputs,
    generate_edges,
    generate_features,
    requires_cuda,
)

SIGNATURE = "x, edge_index, edge_type"


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def test_sequential(fused_case):
    conv, x, edges = fused_case.create_layer(), generate_features(), generate_edges()
    layer = (conv, f"{SIGNATURE} -> x")
    network = Sequential(SIGNATURE, [layer, torch.nn.Tanh(), layer])
    hidden = fused_case.compute_expected(conv, x, *edges).tanh()
    expected = fused_case.compute_expected(conv, hidden, *edges)
    assert_equal_outputs(network(x, *edges), expected, [x, *conv.parameters()])


def test_explainer_mask_scales_messages_by_edge_position(fused_case):
    conv, x, edges = fused_case.create_layer(), generate_features(), generate_edges()
    mask = torch.linspace(0, 1, len(edges[1]), dtype=torch.float64)
    weight = conv.compute_edge_weight(x, conv.prepare_graph(*edges, NUM_NODES))
    expected = conv(x, *edges, weight * mask)
    set_masks(conv, mask, edges[0], apply_sigmoid=False)
    torch.testing.assert_close(conv(x, *edges), expected)
    clear_masks(conv)
    fused_case.check_output(conv(x, *edges), conv, x, *edges)


def test_explainer_attributes_to_incoming_edges(fused_case):
    conv, x = fused_case.create_layer(torch.float32), generate_features(dtype=torch.float32)
    edge_index, edge_type = generate_edges()
    explainer = Explainer(
        conv,
        GNNExplainer(epochs=2),
        explanation_type="model",
        edge_mask_type="object",
        model_config={"mode": "regression", "task_level": "node", "return_type": "raw"},
    )
    explanation = explainer(x.detach(), edge_index, edge_type=edge_type, index=1)
    assert torch.equal(explanation.edge_mask > 0, edge_index[1] == 1)


@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook"])
def test_hook_is_called(fused_case, stage, kind):
    conv, x, edges = fused_case.create_layer(), generate_features(), generate_edges()
    calls = []
    getattr(conv, f"register_{stage}_{kind}")(lambda *arguments: calls.append(arguments))
    torch.testing.assert_close(conv(x, *edges), fused_case.compute_expected(conv, x, *edges))
    assert len(calls) == 1


def test_compile_keeps_one_graph_for_all_inputs(fused_case):
    conv, x = fused_case.create_layer(), generate_features()
    counter = CompileCounterWithBackend("aot_eager")
    for layer in (conv, copy.deepcopy(conv)):
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
        for num_edges in (60, 61, 90):
            edges = generate_edges(num_edges)
            fused_case.check_output(compiled(x, *edges), layer, x, *edges)
    assert counter.frame_count == 1
    with pytest.raises(InputError, match="num_relations"):
        compiled(x, edges[0], edges[1] + 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("fused_case", ["lightkg"], indirect=True)
def test_inductor_with_masked_graph_and_edge_weight(fused_case, device):
    conv, x = fused_case.create_layer().to(device), generate_features().to(device)
    edges = (tensor.to(device) for tensor in generate_edges())
    weight = torch.linspace(0, 1, 60, dtype=torch.float64, device=device, requires_grad=True)
    graph = RelationalGraph(*edges, NUM_NODES, NUM_RELATIONS).mask_edges((weight < 0.7).float())
    out = torch.compile(conv, fullgraph=True)(x, graph, None, weight)
    expected = conv(x, graph, None, weight)
    inputs = [x, weight, conv.weight]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs) for y in (out, expected))
    )


@pytest.mark.parametrize("fused_case", ["lightkg"], indirect=True)
def test_compiled_layer_calls_hooks(fused_case):
    conv, x, edges = fused_case.create_layer(), generate_features(), generate_edges()
    conv.register_message_forward_hook(lambda module, inputs, messages: 2 * messages)
    out = torch.compile(conv, backend="eager")(x, *edges)
    torch.testing.assert_close(out, 2 * fused_case.compute_expected(conv, x, *edges))


def test_functional_gradient(case):
    conv, x, edges = case.create_layer(), generate_features(), generate_edges(seed=2)
    gradient = torch.func.grad(lambda x: conv(x, *edges).square().sum())(x)
    (expected,) = torch.autograd.grad(case.compute_expected(conv, x, *edges).square().sum(), x)
    torch.testing.assert_close(gradient, expected)
    case.check_output(conv(x, *edges), conv, x, *edges)


class Network(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@pytest.mark.parametrize("target_type", ["user", "item"])
def test_to_hetero_error_names_hetero_kg_conv(fused_case, target_type):
    edge_types = [("user", "likes", target_type), (target_type, "liked_by", "user")]
    metadata = (sorted({"user", target_type}), edge_types)
    x_dict = dict.fromkeys(metadata[0], generate_features())
    edge_index_dict = dict.fromkeys(edge_types, generate_edges()[0])
    for module in (fused_case.create_layer(), Network(fused_case.create_layer())):
        with pytest.raises(InputError, match="HeteroKGConv"):
            to_hetero(module, metadata)(x_dict, edge_index_dict)
